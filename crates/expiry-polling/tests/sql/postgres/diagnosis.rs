use expiry_core::Severity;

use super::TestDatabase;
use super::all_databases::{Fixture, connect_pool, execute_sql};
use super::servers::create_restricted_role;
use crate::support::{connect, describe_findings};

#[tokio::test]
async fn diagnose_names_schema_and_warns_of_second_set_of_tables() {
    let (fixture, _other_fixture) = (Fixture::open().await, Fixture::open().await);
    let warnings = describe_findings(&*fixture.timers, Severity::Warning).await;
    let expected = format!("the tables are in schema {}, and there is another expiry_timers in", fixture.database.name);
    assert!(warnings.contains(&expected), "{warnings:?}");
}

#[tokio::test]
async fn diagnose_reports_missing_function() {
    let fixture = Fixture::open().await;
    execute_sql(&fixture.pool, "DROP FUNCTION expiry_claim").await;
    let problems = describe_findings(&*fixture.timers, Severity::Problem).await;
    assert!(problems.contains("cannot claim") && problems.contains("expiry migrate"), "{problems:?}");
}

#[tokio::test]
async fn diagnose_warns_of_open_transaction_of_another_role() {
    let database = TestDatabase::new().await;
    let scheduler = connect(&create_restricted_role(&database).await).await.unwrap();
    let mut transaction =
        connect_pool(&database.url).await.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ").await.unwrap();
    execute_sql(&mut *transaction, "SELECT count(*) FROM expiry_queues").await;
    let warnings = describe_findings(&*scheduler, Severity::Warning).await;
    assert!(warnings.contains("another role's transaction"), "{warnings:?}");
    transaction.rollback().await.unwrap();
}

#[tokio::test]
async fn unlogged_table_is_not_durable() {
    let fixture = Fixture::open().await;
    execute_sql(&fixture.pool, "ALTER TABLE expiry_timers SET UNLOGGED").await;
    let scheduler = connect(&fixture.database.url).await.unwrap();
    assert!(!scheduler.capabilities().durable);
    assert!(describe_findings(&*scheduler, Severity::Problem).await.contains("SET LOGGED"));
}
