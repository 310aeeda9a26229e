//! The results of `_many` calls in which items fail.

use std::assert_matches;
use std::error::Error as _;
use std::time::Duration;

use expiry::testing::{FailingScheduler, Operation};
use expiry::{Cancelled, Error, ErrorKind, ExpiryScheduler, ExpirySchedulerExt, Scheduled, Timer};

use crate::fixture::create_backlog;
use crate::write_filter::filter_writes;

fn create_timers(keys: &[&str]) -> Vec<Timer> {
    keys.iter().map(|&key| Timer::after(key, Duration::from_mins(30))).collect()
}

#[tokio::test]
async fn many_calls_return_unavailable_when_no_item_was_written() {
    let queue = FailingScheduler::new(create_backlog(2).await);
    let cause = std::io::Error::from(std::io::ErrorKind::ConnectionRefused);
    let outage = Error::unavailable("connection refused").with_source(cause);
    queue.fail_once(Operation::Schedule, outage.clone());
    queue.fail_once(Operation::Cancel, outage);

    let error = queue.schedule_many(create_timers(&["a", "b"])).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.to_string().as_str()),
        (ErrorKind::Unavailable, "2 of 2 items failed: connection refused")
    );
    assert_matches!(error.results(), [Err(_), Err(_)]);
    assert!(error.source().is_some_and(|source| source.is::<std::io::Error>()));
    assert_eq!(queue.cancel_many_from(["order:0", "order:1"]).await.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(queue.cancel_many_from(["order:0", "a"]).await.unwrap(), [Cancelled::Prevented, Cancelled::NotFound]);
}

#[tokio::test]
async fn many_call_returns_outcome_unknown_when_any_item_was_or_may_have_been_written() {
    let queue = filter_writes(&create_backlog(0).await, |write| match write.key.as_str() {
        "denied" => Err(Error::access_denied("permission denied")),
        "timed-out" => Err(Error::outcome_unknown("no response")),
        _ => Ok(()),
    });
    let error = queue.schedule_many(create_timers(&["stored", "denied"])).await.unwrap_err();
    assert_matches!(error.results(), [Ok(Scheduled::Created), Err(item_error)] if item_error.is_access_denied());
    assert_eq!(Error::from(error).kind(), ErrorKind::OutcomeUnknown);

    let error = queue.schedule_many(create_timers(&["denied", "timed-out"])).await.unwrap_err();
    assert_eq!((error.kind(), error.error().is_permanent()), (ErrorKind::OutcomeUnknown, false));
}
