use std::assert_matches;
use std::time::{SystemTime, UNIX_EPOCH};

use expiry_core::{Cancelled, ErrorKind, Expired, ExpiryScheduler, Rescheduled, Scheduled, Timer, Worker};
use expiry_polling::CompleteError;

use super::{Fixture, close_order, execute_sql};
use crate::support::{Deliveries, HOUR, assert_mentions, build_overdue_timer, claim_timers, from_millis};

#[tokio::test]
async fn schedule_in_takes_effect_only_on_commit() {
    let fixture = Fixture::open().await;
    let mut deliveries = Deliveries::start_worker(fixture.timers.clone());
    for (id, commits) in [(1, false), (2, true)] {
        let mut tx = fixture.pool.begin().await.unwrap();
        execute_sql(&mut *tx, format!("INSERT INTO orders (id) VALUES ({id})")).await;
        let timer = build_overdue_timer(&format!("order:{id}")).payload("eu");
        assert_eq!(fixture.timers.schedule_in(&mut tx, timer).await.unwrap(), Scheduled::Created);
        if commits { tx.commit().await } else { tx.rollback().await }.unwrap();
    }
    let expired = deliveries.next().await;
    assert_eq!((expired.key.as_str(), &expired.payload[..]), ("order:2", &b"eu"[..]));
    assert_eq!(fixture.timers.get("order:1").await.unwrap(), None);
}

#[tokio::test]
async fn calls_in_transaction_return_write_results_and_roll_back_with_it() {
    let fixture = Fixture::open().await;
    let (timers, far) = (&fixture.timers, UNIX_EPOCH + HOUR * 24 * 365 * 100);
    timers.schedule(build_overdue_timer("running")).await.unwrap();
    claim_timers(&**timers, 1).await;
    for key in ["paid", "moved", "replaced"] {
        timers.schedule(Timer::after(key, HOUR).payload("old")).await.unwrap();
    }
    let before = timers.list(Default::default()).await.unwrap();

    for commits in [false, true] {
        assert_eq!(timers.list(Default::default()).await.unwrap(), before);
        let mut tx = fixture.pool.begin().await.unwrap();
        assert_eq!(timers.cancel_in(&mut tx, "missing").await.unwrap(), Cancelled::NotFound);
        assert_eq!(timers.reschedule_in(&mut tx, "missing", far).await.unwrap(), Rescheduled::NotFound);
        assert_eq!(timers.cancel_in(&mut tx, "paid").await.unwrap(), Cancelled::Prevented);
        assert_eq!(timers.reschedule_in(&mut tx, "moved", far).await.unwrap(), Rescheduled::Moved);
        assert_eq!(timers.reschedule_in(&mut tx, "running", far).await.unwrap(), Rescheduled::TooLate);
        assert_eq!(timers.cancel_in(&mut tx, "running").await.unwrap(), Cancelled::TooLate);
        assert_eq!(
            timers.schedule_in(&mut tx, build_overdue_timer("moved").keep_existing()).await.unwrap(),
            Scheduled::Kept
        );
        let replacement = Timer::at("replaced", far).payload("new");
        assert_eq!(timers.schedule_in(&mut tx, replacement).await.unwrap(), Scheduled::Replaced);
        if commits { tx.commit().await } else { tx.rollback().await }.unwrap();
    }

    let remaining = timers.list(Default::default()).await.unwrap().timers;
    let remaining: Vec<(_, _, SystemTime)> =
        remaining.iter().map(|t| (t.key.as_str(), &t.payload[..], t.deadline)).collect();
    assert_eq!(remaining, [("moved", &b"old"[..], far), ("replaced", &b"new"[..], far)]);
    // The third row is the lease of the cancelled run.
    assert_eq!(fixture.count_rows("expiry_timers").await, 3);
}

#[tokio::test]
async fn calls_in_transaction_reject_invalid_input_and_missing_transaction() {
    let fixture = Fixture::open().await;
    let mut connection = fixture.pool.acquire().await.unwrap();
    assert_mentions(&fixture.timers.cancel_in(&mut connection, "a").await.unwrap_err(), "no transaction");

    let mut tx = fixture.pool.begin().await.unwrap();
    let oversized = Timer::after("a", HOUR).payload(vec![0; Timer::MAX_PAYLOAD_BYTES + 1]);
    let errors = [
        fixture.timers.schedule_in(&mut tx, oversized).await.unwrap_err(),
        fixture.timers.cancel_in(&mut tx, "nul\0").await.unwrap_err(),
        fixture.timers.reschedule_in(&mut tx, "a", HOUR * 100_000_000).await.unwrap_err(),
    ];
    assert_eq!(errors.map(|error| error.kind()), [ErrorKind::InvalidInput; 3]);
    let unclaimed = fixture.timers.complete(tx, &Expired::new("a")).await;
    assert_matches!(unclaimed, Err(CompleteError::Failed(error)) if error.kind() == ErrorKind::InvalidInput);
    assert_eq!(fixture.count_rows("expiry_timers").await, 0);
}

#[tokio::test]
async fn complete_commits_once_and_rolls_back_when_the_lease_is_lost() {
    let fixture = Fixture::open().await;
    fixture.add_orders(2).await;
    fixture.timers.schedule_many(vec![build_overdue_timer("order:0"), build_overdue_timer("order:1")]).await.unwrap();
    let (pool, timers) = (fixture.pool.clone(), fixture.timers.clone());
    let handler = move |expired: Expired| {
        let (pool, timers) = (pool.clone(), timers.clone());
        async move {
            if expired.key == "order:1" {
                execute_sql(&pool, "UPDATE expiry_timers SET due = 0 WHERE state = 1").await;
                assert_eq!(claim_timers(&*timers, 1).await[0].key, "order:1", "another worker claims the timer");
            }
            Ok(timers.complete(close_order(&pool, &expired.key).await?, &expired).await?)
        }
    };
    // With a concurrency of 1, order 0 is complete before the lease of order 1 is expired. The rate limit disables
    // prefetching, so the worker does not claim that timer again itself.
    let worker = Worker::new(fixture.timers.clone())
        .concurrency(1)
        .rate_limit(1000, from_millis(1))
        .backoff(from_millis(1), from_millis(1));
    let summary = worker.run_until_idle(handler).await.unwrap();

    assert_eq!((summary.done, summary.lost_leases), (1, 1));
    assert_eq!(fixture.count_rows("orders WHERE (id = 0 AND closed = 1) OR (id = 1 AND closed = 0)").await, 2);
    assert_eq!(fixture.timers.get("order:0").await.unwrap(), None);
    assert_eq!(fixture.timers.get("order:1").await.unwrap().unwrap().attempts, 2);
}
