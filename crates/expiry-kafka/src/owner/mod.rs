//! The worker's side of a queue: it joins the group at the first wait or claim, and serves its partitions.

mod claim_batch;
mod group;
mod group_member;
mod group_state;
mod log_truncator;
mod log_verification;
mod partition_replica;
mod partition_session;
mod request;
mod state_writer;

use std::sync::Arc;
use std::time::{Duration, Instant};

use claim_batch::ClaimBatch;
use expiry_core::backend::{CallDeadline, Write};
use expiry_core::{ClaimRequest, Claims, Error, Result, Settled, Stats};
use group_state::{Condition, GroupState, Membership, PartitionStatus};
use parking_lot::MutexGuard;
use request::Request;
use tokio::sync::oneshot;
use tokio::time::{timeout, timeout_at};

use crate::client::Settings;
use crate::topics::Topics;

/// How long calls return the error that ended a membership before they join again.
const REJOIN_DELAY: Duration = Duration::from_secs(3);
/// While a partition is not serving, `wait_until_due` returns this often, so that a claim can report its error.
const CATCH_UP_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How often a waiting `wait_until_due` updates [`Membership::last_call`].
const IDLE_POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct Owner {
    settings: Settings,
    topics: Arc<Topics>,
    group_state: Arc<GroupState>,
}

impl Owner {
    pub fn new(settings: Settings, topics: Arc<Topics>) -> Self {
        Self { settings, topics, group_state: Arc::default() }
    }

    pub async fn wait_until_due(&self) -> Result<()> {
        loop {
            let changed = self.group_state.changed.notified();
            let is_catching_up = match self.ensure_membership()? {
                membership if membership.partitions.values().any(PartitionStatus::is_claimable) => return Ok(()),
                membership => membership.is_catching_up(),
            };
            let _ = timeout(if is_catching_up { CATCH_UP_POLL_INTERVAL } else { IDLE_POLL_INTERVAL }, changed).await;
            if is_catching_up {
                return self.ensure_membership().map(drop);
            }
        }
    }

    pub async fn claim_timers(&self, request: ClaimRequest, deadline: CallDeadline) -> Result<Claims> {
        let batch = ClaimBatch::new(request, &*self.ensure_membership()?);
        batch.collect_claims(&self.group_state, &self.topics.state, deadline).await
    }

    /// Settles `writes[indexes]`, which all belong to `partition`. Returns `None` if this process does not serve it.
    pub async fn settle_claims(
        &self,
        partition: i32,
        writes: &Arc<[Write]>,
        indexes: &[usize],
        deadline: CallDeadline,
    ) -> Option<Result<Vec<Settled>>> {
        let (sender, receiver) = oneshot::channel();
        {
            let mut membership = self.group_state.lock();
            membership.last_call = Some(Instant::now());
            let inbox = membership.partitions.get(&partition)?.inbox.as_ref()?;
            inbox.send(Request::Settle(writes.clone(), indexes.to_vec(), sender)).ok()?;
        }
        match timeout_at(deadline.expires_at(), receiver).await {
            Ok(response) => response.ok(),
            Err(_) => Some(Err(request::create_timeout_error(&self.topics.state, deadline))),
        }
    }

    /// Counts the timers of the partitions that this process owns, from memory.
    pub async fn count_backlog(&self, deadline: CallDeadline) -> Result<Stats> {
        let inboxes: Option<Vec<_>> = match self.group_state.lock() {
            membership if membership.is_running && matches!(membership.condition, Condition::Serving) => {
                membership.partitions.values().map(|status| status.inbox.clone()).collect()
            }
            _ => None,
        };
        let count_timers = async {
            let mut total = Stats::default();
            for inbox in inboxes? {
                let mut next_id = Some(0);
                while let Some(first_id) = next_id {
                    let (sender, receiver) = oneshot::channel();
                    inbox.send(Request::Count(first_id, sender)).ok()?;
                    let stats;
                    (stats, next_id) = receiver.await.ok()?;
                    total += stats;
                }
            }
            Some(total)
        };
        let create_error = || Error::unavailable("this process is not serving its assigned partitions yet");
        deadline.limit_read("the partitions' counts", async { count_timers.await.ok_or_else(create_error) }).await
    }

    /// Keeps the membership until [`leave_group`](Self::leave_group), even if no further call arrives.
    pub fn register_worker(&self) {
        self.group_state.lock().has_worker = true;
    }

    /// Leaves the group permanently, and waits for that until `deadline`.
    pub async fn close(&self, deadline: CallDeadline) {
        self.group_state.lock().is_closed = true;
        self.leave_group();
        self.group_state.changed.notify_waiters();
        let wait_for_exit = async {
            loop {
                let changed = self.group_state.changed.notified();
                if !self.group_state.lock().is_running {
                    return;
                }
                changed.await;
            }
        };
        let _ = timeout_at(deadline.expires_at(), wait_for_exit).await;
    }

    /// Leaves the group, until the next wait or claim.
    pub fn leave_group(&self) {
        let mut membership = self.group_state.lock();
        (membership.should_leave, membership.has_worker) = (true, false);
    }

    /// Records the call's time, and joins the group unless this process is a member.
    fn ensure_membership(&self) -> Result<MutexGuard<'_, Membership>> {
        let mut membership = self.group_state.lock();
        if membership.is_closed {
            return Err(Error::closed());
        }
        if let Some((error, _)) = membership.failure.as_ref().filter(|(_, time)| time.elapsed() < REJOIN_DELAY) {
            return Err(error.clone());
        }
        membership.last_call = Some(Instant::now());
        if !membership.is_running {
            let (settings, topics, group_state) =
                (self.settings.clone(), self.topics.clone(), self.group_state.clone());
            crate::spawn_thread("expiry-kafka".into(), move || group::run_membership(&settings, topics, &group_state))?;
            (membership.is_running, membership.should_leave) = (true, false);
        }
        Ok(membership)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.leave_group();
    }
}
