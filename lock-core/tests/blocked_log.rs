//! A log that blocks, as on a full pipe. Its subscriber is the whole test program's.

#[allow(dead_code, reason = "the other tests use more of it")]
#[path = "engine/scripted.rs"]
mod scripted;

use std::{
    mem::take,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use lock_core::{engine::Engine, prelude::*};
use tokio::time::{sleep, timeout};

use scripted::{Fate, Scripted, has_key, ms, renews};

static BLOCKED: AtomicBool = AtomicBool::new(false);

fn full_pipe() -> std::io::Sink {
    BLOCKED.store(true, Relaxed);
    loop {
        std::thread::park();
    }
}

#[tokio::test]
async fn a_blocked_log_delays_no_renewal_and_no_loss() {
    let log = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).with_writer(full_pipe);
    tracing::subscriber::set_global_default(log.finish()).unwrap();
    let mut once = true;
    let mut store = Scripted::new(move |batch| {
        tracing::warn!("a database driver has something to say");
        let fails = renews(batch) && (has_key(batch, "lost") || take(&mut once));
        if fails { Fate::Failed } else { Fate::Applied }
    });
    store.batch_keys = 1;
    let locks = Engine::new(store);
    let lock = async |key| timeout(ms(5000), locks.lock(Request::new(key).lease(ms(1000)))).await;
    let (kept, lost) = (lock("kept").await.unwrap().unwrap(), lock("lost").await.unwrap().unwrap());
    // On a task of its own it must be woken, and cannot just be found ready.
    let signal = tokio::spawn(lost.lost());
    sleep(ms(2500)).await;
    assert!(BLOCKED.load(Relaxed), "nothing was logged");
    assert!(signal.is_finished(), "lost() waited for the log");
    kept.check().unwrap();
}
