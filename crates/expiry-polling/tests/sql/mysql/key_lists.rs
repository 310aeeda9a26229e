use expiry_core::{Cancelled, ExpiryScheduler, Key, Timer};

use super::all_databases::{Fixture, execute_sql};
use crate::support::{HOUR, build_overdue_timer};

/// The optimizer plans a list that names most of the table as a scan.
#[tokio::test]
async fn batch_of_most_keys_does_not_wait_for_locked_row_of_another_queue() {
    let fixture = Fixture::open().await;
    let other_queue = fixture.timers.open_queue("other").await.unwrap();
    other_queue.schedule(Timer::after("locked", HOUR)).await.unwrap();
    let keys: Vec<_> = (0..64).map(|index| Key::from(format!("order:{index}"))).collect();
    fixture.timers.schedule_many(keys.iter().map(|key| build_overdue_timer(key)).collect()).await.unwrap();
    execute_sql(&fixture.pool, "ANALYZE TABLE expiry_timers").await;
    let mut transaction = fixture.pool.begin().await.unwrap();
    other_queue.reschedule_in(&mut transaction, "locked", HOUR).await.unwrap();

    for result in fixture.timers.cancel_many(keys).await.unwrap() {
        assert_eq!(result, Cancelled::Prevented);
    }
    transaction.rollback().await.unwrap();
}
