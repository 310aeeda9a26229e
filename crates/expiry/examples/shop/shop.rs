//! The state that requests, workers and sweeps share: the database and the three queues.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use expiry::{ExpiryScheduler, Timer};
use sqlx::SqlitePool;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions};

pub struct Settings {
    pub database: PathBuf,
    pub timers_url: String,
    /// The queues are `PREFIX-orders`, `PREFIX-reminders` and `PREFIX-coupons`.
    pub queue_prefix: String,
    pub pay_within: Duration,
}

#[derive(Clone)]
pub struct Shop {
    pub db: SqlitePool,
    pub timeouts: Queue,
    pub reminders: Queue,
    pub coupons: Queue,
    pub pay_within: Duration,
}

impl Shop {
    pub async fn open(settings: Settings) -> Result<Self> {
        let options = SqliteConnectOptions::new().filename(&settings.database).journal_mode(SqliteJournalMode::Wal);
        // SQLite has one writer, and waiting in the pool is fairer than waiting for its lock.
        let db = SqlitePoolOptions::new().max_connections(1).connect_with(options.create_if_missing(true)).await?;
        sqlx::raw_sql(include_str!("schema.sql")).execute(&db).await?;

        let store = expiry::connect(&settings.timers_url).await?;
        let queue = async |name| store.queue(&format!("{}-{name}", settings.queue_prefix)).await.map(Queue);
        let (timeouts, reminders, coupons) = tokio::try_join!(queue("orders"), queue("reminders"), queue("coupons"))?;
        store.close().await?;
        Ok(Self { db, timeouts, reminders, coupons, pay_within: settings.pay_within })
    }
}

/// A queue that is written after the database commit. The request has succeeded by then, so a failure is only logged.
#[derive(Clone)]
pub struct Queue(pub Arc<dyn ExpiryScheduler>);

impl Queue {
    /// If this fails, the next sweep schedules the timer.
    pub async fn schedule_or_log(&self, timer: Timer) {
        let key = timer.key.clone();
        if let Err(error) = self.0.schedule(timer).await {
            tracing::error!(?key, %error, "cannot schedule a timer");
        }
    }

    /// Cancelling is only cleanup: if the timer fires, its handler changes nothing.
    pub async fn cancel_or_log(&self, key: &str) {
        if self.0.capabilities().keyed
            && let Err(error) = self.0.cancel(key).await
        {
            tracing::warn!(?key, %error, "cannot cancel a timer");
        }
    }
}
