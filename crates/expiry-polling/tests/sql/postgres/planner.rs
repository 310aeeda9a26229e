//! Checks query plans and statement counts with the server's statistics.

use std::time::{Duration, Instant, SystemTime};

use expiry_core::{ClaimRequest, ExpiryScheduler, Timer};
use expiry_testkit::Server;

use super::all_databases::{Fixture, connect_pool, execute_sql};
use super::{KIND, TestDatabase};
use crate::support::{Deliveries, HOUR, connect, from_millis, run_every_statement, wait_until, with_option};

/// Disconnects `application`, then returns the counts of rows scanned, rows fetched through indexes and page accesses.
pub async fn count_table_reads(pool: &sqlx::PgPool, application: &str) -> (i64, i64, i64) {
    // A backend reports its counts when it exits.
    let backends = "SELECT count(pg_terminate_backend(pid, 5000)) FROM pg_stat_activity WHERE application_name = $1";
    sqlx::query(backends).bind(application).execute(pool).await.unwrap();
    let counts = "SELECT seq_tup_read, idx_tup_fetch, heap_blks_read + heap_blks_hit \
        FROM pg_stat_user_tables JOIN pg_statio_user_tables USING (relid) WHERE relid = 'expiry_timers'::regclass";
    sqlx::query_as(counts).fetch_one(pool).await.unwrap()
}

async fn assert_no_table_scan(pending_count: u32, is_analyzed_empty: bool) {
    let database = TestDatabase::new().await;
    let admin = connect_pool(&database.url.replace("application_name=", "application_name=admin")).await;
    let url = with_option(&database.url, "timeout=1m");
    connect(&url).await.unwrap();
    execute_sql(&admin, "ALTER TABLE expiry_timers SET (autovacuum_enabled = false)").await;
    if is_analyzed_empty {
        execute_sql(&admin, "VACUUM ANALYZE expiry_timers").await;
    }
    let rows = format!(
        "INSERT INTO expiry_timers (queue, timer_key, due, payload) \
         SELECT id, convert_to('pending:' || lpad(n::text, 10, '0'), 'UTF8'), 4e12 + n / 3 + n * 7919::bigint % 1000, \
         convert_to(repeat('x', 64), 'UTF8') FROM expiry_queues, generate_series(1, {pending_count}) n"
    );

    for (phase, step) in [("before ANALYZE", rows.as_str()), ("after ANALYZE", "ANALYZE expiry_timers")] {
        let (timers, application) =
            (expiry_polling::PgScheduler::connect(&url).await.unwrap(), connect_pool(&url).await);
        // The plans of these calls stay cached.
        for round in 0..6 {
            run_every_statement(&*timers, round).await;
        }
        execute_sql(&connect_pool(&url).await, step).await;
        run_every_statement(&*timers, 6).await;
        let mut tx = application.begin().await.unwrap();
        timers.reschedule_in(&mut tx, "pending:0000000001", HOUR).await.unwrap();
        timers.cancel_in(&mut tx, "pending:0000000002").await.unwrap();
        tx.rollback().await.unwrap();
        let (scanned, fetched, _) = count_table_reads(&admin, &database.name).await;
        println!("{phase}: {scanned} rows scanned, {fetched} fetched through indexes");
        assert!(scanned < 1000 && (1..10_000).contains(&fetched), "{phase}: scanned {scanned}, fetched {fetched}");
    }

    let count = async |phase| {
        let (timers, start) = (connect(&url).await.unwrap(), Instant::now());
        assert_eq!(timers.stats().await.unwrap().pending, u64::from(pending_count));
        println!("stats took {:?} {phase} the first vacuum", start.elapsed());
    };
    let (.., page_accesses_before) = count_table_reads(&admin, &database.name).await;
    count("before").await;
    let page_accesses = count_table_reads(&admin, &database.name).await.2 - page_accesses_before;
    assert!(page_accesses < i64::from(pending_count / 4), "stats made {page_accesses} page accesses");
    // Page accesses are not checked here: which pages vacuum can mark depends on other activity on the shared server.
    execute_sql(&admin, "VACUUM expiry_timers").await;
    count("after").await;
}

