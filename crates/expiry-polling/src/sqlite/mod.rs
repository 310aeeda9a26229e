//! SQLite. It has a single writer, so a write transaction locks every row. It has no notifications, so workers poll
//! frequently.

mod driver;
mod file;
mod statements;

use std::str::FromStr;
use std::time::{Duration, SystemTime};

use expiry_core::backend::{Batching, StoreUrl, async_trait, decode_url_part};
use expiry_core::{Error, Finding, Result};
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{Row, Sqlite};

use self::file::{FileIdentity, is_special_name};
use crate::connector::Endpoint;
use crate::dialect::{Dialect, NewTimer, ReadQuery, Removal, WriteQuery, match_found_keys};
use crate::driver::{Statement, Value};
use crate::row::{RUNNING, join_with_commas};
use crate::schema::Scripts;
use crate::session::Session;

#[async_trait]
impl Dialect for Sqlite {
    type ClaimState = ();

    const POLL_INTERVAL: Duration = Duration::from_millis(50);
    const BATCHING: Batching = Batching { max_writes: 1000, max_bytes: 4 << 20, max_in_flight: 1, overlap_at: 1000 };
    const SCRIPTS: Scripts = crate::schema::SQLITE;
    const TABLE_BY_KEY: &str = "expiry_timers INDEXED BY expiry_timers_key";
    const TABLE_BY_TIME: &str = "expiry_timers INDEXED BY expiry_timers_due";

    fn build_read_sql(queue: i32, query: ReadQuery<'_>) -> String {
        statements::build_read_sql(queue, query)
    }

    fn build_write_sql(_shared: &Self::Shared, queue: i32, query: WriteQuery<'_>) -> String {
        statements::build_write_sql(queue, query)
    }

    fn parse_url(url: &mut StoreUrl, create: bool) -> Result<Endpoint<Self>> {
        let mode = url.take("mode")?.unwrap_or(OpenMode::Create);
        let mode = if create { mode } else { OpenMode::Existing };
        url.reject_unknown_options()?;
        let path = decode_url_part(url.location())?;
        if is_special_name(&path) {
            return Err(Error::invalid_input(
                "the SQLite URL must name a file, as in sqlite://expiry.db; for timers in memory use wheel://",
            ));
        }
        let options = SqliteConnectOptions::new().filename(&path).create_if_missing(mode == OpenMode::Create);
        let mut endpoint = Endpoint::new(options);
        endpoint.required_file = (mode == OpenMode::Existing).then_some(path);
        Ok(endpoint)
    }

    async fn initialize_database(session: &mut Session<'_, Self>) -> sqlx::Result<bool> {
        let database = session.database;
        let rows =
            session.read_rows("SELECT file FROM pragma_database_list WHERE name = 'main' AND file <> ''").await?;
        // A path that is not UTF-8, or that belongs to a custom VFS, is not monitored.
        let path = rows.first().and_then(|row| row.try_get::<String, _>(0).ok());
        if let Some(identity) = path.and_then(|path| FileIdentity::read(path.into()).ok()) {
            database.shared.get_or_init(|| identity);
        }
        let may_change_file = database.settings.create || database.settings.migrate;
        Ok(run_pragma(session, if may_change_file { "journal_mode = WAL" } else { "journal_mode" }).await? != "memory")
    }

    async fn diagnose(session: &mut Session<'_, Self>) -> sqlx::Result<Vec<Finding>> {
        let journal = match run_pragma(session, "journal_mode").await?.as_str() {
            "wal" => Finding::ok("journal", "the database is in WAL mode"),
            "memory" => Finding::problem("journal", "the database is in memory", "keep it in a file"),
            mode => Finding::warning("journal", format!("the journal mode is {mode}"), "set journal_mode to WAL"),
        };
        let durability = match run_pragma(session, "synchronous").await?.as_str() {
            "2" | "3" => Finding::ok("durability", "every commit is flushed to disk"),
            _ => Finding::warning(
                "durability",
                "the pool's connections can lose commits on power loss",
                "open the pool with synchronous = FULL",
            ),
        };
        Ok(vec![journal, durability])
    }

