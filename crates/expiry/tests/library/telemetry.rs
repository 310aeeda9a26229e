//! The worker's spans and gauges.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use expiry::testing::{FailingScheduler, Operation};
use expiry::{Error, ExpiryScheduler, HandlerError, Timer, Worker};
use metrics::{Counter, Gauge, GaugeFn, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use tokio::time::sleep;
use tracing::Instrument;

use crate::fixture::create_backlog;
use crate::log_capture::LogCapture;

#[tokio::test(start_paused = true)]
async fn handler_logs_and_failures_are_inside_run_span_and_callers_span() {
    let mut log = LogCapture::new();
    let run = Worker::new(create_backlog(2).await).run_until_idle(async |expired| {
        tracing::info!("closing an order");
        Err(if expired.key == "order:0" { "declined".into() } else { HandlerError::fatal("unknown order") })
    });
    run.instrument(tracing::info_span!("billing")).await.unwrap();
    for (level, message) in [("INFO", "closing an order"), ("WARN", "a handler failed"), ("ERROR", "a timer is dead")] {
        let line = log.assert_logged(level, message);
        assert!(line.contains("billing:expiry.run{"), "{line}");
    }
}

static PENDING_TIMERS: AtomicU64 = AtomicU64::new(0);

/// A recorder of size zero, which stores one gauge in [`PENDING_TIMERS`].
struct UnitRecorder;

impl GaugeFn for UnitRecorder {
    fn increment(&self, _: f64) {}
    fn decrement(&self, _: f64) {}
    fn set(&self, value: f64) {
        PENDING_TIMERS.store(value as u64, Ordering::Relaxed);
    }
}

impl Recorder for UnitRecorder {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, _: &Key, _: &Metadata<'_>) -> Counter {
        Counter::noop()
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        if key.name() == "expiry_pending_timers" { Gauge::from_arc(Arc::new(Self)) } else { Gauge::noop() }
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

#[tokio::test(start_paused = true)]
async fn backlog_gauges_reach_recorder_that_is_unit_struct() {
    let _guard = metrics::set_default_local_recorder(&UnitRecorder);
    let queue = create_backlog(0).await;
    queue.schedule(Timer::after("order:1", Duration::from_mins(30))).await.unwrap();
    Worker::new(queue).shutdown_on(sleep(Duration::from_secs(1))).run(async |_| Ok(())).await.unwrap();
    assert_eq!(PENDING_TIMERS.load(Ordering::Relaxed), 1);
}

#[tokio::test(start_paused = true)]
async fn backlog_is_not_counted_without_recorder() {
    let queue = FailingScheduler::new(create_backlog(0).await);
    queue.fail_once(Operation::Read, Error::unavailable("the first read"));
    Worker::new(queue.clone()).shutdown_on(sleep(Duration::from_mins(1))).run(async |_| Ok(())).await.unwrap();
    assert_eq!(queue.stats().await.unwrap_err().to_string(), "the first read");
}
