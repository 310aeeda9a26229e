//! The leases of the timers that one handler slot is running.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::time::Millis;
use crate::{Key, Outcome, Settlement, Token};

/// Why a running handler may stop early.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Interruption {
    /// The timer was cancelled, so the handler's result has no effect on it.
    Cancelled,
    /// The timer was replaced. The replacement cannot run until this handler returns.
    Replaced,
    /// The lease has ended or could not be renewed in time, so another worker may be running the timer.
    LeaseLost,
    /// The worker is shutting down, and drops the handler when the grace ends.
    Shutdown,
}

/// Aligned so that two slots' locks never share a cache line.
#[repr(align(128))]
pub(super) struct ActiveLeases {
    pub leases: Mutex<Vec<Lease>>,
    queue_names: Arc<[String]>,
    is_shutting_down: AtomicBool,
    interrupted: Notify,
}

pub(super) struct Lease {
    pub queue_index: usize,
    pub key: Key,
    pub token: Token,
    pub deadline: Millis,
    pub attempt: u32,
    /// When the latest renewal, or else the claim, was sent.
    pub renewed_at: Instant,
    /// The same for the latest one that succeeded.
    pub confirmed_at: Instant,
    /// The handler's own transaction settled it.
    pub is_completed: bool,
    /// The handler has checked or waited for an interruption, which only a renewal detects.
    pub is_watched: bool,
    pub interruption: Option<Interruption>,
}

impl Lease {
    pub fn into_settlement(self, outcome: Outcome) -> Settlement {
        Settlement { key: self.key, token: self.token, outcome }
    }
}

impl ActiveLeases {
    pub fn new(queue_names: Arc<[String]>) -> Self {
        Self { leases: Mutex::default(), queue_names, is_shutting_down: false.into(), interrupted: Notify::new() }
    }

    pub fn notify_shutdown(&self) {
        self.is_shutting_down.store(true, Ordering::SeqCst);
        self.interrupted.notify_waiters();
    }

    pub fn is_shutting_down(&self) -> bool {
        self.is_shutting_down.load(Ordering::SeqCst)
    }

    /// Wakes the tasks that wait for an interruption, after their leases have been removed.
    pub fn notify_watchers(&self) {
        self.interrupted.notify_waiters();
    }
}

/// Refers to one lease in an [`ActiveLeases`].
#[derive(Clone)]
pub(super) struct LeaseHandle {
    pub slot: Arc<ActiveLeases>,
    pub lease_index: usize,
    pub queue_index: usize,
    pub token: Token,
}

impl LeaseHandle {
    pub fn queue_name(&self) -> &str {
        &self.slot.queue_names[self.queue_index]
    }

    pub fn mark_completed(&self, key: &Key) {
        if let Some(mut lease) = self.find_lease(key) {
            lease.is_completed = true;
        }
    }

    pub fn record_interruption(&self, key: &Key, interruption: Interruption) {
        if let Some(mut lease) = self.find_lease(key).filter(|lease| !lease.is_completed) {
            lease.interruption = Some(interruption);
        }
        self.slot.notify_watchers();
    }

    pub fn confirm_renewal(&self, key: &Key, sent_at: Instant) {
        if let Some(mut lease) = self.find_lease(key) {
            lease.confirmed_at = lease.confirmed_at.max(sent_at);
        }
    }

    /// Also makes the lease watched.
    pub fn check_interruption(&self, key: &Key) -> Option<Interruption> {
        let Some(mut lease) = self.find_lease(key) else { return Some(Interruption::LeaseLost) };
        lease.is_watched = true;
        lease.interruption.or(self.slot.is_shutting_down().then_some(Interruption::Shutdown))
    }

    pub async fn wait_for_interruption(&self, key: &Key) -> Interruption {
        loop {
            let interrupted = self.slot.interrupted.notified();
            if let Some(interruption) = self.check_interruption(key) {
                return interruption;
            }
            interrupted.await;
        }
    }

    /// A handle can outlive its run, after which another timer may have its index.
    fn find_lease(&self, key: &Key) -> Option<MappedMutexGuard<'_, Lease>> {
        MutexGuard::try_map(self.slot.leases.lock(), |leases| {
            leases.get_mut(self.lease_index).filter(|lease| (lease.token, &lease.key) == (self.token, key))
        })
        .ok()
    }
}
