//! The worker's guarantees that depend on the backend.

use super::prelude::*;

pub async fn graceful_stop_releases_unstarted_timers(fixture: &Fixture) -> Result<()> {
    const TIMER_COUNT: usize = 300;
    fixture.schedule_all(create_timers(TIMER_COUNT, NO_DELAY)).await?;
    // With a one-hour lease, the second worker receives only the timers that the first one released or never claimed.
    let mut first = RunningWorkers::with_handler(fixture.create_worker().concurrency(4).lease(HOUR), async |_| {
        sleep(ms(10)).await;
        Ok(())
    });
    first.wait_for_runs(20).await;
    let summary = first.stop_gracefully().await?.remove(0);
    let mut runs = first.runs.get_all();
    assert_eq!(summary.done, runs.len() as u64);

    runs.extend(RunningWorkers::from_worker(fixture.create_worker()).stop_after_runs(TIMER_COUNT - runs.len()).await?);
    assert_each_key_once(runs.iter().map(|run| &run.key), TIMER_COUNT);
    assert!(runs.iter().all(|run| run.attempt == 1), "an attempt was counted for an unstarted timer");
    Ok(())
}

pub async fn only_failed_timers_of_a_batch_are_retried(fixture: &Fixture) -> Result<()> {
    fixture.schedule_all(create_timers(100, NO_DELAY)).await?;
    let worker = fixture.create_worker().batch_size(100).backoff(ms(10), ms(10));
    let workers = RunningWorkers::default().add_batch_worker(worker, |expired| {
        let should_fail = expired.attempt == 1 && [7, 42, 99].iter().any(|number| expired.key == *format_key(*number));
        if should_fail { Err(create_handler_error()) } else { Ok(()) }
    });
    let (first, retried): (Vec<_>, Vec<_>) =
        workers.stop_after_runs(103).await?.into_iter().partition(|run| run.attempt == 1);
    assert_each_key_once(first.iter().map(|run| &run.key), 100);
    assert_eq!(collect_sorted_keys(&retried), [7, 42, 99].map(format_key));
    Ok(())
}

pub async fn slow_handlers_keep_their_leases(fixture: &Fixture) -> Result<()> {
    const LEASE: Duration = ms(6000);
    fixture.schedule_all(create_timers(64, NO_DELAY)).await?;
    let latch = Latch::default();
    let handlers = latch.clone();
    // Concurrency exceeds the timer count, so the worker would claim any timer whose lease expired.
    let mut workers = RunningWorkers::with_handler(fixture.create_worker().concurrency(128).lease(LEASE), move |_| {
        let opened = handlers.wait_until_open();
        async move {
            opened.await;
            Ok(())
        }
    });
    workers.wait_for_runs(64).await;
    sleep(LEASE * 3 / 2).await;
    latch.open();
    let summary = workers.stop_gracefully().await?.remove(0);
    assert_each_key_once(workers.runs.get_all().iter().map(|run| &run.key), 64);
    assert_eq!((summary.done, summary.lost_leases), (64, 0));
    fixture.assert_empty().await
}

pub async fn worker_continues_after_running_timer_is_cancelled(fixture: &Fixture) -> Result<()> {
    if fixture.check_unkeyed().await {
        return Ok(());
    }
    fixture.schedule_all(create_timers(10, NO_DELAY)).await?;
    let queue = fixture.queue.clone();
    let workers =
        RunningWorkers::with_handler(fixture.create_worker().concurrency(1).backoff(ms(1), ms(1)), move |expired| {
            let queue = queue.clone();
            async move {
                queue.cancel(&expired.key).await?;
                if expired.key.as_str() < format_key(5).as_str() { Err(create_handler_error()) } else { Ok(()) }
            }
        });
    assert_each_key_once(workers.stop_after_runs(10).await?.iter().map(|run| &run.key), 10);
    fixture.assert_empty().await
}

pub async fn close_records_outcomes_of_running_handlers(fixture: &Fixture) -> Result<()> {
    let handle = fixture.open_second_handle().await?;
    handle.schedule(Timer::after("order", NO_DELAY)).await?;
    let mut workers = RunningWorkers::with_handler(Worker::new(handle.clone()).lease(ms(3000)), async |expired| {
        assert_eq!(expired.wait_for_interruption().await, Interruption::Shutdown);
        sleep(ms(200)).await;
        Ok(())
    });
    workers.wait_for_runs(1).await;
    await_with_timeout("`close`", handle.close()).await?;
    let summary = workers.stop_gracefully().await?.remove(0);
    assert_eq!((summary.done, summary.lost_leases), (1, 0));
    fixture.assert_empty().await
}

pub async fn handler_is_notified_of_cancel_and_replacement(fixture: &Fixture) -> Result<()> {
    if fixture.check_unkeyed().await {
        return Ok(());
    }
    fixture.schedule_all(["cancelled", "replaced"].map(|key| Timer::after(key, NO_DELAY))).await?;
    let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
    let handler = with_state(sender, async |sender, expired: Expired| {
        Ok(sender.send((expired.wait_for_interruption().await, expired.key))?)
    });
    // With a one-hour lease, only the renewals of a waiting handler can detect the change.
    let mut workers = RunningWorkers::with_handler(fixture.create_worker().lease(HOUR), handler);
    workers.wait_for_runs(2).await;
    let writer = fixture.open_second_handle().await?;
    writer.cancel("cancelled").await?;
    let interruption = await_with_timeout("the cancel's notification", receiver.recv()).await;
    assert_eq!(interruption, Some((Interruption::Cancelled, "cancelled".into())));
    writer.schedule(Timer::after("replaced", HOUR)).await?;
    let interruption = await_with_timeout("the replacement's notification", receiver.recv()).await;
    assert_eq!(interruption, Some((Interruption::Replaced, "replaced".into())));
    workers.stop_gracefully().await.map(drop)
}

pub async fn one_worker_serves_several_queues(fixture: &Fixture) -> Result<()> {
    let sibling = fixture.open_sibling(&format!("{}-other", fixture.queue_name())).await?;
    for queue in [&fixture.queue, &sibling] {
        let payload = queue.queue_name().to_owned();
        queue.schedule_many_from(create_timers(50, NO_DELAY).map(|timer| timer.payload(payload.clone()))).await?;
    }
    let mut workers =
        RunningWorkers::with_handler(fixture.create_worker().add_queue(sibling.clone()), async |expired| {
            if expired.payload == expired.queue_name() {
                Ok(())
            } else {
                Err(HandlerError::fatal("unexpected queue name"))
            }
        });
    workers.wait_for_runs(100).await;
    let summary = workers.stop_gracefully().await?.remove(0);
    assert_eq!((summary.done, summary.dead, summary.lost_leases), (100, 0, 0));
    for queue in [&fixture.queue, &sibling] {
        let runs = workers.runs.get_all();
        assert_each_key_once(runs.iter().filter(|run| run.payload == queue.queue_name()).map(|run| &run.key), 50);
    }
    fixture.assert_empty().await
}
