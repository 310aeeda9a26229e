//! Checks query plans and statement counts with the server's statistics.

use std::time::Instant;

use expiry_core::{ExpiryScheduler, Timer};
use expiry_polling::MySqlScheduler;
use sqlx::mysql::MySqlPoolOptions;
use sqlx::{AssertSqlSafe, MySqlPool};

use super::TestDatabase;
use super::all_databases::{connect_pool, execute_sql};
use crate::support::{Deliveries, HOUR, connect, from_millis, run_every_statement, with_login, with_option};

async fn sum_counter(pool: &MySqlPool, sum: &str, rows: &str) -> i64 {
    let sql = format!("SELECT CAST(coalesce(sum({sum}), 0) AS SIGNED) FROM performance_schema.{rows}");
    sqlx::query_scalar(AssertSqlSafe(sql)).fetch_one(pool).await.unwrap()
}

async fn assert_no_table_scan(pending_count: u32) {
    let database = TestDatabase::new().await;
    let admin = connect_pool(&database.url).await;
    let application = MySqlPoolOptions::new().connect(&database.url).await.unwrap();
    let timers = MySqlScheduler::builder(application).timeout(from_millis(60_000)).build().await.unwrap();
    execute_sql(&admin, "ALTER TABLE expiry_timers STATS_AUTO_RECALC = 0; ANALYZE TABLE expiry_timers").await;
    run_every_statement(&*timers, 0).await;
    for first in (0..pending_count).step_by(10_000) {
        let rows = format!(
            "WITH RECURSIVE d (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM d WHERE n < 99) \
             SELECT id, concat('pending:', lpad({first} + a.n * 100 + b.n, 10, '0')), \
             4000000000000 + {first} + b.n * 100 + a.n, repeat('x', 64) FROM expiry_queues, d a, d b"
        );
        execute_sql(&admin, format!("INSERT INTO expiry_timers (queue, timer_key, due, payload) {rows}")).await;
    }

    let table = format!("table_io_waits_summary_by_table WHERE object_schema = '{}'", database.name);
    for (round, phase) in [(1, "before ANALYZE"), (2, "after ANALYZE")] {
        let before = sum_counter(&admin, "count_fetch", &table).await;
        run_every_statement(&*timers, round).await;
        let fetched = sum_counter(&admin, "count_fetch", &table).await - before;
        assert!((1..2000).contains(&fetched), "{phase}: {fetched} rows read");

        let start = Instant::now();
        assert_eq!(timers.stats().await.unwrap().pending, u64::from(pending_count));
        println!("{phase}: {fetched} rows read; stats took {:?}", start.elapsed());
        execute_sql(&admin, "ANALYZE TABLE expiry_timers").await;
    }
}

#[tokio::test]
async fn no_statement_scans_the_table_before_or_after_analyze() {
    assert_no_table_scan(20_000).await;
}

#[tokio::test]
#[ignore = "takes minutes and 2 GB of disk"]
async fn no_statement_scans_5_million_pending_timers() {
    assert_no_table_scan(5_000_000).await;
}

#[tokio::test]
async fn idle_worker_sends_at_most_two_statements_per_second() {
    let database = TestDatabase::new().await;
    let admin = connect_pool(&database.url).await;
    connect(&database.url).await.unwrap().schedule(Timer::after("far", HOUR)).await.unwrap();
    let (create, grant) = database.build_role_sql();
    execute_sql(&admin, format!("{create}; {grant}")).await;
    let url = with_login(&with_option(&database.url, "migrate=false"), &format!("{}:pass%2Fword", database.name));
    let _deliveries = Deliveries::start_worker(connect(&url).await.unwrap());
    tokio::time::sleep(from_millis(1500)).await;

    let events = format!("events_statements_summary_by_user_by_event_name WHERE user = '{}'", database.name);
    let start = Instant::now();
    let before = sum_counter(&admin, "count_star", &events).await;
    tokio::time::sleep(from_millis(6000)).await;
    let statements = sum_counter(&admin, "count_star", &events).await - before;
    assert!((1..=2 * start.elapsed().as_secs() as i64).contains(&statements), "{statements} statements");
}
