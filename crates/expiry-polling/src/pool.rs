//! The idle connections of one database, and the guard of a connection in use.
//!
//! sqlx's pool pings at every release, reuses a connection whose call was cancelled, and reports a refused connection
//! as a timeout without a cause. This pool reuses a connection only if its call completed.

use std::mem::DropGuard;
use std::time::Duration;

use parking_lot::Mutex;
use sqlx::pool::PoolConnection;
use sqlx::{Connection, Database};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use crate::quota::QuotaPermit;

/// A connection that was idle for longer is pinged before use, so that a server restart does not make a write's outcome
/// unknown.
const PING_IDLE_THRESHOLD: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(1);
const IDLE_TIMEOUT: Duration = Duration::from_mins(1);

/// Shared by the application's calls and the workers, so that either can use any idle connection.
pub struct IdleConnections<D: Database> {
    /// The most recently used is last.
    connections: Mutex<Vec<(D::Connection, Instant)>>,
    pub released: Notify,
}

impl<D: Database> IdleConnections<D> {
    pub fn new() -> Self {
        Self { connections: Mutex::default(), released: Notify::new() }
    }

    pub async fn take(&self) -> Option<D::Connection> {
        let (mut connection, idle_since) = {
            let mut connections = self.connections.lock();
            let newest = connections.pop()?;
            connections.retain(|(_, idle_since)| idle_since.elapsed() < IDLE_TIMEOUT);
            newest
        };
        if idle_since.elapsed() < PING_IDLE_THRESHOLD
            || matches!(timeout(PING_TIMEOUT, connection.ping()).await, Ok(Ok(())))
        {
            return Some(connection);
        }
        self.drain();
        None
    }

    pub fn push(&self, connection: D::Connection) {
        self.connections.lock().push((connection, Instant::now()));
        self.released.notify_one();
    }

    /// Removes the idle connections.
    pub fn drain(&self) -> Vec<D::Connection> {
        self.connections.lock().drain(..).map(|(connection, _)| connection).collect()
    }
}

/// Dropping it closes the connection, which rolls back any open transaction.
pub enum HeldConnection<D: Database> {
    Own(D::Connection),
    /// A connection of the application's pool.
    Borrowed(DropGuard<PoolConnection<D>, fn(PoolConnection<D>)>),
}

impl<D: Database> HeldConnection<D> {
    pub fn from_pool(connection: PoolConnection<D>) -> Self {
        Self::Borrowed(DropGuard::new(connection, |mut connection| connection.close_on_drop()))
    }

    pub fn as_mut(&mut self) -> &mut D::Connection {
        match self {
            Self::Own(connection) => connection,
            Self::Borrowed(connection) => connection,
        }
    }

    pub fn return_to_pool(self, idle_connections: &IdleConnections<D>) {
        match self {
            Self::Own(connection) => idle_connections.push(connection),
            Self::Borrowed(connection) => drop(DropGuard::dismiss(connection)),
        }
    }
}

/// A connection in use, and its quota permit.
pub struct Checkout<'a, D: Database> {
    pub connection: HeldConnection<D>,
    pub permit: QuotaPermit<'a>,
}
