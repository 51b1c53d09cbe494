//! A simulated process: a clock that drifts, and tasks that can all be stopped.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Poll, Waker},
    time::Duration,
};

use lock_core::{BoxFuture, engine::Host};
use parking_lot::Mutex;
use tokio::{task::JoinHandle, time::Instant};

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
        let (inner, mut task) = (self.inner.clone(), Box::pin(task));
        tokio::spawn(poll_fn(move |cx| {
            if let Some(wakers) = &mut inner.lock().paused {
                wakers.push(cx.waker().clone());
                return Poll::Pending;
            }
            task.as_mut().poll(cx)
        }))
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
