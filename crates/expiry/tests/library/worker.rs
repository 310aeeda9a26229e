//! The worker's exact timing and settings, on a paused clock. The conformance suite tests it on every backend.

use std::mem::DropGuard;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use expiry::{ErrorKind, Expired, HandlerError, HandlerResult, ListQuery, State, Timer, Worker};
use expiry_core::ClaimRequest;
use tokio::time::{Instant, sleep};

use crate::fixture::{RunningWorker, create_backlog};

async fn succeed_after(duration: Duration) -> HandlerResult {
    sleep(duration).await;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn failures_back_off_up_to_maximum_then_timer_is_dead() {
    let (queue, dead_timers) = (create_backlog(1).await, Arc::new(Mutex::new(Vec::new())));
    let log = dead_timers.clone();
    let worker = Worker::new(queue.clone()).max_attempts(6).backoff(Duration::from_secs(4), Duration::from_secs(20));
    let worker = worker.on_dead(move |key, error| log.lock().unwrap().push(format!("{key}: {error}")));
    let worker =
        RunningWorker::with_handler(
            worker,
            |expired| async move { Err(format!("refused {}", expired.attempt).into()) },
        );

    let starts = worker.collect_starts(Duration::from_secs(1000)).await;
    assert_eq!(starts.len(), 6);
    for (pair, max_delay) in starts.windows(2).zip([4, 8, 16, 20, 20].map(Duration::from_secs)) {
        assert!((max_delay * 3 / 4..=max_delay).contains(&(pair[1].1 - pair[0].1)), "{starts:?}");
    }
    assert_eq!(*dead_timers.lock().unwrap(), ["order:0: refused 6"]);
    let summary = worker.shut_down().await;
    assert_eq!((summary.retried, summary.dead, summary.done), (5, 1, 0));
}

#[tokio::test(start_paused = true)]
async fn panic_timeout_and_fatal_error_are_stored_as_last_error() {
    let queue = create_backlog(3).await;
    let worker = Worker::new(queue.clone())
        .handler_timeout(Duration::from_mins(1))
        .backoff(Duration::from_mins(10), Duration::from_mins(10));
    let handler = |expired: Expired| async move {
        match expired.key.as_str() {
            "order:0" => panic!("no such shop"),
            "order:1" => succeed_after(Duration::from_secs(61)).await,
            _ => Err(HandlerError::fatal("bad\0address")),
        }
    };
    worker.run_until_idle(handler).await.unwrap();
    for (key, state, cause) in [
        ("order:0", State::Pending, "the handler panicked: no such shop"),
        ("order:1", State::Pending, "the handler timed out after 60s"),
        ("order:2", State::Dead, "bad address"),
    ] {
        let timer = queue.get(key).await.unwrap().unwrap();
        assert_eq!((timer.state, timer.attempts, timer.last_error.as_deref()), (state, 1, Some(cause)));
    }
}

#[tokio::test(start_paused = true)]
async fn handler_longer_than_lease_runs_once() {
    let queue = create_backlog(1).await;
    let workers = [(); 2]
        .map(|()| RunningWorker::with_handler(Worker::new(queue.clone()), |_| succeed_after(Duration::from_secs(200))));
    let starts = workers[0].collect_starts(Duration::from_secs(400)).await.len()
        + workers[1].collect_starts(Duration::from_secs(0)).await.len();
    assert_eq!((starts, queue.get("order:0").await.unwrap()), (1, None));
}

#[tokio::test(start_paused = true)]
async fn slow_handlers_leave_backlog_unclaimed() {
    let queue = create_backlog(1000).await;
    let worker = RunningWorker::with_handler(Worker::new(queue.clone()).concurrency(4), |_| {
        succeed_after(Duration::from_secs(10))
    });
    assert_eq!(worker.collect_starts(Duration::from_secs(25)).await.len(), 12);
    let remaining = queue.list(ListQuery { limit: 1000, ..ListQuery::default() }).await.unwrap().timers;
    assert_eq!(remaining.iter().filter(|timer| timer.claimed).count(), 4);
}

#[tokio::test(start_paused = true)]
async fn prefetched_timers_are_released_when_handlers_become_slow() {
    let (queue, run_count) = (create_backlog(5000).await, std::sync::atomic::AtomicU64::new(0));
    let handler = move |_| {
        let is_slow = run_count.fetch_add(1, std::sync::atomic::Ordering::Relaxed) >= 500;
        async move { if is_slow { succeed_after(Duration::from_secs(100)).await } else { Ok(()) } }
    };
    let _worker = RunningWorker::with_handler(Worker::new(queue.clone()).concurrency(4), handler);
    sleep(Duration::from_millis(100)).await;
    assert!(queue.stats().await.unwrap().running > 100);
    sleep(Duration::from_secs(1)).await;
    assert_eq!(queue.stats().await.unwrap().running, 4);
}

#[tokio::test(start_paused = true)]
async fn shutdown_releases_unfinished_timers_after_grace_period() {
    let queue = create_backlog(2).await;
    let handler =
        |expired: Expired| succeed_after(Duration::from_secs(if expired.key == "order:0" { 10 } else { 100 }));
    let worker = RunningWorker::with_handler(Worker::new(queue.clone()), handler);
    sleep(Duration::from_secs(1)).await;
    let requested_at = Instant::now();
    assert_eq!((worker.shut_down().await.done, requested_at.elapsed()), (1, Duration::from_secs(20)));
    let interrupted = queue.get("order:1").await.unwrap().unwrap();
    assert_eq!((interrupted.state, interrupted.attempts), (State::Pending, 0));
}

#[tokio::test(start_paused = true)]
async fn rate_limit_spaces_starts_evenly() {
    for (rate, count) in [(2, 10), (10_000, 20_000)] {
        let worker = RunningWorker::with_handler(
            Worker::new(create_backlog(count).await).rate_limit(rate, Duration::from_secs(1)),
            |_| async { Ok(()) },
        );
        let starts = worker.collect_starts(Duration::from_mins(1)).await;
        assert_eq!(starts.len(), count);
        for (n, (_, start)) in starts.into_iter().enumerate() {
            let expected_start = Duration::from_secs(n as u64) / rate;
            assert!(
                (expected_start..=expected_start + Duration::from_millis(2)).contains(&start),
                "timer {n} started at {start:?}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn discarded_timers_are_counted_and_not_rate_limited() {
    let queue = create_backlog(500).await;
    sleep(Duration::from_mins(10)).await;
    queue.schedule(Timer::after("fresh", Duration::from_secs(0))).await.unwrap();
    let worker =
        Worker::new(queue.clone()).discard_if_later_than(Duration::from_mins(1)).rate_limit(1, Duration::from_secs(1));
    let worker = RunningWorker::with_handler(worker, |_| async { Ok(()) });
    assert_eq!(worker.collect_starts(Duration::from_secs(1)).await, [("fresh".into(), Duration::from_secs(0))]);
    assert_eq!((worker.shut_down().await.discarded, queue.stats().await.unwrap().pending), (500, 0));
}

#[tokio::test(start_paused = true)]
async fn batch_with_mismatched_result_count_fails_every_timer() {
    let queue = create_backlog(5).await;
    let summary = Worker::new(queue.clone()).run_batch_until_idle(|_| async { Ok(vec![Ok(())]) }).await.unwrap();
    assert_eq!((summary.done, summary.retried), (0, 5));
}

/// Creates a queue of `count` timers whose leases have expired twice.
async fn create_poison_timers(count: usize) -> Arc<dyn expiry::ExpiryScheduler> {
    let queue = create_backlog(count).await;
    for _crash in 0..2 {
        assert_eq!(
            queue
                .backend()
                .claim_timers(ClaimRequest { limit: count, lease: Duration::from_secs(1) })
                .await
                .unwrap()
                .timers
                .len(),
            count
        );
        sleep(Duration::from_secs(1)).await;
    }
    queue
}

#[tokio::test(start_paused = true)]
async fn many_fast_poison_timers_block_no_other_timer() {
    let queue = create_poison_timers(200).await;
    queue.schedule(Timer::after("fresh", Duration::from_secs(1))).await.unwrap();
    let worker = RunningWorker::with_handler(Worker::new(queue.clone()), |_| succeed_after(Duration::from_millis(50)));
    let starts = worker.collect_starts(Duration::from_millis(1500)).await;
    assert!(starts.iter().any(|(key, _)| key == "fresh"), "{starts:?}");
    sleep(Duration::from_mins(1)).await;
    assert_eq!(worker.shut_down().await.done, 201);
}

#[tokio::test(start_paused = true)]
async fn handler_that_panics_on_drop_after_timeout_is_retried() {
    let run = Worker::new(create_backlog(1).await).handler_timeout(Duration::from_secs(1)).run_until_idle(async |_| {
        let _panic_guard = DropGuard::new((), |()| panic!("dropped"));
        succeed_after(Duration::from_secs(10)).await
    });
    assert_eq!(tokio::time::timeout(Duration::from_mins(1), run).await.unwrap().unwrap().retried, 1);
}

#[tokio::test(start_paused = true)]
async fn slow_poison_timers_run_serially_and_block_no_other_timer() {
    let queue = create_poison_timers(3).await;
    queue.schedule(Timer::after("fresh", Duration::from_secs(1))).await.unwrap();
    let worker = RunningWorker::with_handler(Worker::new(queue.clone()).max_attempts(1), |_| {
        succeed_after(Duration::from_secs(10))
    });
    let mut starts = worker.collect_starts(Duration::from_mins(1)).await;
    assert_eq!(starts.remove(1), ("fresh".into(), Duration::from_secs(1)));
    assert!(starts.windows(2).all(|pair| pair[1].1 - pair[0].1 >= Duration::from_secs(10)), "{starts:?}");
    assert_eq!(worker.shut_down().await.done, 4);
}

#[tokio::test(start_paused = true)]
async fn run_rejects_out_of_range_setting_before_claiming() {
    let queue = create_backlog(1).await;
    let worker = || Worker::new(queue.clone());
    for (worker, name) in [
        (worker().concurrency(0), "concurrency"),
        (worker().concurrency(usize::MAX), "concurrency"),
        (worker().lease(Duration::from_secs(0)), "lease"),
        (worker().lease(Duration::MAX), "lease"),
        (worker().max_attempts(0), "max_attempts"),
        (worker().batch_size(0), "batch_size"),
        (worker().backoff(Duration::from_secs(2), Duration::from_secs(1)), "backoff"),
        (worker().rate_limit(0, Duration::from_secs(1)), "rate_limit"),
    ] {
        let error = worker.run(|_| async { Ok(()) }).await.unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(name), "{error:?}");
    }
    assert!(!queue.get("order:0").await.unwrap().unwrap().claimed);
}
