//! One key's [`Queue`] on its own clock, and the wake-ups that it requires and allows.

use std::{collections::BTreeSet, time::Duration};

use lock_core::{
    KeyStatus, Token,
    store::{ClientId, Now, Op, Outcome, Queue, Ticket, TicketId, Wakeup, WakeupKind, micros},
};

pub const SHORT: Duration = Duration::from_secs(1);
pub const LONG: Duration = Duration::from_secs(1000);
const BATCH: Duration = Duration::from_millis(1);

/// A wake-up, and the client that it is for.
pub type Addressed = (ClientId, Wakeup);

#[derive(Default)]
pub struct Reference {
    pub queue: Queue,
    elapsed: Duration,
    /// The tickets whose id was changed, which may have brought their deadlines closer.
    renamed: BTreeSet<Token>,
    /// Every wake-up that has been true at some point. One may be late or repeated, and a store
    /// may grant in the middle of a batch.
    pub allowed: Vec<Addressed>,
}

/// What a batch must lead to.
#[derive(Default)]
pub struct Expected {
    pub now: u64,
    pub outcomes: Vec<Outcome>,
    pub wakeups: Vec<Addressed>,
}

impl Reference {
    /// The time of the next batch.
    pub fn now(&self) -> Now {
        Now::exactly(micros(self.elapsed + BATCH))
    }

    pub fn apply(&mut self, client: ClientId, ops: &[Op]) -> Expected {
        let (now, known_to) = (self.now(), self.queue.last_token());
        self.elapsed += BATCH;
        let mut stepwise = self.queue.clone();
        for op in ops {
            let before: Vec<_> = stepwise.tickets().map(|t| (t.token, t.id)).collect();
            stepwise.apply(client, std::slice::from_ref(op), now, &mut Vec::new());
            let was_renamed = |t: &&Ticket| {
                before.binary_search_by_key(&t.token, |b| b.0).is_ok_and(|at| before[at].1 != t.id)
            };
            self.renamed.extend(stepwise.tickets().filter(was_renamed).map(|t| t.token));
            self.allow_what_is_true(&stepwise);
        }
        let mut wakeups = Vec::new();
        let outcomes = self.queue.apply(client, ops, now, &mut wakeups);
        self.allowed.extend(&wakeups);

        // A store may leave out a wake-up that tells its client nothing.
        wakeups.retain(|&(to, Wakeup { kind, id, token })| {
            let ticket = self.queue.tickets().find(|ticket| ticket.token == token);
            let replied = to == client && outcomes.contains(&Outcome::Granted(token));
            let mut ahead = self.queue.tickets().take_while(|ticket| ticket.token < token);
            id != TicketId::ownerless(token)
                && match kind {
                    WakeupKind::Revoked => true,
                    WakeupKind::Granted => {
                        !replied && ticket.is_some_and(|t| t.id == id && !t.revoked)
                    }
                    WakeupKind::Recheck => {
                        token.get() <= known_to && ahead.any(|t| self.renamed.contains(&t.token))
                    }
                }
        });
        Expected { now: now.earliest, outcomes, wakeups }
    }

    /// Lets every short lease end. A store that is being tidied may notice at any point.
    pub fn pause(&mut self) {
        self.elapsed += 2 * SHORT;
        let ends = self.queue.tickets().map(|ticket| ticket.deadline);
        let ends: BTreeSet<_> = ends.filter(|&end| end <= self.now().earliest).collect();
        let mut tidied = self.queue.clone();
        for end in ends {
            tidied.apply(ClientId(0), &[], Now::exactly(end), &mut Vec::new());
            self.allow_what_is_true(&tidied);
        }
    }

    fn allow_what_is_true(&mut self, queue: &Queue) {
        let holders = KeyStatus::from(queue.snapshot("", 0)).holders.len();
        let kinds = std::iter::repeat_n(WakeupKind::Granted, holders).chain([WakeupKind::Recheck]);
        for (kind, &Ticket { client, id, token, .. }) in kinds.zip(queue.tickets()) {
            let wakeup = (client, Wakeup { kind, id, token });
            if !self.allowed.contains(&wakeup) {
                self.allowed.push(wakeup);
            }
        }
    }
}
