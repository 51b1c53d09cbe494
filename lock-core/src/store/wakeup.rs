use super::TicketId;
use crate::Token;

/// News about one ticket. It only saves time, so it may be late, repeated or lost.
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
