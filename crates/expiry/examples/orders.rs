//! Closes unpaid orders and puts their goods back in stock.
//!
//! ```sh
//! cargo run --example orders
//! EXPIRY_URL=redis://127.0.0.1 cargo run --example orders --features redis
//! ```
//!
//! The orders are stored in `orders.db`, and so are the timers unless `$EXPIRY_URL` is set. If the process is killed,
//! the next run closes the remaining orders.
//!
//! The order's row is the source of truth. Paying and closing are both `UPDATE … WHERE status = 'unpaid'`, so only one
//! succeeds, and a timer that fires twice or after a payment has no effect.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use expiry::{Deadline, Expired, ExpiryScheduler, HandlerError, HandlerResult, Timer, Worker};
use sqlx::SqlitePool;
use tokio::time::sleep;

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, status TEXT NOT NULL, pay_by_ms INTEGER NOT NULL);
    CREATE TABLE IF NOT EXISTS stock (item TEXT PRIMARY KEY, count INTEGER NOT NULL);
    INSERT OR IGNORE INTO stock VALUES ('teapot', 1000);";

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::var("EXPIRY_URL").unwrap_or_else(|_| "sqlite://orders.db?queue=unpaid-orders".into());
    let timeouts = expiry::connect(&url).await?;
    let db = SqlitePool::connect("sqlite://orders.db?mode=rwc").await?;
    sqlx::raw_sql(SCHEMA).execute(&db).await?;

    let unpaid_orders = list_unpaid_orders(&db).await?;
    if !unpaid_orders.is_empty() {
        println!("resuming with {} unpaid orders", unpaid_orders.len());
        // Covers a crash between an order's commit and its `schedule`, and the in-process backends.
        for &(id, pay_by) in &unpaid_orders {
            timeouts.schedule(Timer::at(format_key(id), to_system_time(pay_by))).await?;
        }
    }

    let (shutdown_sender, shutdown) = tokio::sync::oneshot::channel::<()>();
    // A short lease, so that after a restart a timer that was running when the process was killed is soon redelivered.
    let worker = Worker::new(timeouts.clone()).lease(Duration::from_secs(5)).shutdown_on(shutdown);
    let run_worker = async { anyhow::Ok(worker.run(expiry::with_state(db.clone(), close_if_unpaid)).await?) };
    let run_customers = async {
        if unpaid_orders.is_empty() {
            simulate_customers(&db, &*timeouts).await?;
        }
        while !list_unpaid_orders(&db).await?.is_empty() {
            sleep(Duration::from_millis(100)).await;
        }
        drop(shutdown_sender);
        anyhow::Ok(())
    };
    tokio::try_join!(run_worker, run_customers)?;

    let totals = "SELECT (SELECT count(*) FROM orders WHERE status = 'paid'),
                         (SELECT count(*) FROM orders WHERE status = 'closed'), count FROM stock";
    let (paid, closed, stock): (i64, i64, i64) = sqlx::query_as(totals).fetch_one(&db).await?;
    println!("so far {paid} paid and {closed} closed; {stock} teapots in stock");
    Ok(timeouts.close().await?)
}

/// Five customers order a teapot each. One pays, and one extends the deadline but never pays.
async fn simulate_customers(db: &SqlitePool, timeouts: &dyn ExpiryScheduler) -> Result<()> {
    let mut ids = Vec::new();
    for milliseconds in [2000, 2500, 3000, 3500, 4000] {
        ids.push(place_order(db, timeouts, Duration::from_millis(milliseconds)).await?);
    }
    pay_order(db, timeouts, ids[3]).await?;
    extend_order(db, timeouts, ids[4], Duration::from_secs(1)).await
}

async fn place_order(db: &SqlitePool, timeouts: &dyn ExpiryScheduler, time_to_pay: Duration) -> Result<i64> {
    let pay_by = (SystemTime::now() + time_to_pay).duration_since(UNIX_EPOCH)?.as_millis() as i64;
    let mut tx = db.begin().await?;
    let insert = "INSERT INTO orders (status, pay_by_ms) VALUES ('unpaid', ?)";
    let id = sqlx::query(insert).bind(pay_by).execute(&mut *tx).await?.last_insert_rowid();
    sqlx::query("UPDATE stock SET count = count - 1").execute(&mut *tx).await?;
    tx.commit().await?;

    timeouts.schedule(Timer::at(format_key(id), to_system_time(pay_by))).await?;
    println!("order {id} placed, with {time_to_pay:?} to pay");
    Ok(id)
}

async fn pay_order(db: &SqlitePool, timeouts: &dyn ExpiryScheduler, id: i64) -> Result<()> {
    let update = "UPDATE orders SET status = 'paid' WHERE id = ? AND status = 'unpaid'";
    if sqlx::query(update).bind(id).execute(db).await?.rows_affected() == 0 {
        println!("order {id} was closed before the payment came");
    } else if timeouts.capabilities().keyed {
        // Cancelling is only cleanup: if the timer fired, its handler would find the order paid.
        println!("order {id} paid; cancelling its timer: {}", timeouts.cancel(&format_key(id)).await?);
    } else {
        println!("order {id} paid; its timer will find nothing to do");
    }
    Ok(())
}

async fn extend_order(db: &SqlitePool, timeouts: &dyn ExpiryScheduler, id: i64, extension: Duration) -> Result<()> {
    let update = "UPDATE orders SET pay_by_ms = pay_by_ms + ? WHERE id = ? AND status = 'unpaid' RETURNING pay_by_ms";
    let new_deadlines: Vec<i64> =
        sqlx::query_scalar(update).bind(extension.as_millis() as i64).bind(id).fetch_all(db).await?;
    let Some(&pay_by) = new_deadlines.first() else { return Ok(()) };
    // Rescheduling only saves a handler run: at the old deadline, the handler would read the new one and snooze.
    if timeouts.capabilities().keyed {
        timeouts.reschedule(&format_key(id), Deadline::at(to_system_time(pay_by))).await?;
    }
    println!("order {id} extended by {extension:?}");
    Ok(())
}

async fn close_if_unpaid(db: SqlitePool, expired: Expired) -> HandlerResult {
    let id: i64 = expired.key.trim_start_matches("order:").parse().map_err(HandlerError::fatal)?;
    let mut tx = db.begin_with("BEGIN IMMEDIATE").await?;
    let select = "SELECT pay_by_ms FROM orders WHERE id = ? AND status = 'unpaid'";
    let Some(pay_by) = sqlx::query_scalar(select).bind(id).fetch_optional(&mut *tx).await?.map(to_system_time) else {
        return Ok(());
    };
    if pay_by > expired.deadline {
        return Err(HandlerError::snooze(pay_by));
    }
    sqlx::query("UPDATE orders SET status = 'closed' WHERE id = ? AND status = 'unpaid'")
        .bind(id)
        .execute(&mut *tx)
        .await?;
    sqlx::query("UPDATE stock SET count = count + 1").execute(&mut *tx).await?;
    tx.commit().await?;
    println!("order {id} closed and restocked; its timer fired {:.1} ms late", expired.lateness.as_secs_f64() * 1e3);
    Ok(())
}

async fn list_unpaid_orders(db: &SqlitePool) -> Result<Vec<(i64, i64)>> {
    Ok(sqlx::query_as("SELECT id, pay_by_ms FROM orders WHERE status = 'unpaid'").fetch_all(db).await?)
}

fn format_key(id: i64) -> String {
    format!("order:{id}")
}

fn to_system_time(unix_ms: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(unix_ms as u64)
}

#[cfg(test)]
#[path = "orders/tests.rs"]
mod tests;
