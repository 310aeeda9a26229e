//! The kind, reason and source of errors.

use std::error::Error as _;

use expiry_core::{ErrorKind, ErrorReason, ExpiryScheduler, Timer};
use expiry_polling::SqlScheduler;
use futures_util::future::join_all;

use super::{Fixture, SCHEME, execute_sql};
use crate::support::{HOUR, assert_mentions, from_millis};

#[tokio::test]
async fn write_that_times_out_waiting_for_connection_is_unavailable() {
    // On MySQL, no call uses the application's pool.
    if SCHEME == "mysql" {
        return;
    }
    let fixture = Fixture::open().await;
    let timers = SqlScheduler::builder(fixture.pool.clone()).timeout(from_millis(4000)).build().await.unwrap();
    let connections = join_all((0..fixture.pool.options().get_max_connections()).map(|_| fixture.pool.acquire())).await;

    // These wait in the batcher until the first write has failed, and then need one statement each.
    let later_writes = async {
        tokio::time::sleep(from_millis(500)).await;
        tokio::join!(
            timers.schedule(Timer::after("second", HOUR)),
            timers.cancel("third"),
            timers.reschedule("fourth", HOUR.into())
        )
    };
    let (first, (second, third, fourth)) = tokio::join!(timers.schedule(Timer::after("first", HOUR)), later_writes);
    assert_mentions(first.as_ref().unwrap_err(), "the pool is in use");
    for error in [first.unwrap_err(), second.unwrap_err(), third.unwrap_err(), fourth.unwrap_err()] {
        assert_eq!((error.kind(), error.reason()), (ErrorKind::Unavailable, Some(ErrorReason::TimedOut)), "{error:?}");
    }
    drop(connections);
    assert_eq!(fixture.count_rows("expiry_timers").await, 0);
}

#[tokio::test]
async fn error_source_downcasts_to_sqlx_error() {
    let fixture = Fixture::open().await;
    execute_sql(&fixture.pool, "DROP TABLE expiry_timers").await;
    let error = fixture.timers.get("order").await.unwrap_err();
    let source = error.source().and_then(|source| source.downcast_ref::<sqlx::Error>());
    assert!(source.is_some_and(|source| source.as_database_error().is_some()), "{error:?}: {source:?}");
}

#[tokio::test]
async fn constraint_violation_omits_payload_from_every_source() {
    let fixture = Fixture::open().await;
    let constraint = match SCHEME {
        "sqlite" => "CREATE TRIGGER audit BEFORE INSERT ON expiry_timers BEGIN SELECT raise(ABORT, 'audit'); END",
        _ => "ALTER TABLE expiry_timers ADD CONSTRAINT audit CHECK (due < 0)",
    };
    execute_sql(&fixture.pool, constraint).await;
    let error = fixture.timers.schedule(Timer::after("order", HOUR).payload("secret")).await.unwrap_err();
    assert_mentions(&error, "audit");
    for source in std::iter::successors(Some(&error as &dyn std::error::Error), |error| (*error).source()) {
        let text = format!("{source} {source:?}");
        assert!(!text.contains("secret") && !text.contains(&hex::encode("secret")), "{text}");
    }
}
