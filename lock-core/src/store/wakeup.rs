use std::{
    fmt,
    sync::{Arc, Weak},
};

use super::TicketId;
use crate::Token;

/// A message about one ticket. It only saves time, so it may be late, repeated or lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wakeup {
    /// What happened.
    pub kind: WakeupKind,
    /// The ticket's id.
    pub id: TicketId,
    /// The ticket's token.
    pub token: Token,
}

/// What a [`Wakeup`] says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WakeupKind {
    /// The ticket was granted. Its owner relies on this without asking again.
    Granted,
    /// The ticket was revoked.
    Revoked,
    /// The ticket is next in line, and a deadline ahead of it has moved closer.
    Recheck,
}

impl Wakeup {
    /// Reads the text that a server-side script publishes: `granted`, `revoked` or `recheck`, the
    /// id and the token, with a space between them.
    pub fn parse(text: &str) -> Option<Self> {
        let mut words = text.split(' ');
        let kind = match words.next()? {
            "granted" => WakeupKind::Granted,
            "revoked" => WakeupKind::Revoked,
            "recheck" => WakeupKind::Recheck,
            _ => return None,
        };
        let id = words.next()?.parse().ok()?;
        Some(Self { kind, id, token: Token::new(words.next()?.parse().ok()?) })
    }
}

/// What takes a client's wake-ups: the engine, or a test in its place.
pub trait Listener: Send + Sync + 'static {
    /// See [`Wakeups::ready`].
    fn ready(&self);

    /// See [`Wakeups::deliver`].
    fn deliver(&self, wakeup: Wakeup);
}

/// The way by which a store's wake-ups reach one client. It does not keep the client alive.
#[derive(Clone)]
pub struct Wakeups(Weak<dyn Listener>);

impl Wakeups {
    /// A way to `listener`.
    pub fn new(listener: &Arc<impl Listener>) -> Self {
        Self(Arc::downgrade(listener) as _)
    }

    /// Says that every wake-up from now on will be delivered. Waiters stop polling, and look once
    /// more for anything that they missed.
    pub fn ready(&self) {
        self.0.upgrade().inspect(|listener| listener.ready());
    }

    /// Delivers one wake-up.
    pub fn deliver(&self, wakeup: Wakeup) {
        self.0.upgrade().inspect(|listener| listener.deliver(wakeup));
    }
}

impl fmt::Debug for Wakeups {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Wakeups").finish_non_exhaustive()
    }
}
