//! An order reserves its items until it is paid, or until its deadline passes and they are restocked.
//!
//! Paying and closing are both `UPDATE … WHERE status = 'unpaid'`, so exactly one of them wins.

use std::time::SystemTime;

use axum::extract::{Path, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use expiry::sql::SqlSource;
use expiry::{Expired, HandlerError, HandlerResult, SweepSource, Timer};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::sqlite::SqliteRow;
use sqlx::{Row, SqlitePool};

use crate::response::{ApiError, ApiResult};
use crate::shop::Shop;

const KEY_PREFIX: &str = "order:";

pub fn build_router() -> Router<Shop> {
    Router::new()
        .route("/stock/{item}", get(get_stock).post(add_stock))
        .route("/orders", post(place_order))
        .route("/orders/{id}", get(get_order))
        .route("/orders/{id}/pay", post(pay_order))
        .route("/orders/{id}/extend", post(extend_order))
}

#[derive(Serialize, Deserialize)]
struct Stock {
    quantity: u32,
}

#[derive(Deserialize)]
struct NewOrder {
    item: String,
    quantity: std::num::NonZeroU32,
}

#[derive(Serialize)]
struct Order {
    id: i64,
    status: String,
    pay_by: Timestamp,
    refund_due: bool,
}

impl Order {
    fn from_row(row: &SqliteRow) -> ApiResult<Self> {
        let pay_by = Timestamp::from_millisecond(row.get("pay_by_ms"))?;
        Ok(Json(Self { id: row.get("id"), status: row.get("status"), pay_by, refund_due: row.get("refund_due") }))
    }
}

async fn get_stock(State(shop): State<Shop>, Path(item): Path<String>) -> ApiResult<Stock> {
    let quantity = sqlx::query_scalar("SELECT quantity FROM stock WHERE item = ?").bind(item).fetch_one(&shop.db);
    Ok(Json(Stock { quantity: quantity.await? }))
}

async fn add_stock(State(shop): State<Shop>, Path(item): Path<String>, Json(added): Json<Stock>) -> ApiResult<Stock> {
    let add = "INSERT INTO stock VALUES (?1, ?2) ON CONFLICT DO UPDATE SET quantity = quantity + ?2";
    sqlx::query(add).bind(&item).bind(added.quantity).execute(&shop.db).await?;
    get_stock(State(shop), Path(item)).await
}

async fn place_order(State(shop): State<Shop>, Json(NewOrder { item, quantity }): Json<NewOrder>) -> ApiResult<Order> {
    let mut tx = shop.db.begin_with("BEGIN IMMEDIATE").await?;
    let reserve = "UPDATE stock SET quantity = quantity - ?2 WHERE item = ?1 AND quantity >= ?2";
    if sqlx::query(reserve).bind(&item).bind(quantity.get()).execute(&mut *tx).await?.rows_affected() == 0 {
        return Err(ApiError::state_conflict("out of stock"));
    }
    let pay_by = Timestamp::now().checked_add(shop.pay_within)?.as_millisecond();
    let insert = sqlx::query("INSERT INTO orders (item, quantity, pay_by_ms) VALUES (?, ?, ?) RETURNING *");
    let order = Order::from_row(&insert.bind(&item).bind(quantity.get()).bind(pay_by).fetch_one(&mut *tx).await?)?;
    tx.commit().await?;

    shop.timeouts
        .schedule_or_log(Timer::at(format!("{KEY_PREFIX}{}", order.id), SystemTime::try_from(order.pay_by)?))
        .await;
    Ok(order)
}

async fn get_order(State(shop): State<Shop>, Path(id): Path<i64>) -> ApiResult<Order> {
    Order::from_row(&sqlx::query("SELECT * FROM orders WHERE id = ?").bind(id).fetch_one(&shop.db).await?)
}

/// The payment provider's callback, which may arrive twice or after the order is closed.
async fn pay_order(State(shop): State<Shop>, Path(id): Path<i64>) -> ApiResult<Order> {
    let pay = "UPDATE orders SET status = 'paid' WHERE id = ? AND status = 'unpaid'";
    sqlx::query(pay).bind(id).execute(&shop.db).await?;
    let order = get_order(State(shop.clone()), Path(id)).await?;
    if order.status == "closed" {
        // The items may have been sold again, so the order stays closed and the payment is refunded.
        sqlx::query("UPDATE orders SET refund_due = TRUE WHERE id = ?").bind(id).execute(&shop.db).await?;
        return Err(ApiError::state_conflict("the order was closed before the payment came; it will be refunded"));
    }
    shop.timeouts.cancel_or_log(&format!("{KEY_PREFIX}{id}")).await;
    Ok(order)
}

/// Extends the deadline by `pay_within`, at most once. Only the row changes: the handler reads the new deadline and
/// snoozes.
async fn extend_order(State(shop): State<Shop>, Path(id): Path<i64>) -> ApiResult<Order> {
    let extend = "UPDATE orders SET pay_by_ms = pay_by_ms + ?, extended = TRUE
                  WHERE id = ? AND status = 'unpaid' AND NOT extended";
    let updated = sqlx::query(extend).bind(shop.pay_within.as_millis() as i64).bind(id).execute(&shop.db).await?;
    let order = get_order(State(shop), Path(id)).await?;
    match updated.rows_affected() {
        0 => Err(ApiError::state_conflict("only an unpaid order can be extended, and only once")),
        _ => Ok(order),
    }
}

pub async fn close_if_unpaid(db: SqlitePool, expired: Expired) -> HandlerResult {
    let id: i64 = expired.key.trim_start_matches(KEY_PREFIX).parse().map_err(HandlerError::fatal)?;
    let mut tx = db.begin_with("BEGIN IMMEDIATE").await?;
    let unpaid = sqlx::query_scalar("SELECT pay_by_ms FROM orders WHERE id = ? AND status = 'unpaid'");
    let Some(pay_by) = unpaid.bind(id).fetch_optional(&mut *tx).await? else { return Ok(()) };
    let pay_by = SystemTime::try_from(Timestamp::from_millisecond(pay_by)?)?;
    if expired.deadline < pay_by {
        return Err(HandlerError::snooze(pay_by));
    }

    let close = "UPDATE orders SET status = 'closed' WHERE id = ? AND status = 'unpaid' RETURNING item, quantity";
    let (item, quantity): (String, u32) = sqlx::query_as(close).bind(id).fetch_one(&mut *tx).await?;
    let restock = "UPDATE stock SET quantity = quantity + ? WHERE item = ?";
    sqlx::query(restock).bind(quantity).bind(item).execute(&mut *tx).await?;
    tx.commit().await?;
    tracing::info!(late = ?expired.lateness, "closed and restocked");
    Ok(())
}

pub fn build_sweep_source(db: SqlitePool) -> impl SweepSource {
    let query = "SELECT id, pay_by_ms FROM orders WHERE status = 'unpaid' AND id > ? ORDER BY id LIMIT 1000";
    SqlSource::new(db, query, 0_i64).key_prefix(KEY_PREFIX)
}
