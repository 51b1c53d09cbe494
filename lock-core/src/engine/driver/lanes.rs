//! Sending to a store that takes time to answer, on two lanes with connections of their own.
//!
//! Renewals go on the background lane, which the application cannot block or flood. Requests go on
//! the caller's runtime, which saves two thread switches on each. Either helps the other out.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    task::Poll,
    time::Duration,
};

use futures_util::{StreamExt, future::select, stream::FuturesUnordered};
use tokio::{
    sync::{Notify, SetOnce},
    task::yield_now,
    time::sleep,
};

use super::{Driver, Hosted, Query, Ready, Sender, Snapshots, catch_panic, tasks};
use crate::{
    BoxFuture, StoreError,
    engine::{
        client::{BatchId, Event},
        context::Priority,
    },
    host::in_destructor,
    store::{Batch, ServerId, Store},
};

/// How long requests wait for the caller's lane before the background lane sends them: more than a
/// busy runtime takes to get round to a task, and a fifth of the shortest lease.
const UNATTENDED: Duration = Duration::from_millis(20);
/// How often the caller's runtime must show that it runs, while wake-ups arrive on it. This bounds
/// how long they go unread, at four wake-ups of an idle process a second.
const PROBE_EVERY: Duration = Duration::from_millis(250);
/// How long a lane whose batch has failed leaves the retry to the other: two timer steps.
const HEAD_START: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Caller,
    Background,
}

#[derive(Default)]
struct Signals {
    called: Notify,
    /// Whether the other lane is called for this one's work too.
    needs_help: AtomicBool,
    /// How often it has looked for work, and how many batches it has taken.
    visits: AtomicU64,
    batches: AtomicU64,
}

#[derive(Default)]
struct Lanes {
    caller: Signals,
    background: Signals,
    /// Has a permit if the caller's lane was called since [`watch`] last looked.
    watch_due: Notify,
    /// Set once the caller's runtime has been found blocked or gone.
    stalled: SetOnce<()>,
}

pub(in crate::engine) fn start(
    background: Hosted,
    (callers_store, callers_host): Hosted,
) -> Arc<Driver> {
    let (lanes, (store, host)) = (Arc::new(Lanes::default()), background.clone());
    let driver = Arc::new(Driver::new(background, store.tuning(), lanes.clone()));
    let lane = |side| Lane { driver: driver.clone(), lanes: lanes.clone(), side, sent: Vec::new() };
    tasks::start(&driver);
    tasks::spawn(&driver, &*host, watch(driver.clone(), lanes.clone()));
    tasks::spawn(&driver, &*host, lane(Side::Background).run(store.clone()));
    tasks::spawn(&driver, &*callers_host, lane(Side::Caller).run(callers_store.clone()));

    // Wake-ups too arrive on the caller's runtime, until it first stalls.
    let (listener, signals) = (driver.clone(), lanes.clone());
    tasks::spawn(&driver, &*callers_host, async move {
        select(pin!(signals.stalled.wait()), pin!(tasks::listen(&listener, &*callers_store))).await;
    });
    let listener = driver.clone();
    tasks::spawn(&driver, &*host, async move {
        lanes.stalled.wait().await;
        listener.handle(Event::Pushed(false));
        tasks::listen(&listener, &*store).await;
    });
    driver
}

impl Sender for Lanes {
    fn send(&self, _: &Driver, [holders, waiters, requests]: Ready) {
        if holders || waiters || self.caller.needs_help.load(Relaxed) {
            self.background.called.notify_one();
        }
        if requests || self.background.needs_help.load(Relaxed) {
            self.caller.called.notify_one();
            self.watch_due.notify_one();
        }
    }

    fn read<'a>(&self, driver: &'a Driver, query: Query) -> BoxFuture<'a, Snapshots> {
        Box::pin(tasks::read(driver, query))
    }
}

struct Lane {
    driver: Arc<Driver>,
    lanes: Arc<Lanes>,
    side: Side,
    /// Its batches in flight.
    sent: Vec<BatchId>,
}

