use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Instant, SystemTime};

use expiry_core::{Cancelled, ErrorKind, Expired, ExpiryScheduler, Scheduled, Timer, Worker};
use futures_util::future::join_all;

use super::Fixture;
use crate::support::{Deliveries, HOUR, assert_mentions, build_overdue_timer, connect, from_millis, with_option};

#[tokio::test]
async fn open_transaction_blocks_only_its_own_keys() {
    let fixture = Fixture::open().await;
    let timers = connect(&with_option(&fixture.database.url, "timeout=50s")).await.unwrap();
    timers.schedule(build_overdue_timer("paid")).await.unwrap();
    let mut tx = fixture.pool.begin().await.unwrap();
    assert_eq!(fixture.timers.cancel_in(&mut tx, "paid").await.unwrap(), Cancelled::Prevented);
    assert_eq!(fixture.timers.cancel_in(&mut tx, "missing").await.unwrap(), Cancelled::NotFound);
    fixture.timers.schedule_in(&mut tx, Timer::after("placed", HOUR)).await.unwrap();

    let mut deliveries = Deliveries::start_worker(timers.clone());
    let blocked = async { tokio::join!(timers.schedule(Timer::after("placed", HOUR)), timers.cancel("paid")) };
    let others = async {
        // These writes share a batch with the blocked calls, and their keys sort before and after the locked keys.
        let keys: HashSet<_> =
            (0..30).map(|number| format!("{}{number}", ["a", "missing", "pb"][number % 3])).collect();
        for result in join_all(keys.iter().map(|key| timers.schedule(build_overdue_timer(key)))).await {
            assert_eq!(result.unwrap(), Scheduled::Created);
        }
        for _ in &keys {
            assert!(keys.contains(deliveries.next().await.key.as_str()));
        }
        tx.commit().await.unwrap();
    };
    let ((placed, paid), ()) = tokio::join!(blocked, others);
    assert_eq!((placed.unwrap(), paid.unwrap()), (Scheduled::Replaced, Cancelled::NotFound));
}

#[tokio::test]
async fn calls_on_hundreds_of_locked_rows_leave_connections_for_other_keys() {
    let fixture = Fixture::open().await;
    // The retries would exhaust fewer connections, and more connections would hide unbounded retries.
    let timers = connect(&with_option(&fixture.database.url, "connections=4&timeout=16s")).await.unwrap();
    let locked = || (0..1000).map(|number| Timer::after(format!("locked:{number}"), HOUR));
    let mut tx = fixture.pool.begin().await.unwrap();
    for timer in locked() {
        fixture.timers.schedule_in(&mut tx, timer).await.unwrap();
    }
    let others = async {
        for number in 0..20 {
            tokio::time::sleep(from_millis(250)).await;
            timers.schedule(Timer::after(format!("free:{number}"), HOUR)).await.unwrap();
        }
    };
    let (blocked, ()) = tokio::join!(timers.schedule_many(locked().collect()), others);
    assert!(
        blocked
            .unwrap_err()
            .results()
            .iter()
            .all(|result| result.as_ref().is_err_and(|it| it.kind() == ErrorKind::Unavailable))
    );
}

#[tokio::test]
async fn cancel_of_locked_row_reports_lock_and_writes_nothing() {
    let fixture = Fixture::open().await;
    let timers = connect(&fixture.database.url).await.unwrap();
    timers.schedule(Timer::after("held", HOUR)).await.unwrap();
    let mut tx = fixture.pool.begin().await.unwrap();
    fixture.timers.reschedule_in(&mut tx, "held", HOUR).await.unwrap();

    let error = timers.cancel("held").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert_mentions(&error, "locked by another transaction");
    tx.rollback().await.unwrap();
    assert!(timers.get("held").await.unwrap().is_some());
}

#[tokio::test]
async fn concurrent_transactions_on_same_or_adjacent_keys_do_not_deadlock() {
    let fixture = Fixture::open().await;
    let client = async |client: usize| {
        for round in 0..15 {
            let mut tx = fixture.pool.begin().await.unwrap();
            fixture.timers.cancel_in(&mut tx, &format!("missing:{round}:{client}")).await.unwrap();
            fixture.timers.schedule_in(&mut tx, Timer::after(format!("own:{round}:{client}"), HOUR)).await.unwrap();
            fixture.timers.schedule_in(&mut tx, Timer::after(format!("shared:{}", round / 3), HOUR)).await.unwrap();
            tx.commit().await.unwrap();
        }
    };
    join_all((0..8).map(client)).await;
    assert_eq!(fixture.count_rows("expiry_timers").await, 8 * 15 + 5);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn concurrent_workers_on_equal_deadlines_run_each_timer_once() {
    let fixture = Fixture::open().await;
    let (deadline, start) = (SystemTime::now() - HOUR, Instant::now());
    let keys: Vec<_> = (0..4000).map(|id| format!("order:{id}")).collect();
    fixture.timers.schedule_many(keys.iter().map(|key| Timer::at(key, deadline)).collect()).await.unwrap();

    let handled_keys = Arc::new(Mutex::new(Vec::new()));
    let run_worker = async |_| {
        let (timers, handled_keys) = (connect(&fixture.database.url).await.unwrap(), handled_keys.clone());
        let handler = move |expired: Expired| {
            handled_keys.lock().unwrap().push(expired.key.to_string());
            async {
                tokio::time::sleep(from_millis(2)).await;
                Ok(())
            }
        };
        Worker::new(timers).concurrency(16).run_until_idle(handler).await.unwrap()
    };
    let cancel = fixture.timers.cancel_many(keys.iter().step_by(5).map(Into::into).collect());
    let (summaries, cancel_results) = tokio::join!(join_all((0..8).map(run_worker)), cancel);
    // A row that was locked during the last worker's final claim is still pending.
    run_worker(8).await;

    let cancel_results = keys.iter().step_by(5).zip(cancel_results.unwrap());
    let prevented: HashSet<_> =
        cancel_results.filter(|(_, result)| *result == Cancelled::Prevented).map(|v| v.0).collect();
    let handled_keys = handled_keys.lock().unwrap().clone();
    let unique: HashSet<_> = handled_keys.iter().collect();
    assert_eq!(
        (handled_keys.len(), unique.len()),
        (keys.len() - prevented.len(), handled_keys.len()),
        "after {:?}",
        start.elapsed()
    );
    assert!(unique.is_disjoint(&prevented));
    assert!(summaries.iter().all(|summary| summary.lost_leases == 0));
}
