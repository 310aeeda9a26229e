use std::time::UNIX_EPOCH;

use expiry_core::{ExpiryScheduler, Sweep, Timer};
use expiry_polling::SqlSource;
use sqlx::AssertSqlSafe;

use super::{FIRST_PARAMETER, Fixture, execute_sql, format_bytes};
use crate::support::{HOUR, assert_mentions, from_millis};

fn build_sweep(fixture: &Fixture, columns: &str) -> Sweep {
    let query = format!("SELECT {columns} FROM orders WHERE closed = 0 AND id > {FIRST_PARAMETER} ORDER BY id LIMIT 7");
    Sweep::new(
        fixture.timers.clone(),
        SqlSource::new(fixture.pool.clone(), AssertSqlSafe(query), -1_i64).key_prefix("order:"),
    )
}

#[tokio::test]
async fn sweep_schedules_every_page_and_keeps_existing_timers() {
    let fixture = Fixture::open().await;
    fixture.add_orders(120).await;
    execute_sql(&fixture.pool, "UPDATE orders SET closed = 1 WHERE id < 20").await;
    fixture.timers.schedule(Timer::after("order:50", HOUR)).await.unwrap();

    let swept = build_sweep(&fixture, &format!("id, id + 5000, {}", format_bytes(b"eu"))).run_once().await.unwrap();
    assert_eq!((swept.scheduled, swept.kept), (99, 1));
    let timer = fixture.timers.get("order:119").await.unwrap().unwrap();
    assert_eq!((timer.deadline, &timer.payload[..]), (UNIX_EPOCH + from_millis(5119), &b"eu"[..]));
}

#[tokio::test]
async fn sweep_rejects_non_integer_deadline() {
    let fixture = Fixture::open().await;
    fixture.add_orders(1).await;
    for deadline in ["CURRENT_TIMESTAMP", "NULL"] {
        let error = build_sweep(&fixture, &format!("id, {deadline}")).run_once().await.unwrap_err();
        assert_mentions(&error, "milliseconds since 1970");
    }
    assert_eq!(fixture.count_rows("expiry_timers").await, 0);
}
