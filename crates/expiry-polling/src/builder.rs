use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use expiry_core::backend::{CallDeadline, CommonOptions, check_duration, open_store};
use expiry_core::{Capabilities, MigrationReport, Result, common_option_setters};
use sqlx::Pool;

use crate::connector::Source;
use crate::database::{Database, Settings};
use crate::store::{SqlStore, compute_capabilities};
use crate::{SqlDatabase, SqlScheduler, migration};

const DEFAULT_CONNECTIONS: usize = 6;

/// The settings of a [`SqlScheduler`].
#[must_use]
pub struct SqlBuilder<DB: SqlDatabase> {
    source: Source<DB>,
    common: CommonOptions,
    poll_interval: Duration,
    max_connections: usize,
}

impl<DB: SqlDatabase> SqlScheduler<DB> {
    /// A scheduler whose calls use the application's pool, which it never closes.
    ///
    /// A worker's claims and renewals use a few separate connections with the pool's options, so that handlers cannot
    /// exhaust them. On MySQL every call uses those connections, since it needs a short lock timeout.
    pub fn builder(pool: Pool<DB>) -> SqlBuilder<DB> {
        SqlBuilder::new(Source::Pool(pool), CommonOptions::default(), None)
    }
}

impl<DB: SqlDatabase> SqlBuilder<DB> {
    pub(crate) fn new(source: Source<DB>, common: CommonOptions, max_connections: Option<usize>) -> Self {
        let max_connections = max_connections.unwrap_or(DEFAULT_CONNECTIONS);
        Self { source, common, poll_interval: DB::POLL_INTERVAL, max_connections }
    }

    common_option_setters!();

    /// The maximum interval between an idle worker's polls; by default 50 ms on SQLite, 600 ms on MySQL and 1 s on
    /// PostgreSQL.
    ///
    /// On SQLite and MySQL it bounds the lateness of a timer that another process, or a transaction, schedules with a
    /// delay below `interval`. It does not affect other timers.
    pub fn poll_interval(mut self, interval: Duration) -> Self {
        self.poll_interval = interval;
        self
    }

    /// Connects, and checks or migrates the [`schema`](crate::schema()).
    pub async fn build(self) -> Result<Arc<SqlScheduler<DB>>> {
        let common = self.common.clone();
        let database = Arc::new(self.into_database()?);
        let deadline = CallDeadline::from_timeout(common.timeout);
        let open = SqlStore::open(database.clone(), &common.queue, deadline);
        let store = deadline.limit_read(database.location(), open).await?;
        open_store(store, common).await.map(SqlScheduler::new)
    }

    pub(crate) async fn migrate_schema(self) -> Result<MigrationReport> {
        let database = self.into_database()?;
        let deadline = CallDeadline::from_timeout(database.settings.timeout);
        let report = deadline.limit_read(database.location(), migration::migrate_schema(&database, deadline)).await?;
        database.connections.close_all().await;
        Ok(report)
    }

    /// Checks the options, and returns the capabilities that hold before connecting.
    pub(crate) fn check_options(&self) -> Result<Capabilities> {
        self.common.check_limits()?;
        check_duration("poll interval", self.poll_interval)?;
        Ok(compute_capabilities::<DB>(self.poll_interval, false))
    }

    fn into_database(self) -> Result<Database<DB>> {
        self.check_options()?;
        let Self { source, common: CommonOptions { timeout, create, migrate, .. }, poll_interval, max_connections } =
            self;
        if let Source::Url(endpoint) = &source {
            endpoint.check_required_file()?;
        }
        Ok(Database::new(source, Settings { timeout, poll_interval, max_connections, create, migrate }))
    }
}

impl<DB: SqlDatabase> fmt::Debug for SqlBuilder<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqlBuilder")
            .field("common", &self.common)
            .field("poll_interval", &self.poll_interval)
            .finish_non_exhaustive()
    }
}
