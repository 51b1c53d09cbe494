//! From a request to a guard.

use std::{sync::Arc, time::Duration};

use tracing::{Instrument, Span};

use super::{
    CALL_PATIENCE,
    claim::{Claim, call},
    shared::Shared,
    state::{Origin, Plan, State},
};
use crate::{
    Error, Guard, Mode, Request, Result, Token,
    store::{Op, Ticket, TicketId},
};

pub(super) async fn guard(shared: &Arc<Shared>, request: &Request) -> Result<Guard> {
    refuse_name(request)?;
    run(shared, request, plan(shared, request)?).await
}

pub(super) async fn guard_if_free(
    shared: &Arc<Shared>,
    request: &Request,
) -> Result<Option<Guard>> {
    refuse_name(request)?;
    match run(shared, request, Plan { once: true, ..plan(shared, request)? }).await {
        Err(Error::Timeout { .. }) => Ok(None),
        granted => granted.map(Some),
    }
}

/// Checks a request against the limits and the backend.
pub(super) fn plan(shared: &Shared, request: &Request) -> Result<Plan> {
    let (profile, mode) = (&shared.profile, request.get_mode());
    let lease = request.check(&profile.leases)?;
    let kept = !request.get_min_hold().is_zero();
    if profile.exclusive_only && (mode != Mode::Exclusive || kept) {
        return Err(Error::Unsupported("shared locks, semaphores or minimum holds"));
    }
    Ok(Plan {
        origin: Origin::Fresh,
        mode,
        label: Ticket::label(request.get_metadata()),
        lease,
        once: request.get_timeout() == Some(Duration::ZERO),
        timeout: request.get_timeout().unwrap_or(Duration::MAX),
        expiry: request.get_expiry().unwrap_or(Duration::MAX),
        passes_on: profile.hand_over && mode == Mode::Exclusive && !kept,
    })
}

pub(super) async fn run(shared: &Arc<Shared>, request: &Request, plan: Plan) -> Result<Guard> {
    let granted = async {
        let (claim, token) = hold(shared, request, plan).await?;
        Ok(Guard::new(request.key.clone(), token, claim))
    };
    granted.instrument(span(request)).await
}

pub(super) fn span(request: &Request) -> Span {
    tracing::debug_span!("lock", key = ?request.key(), mode = ?request.get_mode())
}

/// Waits for the grant, stores any minimum hold, and only then starts the hold.
pub(super) async fn hold(
    shared: &Arc<Shared>,
    request: &Request,
    plan: Plan,
) -> Result<(Claim, Token)> {
    let claim = Claim::enter(shared, &request.key, plan)?;
    // A store that answers in place never makes its caller yield, so a loop would starve other tasks.
    tokio::task::consume_budget().await;
    let mut kept = None;
    loop {
        let look = claim.wait(|state, slot, now| {
            let found = state.granted(slot, now)?;
            Some(found.map(|(id, token)| {
                let ready = request.get_min_hold().is_zero() || kept == Some(token);
                if ready {
                    state.begin_hold(slot, now);
                }
                (id, token, ready)
            }))
        });
        let (id, token, ready) = look.await?;
        if ready {
            return Ok((claim, token));
        }
        kept = keep(&claim, request, id, token).await?.then_some(token);
    }
}

/// Stores the request's minimum hold on a granted ticket, and says whether that was still there.
pub(super) async fn keep(
    claim: &Claim,
    request: &Request,
    id: TicketId,
    token: Token,
) -> Result<bool> {
    let keep = request.get_min_hold();
    let op = Op::Renew { id, token: Some(token), lease: keep, keep };
    let outcome = call(&claim.shared, &request.key, op).await?;
    let stored = outcome.token().is_some();
    if !stored {
        claim.shared.update(|state: &mut State, now| state.learn(claim.slot, id, outcome, now));
    }
    Ok(stored)
}

/// How long a request that does not queue waits for the store.
pub(super) fn patience(lease: Duration) -> Duration {
    lease.min(CALL_PATIENCE)
}

pub(super) fn refuse_name(request: &Request) -> Result<()> {
    request.get_name().map_or(Ok(()), |name| {
        Err(Error::Invalid(format!(
            "key {:?}: the request named {name:?} needs lock_detached, as a repeat could not share \
             a guard",
            request.key()
        )))
    })
}
