//! Wake-ups by LISTEN and NOTIFY, on a channel for each client.

use std::{io, time::Duration};

use lock_core::store::{ClientId, Wakeup, Wakeups};
use sqlx::{
    Executor,
    postgres::{PgConnectOptions, PgListener, PgNotification, PgPoolOptions, PgRow},
};
use tokio::time::{sleep, timeout};

use crate::connections::Failure;

/// How long the connection may be quiet before it is asked for a sign of life, and then for that.
const HEARTBEAT: Duration = Duration::from_secs(2);
/// How long to leave a server alone whose notifications did not arrive.
const DEAF_PAUSE: Duration = Duration::from_secs(60);

/// `notify` runs a statement on another connection.
pub(crate) async fn listen<F: Future<Output = Result<Vec<PgRow>, Failure>>>(
    options: &PgConnectOptions,
    client: ClientId,
    wakeups: &Wakeups,
    notify: impl FnOnce(String) -> F,
) -> Result<(), Failure> {
    let channel = format!("fairlock_{client}");
    let pool = PgPoolOptions::new().max_connections(1).connect_lazy_with(options.clone());
    let mut listener = in_time(PgListener::connect_with(&pool)).await?;
    listener.eager_reconnect(false);
    in_time(listener.listen(&channel)).await?;

    // A transaction pooler accepts LISTEN and then delivers nothing, so the channel is tried out.
    timeout(HEARTBEAT, notify(format!("NOTIFY {channel}"))).await.map_err(|_| silent())??;
    let is_trial = |seen: PgNotification| seen.channel() == channel && seen.payload().is_empty();
    let trial_arrives = async {
        // Others prove nothing: a pooler passes on whatever came while the LISTEN itself ran.
        while !is_trial(receive(&mut listener, wakeups).await?) {}
        Ok::<_, Failure>(())
    };
    let Ok(arrived) = timeout(HEARTBEAT, trial_arrives).await else {
        in_time(listener.unlisten(&channel)).await?;
        drop((listener, pool));
        sleep(DEAF_PAUSE).await;
        return Err(silent().into());
    };
    arrived?;
    wakeups.ready();
    loop {
        match timeout(HEARTBEAT, receive(&mut listener, wakeups)).await {
            Ok(received) => _ = received?,
            Err(_) => _ = in_time(listener.execute("SELECT")).await?,
        }
    }
}

/// Waits for a notification, and delivers it if it is a wake-up.
async fn receive(listener: &mut PgListener, wakeups: &Wakeups) -> sqlx::Result<PgNotification> {
    let hung_up = || sqlx::Error::Io(io::ErrorKind::ConnectionReset.into());
    let notification = listener.try_recv().await?.ok_or_else(hung_up)?;
    if let Some(wakeup) = Wakeup::parse(notification.payload()) {
        wakeups.deliver(wakeup);
    }
    Ok(notification)
}

async fn in_time<T>(step: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
    timeout(HEARTBEAT, step).await.map_err(|_| silent())?
}

fn silent() -> sqlx::Error {
    sqlx::Error::Io(io::ErrorKind::TimedOut.into())
}
