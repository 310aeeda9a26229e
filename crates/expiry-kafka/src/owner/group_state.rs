//! The state that the group's thread, the partitions' threads and the workers' calls share.

use std::collections::BTreeMap;
use std::sync::mpsc::Sender;
use std::time::Instant;

use expiry_core::Error;
use expiry_core::backend::Millis;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::request::Request;
use crate::format::state::Header;

#[derive(Default)]
pub(super) struct GroupState {
    membership: Mutex<Membership>,
    /// Notified when a partition becomes claimable, starts or stops serving, and when the group's thread ends.
    pub changed: Notify,
}

#[derive(Default)]
pub(super) struct Membership {
    /// The partitions assigned to this process.
    pub partitions: BTreeMap<i32, PartitionStatus>,
    /// Whether the group's thread is alive.
    pub is_running: bool,
    pub condition: Condition,
    /// Why the group's thread ended, and when.
    pub failure: Option<(Error, Instant)>,
    /// Whether a `Worker` is running on this handle.
    pub has_worker: bool,
    /// When a worker last called.
    pub last_call: Option<Instant>,
    /// The group's thread should leave and end.
    pub should_leave: bool,
    pub is_closed: bool,
}

#[derive(Default)]
pub(super) struct PartitionStatus {
    pub condition: Condition,
    /// Set while its thread holds the timers.
    pub inbox: Option<Sender<Request>>,
    /// When its oldest claimable timer came due.
    pub due_time: Option<Millis>,
    /// Its last claim reached the limit.
    pub has_backlog: bool,
    pub checkpoint: Option<Checkpoint>,
}

/// Determines which of a partition's records can be deleted.
#[derive(Clone, Copy)]
pub(super) struct Checkpoint {
    /// The header of the last batch.
    pub header: Header,
    /// The oldest command whose fingerprint the next owner needs.
    pub first_recent_offset: Option<i64>,
    /// When both topics were last verified to match `header`.
    pub verified_at: Instant,
}

#[derive(Clone, Default)]
pub(super) enum Condition {
    /// Joining, replaying, or waiting for a slow broker.
    #[default]
    Loading,
    Serving,
    Stalled(Error),
}

impl PartitionStatus {
    pub fn is_serving(&self) -> bool {
        matches!(self.condition, Condition::Serving)
    }

    pub fn is_claimable(&self) -> bool {
        self.is_serving() && self.due_time.is_some()
    }
}

impl Membership {
    pub fn conditions(&self) -> impl Iterator<Item = &Condition> {
        self.partitions.values().map(|status| &status.condition).chain([&self.condition])
    }

    pub fn is_catching_up(&self) -> bool {
        self.should_leave || !self.conditions().all(|condition| matches!(condition, Condition::Serving))
    }
}

impl GroupState {
    pub fn lock(&self) -> MutexGuard<'_, Membership> {
        self.membership.lock()
    }

    /// Changes a partition's status, unless it has been revoked.
    pub fn update_status(&self, partition: i32, change: impl FnOnce(&mut PartitionStatus)) {
        let mut membership = self.lock();
        let Some(status) = membership.partitions.get_mut(&partition) else { return };
        let previous = (status.is_serving(), status.is_claimable());
        change(status);
        let should_notify = status.is_serving() != previous.0 || (status.is_claimable() && !previous.1);
        drop(membership);
        if should_notify {
            self.changed.notify_waiters();
        }
    }

    /// Ends the membership if this thread is panicking, so that other processes take the partitions over.
    pub fn report_panic(&self) {
        if std::thread::panicking() {
            self.report_failure(Error::unavailable("a thread of the Kafka backend panicked"));
        }
    }

    /// Ends the membership with an error for the workers.
    pub fn report_failure(&self, error: Error) {
        let mut membership = self.lock();
        (membership.failure, membership.should_leave) = (Some((error, Instant::now())), true);
        drop(membership);
        self.changed.notify_waiters();
    }
}
