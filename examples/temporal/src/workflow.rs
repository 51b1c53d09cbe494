//! A deploy that holds its target's lock from staging, through a person's approval, to release.

use std::time::Duration;

use fairlock::Handle;
use temporalio_macros::{workflow, workflow_methods};
use temporalio_sdk::{
    ActivityCancellationType, ActivityOptions, SyncWorkflowContext, WorkflowCancellationToken,
    WorkflowContext, WorkflowContextView, WorkflowResult,
};

use crate::activities::{Change, Steps};

const LONGEST_WAIT: Duration = Duration::from_secs(24 * 60 * 60);
const LONGEST_STEP: Duration = Duration::from_secs(10);
/// How soon Temporal gives a dead worker's wait to another worker.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(5);

#[workflow]
#[derive(Default)]
pub struct Deploy {
    /// An activity's result is in the workflow's history, so any worker can rebuild this.
    lock: Option<Handle>,
    approved: bool,
}

#[workflow_methods]
impl Deploy {
    /// Deploys to the target called `key`, and gives the token under which it did.
    #[run]
    pub async fn run(ctx: &mut WorkflowContext<Self>, key: String) -> WorkflowResult<u64> {
        let waiting = ActivityOptions::with_start_to_close_timeout(LONGEST_WAIT)
            .heartbeat_timeout(HEARTBEAT_TIMEOUT)
            // A grant that crosses a cancellation must still come back here, to be released.
            .cancellation_type(ActivityCancellationType::WaitCancellationCompleted);
        let lock = ctx.execute_activity(Steps::lock, key, waiting.build()).await?;
        ctx.state_mut(|deploy| deploy.lock = Some(lock.clone()));

        let deployed = Self::deploy(ctx, &lock).await;

        // With a cancellation token of its own, this also runs in a workflow that was cancelled.
        let always = ActivityOptions::with_start_to_close_timeout(LONGEST_STEP)
            .cancellation_token(WorkflowCancellationToken::new());
        ctx.execute_activity(Steps::unlock, lock.clone(), always.build()).await?;
        ctx.state_mut(|deploy| deploy.lock = None);
        deployed.map(|()| lock.token().get())
    }

    async fn deploy(ctx: &WorkflowContext<Self>, lock: &Handle) -> WorkflowResult<()> {
        let apply = |name: &str| {
            let change = Change { lock: lock.clone(), name: name.to_owned() };
            let options = ActivityOptions::start_to_close_timeout(LONGEST_STEP);
            ctx.execute_activity(Steps::apply, change, options)
        };
        apply("staged").await?;
        ctx.wait_condition(|deploy| deploy.approved).await?;
        Ok(apply("shipped").await?)
    }

    #[signal]
    pub fn approve(&mut self, _ctx: &mut SyncWorkflowContext<Self>) {
        self.approved = true;
    }

    /// The fencing token, while this workflow has the lock.
    #[query]
    pub fn token(&self, _ctx: &WorkflowContextView) -> Option<u64> {
        self.lock.as_ref().map(|lock| lock.token().get())
    }
}
