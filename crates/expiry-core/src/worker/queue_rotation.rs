//! The order in which a worker serves its queues, and the backoff of those whose claims fail.

use tokio::time::Instant;

use super::retry_log::RetryLog;
use super::settings::OUTAGE_BACKOFF;
use crate::Error;

pub(super) struct QueueRotation {
    queues: Vec<QueueState>,
    /// How many claims there have been on all queues.
    claim_count: u64,
}

#[derive(Default)]
struct QueueState {
    /// The value of `claim_count` at this queue's last claim.
    last_claim_number: u64,
    retry_at: Option<Instant>,
    retry_log: RetryLog,
}

impl QueueRotation {
    pub fn new(queue_count: usize) -> Self {
        Self { queues: (0..queue_count).map(|_| QueueState::default()).collect(), claim_count: 0 }
    }

    /// Returns the indexes of the queues that are not in backoff, least recently served first, and the earliest end of
    /// another queue's backoff.
    pub fn list_available_queues(&self, now: Instant) -> (Vec<usize>, Option<Instant>) {
        let get_retry_time = |queue: &QueueState| queue.retry_at.filter(|&retry_at| retry_at > now);
        let mut indexes: Vec<_> =
            (0..self.queues.len()).filter(|&index| get_retry_time(&self.queues[index]).is_none()).collect();
        indexes.sort_by_key(|&index| self.queues[index].last_claim_number);
        (indexes, self.queues.iter().filter_map(get_retry_time).min())
    }

    pub fn record_claim(&mut self, index: usize, queue_name: &str) {
        self.claim_count += 1;
        let queue = &mut self.queues[index];
        if queue.retry_at.is_some() {
            tracing::info!(queue = queue_name, "claiming timers again");
        }
        *queue = QueueState { last_claim_number: self.claim_count, ..QueueState::default() };
    }

    pub fn record_failure(&mut self, index: usize, queue_name: &str, error: &Error, now: Instant) {
        let queue = &mut self.queues[index];
        queue.retry_log.record_failure(queue_name, "claim timers", error);
        queue.retry_at = Some(now + OUTAGE_BACKOFF.compute_delay(queue.retry_log.failure_count()));
        queue.last_claim_number = self.claim_count;
    }
}
