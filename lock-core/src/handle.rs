use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Error, Result, Token, limits, store::TicketId};

const VERSION: &str = "fairlock1";

/// A detached lock: held in the store for a stated time, by no process in particular.
///
/// It prints, parses and serializes as one string, `fairlock1:TOKEN:TICKET:KEY`. Whoever has it
/// can extend, release or resume the lock. Dropping it does nothing.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
#[must_use = "without its handle, a detached lock stays held until its time runs out"]
pub struct Handle {
    key: String,
    ticket: TicketId,
    token: Token,
}

impl Handle {
    /// A handle for a ticket that a backend has detached.
    pub fn new(key: impl Into<String>, ticket: TicketId, token: Token) -> Self {
        Self { key: key.into(), ticket, token }
    }

    /// The key.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The ticket's id in the store.
    pub fn ticket(&self) -> TicketId {
        self.ticket
    }

    /// The fencing token, the same as the guard's.
    pub fn token(&self) -> Token {
        self.token
    }
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{VERSION}:{}:{}:{}", self.token, self.ticket, self.key)
    }
}

impl FromStr for Handle {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = || {
            Error::Invalid(format!(
                "not a handle that this release can read: expected {VERSION}:TOKEN:TICKET:KEY"
            ))
        };
        let [VERSION, token, ticket, key] = text.splitn(4, ':').collect::<Vec<_>>()[..] else {
            return Err(invalid());
        };
        limits::check_key(key)?;
        let token = token.parse::<i64>().ok().and_then(|token| u64::try_from(token).ok());
        let ticket = ticket.parse().map_err(|_| invalid())?;
        Ok(Self::new(key, ticket, Token::new(token.ok_or_else(invalid)?)))
    }
}

impl From<Handle> for String {
    fn from(handle: Handle) -> Self {
        handle.to_string()
    }
}

impl TryFrom<String> for Handle {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}
