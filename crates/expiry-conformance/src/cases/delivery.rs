//! Rule 2: never lost, and delivered once unless something fails.

use super::prelude::*;

pub async fn two_workers_deliver_each_timer_once(fixture: &Fixture) -> Result<()> {
    let other = Worker::new(fixture.open_second_handle().await?);
    let workers = RunningWorkers::from_worker(fixture.create_worker()).add_worker(other, |_| ready(Ok(())));
    let timer = |number| Timer::after(format_key(number), ms(number as u64)).payload(format_key(number));
    let results = try_join_all((0..200).map(|number| fixture.schedule(timer(number)))).await?;
    assert_eq!(results, [fixture.get_expected_status(Scheduled::Created); 200]);
    let results = fixture.schedule_many((200..1000).map(timer).collect()).await?;
    assert_eq!(results, [fixture.get_expected_status(Scheduled::Created); 800]);

    let runs = workers.stop_after_runs(1000).await?;
    assert_each_key_once(runs.iter().map(|run| &run.key), 1000);
    for run in runs {
        assert_eq!((&run.payload[..], run.attempt), (run.key.as_bytes(), 1), "{run:?}");
    }
    fixture.assert_empty().await
}

pub async fn timers_due_before_the_first_worker_are_delivered(fixture: &Fixture) -> Result<()> {
    fixture.schedule_all(create_timers(100, NO_DELAY).chain([Timer::after("later", HOUR)])).await?;
    sleep(fixture.capabilities().resolution + ms(50)).await;

    let runs = RunLog::default();
    let recorder = runs.clone();
    let worker_future = fixture.create_worker().concurrency(8).run_until_idle(move |expired: Expired| {
        recorder.record_run(&expired);
        ready(Ok(()))
    });
    assert_eq!(await_with_timeout("the worker to go idle", worker_future).await?.done, 100);
    assert_each_key_once(runs.get_all().iter().map(|run| &run.key), 100);
    Ok(())
}

pub async fn restart_keeps_timers_and_cancels(fixture: &Fixture) -> Result<()> {
    let finished = fixture.schedule_and_claim("finished").await?;
    fixture.apply_outcome(&finished, Outcome::Done).await?;
    fixture.schedule(Timer::after("kept", ms(300)).payload("eu-store")).await?;
    if !fixture.check_unkeyed().await {
        fixture.schedule(Timer::after("cancelled", ms(200))).await?;
        fixture.cancel("cancelled").await?;
    }

    // A backend that is not `durable` keeps its timers only while a handle is open.
    let open_handle = if fixture.capabilities().durable { None } else { Some(fixture.open_second_handle().await?) };
    fixture.close().await?;
    let reopened = match open_handle {
        Some(open_handle) => open_handle,
        None => fixture.reopen_queue().await?,
    };
    let runs = RunningWorkers::from_worker(Worker::new(reopened)).stop_after_runs(1).await?;
    assert_eq!((runs[0].key.as_str(), &runs[0].payload[..]), ("kept", &b"eu-store"[..]));
    Ok(())
}

pub async fn failure_is_retried_after_its_backoff(fixture: &Fixture) -> Result<()> {
    let first = fixture.schedule_and_claim("order").await?;
    let failed_at = now();
    fixture.apply_outcome(&first, Outcome::Retry { after: ms(400), error: "declined".into() }).await?;

    let second = fixture.claim_key("order", HOUR).await?;
    assert!(now() >= failed_at + ms(400), "the retry was claimed before its 400 ms backoff elapsed");
    assert_eq!(second, Claim { attempt: 2, token: second.token, ..first });
    fixture.apply_outcome(&second, Outcome::Done).await?;
    fixture.assert_empty().await
}

pub async fn timer_with_exhausted_attempts_stays_dead_until_retried(fixture: &Fixture) -> Result<()> {
    fixture.schedule(Timer::after("order", NO_DELAY).payload("eu-store")).await?;
    let worker = fixture.create_worker().max_attempts(3).backoff(ms(10), ms(20));
    let workers = RunningWorkers::with_handler(worker, async |expired: Expired| match expired.attempt {
        2 => panic!("a handler that panics intentionally"),
        _ => Err(create_handler_error()),
    });
    let attempts: Vec<_> = workers.stop_after_runs(3).await?.iter().map(|run| run.attempt).collect();
    assert_eq!(attempts, [1, 2, 3]);
    fixture.assert_nothing_due().await?;
    if fixture.check_unkeyed().await {
        return Ok(());
    }

    let info = fixture.get_existing("order").await?;
    assert_eq!((info.state, info.attempts, info.next_claim), (State::Dead, 3, None));
    assert!(info.last_error.as_ref().is_some_and(|error| error.contains("card declined")), "{info:?}");
    assert_eq!(fixture.retry("unknown").await?, fixture.get_expected_status(Retried::NotFound));
    assert_eq!(fixture.retry("order").await?, fixture.get_expected_status(Retried::Revived));
    let revived = fixture.claim_key("order", HOUR).await?;
    assert_eq!((revived.attempt, &revived.payload[..]), (1, &b"eu-store"[..]));
    assert_eq!(fixture.retry("order").await?, fixture.get_expected_status(Retried::NotDead));
    fixture.assert_nothing_due().await
}

pub async fn snooze_keeps_attempt_and_again_resets_it(fixture: &Fixture) -> Result<()> {
    let first = fixture.schedule_and_claim("order").await?;
    fixture.apply_outcome(&first, create_immediate_retry()).await?;
    let second = fixture.claim_key("order", HOUR).await?;

    let until = compute_time_after(ms(300));
    fixture.apply_outcome(&second, Outcome::Snooze(until.into())).await?;
    let snoozed = fixture.claim_key("order", HOUR).await?;
    assert_eq!((snoozed.attempt, snoozed.deadline.into()), (2, until));

    let next = compute_time_after(ms(300));
    fixture.apply_outcome(&snoozed, Outcome::Again(next.into())).await?;
    let again = fixture.claim_key("order", HOUR).await?;
    assert_eq!((again.attempt, again.deadline.into(), again.payload), (1, next, first.payload));
    Ok(())
}

pub async fn timer_with_expired_lease_is_claimed_again(fixture: &Fixture) -> Result<()> {
    const LEASE: Duration = ms(500);
    // Warm up the backend, so that the claim follows `requested_at` closely and the lower bound is tight.
    fixture.assert_nothing_due().await?;
    fixture.schedule(Timer::after("order", NO_DELAY).payload("eu-store")).await?;
    let requested_at = now();
    let first = fixture.claim_key("order", LEASE).await?;
    assert_eq!((first.attempt, first.expired_lease_count), (1, 0));

    let second = fixture.claim_key("order", HOUR).await?;
    assert!(now() + ms(1) >= requested_at + LEASE, "the timer was claimed again before its lease of {LEASE:?} expired");
    assert_eq!(second, Claim { attempt: 2, expired_lease_count: 1, token: second.token, ..first });
    fixture.apply_outcome(&second, Outcome::Done).await?;
    fixture.assert_empty().await
}

pub async fn release_does_not_count_attempt(fixture: &Fixture) -> Result<()> {
    let mut claim = fixture.schedule_and_claim("order").await?;
    for after in [NO_DELAY, ms(300)] {
        let released_at = now();
        fixture.apply_outcome(&claim, Outcome::Release { after }).await?;
        let next = fixture.claim_key("order", HOUR).await?;
        assert!(now() >= released_at + after, "the timer was claimed before its release delay of {after:?} elapsed");
        assert_eq!(next, Claim { token: next.token, ..claim });
        claim = next;
    }
    Ok(())
}
