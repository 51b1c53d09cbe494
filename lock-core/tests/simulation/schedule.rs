//! What happens in one run. Times are in milliseconds.

use proptest::{collection::vec, option::weighted, prelude::*};

pub const LEASE: u64 = 200;
/// Faults start before this, and the network is calm after it.
pub const CALM: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StoreKind {
    Batch,
    CompareAndSet,
}

#[derive(Clone, Debug)]
pub struct Schedule {
    /// Decides each message's fate.
    pub seed: u64,
    pub clients: Vec<ClientPlan>,
    /// When the batch store crashes, and forgets what was not durable.
    pub store_crash: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct ClientPlan {
    /// How fast its clock runs, from -1 to 1 times the most that is allowed.
    pub drift: f64,
    /// The share of its messages that meet a fault, in percent.
    pub lossiness: u8,
    pub trouble: Option<(u64, Trouble)>,
    pub tasks: Vec<Vec<Action>>,
}

#[derive(Clone, Copy, Debug)]
pub enum Trouble {
    Pause(u64),
    Partition(u64),
    Crash,
}

#[derive(Clone, Debug)]
pub struct Action {
    pub after: u64,
    pub ask: Ask,
    /// The whole action is dropped at whatever await it has reached by then.
    pub cancel_after: Option<u64>,
}

#[derive(Clone, Debug)]
pub enum Ask {
    Lock { share: Share, timeout: Option<u64>, limit: Option<Limit>, hold: u64, end: End },
    Named { name: u8, hold: u64 },
    Revoke,
}

#[derive(Clone, Copy, Debug)]
pub enum Share {
    Exclusive,
    Shared,
    /// Of a semaphore of 3, on another key.
    Permits(u32),
}

#[derive(Clone, Copy, Debug)]
pub enum Limit {
    Expiry(u64),
    MinHold(u64),
}

#[derive(Clone, Copy, Debug)]
pub enum End {
    Drop,
    Release,
    /// Detaches, and then has this many clients race to resume, or with none releases the handle.
    Detach(usize),
}

impl ClientPlan {
    pub fn is_healthy(&self) -> bool {
        self.lossiness == 0 && self.trouble.is_none()
    }

    /// Whether it can leave a ticket behind on purpose.
    pub fn may_keep(&self) -> bool {
        self.tasks.iter().flatten().any(|action| match action.ask {
            Ask::Lock { limit, end, .. } => {
                matches!(limit, Some(Limit::MinHold(_))) || matches!(end, End::Detach(_))
            }
            Ask::Named { .. } => true,
            Ask::Revoke => false,
        })
    }
}

fn time() -> impl Strategy<Value = u64> {
    prop_oneof![2 => 0..4u64, 2 => 0..40u64, 1 => 0..2 * LEASE]
}

fn action() -> impl Strategy<Value = Action> {
    let share = prop_oneof![
        5 => Just(Share::Exclusive),
        2 => Just(Share::Shared),
        1 => (1..=3u32).prop_map(Share::Permits),
    ];
    let limit = prop_oneof![
        (1..LEASE * 2).prop_map(Limit::Expiry),
        (1..LEASE * 2).prop_map(Limit::MinHold)
    ];
    let end = prop_oneof![4 => Just(End::Drop), 2 => Just(End::Release), 1 => (0..3usize).prop_map(End::Detach)];
    let lock = (share, weighted(0.25, time()), weighted(0.15, limit), time(), end).prop_map(
        |(share, timeout, limit, hold, end)| Ask::Lock { share, timeout, limit, hold, end },
    );
    let named = (0..2u8, time()).prop_map(|(name, hold)| Ask::Named { name, hold });
    let ask = prop_oneof![14 => lock, 3 => named, 1 => Just(Ask::Revoke)];
    (time(), ask, weighted(0.25, time())).prop_map(|(after, ask, cancel_after)| Action {
        after,
        ask,
        cancel_after,
    })
}

pub fn any() -> impl Strategy<Value = Schedule> {
    let trouble = prop_oneof![
        (1..LEASE * 2).prop_map(Trouble::Pause),
        (1..LEASE * 2).prop_map(Trouble::Partition),
        Just(Trouble::Crash),
    ];
    let client = (
        -1.0..=1.0,
        prop_oneof![Just(0u8), 1..60u8],
        weighted(0.4, (0..CALM / 2, trouble)),
        vec(vec(action(), 1..4), 1..4),
    );
    let client = client.prop_map(|(drift, lossiness, trouble, tasks)| ClientPlan {
        drift,
        lossiness,
        trouble,
        tasks,
    });
    (proptest::num::u64::ANY, vec(client, 2..4), weighted(0.2, 0..CALM / 2))
        .prop_map(|(seed, clients, store_crash)| Schedule { seed, clients, store_crash })
}
