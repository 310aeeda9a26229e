//! MySQL 8 and MariaDB 10.6. Neither has notifications. MySQL has no `RETURNING` and no lock timeout below one second,
//! so rows are locked with `NOWAIT` before they are changed.

mod driver;
mod replication;
mod statements;

use std::sync::atomic::Ordering;
use std::time::Duration;

use expiry_core::backend::{Batching, StoreUrl, async_trait};
use expiry_core::{Finding, Result};
use sqlx::MySql;

use crate::connector::Endpoint;
use crate::dialect::{Dialect, NewTimer, ReadQuery, UnsupportedSetting, WriteQuery};
use crate::driver::{Driver as _, Statement, Value};
use crate::row::join_with_commas;
use crate::schema::Scripts;
use crate::session::Session;

#[async_trait]
impl Dialect for MySql {
    type ClaimState = ();

    const POLL_INTERVAL: Duration = Duration::from_millis(600);
    const BATCHING: Batching = Batching { max_writes: 500, max_bytes: 2 << 20, max_in_flight: 3, overlap_at: 24 };
    const SCRIPTS: Scripts = crate::schema::MYSQL;
    const TABLE_BY_KEY: &str = "expiry_timers FORCE INDEX (PRIMARY)";
    const TABLE_BY_TIME: &str = "expiry_timers FORCE INDEX (expiry_timers_due)";
    const TIME_INDEX_HAS_KEYS: bool = true;

    fn build_read_sql(queue: i32, query: ReadQuery<'_>) -> String {
        statements::build_read_sql(queue, query)
    }

    fn build_write_sql(has_index_hint: &Self::Shared, queue: i32, query: WriteQuery<'_>) -> String {
        statements::build_write_sql(has_index_hint.load(Ordering::Relaxed), queue, query)
    }

    fn parse_url(url: &mut StoreUrl, _create: bool) -> Result<Endpoint<Self>> {
        crate::url::mysql::parse_endpoint(url)
    }

    async fn find_unsupported_setting(session: &mut Session<'_, Self>) -> sqlx::Result<Option<UnsupportedSetting>> {
        let sql = "SELECT engine FROM information_schema.tables \
            WHERE table_schema = database() AND table_name = 'expiry_timers' AND engine <> 'InnoDB'";
        let engine = session.read_rows(sql).await?.first().map_or(Ok(None), |row| Self::read_bytes(row, 0))?;
        Ok(engine.map(|engine| UnsupportedSetting {
            description: format!("expiry_timers uses the {} engine", String::from_utf8_lossy(&engine)),
            fix: "claims need InnoDB's transactions and row locks, so run ALTER TABLE expiry_timers ENGINE = InnoDB",
        }))
    }

    async fn initialize_database(session: &mut Session<'_, Self>) -> sqlx::Result<bool> {
        // Only MySQL 8.0.20 and later execute this comment; MariaDB skips those with MySQL 8's version numbers.
        let has_index_hint = session.read_int("SELECT 0 /*!80020 + 1 */").await? == Some(1);
        session.database.shared.store(has_index_hint, Ordering::Relaxed);
        Ok(session.read_int(SELECT_FLUSH_SETTING).await? != Some(0))
    }

    async fn diagnose(session: &mut Session<'_, Self>) -> sqlx::Result<Vec<Finding>> {
        let fix = "set innodb_flush_log_at_trx_commit to 1";
        let durability = match session.read_int(SELECT_FLUSH_SETTING).await? {
            Some(0) => Finding::problem("durability", "a crash of the server can lose a second of commits", fix),
            Some(2) => Finding::warning("durability", "a power loss can lose a second of commits", fix),
            _ => Finding::ok("durability", "every commit is flushed to disk"),
        };
        let role = match session.read_int("SELECT concat(@@read_only) NOT IN ('0', 'OFF')").await? {
            Some(0) => Finding::ok("role", "the server accepts writes"),
            _ => Finding::problem("role", "the server is read-only", "connect to the primary"),
        };
        Ok(vec![durability, role, replication::check_replication(session).await?])
    }

    async fn insert_timers(session: &mut Session<'_, Self>, timers: &[NewTimer<'_>]) -> sqlx::Result<Vec<bool>> {
        // A failed insert keeps a shared lock, and two transactions that hold one deadlock when both upgrade it.
        if session.is_joined() {
            return Ok(vec![false; timers.len()]);
        }
        let (queue, keys) = (session.queue, timers.iter().map(|timer| timer.key).collect::<Vec<_>>());
        let (table, condition) = statements::build_key_lookup(queue, &keys);
        let select_existing = format!("SELECT timer_key FROM {table} WHERE {condition} FOR UPDATE NOWAIT;");
        let (existing_keys, now) = session.read_with_clock(select_existing).await?;
        session.check_writable()?;
        if !existing_keys.is_empty() {
            return Ok(vec![false; timers.len()]);
        }
        let values = timers.iter().flat_map(|timer| {
            let due = timer.deadline.resolve_time(|| now).0 as i64;
            [
                Value::Int(Some(queue.into())),
                Value::Bytes(Some(timer.key)),
                Value::Int(Some(due)),
                Value::Bytes(Some(timer.payload)),
            ]
        });
        let rows = join_with_commas(std::iter::repeat_n("(?, ?, ?, ?)", timers.len()));
        let sql = format!("INSERT INTO expiry_timers (queue, timer_key, due, payload) VALUES {rows}");
        // The server limits prepared statements across all clients, so only two sizes are kept.
        let is_reused = timers.len() == 1 || timers.len() == Self::BATCHING.max_writes;
        match session.run_autocommit(&Statement { sql, values: values.collect(), is_reused }).await {
            Err(sqlx::Error::Database(error)) if error.is_unique_violation() => Ok(vec![false; timers.len()]),
            result => result.map(|_| vec![true; timers.len()]),
        }
    }
}

const SELECT_FLUSH_SETTING: &str = "SELECT @@innodb_flush_log_at_trx_commit";
