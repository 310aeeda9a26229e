use expiry_core::{ErrorKind, ExpiryScheduler, Severity, Timer};
use expiry_polling::SqliteScheduler;

use super::TestDatabase;
use super::all_databases::{Fixture, connect_pool, execute_sql};
use crate::support::{
    Deliveries, HOUR, Process, TEST_TIMEOUT, assert_mentions, build_overdue_timer, connect, from_millis,
};

#[tokio::test]
async fn new_file_uses_wal_mode_and_flushes_every_commit() {
    let database = TestDatabase::new().await;
    let timers = connect(&database.url).await.unwrap();
    let findings: Vec<_> = timers.diagnose().await.unwrap().iter().map(|found| (found.check, found.severity)).collect();
    assert_eq!(findings, ["schema", "journal", "durability", "writes"].map(|check| (check, Severity::Ok)));
    assert!(timers.capabilities().durable && database.directory.path().join("shop.db-wal").exists());
}

#[tokio::test]
async fn mode_rw_opens_a_file_but_never_creates_one() {
    let database = TestDatabase::new().await;
    let url = database.url.replace("mode=rwc", "mode=rw");
    assert_mentions(&connect(&url).await.unwrap_err(), "shop.db");
    assert_eq!(database.directory.path().read_dir().unwrap().count(), 0);
    connect(&database.url).await.unwrap();
    connect(&url).await.unwrap();
}

#[tokio::test]
async fn connect_rejects_non_database_path_and_leaves_file_unchanged() {
    let database = TestDatabase::new().await;
    let (path, text) = (database.directory.path().join("shop.db"), "id,status\n1,unpaid\n".repeat(20));
    std::fs::write(&path, &text).unwrap();
    let error = connect(&database.url).await.unwrap_err();
    assert_mentions(&error, "shop.db\": file is not a database");
    assert!(error.is_permanent());
    assert_eq!(std::fs::read_to_string(&path).unwrap(), text);

    assert_mentions(
        &connect(&database.url.replace("shop.db", "missing/shop.db")).await.unwrap_err(),
        "directory exists",
    );
    for url in ["sqlite://", "sqlite://:memory:"] {
        assert_mentions(&connect(url).await.unwrap_err(), "wheel://");
    }
}

#[tokio::test]
async fn in_memory_pool_delivers_timers_and_is_not_durable() {
    let timers = SqliteScheduler::builder(connect_pool("sqlite::memory:").await).build().await.unwrap();
    assert!(!timers.capabilities().durable);
    timers.schedule(build_overdue_timer("a")).await.unwrap();
    assert_eq!(Deliveries::start_worker(timers).next().await.key, "a");
}

#[tokio::test]
async fn long_transaction_fails_writes_but_not_reads() {
    let fixture = Fixture::open().await;
    let timers = connect(&fixture.database.url).await.unwrap();
    let mut tx = fixture.pool.begin().await.unwrap();
    execute_sql(&mut *tx, "INSERT INTO orders (id) VALUES (1)").await;

    let error = timers.schedule(Timer::after("a", HOUR)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert_mentions(&error, "write lock");
    assert_eq!(timers.get("a").await.unwrap(), None);
    tx.commit().await.unwrap();
    timers.schedule(Timer::after("a", HOUR)).await.unwrap();
}

#[tokio::test]
#[ignore = "a process that other tests start"]
async fn child_process_schedules_timers() {
    let timers = connect(&Process::read_url()).await.unwrap();
    for number in 0..11 {
        timers.schedule(Timer::after(number.to_string(), from_millis(200))).await.unwrap();
        tokio::time::sleep(from_millis(230)).await;
    }
    tokio::time::sleep(TEST_TIMEOUT).await;
}

#[tokio::test]
async fn worker_delivers_timers_of_another_process_on_time() {
    let database = TestDatabase::new().await;
    let mut deliveries = Deliveries::start_worker(connect(&database.url).await.unwrap());
    let _scheduler = Process::spawn_test(module_path!(), "child_process_schedules_timers", &database.url);
    let mut lateness = Vec::new();
    for _ in 0..11 {
        lateness.push(deliveries.next().await.lateness);
    }
    lateness.sort();
    assert!(lateness[5] < from_millis(150), "{lateness:?}");
}
