//! Provides connections within the per-caller quotas and the server's connection limit.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use expiry_core::backend::Caller;
use parking_lot::Mutex;
use sqlx::Connection;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

use crate::connector::Connector;
use crate::driver::{Driver, ErrorClass, Statement, classify_error, describe_cause};
use crate::pool::{Checkout, HeldConnection, IdleConnections};
use crate::quota::Quota;

/// Maximum number of connections for the claims, renewals and settlements of all queues.
const WORKER_CONNECTIONS: usize = 6;
/// How long callers share the open connections after the server has refused another.
const RECONNECT_DELAY: Duration = Duration::from_secs(1);
const PROBE_INTERVAL: Duration = Duration::from_millis(100);

pub struct Connections<D: Driver> {
    pub connector: Connector<D>,
    pub idle: IdleConnections<D>,
    /// Notified when the server refuses a connection and no call has one, so the listener must close its own.
    pub connection_needed: Notify,
    timeout: Duration,
    application_quota: Quota,
    worker_quota: Quota,
    last_refusal: Mutex<Option<Refusal>>,
    /// Orders the callers that wait for an idle connection.
    wait_queue: tokio::sync::Mutex<()>,
    has_connected: AtomicBool,
    max_statement_bytes: AtomicUsize,
}

/// The server refused a connection because of a connection limit.
#[derive(Clone)]
struct Refusal {
    message: String,
    retry_at: Instant,
}

impl<D: Driver> Connections<D> {
    pub fn new(connector: Connector<D>, timeout: Duration, max_connections: usize) -> Self {
        Self {
            connector,
            idle: IdleConnections::new(),
            connection_needed: Notify::new(),
            timeout,
            application_quota: Quota::new(max_connections),
            worker_quota: Quota::new(WORKER_CONNECTIONS),
            last_refusal: Mutex::default(),
            wait_queue: tokio::sync::Mutex::default(),
            has_connected: false.into(),
            max_statement_bytes: usize::MAX.into(),
        }
    }

    fn get_quota(&self, caller: Caller) -> &Quota {
        match caller {
            Caller::Application => &self.application_quota,
            Caller::Worker => &self.worker_quota,
        }
    }

    /// Whether a worker's statement was abandoned within the last `timeout`.
    pub fn has_worker_stalled(&self) -> bool {
        self.worker_quota.abandoned_statements().is_some_and(|abandoned| abandoned.min_age < self.timeout)
    }

    pub fn has_connected(&self) -> bool {
        self.has_connected.load(Ordering::Relaxed)
    }

    /// The size of the largest statement, with its values, that every connection so far accepts.
    pub fn max_statement_bytes(&self) -> usize {
        self.max_statement_bytes.load(Ordering::Relaxed)
    }

