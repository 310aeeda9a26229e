//! Settings of the role or table that are not the default.

use expiry_core::{
    Cancelled, Capability, ClaimRequest, ErrorKind, ExpiryScheduler, ListQuery, Rescheduled, State, Timer,
};
use expiry_polling::PgScheduler;

use super::TestDatabase;
use super::all_databases::listing::insert_rows;
use super::all_databases::{Fixture, connect_pool, execute_sql};
use super::servers::create_restricted_role;
use crate::support::{
    Deliveries, HOUR, assert_mentions, build_overdue_timer, claim_timers, connect, from_millis, list_pages,
    run_every_statement, wait_until, with_option,
};

/// The URL of `database`, with more session settings such as `-cname=value`.
fn with_settings(database: &TestDatabase, settings: &str) -> String {
    format!("{}%20{}", database.url, settings.replace('=', "%3D").replace(' ', "%20"))
}

#[tokio::test]
async fn calls_on_partitioned_table_change_only_their_own_rows() {
    for partition_key in ["queue", "timer_key"] {
        let fixture = Fixture::open().await;
        let partitions = (0..4).map(|index| {
            format!(
                "CREATE TABLE part_{index} PARTITION OF expiry_timers FOR VALUES WITH (MODULUS 4, REMAINDER {index});"
            )
        });
        let recreate = format!(
            "ALTER TABLE expiry_timers RENAME TO original; \
             CREATE TABLE expiry_timers (LIKE original INCLUDING ALL) PARTITION BY HASH ({partition_key});"
        );
        execute_sql(&fixture.pool, recreate + &partitions.collect::<String>()).await;
        let mut queues = Vec::new();
        for index in 0..8 {
            let queue = fixture.timers.open_queue(&format!("queue-{index}")).await.unwrap();
            let timers = vec![
                Timer::after("far", HOUR),
                Timer::after("paid", HOUR),
                build_overdue_timer("due-a"),
                build_overdue_timer("due-b"),
            ];
            queue.schedule_many(timers).await.unwrap();
            queues.push(queue);
        }
        for queue in &queues {
            assert_eq!(queue.cancel("paid").await.unwrap(), Cancelled::Prevented, "{partition_key}");
            let mut keys: Vec<_> = claim_timers(&**queue, 10).await.iter().map(|claim| claim.key.to_string()).collect();
            keys.sort();
            assert_eq!(keys, ["due-a", "due-b"], "{partition_key}");
        }
        assert_eq!(fixture.count_rows("expiry_timers WHERE state IS NULL").await, 8, "{partition_key}");
        assert_eq!(fixture.count_rows("expiry_timers WHERE state = 1").await, 16, "{partition_key}");
    }
}

#[tokio::test]
async fn binary_data_survives_escape_bytea_output() {
    let database = TestDatabase::new().await;
    let application = connect_pool(&with_settings(&database, "-cbytea_output=escape")).await;
    let scheduler = PgScheduler::builder(application.clone()).build().await.unwrap();
    let (key, payload) = ("\\x41 订单 \\101", (0..=255).collect::<Vec<u8>>());
    scheduler.schedule(build_overdue_timer(key).payload(payload.clone())).await.unwrap();
    assert_eq!(scheduler.get(key).await.unwrap().unwrap().payload, payload);

    let mut transaction = application.begin().await.unwrap();
    let moved = scheduler.reschedule_in(&mut transaction, key, std::time::UNIX_EPOCH).await.unwrap();
    assert_eq!(moved, Rescheduled::Moved);
    let setting: String = sqlx::query_scalar("SHOW bytea_output").fetch_one(&mut *transaction).await.unwrap();
    assert_eq!(setting, "escape");
    transaction.commit().await.unwrap();

    scheduler.backend().claim_timers(ClaimRequest { limit: 1, lease: from_millis(1) }).await.unwrap();
    tokio::time::sleep(from_millis(5)).await;
    let reclaimed = claim_timers(&*scheduler, 1).await.remove(0);
    assert_eq!((reclaimed.key.as_str(), &reclaimed.payload[..]), (key, &payload[..]));
}

#[tokio::test]
async fn every_call_works_under_unusual_session_settings() {
    let database = TestDatabase::new().await;
    let settings = "-cdefault_transaction_isolation=serializable -cstandard_conforming_strings=off -carray_nulls=off \
        -cbytea_output=escape -ctransform_null_equals=on -cquote_all_identifiers=on -cenable_tidscan=off \
        -cenable_indexscan=off -cenable_hashagg=off -cenable_nestloop=off -cIntervalStyle=iso_8601";
    let scheduler = connect(&with_settings(&database, settings)).await.unwrap();
    run_every_statement(&*scheduler, 0).await;
    assert_eq!(scheduler.stats().await.unwrap(), Default::default());
}

