//! The reply to a conditional write.
//!
//! Cassandra adds the condition's columns only to a refusal, and only if the row exists. ScyllaDB
//! always adds them, with the old values or nulls. So columns are found by name, and may be absent.

use lock_core::{StoreError, store::Record};
use scylla::{
    response::query_result::QueryRowsResult,
    value::{CqlValue, Row},
};

pub(crate) enum Verdict {
    Applied,
    /// With the lock table's record, if the row has one.
    Refused(Option<Record<i64>>),
}

pub(crate) fn verdict(rows: QueryRowsResult) -> Result<Verdict, StoreError> {
    let row: Row = rows.first_row().map_err(StoreError::permanent)?;
    read(rows.column_specs().iter().map(|column| column.name()).zip(row.columns))
}

pub(crate) fn applied(verdict: Verdict) -> bool {
    matches!(verdict, Verdict::Applied)
}

fn read<'a>(
    cells: impl Iterator<Item = (&'a str, Option<CqlValue>)>,
) -> Result<Verdict, StoreError> {
    let (mut applied, mut version, mut state) = (None, None, None);
    for cell in cells {
        match cell {
            ("[applied]", Some(CqlValue::Boolean(value))) => applied = Some(value),
            ("version", Some(CqlValue::BigInt(value))) => version = Some(value),
            ("state", Some(CqlValue::Blob(value))) => state = Some(value),
            _ => {}
        }
    }
    match applied {
        Some(true) => Ok(Verdict::Applied),
        Some(false) => Ok(Verdict::Refused(record(version, state))),
        None => Err(StoreError::permanent("the reply to a conditional write has no [applied]")),
    }
}

/// A version without a state is a damaged record, which is then reported as such.
pub(crate) fn record(version: Option<i64>, state: Option<Vec<u8>>) -> Option<Record<i64>> {
    version.map(|version| Record::new(version, state.unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(applied: bool, rest: &[(&'static str, Option<CqlValue>)]) -> Verdict {
        let first = ("[applied]", Some(CqlValue::Boolean(applied)));
        read([first].into_iter().chain(rest.iter().cloned())).unwrap()
    }

    #[test]
    fn both_servers_shapes_are_read() {
        let nulls = [("state", None), ("version", None)];
        let mut old =
            [("state", Some(CqlValue::Blob(vec![1]))), ("version", Some(CqlValue::BigInt(7)))];
        for rest in [&[][..], &nulls, &old] {
            assert!(matches!(reply(true, rest), Verdict::Applied));
        }
        for rest in [&[][..], &nulls] {
            assert!(matches!(reply(false, rest), Verdict::Refused(None)));
        }
        for _ in 0..2 {
            let Verdict::Refused(found) = reply(false, &old) else { panic!("it was refused") };
            assert_eq!(found, Some(Record::new(7, vec![1])));
            old.reverse();
        }
    }

    #[test]
    fn a_reply_without_a_verdict_is_an_error() {
        assert!(read([("version", Some(CqlValue::BigInt(7)))].into_iter()).is_err());
    }
}
