//! The tasks that drive one client: timers, senders, the listener, tidying and reads.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    sync::oneshot,
    task::yield_now,
    time::{Instant, sleep, timeout},
};

use super::{
    Background, CALL_PATIENCE, Host,
    shared::Shared,
    state::{Role, State},
    time::Time,
};
use crate::{
    StoreError,
    store::{Batch, Store, Wakeup, WakeupKind},
};

/// tokio's timers stand still while the machine is suspended, so none is trusted for longer.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// The way by which a store's wake-ups reach one client.
#[derive(Clone, Debug)]
pub struct Wakeups(Weak<Shared>);

impl Wakeups {
    pub(super) fn new(shared: &Arc<Shared>) -> Self {
        Self(Arc::downgrade(shared))
    }

    /// Says that every wake-up from now on will be delivered. Waiters stop polling, and look once
    /// more for anything that they missed.
    pub fn ready(&self) {
        if let Some(shared) = self.0.upgrade() {
            shared.update(|state, now| state.set_pushed(true, now));
        }
    }

    /// Delivers one wake-up.
    pub fn deliver(&self, wakeup: Wakeup) {
        let Some(shared) = self.0.upgrade() else { return };
        // A simulated outage lets a revocation through, so that a test can always end a hold.
        if wakeup.kind == WakeupKind::Revoked || shared.check_reachable().is_ok() {
            shared.update(|state, now| state.wake(wakeup, now));
        }
    }

    /// Whether the client still exists.
    pub fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }
}

pub(super) fn start(shared: &Arc<Shared>, work_store: Arc<dyn Store>, work_host: &dyn Host) {
    let host = &*shared.host;
    spawn(shared, host, timer(shared.clone()));
    spawn(shared, host, tidy(shared.clone()));
    if shared.profile.immediate {
        spawn(shared, &Background, standby_timer(shared.clone()));
        return;
    }
    // Wake-ups arrive on the caller's runtime, which saves a thread switch, until it first stalls.
    let (near, far, store) = (shared.clone(), shared.clone(), work_store.clone());
    spawn(shared, work_host, async move {
        tokio::select! {
            biased;
            () = near.until(State::has_stalled) => {}
            () = listen(&near, &*store) => {}
        }
    });
    spawn(shared, host, async move {
        far.until(State::has_stalled).await;
        far.update(|state, now| state.set_pushed(false, now));
        listen(&far, &*far.store).await;
    });
    spawn(shared, host, Sender::new(shared, Role::Keep).run(shared.store.clone()));
    spawn(shared, work_host, Sender::new(shared, Role::Work).run(work_store));
}

/// Runs `task` until the client is closed and has nothing left to look after.
fn spawn(shared: &Arc<Shared>, host: &dyn Host, task: impl Future<Output = ()> + Send + 'static) {
    let shared = shared.clone();
    host.spawn(Box::pin(async move {
        tokio::select! {
            biased;
            () = task => {}
            () = shared.until(State::is_finished) => {}
        }
    }));
}

async fn timer(shared: Arc<Shared>) {
    loop {
        let (next, now) = shared.update(|state, now| (state.tick(now), now));
        sleep_or_alarm(&shared, 0, next, now).await;
    }
}

/// A store that runs in place has its timer on the caller's runtime, for the sake of a paused
/// clock. This one steps in only when that timer is late, because its thread is blocked or gone.
async fn standby_timer(shared: Arc<Shared>) {
    loop {
        let (next, now) = shared.update(|state, now| (state.next_tick(), now));
        if next > now {
            sleep_or_alarm(&shared, 1, next, now).await;
            continue;
        }
        sleep(Duration::from_millis(10)).await;
        shared.update(|state, now| (state.next_tick() == next).then(|| state.tick(now)));
    }
}

async fn sleep_or_alarm(shared: &Shared, timer: usize, next: Time, now: Time) {
    let alarm = shared.timers[timer].notified();
    if next == Time::NEVER {
        alarm.await;
    } else if next <= now {
        yield_now().await;
    } else {
        timeout((next - now).min(LONGEST_SLEEP), alarm).await.ok();
    }
}

