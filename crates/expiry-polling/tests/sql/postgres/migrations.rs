use expiry_core::backend::StoreUrl;
use expiry_core::{MigrationReport, Result, Timer};
use futures_util::future::join_all;
use sqlx::{AssertSqlSafe, PgPool};

use super::all_databases::{connect_pool, execute_sql};
use super::{SCHEME, TestDatabase};
use crate::support::{HOUR, assert_mentions, connect, run_every_statement, wait_until, with_login, with_option};

/// Never edit it: it is what version 1 created.
const VERSION_1_SCHEMA: &str = include_str!("../../samples/v1-schema-postgres.sql");
const RELEASED_GRANT: &str = "GRANT SELECT, INSERT, UPDATE, DELETE ON expiry_schema, expiry_queues, expiry_timers TO";

async fn migrate_url(url: &str) -> Result<MigrationReport> {
    expiry_polling::migrate(StoreUrl::parse(url)?).await
}

async fn create_version_1_database() -> (TestDatabase, PgPool) {
    let database = TestDatabase::new().await;
    let admin = connect_pool(&database.url).await;
    execute_sql(&admin, VERSION_1_SCHEMA).await;
    (database, admin)
}

async fn count_rows(admin: &PgPool, rows: String) -> i64 {
    sqlx::query_scalar(AssertSqlSafe(format!("SELECT count(*) FROM {rows}"))).fetch_one(admin).await.unwrap()
}

#[tokio::test]
async fn concurrent_migrations_apply_once_and_keep_schema_version() {
    let (database, admin) = create_version_1_database().await;
    let error = connect(&with_option(&database.url, "migrate=false")).await.unwrap_err();
    assert!(error.is_migration_required(), "{error:?}");
    assert_mentions(&error, "expiry migrate");

    let reports = join_all((0..8).map(|_| migrate_url(&database.url))).await;
    let mut versions: Vec<_> =
        reports.into_iter().map(Result::unwrap).map(|it| (it.previous_version, it.version)).collect();
    versions.sort_unstable();
    assert_eq!(versions, [[(1, 2)].as_slice(), &[(2, 2); 7]].concat());
    assert_eq!(count_rows(&admin, "expiry_schema WHERE version <> 1".into()).await, 0);
    assert_eq!(count_rows(&admin, "expiry_queues".into()).await, 0);
}

#[tokio::test]
async fn migration_does_not_wait_for_open_write_transaction() {
    let (database, admin) = create_version_1_database().await;
    let mut transaction = admin.begin().await.unwrap();
    execute_sql(&mut *transaction, "INSERT INTO expiry_timers (queue, timer_key, due, payload) VALUES (1, 'a', 0, '')")
        .await;
    // So it takes no lock behind which the application's writes could queue.
    assert_eq!(migrate_url(&database.url).await.unwrap().version, 2);
    execute_sql(&admin, format!("SET LOCAL lock_timeout = '5s'; {}", expiry_polling::schema(SCHEME).unwrap())).await;
    transaction.rollback().await.unwrap();
}

#[tokio::test]
async fn interrupted_migration_rolls_back_and_next_connect_completes_it() {
    let (database, admin) = create_version_1_database().await;
    let mut transaction = admin.begin().await.unwrap();
    // The migration blocks on this name after it has replaced the functions.
    execute_sql(&mut *transaction, "CREATE TABLE expiry_migrations ()").await;
    let name = &database.name;
    let terminate_migration = async || {
        let blocked = format!("pg_stat_activity WHERE application_name = '{name}' AND wait_event = 'transactionid'");
        count_rows(&admin, format!("(SELECT pg_terminate_backend(pid, 5000) FROM {blocked}) terminated")).await == 1
    };
    let url = with_option(&database.url, "timeout=1m");
    let (result, ()) = tokio::join!(migrate_url(&url), wait_until("the migration is terminated", terminate_migration));
    assert!(result.is_err());
    transaction.rollback().await.unwrap();

    let new_functions = format!("pg_proc WHERE pronamespace = '{name}'::regnamespace AND prosrc LIKE '%tableoid%'");
    assert_eq!(count_rows(&admin, new_functions.clone()).await, 0);
    run_every_statement(&*connect(&database.url).await.unwrap(), 0).await;
    assert_eq!(count_rows(&admin, new_functions).await, 2);
}

