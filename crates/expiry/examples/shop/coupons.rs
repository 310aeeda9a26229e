//! Coupons expire at the midnight that ends their last day. Many share a deadline, so they are handled in batches.

use std::time::SystemTime;

use axum::extract::{Path, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use expiry::sql::SqlSource;
use expiry::{Expired, HandlerError, HandlerResult, SweepSource, Timer};
use jiff::Timestamp;
use jiff::civil::Date;
use serde::{Deserialize, Serialize};
use sqlx::SqlitePool;

use crate::response::{ApiError, ApiResult};
use crate::shop::Shop;

pub fn build_router() -> Router<Shop> {
    Router::new()
        .route("/coupons", post(issue_coupon))
        .route("/coupons/{code}", get(get_coupon))
        .route("/coupons/{code}/redeem", post(redeem_coupon))
}

/// `{"code": "SPRING", "last_day": "2030-05-31", "zone": "Asia/Tokyo"}`
#[derive(Deserialize)]
struct NewCoupon {
    code: String,
    last_day: Date,
    zone: String,
}

#[derive(Serialize)]
struct Coupon {
    code: String,
    status: String,
    expires_at: Timestamp,
}

async fn issue_coupon(
    State(shop): State<Shop>,
    Json(NewCoupon { code, last_day, zone }): Json<NewCoupon>,
) -> ApiResult<Coupon> {
    if !(1..=32).contains(&code.len()) || !code.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(ApiError::invalid_input("a code is 1 to 32 letters and digits"));
    }
    // The first instant of the next day, even where the clocks skip or repeat midnight.
    let expires_at = last_day.tomorrow()?.in_tz(&zone)?.timestamp();
    let insert = sqlx::query("INSERT INTO coupons (code, expires_ms) VALUES (?, ?) ON CONFLICT DO NOTHING");
    if insert.bind(&code).bind(expires_at.as_millisecond()).execute(&shop.db).await?.rows_affected() == 0 {
        return Err(ApiError::state_conflict("a coupon with this code already exists"));
    }
    shop.coupons.schedule_or_log(Timer::at(&code, SystemTime::try_from(expires_at)?)).await;
    Ok(Json(Coupon { code, status: "active".to_owned(), expires_at }))
}

async fn get_coupon(State(shop): State<Shop>, Path(code): Path<String>) -> ApiResult<Coupon> {
    let select = sqlx::query_as("SELECT status, expires_ms FROM coupons WHERE code = ?");
    let (status, expires_ms) = select.bind(&code).fetch_one(&shop.db).await?;
    Ok(Json(Coupon { code, status, expires_at: Timestamp::from_millisecond(expires_ms)? }))
}

/// Also checks `expires_ms`, since a timer never fires early but can fire late.
async fn redeem_coupon(State(shop): State<Shop>, Path(code): Path<String>) -> ApiResult<Coupon> {
    let redeem = "UPDATE coupons SET status = 'redeemed' WHERE code = ? AND status = 'active' AND expires_ms > ?";
    let updated = sqlx::query(redeem).bind(&code).bind(Timestamp::now().as_millisecond()).execute(&shop.db).await?;
    let coupon = get_coupon(State(shop.clone()), Path(code)).await?;
    if updated.rows_affected() == 0 {
        return Err(ApiError::state_conflict("the coupon is already redeemed or expired"));
    }
    shop.coupons.cancel_or_log(&coupon.code).await;
    Ok(coupon)
}

/// One statement for up to a thousand coupons.
pub async fn expire_coupons(db: SqlitePool, batch: Vec<Expired>) -> Result<Vec<HandlerResult>, HandlerError> {
    let codes: Vec<&str> = batch.iter().map(|expired| expired.key.as_str()).collect();
    let expire = "UPDATE coupons SET status = 'expired'
                  WHERE status = 'active' AND code IN (SELECT value FROM json_each(?))";
    let coupons = sqlx::query(expire).bind(serde_json::to_string(&codes)?).execute(&db).await?.rows_affected();
    tracing::info!(coupons, "expired");
    Ok(vec![Ok(()); batch.len()])
}

pub fn build_sweep_source(db: SqlitePool) -> impl SweepSource {
    let query = "SELECT code, expires_ms FROM coupons WHERE status = 'active' AND code > ? ORDER BY code LIMIT 1000";
    SqlSource::new(db, query, String::new())
}
