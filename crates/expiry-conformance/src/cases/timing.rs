//! Rule 1: never early.

use std::collections::HashMap;

use expiry_core::backend::Millis;

use super::prelude::*;

pub async fn no_handler_starts_before_its_deadline(fixture: &Fixture) -> Result<()> {
    let mut workers = RunningWorkers::from_worker(fixture.create_worker());
    fixture.schedule(Timer::after("warm-up", NO_DELAY)).await?;
    workers.wait_for_runs(1).await;

    let mut allowed = HashMap::new();
    for number in 0..40 {
        // Delays are not whole milliseconds, so that rounding down is detected.
        let delay = Duration::from_micros(37_001 * number + 499);
        let time = now() + delay;
        fixture.schedule(Timer::at(format!("at:{number}"), time)).await?;
        let rounded = SystemTime::from(Millis::ceil(time));
        allowed.insert(format!("at:{number}"), rounded..=rounded);

        let sent = now();
        fixture.schedule(Timer::after(format!("after:{number}"), delay)).await?;
        allowed.insert(format!("after:{number}"), sent + delay..=now() + delay + ms(2));
    }
    for run in &workers.stop_after_runs(81).await?[1..] {
        let allowed = allowed.remove(run.key.as_str()).expect("each timer should run once");
        assert!(allowed.contains(&run.deadline), "{run:?} should have a deadline in {allowed:?}");
    }
    Ok(())
}

pub async fn past_deadline_fires_immediately_and_once(fixture: &Fixture) -> Result<()> {
    let workers = RunningWorkers::from_worker(fixture.create_worker());
    let yesterday = compute_time_after(NO_DELAY) - 24 * HOUR;
    let timers = [("a", UNIX_EPOCH - HOUR), ("b", UNIX_EPOCH), ("c", yesterday)];
    fixture.schedule_all(timers.map(|(key, time)| Timer::at(key, time))).await?;

    let mut runs = workers.stop_after_runs(3).await?;
    runs.sort_by_key(|run| run.key.clone());
    let actual: Vec<_> = runs.iter().map(|run| (run.key.as_str(), run.deadline)).collect();
    assert_eq!(actual, [("a", UNIX_EPOCH), ("b", UNIX_EPOCH), ("c", yesterday)]);
    Ok(())
}

/// CPU load can delay any single timer, so this requires several consecutive timers to be on time. A worker that only
/// polls is always late, because each timer is scheduled just after the worker's previous claim.
pub async fn idle_worker_wakes_for_a_new_timer(fixture: &Fixture) -> Result<()> {
    const REQUIRED_ON_TIME_COUNT: usize = 3;
    let client = fixture.open_second_handle().await?;
    let allowed = fixture.capabilities().resolution + ms(150);
    let mut workers = RunningWorkers::from_worker(fixture.create_worker());
    let mut lateness = Vec::new();
    while lateness.iter().rev().take_while(|late| **late <= allowed).count() < REQUIRED_ON_TIME_COUNT {
        assert!(
            lateness.len() < 30,
            "no {REQUIRED_ON_TIME_COUNT} consecutive timers ran within {allowed:?}: {lateness:?}"
        );
        sleep(ms(50)).await;
        client.schedule(Timer::after(format_key(lateness.len()), ms(200))).await?;
        let runs = workers.wait_for_runs(lateness.len() + 1).await;
        lateness.push(runs[lateness.len()].lateness());
    }
    workers.stop_gracefully().await.map(drop)
}

pub async fn stale_reminder_is_discarded_and_counted(fixture: &Fixture) -> Result<()> {
    let stale_deadline = now() - 2 * HOUR;
    fixture.schedule_all([Timer::at("stale", stale_deadline), Timer::at("fresh", now())]).await?;
    let mut reminders = RunningWorkers::from_worker(fixture.create_worker().discard_if_later_than(HOUR));
    reminders.wait_for_runs(1).await;
    sleep(OBSERVATION_WINDOW).await;
    let mut discarded = reminders.stop_gracefully().await?[0].discarded;
    // With several shards, the stale timer may not have been claimed yet.
    while discarded == 0 {
        let worker = fixture.create_worker().discard_if_later_than(HOUR);
        let summary = worker.run_until_idle(|_: Expired| ready(Ok(()))).await?;
        assert_eq!(summary.done, 0);
        discarded = summary.discarded;
        sleep(OBSERVATION_WINDOW).await;
    }
    assert_eq!((collect_sorted_keys(&reminders.runs.get_all()), discarded), (vec!["fresh"], 1));

    fixture.schedule(Timer::at("order", stale_deadline)).await?;
    assert_eq!(
        collect_sorted_keys(&RunningWorkers::from_worker(fixture.create_worker()).stop_after_runs(1).await?),
        ["order"]
    );
    Ok(())
}