#[tokio::test]
async fn role_with_released_grants_works_after_owner_migrates() {
    for uses_printed_sql in [false, true] {
        let (database, admin) = create_version_1_database().await;
        execute_sql(&admin, format!("{}; {RELEASED_GRANT} {}", database.build_role_sql().0, database.name)).await;
        let url = with_login(&database.url, &format!("{}:pass%2Fword", database.name));
        let error = connect(&url).await.unwrap_err();
        assert!(error.is_migration_required(), "{error:?}");
        assert_mentions(&error, "expiry migrate");

        match uses_printed_sql {
            true => execute_sql(&admin, expiry_polling::schema(SCHEME).unwrap()).await,
            false => drop(migrate_url(&database.url).await.unwrap()),
        }
        run_every_statement(&*connect(&url).await.unwrap(), 0).await;
    }
}

#[tokio::test]
async fn role_granted_after_migration_needs_second_migrate() {
    let database = TestDatabase::new().await;
    assert_eq!(migrate_url(&database.url).await.unwrap(), MigrationReport::new(0, 2));
    execute_sql(
        &connect_pool(&database.url).await,
        format!("{}; {RELEASED_GRANT} {}", database.build_role_sql().0, database.name),
    )
    .await;
    let url = with_login(&database.url, &format!("{}:pass%2Fword", database.name));
    assert_mentions(&connect(&url).await.unwrap_err(), "expiry migrate");
    migrate_url(&database.url).await.unwrap();
    run_every_statement(&*connect(&url).await.unwrap(), 0).await;
}

#[tokio::test]
async fn web_roles_get_no_privilege_from_default_grants() {
    let database = TestDatabase::new().await;
    let (admin, name) = (connect_pool(&database.url).await, &database.name);
    for role in ["anon", "authenticated"] {
        let grants = ["TABLES", "FUNCTIONS"].map(|objects| {
            format!("ALTER DEFAULT PRIVILEGES IN SCHEMA {name} GRANT ALL ON {objects} TO {role}, PUBLIC;")
        });
        let create_role = format!("DO $$ BEGIN CREATE ROLE {role}; EXCEPTION WHEN duplicate_object THEN END $$;");
        execute_sql(&admin, create_role + &grants.concat()).await;
    }
    connect(&database.url).await.unwrap();
    let roles = "unnest('{anon,authenticated,public}'::name[]) role_name";
    let tables = format!(
        "pg_class, {roles} WHERE relnamespace = '{name}'::regnamespace AND relkind = 'r' \
         AND has_table_privilege(role_name, oid, 'SELECT, INSERT, UPDATE, DELETE, TRUNCATE')"
    );
    let functions = format!(
        "pg_proc, {roles} WHERE pronamespace = '{name}'::regnamespace AND has_function_privilege(role_name, oid, 'EXECUTE')"
    );
    assert_eq!((count_rows(&admin, tables).await, count_rows(&admin, functions).await), (0, 0));
}

#[tokio::test]
async fn migration_creates_objects_beside_existing_tables() {
    let ((database, admin), first_schema) = (create_version_1_database().await, TestDatabase::new().await);
    let url = database.url.replace("search_path%3D", &format!("search_path%3D{},", first_schema.name));
    connect(&url).await.unwrap();
    assert_eq!(
        count_rows(&admin, format!("pg_proc WHERE pronamespace = '{}'::regnamespace", first_schema.name)).await,
        0
    );
    connect(&with_option(&database.url, "migrate=false")).await.unwrap();
}

#[tokio::test]
async fn connect_restores_missing_or_outdated_functions() {
    let database = TestDatabase::new().await;
    connect(&database.url).await.unwrap().schedule(Timer::after("order", HOUR)).await.unwrap();
    for statement in ["DROP FUNCTION expiry_remove", VERSION_1_SCHEMA] {
        execute_sql(&connect_pool(&database.url).await, statement).await;
        assert!(connect(&with_option(&database.url, "migrate=false")).await.unwrap_err().is_migration_required());
        assert_eq!(connect(&database.url).await.unwrap().stats().await.unwrap().pending, 1);
        connect(&with_option(&database.url, "migrate=false")).await.unwrap();
    }
}

#[tokio::test]
async fn connect_accepts_migrations_of_later_release() {
    let database = TestDatabase::new().await;
    connect(&database.url).await.unwrap();
    execute_sql(&connect_pool(&database.url).await, "INSERT INTO expiry_migrations VALUES (9)").await;
    run_every_statement(&*connect(&database.url).await.unwrap(), 0).await;
    assert_eq!(migrate_url(&database.url).await.unwrap(), MigrationReport::new(9, 9));
}
