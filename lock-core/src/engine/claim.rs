//! A caller's end of an entry in the state machine. Dropping it gives the entry up.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use async_trait::async_trait;

use super::{
    detached,
    shared::Shared,
    state::{Plan, Slot, State},
    time::Time,
};
use crate::{
    BoxFuture, Handle, Hold, Loss, Result, Token,
    store::{Op, Outcome, TicketId},
};

pub(super) struct Claim {
    pub shared: Arc<Shared>,
    pub slot: Slot,
}

impl Claim {
    /// Asks for a ticket. The claim exists before anything is sent, so nothing can leak.
    pub fn enter(shared: &Arc<Shared>, key: &Arc<str>, plan: Plan) -> Result<Self> {
        let slot = shared.update(|state, now| state.enter(key, plan, now))?;
        Ok(Self { shared: shared.clone(), slot })
    }

    /// Waits until `look` finds what it is after, looking again whenever the entry changes.
    pub async fn wait<T>(&self, mut look: impl FnMut(&mut State, Slot, Time) -> Option<T>) -> T {
        poll_fn(|cx| {
            self.shared.update(|state, now| match look(state, self.slot, now) {
                Some(found) => Poll::Ready(found),
                None => {
                    state.set_waker(self.slot, cx.waker());
                    Poll::Pending
                }
            })
        })
        .await
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.shared.update_on_drop(|state, now| state.disown(self.slot, now));
    }
}

#[async_trait]
impl Hold for Claim {
    fn validity(&self) -> Result<Duration, Loss> {
        self.shared.update(|state, now| state.validity(self.slot, now))
    }

    fn expiring(&self, margin: Duration) -> BoxFuture<'static, ()> {
        Box::pin(Expiring { shared: self.shared.clone(), slot: self.slot, margin, watcher: None })
    }

    async fn release(self: Box<Self>) -> Result<()> {
        self.shared.update(|state, now| state.release(self.slot, now))?;
        self.wait(State::answer).await.map(drop)
    }

    async fn detach(self: Box<Self>, hold: Duration) -> Result<Handle> {
        detached::detach(*self, hold).await
    }
}

/// Sends one operation until it is answered, in order with the client's others on that key.
pub(super) async fn call(shared: &Arc<Shared>, key: &Arc<str>, op: Op) -> Result<Outcome> {
    let slot = shared.update(|state, now| state.call(key, op, now))?;
    Claim { shared: shared.clone(), slot }.wait(State::answer).await
}

/// Waits for the leaves of guards that this client has already dropped, so that a read shows them.
pub(super) async fn after_leaves(shared: &Arc<Shared>, key: &str) -> Result<()> {
    if shared.update(|state, _| state.has_leaves_on(key)) {
        call(shared, &key.into(), Op::Check { id: TicketId(0, 0), token: Token::new(0) }).await?;
    }
    Ok(())
}

struct Expiring {
    shared: Arc<Shared>,
    slot: Slot,
    margin: Duration,
    watcher: Option<u64>,
}

impl Future for Expiring {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.watcher = self.shared.update(|state, now| {
            state.watch(self.slot, self.watcher, self.margin, cx.waker(), now)
        });
        if self.watcher.is_some() { Poll::Pending } else { Poll::Ready(()) }
    }
}

impl Drop for Expiring {
    fn drop(&mut self) {
        if let Some(watcher) = self.watcher {
            self.shared.update_on_drop(|state, _| state.unwatch(self.slot, watcher));
        }
    }
}
