use std::{collections::HashMap, time::Duration};

/// What happened on one key. Times are on one clock.
#[derive(Clone, Debug, Default)]
pub struct History {
    /// Every exclusive grant, in any order.
    pub grants: Vec<Grant>,
    /// Looks at the key's status.
    pub sightings: Vec<Sighting>,
    /// Each value that the counter accepted, in order. Each should be one above the last.
    pub writes: Vec<u64>,
    /// How many reads and writes the counter refused, because it had seen a higher token.
    pub fenced: usize,
    /// Each fault, with when it lasted.
    pub faults: Vec<(String, Span)>,
    /// When the run began and ended.
    pub span: Span,
}

/// A stretch of time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Span {
    /// Its start.
    pub from: Duration,
    /// Its end.
    pub to: Duration,
}

/// One guard.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grant {
    /// Its token.
    pub token: u64,
    /// When `lock` was called.
    pub asked: Duration,
    /// From when it was seen held, until its release began or its `valid_for` ran out.
    pub valid: Span,
}

/// The waiters that `status` showed.
#[derive(Clone, Debug)]
pub struct Sighting {
    /// When the answer came.
    pub at: Duration,
    /// Their tokens.
    pub waiters: Vec<u64>,
}

/// A broken promise.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Violation {
    /// Two guards were valid at once.
    Overlap(Grant, Grant),
    /// The second grant came later, and its token is not higher.
    TokenOrder(Grant, Grant),
    /// The second grant was asked for after the first showed as a waiter, and came before it.
    Overtaken(Grant, Grant),
    /// The counter accepted this value in place of the one that was due.
    LostUpdate {
        /// One above the value before.
        due: u64,
        /// What was written.
        written: u64,
    },
    /// Nothing was granted for this long, with no fault to excuse it.
    Stall(Span),
}

impl History {
    /// Finds every violation. A wait of up to `patience` after a grant or a fault is no stall.
    pub fn check(&self, patience: Duration) -> Vec<Violation> {
        let mut grants = self.grants.clone();
        grants.sort_by_key(|grant| grant.valid.from);
        let mut found = Vec::new();
        for (&earlier, &later) in grants.iter().zip(grants.iter().skip(1)) {
            if later.valid.from < earlier.valid.to {
                found.push(Violation::Overlap(earlier, later));
            }
            if later.token <= earlier.token {
                found.push(Violation::TokenOrder(earlier, later));
            }
        }
        found.extend(self.overtakings(&grants));
        let dues = [0].iter().chain(&self.writes).map(|value| value + 1);
        let lost = dues.zip(&self.writes).filter(|(due, written)| due != *written);
        found.extend(lost.map(|(due, &written)| Violation::LostUpdate { due, written }));
        found.extend(self.stalls(&grants, patience));
        found
    }

    fn overtakings(&self, grants: &[Grant]) -> Vec<Violation> {
        let mut first_seen = HashMap::new();
        for Sighting { at, waiters } in &self.sightings {
            waiters.iter().for_each(|&token| _ = first_seen.entry(token).or_insert(*at));
        }
        let mut last_asked: Option<Grant> = None;
        let overtaken = |grant: &Grant| {
            let seen = first_seen.get(&grant.token);
            let overtaker = last_asked.filter(|other| seen.is_some_and(|&seen| other.asked > seen));
            last_asked = last_asked.into_iter().chain([*grant]).max_by_key(|grant| grant.asked);
            Some(Violation::Overtaken(*grant, overtaker?))
        };
        grants.iter().filter_map(overtaken).collect()
    }

    fn stalls(&self, grants: &[Grant], patience: Duration) -> Vec<Violation> {
        let moments = grants.iter().map(|grant| grant.valid.from).chain([self.span.to]);
        let mut busy: Vec<Span> = moments.map(|at| Span { from: at, to: at }).collect();
        busy.extend(self.faults.iter().map(|&(_, span)| span));
        busy.sort_by_key(|span| span.from);
        let mut quiet_from = self.span.from;
        let stall = |next: Span| {
            let quiet = Span { from: quiet_from, to: next.from };
            quiet_from = quiet_from.max(next.to);
            (quiet.to > quiet.from + patience).then_some(Violation::Stall(quiet))
        };
        busy.into_iter().filter_map(stall).collect()
    }
}
