//! `connect_lazy`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use expiry::{Error, ErrorKind, ErrorReason, ExpiryScheduler, Timer, Worker};
use expiry_core::backend::CommonOptions;
use expiry_core::create_lazy_scheduler;
use tokio::time::{Instant, sleep};

use crate::fixture::{RunningWorker, create_backlog};

#[tokio::test]
async fn connect_lazy_opens_nothing_until_first_call() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("timers.db");
    let url = format!("sqlite://{}?queue=orders&require=durable", path.display());
    let orders = expiry::connect_lazy(&url).unwrap();
    let coupons = orders.queue("coupons").await.unwrap();
    assert_eq!((path.exists(), orders.queue_name(), orders.capabilities().keyed), (false, "orders", true));

    orders.schedule(Timer::after("order:1", Duration::from_mins(30))).await.unwrap();
    assert!(orders.capabilities().durable);
    orders.close().await.unwrap();
    assert_eq!(coupons.stats().await.unwrap().pending, 0);
    coupons.close().await.unwrap();
    assert!(!path.with_extension("db-wal").exists(), "the last `close` should close the connections");
    assert_eq!(expiry::connect(&url).await.unwrap().stats().await.unwrap().pending, 1);
}

#[test]
fn connect_lazy_rejects_invalid_url_at_once() {
    for url in ["sqlite://timers.db?qeue=orders", "wheel://?timeout=soon", "memcached://localhost"] {
        assert_eq!(expiry::connect_lazy(url).unwrap_err().kind(), ErrorKind::InvalidInput, "{url}");
    }
}

#[tokio::test(start_paused = true)]
async fn worker_on_lazy_scheduler_starts_during_outage_and_connects_once() {
    let (store, available_at) = (create_backlog(1).await, Instant::now() + Duration::from_mins(1));
    let connection_count = Arc::new(AtomicU32::new(0));
    let (capabilities, counter) = (store.capabilities(), connection_count.clone());
    let queue = create_lazy_scheduler(CommonOptions::default(), capabilities, move || {
        let result = (Instant::now() >= available_at).ok_or_else(|| Error::unavailable("connection refused"));
        counter.fetch_add(result.is_ok().into(), Ordering::Relaxed);
        std::future::ready(result.map(|()| store.clone()))
    });
    let worker = RunningWorker::with_handler(Worker::new(queue.clone()), async |_| Ok(()));
    assert_eq!(queue.cancel("order:0").await.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(worker.collect_starts(Duration::from_secs(61)).await.len(), 1);
    queue.queue("coupons").await.unwrap().stats().await.unwrap();
    assert_eq!(connection_count.load(Ordering::Relaxed), 1);
}

#[tokio::test(start_paused = true)]
async fn write_that_times_out_while_connecting_is_unavailable() {
    let queue = create_lazy_scheduler(CommonOptions::default(), create_backlog(0).await.capabilities(), || async {
        sleep(Duration::from_hours(1)).await;
        Ok::<Arc<dyn ExpiryScheduler>, _>(create_backlog(0).await)
    });
    let error = queue.schedule(Timer::after("order:1", Duration::ZERO)).await.unwrap_err();
    assert_eq!((error.kind(), error.reason()), (ErrorKind::Unavailable, Some(ErrorReason::TimedOut)));
}