impl Lane {
    async fn run(mut self, store: Arc<dyn Store>) {
        let (driver, lanes) = (self.driver.clone(), self.lanes.clone());
        let own = if self.side == Side::Caller { &lanes.caller } else { &lanes.background };
        let (mut in_flight, mut failed) = (FuturesUnordered::new(), false);
        loop {
            own.visits.fetch_add(1, Relaxed);
            while let Some((id, batch)) =
                driver.step(|shared, now| shared.client.poll_batch(|server| self.room(server), now))
            {
                own.batches.fetch_add(1, Relaxed);
                own.needs_help.store(failed, Relaxed);
                self.sent.push(id);
                in_flight.push(apply(&driver, &*store, id, batch));
            }
            let has_left = |lowest| driver.peek(|shared| shared.client.has_ready(lowest));
            match self.side {
                Side::Caller if has_left(Priority::Request) => lanes.watch_due.notify_one(),
                // The caller's lane takes renewals first, so while they are behind, requests wait.
                Side::Background if has_left(Priority::WaiterRenewal) => {
                    lanes.caller.called.notify_one()
                }
                _ => {}
            }
            // The retry goes on the other lane if it can, in case only this one is at fault.
            let called = async {
                own.called.notified().await;
                if failed {
                    sleep(HEAD_START).await;
                }
            };
            tokio::select! {
                biased;
                Some((id, keys, succeeded)) = in_flight.next() => {
                    self.sent.retain(|&sent| sent != id);
                    if !succeeded {
                        failed = true;
                        own.needs_help.store(true, Relaxed);
                    }
                    // Several callers all get their turn first, so that they share a batch again.
                    if keys > 1 {
                        yield_now().await;
                    }
                }
                () = called => {
                    if std::mem::take(&mut failed) {
                        own.needs_help.store(false, Relaxed);
                    }
                }
            }
        }
    }

    /// The lowest priority that this lane may send to a server now.
    fn room(&self, server: ServerId) -> Option<Priority> {
        let most = self.driver.tuning.batches;
        let sent = self.sent.iter().filter(|id| id.server == server).count();
        // When it helps out, the background lane keeps room for renewals, if it has two batches.
        let helps = self.lanes.caller.needs_help.load(Relaxed) && sent + most.min(2) <= most;
        (sent < most).then_some(match self.side {
            Side::Background if !helps => Priority::WaiterRenewal,
            _ => Priority::Request,
        })
    }
}

/// Its runtime has shut down, or the client has finished.
impl Drop for Lane {
    fn drop(&mut self) {
        if self.side == Side::Caller {
            self.lanes.stalled.set(()).ok();
            self.lanes.caller.needs_help.store(true, Relaxed);
            self.lanes.background.called.notify_one();
        }
        for &id in &self.sent {
            let gone = StoreError::transient("the runtime that was sending has shut down");
            in_destructor(|| self.driver.handle(Event::Reply(id, Err(gone))));
        }
    }
}

/// A batch's id, its number of keys, and whether all went well.
type Ended = (BatchId, usize, bool);

/// Sends a batch, and hands in its reply.
async fn apply(driver: &Driver, store: &dyn Store, id: BatchId, batch: Batch) -> Ended {
    let mut call = pin!(catch_panic(async { store.apply(&batch).await }));
    let mut timer = pin!(sleep(id.times_out_at - driver.now()));
    let replies = poll_fn(|cx| {
        // The client gives a batch up while its runtime is blocked, and it must not go out after
        // that. The runtime's timers have not run by then, so only the clock can tell.
        if driver.now() >= id.times_out_at || timer.as_mut().poll(cx).is_ready() {
            return Poll::Ready(Err(StoreError::silence(batch.timeout)));
        }
        call.as_mut().poll(cx)
    });
    let replies = replies.await;
    let succeeded = replies.as_ref().is_ok_and(|replies| replies.iter().all(Result::is_ok));
    driver.handle(Event::Reply(id, replies));
    (id, batch.keys.len(), succeeded)
}

/// Calls in the background lane when the caller's takes no batch: it is full, blocked or gone.
async fn watch(driver: Arc<Driver>, lanes: Arc<Lanes>) {
    let Lanes { caller, background, watch_due, stalled } = &*lanes;
    loop {
        let listens = driver.peek(|shared| shared.client.is_pushed() && !shared.client.is_empty());
        tokio::select! {
            biased;
            () = watch_due.notified() => {}
            () = sleep(PROBE_EVERY), if listens && !stalled.initialized() => {}
        }
        let (visits, batches) = (caller.visits.load(Relaxed), caller.batches.load(Relaxed));
        caller.called.notify_one();
        sleep(UNATTENDED).await;
        if caller.visits.load(Relaxed) == visits {
            stalled.set(()).ok();
        }
        let waits = driver.peek(|shared| shared.client.has_ready(Priority::Request));
        if waits && caller.batches.load(Relaxed) == batches {
            caller.needs_help.store(true, Relaxed);
            background.called.notify_one();
        }
    }
}
