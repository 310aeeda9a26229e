//! The connection layer of each database: running statements, decoding rows and classifying errors.

use std::time::Duration;

use expiry_core::Result;
use expiry_core::backend::{async_trait, format_error_chain};
use futures_util::future::BoxFuture;
use sqlx::error::DatabaseError;

pub type ConnectOptions<D> = <<D as sqlx::Database>::Connection as sqlx::Connection>::Options;
pub type RowsFuture<'a, D> = BoxFuture<'a, sqlx::Result<Vec<<D as sqlx::Database>::Row>>>;

/// What the connection pool and `Session` need from a database.
#[async_trait]
pub trait Driver: sqlx::Database {
    /// State that all queues of one database share.
    type Shared: Default + Send + Sync;

    /// Whether the database allows only one write transaction at a time.
    const HAS_SINGLE_WRITER: bool = false;
    /// Whether connections log in, so that their options can change while a handle is open.
    const HAS_PASSWORD: bool = true;
    /// Whether the application's calls may use its pool, whose connections do not get
    /// [`set_up_connection`](Self::set_up_connection).
    const USES_APPLICATION_POOL: bool = true;
    /// Two columns: the server's clock in microseconds since 1970, and 1 if the server was demoted to read-only
    /// without closing its connections. `None` if the database uses this process's clock.
    const SERVER_STATE_COLUMNS: Option<&str>;

    /// Builds the statements for a handle whose calls have this `timeout`.
    fn build_session_sql(timeout: Duration) -> SessionSql;

    /// Adapts the options of the application's pool or of a URL for expiry's own connections.
    fn adapt_options(options: ConnectOptions<Self>) -> ConnectOptions<Self> {
        options
    }

    /// The database's address, without credentials.
    fn format_address(options: &ConnectOptions<Self>) -> String;

    fn classify_database_error(error: &dyn DatabaseError) -> ErrorClass;

    /// Whether a field of `error` other than its message can contain a payload.
    fn may_quote_payload(_error: &dyn DatabaseError) -> bool {
        false
    }

    fn run_statement<'a>(connection: &'a mut Self::Connection, statement: &Statement<'_>) -> RowsFuture<'a, Self>;

    fn read_int(row: &Self::Row, column: usize) -> sqlx::Result<Option<i64>>;

    fn read_bytes(row: &Self::Row, column: usize) -> sqlx::Result<Option<Vec<u8>>>;

    /// Fails if the storage that the handle opened no longer exists. It precedes every call, so it must be fast.
    fn check_storage(_shared: &Self::Shared) -> Result<()> {
        Ok(())
    }

    /// Applies the settings that expiry's statements depend on, on one of its own connections. Returns the size of
    /// the largest statement that the server accepts.
    async fn set_up_connection(_connection: &mut Self::Connection, _timeout: Duration) -> sqlx::Result<usize> {
        Ok(usize::MAX)
    }

    /// Counts this role's statements on expiry's tables that have run for at least `min_age`.
    fn build_running_statement_count(_min_age: Duration) -> Option<String> {
        None
    }

    /// Terminates the claims whose commit has waited for a synchronous replica for at least `min_age`, so that their
    /// leases become visible and can be released before they expire.
    async fn terminate_stalled_claims(_connection: &mut Self::Connection, _min_age: Duration) -> sqlx::Result<()> {
        Ok(())
    }
}

/// The statements that surround reads and transactions. Each field is empty or a list of whole statements.
#[derive(Default)]
pub struct SessionSql {
    /// Precedes a read outside a transaction, in the same request.
    pub read_prefix: String,
    /// Follows `read_prefix` if the read counts a whole queue.
    pub count_prefix: &'static str,
    pub begin: String,
    /// Begins a transaction that blocks migrations in other processes.
    pub begin_migration: &'static str,
    pub before_worker_begin: String,
    pub before_worker_commit: String,
}

/// SQL and its bound values. Without values it may be several statements, which then take one round trip.
///
/// A payload is always a bound value, since drivers and servers log the text of statements.
#[derive(Default)]
pub struct Statement<'a> {
    pub sql: String,
    pub values: Vec<Value<'a>>,
    /// Whether the same text is sent often enough to stay prepared.
    pub is_reused: bool,
}

impl Statement<'_> {
    pub fn new(sql: impl Into<String>) -> Self {
        Self { sql: sql.into(), ..Self::default() }
    }

    /// Adds `next` to the same request. Neither may have bound values.
    pub fn append_statement(&mut self, next: Self) {
        debug_assert!(self.values.is_empty() && next.values.is_empty());
        self.sql += &next.sql;
    }
}

#[derive(Clone, Copy)]
pub enum Value<'a> {
    Int(Option<i64>),
    Bytes(Option<&'a [u8]>),
}

