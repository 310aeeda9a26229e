use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use expiry::{Cron, ErrorKind, ExpiryScheduler, Key, Sweep, Timer};
use tokio::time::sleep;

use crate::fixture::create_backlog;

/// Returns up to two timers whose keys follow `after`, each due in an hour.
fn build_page(keys: &[&str], after: Option<Key>) -> Vec<Timer> {
    let remaining_keys = keys.iter().filter(|key| after.as_deref().is_none_or(|after| **key > after));
    remaining_keys.take(2).map(|key| Timer::after(*key, Duration::from_hours(1))).collect()
}

/// Runs a sweep for 10.5 s, and returns the start time of each pass in Unix milliseconds.
async fn record_pass_times(configure: impl FnOnce(Sweep) -> Sweep) -> Vec<u128> {
    let times = Arc::new(Mutex::new(Vec::new()));
    let log = times.clone();
    let sweep = Sweep::from_fn(create_backlog(0).await, move |_| {
        log.lock().unwrap().push(expiry::now().duration_since(UNIX_EPOCH).unwrap().as_millis());
        async { Ok(Vec::new()) }
    });
    configure(sweep).shutdown_on(sleep(Duration::from_millis(10_500))).run().await.unwrap();
    times.lock().unwrap().clone()
}

#[tokio::test(start_paused = true)]
async fn run_once_schedules_missing_timers_and_skips_invalid_row() {
    let queue = create_backlog(1).await;
    let source = |after| async { Ok(build_page(&["order:0", "order:1", "order:1\0", "order:2", "order:3"], after)) };
    let swept = Sweep::from_fn(queue.clone(), source).run_once().await.unwrap();
    assert_eq!((swept.scheduled, swept.kept, swept.rejected), (3, 1, 1));
    let stats = queue.stats().await.unwrap();
    assert_eq!((stats.pending, stats.due), (4, 1));
}

#[tokio::test(start_paused = true)]
async fn run_retries_failed_page_until_pass_completes() {
    let (queue, call_count): (Arc<dyn ExpiryScheduler>, _) = (create_backlog(0).await, AtomicUsize::new(0));
    let source = move |after| {
        let is_down = (1..4).contains(&call_count.fetch_add(1, Ordering::Relaxed));
        async move { if is_down { Err("no connection".into()) } else { Ok(build_page(&["a", "b", "c"], after)) } }
    };
    Sweep::from_fn(queue.clone(), source).run().await.unwrap();
    assert_eq!(queue.stats().await.unwrap().pending, 3);
}

#[tokio::test(start_paused = true)]
async fn run_rejects_source_that_ignores_cursor() {
    let sweep = Sweep::from_fn(create_backlog(0).await, |_| async { Ok(build_page(&["a"], None)) });
    assert_eq!(sweep.run().await.unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[tokio::test(start_paused = true)]
async fn passes_repeat_by_interval_or_cron() {
    let times = record_pass_times(|sweep| sweep.every(Duration::from_secs(5))).await;
    assert_eq!(times, [0, 5000, 10_000].map(|offset| times[0] + offset));

    let times = record_pass_times(|sweep| sweep.cron(Cron::new("0/3 * * * * ?", "Asia/Shanghai").unwrap())).await;
    let every_third_second = (times[0] + 1..times[0] + 10_500).filter(|time| time % 3000 == 0);
    assert_eq!(times[1..4], every_third_second.take(3).collect::<Vec<_>>());
}

#[test]
fn cron_parses_weekdays_and_time_zones_per_dialect() {
    let thursday_in_1970 = UNIX_EPOCH;
    let hours_until_next = |expression, zone| {
        let next = Cron::new(expression, zone).unwrap().next_after(thursday_in_1970).unwrap();
        next.duration_since(thursday_in_1970).unwrap().div_duration_f64(Duration::from_hours(1))
    };
    assert_eq!(hours_until_next("0 0 * * 5", "UTC"), 24.0);
    assert_eq!(hours_until_next("0 0 0 ? * 6", "UTC"), 24.0);
    assert_eq!(hours_until_next("0 0 0 ? * FRI", "Asia/Shanghai"), 16.0);
    for (expression, zone, cause) in [
        ("61 * * * *", "UTC", "invalid cron"),
        ("0 0 30 2 *", "UTC", "no future time"),
        ("* * * * *", "Mars", "time zone"),
    ] {
        assert!(Cron::new(expression, zone).unwrap_err().to_string().contains(cause), "{expression}");
    }
}
