//! The timer statements of each database.
//!
//! The general path runs `transition` on locked rows. Where its statements differ in more than an index hint, they are
//! a [`ReadQuery`] or a [`WriteQuery`], and each database's `statements.rs` has their full text. The fast paths handle
//! the most frequent cases, and leave to the general path whatever they do not finish.

use std::collections::HashSet;
use std::time::Duration;

use expiry_core::backend::{Batching, Millis, StoreClaims, StoreUrl, WakeupTimer, async_trait};
use expiry_core::{ClaimRequest, Deadline, Finding, Result, Token};
use sqlx::Pool;

use crate::connector::Endpoint;
use crate::driver::{Driver, Statement};
use crate::row::{CANCELLED, join_with_commas};
use crate::schema::Scripts;
use crate::session::Session;

/// Maximum number of timers that one statement claims.
pub const MAX_CLAIM: usize = 1000;

/// A database that can hold timers: sqlx's `Sqlite`, `Postgres` or `MySql`. It cannot be implemented elsewhere.
pub trait SqlDatabase: Dialect {}

impl<D: Dialect> SqlDatabase for D {}

#[async_trait]
pub trait Dialect: Driver {
    /// State that one queue keeps between claims.
    type ClaimState: Default + Send + Sync;

    const POLL_INTERVAL: Duration;
    const BATCHING: Batching;
    const SCRIPTS: Scripts;
    /// Whether writes notify workers in other processes.
    const HAS_NOTIFICATIONS: bool = false;
    /// The table, with a hint for the index on keys.
    const TABLE_BY_KEY: &str = "expiry_timers";
    /// The table, with a hint for the index on state and time.
    const TABLE_BY_TIME: &str = "expiry_timers";
    /// Whether that index orders rows with equal `due` by key.
    const TIME_INDEX_HAS_KEYS: bool = false;

    /// The table, to be read only for `queue`'s rows that match `states`, which must exclude pending timers.
    fn format_table_by_state(_queue: i32, _states: &str) -> String {
        Self::TABLE_BY_TIME.to_owned()
    }

    /// Formats `bytes` as a literal. It is hexadecimal, so no input needs escaping.
    fn format_bytes(bytes: &[u8]) -> String {
        format!("x'{}'", hex::encode(bytes))
    }

