//! What a guard does with its ticket.

use std::{
    sync::{Arc, OnceLock},
    task::{Wake, Waker},
    time::Duration,
};

use async_trait::async_trait;
use tokio::sync::Notify;

use super::{
    client::Event,
    driver::{Owner, Shared},
    ticket::{Cause, State, Ticket},
};
use crate::{BoxFuture, Error, Handle, Hold, Loss, Result};

pub(super) struct TicketHold(Owner, OnceLock<Arc<Watchers>>);

/// A guard's futures from `lost` and `expiring`. They share the ticket's one waker.
#[derive(Default)]
struct Watchers(Notify);

impl Wake for Watchers {
    fn wake(self: Arc<Self>) {
        self.0.notify_waiters();
    }
}

impl TicketHold {
    pub fn new(owner: Owner) -> Self {
        Self(owner, OnceLock::new())
    }
}

#[async_trait]
impl Hold for TicketHold {
    fn validity(&self) -> Result<Duration, Loss> {
        let Owner { driver, address } = &self.0;
        driver
            .step(|shared, now| shared.client.ticket(*address).ok_or(Loss::Released)?.validity(now))
    }

    fn expiring(&self, margin: Duration) -> BoxFuture<'static, ()> {
        let (driver, address) = (self.0.driver.clone(), self.0.address);
        let watchers = self.1.get_or_init(Arc::default).clone();
        let waker = Waker::from(watchers.clone());
        let is_due = move |shared: &mut Shared, now| {
            let left = shared.client.ticket(address).and_then(|ticket| ticket.validity(now).ok());
            if left.is_none_or(|left| left <= margin) {
                return true;
            }
            shared.client.handle(Event::Owner(address, Cause::Watch(margin)), now);
            shared.set_waker(address, &waker);
            false
        };
        Box::pin(async move {
            // The order matters: a change between the look and the wait must not be missed.
            while let (woken, false) = (watchers.0.notified(), driver.step(&is_due)) {
                woken.await;
            }
        })
    }

    async fn release(self: Box<Self>) -> Result<()> {
        self.0.driver.handle(Event::Owner(self.0.address, Cause::Release));
        self.0.until(Ticket::answer).await
    }

    async fn detach(self: Box<Self>, hold: Duration) -> Result<Handle> {
        let Owner { driver, address } = &self.0;
        let held = driver.peek(|shared| {
            let (key, ticket) = (shared.client.key(address.key)?, shared.client.ticket(*address)?);
            let State::Held { token, .. } = ticket.state() else { return None };
            Some(Handle::new(&**key.name(), ticket.next_id(), token))
        });
        if let Some(handle) = &held {
            driver.capabilities.check_detached_hold(handle.key(), hold)?;
            driver.handle(Event::Owner(*address, Cause::Detach(hold)));
        }
        // A guard that is no longer held has its loss as the answer.
        self.0.until(Ticket::answer).await?;
        // Until this, dropping the future leaves the ticket, as nobody has its handle.
        driver.handle(Event::Owner(*address, Cause::Take));
        held.ok_or(Error::Closed)
    }
}
