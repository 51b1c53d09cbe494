//! What the `metrics` feature reports.
#![cfg(all(feature = "memory", feature = "metrics"))]

use std::{
    sync::{Arc, mpsc},
    time::Duration,
};

use fairlock::{memory::MemoryLocks, prelude::*};
use metrics::{
    Counter, Gauge, Histogram, HistogramFn, Key, KeyName, Metadata, Recorder, SharedString, Unit,
};

/// Sends a line for each value recorded, and for each counter that is used.
struct Log(mpsc::Sender<String>);

struct Series(String, mpsc::Sender<String>);

impl HistogramFn for Series {
    fn record(&self, value: f64) {
        self.1.send(format!("{} {value:.0}", self.0)).ok();
    }
}

impl Recorder for Log {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        let labels: String = key.labels().map(|label| format!(" {}", label.value())).collect();
        self.0.send(format!("{}{labels}", key.name())).ok();
        Counter::noop()
    }

    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::noop()
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(Arc::new(Series(key.name().to_owned(), self.0.clone())))
    }
}

#[tokio::test(start_paused = true)]
async fn waits_holds_losses_and_store_errors_are_reported() {
    let (sender, lines) = mpsc::channel();
    metrics::set_global_recorder(Log(sender)).ok();
    let locks = MemoryLocks::new();
    let _first = locks.lock(Request::new("key").expiry(Duration::from_secs(7))).await.unwrap();
    drop(locks.lock("key").await.unwrap());
    locks.set_reachable(false);
    locks.try_lock("key").await.unwrap_err();

    let mut lines: Vec<String> = lines.try_iter().collect();
    lines.dedup();
    assert_eq!(
        lines,
        [
            "fairlock_wait_seconds 0",
            "fairlock_hold_seconds 7",
            "fairlock_losses_total expired",
            "fairlock_wait_seconds 7",
            "fairlock_hold_seconds 0",
            "fairlock_store_errors_total",
        ]
    );
}
