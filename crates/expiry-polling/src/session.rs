//! One call's use of one connection.
//!
//! An interrupted call has an unknown outcome exactly if it has sent something that commits. So the connection is
//! private, and a [`Statement`] can be sent in only two ways, which both record that: in a [`Transaction`], or as an
//! autocommit. The `read*` methods take plain text instead, and are for SQL that changes no row.

use std::ops::{Deref, DerefMut};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use expiry_core::Error;
use expiry_core::backend::{CallDeadline, Caller, Millis, WriteError};
use tokio::sync::MutexGuard;
use tokio::time::{Instant, sleep, timeout_at};

use crate::database::Database;
use crate::driver::{Driver, ErrorClass, ReadOnlyServer, Statement, classify_error};
use crate::pool::Checkout;
use crate::row::MAX_ROW_BYTES;

enum SessionConnection<'a, D: Driver> {
    Pooled(Checkout<'a, D>),
    /// The connection of the application's transaction.
    Joined(&'a mut D::Connection),
}

pub struct Session<'a, D: Driver> {
    pub database: &'a Database<D>,
    pub queue: i32,
    /// The earliest time at which a timer that this session wrote can be claimed.
    pub earliest_due: Option<Millis>,
    /// A comment that identifies the commit in the server's list of running statements.
    pub commit_tag: &'static str,
    caller: Caller,
    connection: SessionConnection<'a, D>,
    /// When to stop waiting for a busy database, so that the call reports that cause before it times out.
    acquire_deadline: Instant,
    writer_guard: Option<MutexGuard<'a, ()>>,
    in_transaction: bool,
    may_have_committed: bool,
    /// As of the last read of the server's clock.
    is_read_only: bool,
}

impl<'a, D: Driver> Session<'a, D> {
    /// Checks out a connection from `caller`'s quota.
    pub async fn open(
        database: &'a Database<D>,
        caller: Caller,
        queue: i32,
        deadline: CallDeadline,
    ) -> Result<Self, Error> {
        let checkout = database.check_out(caller, deadline).await?;
        let acquire_deadline = deadline.shorten_for_step().expires_at();
        Ok(Self::new(database, caller, queue, SessionConnection::Pooled(checkout), acquire_deadline))
    }

    /// Uses the application's open `transaction`, which this session never commits.
    pub fn join_transaction(
        database: &'a Database<D>,
        transaction: &'a mut D::Connection,
        queue: i32,
    ) -> Result<Self, Error> {
        D::check_storage(&database.shared)?;
        // The application's connection has its own busy timeout.
        Ok(Self::new(database, Caller::Application, queue, SessionConnection::Joined(transaction), Instant::now()))
    }

    fn new(
        database: &'a Database<D>,
        caller: Caller,
        queue: i32,
        connection: SessionConnection<'a, D>,
        acquire_deadline: Instant,
    ) -> Self {
        Self {
            database,
            queue,
            earliest_due: None,
            commit_tag: "/* expiry_write */",
            caller,
            connection,
            acquire_deadline,
            writer_guard: None,
            in_transaction: false,
            may_have_committed: false,
            is_read_only: false,
        }
    }

    pub fn is_joined(&self) -> bool {
        matches!(self.connection, SessionConnection::Joined(_))
    }

    /// A timer that is due within this many milliseconds needs a notification, since the next poll may be too late.
    pub fn notify_horizon_millis(&self) -> i64 {
        // The application's commit may be several seconds later.
        let margin = if self.is_joined() { 5000 } else { 0 };
        self.database.settings.poll_interval.as_millis() as i64 + margin
    }

    /// Maximum number of rows that one statement can list or update, excluding their payloads.
    pub fn max_rows_per_statement(&self) -> usize {
        (self.database.connections.max_statement_bytes() / MAX_ROW_BYTES).max(1)
    }

    pub async fn read_rows(&mut self, sql: impl Into<String>) -> sqlx::Result<Vec<D::Row>> {
        let statement = Statement::new(sql);
        let is_write = |sql: &str| matches!(sql.split_whitespace().next(), Some("INSERT" | "UPDATE" | "DELETE"));
        debug_assert!(
            self.in_transaction || self.is_joined() || !statement.sql.split(';').any(is_write),
            "a write needs `run_autocommit` or a transaction"
        );
        self.send_statement(&statement).await
    }

    /// Returns the first column of the first row.
    pub async fn read_int(&mut self, sql: impl Into<String>) -> sqlx::Result<Option<i64>> {
        self.read_rows(sql).await?.first().map_or(Ok(None), |row| D::read_int(row, 0))
    }

