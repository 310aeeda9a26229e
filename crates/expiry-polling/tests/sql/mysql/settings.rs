//! Settings of the server or table that are not the default.

use expiry_core::{Cancelled, ErrorKind, ExpiryScheduler, ListQuery, Severity, Timer};
use expiry_polling::MySqlScheduler;
use expiry_testkit::Server;
use sqlx::mysql::MySqlPoolOptions;
use sqlx::{AssertSqlSafe, Executor, MySqlPool};

use super::all_databases::{Fixture, connect_pool, execute_sql};
use super::{KIND, TestDatabase};
use crate::support::{
    HOUR, assert_mentions, build_overdue_timer, claim_timers, connect, describe_findings, list_pages,
    run_every_statement,
};

/// A pool whose connections start with `setting`, as if the server's configuration had it.
async fn connect_pool_with_setting(database: &TestDatabase, setting: &'static str) -> MySqlPool {
    let options = MySqlPoolOptions::new().after_connect(move |connection, _| {
        Box::pin(async move { connection.execute(AssertSqlSafe(format!("SET SESSION {setting}"))).await.map(drop) })
    });
    options.connect(&database.url).await.unwrap()
}

#[tokio::test]
async fn every_call_works_under_unusual_session_settings() {
    let database = TestDatabase::new().await;
    connect(&database.url).await.unwrap();
    let settings = [
        "sql_safe_updates = 1",
        "sql_select_limit = 1",
        "max_join_size = 1",
        "completion_type = 'CHAIN'",
        "completion_type = 'RELEASE'",
        "autocommit = 0",
        "sql_mode = 'ANSI,NO_BACKSLASH_ESCAPES'",
    ];
    for (round, setting) in settings.into_iter().enumerate() {
        let application = connect_pool_with_setting(&database, setting).await;
        let scheduler = MySqlScheduler::builder(application.clone()).build().await.expect(setting);
        run_every_statement(&*scheduler, round).await;
        scheduler.schedule_many(["a", "b", "c"].map(build_overdue_timer).into()).await.unwrap();
        let results = scheduler.cancel_many(vec!["a".into(), "b".into()]).await.unwrap();
        assert!(results.iter().all(|result| *result == Cancelled::Prevented), "{setting}: {results:?}");

        let mut transaction = application.begin().await.unwrap();
        assert_eq!(scheduler.cancel_in(&mut transaction, "c").await.expect(setting), Cancelled::Prevented);
        transaction.commit().await.unwrap();
        assert_eq!(scheduler.stats().await.unwrap(), Default::default(), "{setting}");
    }
}

#[tokio::test]
async fn connect_refuses_table_without_transactions() {
    let fixture = Fixture::open().await;
    execute_sql(&fixture.pool, "ALTER TABLE expiry_timers ENGINE = MyISAM").await;
    let error = connect(&fixture.database.url).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_mentions(&error, "MyISAM");
}

#[tokio::test]
async fn diagnose_reports_statement_binlog_format() {
    let database = TestDatabase::new().await;
    connect(&database.url).await.unwrap();
    let application = connect_pool_with_setting(&database, "binlog_format = 'STATEMENT'").await;
    let scheduler = MySqlScheduler::builder(application).build().await.unwrap();
    let problems = describe_findings(&*scheduler, Severity::Problem).await;
    assert!(problems.contains("set binlog_format to ROW"), "{problems:?}");
}

#[tokio::test]
async fn statements_fit_max_allowed_packet() {
    let server = Server::builder(KIND).set("max_allowed_packet", "1M").start().unwrap();
    let scheduler = connect(&server.url()).await.unwrap();
    let large_payloads = (0..80).map(|index| Timer::after(format!("large:{index}"), HOUR).payload(vec![7; 250_000]));
    let long_keys = (0..1200).map(|index| build_overdue_timer(&format!("{index:0512}")));
    let timers: Vec<_> = large_payloads.chain(long_keys).collect();
    // The second round replaces.
    for _ in 0..2 {
        scheduler.schedule_many(timers.clone()).await.unwrap();
    }
    let mut claimed_count = 0;
    while claimed_count < 1200 {
        claimed_count += claim_timers(&*scheduler, 1000).await.len();
    }
    assert_eq!(list_pages(&*scheduler, ListQuery { limit: 10_000, ..ListQuery::default() }).await.concat().len(), 1280);

    execute_sql(&connect_pool(&server.url()).await, "SET GLOBAL max_allowed_packet = 65536").await;
    let scheduler = connect(&server.url()).await.unwrap();
    let results = scheduler
        .schedule_many(vec![build_overdue_timer("small"), timers[0].clone(), build_overdue_timer("other")])
        .await
        .unwrap_err()
        .into_results();
    let [Ok(_), Err(error), Ok(_)] = &results[..] else { panic!("{results:?}") };
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_mentions(error, "max_allowed_packet");
}
