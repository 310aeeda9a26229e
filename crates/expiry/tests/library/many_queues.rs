//! One worker on several queues.

use std::sync::Arc;
use std::time::Duration;

use expiry::testing::{FailingScheduler, Operation};
use expiry::{Error, ErrorKind, ExpiryScheduler, Timer, Worker};
use tokio::time::sleep;

use crate::fixture::{RunningWorker, create_backlog};

/// Adds `queue_count` queues to a worker on `first`. Each has one due timer, whose key is the queue's name.
async fn create_worker(first: &Arc<dyn ExpiryScheduler>, queue_count: usize) -> Worker {
    let mut worker = Worker::new(first.clone());
    for index in 0..queue_count {
        let queue = first.queue(&format!("tenant-{index}")).await.unwrap();
        queue.schedule(Timer::after(queue.queue_name(), Duration::ZERO)).await.unwrap();
        worker = worker.add_queue(queue);
    }
    worker
}

#[tokio::test(start_paused = true)]
async fn backlog_in_one_queue_does_not_starve_other_queues() {
    for (concurrency, queue_count) in [(1, 3), (64, 300)] {
        let worker = create_worker(&create_backlog(100_000).await, queue_count).await.concurrency(concurrency);
        let worker = RunningWorker::with_handler(worker, async |_| {
            sleep(Duration::from_secs(1)).await;
            Ok(())
        });
        let starts = worker.collect_starts(Duration::from_secs(10)).await;
        assert_eq!(starts.iter().filter(|(key, _)| key.starts_with("tenant")).count(), queue_count);
    }
}

#[tokio::test(start_paused = true)]
async fn run_until_idle_drains_more_queues_than_handler_slots() {
    let worker = create_worker(&create_backlog(500).await, 20).await.concurrency(2);
    assert_eq!(worker.run_until_idle(async |_| Ok(())).await.unwrap().done, 520);
}

#[tokio::test(start_paused = true)]
async fn failed_claim_on_one_queue_delays_no_other_queue() {
    let queue = FailingScheduler::new(create_backlog(1).await);
    let worker = create_worker(&(queue.clone() as _), 1).await;
    queue.fail_once(Operation::Claim, Error::unavailable("partition is offline"));
    let starts = RunningWorker::with_handler(worker, async |_| Ok(())).collect_starts(Duration::from_secs(1)).await;
    assert_eq!((starts.len(), &starts[0]), (2, &("tenant-0".to_owned(), Duration::ZERO)));
    assert!(starts[1].1 >= Duration::from_millis(15), "the failed queue should back off: {starts:?}");
}

#[tokio::test]
async fn run_rejects_queue_on_other_connections() {
    let worker = Worker::new(create_backlog(0).await).add_queue(expiry::connect("wheel://?queue=other").await.unwrap());
    let error = worker.run(async |_| Ok(())).await.unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains("\"other\""), "{error:?}");
}