    /// Runs `sql`, which is empty or ends with `;`, and then reads the clock in the same round trip.
    pub async fn read_with_clock(&mut self, sql: String) -> sqlx::Result<(Vec<D::Row>, SystemTime)> {
        let Some(columns) = D::SERVER_STATE_COLUMNS else {
            let rows = if sql.is_empty() { Vec::new() } else { self.read_rows(sql).await? };
            return Ok((rows, SystemTime::now()));
        };
        let mut rows = self.read_rows(format!("{sql} SELECT {columns}")).await?;
        let now = self.decode_server_state(&rows.pop().ok_or(sqlx::Error::RowNotFound)?, 0)?;
        Ok((rows, now))
    }

    /// Decodes [`Driver::SERVER_STATE_COLUMNS`], which start at `column`, and returns the time.
    pub fn decode_server_state(&mut self, row: &D::Row, column: usize) -> sqlx::Result<SystemTime> {
        self.is_read_only = D::read_int(row, column + 1)? == Some(1);
        Ok(decode_clock(D::read_int(row, column)?))
    }

    /// Fails on a demoted server, which accepts a privileged user's writes and never shows a worker new timers.
    pub fn check_writable(&self) -> sqlx::Result<()> {
        (!self.is_read_only || self.is_joined()).ok_or_else(|| sqlx::Error::AnyDriverError(ReadOnlyServer.into()))
    }

    /// Begins a transaction, or continues the application's. `BEGIN`, `first` and a read of the clock take one round
    /// trip. Returns the transaction, the rows of `first` and the time.
    pub async fn begin_transaction(
        &mut self,
        first: Statement<'_>,
    ) -> sqlx::Result<(Transaction<'_, 'a, D>, Vec<D::Row>, SystemTime)> {
        let mut request = Statement::default();
        if !self.is_joined() && !self.in_transaction {
            self.lock_writer().await;
            self.in_transaction = true;
            if self.caller == Caller::Worker {
                request.sql += &self.database.sql.before_worker_begin;
            }
            request.sql += &self.database.sql.begin;
        }
        request.append_statement(first);
        let mut transaction = Transaction(self);
        let (rows, now) = transaction.run_with_clock(request).await?;
        Ok((transaction, rows, now))
    }

    /// Begins a transaction that holds the migration lock.
    pub async fn begin_migration(&mut self) -> sqlx::Result<Transaction<'_, 'a, D>> {
        self.in_transaction = true;
        self.send_statement(&Statement::new(self.database.sql.begin_migration)).await?;
        Ok(Transaction(self))
    }

    /// Returns the connection, for a statement that commits by itself unless the session has joined a transaction.
    pub async fn start_autocommit(&mut self) -> &mut D::Connection {
        if !self.is_joined() {
            self.lock_writer().await;
            self.may_have_committed = true;
        }
        self.get_connection()
    }

    /// Runs `statement`, which commits by itself unless the session has joined a transaction.
    pub async fn run_autocommit(&mut self, statement: &Statement<'_>) -> sqlx::Result<Vec<D::Row>> {
        self.start_autocommit().await;
        self.send_statement(statement).await
    }

    fn get_connection(&mut self) -> &mut D::Connection {
        match &mut self.connection {
            SessionConnection::Pooled(checkout) => checkout.connection.as_mut(),
            SessionConnection::Joined(connection) => connection,
        }
    }

    async fn send_statement(&mut self, statement: &Statement<'_>) -> sqlx::Result<Vec<D::Row>> {
        loop {
            match D::run_statement(self.get_connection(), statement).await {
                Err(error)
                    if classify_error::<D>(&error) == ErrorClass::Busy && Instant::now() < self.acquire_deadline =>
                {
                    sleep(Duration::from_millis(1)).await;
                }
                result => return result,
            }
        }
    }

    /// Serializes this process's writers, which is fairer and faster than each polling the database's write lock.
    async fn lock_writer(&mut self) {
        if D::HAS_SINGLE_WRITER && self.writer_guard.is_none() {
            self.writer_guard = timeout_at(self.acquire_deadline, self.database.writer.lock()).await.ok();
        }
    }

