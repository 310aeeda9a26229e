//! Two common uses of `Sweep`, with an orders table in SQLite and an in-memory wheel.
//!
//! ```sh
//! cargo run --example sweep
//! ```

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use expiry::sql::SqlSource;
use expiry::{Cron, Expired, HandlerError, HandlerResult, Sweep, Worker};
use sqlx::SqlitePool;
use tokio::time::sleep;

const UNPAID_QUERY: &str = "SELECT id, pay_by_ms FROM orders WHERE status = 'unpaid' AND id > ? ORDER BY id LIMIT 1000";
/// Includes orders that are due before the next pass, so that each closes at its deadline and not one pass later.
const DUE_SOON_QUERY: &str = "SELECT id, pay_by_ms FROM orders
    WHERE status = 'unpaid' AND pay_by_ms < (unixepoch() + 4) * 1000 AND id > ? ORDER BY id LIMIT 1000";

#[tokio::main]
async fn main() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let db = SqlitePool::connect(&format!("sqlite://{}?mode=rwc", directory.path().join("shop.db").display())).await?;
    sqlx::query("CREATE TABLE orders (id INTEGER PRIMARY KEY, status TEXT, pay_by_ms INTEGER)").execute(&db).await?;
    restore_timers_after_restart(&db).await?;
    poll_orders_table(&db).await
}

async fn restore_timers_after_restart(db: &SqlitePool) -> Result<()> {
    println!("a restart has emptied the wheel; of two unpaid orders, one came due while the service was down");
    insert_orders(db, [-5000, 1000]).await?;

    let timeouts = expiry::connect("wheel://").await?;
    let unpaid = SqlSource::new(db.clone(), UNPAID_QUERY, 0_i64).key_prefix("order:");
    println!("the sweep restored {} timers", Sweep::new(timeouts.clone(), unpaid).run_once().await?.scheduled);

    Worker::new(timeouts)
        .shutdown_on(sleep(Duration::from_secs(2)))
        .run(expiry::with_state(db.clone(), close_order))
        .await?;
    Ok(())
}

async fn poll_orders_table(db: &SqlitePool) -> Result<()> {
    println!("nothing calls `schedule` now; a sweep polls the table every 3 s");
    insert_orders(db, [2000, 4500, 6000]).await?;

    let timeouts = expiry::connect("wheel://").await?;
    let due_soon = SqlSource::new(db.clone(), DUE_SOON_QUERY, 0_i64).key_prefix("order:");
    let sweep = Sweep::new(timeouts.clone(), due_soon).cron(Cron::new("0/3 * * * * ?", "UTC")?);

    let wait_for_shutdown = || sleep(Duration::from_secs(7));
    let worker =
        Worker::new(timeouts).shutdown_on(wait_for_shutdown()).run(expiry::with_state(db.clone(), close_order));
    tokio::try_join!(sweep.shutdown_on(wait_for_shutdown()).run(), worker)?;
    Ok(())
}

async fn insert_orders(db: &SqlitePool, due_in_ms: impl IntoIterator<Item = i64>) -> Result<()> {
    let now_ms = SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis() as i64;
    for offset in due_in_ms {
        sqlx::query("INSERT INTO orders VALUES (NULL, 'unpaid', ?)").bind(now_ms + offset).execute(db).await?;
    }
    Ok(())
}

/// Checks the row's status, since a stale page can restore the timer of an order that is paid or closed.
async fn close_order(db: SqlitePool, order: Expired) -> HandlerResult {
    let id: i64 = order.key.trim_start_matches("order:").parse().map_err(HandlerError::fatal)?;
    let update = "UPDATE orders SET status = 'closed' WHERE id = ? AND status = 'unpaid'";
    if sqlx::query(update).bind(id).execute(&db).await?.rows_affected() > 0 {
        println!("order {id} closed, {} ms after its deadline", order.lateness.as_millis());
    }
    Ok(())
}
