use std::fmt::{self, Display};
use std::str::FromStr;

use expiry_core::backend::{Millis, async_trait};
use expiry_core::{Deadline, Key, SourceError, SweepSource, Timer};
use sqlx::{ColumnIndex, Database, Decode, Encode, Executor, IntoArguments, Pool, Row, SqlSafeStr, SqlStr, Type};

/// A [`SweepSource`] that pages through the application's own table with one query.
///
/// The query takes the last id of the previous page as its only parameter, and returns the next rows ordered by id: the
/// id, the deadline as a `BIGINT` of milliseconds since 1970 and, optionally, a payload as bytes.
///
/// ```no_run
/// # #[cfg(feature = "sqlite")]
/// # fn source(pool: sqlx::SqlitePool) -> impl expiry_core::SweepSource {
/// let unpaid = "SELECT id, pay_by_ms FROM orders WHERE status = 'unpaid' AND id > ? ORDER BY id LIMIT 1000";
/// expiry_polling::SqlSource::new(pool, unpaid, 0_i64).key_prefix("order:")
/// # }
/// ```
pub struct SqlSource<DB: Database, Id> {
    pool: Pool<DB>,
    query: SqlStr,
    start: Id,
    prefix: String,
}

impl<DB: Database, Id> SqlSource<DB, Id> {
    /// A source whose first page comes after `start`, a value below every id and of their type.
    pub fn new(pool: Pool<DB>, query: impl SqlSafeStr, start: Id) -> Self {
        Self { pool, query: query.into_sql_str(), start, prefix: String::new() }
    }

    /// The prefix of the id in a timer's key; empty by default.
    #[must_use]
    pub fn key_prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = prefix.into();
        self
    }
}

#[async_trait]
impl<DB, Id> SweepSource for SqlSource<DB, Id>
where
    DB: Database<Arguments: IntoArguments<DB>>,
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
    Id: for<'a> Encode<'a, DB> + for<'a> Decode<'a, DB> + Type<DB> + Display + FromStr + Clone + Send + Sync,
    i64: for<'a> Decode<'a, DB> + Type<DB>,
    Vec<u8>: for<'a> Decode<'a, DB> + Type<DB>,
    usize: ColumnIndex<DB::Row>,
{
    async fn page(&self, after: Option<&Key>) -> Result<Vec<Timer>, SourceError> {
        let parse_id = |key: &Key| key.strip_prefix(&self.prefix).and_then(|id| id.parse().ok());
        let after: Id = match after {
            Some(key) => parse_id(key).ok_or_else(|| format!("the key {key:?} does not end with an id"))?,
            None => self.start.clone(),
        };
        let rows = sqlx::query(self.query.clone()).bind(after).fetch_all(&self.pool).await?;
        let read_timer = |row: &DB::Row| -> Result<Timer, SourceError> {
            let key = format!("{}{}", self.prefix, row.try_get::<Id, _>(0)?);
            let describe_error =
                |cause: &dyn Display| format!("the deadline of {key:?} must be milliseconds since 1970: {cause}");
            let deadline = row.try_get::<Option<i64>, _>(1).map_err(|error| describe_error(&error))?;
            let deadline = Millis(deadline.ok_or_else(|| describe_error(&"it is NULL"))?.max(0) as u64);
            let payload = if row.len() > 2 { row.try_get::<Option<Vec<u8>>, _>(2)? } else { None };
            Ok(Timer::new(key, Deadline::At(deadline)).payload(payload.unwrap_or_default()))
        };
        rows.iter().map(read_timer).collect()
    }
}

impl<DB: Database, Id> fmt::Debug for SqlSource<DB, Id> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqlSource").field("query", &self.query.as_str()).finish_non_exhaustive()
    }
}
