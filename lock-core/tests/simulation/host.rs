//! A simulated process: a clock that drifts, and tasks that can all be stopped.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Poll, Waker},
    time::Duration,
};

use lock_core::{BoxFuture, engine::Host};
use parking_lot::Mutex;
use tokio::{
    task::{AbortHandle, JoinHandle},
    time::Instant,
};

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

#[derive(Clone)]
pub struct Process {
    started: Instant,
    rate: f64,
    inner: Arc<Mutex<Inner>>,
}

struct Inner {
    /// While it is paused, the tasks that wanted to run.
    paused: Option<Vec<Waker>>,
    resumed: Option<Instant>,
    random: fastrand::Rng,
}

impl Process {
    pub fn new(rate: f64, seed: u64) -> Self {
        let inner = Inner { paused: None, resumed: None, random: fastrand::Rng::with_seed(seed) };
        Self { started: Instant::now(), rate, inner: Arc::new(Mutex::new(inner)) }
    }

    pub fn run<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        tokio::spawn(self.pausable(task))
    }

    fn pausable<F: Future>(&self, task: F) -> impl Future<Output = F::Output> + use<F> {
        let (inner, mut task) = (self.inner.clone(), Box::pin(task));
        poll_fn(move |cx| {
            if let Some(wakers) = &mut inner.lock().paused {
                wakers.push(cx.waker().clone());
                return Poll::Pending;
            }
            task.as_mut().poll(cx)
        })
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.inner, &other.inner)
    }

    pub fn pause(&self) {
        self.inner.lock().paused = Some(Vec::new());
    }

    pub fn resume(&self) {
        let mut inner = self.inner.lock();
        inner.resumed = Some(Instant::now());
        inner.paused.take().into_iter().flatten().for_each(Waker::wake);
    }

    /// Whether its tasks have had the chance to act on everything up to this moment.
    pub fn is_running(&self) -> bool {
        let inner = self.inner.lock();
        inner.paused.is_none() && inner.resumed.is_none_or(|resumed| resumed < Instant::now())
    }

    /// How long a duration on its clock really lasts.
    pub fn really(&self, duration: Duration) -> Duration {
        duration.div_f64(self.rate)
    }
}

impl Host for Process {
    fn now(&self) -> Duration {
        Duration::from_secs(1000) + self.started.elapsed().mul_f64(self.rate)
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.run(task);
    }

    fn random(&self) -> u64 {
        self.inner.lock().random.u64(..)
    }
}

/// The runtime that a client was made on. It stops with its process, and also by itself.
#[derive(Clone)]
pub struct Runtime {
    process: Process,
    pub thread: Process,
    tasks: Arc<Mutex<Vec<AbortHandle>>>,
}

impl Runtime {
    pub fn of(process: &Process) -> Self {
        Self { process: process.clone(), thread: Process::new(1.0, 0), tasks: Arc::default() }
    }

    pub fn shut_down(&self) {
        self.tasks.lock().iter().for_each(AbortHandle::abort);
    }
}

impl Host for Runtime {
    fn now(&self) -> Duration {
        self.process.now()
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.tasks.lock().push(self.process.run(self.thread.pausable(task)).abort_handle());
    }

    fn random(&self) -> u64 {
        self.process.random()
    }
}
