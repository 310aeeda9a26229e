//! Rule 4: schedule replaces atomically.

use super::prelude::*;

pub async fn schedule_with_existing_key_replaces_deadline_and_payload(fixture: &Fixture) -> Result<()> {
    let near_deadline = compute_time_after(ms(300));
    fixture.schedule_all([Timer::after("postponed", ms(100)), Timer::after("advanced", HOUR).payload("old")]).await?;
    assert_eq!(
        fixture.schedule(Timer::after("postponed", HOUR)).await?,
        fixture.get_expected_status(Scheduled::Replaced)
    );
    assert_eq!(
        fixture.schedule(Timer::at("advanced", near_deadline).payload("new")).await?,
        fixture.get_expected_status(Scheduled::Replaced)
    );

    // Without keys, a second schedule adds a second timer.
    let expected = if fixture.check_unkeyed().await { vec!["advanced", "postponed"] } else { vec!["advanced"] };
    let runs = RunningWorkers::from_worker(fixture.create_worker()).stop_after_runs(expected.len()).await?;
    assert_eq!(collect_sorted_keys(&runs), expected);
    assert!(runs.iter().any(|run| run.deadline == near_deadline && run.payload == "new"), "{runs:?}");
    Ok(())
}

pub async fn concurrent_replacements_leave_one_timer(fixture: &Fixture) -> Result<()> {
    let handles = [fixture.queue.clone(), fixture.open_second_handle().await?];
    let start = compute_time_after(ms(100));
    let timer = |number: u8| Timer::at("order", start + ms(number.into())).payload(vec![number]);
    let results = try_join_all((0..50).map(|number| handles[usize::from(number % 2)].schedule(timer(number)))).await?;
    let count = |status| results.iter().filter(|result| **result == status).count();
    match fixture.capabilities().verdicts {
        true => assert_eq!((count(Scheduled::Created), count(Scheduled::Replaced)), (1, 49)),
        false => assert_eq!(count(Scheduled::Recorded), 50),
    }

    for run in RunningWorkers::from_worker(fixture.create_worker())
        .stop_after_runs(if fixture.is_keyed() { 1 } else { 50 })
        .await?
    {
        assert_eq!(
            run.deadline,
            start + ms(run.payload[0].into()),
            "the deadline and the payload are from different timers"
        );
    }
    Ok(())
}

pub async fn handler_can_schedule_its_own_key(fixture: &Fixture) -> Result<()> {
    const HANDLER_DURATION: Duration = ms(400);
    fixture.schedule(Timer::after("order", NO_DELAY).payload("first")).await?;
    let queue = fixture.queue.clone();
    let workers = RunningWorkers::with_handler(fixture.create_worker(), move |expired| {
        let queue = queue.clone();
        async move {
            if expired.payload == "first" {
                queue.schedule(Timer::after("order", NO_DELAY).payload("second")).await?;
                sleep(HANDLER_DURATION).await;
            }
            Ok(())
        }
    });
    let runs = workers.stop_after_runs(2).await?;
    assert_eq!((&runs[1].payload[..], runs[1].attempt), (&b"second"[..], 1));
    assert!(!fixture.is_keyed() || runs[1].started >= runs[0].started + HANDLER_DURATION, "the runs overlap: {runs:?}");
    Ok(())
}

pub async fn replacement_is_unchanged_by_any_outcome_of_earlier_claim(fixture: &Fixture) -> Result<()> {
    if fixture.check_unkeyed().await {
        return Ok(());
    }
    let count = list_final_outcomes().len();
    fixture.schedule_all(create_timers(count, NO_DELAY)).await?;
    let claims = fixture.claim_many(count, HOUR).await?;
    let deadline = compute_time_after(ms(200));
    for (claim, outcome) in claims.iter().zip(list_final_outcomes()) {
        let result = fixture.schedule(Timer::at(&claim.key, deadline).payload("second")).await?;
        assert_eq!(result, fixture.get_expected_status(Scheduled::Replaced));
        fixture.settle_superseded(claim, outcome).await?;
    }
    let replacements = fixture.claim_many(count, HOUR).await?;
    assert_each_key_once(replacements.iter().map(|claim| &claim.key), count);
    for claim in replacements {
        assert_eq!((&claim.payload[..], claim.attempt, claim.deadline.into()), (&b"second"[..], 1, deadline));
    }
    Ok(())
}

pub async fn replacement_is_not_claimed_until_earlier_lease_ends(fixture: &Fixture) -> Result<()> {
    if fixture.check_unkeyed().await {
        return Ok(());
    }
    let (replaced, recreated) =
        (fixture.schedule_and_claim("replaced").await?, fixture.schedule_and_claim("recreated").await?);
    fixture.cancel("recreated").await?;
    let timers = ["replaced", "recreated"].map(|key| Timer::after(key, NO_DELAY).payload("second"));
    let results = fixture.schedule_many(timers.into()).await?;
    assert_eq!(
        results,
        [fixture.get_expected_status(Scheduled::Replaced), fixture.get_expected_status(Scheduled::Created)]
    );
    fixture.assert_nothing_due().await?;

    for (claim, outcome, expected) in [
        (replaced, Outcome::Extend(ms(1)), Settled::ExtendedAfterReplace),
        (recreated, Outcome::Done, Settled::Applied),
    ] {
        assert_eq!(fixture.settle_one(&claim, outcome).await?, expected);
        let next = fixture.claim_key(&claim.key, HOUR).await?;
        assert_eq!((&next.payload[..], next.attempt, next.expired_lease_count), (&b"second"[..], 1, 0));
    }
    Ok(())
}

