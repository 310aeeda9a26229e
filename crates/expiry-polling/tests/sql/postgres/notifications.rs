use std::time::Instant;

use expiry_core::{ExpiryScheduler, Timer};
use futures_util::future::join_all;
use sqlx::postgres::PgListener;

use super::all_databases::{Fixture, execute_sql};
use crate::support::{Deliveries, HOUR, connect, from_millis, wait_until, with_option};

#[tokio::test]
async fn concurrent_writes_with_distant_deadlines_send_no_notification() {
    let fixture = Fixture::open().await;
    let name = &fixture.database.name;
    let timers = fixture.timers.open_queue(name).await.unwrap();
    let mut listener = PgListener::connect_with(&fixture.pool).await.unwrap();
    listener.listen("expiry").await.unwrap();

    let writer = async |writer: usize| {
        let timer = || Timer::after(format!("order:{writer}"), HOUR / 2);
        for _ in 0..2 {
            timers.schedule(timer()).await.unwrap();
        }
        let mut tx = fixture.pool.begin().await.unwrap();
        timers.cancel_in(&mut tx, &timer().key).await.unwrap();
        timers.schedule_in(&mut tx, timer()).await.unwrap();
        timers.reschedule_in(&mut tx, &timer().key, HOUR).await.unwrap();
        tx.commit().await.unwrap();
    };
    join_all((0..64).map(writer)).await;
    timers.schedule(Timer::at("near", std::time::UNIX_EPOCH + from_millis(5))).await.unwrap();

    // Only a transaction that notifies takes the lock, and notifications arrive in order.
    let id = sqlx::query_scalar::<_, i32>("SELECT id FROM expiry_queues WHERE name = $1").bind(name.as_bytes());
    let prefix = format!("{} ", id.fetch_one(&fixture.pool).await.unwrap());
    loop {
        if let Some(due) = listener.recv().await.unwrap().payload().strip_prefix(&prefix) {
            return assert_eq!(due, "5");
        }
    }
}

#[tokio::test]
async fn commit_notifies_worker_before_and_after_listener_reconnects() {
    let fixture = Fixture::open().await;
    let url = with_option(&fixture.database.url, "poll=1h");
    let mut deliveries = Deliveries::start_worker(connect(&url).await.unwrap());
    let listeners =
        format!("pg_stat_activity WHERE application_name = '{}' AND query LIKE 'LISTEN%'", fixture.database.name);
    for key in ["before", "after"] {
        // Otherwise the end of the last lease, or the start of listening, could be what wakes the worker.
        tokio::time::sleep(from_millis(if key == "after" { 3200 } else { 0 })).await;
        wait_until("the worker listens", async || fixture.count_rows(&listeners).await == 1).await;
        tokio::time::sleep(from_millis(200)).await;

        let (mut tx, start) = (fixture.pool.begin().await.unwrap(), Instant::now());
        fixture.timers.schedule_in(&mut tx, Timer::after(key, from_millis(200))).await.unwrap();
        tx.commit().await.unwrap();
        assert_eq!(deliveries.next().await.key, key);
        assert!(start.elapsed() >= from_millis(200));
        execute_sql(&fixture.pool, format!("SELECT pg_terminate_backend(pid) FROM {listeners}")).await;
    }
}