/// Sends one role's batches. If its runtime shuts down, dropping it hands its work to the other.
struct Sender {
    shared: Arc<Shared>,
    role: Role,
}

impl Sender {
    fn new(shared: &Arc<Shared>, role: Role) -> Self {
        Self { shared: shared.clone(), role }
    }

    async fn run(self, store: Arc<dyn Store>) {
        let mut flights = FuturesUnordered::new();
        loop {
            while flights.len() < self.shared.profile.batches
                && let Some((flight, batch)) =
                    self.shared.update(|state, now| state.take_off(self.role, now))
            {
                flights.push(self.fly(&*store, flight, batch));
            }
            tokio::select! {
                biased;
                Some(several_callers) = flights.next() => {
                    // They all get their turn first, so that their next steps share a batch too.
                    if several_callers {
                        yield_now().await;
                    }
                }
                () = self.shared.senders[self.role as usize].notified() => {}
            }
        }
    }

    async fn fly(&self, store: &dyn Store, flight: u64, batch: Batch) -> bool {
        let replies = tokio::select! {
            // A batch that was given up while this runtime was blocked must not go out now.
            biased;
            () = sleep(batch.patience) => Err(StoreError::silence(batch.patience)),
            replies = self.shared.apply(store, &batch) => replies,
        };
        self.shared.update(|state, now| state.land(flight, replies, now));
        batch.keys.len() > 1
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.shared.update_on_drop(|state, now| state.retire(self.role, now));
    }
}

async fn listen(shared: &Arc<Shared>, store: &dyn Store) {
    const FIRST_PAUSE: Duration = Duration::from_millis(10);
    const LONGEST_PAUSE: Duration = Duration::from_secs(2);
    shared.until(State::has_waited).await;
    let wakeups = Wakeups::new(shared);
    let mut pause = FIRST_PAUSE;
    loop {
        let ended = store.listen(shared.client, &wakeups).await;
        let worked = shared.update(|state, now| state.set_pushed(false, now));
        let Err(error) = ended else { return };
        tracing::debug!(%error, "no wake-ups for now, so waiters poll");
        pause = if worked { FIRST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
        sleep(pause).await;
    }
}

async fn tidy(shared: Arc<Shared>) {
    let Some(every) = shared.profile.tidy_every else { return };
    loop {
        shared.until(State::is_untidy).await;
        shared.update(|state, _| state.mark_tidy());
        sleep(every).await;
        if let Ok(Err(error)) = timeout(every, shared.store.tidy()).await {
            tracing::debug!(%error, "could not tidy the store");
        }
    }
}

/// Reads on the client's own runtime, where the store's connections live, retrying for a while.
pub(super) async fn read<T, F>(
    shared: &Arc<Shared>,
    patience: Duration,
    attempt: impl Fn(Arc<dyn Store>) -> F + Send + 'static,
) -> Result<T, StoreError>
where
    T: Send + 'static,
    F: Future<Output = Result<T, StoreError>> + Send,
{
    if shared.profile.immediate {
        shared.check_reachable()?;
        return attempt(shared.store.clone()).await;
    }
    let (host, shared) = (&shared.host, shared.clone());
    let retried = async move {
        let (started, mut pause) = (Instant::now(), Duration::from_millis(5));
        loop {
            shared.check_reachable()?;
            let read = timeout(patience, attempt(shared.store.clone())).await;
            match read.unwrap_or_else(|_| Err(StoreError::silence(patience))) {
                Err(error)
                    if !error.is_permanent() && started.elapsed() + pause < CALL_PATIENCE =>
                {
                    sleep(pause).await;
                    pause *= 2;
                }
                read => return read,
            }
        }
    };
    let (mut answer, answered) = oneshot::channel();
    host.spawn(Box::pin(async move {
        tokio::select! {
            biased;
            () = answer.closed() => {}
            read = retried => drop(answer.send(read)),
        }
    }));
    answered
        .await
        .unwrap_or_else(|_| Err(StoreError::permanent("the client's runtime has shut down")))
}
