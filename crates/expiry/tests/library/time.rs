//! Paused clocks, and wall clocks that jump.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime};

use expiry::{Cancelled, ExpiryScheduler, Timer, Worker};
use expiry_core::MemoryScheduler;
use expiry_core::backend::DeadlineIndex;
use tokio::time::{advance, sleep};

use crate::fixture::{IN_PROCESS_URLS, RunningWorker};

#[tokio::test(start_paused = true)]
async fn thirty_minute_timer_fires_on_paused_clock() {
    for url in IN_PROCESS_URLS {
        let orders = expiry::connect(url).await.unwrap();
        let worker = RunningWorker::new(&orders);
        orders.schedule(Timer::after("order:1", Duration::from_mins(30))).await.unwrap();
        orders.schedule(Timer::after("order:2", Duration::from_mins(30))).await.unwrap();
        assert_eq!(worker.collect_starts(Duration::from_mins(29)).await, []);
        assert_eq!(orders.cancel("order:2").await.unwrap(), Cancelled::Prevented);
        assert_eq!(worker.collect_starts(Duration::from_mins(2)).await, [("order:1".into(), Duration::from_mins(30))]);
    }
}

#[tokio::test(start_paused = true)]
async fn timer_is_due_after_advancing_exactly_its_delay() {
    for url in IN_PROCESS_URLS {
        let queue = expiry::connect(url).await.unwrap();
        let run = || Worker::new(queue.clone()).run_until_idle(|_| async { Ok(()) });
        queue.schedule(Timer::after("coupon:1", Duration::from_hours(7 * 24))).await.unwrap();
        queue.schedule(Timer::at("coupon:2", expiry::now() + Duration::from_hours(7 * 24))).await.unwrap();
        advance(Duration::from_hours(7 * 24) - Duration::from_millis(1)).await;
        assert_eq!(run().await.unwrap().done, 0);
        advance(Duration::from_millis(1)).await;
        assert_eq!(run().await.unwrap().done, 2);
    }
}

#[tokio::test(start_paused = true)]
async fn worker_fires_on_time_after_three_idle_years() {
    for url in IN_PROCESS_URLS {
        let queue = expiry::connect(url).await.unwrap();
        let (worker, idle) = (RunningWorker::new(&queue), Duration::from_hours(3 * 365 * 24));
        queue.schedule(Timer::after("far", idle * 2)).await.unwrap();
        sleep(idle).await;
        queue.schedule(Timer::after("near", Duration::from_secs(10))).await.unwrap();
        assert_eq!(
            worker.collect_starts(Duration::from_secs(11)).await,
            [("near".into(), idle + Duration::from_secs(10))]
        );
        assert_eq!(worker.collect_starts(idle).await, [("far".into(), idle * 2)]);
    }
}

#[tokio::test(start_paused = true)]
async fn timer_cancelled_after_each_cascade_never_fires() {
    let queue = expiry::connect("wheel://").await.unwrap();
    let (worker, deadline) = (RunningWorker::new(&queue), tokio::time::Instant::now() + Duration::from_hours(1));
    for key in ["0", "1", "2", "3", "kept"] {
        queue.schedule(Timer::after(key, Duration::from_hours(1))).await.unwrap();
    }
    for (key, before) in [
        ("0", Duration::from_mins(50)),
        ("1", Duration::from_secs(100)),
        ("2", Duration::from_secs(2)),
        ("3", Duration::from_millis(1)),
    ] {
        tokio::time::sleep_until(deadline - before).await;
        assert_eq!(queue.cancel(key).await.unwrap(), Cancelled::Prevented);
    }
    assert_eq!(worker.collect_starts(Duration::from_mins(1)).await, [("kept".into(), Duration::from_hours(1))]);
}

/// Uses real time, because tokio's clock does not observe a jump of the wall clock.
async fn assert_follows_wall_clock<I: DeadlineIndex>() {
    let offset_hours = Arc::new(AtomicI64::new(0));
    let clock = {
        let offset_hours = offset_hours.clone();
        move || SystemTime::now() + Duration::from_hours((24 + offset_hours.load(Ordering::SeqCst)) as u64)
    };
    let queue: Arc<dyn ExpiryScheduler> = Arc::new(MemoryScheduler::<I>::with_clock(clock.clone()));
    let worker = RunningWorker::new(&queue);
    let next_start = async || loop {
        if let Some((key, _)) = worker.collect_starts(Duration::from_millis(10)).await.pop() {
            return key;
        }
    };
    let next_start = || tokio::time::timeout(Duration::from_secs(20), next_start());

    let deadline = clock() + Duration::from_millis(300);
    offset_hours.store(-1, Ordering::SeqCst);
    queue.schedule(Timer::at("at", deadline)).await.unwrap();
    queue.schedule(Timer::after("after", Duration::from_millis(600))).await.unwrap();
    assert_eq!(next_start().await.unwrap(), "after");
    assert_eq!(queue.stats().await.unwrap().due, 0);
    assert!(queue.get("at").await.unwrap().is_some_and(|timer| !timer.claimed));

    offset_hours.store(1, Ordering::SeqCst);
    assert_eq!(next_start().await.unwrap(), "at");
}

#[tokio::test]
async fn deadlines_follow_wall_clock_jumps() {
    tokio::join!(
        assert_follows_wall_clock::<expiry_wheel::Wheel>(),
        assert_follows_wall_clock::<expiry_delay_queue::Heap>()
    );
}
