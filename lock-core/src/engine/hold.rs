//! What a guard does with its ticket.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use async_trait::async_trait;

use super::{
    client::Event,
    context::Address,
    driver::{Driver, Owner},
    ticket::{Action, State, Ticket},
};
use crate::{BoxFuture, Error, Handle, Hold, Loss, Result};

#[async_trait]
impl Hold for Owner {
    fn validity(&self) -> Result<Duration, Loss> {
        self.driver.step(|shared, now| {
            shared.client.ticket(self.address).ok_or(Loss::Released)?.validity(now)
        })
    }

    fn expiring(&self, margin: Duration) -> BoxFuture<'static, ()> {
        Box::pin(Expiring { driver: self.driver.clone(), address: self.address, margin, id: None })
    }

    async fn release(self: Box<Self>) -> Result<()> {
        self.driver.handle(Event::Owner(self.address, Action::Release));
        self.until(Ticket::answer).await
    }

    async fn detach(self: Box<Self>, hold: Duration) -> Result<Handle> {
        let held = self.driver.peek(|shared| {
            let key = shared.client.key(self.address.key)?;
            let ticket = key.ticket(self.address.slot)?;
            let State::Held { token, .. } = ticket.state() else { return None };
            Some(Handle::new(&**key.name(), ticket.next_id(), token))
        });
        if let Some(handle) = &held {
            self.driver.capabilities.check_detached_hold(handle.key(), hold)?;
            self.driver.handle(Event::Owner(self.address, Action::Detach(hold)));
        }
        // A guard that is no longer held has its loss as the answer.
        self.until(Ticket::answer).await?;
        held.ok_or(Error::Closed)
    }
}

struct Expiring {
    driver: Arc<Driver>,
    address: Address,
    margin: Duration,
    /// Its id among the driver's watchers, once it has had to wait.
    id: Option<u64>,
}

impl Future for Expiring {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Self { driver, address, margin, id } = self.get_mut();
        driver.step(|shared, now| {
            let left = shared.client.ticket(*address).and_then(|ticket| ticket.validity(now).ok());
            if left.is_none_or(|left| left <= *margin) {
                return Poll::Ready(());
            }
            shared.client.handle(Event::Owner(*address, Action::Watch(*margin)), now);
            shared.wakers.set_watcher(*address, id, cx.waker());
            Poll::Pending
        })
    }
}

impl Drop for Expiring {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.driver.forget_watcher(self.address, id);
        }
    }
}
