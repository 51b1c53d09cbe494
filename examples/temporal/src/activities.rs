//! Every call to the lock store is in an activity, and is safe for Temporal to retry.

use std::{convert::Infallible, sync::Arc, time::Duration};

use fairlock::{Error, Handle, prelude::*};
use serde::{Deserialize, Serialize};
use temporalio_macros::activities;
use temporalio_sdk::{
    ApplicationFailure,
    activities::{ActivityContext, ActivityError},
};

/// How long the key stays held after each step, and so how long an abandoned workflow blocks it.
const HOLD: Duration = Duration::from_secs(10 * 60);
/// How long a waiting workflow keeps its place in the queue while it has no worker.
const LEASE: Duration = Duration::from_secs(60);
const HEARTBEAT: Duration = Duration::from_secs(1);

pub struct Steps {
    pub locks: Locks,
    pub hang_after_lock: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Change {
    pub lock: Handle,
    pub name: String,
}

#[activities]
impl Steps {
    /// Waits its turn for a key.
    #[activity]
    pub async fn lock(
        self: Arc<Self>,
        ctx: ActivityContext,
        key: String,
    ) -> Result<Handle, ActivityError> {
        // Every attempt at this activity has this name, and nothing else does. So a retry takes
        // over the earlier attempt's place in the queue, or gets the handle that it never reported.
        let run = ctx.info().workflow_run_id.as_deref().unwrap_or_default();
        let name = format!("{run}/{}", ctx.info().activity_id);
        let request = Request::new(key).name(name).lease(LEASE).metadata(workflow(&ctx));

        let handle = tokio::select! {
            granted = self.locks.lock_detached(request, HOLD) => granted.map_err(failure)?,
            Err(cancelled) = heartbeat(&ctx) => return Err(cancelled),
        };
        log(&ctx, "locked", &handle);
        if self.hang_after_lock {
            heartbeat(&ctx).await?;
        }
        Ok(handle)
    }

    /// Changes the resource. A real one would refuse a token below the highest that it has seen.
    #[activity]
    pub async fn apply(
        self: Arc<Self>,
        ctx: ActivityContext,
        change: Change,
    ) -> Result<(), ActivityError> {
        // This fails if the lock is gone, and otherwise keeps it for far longer than the step takes.
        self.locks.extend_detached(&change.lock, HOLD).await.map_err(failure)?;
        log(&ctx, &change.name, &change.lock);
        Ok(())
    }

    /// Lets the next workflow in.
    #[activity]
    pub async fn unlock(
        self: Arc<Self>,
        _ctx: ActivityContext,
        handle: Handle,
    ) -> Result<(), ActivityError> {
        self.locks.release_detached(&handle).await.map(drop).map_err(failure)
    }
}

/// Tells Temporal that this worker lives, until the activity is cancelled.
async fn heartbeat(ctx: &ActivityContext) -> Result<Infallible, ActivityError> {
    while tokio::time::timeout(HEARTBEAT, ctx.cancelled()).await.is_err() {
        ctx.record_heartbeat(()).await?;
    }
    Err(ActivityError::cancelled())
}

/// A store that is away or full may recover. A lost lock or a bad request does not.
fn failure(error: Error) -> ActivityError {
    ActivityError::application(match error {
        Error::Store { .. } | Error::QueueFull { .. } => ApplicationFailure::new(error),
        _ => ApplicationFailure::non_retryable(error),
    })
}

fn workflow(ctx: &ActivityContext) -> &str {
    ctx.info().workflow_id.as_deref().unwrap_or_default()
}

fn log(ctx: &ActivityContext, event: &str, handle: &Handle) {
    println!("{} {event} {}", workflow(ctx).escape_debug(), handle.token());
}
