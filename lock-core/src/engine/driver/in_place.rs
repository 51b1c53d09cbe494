//! Sending to a store that never waits: whoever makes a key ready applies its batch there and then.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::time::sleep;

use super::{
    Driver, Hosted, Query, Ready, Sender, Shared, Snapshots, catch_panic, no_clock, tasks,
};
use crate::{
    BoxFuture, StoreError,
    engine::{client::Event, context::Priority},
    host::Host,
    store::Wakeups,
};

/// A poll is answered at once, so without a pause its loop would never yield.
const SHORTEST_POLL_PAUSE: Duration = Duration::from_millis(1);
/// How late the timer may be before the standby steps in: half of the tenth of the shortest lease
/// in which `lost()` has to fire.
const LATE: Duration = Duration::from_millis(5);

struct InPlace;

pub(in crate::engine) fn start((store, host): Hosted, background: &dyn Host) -> Arc<Driver> {
    let mut tuning = store.tuning();
    let (shortest, longest) = tuning.poll_pauses.into_inner();
    tuning.poll_pauses = shortest.max(SHORTEST_POLL_PAUSE)..=longest;
    let driver = Arc::new(Driver::new((store.clone(), host), tuning, Arc::new(InPlace)));
    tasks::start(&driver);
    tasks::spawn(&driver, background, standby_timer(driver.clone()));

    // The first poll subscribes, so that no wake-up is missed. After it the future is only kept.
    let (client, wakeups) = (driver.client_id, Wakeups::new(&driver));
    let mut listening = Box::pin(async move { drop(store.listen(client, &wakeups).await) });
    if listening.as_mut().now_or_never().is_none() {
        tasks::spawn(&driver, background, listening);
    }
    driver
}

impl Sender for InPlace {
    fn send(&self, driver: &Driver, _: Ready) {
        // No time to speak of passes, and an earlier time only shortens a lease.
        let next = |reply: Option<Event>| {
            let step = |shared: &mut Shared, now| {
                reply.into_iter().for_each(|reply| shared.client.handle(reply, now));
                shared.client.poll_batch(|_| Some(Priority::Request), now)
            };
            driver.run(no_clock, step, drop)
        };
        let mut reply = None;
        while let Some((id, batch)) = next(reply) {
            let replies = catch_panic(async { driver.store.apply(&batch).await }).now_or_never();
            let waited = || Err(StoreError::permanent("a store that runs in place had to wait"));
            reply = Some(Event::Reply(id, replies.unwrap_or_else(waited)));
        }
    }

    fn read<'a>(&self, driver: &'a Driver, query: Query) -> BoxFuture<'a, Snapshots> {
        Box::pin(async move { query.run(&*driver.store).await })
    }
}

/// The timer is on the caller's runtime, for the sake of a paused clock. This one steps in only
/// when that is late, because its thread is blocked or gone.
async fn standby_timer(driver: Arc<Driver>) {
    loop {
        let alarm = tasks::until_alarm(&driver).await;
        sleep(LATE).await;
        driver.step(|shared, now| (shared.alarm == alarm).then(|| tasks::ring(shared, now)));
    }
}
