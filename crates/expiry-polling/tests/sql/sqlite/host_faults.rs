//! Changes to the file system, and resource limits, under an open handle.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use expiry_core::{ExpiryScheduler, Timer};
use expiry_polling::SqliteScheduler;
use futures_util::future::join_all;

use super::TestDatabase;
use super::all_databases::{Fixture, connect_pool, execute_sql};
use crate::support::{Deliveries, HOUR, assert_mentions, build_overdue_timer, connect, with_option};

#[tokio::test]
async fn handle_survives_deletion_of_symlink_directory() {
    for uses_pool in [false, true] {
        let database = TestDatabase::new().await;
        let release_directory = database.directory.path().join("release-1");
        fs::create_dir(&release_directory).unwrap();
        // The link dangles until the first connection creates the file.
        symlink("../shop.db", release_directory.join("link.db")).unwrap();
        let url = database.url.replace("shop.db", "release-1/link.db");
        let scheduler = match uses_pool {
            true => SqliteScheduler::builder(connect_pool(&url).await).build().await.unwrap(),
            false => SqliteScheduler::connect(&url).await.unwrap(),
        };
        connect(&database.url).await.unwrap().schedule(build_overdue_timer("order")).await.unwrap();
        fs::remove_dir_all(&release_directory).unwrap();

        // Concurrent calls need new connections.
        let request = expiry_core::ClaimRequest { limit: 1, lease: HOUR };
        let claims = join_all((0..4).map(|_| scheduler.backend().claim_timers(request))).await;
        assert_eq!(claims.into_iter().map(|claims| claims.unwrap().timers.len()).sum::<usize>(), 1);
    }
}

#[tokio::test]
async fn calls_fail_after_file_is_deleted_or_replaced() {
    let database = TestDatabase::new().await;
    let scheduler = connect(&database.url).await.unwrap();
    for entry in database.directory.path().read_dir().unwrap() {
        fs::remove_file(entry.unwrap().path()).unwrap();
    }
    assert_mentions(&scheduler.schedule(Timer::after("a", HOUR)).await.unwrap_err(), "deleted, moved or replaced");
    assert_eq!(database.directory.path().read_dir().unwrap().count(), 0);

    let _new_handle = connect(&database.url).await.unwrap();
    assert!(scheduler.schedule(Timer::after("a", HOUR)).await.unwrap_err().is_permanent());
}

#[tokio::test]
async fn new_tables_are_not_strict_but_reject_text_keys() {
    let fixture = Fixture::open().await;
    assert_eq!(fixture.count_rows("pragma_table_list WHERE strict").await, 0);
    let insert = "INSERT INTO expiry_timers (queue, timer_key, due, payload) VALUES (1, 'text', 0, x'')";
    assert!(sqlx::raw_sql(insert).execute(&fixture.pool).await.is_err());
}

#[tokio::test]
async fn strict_tables_of_version_1_keep_working() {
    let database = TestDatabase::new().await;
    execute_sql(&connect_pool(&database.url).await, include_str!("../../samples/v1-schema-sqlite.sql")).await;
    let scheduler = connect(&with_option(&database.url, "migrate=false")).await.unwrap();
    scheduler.schedule(build_overdue_timer("order")).await.unwrap();
    assert_eq!(Deliveries::start_worker(scheduler).next().await.key, "order");
}

#[tokio::test]
#[ignore = "a process that another test starts"]
async fn child_process_exhausts_file_descriptors() {
    let database = TestDatabase::new().await;
    let scheduler = connect(&database.url).await.unwrap();
    let files: Vec<_> = std::iter::from_fn(|| fs::File::open("/dev/null").ok()).take(1000).collect();
    let results = join_all((0..6).map(|_| scheduler.stats())).await;
    let errors: Vec<_> = results.into_iter().filter_map(Result::err).collect();
    assert!(!errors.is_empty() && errors.iter().all(|error| !error.is_permanent()), "{errors:?}");
    drop(files);
    assert!(join_all((0..6).map(|_| scheduler.stats())).await.iter().all(Result::is_ok));
}

#[test]
fn file_descriptor_exhaustion_is_transient() {
    let child_test = "sqlite::host_faults::child_process_exhausts_file_descriptors";
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"ulimit -n 64 && exec "$@""#, "sh"]).arg(std::env::current_exe().unwrap());
    let output = shell.args([child_test, "--exact", "--ignored"]).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("1 passed"), "{report}");
}
