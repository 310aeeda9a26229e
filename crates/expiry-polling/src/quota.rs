//! Bounds the server-side connections of one kind of caller.
//!
//! A server does not detect that its client has disconnected while a statement waits for a lock, a disk or a
//! synchronous standby. So a connection that was closed during a statement counts against the quota until the server
//! shows that the statement has ended.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::Instant;

pub struct Quota {
    max_connections: usize,
    slots: Semaphore,
    usage: Mutex<Usage>,
    /// Held while a caller counts the abandoned statements on the server, so that counting uses at most one extra
    /// connection.
    pub probe_lock: tokio::sync::Mutex<()>,
}

#[derive(Clone, Copy, Default)]
struct Usage {
    active_count: usize,
    abandoned_count: usize,
    last_abandoned_at: Option<Instant>,
}

/// Statements whose connections were closed before their response.
#[derive(Clone, Copy)]
pub struct AbandonedStatements {
    /// How many may still be running.
    pub count: usize,
    /// Each of them started at least this long ago.
    pub min_age: Duration,
}

impl Quota {
    pub fn new(max_connections: usize) -> Self {
        let (slots, probe_lock) = (Semaphore::new(max_connections), tokio::sync::Mutex::default());
        Self { max_connections, slots, usage: Mutex::default(), probe_lock }
    }

    pub async fn acquire_slot(&self) -> SemaphorePermit<'_> {
        self.slots.acquire().await.expect("the semaphore is never closed")
    }

    /// Counts a connection as active until the permit is dropped.
    pub fn grant_permit<'a>(&'a self, slot: Option<SemaphorePermit<'a>>) -> QuotaPermit<'a> {
        self.usage.lock().active_count += 1;
        QuotaPermit { quota: self, has_statement_ended: false, _slot: slot }
    }

    pub fn active_count(&self) -> usize {
        self.usage.lock().active_count
    }

    pub fn has_capacity(&self) -> bool {
        let usage = *self.usage.lock();
        usage.abandoned_count == 0 || usage.abandoned_count + usage.active_count < self.max_connections
    }

    /// `None` if no statement was ever abandoned.
    pub fn abandoned_statements(&self) -> Option<AbandonedStatements> {
        let usage = *self.usage.lock();
        Some(AbandonedStatements { count: usage.abandoned_count, min_age: usage.last_abandoned_at?.elapsed() })
    }

    /// Records that at most `running_count` of the statements in `checked` are still running.
    pub fn record_running_count(&self, checked: AbandonedStatements, running_count: usize) {
        self.usage.lock().abandoned_count -= checked.count.saturating_sub(running_count);
    }
}

/// Dropping it counts the connection's statement as abandoned, unless that is known to have ended.
pub struct QuotaPermit<'a> {
    quota: &'a Quota,
    pub has_statement_ended: bool,
    _slot: Option<SemaphorePermit<'a>>,
}

impl Drop for QuotaPermit<'_> {
    fn drop(&mut self) {
        let mut usage = self.quota.usage.lock();
        usage.active_count -= 1;
        if !self.has_statement_ended {
            usage.abandoned_count += 1;
            usage.last_abandoned_at = Some(Instant::now());
        }
    }
}
