//! Rule 5: claims are fenced.

use std::cell::RefCell;
use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;

use super::prelude::*;

/// Checks that no outcome is accepted for `claim`, and that the timer stays as it is.
async fn assert_stale(fixture: &Fixture, claim: &Claim) -> Result<()> {
    let before = fixture.get(&claim.key).await?;
    for outcome in list_final_outcomes().into_iter().chain([Outcome::Extend(ms(1))]) {
        assert_eq!(fixture.settle_one(claim, outcome.clone()).await?, Settled::Stale, "{outcome:?} with a stale token");
    }
    assert_eq!(fixture.get(&claim.key).await?, before, "a stale token changed the timer");
    Ok(())
}

pub async fn settle_after_second_claim_returns_stale(fixture: &Fixture) -> Result<()> {
    if fixture.check_unkeyed().await {
        return Ok(());
    }
    fixture.schedule(Timer::after("order", NO_DELAY)).await?;
    let expired_claim = fixture.claim_key("order", ms(100)).await?;
    let successor = fixture.claim_key("order", HOUR).await?;
    assert_stale(fixture, &expired_claim).await?;
    fixture.apply_outcome(&successor, Outcome::Done).await?;
    assert_stale(fixture, &expired_claim).await?;
    fixture.assert_empty().await
}

pub async fn settle_with_already_settled_token_returns_stale(fixture: &Fixture) -> Result<()> {
    if fixture.check_unkeyed().await {
        return Ok(());
    }
    let retried = fixture.schedule_and_claim("order").await?;
    fixture.apply_outcome(&retried, Outcome::Retry { after: HOUR, error: "declined".into() }).await?;
    assert_stale(fixture, &retried).await?;
    fixture.cancel("order").await?;

    // The same key and the same attempt, after a delete.
    let recreated = fixture.schedule_and_claim("order").await?;
    assert_ne!(recreated.token, retried.token);
    assert_stale(fixture, &retried).await?;
    fixture.apply_outcome(&recreated, Outcome::Done).await
}

pub async fn extended_lease_prevents_second_claim(fixture: &Fixture) -> Result<()> {
    fixture.schedule(Timer::after("extended", NO_DELAY)).await?;
    let extended = fixture.claim_key("extended", ms(1000)).await?;
    fixture.apply_outcome(&extended, Outcome::Extend(HOUR)).await?;

    // Once a later lease of the same length has expired, the first lease would also have expired without the extension.
    fixture.schedule(Timer::after("expiring", NO_DELAY)).await?;
    fixture.claim_key("expiring", ms(1000)).await?;
    fixture.claim_key("expiring", HOUR).await?;
    fixture.assert_nothing_due().await?;
    fixture.apply_outcome(&extended, Outcome::Done).await
}

pub async fn concurrent_claims_never_share_a_timer(fixture: &Fixture) -> Result<()> {
    const TIMER_COUNT: usize = 500;
    let handles = [fixture.queue.clone(), fixture.open_second_handle().await?];
    fixture.schedule_all(create_timers(TIMER_COUNT, NO_DELAY)).await?;
    let claimed = RefCell::new(Vec::new());
    let claimers = handles.iter().cycle().take(6).map(async |queue| {
        while claimed.borrow().len() < TIMER_COUNT {
            let claims = claim_or_wait(queue, ClaimRequest { limit: 7, lease: HOUR }).await?;
            claimed.borrow_mut().extend(claims.iter().map(|claim| claim.key.clone()));
            let results = collect_results(
                queue
                    .backend()
                    .settle_claims(claims.iter().map(|c| create_settlement(c, Outcome::Done)).collect())
                    .await?,
            )?;
            assert_eq!(results, vec![Settled::Applied; claims.len()]);
        }
        Ok::<_, Error>(())
    });
    await_with_timeout("every timer to be claimed", try_join_all(claimers)).await?;
    assert_each_key_once(&claimed.into_inner(), TIMER_COUNT);
    Ok(())
}

/// Dropping a worker simulates a process abort: no handler finishes and nothing more is settled.
pub async fn poison_timer_becomes_dead_and_other_timers_complete(fixture: &Fixture) -> Result<()> {
    const HEALTHY_COUNT: usize = 1000;
    let start = now() - HOUR;
    let timer = |key, index| Timer::at(key, start + ms(index as u64));
    let mut timers: Vec<_> = (0..HEALTHY_COUNT).map(|number| timer(format_key(number), number)).collect();
    timers.insert(10, timer("poison".into(), 10));
    fixture.schedule_all(timers).await?;

    let (handled, dead) = (Arc::new(Mutex::new(HashSet::new())), Arc::new(Mutex::new(Vec::new())));
    let is_finished = || handled.lock().len() == HEALTHY_COUNT && !dead.lock().is_empty();
    let mut crash_count = 0;
    while !is_finished() {
        let (handled, dead, crash) = (handled.clone(), dead.clone(), Latch::default());
        let worker = fixture.create_worker().concurrency(16).lease(ms(3000)).max_attempts(2);
        let worker = worker.on_dead(move |key, _| dead.lock().push(key.to_string()));
        let crashed = crash.wait_until_open();
        let mut workers = RunningWorkers::with_handler(worker, move |expired| {
            let (handled, crash) = (handled.clone(), crash.clone());
            async move {
                if expired.key == "poison" {
                    crash.open();
                    std::future::pending::<()>().await;
                }
                // Long enough that the crash interrupts concurrent handlers.
                sleep(ms(10)).await;
                handled.lock().insert(expired.key);
                Ok(())
            }
        });
        let finished = async {
            while !is_finished() {
                sleep(ms(20)).await;
            }
        };
        let finished = await_with_timeout("the poison timer to become dead and all others to complete", finished);
        tokio::select! {
            () = crashed => crash_count += 1,
            () = finished => drop(workers.stop_gracefully().await?),
        }
        assert!(crash_count < 10, "the poison timer is still not dead after {crash_count} crashes");
    }
    assert_eq!(*dead.lock(), ["poison"]);
    Ok(())
}