#[tokio::test]
async fn no_statement_scans_the_table_whenever_it_was_analyzed() {
    assert_no_table_scan(30_000, false).await;
    assert_no_table_scan(30_000, true).await;
}

#[tokio::test]
#[ignore = "takes a minute and 2 GB of disk"]
async fn no_statement_scans_5_million_pending_timers() {
    assert_no_table_scan(5_000_000, false).await;
}

#[tokio::test]
async fn idle_worker_sends_at_most_two_statements_per_second() {
    let server = Server::builder(KIND).set("log_statement", "all").start().unwrap();
    let timers = connect(&server.url()).await.unwrap();
    timers.schedule(Timer::after("far", HOUR)).await.unwrap();
    let _deliveries = Deliveries::start_worker(timers);
    wait_until("the worker listens", async || server.read_log().contains("LISTEN")).await;
    tokio::time::sleep(from_millis(500)).await;

    let (before, start) = (server.read_log().matches("LOG:").count(), Instant::now());
    tokio::time::sleep(from_millis(4000)).await;
    let statements = server.read_log().matches("LOG:").count() - before;
    assert!((1..=2 * start.elapsed().as_secs() as usize).contains(&statements), "{statements} statements");
}

/// Returns the sorted lateness of 500 timers while vacuum cannot remove `finished` deleted rows.
async fn measure_lateness_with_vacuum_blocked(finished: u32) -> Vec<Duration> {
    let fixture = Fixture::open().await;
    let mut old_transaction = fixture.pool.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ").await.unwrap();
    execute_sql(&mut *old_transaction, "SELECT count(*) FROM orders").await;
    let rows = format!(
        "SELECT id, int4send(n), 1e12 + n, '' FROM expiry_queues, generate_series(1, {finished}) n; \
         DELETE FROM expiry_timers"
    );
    execute_sql(&fixture.pool, format!("INSERT INTO expiry_timers (queue, timer_key, due, payload) {rows}")).await;

    let timed_claim = async || {
        let start = Instant::now();
        fixture.timers.backend().claim_timers(ClaimRequest { limit: 1, lease: HOUR }).await.unwrap();
        start.elapsed()
    };
    let slow = timed_claim().await.min(timed_claim().await).min(timed_claim().await);
    let mut deliveries = Deliveries::start_worker(fixture.timers.clone());
    wait_until("claims skip the deleted rows", async || timed_claim().await < slow / 4).await;

    // A timer below the claim watermark is still delivered.
    fixture.timers.schedule(Timer::at("below-watermark", SystemTime::UNIX_EPOCH)).await.unwrap();
    assert_eq!(deliveries.next().await.key, "below-watermark");

    let soon = (0..500).map(|number| Timer::after(format!("soon:{number}"), from_millis(500 + 4 * number))).collect();
    fixture.timers.schedule_many(soon).await.unwrap();
    let mut lateness = Vec::new();
    for _ in 0..500 {
        lateness.push(deliveries.next().await.lateness);
    }
    lateness.sort();
    println!("a full claim took {slow:?}; lateness p50 {:?}, p99 {:?}", lateness[250], lateness[495]);
    old_transaction.rollback().await.unwrap();
    lateness
}

#[tokio::test]
async fn lateness_stays_bounded_while_old_transaction_blocks_vacuum() {
    assert!(measure_lateness_with_vacuum_blocked(300_000).await[250] < from_millis(1000));
}

#[tokio::test]
#[ignore = "takes a minute"]
async fn lateness_stays_bounded_with_3_million_deleted_rows() {
    assert!(measure_lateness_with_vacuum_blocked(3_000_000).await[250] < from_millis(50));
}