    /// Returns the connection to the pool if it is reusable, and converts the error in `result`.
    pub async fn finish_call<T>(mut self, result: sqlx::Result<T>) -> Result<T, Error> {
        debug_assert!(result.is_err() || !self.in_transaction, "a transaction was dropped without a commit");
        let error_class = result.as_ref().err().map(classify_error::<D>);
        let is_reusable = match error_class {
            None => !self.in_transaction,
            Some(ErrorClass::Locked) => {
                !self.in_transaction || self.send_statement(&Statement::new("ROLLBACK")).await.is_ok()
            }
            Some(_) => false,
        };
        if let SessionConnection::Pooled(Checkout { connection, mut permit }) = self.connection {
            let idle_connections = &self.database.connections.idle;
            permit.has_statement_ended = error_class != Some(ErrorClass::Interrupted);
            if self.is_read_only || matches!(error_class, Some(ErrorClass::Interrupted | ErrorClass::ReadOnly)) {
                // The idle connections are probably connected to the same failed or demoted server.
                idle_connections.drain();
            } else if is_reusable {
                connection.return_to_pool(idle_connections);
            }
        }
        result.map_err(|error| self.database.convert_error(error, self.may_have_committed))
    }

    /// Like [`finish_call`](Self::finish_call), for a call that is retried after a lock conflict.
    pub async fn finish_attempt<T>(self, result: sqlx::Result<T>) -> Result<T, WriteError> {
        let is_locked = result.as_ref().is_err_and(|error| classify_error::<D>(error) == ErrorClass::Locked);
        self.finish_call(result).await.map_err(|error| if is_locked { WriteError::Locked } else { error.into() })
    }
}

#[cfg(feature = "postgres")]
impl Session<'_, sqlx::Postgres> {
    /// Like [`read_rows`](Self::read_rows), but prepares `sql` and decodes each row as a tuple.
    pub async fn read_tuples<T>(&mut self, sql: impl Into<String>) -> sqlx::Result<Vec<T>>
    where
        T: for<'r> sqlx::FromRow<'r, sqlx::postgres::PgRow> + Send + Unpin,
    {
        sqlx::query_as(sqlx::AssertSqlSafe(sql.into())).fetch_all(self.get_connection()).await
    }

    /// Like [`read_tuples`](Self::read_tuples), for a statement that returns exactly one row.
    pub async fn read_tuple<T>(&mut self, sql: impl Into<String>) -> sqlx::Result<T>
    where
        T: for<'r> sqlx::FromRow<'r, sqlx::postgres::PgRow> + Send + Unpin,
    {
        self.read_tuples(sql).await?.pop().ok_or(sqlx::Error::RowNotFound)
    }
}

/// A transaction whose `BEGIN` has been sent. It dereferences to its session for reads. If it is dropped without
/// [`commit`](Self::commit), finishing the session rolls it back, unless it is the application's.
#[must_use]
pub struct Transaction<'s, 'a, D: Driver>(&'s mut Session<'a, D>);

impl<D: Driver> Transaction<'_, '_, D> {
    pub async fn run_statement(&mut self, statement: &Statement<'_>) -> sqlx::Result<Vec<D::Row>> {
        self.0.send_statement(statement).await
    }

    /// Runs `statement`, which has no bound values, and then reads the clock in the same round trip.
    pub async fn run_with_clock(&mut self, statement: Statement<'_>) -> sqlx::Result<(Vec<D::Row>, SystemTime)> {
        self.0.read_with_clock(statement.sql).await
    }

    /// Runs `last`, which has no bound values and is empty or ends with `;`. Commits in the same round trip, unless
    /// the transaction is the application's.
    pub async fn commit(self, last: Statement<'_>) -> sqlx::Result<Vec<D::Row>> {
        let session = self.0;
        if session.is_joined() {
            return if last.sql.is_empty() { Ok(Vec::new()) } else { session.send_statement(&last).await };
        }
        session.may_have_committed = true;
        let before_commit =
            if session.caller == Caller::Worker { &session.database.sql.before_worker_commit } else { "" };
        // PostgreSQL shows the start of the whole request, and MySQL only the current statement.
        let request = format!("{tag}{}{before_commit}COMMIT {tag}", last.sql, tag = session.commit_tag);
        let rows = session.send_statement(&Statement::new(request)).await?;
        session.in_transaction = false;
        Ok(rows)
    }
}

impl<'a, D: Driver> Deref for Transaction<'_, 'a, D> {
    type Target = Session<'a, D>;

    fn deref(&self) -> &Self::Target {
        self.0
    }
}

impl<D: Driver> DerefMut for Transaction<'_, '_, D> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.0
    }
}

pub fn decode_clock(micros: Option<i64>) -> SystemTime {
    UNIX_EPOCH + Duration::from_micros(micros.unwrap_or(0).max(0) as u64)
}
