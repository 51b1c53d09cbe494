//! A client's clock and runtime.

use std::{
    cell::Cell,
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::runtime::{Builder, Handle};

use crate::{BoxFuture, telemetry};

/// Where a client reads the time and runs its tasks.
pub trait Host: Send + Sync + 'static {
    /// The time since any fixed moment. It never goes back.
    fn now(&self) -> Duration;

    /// Runs a task on a tokio runtime that has timers.
    fn spawn(&self, task: BoxFuture<'static, ()>);

    /// A number that no other client will draw.
    fn random(&self) -> u64 {
        getrandom::u64().expect("the operating system supplies random numbers")
    }
}

/// One thread for the whole process, which the application cannot block, and a clock that keeps
/// running while the machine is suspended.
#[derive(Clone, Copy, Debug)]
pub struct Background;

impl Host for Background {
    #[cfg(unix)]
    fn now(&self) -> Duration {
        use rustix::time::{ClockId, clock_gettime};
        // Linux leaves suspended time out of its monotonic clock, and macOS counts it in.
        #[cfg(any(target_os = "linux", target_os = "android"))]
        let now = clock_gettime(ClockId::Boottime);
        #[cfg(not(any(target_os = "linux", target_os = "android")))]
        let now = clock_gettime(ClockId::Monotonic);
        Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
    }

    #[cfg(not(unix))]
    fn now(&self) -> Duration {
        static ORIGIN: LazyLock<std::time::Instant> = LazyLock::new(std::time::Instant::now);
        ORIGIN.elapsed()
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        static RUNTIME: LazyLock<Handle> = LazyLock::new(|| {
            let mut runtime = Builder::new_current_thread();
            let runtime = runtime.enable_all().on_thread_unpark(telemetry::mute_thread).build();
            let runtime = runtime.expect("fairlock's background runtime can be built");
            let handle = runtime.handle().clone();
            std::thread::Builder::new()
                .name("fairlock".to_owned())
                .spawn(move || {
                    telemetry::mute_thread();
                    runtime.block_on(std::future::pending::<()>());
                })
                .expect("fairlock's background thread can be started");
            handle
        });
        RUNTIME.spawn(task);
    }
}

/// One tokio runtime and its clock, which a test can pause and advance.
#[derive(Debug)]
pub struct TokioHost {
    runtime: Handle,
    origin: tokio::time::Instant,
    /// The latest time that it has given, in microseconds.
    latest: AtomicU64,
}

thread_local! {
    static IN_DESTRUCTOR: Cell<bool> = const { Cell::new(false) };
}

/// Marks `run` as part of a destructor. tokio may call one while it cannot enter another runtime.
pub(crate) fn in_destructor(run: impl FnOnce()) {
    let outer = IN_DESTRUCTOR.replace(true);
    run();
    IN_DESTRUCTOR.set(outer);
}

impl TokioHost {
    /// The runtime that the caller is on, if any.
    pub fn current() -> Option<Self> {
        let runtime = Handle::try_current().ok()?;
        Some(Self { runtime, origin: tokio::time::Instant::now(), latest: AtomicU64::new(0) })
    }
}

impl Host for TokioHost {
    fn now(&self) -> Duration {
        // tokio reads the clock of the calling thread's runtime, so another thread borrows ours.
        // Where that could panic, the time stands still for the moment.
        let _inside = match Handle::try_current() {
            Ok(current) if current.id() == self.runtime.id() => None,
            Err(error) if error.is_missing_context() => Some(self.runtime.enter()),
            Ok(_) if !IN_DESTRUCTOR.get() => Some(self.runtime.enter()),
            _ => return Duration::from_micros(self.latest.load(Relaxed)),
        };
        let now = self.origin.elapsed();
        self.latest.fetch_max(now.as_micros() as u64, Relaxed);
        now
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.runtime.spawn(task);
    }
}