#[derive(Debug, thiserror::Error)]
#[error("the server is read-only")]
pub struct ReadOnlyServer;

/// The class of a database error. Where a variant has text, it says how to fix the cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorClass {
    /// A row is locked, or the transaction was aborted by a deadlock or a serialization failure.
    Locked,
    /// The whole database is locked; the same statement can be sent again.
    Busy,
    /// The statement failed, and a retry may succeed.
    Transient,
    /// The statement fails until the cause is fixed.
    Permanent(&'static str),
    /// The server refused the login, or the role lacks a privilege.
    AccessDenied(&'static str),
    /// The server has no connection left for this role.
    ConnectionLimit,
    /// The server is a replica or was demoted.
    ReadOnly,
    /// A file could not be opened. The fix applies if no connection has ever opened it.
    CannotOpen(&'static str),
    /// The connection or the server failed, so the statement may have taken effect.
    Interrupted,
}

pub const LOGIN_REFUSED: ErrorClass = ErrorClass::AccessDenied("check the URL's user, password and database");
pub const SCHEMA_INCOMPLETE: ErrorClass = ErrorClass::Permanent(
    "part of expiry's schema is missing; run `expiry migrate`, or the SQL that `expiry schema` prints",
);

pub fn classify_error<D: Driver>(error: &sqlx::Error) -> ErrorClass {
    match error {
        sqlx::Error::Database(error) => D::classify_database_error(&**error),
        sqlx::Error::AnyDriverError(cause) if cause.is::<ReadOnlyServer>() => ErrorClass::ReadOnly,
        sqlx::Error::Configuration(_) => ErrorClass::Permanent("check the URL"),
        sqlx::Error::Tls(_) if cfg!(feature = "tls") => ErrorClass::AccessDenied("check the URL's TLS options"),
        sqlx::Error::Tls(_) => ErrorClass::Permanent("enable the `tls` feature"),
        sqlx::Error::PoolClosed => ErrorClass::Permanent("the application closed its pool"),
        _ => ErrorClass::Interrupted,
    }
}

pub fn is_timeout(error: &sqlx::Error) -> bool {
    match error {
        sqlx::Error::PoolTimedOut => true,
        sqlx::Error::Io(cause) => cause.kind() == std::io::ErrorKind::TimedOut,
        // PostgreSQL has one SQLSTATE for `statement_timeout` and `pg_cancel_backend`.
        sqlx::Error::Database(cause) => {
            cause.code().is_some_and(|code| code == "57014") && !cause.message().contains("user request")
        }
        _ => false,
    }
}

/// Whether `error` can be an error's source: neither its `Display` nor its `Debug` text has a password or a payload.
pub fn is_safe_source<D: Driver>(error: &sqlx::Error) -> bool {
    use sqlx::Error::{AnyDriverError, Database, Io, PoolClosed, PoolTimedOut, RowNotFound, Tls, WorkerCrashed};
    match error {
        Database(cause) => !D::may_quote_payload(&**cause),
        Io(_) | Tls(_) | AnyDriverError(_) | PoolTimedOut | PoolClosed | RowNotFound | WorkerCrashed => true,
        // The other variants can quote a URL, a column's value or a protocol message.
        _ => false,
    }
}

pub fn describe_cause(error: &sqlx::Error) -> String {
    match error {
        // Only the message: the other fields of a server's error can quote the row, including its payload.
        sqlx::Error::Database(cause) => cause.message().to_owned(),
        sqlx::Error::AnyDriverError(cause) => cause.to_string(),
        _ => format_error_chain(error),
    }
}

/// The methods of [`Driver`] that are identical for every database, but cannot be generic because of sqlx's bounds.
macro_rules! driver_methods {
    () => {
        fn run_statement<'a>(
            connection: &'a mut Self::Connection,
            statement: &$crate::driver::Statement<'_>,
        ) -> $crate::driver::RowsFuture<'a, Self> {
            use $crate::driver::Value;
            let sql = sqlx::AssertSqlSafe(statement.sql.as_str());
            if statement.values.is_empty() {
                return sqlx::Executor::fetch_all(connection, sqlx::raw_sql(sql));
            }
            let query = sqlx::query(sql).persistent(statement.is_reused);
            let query = statement.values.iter().fold(query, |query, value| match *value {
                Value::Int(int) => query.bind(int),
                Value::Bytes(bytes) => query.bind(bytes),
            });
            sqlx::Executor::fetch_all(connection, query)
        }

        fn read_int(row: &Self::Row, column: usize) -> sqlx::Result<Option<i64>> {
            sqlx::Row::try_get_unchecked(row, column)
        }
    };
}
pub(crate) use driver_methods;
