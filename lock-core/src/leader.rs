//! Leader election: the leader is the key's exclusive holder.

use std::{ops::Deref, time::Duration};

use crate::{DistributedLock, Error, Guard, Mode, Request, Result, TicketStatus, Token};

/// The pause between two looks at who leads, and between two campaigns in an outage.
const PAUSE: Duration = Duration::from_millis(200);

/// A term as leader. It is a [`Guard`], so watch [`lost`](Guard::lost) and fence with the token.
#[derive(Debug)]
#[must_use = "dropping it resigns"]
pub struct Leadership(Guard);

impl Leadership {
    /// Steps down, so that the next candidate leads. Errors as [`Guard::release`] does.
    pub async fn resign(self) -> Result<()> {
        self.0.release().await
    }
}

impl Deref for Leadership {
    type Target = Guard;

    fn deref(&self) -> &Guard {
        &self.0
    }
}

/// Follows who leads a key, by reading its status five times a second. It can miss a shorter term.
#[derive(Debug)]
pub struct LeaderWatch<'a, L: ?Sized> {
    locks: &'a L,
    key: String,
    reported: Option<Option<Token>>,
}

impl<'a, L: DistributedLock + ?Sized> LeaderWatch<'a, L> {
    pub(crate) fn new(locks: &'a L, key: String) -> Self {
        Self { locks, key, reported: None }
    }

    /// Gives the present leader on the first call, and then waits for each change. `None` means
    /// that nobody leads.
    ///
    /// # Errors
    /// Those of [`status`](DistributedLock::status). The watch can be used again afterwards.
    ///
    /// # Cancel safety
    /// Dropping the future loses no change.
    pub async fn changed(&mut self) -> Result<Option<TicketStatus>> {
        loop {
            let leader = current(self.locks, &self.key).await?;
            let token = leader.as_ref().map(|leader| leader.token);
            if self.reported.replace(token) != Some(token) {
                return Ok(leader);
            }
            tokio::time::sleep(PAUSE).await;
        }
    }
}

pub(crate) async fn current(
    locks: &(impl DistributedLock + ?Sized),
    key: &str,
) -> Result<Option<TicketStatus>> {
    let mut holders = locks.status(key).await?.holders.into_iter();
    Ok(holders.find(|holder| holder.mode == Mode::Exclusive && !holder.revoked))
}

pub(crate) async fn campaign(
    locks: &(impl DistributedLock + ?Sized),
    request: Request,
) -> Result<Leadership> {
    if request.get_mode() != Mode::Exclusive {
        let key = request.key();
        return Err(Error::Invalid(format!("key {key:?}: a campaign must be exclusive")));
    }
    loop {
        match locks.acquire(request.clone()).await {
            Err(Error::Store { source, .. })
                if !source.is_permanent() && request.get_timeout().is_none() =>
            {
                tracing::warn!(key = ?request.key(), error = %source, "still campaigning");
                tokio::time::sleep(PAUSE).await;
            }
            granted => return granted.map(Leadership),
        }
    }
}
