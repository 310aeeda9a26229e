//! Rule 6: no head-of-line blocking.

use super::prelude::*;

/// Starts a worker whose handler waits for `latch` if the key starts with `prefix`, and fails for the key `failing`.
fn start_blocking_worker(prefix: &'static str, worker: Worker, latch: &Latch) -> RunningWorkers {
    let latch = latch.clone();
    RunningWorkers::with_handler(worker, move |expired| {
        let opened = latch.wait_until_open();
        async move {
            if expired.key.starts_with(prefix) {
                opened.await;
            }
            if expired.key == "failing" { Err(create_handler_error()) } else { Ok(()) }
        }
    })
}

pub async fn slow_failing_and_future_timers_do_not_delay_others(fixture: &Fixture) -> Result<()> {
    let latch = Latch::default();
    let mut workers = start_blocking_worker("slow", fixture.create_worker().concurrency(2).backoff(HOUR, HOUR), &latch);
    fixture.schedule_all((0..50).map(|number| Timer::after(format!("later:{number}"), HOUR))).await?;
    fixture.schedule_all([Timer::after("slow", NO_DELAY), Timer::after("failing", NO_DELAY)]).await?;
    workers.wait_for_runs(2).await;

    fixture.schedule_all(create_timers(50, ms(100))).await?;
    let runs = workers.wait_for_runs(52).await;
    assert_each_key_once(runs[2..].iter().map(|run| &run.key), 50);
    latch.open();
    workers.stop_after_runs(52).await.map(drop)
}

/// The shard count is not exposed, so this asserts that the claim order is an interleaving of at most `MAX_SHARD_COUNT`
/// sorted sequences. A random order would need about 60.
pub async fn oldest_timers_are_claimed_first(fixture: &Fixture) -> Result<()> {
    const TIMER_COUNT: usize = 1000;
    const MAX_SHARD_COUNT: usize = 32;
    let mut indexes: Vec<_> = (0..TIMER_COUNT).collect();
    // A backend that is not `keyed` has no index: it delivers timers that are already due in insertion order.
    if fixture.is_keyed() {
        fastrand::Rng::with_seed(6).shuffle(&mut indexes);
    }
    let start = now() - HOUR;
    let timer = |(number, index)| Timer::at(format_key(number), start + ms(index as u64));
    fixture.schedule_all(indexes.into_iter().enumerate().map(timer)).await?;

    let mut sequence_ends = Vec::new();
    for _ in 0..TIMER_COUNT / 50 {
        for claim in fixture.claim_many(50, HOUR).await? {
            match sequence_ends.iter_mut().find(|end| **end <= claim.deadline) {
                Some(end) => *end = claim.deadline,
                None => sequence_ends.push(claim.deadline),
            }
        }
    }
    assert!(
        sequence_ends.len() <= MAX_SHARD_COUNT,
        "the order of claims implies {} shards, above {MAX_SHARD_COUNT}",
        sequence_ends.len()
    );
    Ok(())
}

pub async fn queues_are_independent(fixture: &Fixture) -> Result<()> {
    // A case-insensitive collation would treat the two queue names as equal.
    let other = fixture.open_sibling(&fixture.queue_name().to_uppercase()).await?;
    assert_eq!(other.capabilities(), fixture.capabilities());
    let create_sibling_timer = |key| Timer::after(key, NO_DELAY).payload("sibling");
    let results = other.schedule_many(vec![create_sibling_timer("order"), create_sibling_timer("other")]).await?;
    assert_eq!(results, [fixture.get_expected_status(Scheduled::Created); 2]);
    assert_eq!(
        fixture.schedule(Timer::after("order", NO_DELAY).payload("own")).await?,
        fixture.get_expected_status(Scheduled::Created)
    );

    let claim = fixture.claim_key("order", HOUR).await?;
    assert_eq!(claim.payload, "own");
    fixture.apply_outcome(&claim, Outcome::Done).await?;
    if !fixture.check_unkeyed().await {
        assert_eq!(fixture.cancel("other").await?, fixture.get_expected_status(Cancelled::NotFound));
        assert_eq!(fixture.stats().await?, Stats::default());
    }
    fixture.assert_empty().await?;

    let runs = RunningWorkers::from_worker(Worker::new(other)).stop_after_runs(2).await?;
    assert_eq!(collect_sorted_keys(&runs), ["order", "other"]);
    assert!(runs.iter().all(|run| run.payload == "sibling"), "{runs:?}");
    Ok(())
}

pub async fn backlog_stays_in_store_and_does_not_block_other_queues(fixture: &Fixture) -> Result<()> {
    const BACKLOG_SIZE: usize = 3000;
    let other = fixture.open_sibling(&format!("{}-other", fixture.queue_name())).await?;
    let deadline = now();
    fixture.schedule_all((0..BACKLOG_SIZE).map(|number| Timer::at(format_key(number), deadline))).await?;
    let latch = Latch::default();
    let mut blocked_workers = start_blocking_worker("order", fixture.create_worker().concurrency(4), &latch);
    blocked_workers.wait_for_runs(4).await;

    other.schedule(Timer::after("reminder", ms(100))).await?;
    RunningWorkers::from_worker(Worker::new(other)).stop_after_runs(1).await?;
    assert_eq!(blocked_workers.runs.get_all().len(), 4, "more handlers than the concurrency allows");
    if !fixture.check_unkeyed().await {
        let stats = fixture.stats().await?;
        assert_eq!(stats.pending + stats.running, BACKLOG_SIZE as u64);
        assert!(stats.running <= 100, "a worker with 4 blocked handlers holds {} timers", stats.running);
    }
    blocked_workers.signal_stop();
    latch.open();
    blocked_workers.stop_gracefully().await.map(drop)
}