    async fn insert_timers(session: &mut Session<'_, Self>, timers: &[NewTimer<'_>]) -> sqlx::Result<Vec<bool>> {
        let now = SystemTime::now();
        let values = timers.iter().flat_map(|timer| {
            let due = timer.deadline.resolve_time(|| now).0 as i64;
            [Value::Bytes(Some(timer.key)), Value::Int(Some(due)), Value::Bytes(Some(timer.payload))]
        });
        let rows = join_with_commas(std::iter::repeat_n(format!("({}, ?, ?, ?)", session.queue), timers.len()));
        let sql = format!("INSERT INTO expiry_timers (queue, timer_key, due, payload) VALUES {rows}");
        // Most keys are new, and each returned row costs a message between threads, so try without `RETURNING` first.
        match fetch_returned_keys(session, sql.clone(), values.clone().collect(), timers.len()).await {
            Err(sqlx::Error::Database(error)) if error.is_unique_violation() => {}
            result => return result.map(|_| vec![true; timers.len()]),
        }
        let sql = sql + " ON CONFLICT DO NOTHING RETURNING timer_key";
        let inserted = fetch_returned_keys(session, sql, values.collect(), timers.len()).await?;
        Ok(match_found_keys(timers.iter().map(|timer| timer.key), &inserted))
    }

    async fn remove_timers(session: &mut Session<'_, Self>, removals: &[Removal<'_>]) -> sqlx::Result<Vec<bool>> {
        let values = removals.iter().flat_map(|removal| [Value::Bytes(Some(removal.key)), Value::Int(removal.token)]);
        let (table, queue) = (Self::TABLE_BY_KEY, session.queue);
        let rows = join_with_commas(std::iter::repeat_n("(?, ?)", removals.len()));
        let sql = format!(
            "DELETE FROM expiry_timers WHERE rowid IN (
                SELECT expiry_timers.rowid FROM (VALUES {rows}) CROSS JOIN {table}
                WHERE queue = {queue} AND timer_key = column1 AND CASE
                    WHEN column2 IS NULL THEN state IS NULL AND attempts IS NULL
                    ELSE state = {RUNNING} AND token = column2 END
            ) RETURNING timer_key"
        );
        let removed = fetch_returned_keys(session, sql, values.collect(), removals.len()).await?;
        Ok(match_found_keys(removals.iter().map(|removal| removal.key), &removed))
    }
}

async fn fetch_returned_keys(
    session: &mut Session<'_, Sqlite>,
    sql: String,
    values: Vec<Value<'_>>,
    row_count: usize,
) -> sqlx::Result<Vec<Vec<u8>>> {
    // Small and full batches recur. Other sizes would only fill the statement cache.
    let is_reused = row_count <= 64 || row_count == Sqlite::BATCHING.max_writes;
    session.run_autocommit(&Statement { sql, values, is_reused }).await?.iter().map(|row| row.try_get(0)).collect()
}

async fn run_pragma(session: &mut Session<'_, Sqlite>, pragma: &str) -> sqlx::Result<String> {
    session.read_rows(format!("PRAGMA {pragma}")).await?.first().ok_or(sqlx::Error::RowNotFound)?.try_get_unchecked(0)
}

#[derive(PartialEq, Eq)]
enum OpenMode {
    Create,
    Existing,
}

impl FromStr for OpenMode {
    type Err = &'static str;

    fn from_str(mode: &str) -> Result<Self, Self::Err> {
        match mode {
            "rwc" => Ok(Self::Create),
            "rw" => Ok(Self::Existing),
            _ => Err("expected rwc (create the file if it is missing) or rw (do not)"),
        }
    }
}
