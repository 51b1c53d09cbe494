//! Locks that outlive their process: detaching, handles and named requests.

use std::{sync::Arc, time::Duration};

use sha2::{Digest, Sha256};
use tracing::Instrument;

use super::{
    acquire,
    claim::{Claim, call},
    shared::Shared,
    state::{Origin, Plan, State},
};
use crate::{
    Error, Guard, Handle, Loss, Request, Result,
    request::check_lease,
    store::{Op, Outcome, TicketId},
};

pub(super) async fn acquire(
    shared: &Arc<Shared>,
    request: &Request,
    hold: Duration,
) -> Result<Handle> {
    let plan = Plan { expiry: Duration::MAX, ..acquire::plan(shared, request)? };
    check_hold(shared, request.key(), hold)?;
    let detached = async {
        match request.get_name() {
            Some(name) => named(shared, request, plan, name, hold).await,
            None => detach(acquire::hold(shared, request, plan).await?.0, hold).await,
        }
    };
    detached.instrument(acquire::span(request)).await
}

/// Moves the ticket to an id that this client never renews or leaves.
pub(super) async fn detach(claim: Claim, hold: Duration) -> Result<Handle> {
    let shared = &claim.shared;
    let (key, from, token) = shared.update(|state, now| state.end_for_detach(claim.slot, now))?;
    check_hold(shared, &key, hold)?;
    let to = shared.update(|state, _| state.redirect(claim.slot, hold));
    let outcome = call(shared, &key, Op::Transfer { from, to, token, lease: hold }).await?;
    confirm(&key, &outcome, Loss::Removed)?;
    shared.update(|state, _| state.forget(claim.slot));
    Ok(Handle::new(&*key, to, token))
}

/// Every attempt waits on one ticket, whose id comes from the name, and moves it to a second such
/// id once granted. A cancelled attempt leaves only the first id, so it cannot release a handle
/// that another attempt has returned.
async fn named(
    shared: &Arc<Shared>,
    request: &Request,
    mut plan: Plan,
    name: &str,
    hold: Duration,
) -> Result<Handle> {
    let (key, [waiting, held]) = (&request.key, ids_for(request, name));
    let handle = |outcome: Outcome| match outcome {
        Outcome::Revoked => Err(Error::lost(key, Loss::Revoked)),
        outcome => Ok(outcome.token().map(|token| Handle::new(&**key, held, token))),
    };
    plan.origin = Origin::Named { id: waiting, since: shared.update(|_, now| now) };
    loop {
        // Joining comes before looking for an earlier attempt's handle. The other way round, that
        // attempt could detach in between, and this one would queue behind it.
        let claim = Claim::enter(shared, key, plan.clone())?;
        match claim.wait(State::entered).await {
            Ok(()) | Err(Error::Timeout { .. } | Error::QueueFull { .. } | Error::Lost { .. }) => {}
            Err(error) => return Err(error),
        }
        let look = Op::Renew { id: held, token: None, lease: hold, keep: Duration::ZERO };
        if let Some(handle) = handle(call(shared, key, look).await?)? {
            return Ok(handle);
        }
        let (from, token) = match claim.wait(State::granted).await {
            Err(Error::Lost { loss: Loss::Removed, .. }) => continue,
            granted => granted?,
        };
        if !request.get_min_hold().is_zero() && !acquire::keep(&claim, request, from, token).await?
        {
            continue;
        }
        let transfer = Op::Transfer { from, to: held, token, lease: hold };
        if let Some(handle) = handle(call(shared, key, transfer).await?)? {
            shared.update(|state, _| state.forget(claim.slot));
            return Ok(handle);
        }
    }
}

/// These ids are part of the stored format: every release must derive the same ones. The key is in
/// them because a wake-up names only id and token, and the mode so that a reader's handle is never
/// given to a writer.
fn ids_for(request: &Request, name: &str) -> [TicketId; 2] {
    let (key, mode) = (request.key(), request.get_mode());
    let text = format!("{key}\0{}/{}\0{name}", mode.weight(), mode.capacity());
    let digest: [u8; 32] = Sha256::digest(text).into();
    let word = |index: usize| u64::from_be_bytes(digest.as_chunks().0[index]);
    [TicketId(word(0), word(1)), TicketId(word(2), word(3))]
}

pub(super) async fn extend(shared: &Arc<Shared>, handle: &Handle, hold: Duration) -> Result<()> {
    check_hold(shared, handle.key(), hold)?;
    let (id, token) = (handle.ticket(), Some(handle.token()));
    let op = Op::Renew { id, token, lease: hold, keep: Duration::ZERO };
    confirm(handle.key(), &call(shared, &handle.key().into(), op).await?, Loss::StaleHandle)
}

pub(super) async fn release(shared: &Arc<Shared>, handle: &Handle) -> Result<bool> {
    check_supported(shared, handle.key())?;
    // Durable, because the handle would be good again if a crash brought its ticket back.
    let op = Op::Leave { id: handle.ticket(), token: Some(handle.token()), durable: true };
    Ok(call(shared, &handle.key().into(), op).await? == Outcome::Done)
}

pub(super) async fn resume(
    shared: &Arc<Shared>,
    handle: &Handle,
    request: &Request,
) -> Result<Guard> {
    check_supported(shared, handle.key())?;
    acquire::refuse_name(request)?;
    if request.key() != handle.key() {
        let (asked, held) = (request.key(), handle.key());
        return Err(Error::Invalid(format!(
            "the request is for {asked:?}, the handle for {held:?}"
        )));
    }
    // The ticket may carry a minimum hold that this client knows nothing of, so it cannot pass on.
    let origin = Origin::Resumed { from: handle.ticket(), token: handle.token() };
    let plan = Plan { origin, passes_on: false, ..acquire::plan(shared, request)? };
    acquire::run(shared, request, plan).await
}

fn check_supported(shared: &Shared, key: &str) -> Result<()> {
    crate::limits::check_key(key)?;
    if shared.profile.exclusive_only { Err(Error::Unsupported("detached locks")) } else { Ok(()) }
}

fn check_hold(shared: &Shared, key: &str, hold: Duration) -> Result<()> {
    check_supported(shared, key)?;
    check_lease(key, "detached hold", hold, &shared.profile.leases)
}

fn confirm(key: &str, outcome: &Outcome, if_gone: Loss) -> Result<()> {
    match outcome {
        Outcome::Granted(_) | Outcome::Waiting(_) => Ok(()),
        Outcome::Revoked => Err(Error::lost(key, Loss::Revoked)),
        _ => Err(Error::lost(key, if_gone)),
    }
}