pub async fn schedule_replaces_dead_timer_unless_keep_existing(fixture: &Fixture) -> Result<()> {
    let claim = fixture.schedule_and_claim("order").await?;
    fixture.apply_outcome(&claim, create_dead_outcome()).await?;
    if !fixture.check_unkeyed().await {
        let result = fixture.schedule(Timer::after("order", NO_DELAY).keep_existing()).await?;
        assert_eq!(
            (result, fixture.get_existing("order").await?.state),
            (fixture.get_expected_status(Scheduled::Kept), State::Dead)
        );
    }
    fixture.assert_nothing_due().await?;

    assert_eq!(
        fixture.schedule(Timer::after("order", NO_DELAY).payload("second")).await?,
        fixture.get_expected_status(Scheduled::Replaced)
    );
    let replacement = fixture.claim_key("order", HOUR).await?;
    assert_eq!((&replacement.payload[..], replacement.attempt), (&b"second"[..], 1));
    Ok(())
}

pub async fn keep_existing_leaves_existing_timer_unchanged(fixture: &Fixture) -> Result<()> {
    if fixture.check_unkeyed().await {
        return fixture.assert_empty().await;
    }
    let claim = fixture.schedule_and_claim("running").await?;
    let result = fixture.schedule(Timer::after("pending", HOUR).payload("first").keep_existing()).await?;
    assert_eq!(result, fixture.get_expected_status(Scheduled::Created));
    let before = fixture.list_all(ListQuery::default()).await?;
    assert_eq!(before.len(), 2);

    for key in ["pending", "running"] {
        let result = fixture.schedule(Timer::after(key, NO_DELAY).payload("second").keep_existing()).await?;
        assert_eq!(result, fixture.get_expected_status(Scheduled::Kept));
    }
    assert_eq!(fixture.list_all(ListQuery::default()).await?, before);
    fixture.apply_outcome(&claim, Outcome::Done).await?;
    fixture.assert_nothing_due().await
}

pub async fn cancel_during_handler_overrides_again(fixture: &Fixture) -> Result<()> {
    if fixture.check_unkeyed().await {
        return Ok(());
    }
    fixture.schedule(Timer::after("subscription", NO_DELAY)).await?;
    let cancelled = Latch::default();
    let latch = cancelled.clone();
    let mut workers = RunningWorkers::with_handler(fixture.create_worker(), move |_| {
        let cancelled = latch.wait_until_open();
        async move {
            cancelled.await;
            Err(HandlerError::again(Deadline::After(NO_DELAY)))
        }
    });
    workers.wait_for_runs(1).await;
    assert_eq!(fixture.cancel("subscription").await?, fixture.get_expected_status(Cancelled::TooLate));
    cancelled.open();
    workers.stop_after_runs(1).await?;
    fixture.assert_empty().await
}

pub async fn reschedule_moves_only_unclaimed_timers(fixture: &Fixture) -> Result<()> {
    if fixture.check_unkeyed().await {
        return Ok(());
    }
    let running = fixture.schedule_and_claim("running").await?;
    fixture
        .schedule_all([Timer::after("postponed", ms(50)), Timer::after("advanced", HOUR).payload("eu-store")])
        .await?;
    let near_deadline = compute_time_after(ms(300));
    assert_eq!(fixture.reschedule("postponed", HOUR.into()).await?, fixture.get_expected_status(Rescheduled::Moved));
    assert_eq!(
        fixture.reschedule("advanced", near_deadline.into()).await?,
        fixture.get_expected_status(Rescheduled::Moved)
    );
    assert_eq!(
        fixture.reschedule("running", near_deadline.into()).await?,
        fixture.get_expected_status(Rescheduled::TooLate)
    );
    assert_eq!(
        fixture.reschedule("unknown", near_deadline.into()).await?,
        fixture.get_expected_status(Rescheduled::NotFound)
    );

    let moved = fixture.claim_key("advanced", HOUR).await?;
    assert_eq!((moved.deadline.into(), &moved.payload[..]), (near_deadline, &b"eu-store"[..]));
    assert_eq!(fixture.get_existing("running").await?.deadline, SystemTime::from(running.deadline));
    fixture.assert_nothing_due().await
}

pub async fn batch_applies_writes_to_same_key_in_order(fixture: &Fixture) -> Result<()> {
    if fixture.check_unkeyed().await {
        return Ok(());
    }
    let timer = |payload| Timer::after("order", HOUR).payload(payload);
    let batch = vec![timer("first"), Timer::after("other", HOUR), timer("second"), timer("third").keep_existing()];
    let expected = [Scheduled::Created, Scheduled::Created, Scheduled::Replaced, Scheduled::Kept];
    assert_eq!(fixture.schedule_many(batch).await?, expected.map(|status| fixture.get_expected_status(status)));
    assert_eq!(fixture.get_existing("order").await?.payload, "second");
    Ok(())
}
