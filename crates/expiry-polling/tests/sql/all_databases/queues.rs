//! `create=false`.

use expiry_core::{ExpiryScheduler, Timer};

use super::{Fixture, TestDatabase, execute_sql};
use crate::support::{HOUR, assert_mentions, connect, with_option};

#[tokio::test]
async fn connect_without_create_stores_nothing_for_missing_queue() {
    let fixture = Fixture::open().await;
    let url = with_option(&fixture.database.url, "create=false");
    let error = connect(&with_option(&url, "queue=typo")).await.unwrap_err();
    assert!(error.is_queue_not_found(), "{error:?}");
    assert_mentions(&error, "\"typo\" does not exist");
    assert!(connect(&url).await.unwrap().queue("typo").await.unwrap_err().is_queue_not_found());
    assert_eq!(fixture.count_rows("expiry_queues").await, 1);
}

#[tokio::test]
async fn connect_without_create_leaves_empty_database_empty() {
    let database = TestDatabase::new().await;
    let url = with_option(&database.url, "create=false");
    for _ in 0..2 {
        let error = connect(&url).await.unwrap_err();
        assert!(error.is_permanent() && !error.is_queue_not_found(), "{error:?}");
    }
}

#[tokio::test]
async fn queue_with_timers_exists_after_its_name_is_lost() {
    let fixture = Fixture::open().await;
    execute_sql(&fixture.pool, "DELETE FROM expiry_queues").await;
    fixture.timers.schedule(Timer::after("order", HOUR)).await.unwrap();
    let reader = connect(&with_option(&fixture.database.url, "create=false")).await.unwrap();
    assert_eq!(reader.stats().await.unwrap().pending, 1);
}