#[tokio::test]
async fn row_level_security_fails_every_call() {
    let database = TestDatabase::new().await;
    let url = create_restricted_role(&database).await;
    let scheduler = connect(&url).await.unwrap();
    scheduler.schedule(build_overdue_timer("order")).await.unwrap();
    execute_sql(&connect_pool(&database.url).await, "ALTER TABLE expiry_timers ENABLE ROW LEVEL SECURITY").await;

    let errors = [
        scheduler.cancel("order").await.unwrap_err(),
        scheduler.reschedule("order", HOUR.into()).await.unwrap_err(),
        scheduler.get("order").await.unwrap_err(),
        scheduler.list(ListQuery::default()).await.unwrap_err(),
        scheduler.stats().await.unwrap_err(),
        scheduler.backend().claim_timers(ClaimRequest { limit: 1, lease: HOUR }).await.unwrap_err(),
        scheduler.schedule(build_overdue_timer("other")).await.unwrap_err(),
    ];
    errors.iter().for_each(|error| assert_mentions(error, "BYPASSRLS"));
    let error = connect(&url).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_mentions(&error, "row-level security on expiry_timers");
    assert_eq!(connect(&database.url).await.unwrap().stats().await.unwrap().pending, 1);
}

#[tokio::test]
async fn listener_releases_last_connection_for_claims() {
    let database = TestDatabase::new().await;
    let scheduler = connect(&create_restricted_role(&database).await).await.unwrap();
    scheduler.schedule(build_overdue_timer("order")).await.unwrap();
    scheduler.backend().wait_until_due().await.unwrap();
    let (admin, role) = (connect_pool(&database.url).await, &database.name);
    let select_listener =
        || sqlx::query("SELECT FROM pg_stat_activity WHERE usename = $1 AND query LIKE 'LISTEN%'").bind(role);
    wait_until("the worker listens", async || select_listener().fetch_optional(&admin).await.unwrap().is_some()).await;
    let leave_only_listener = format!(
        "ALTER ROLE {role} CONNECTION LIMIT 1; SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity \
         WHERE usename = '{role}' AND query NOT LIKE 'LISTEN%'"
    );
    execute_sql(&admin, leave_only_listener).await;
    assert_eq!(Deliveries::start_worker(scheduler).next().await.key, "order");
}

#[tokio::test]
async fn worker_shares_application_pool_at_connection_limit() {
    let database = TestDatabase::new().await;
    let url = create_restricted_role(&database).await;
    execute_sql(&connect_pool(&database.url).await, format!("ALTER ROLE {} CONNECTION LIMIT 1", database.name)).await;
    let application = sqlx::postgres::PgPoolOptions::new().max_connections(1).connect(&url).await.unwrap();
    let scheduler = PgScheduler::builder(application).build().await.unwrap();
    scheduler.schedule(build_overdue_timer("order")).await.unwrap();
    assert_eq!(Deliveries::start_worker(scheduler).next().await.key, "order");
}

#[tokio::test]
async fn listing_dead_timers_reads_each_row_few_times() {
    const DEAD_COUNT: usize = 40_000;
    for due in ["number", "5"] {
        let fixture = Fixture::open().await;
        insert_rows(&fixture, "dead", 0, DEAD_COUNT, due, "4").await;
        let admin = connect_pool(&fixture.database.url.replace("application_name=", "application_name=admin")).await;
        let query = ListQuery { state: Some(State::Dead), limit: 1000, ..ListQuery::default() };
        assert_eq!(list_pages(&*fixture.timers, query).await.concat().len(), DEAD_COUNT);
        let (scanned_count, fetched_count, _) = super::planner::count_table_reads(&admin, &fixture.database.name).await;
        let read_count = (scanned_count + fetched_count) as usize;
        assert!(read_count < 5 * DEAD_COUNT, "due = {due}: {read_count} rows read");
    }
}

#[tokio::test]
async fn connect_fails_if_required_capability_is_missing() {
    let database = TestDatabase::new().await;
    let pool = connect_pool(&database.url).await;
    PgScheduler::builder(pool.clone()).require([Capability::Durable]).build().await.unwrap();
    execute_sql(&pool, "ALTER TABLE expiry_timers SET UNLOGGED").await;

    let from_url = PgScheduler::connect(&with_option(&database.url, "require=durable")).await;
    let from_pool = PgScheduler::builder(pool).require([Capability::Durable]).build().await;
    for error in [from_url.unwrap_err(), from_pool.unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert_mentions(&error, "requires durable");
    }
}
