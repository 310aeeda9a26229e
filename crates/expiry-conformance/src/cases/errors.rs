//! Rule 8: an error's kind tells the caller whether to retry.

use std::assert_matches;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::time::timeout;

use super::prelude::*;

pub async fn capabilities_match_behavior(fixture: &Fixture) -> Result<()> {
    let capabilities = fixture.capabilities();
    assert!(capabilities.keyed || !capabilities.verdicts, "the `verdicts` capability requires `keyed`");
    for finding in fixture.diagnose().await? {
        assert_eq!(finding.fix.is_some(), finding.severity != Severity::Ok, "{finding:?}");
    }
    if fixture.check_unkeyed().await {
        // `stats` and `list` take no key, so a backend that is not `keyed` may still support them.
        for result in [fixture.stats().await.map(drop), fixture.list(ListQuery::default()).await.map(drop)] {
            if result.is_err() {
                assert_unsupported(result);
            }
        }
    }
    let writer = fixture.open_second_handle().await?;
    assert_eq!(writer.capabilities(), capabilities);
    assert_eq!(
        writer.schedule(Timer::after("order", NO_DELAY)).await?,
        fixture.get_expected_status(Scheduled::Created)
    );
    fixture.claim_key("order", HOUR).await?;
    fixture.assert_nothing_due().await
}

pub async fn close_fails_later_calls_on_that_handle_only(fixture: &Fixture) -> Result<()> {
    let sibling = fixture.open_sibling(&format!("{}-other", fixture.queue_name())).await?;
    let claim = fixture.schedule_and_claim("order").await?;
    let worker = tokio::spawn(fixture.create_worker().run(|_: Expired| ready(Ok(()))));
    sleep(ms(100)).await;
    fixture.close().await?;
    await_with_timeout("the worker to end", worker).await.expect("the worker should not panic")?;

    let mut results = vec![
        fixture.create_worker().run(|_: Expired| ready(Ok(()))).await.map(drop),
        fixture.schedule(Timer::after("order", NO_DELAY)).await.map(drop),
        fixture.schedule_all(create_timers(2, NO_DELAY)).await,
        await_with_timeout("`wait_until_due` to fail", fixture.backend().wait_until_due()).await,
        fixture.backend().claim_timers(ClaimRequest { limit: 1, lease: HOUR }).await.map(drop),
        fixture.settle_one(&claim, Outcome::Done).await.map(drop),
    ];
    results.extend([
        fixture.cancel("order").await.map(drop),
        fixture.get("order").await.map(drop),
        fixture.stats().await.map(drop),
    ]);
    for (index, result) in results.iter().enumerate() {
        assert_matches!(result, Err(error) if error.is_permanent() && error.reason() == Some(ErrorReason::Closed), "call {index} after close");
    }

    sibling.schedule(Timer::after("reminder", NO_DELAY)).await?;
    RunningWorkers::from_worker(Worker::new(sibling)).stop_after_runs(1).await.map(drop)
}

pub async fn close_finishes_accepted_calls(fixture: &Fixture) -> Result<()> {
    let closing_handle = fixture.open_second_handle().await?;
    closing_handle.schedule(Timer::after(format_key(0), NO_DELAY)).await?;
    let calls = join_all((1..100).map(|number| closing_handle.schedule(Timer::after(format_key(number), NO_DELAY))));
    let (results, closed) = tokio::join!(biased; calls, closing_handle.close());
    closed?;

    // A call that races with `close` may be rejected, but its outcome must not be unknown.
    let mut accepted = vec![format_key(0)];
    for (result, number) in results.into_iter().zip(1..) {
        match result {
            Ok(_) => accepted.push(format_key(number)),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Unavailable, "{error:?}"),
        }
    }
    assert_eq!(
        collect_sorted_keys(
            &RunningWorkers::from_worker(fixture.create_worker()).stop_after_runs(accepted.len()).await?
        ),
        accepted
    );
    Ok(())
}

pub async fn dropped_calls_leave_the_handle_usable(fixture: &Fixture) -> Result<()> {
    for round in 0..20 {
        let calls = async {
            let request = ClaimRequest { limit: 1, lease: HOUR };
            let write = fixture.schedule(Timer::after("order", HOUR));
            let _ = tokio::join!(
                write,
                fixture.backend().claim_timers(request),
                fixture.backend().wait_until_due(),
                fixture.get("order")
            );
        };
        match round % 2 {
            0 => drop(calls.now_or_never()),
            _ => drop(timeout(ms(round / 4), calls).await),
        }
    }
    // A dropped claim may still lease due timers, so wait for it to finish before scheduling the last timer.
    sleep(OBSERVATION_WINDOW).await;
    fixture.schedule(Timer::after("order", ms(500)).payload("last")).await?;
    let claim = fixture.claim_key("order", HOUR).await?;
    assert_eq!(claim.payload, "last");
    fixture.apply_outcome(&claim, Outcome::Done).await?;
    fixture.assert_nothing_due().await
}

pub async fn debug_output_omits_payload(fixture: &Fixture) -> Result<()> {
    const SECRET: &str = "4111-1111";
    fixture.schedule(Timer::after("order", NO_DELAY).payload(SECRET)).await?;
    fixture.schedule(Timer::after("pending", ms(1500)).payload(SECRET)).await?;
    let claim = fixture.claim_many(1, HOUR).await?;
    let too_large = fixture.schedule(Timer::after("order", NO_DELAY).payload(SECRET.repeat(40_000))).await;
    let debug_output =
        format!("{:?} {claim:?} {too_large:?} {:?}", fixture.queue, fixture.list(ListQuery::default()).await);
    let as_bytes = format!("{:?}", SECRET.as_bytes());
    assert!(
        !debug_output.contains(SECRET) && !debug_output.contains(as_bytes.trim_matches(['[', ']'])),
        "{debug_output}"
    );
    Ok(())
}
