//! Rule 3: the result of `cancel` is accurate.

use std::collections::HashSet;

use super::prelude::*;

pub async fn prevented_timer_never_fires(fixture: &Fixture) -> Result<()> {
    if fixture.check_unkeyed().await {
        return Ok(());
    }
    fixture.schedule_all(create_timers(4, ms(100))).await?;
    assert_eq!(fixture.cancel(&format_key(0)).await?, fixture.get_expected_status(Cancelled::Prevented));
    assert_eq!(fixture.cancel(&format_key(0)).await?, fixture.get_expected_status(Cancelled::NotFound));
    sleep(ms(110)).await;

    // A timer that is due but unclaimed can still be prevented.
    let results = fixture.cancel_many([1, 9, 2, 1].map(|number| format_key(number).into()).into()).await?;
    let expected = [Cancelled::Prevented, Cancelled::NotFound, Cancelled::Prevented, Cancelled::NotFound];
    assert_eq!(results, expected.map(|status| fixture.get_expected_status(status)));
    assert_eq!(
        collect_sorted_keys(&RunningWorkers::from_worker(fixture.create_worker()).stop_after_runs(1).await?),
        [format_key(3)]
    );
    fixture.assert_empty().await
}

pub async fn cancel_result_matches_delivery_when_racing_deadline(fixture: &Fixture) -> Result<()> {
    // From 30 ms before the deadline to 10 ms after it.
    let timing = |number: u64| (ms(1000 + number / 5), ms(970 + number / 5 + number * 7 % 41));
    race_cancels_with_deadlines(fixture, (0..10_000).map(timing).collect()).await
}

/// The delays are long enough for a timing wheel to cascade each timer by one or two levels.
pub async fn timer_cancelled_after_a_long_wait_never_fires(fixture: &Fixture) -> Result<()> {
    let timings = [(4300, 2000), (4300, 4000), (4300, 4200), (4300, 4280), (1100, 1050), (300, 270)];
    race_cancels_with_deadlines(fixture, timings.map(|(due, cancelled)| (ms(due), ms(cancelled))).into()).await
}

/// Runs a worker while cancelling timers. Each of `timings` is a timer's deadline and the time of its cancel, both
/// relative to the start.
async fn race_cancels_with_deadlines(fixture: &Fixture, timings: Vec<(Duration, Duration)>) -> Result<()> {
    if fixture.check_unkeyed().await {
        return Ok(());
    }
    let mut workers = RunningWorkers::from_worker(fixture.create_worker());
    fixture.schedule(Timer::after("warm-up", NO_DELAY)).await?;
    workers.wait_for_runs(1).await;

    let start = compute_time_after(NO_DELAY);
    fixture
        .schedule_all(timings.iter().enumerate().map(|(number, (due, _))| Timer::at(format_key(number), start + *due)))
        .await?;
    let cancels = timings.iter().enumerate().map(async |(number, &(due, cancelled))| {
        sleep_until(start + cancelled).await;
        let status = fixture.cancel(&format_key(number)).await?;
        Ok::<_, Error>((format_key(number), status, now() < start + due))
    });
    let cancels = try_join_all(cancels).await?;

    let last_due = timings.iter().map(|(due, _)| start + *due).max().unwrap_or(start);
    fixture.schedule(Timer::at("last", last_due.max(now()))).await?;
    let was_claimed = |status| matches!(status, Cancelled::TooLate | Cancelled::NotFound);
    let claimed = cancels.iter().filter(|(_, status, _)| was_claimed(*status)).count();
    let is_finished = |runs: &[HandlerRun]| runs.len() >= claimed + 2 && runs.iter().rev().any(|run| run.key == "last");
    workers.wait_until("every timer that was not prevented", is_finished).await;
    sleep(OBSERVATION_WINDOW).await;
    workers.stop_gracefully().await?;

    let runs = workers.runs.get_all();
    let delivered_keys: HashSet<_> = runs.iter().map(|run| run.key.as_str()).collect();
    assert_eq!(delivered_keys.len(), runs.len(), "a timer ran twice");
    for (key, status, was_before_deadline) in cancels {
        let was_delivered = delivered_keys.contains(key.as_str());
        assert!(!(was_before_deadline && was_delivered), "{key} ran although it was cancelled before its deadline");
        match fixture.capabilities().verdicts {
            true => assert_eq!(
                was_delivered,
                was_claimed(status),
                "delivery of {key} (left) contradicts the cancel result {status:?}"
            ),
            false => assert_eq!(status, Cancelled::Recorded),
        }
    }
    Ok(())
}