    pub async fn check_out(&self, caller: Caller) -> sqlx::Result<Checkout<'_, D>> {
        let quota = self.get_quota(caller);
        let application_pool = self.borrowable_pool().filter(|_| caller == Caller::Application);
        let slot = if application_pool.is_some() { None } else { Some(quota.acquire_slot().await) };
        let has_abandoned_statements = quota.abandoned_statements().is_some_and(|abandoned| abandoned.count > 0);
        let probe_guard = if has_abandoned_statements { Some(quota.probe_lock.lock().await) } else { None };
        loop {
            let mut connection = match application_pool {
                Some(pool) => HeldConnection::from_pool(pool.acquire().await?),
                None => self.acquire_connection().await?,
            };
            if probe_guard.is_some() {
                // `limit_before_send` leaves a claim about a quarter of `timeout`, so a timed-out claim is that old.
                if caller == Caller::Worker
                    && let Err(error) = D::terminate_stalled_claims(connection.as_mut(), self.timeout / 4).await
                {
                    tracing::debug!(cause = describe_cause(&error), "cannot terminate stalled claims");
                }
                probe_abandoned_statements::<D>(quota, connection.as_mut()).await?;
            }
            if probe_guard.is_none() || quota.has_capacity() {
                return Ok(Checkout { connection, permit: quota.grant_permit(slot) });
            }
            connection.return_to_pool(&self.idle);
            sleep(PROBE_INTERVAL).await;
        }
    }

    /// Describes why [`check_out`](Self::check_out) has not returned.
    pub fn describe_wait(&self, caller: Caller) -> String {
        let quota = self.get_quota(caller);
        let refusal = self.last_refusal.lock().clone().filter(|refusal| refusal.retry_at.elapsed() < self.timeout);
        match (quota.abandoned_statements().filter(|_| !quota.has_capacity()), refusal) {
            (_, Some(refusal)) => refusal.message,
            (Some(abandoned), None) => format!(
                "{} earlier statements got no response; the server is unreachable, or they wait for a lock, a disk or \
                 a synchronous standby",
                abandoned.count
            ),
            (None, None) => "the server is unreachable, or the pool is in use".to_owned(),
        }
    }

    pub async fn close_all(&self) {
        for connection in self.idle.drain() {
            // The connection is closed whether or not the server acknowledges that.
            let _ = connection.close().await;
        }
        self.connector.template.close().await;
    }

    fn borrowable_pool(&self) -> Option<&sqlx::Pool<D>> {
        self.connector.application_pool.as_ref().filter(|_| D::USES_APPLICATION_POOL)
    }

    /// Takes an idle connection or opens one. At the server's connection limit, waits for one that is open.
    async fn acquire_connection(&self) -> sqlx::Result<HeldConnection<D>> {
        loop {
            if let Some(connection) = self.wait_for_open_connection().await {
                return Ok(connection);
            }
            if let Some(connection) = self.idle.take().await {
                return Ok(HeldConnection::Own(connection));
            }
            match self.open_connection().await {
                Err(error) if classify_error::<D>(&error) == ErrorClass::ConnectionLimit => {
                    self.record_refusal(&error).await
                }
                result => return result.map(HeldConnection::Own),
            }
        }
    }

    /// Returns `None` as soon as a new connection may be tried.
    async fn wait_for_open_connection(&self) -> Option<HeldConnection<D>> {
        let retry_at = self.last_refusal.lock().as_ref().map(|refusal| refusal.retry_at);
        let retry_at = retry_at.filter(|retry_at| Instant::now() < *retry_at)?;
        let _queue_guard = self.wait_queue.lock().await;
        loop {
            if let Some(connection) = self.idle.take().await {
                return Some(HeldConnection::Own(connection));
            }
            if let Some(connection) = self.borrowable_pool().and_then(sqlx::Pool::try_acquire) {
                return Some(HeldConnection::from_pool(connection));
            }
            timeout_at(retry_at, self.idle.released.notified()).await.ok()?;
        }
    }

    async fn record_refusal(&self, error: &sqlx::Error) {
        let refusal = Refusal { message: describe_cause(error), retry_at: Instant::now() + RECONNECT_DELAY };
        *self.last_refusal.lock() = Some(refusal);
        if self.application_quota.active_count() + self.worker_quota.active_count() == 0 {
            self.connection_needed.notify_waiters();
        }
        // A listener that has stopped leaves its connection idle in this pool.
        while let Some(connection) = self.connector.template.try_acquire() {
            let _ = connection.close().await;
        }
    }

    async fn open_connection(&self) -> sqlx::Result<D::Connection> {
        let mut connection = self.connector.open_connection().await?;
        let max_statement_bytes = D::set_up_connection(&mut connection, self.timeout).await?;
        self.max_statement_bytes.fetch_min(max_statement_bytes, Ordering::Relaxed);
        self.has_connected.store(true, Ordering::Relaxed);
        Ok(connection)
    }
}

/// Queries how many of the statements that `quota` counts as abandoned can still be running.
async fn probe_abandoned_statements<D: Driver>(quota: &Quota, connection: &mut D::Connection) -> sqlx::Result<()> {
    let Some(abandoned) = quota.abandoned_statements().filter(|abandoned| abandoned.count > 0) else { return Ok(()) };
    let mut running_count = 0;
    if let Some(sql) = D::build_running_statement_count(abandoned.min_age) {
        match D::run_statement(connection, &Statement::new(sql)).await {
            Ok(rows) => running_count = rows.first().map_or(Ok(None), |row| D::read_int(row, 0))?.unwrap_or(0),
            Err(error) if classify_error::<D>(&error) == ErrorClass::Interrupted => return Err(error),
            // A failure to read the server's sessions must not block every later call.
            Err(error) => tracing::debug!(cause = describe_cause(&error), "cannot count running statements"),
        }
    }
    quota.record_running_count(abandoned, running_count as usize);
    Ok(())
}
