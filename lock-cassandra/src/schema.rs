//! Names, and the statements that create what they name.

use std::{fmt, num::NonZeroU8, str::FromStr};

use lock_core::Error;

/// What [`CassandraLocks::open`](crate::CassandraLocks::open) creates if it is missing.
///
/// Cassandra can give one table two ids when several clients create it at once, so let one process
/// do this.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Create {
    /// Nothing. A missing table is an error.
    #[default]
    Nothing,
    /// The table, in a keyspace that exists.
    Table,
    /// The keyspace and the table.
    Keyspace(Replication),
}

/// How many replicas a new keyspace has, under `NetworkTopologyStrategy`.
///
/// It parses from `3`, for that many in every datacenter, or from `east:3,west:3`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Replication(Vec<(String, NonZeroU8)>);

impl FromStr for Replication {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let factor = |part: &str| {
            let (datacenter, count) = match part.rsplit_once(':') {
                None if part == text => ("replication_factor", part),
                named => named?,
            };
            let datacenter = Some(datacenter.trim()).filter(|name| !name.is_empty())?;
            Some((datacenter.to_owned(), count.trim().parse().ok()?))
        };
        text.split(',').map(factor).collect::<Option<_>>().map(Self).ok_or_else(|| {
            Error::Invalid("a replication is a count from 1 to 255, or like east:3,west:3".into())
        })
    }
}

/// A keyspace's or table's name. It prints quoted.
#[derive(Clone, Debug)]
pub(crate) struct Name(String);

impl Name {
    /// Reads a name as CQL does: in lower case, unless it is in double quotes.
    pub fn parse(what: &str, text: &str) -> Result<Self, Error> {
        let quoted = text.trim().strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
        let name = quoted.map_or_else(|| text.trim().to_ascii_lowercase(), str::to_owned);
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
        if (1..=48).contains(&name.len()) && name.bytes().all(allowed) {
            return Ok(Self(name));
        }
        Err(Error::Invalid(format!(
            "a {what} name is 1 to 48 ASCII letters, digits or underscores, and {text:?} is not"
        )))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.0)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct TableName {
    pub keyspace: Name,
    pub table: Name,
}

impl TableName {
    /// A statement from `cql/` for this table, without its comments.
    pub fn fill(&self, template: &str) -> String {
        let lines: Vec<_> = template.lines().filter(|line| !line.starts_with("--")).collect();
        lines.join("\n").replace("{table}", &self.to_string())
    }

    /// The statements that create the table and, if `create` says how, the keyspace before it.
    pub fn ddl(&self, create: &Create) -> Vec<String> {
        let table = self.fill(include_str!("cql/create_table.cql"));
        let Create::Keyspace(Replication(factors)) = create else { return vec![table] };
        let factor =
            |(name, count): &(String, _)| format!("'{}': {count}", name.replace('\'', "''"));
        let keyspace = self
            .fill(include_str!("cql/create_keyspace.cql"))
            .replace("{keyspace}", &self.keyspace.to_string())
            .replace("{replication}", &factors.iter().map(factor).collect::<Vec<_>>().join(", "));
        vec![keyspace, table]
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.keyspace, self.table)
    }
}