pub async fn cancel_of_running_timer_returns_too_late_and_prevents_next_claim(fixture: &Fixture) -> Result<()> {
    if fixture.check_unkeyed().await {
        return Ok(());
    }
    fixture.schedule_all(create_timers(list_final_outcomes().len() + 1, NO_DELAY)).await?;
    let claims = fixture.claim_many(list_final_outcomes().len() + 1, HOUR).await?;
    for claim in &claims {
        assert_eq!(fixture.cancel(&claim.key).await?, fixture.get_expected_status(Cancelled::TooLate));
        assert_eq!(fixture.cancel(&claim.key).await?, fixture.get_expected_status(Cancelled::NotFound));
        assert_eq!(fixture.settle_one(claim, Outcome::Extend(HOUR)).await?, Settled::ExtendedAfterCancel);
    }
    for (claim, outcome) in claims[1..].iter().zip(list_final_outcomes()) {
        fixture.settle_superseded(claim, outcome).await?;
    }
    assert_eq!(fixture.settle_one(&claims[0], Outcome::Extend(ms(1))).await?, Settled::ExtendedAfterCancel);
    fixture.assert_empty().await
}

pub async fn cancel_of_previously_claimed_timer_returns_too_late(fixture: &Fixture) -> Result<()> {
    if fixture.check_unkeyed().await {
        return Ok(());
    }
    let outcomes = [
        Outcome::Snooze(HOUR.into()),
        Outcome::Again(HOUR.into()),
        Outcome::Release { after: HOUR },
        Outcome::Retry { after: HOUR, error: "declined".into() },
        create_dead_outcome(),
    ];
    fixture.schedule_all(create_timers(2 * outcomes.len(), NO_DELAY)).await?;
    let claims = fixture.claim_many(2 * outcomes.len(), HOUR).await?;
    for (pair, outcome) in claims.chunks(2).zip(outcomes) {
        fixture.apply_outcome(&pair[0], outcome.clone()).await?;
        fixture.apply_outcome(&pair[1], outcome).await?;
        fixture.schedule(Timer::after(&pair[1].key, HOUR)).await?;
    }
    let timers = fixture.list_all(ListQuery::default()).await?;
    assert_eq!(timers.iter().filter(|info| info.claimed).count(), claims.len(), "{timers:?}");
    for claim in &claims {
        assert_eq!(fixture.cancel(&claim.key).await?, fixture.get_expected_status(Cancelled::TooLate), "{claim:?}");
    }
    fixture.assert_empty().await
}

pub async fn cancel_of_finished_timer_does_not_affect_later_timers(fixture: &Fixture) -> Result<()> {
    if fixture.check_unkeyed().await {
        return Ok(());
    }
    let finished = fixture.schedule_and_claim("a").await?;
    fixture.apply_outcome(&finished, Outcome::Done).await?;
    fixture.schedule(Timer::after("b", ms(100))).await?;
    assert_eq!(fixture.cancel("a").await?, fixture.get_expected_status(Cancelled::NotFound));
    fixture.claim_key("b", HOUR).await?;

    // Finishing a timer deletes its claim history.
    assert_eq!(fixture.schedule(Timer::after("a", HOUR)).await?, fixture.get_expected_status(Scheduled::Created));
    assert_eq!(fixture.cancel("a").await?, fixture.get_expected_status(Cancelled::Prevented));
    Ok(())
}

pub async fn repeated_schedule_and_cancel_leaves_queue_empty(fixture: &Fixture) -> Result<()> {
    if fixture.check_unkeyed().await {
        return Ok(());
    }
    for _ in 0..2 {
        fixture.schedule_all(create_timers(2500, HOUR)).await?;
        let results = fixture.cancel_many(create_timers(2500, HOUR).map(|timer| timer.key).collect()).await?;
        assert_eq!(results, [fixture.get_expected_status(Cancelled::Prevented); 2500]);
    }
    assert_eq!(fixture.stats().await?, Stats::default());
    fixture.assert_empty().await
}
