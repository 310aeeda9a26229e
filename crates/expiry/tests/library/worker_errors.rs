//! Which store errors a worker retries, and what it logs.

use std::sync::Arc;
use std::time::Duration;

use expiry::testing::{FailingScheduler, Operation};
use expiry::{Error, Expired, ExpiryScheduler, HandlerError, Timer, Worker};
use expiry_core::Outcome;
use expiry_core::backend::transition::Op;
use tokio::time::{sleep, timeout};

use crate::fixture::{RunningWorker, create_backlog};
use crate::log_capture::LogCapture;
use crate::write_filter::filter_writes;

async fn create_failing_queue(timer_count: usize) -> Arc<FailingScheduler> {
    FailingScheduler::new(create_backlog(timer_count).await)
}

fn fail_worker_calls(queue: &FailingScheduler, error: Error) {
    queue.fail_always(Operation::Claim, error.clone());
    queue.fail_always(Operation::Settle, error);
}

#[tokio::test(start_paused = true)]
async fn claim_is_retried_and_logged_as_error_when_access_is_denied() {
    let (mut log, queue) = (LogCapture::new(), create_failing_queue(1).await);
    let worker = RunningWorker::with_handler(Worker::new(queue.clone()), async |_| Ok(()));
    // After 40 s of another error, the next regular log line is more than 2 s away.
    fail_worker_calls(&queue, Error::unavailable("connection refused"));
    sleep(Duration::from_secs(40)).await;
    fail_worker_calls(&queue, Error::access_denied("login refused"));
    sleep(Duration::from_secs(2)).await;
    queue.clear_errors();
    assert_eq!(worker.collect_starts(Duration::from_secs(1)).await.len(), 1);
    log.assert_logged("ERROR", "cannot claim timers");
}

#[tokio::test(start_paused = true)]
async fn renewal_and_settlement_are_retried_and_logged_as_errors_when_access_is_denied() {
    let (mut log, queue) = (LogCapture::new(), create_failing_queue(1).await);
    let worker = RunningWorker::with_handler(Worker::new(queue.clone()).concurrency(1), async |_| {
        sleep(Duration::from_secs(6)).await;
        Ok(())
    });
    sleep(Duration::from_secs(1)).await;
    fail_worker_calls(&queue, Error::access_denied("permission denied"));
    sleep(Duration::from_secs(7)).await;
    queue.clear_errors();
    assert_eq!(worker.collect_starts(Duration::from_mins(1)).await.len(), 1);
    let summary = worker.shut_down().await;
    assert_eq!((summary.done, summary.lost_leases), (1, 0));
    log.assert_logged("ERROR", "cannot renew leases");
    log.assert_logged("ERROR", "cannot record outcomes");
}

#[tokio::test(start_paused = true)]
async fn run_until_idle_returns_error_when_settlements_are_denied() {
    let (mut log, queue) = (LogCapture::new(), create_failing_queue(1).await);
    let run = Worker::new(queue.clone()).run_until_idle(move |_| {
        fail_worker_calls(&queue, Error::access_denied("permission denied"));
        async { Ok(()) }
    });
    assert!(timeout(Duration::from_mins(1), run).await.unwrap().unwrap_err().is_access_denied());
    log.assert_logged("ERROR", "worker stopped");
}

#[tokio::test(start_paused = true)]
async fn every_worker_termination_is_logged() {
    let (mut log, queue) = (LogCapture::new(), create_failing_queue(0).await);
    let create_worker = || Worker::new(queue.clone());
    create_worker().run_until_idle(async |_| Ok(())).await.unwrap();
    log.assert_logged("INFO", "worker stopped: no timer is due");
    create_worker().shutdown_on(sleep(Duration::from_secs(1))).run(async |_| Ok(())).await.unwrap();
    log.assert_logged("INFO", "worker stopped: shutdown was requested");
    timeout(Duration::from_secs(1), create_worker().run(async |_| Ok(()))).await.unwrap_err();
    log.assert_logged("WARN", "worker stopped: its future was dropped");

    queue.schedule(Timer::after("order:1", Duration::from_secs(0))).await.unwrap();
    fail_worker_calls(&queue, Error::permanently_unavailable("the table was dropped"));
    create_worker().run(async |_| Ok(())).await.unwrap_err();
    log.assert_logged("ERROR", "the table was dropped");
}

#[tokio::test(start_paused = true)]
async fn run_returns_error_after_panic_in_settlement_or_renewal() {
    let settlement_panics = filter_writes(&create_backlog(1).await, |_| panic!("backend bug"));
    let renewal_panics = filter_writes(&create_backlog(1).await, |write| match write.op {
        Op::Settle(_, Outcome::Extend(_)) => panic!("backend bug"),
        _ => Ok(()),
    });
    for (queue, handler_seconds) in [(settlement_panics, 0), (renewal_panics, 100)] {
        let run = Worker::new(queue).run(move |_| async move {
            sleep(Duration::from_secs(handler_seconds)).await;
            Ok(())
        });
        let error =
            timeout(Duration::from_secs(15), run).await.expect("`run` should return within the lease").unwrap_err();
        assert!(error.is_permanent() && error.to_string().contains("backend bug"), "{error:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn past_deadline_from_handler_is_delayed_and_logged() {
    let create_errors: [fn(&Expired) -> HandlerError; _] = [
        |_| HandlerError::snooze(expiry::now() - Duration::from_secs(1)),
        |expired| HandlerError::snooze(expired.deadline),
        |_| HandlerError::snooze(Duration::ZERO),
        |expired| HandlerError::again(expired.deadline),
    ];
    for create_error in create_errors {
        let mut log = LogCapture::new();
        let worker = RunningWorker::with_handler(Worker::new(create_backlog(1).await), move |expired| {
            let error = create_error(&expired);
            async {
                // Without it, a busy loop would stop the paused clock.
                sleep(Duration::from_millis(1)).await;
                Err(error)
            }
        });
        let run_count = worker.collect_starts(Duration::from_secs(10)).await.len();
        assert!((10..=14).contains(&run_count), "{run_count} runs in 10 s");
        log.assert_logged("WARN", "a deadline that had passed");
    }
}

#[tokio::test(start_paused = true)]
async fn series_that_is_catching_up_is_not_delayed() {
    let queue = create_backlog(0).await;
    queue.schedule(Timer::at("report", expiry::now() - Duration::from_mins(10))).await.unwrap();
    let handler = async |expired: Expired| Err(HandlerError::again(expired.deadline + Duration::from_mins(1)));
    assert_eq!(Worker::new(queue).run_until_idle(handler).await.unwrap().done, 11);
}