    /// Returns one statement without a final `;`, or an empty string if `query` does not apply to this database.
    fn build_read_sql(queue: i32, query: ReadQuery<'_>) -> String;

    /// Returns an empty string if `query` does not apply to this database. Every statement except `Upsert`, which has
    /// bound values, ends with `;` so that it can share a request.
    fn build_write_sql(shared: &Self::Shared, queue: i32, query: WriteQuery<'_>) -> String;

    /// Removes this database's own options from `url`, and fails if any other remains. Unless `create` is true, the
    /// endpoint creates no file.
    fn parse_url(url: &mut StoreUrl, create: bool) -> Result<Endpoint<Self>>;

    /// Finds a setting of the tables that would make calls return wrong results. The tables may not exist yet.
    async fn find_unsupported_setting(_session: &mut Session<'_, Self>) -> sqlx::Result<Option<UnsupportedSetting>> {
        Ok(None)
    }

    /// The number of the last migration before the first one whose objects are missing, as after a partial restore.
    async fn read_intact_version(_session: &mut Session<'_, Self>) -> sqlx::Result<u32> {
        Ok(u32::MAX)
    }

    /// Runs once when a handle opens, after migrations. Returns whether commits survive `kill -9`.
    async fn initialize_database(session: &mut Session<'_, Self>) -> sqlx::Result<bool>;

    async fn diagnose(session: &mut Session<'_, Self>) -> sqlx::Result<Vec<Finding>>;

    /// A fast path that inserts timers whose keys do not exist. Returns for each timer whether it was inserted.
    async fn insert_timers(session: &mut Session<'_, Self>, timers: &[NewTimer<'_>]) -> sqlx::Result<Vec<bool>>;

    /// A fast path that deletes timers. Returns for each [`Removal`] whether its timer was deleted.
    async fn remove_timers(_session: &mut Session<'_, Self>, removals: &[Removal<'_>]) -> sqlx::Result<Vec<bool>> {
        Ok(vec![false; removals.len()])
    }

    /// A fast path that claims timers. Returns `None` if the general path must make the whole claim.
    async fn claim_timers(
        _session: &mut Session<'_, Self>,
        _state: &Self::ClaimState,
        _request: ClaimRequest,
        _token: Token,
    ) -> sqlx::Result<Option<StoreClaims>> {
        Ok(None)
    }

    /// Notifies `wakeup_timer` of each [`WriteQuery::Notify`] for `queue`.
    async fn watch_queue(
        _shared: &Self::Shared,
        _state: &Self::ClaimState,
        _pool: &Pool<Self>,
        _queue: i32,
        _wakeup_timer: WakeupTimer,
    ) {
    }
}

/// A statement that changes nothing.
pub enum ReadQuery<'a> {
    /// Counts the tables with this name.
    CountTables { name: &'a str },
    /// Selects `COLUMNS` of the rows with these keys, and reads no other row.
    SelectRows { keys: &'a [&'a [u8]] },
    /// Counts this role's commits that have waited for a synchronous replica for at least `min_age`.
    CountStalledCommits { min_age: Duration },
}

/// A statement that locks or changes rows. One with `keys` reads and locks no other row.
pub enum WriteQuery<'a> {
    /// Inserts a queue unless its `id` or `name` exists.
    InsertQueue {
        id: i32,
        name: &'a [u8],
    },
    /// Locks rows in the order of the sorted `keys`, and selects them without payloads. On a lock conflict it fails
    /// within tens of milliseconds.
    LockRows {
        keys: &'a [&'a [u8]],
    },
    /// Like `LockRows`, but first inserts a placeholder row for each missing key, and waits for locks as long as the
    /// transaction allows.
    InsertAndLockRows {
        keys: &'a [&'a [u8]],
    },
    /// Locks and selects the earliest rows that match `states` and are due by `due_by`, skipping locked rows.
    LockDueRows {
        columns: &'a str,
        states: &'a str,
        due_by: Millis,
        limit: usize,
    },
    /// Applies `transition::claim_record` to locked, pending timers.
    Lease {
        keys: &'a [&'a [u8]],
        token: i64,
        until: Millis,
    },
    /// Sets `columns` of locked rows. Each of `rows` has the literals of `COLUMNS` except `last_error` and `payload`,
    /// which are bound values. An upsert is the only multi-row update that all three databases support.
    Upsert {
        rows: &'a [String],
        columns: &'a [&'a str],
    },
    Delete {
        keys: &'a [&'a [u8]],
    },
    /// Notifies other processes of a timer that is due soon.
    Notify {
        due: Millis,
    },
    /// Lets the transaction commit without waiting for a synchronous replica.
    SkipReplicaWait,
}

impl<D: Dialect> Session<'_, D> {
    /// The result is a [`Statement`], which a session runs only in a transaction or as an autocommit.
    pub fn build_write(&self, query: WriteQuery<'_>) -> Statement<'static> {
        Statement::new(D::build_write_sql(&self.database.shared, self.queue, query))
    }
}

/// Formats `keys` as a list of literals.
pub fn format_keys<D: Dialect>(keys: &[&[u8]]) -> String {
    join_with_commas(keys.iter().map(|key| D::format_bytes(key)))
}

/// Formats a placeholder row `(queue, timer_key, due, state, payload)` for each of `keys`.
pub fn format_placeholder_rows<D: Dialect>(queue: i32, keys: &[&[u8]]) -> String {
    let payload = D::format_bytes(b"");
    join_with_commas(keys.iter().map(|key| format!("({queue}, {}, 0, {CANCELLED}, {payload})", D::format_bytes(key))))
}

/// Returns for each of `keys` whether it is in `found`, which must be a subset of them.
pub fn match_found_keys<'k>(keys: impl ExactSizeIterator<Item = &'k [u8]>, found: &[Vec<u8>]) -> Vec<bool> {
    if found.is_empty() || found.len() == keys.len() {
        return vec![!found.is_empty(); keys.len()];
    }
    let found: HashSet<_> = found.iter().map(Vec::as_slice).collect();
    keys.map(|key| found.contains(key)).collect()
}

pub struct UnsupportedSetting {
    pub description: String,
    pub fix: &'static str,
}

/// A timer without a history.
pub struct NewTimer<'a> {
    pub key: &'a [u8],
    pub deadline: Deadline,
    pub payload: &'a [u8],
}

/// A timer to delete if it runs under `token` or, without one, if it was never claimed.
pub struct Removal<'a> {
    pub key: &'a [u8],
    pub token: Option<i64>,
}
