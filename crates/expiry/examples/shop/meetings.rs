//! A meeting is booked in the local time of its time zone, and gets a reminder 15 minutes before it starts.

use std::time::{Duration, SystemTime};

use axum::extract::{Path, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use expiry::sql::SqlSource;
use expiry::{Expired, HandlerError, HandlerResult, SweepSource, Timer};
use jiff::Timestamp;
use jiff::civil::{Date, Time};
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};
use sqlx::SqlitePool;

use crate::response::{ApiError, ApiResult};
use crate::shop::Shop;

/// Also the maximum lateness of a reminder: once the meeting has started, the worker discards it.
pub const REMINDER_LEAD_TIME: Duration = Duration::from_mins(15);
const KEY_PREFIX: &str = "meeting:";

pub fn build_router() -> Router<Shop> {
    Router::new()
        .route("/meetings", post(book_meeting))
        .route("/meetings/{id}", get(get_meeting).delete(cancel_meeting))
}

/// `{"title": "Fitting", "date": "2030-06-01", "time": "09:00", "zone": "Europe/Lisbon"}`
#[derive(Deserialize)]
struct NewMeeting {
    title: String,
    date: Date,
    time: Time,
    zone: String,
}

#[derive(Serialize)]
struct Meeting {
    id: i64,
    remind_at: Timestamp,
    reminder: Option<String>,
}

async fn book_meeting(State(shop): State<Shop>, Json(new): Json<NewMeeting>) -> ApiResult<Meeting> {
    // A local time that a daylight saving transition skips or repeats is rejected.
    let starts_at = TimeZone::get(&new.zone)?.to_ambiguous_timestamp(new.date.to_datetime(new.time)).unambiguous()?;
    if starts_at < Timestamp::now() {
        return Err(ApiError::invalid_input("the meeting would start in the past"));
    }
    let remind_ms = starts_at.checked_sub(REMINDER_LEAD_TIME)?.as_millisecond();
    let insert = sqlx::query("INSERT INTO meetings (title, zone, starts_ms, remind_ms) VALUES (?, ?, ?, ?)");
    let insert = insert.bind(new.title).bind(new.zone).bind(starts_at.as_millisecond()).bind(remind_ms);
    let id = insert.execute(&shop.db).await?.last_insert_rowid();

    let remind_at = Timestamp::from_millisecond(remind_ms)?;
    shop.reminders.schedule_or_log(Timer::at(format!("{KEY_PREFIX}{id}"), SystemTime::try_from(remind_at)?)).await;
    Ok(Json(Meeting { id, remind_at, reminder: None }))
}

async fn get_meeting(State(shop): State<Shop>, Path(id): Path<i64>) -> ApiResult<Meeting> {
    let select = sqlx::query_as("SELECT remind_ms, reminder FROM meetings WHERE id = ?");
    let (remind_ms, reminder) = select.bind(id).fetch_one(&shop.db).await?;
    Ok(Json(Meeting { id, remind_at: Timestamp::from_millisecond(remind_ms)?, reminder }))
}

async fn cancel_meeting(State(shop): State<Shop>, Path(id): Path<i64>) -> ApiResult<Meeting> {
    let meeting = get_meeting(State(shop.clone()), Path(id)).await?;
    sqlx::query("DELETE FROM meetings WHERE id = ?").bind(id).execute(&shop.db).await?;
    shop.reminders.cancel_or_log(&format!("{KEY_PREFIX}{id}")).await;
    Ok(meeting)
}

/// Stores the message in the row, for a mailer to send. Idempotent: a second run changes nothing.
pub async fn store_reminder(db: SqlitePool, expired: Expired) -> HandlerResult {
    let id: i64 = expired.key.trim_start_matches(KEY_PREFIX).parse().map_err(HandlerError::fatal)?;
    let select = sqlx::query_as("SELECT title, zone, starts_ms FROM meetings WHERE id = ? AND reminder IS NULL");
    let meeting: Option<(String, String, i64)> = select.bind(id).fetch_optional(&db).await?;
    let Some((title, zone, starts_ms)) = meeting else { return Ok(()) };

    let starts_at = Timestamp::from_millisecond(starts_ms)?.in_tz(&zone)?;
    let reminder = format!("{title} starts at {} ({zone})", starts_at.strftime("%H:%M"));
    let update = "UPDATE meetings SET reminder = ? WHERE id = ? AND reminder IS NULL";
    sqlx::query(update).bind(&reminder).bind(id).execute(&db).await?;
    tracing::info!(?reminder, "reminded");
    Ok(())
}

pub fn build_sweep_source(db: SqlitePool) -> impl SweepSource {
    let query = "SELECT id, remind_ms FROM meetings
                WHERE reminder IS NULL AND starts_ms > unixepoch() * 1000 AND id > ? ORDER BY id LIMIT 1000";
    SqlSource::new(db, query, 0_i64).key_prefix(KEY_PREFIX)
}
