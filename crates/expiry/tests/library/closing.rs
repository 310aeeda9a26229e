//! `close` on a handle that has workers.

use std::sync::Arc;
use std::time::Duration;

use expiry::{ErrorReason, Expired, ExpiryScheduler, State, Worker, with_state};
use tokio::time::{Instant, sleep, timeout};

use crate::fixture::{RunningWorker, create_backlog};

/// Returns a queue of due timers, and another handle to it that stays open.
async fn create_two_handles(timer_count: usize) -> (Arc<dyn ExpiryScheduler>, Arc<dyn ExpiryScheduler>) {
    let queue = create_backlog(timer_count).await;
    (queue.queue("default").await.unwrap(), queue)
}

#[tokio::test(start_paused = true)]
async fn close_waits_for_handlers_until_grace_ends() {
    let (queue, observer) = create_two_handles(2).await;
    let worker = RunningWorker::with_handler(Worker::new(queue.clone()), async |expired| {
        sleep(Duration::from_secs(if expired.key == "order:0" { 10 } else { 100 })).await;
        Ok(())
    });
    sleep(Duration::from_secs(1)).await;
    let started_at = Instant::now();
    queue.close().await.unwrap();

    assert_eq!(started_at.elapsed(), Duration::from_secs(20));
    assert_eq!(observer.get("order:0").await.unwrap(), None);
    let interrupted = observer.get("order:1").await.unwrap().unwrap();
    assert_eq!((interrupted.state, interrupted.attempts), (State::Pending, 0));
    let summary = worker.shut_down().await;
    assert_eq!((summary.done, summary.lost_leases), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn close_in_handler_starts_shutdown_without_waiting() {
    let (queue, observer) = create_two_handles(1).await;
    let handler = with_state(queue.clone(), async |queue, _: Expired| Ok(queue.close().await?));
    let started_at = Instant::now();
    let summary = Worker::new(queue.clone()).run(handler).await.unwrap();

    assert_eq!((summary.done, started_at.elapsed()), (1, Duration::ZERO));
    assert_eq!(observer.get("order:0").await.unwrap(), None);
    sleep(Duration::from_millis(1)).await;
    assert_eq!(queue.stats().await.unwrap_err().reason(), Some(ErrorReason::Closed));
}

#[tokio::test(start_paused = true)]
async fn close_returns_when_worker_future_is_not_polled() {
    let queue = create_backlog(0).await;
    let mut run = Box::pin(Worker::new(queue.clone()).run(async |_| Ok(())));
    timeout(Duration::from_secs(1), &mut run).await.unwrap_err();
    timeout(Duration::from_mins(1), queue.close()).await.expect("`close` should stop waiting").unwrap();
    run.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn close_returns_when_call_future_is_not_polled() {
    let queue = create_backlog(0).await;
    let timers = (0..10_000).map(|index| expiry::Timer::after(format!("order:{index}"), Duration::ZERO));
    let mut call = queue.schedule_many(timers.collect());
    assert!(futures_util::poll!(&mut call).is_pending());
    timeout(Duration::from_mins(1), queue.close()).await.expect("`close` should stop waiting").unwrap();
}
