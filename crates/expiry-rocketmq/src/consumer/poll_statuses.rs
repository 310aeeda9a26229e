//! The result of the latest pop from each broker.

use std::collections::HashMap;
use std::time::Duration;

use expiry_core::Error;
use tokio::time::Instant;

/// How long [`PollStatus::Drained`] counts towards an idle queue. Brokers respond up to one poll apart.
const DRAINED_STATUS_TIMEOUT: Duration = super::POLL_TIMEOUT.saturating_add(Duration::from_millis(250));

pub type PollerId = u64;

#[derive(Default)]
pub enum PollStatus {
    #[default]
    HasMore,
    Drained {
        requested_at: Instant,
        received_at: Instant,
    },
    Failed(Error),
}

#[derive(Default)]
pub struct PollStatuses {
    statuses: HashMap<PollerId, PollStatus>,
    /// When each poller that has requests in flight started its latest pop.
    pop_start_times: HashMap<PollerId, Instant>,
    last_id: PollerId,
    /// When a claim last found nothing or ended a series of claims. Only later pops show that the queue is idle.
    idle_check_started_at: Option<Instant>,
    /// Pops that started before this time may have missed a message that this process sent.
    invalid_until: Option<Instant>,
}

impl PollStatuses {
    pub fn add_poller(&mut self) -> PollerId {
        self.last_id += 1;
        self.statuses.insert(self.last_id, PollStatus::default());
        self.last_id
    }

    pub fn remove_poller(&mut self, id: PollerId) {
        self.statuses.remove(&id);
        self.mark_idle(id);
    }

    pub fn set_status(&mut self, id: PollerId, status: PollStatus) {
        self.statuses.insert(id, status);
    }

    pub fn mark_busy(&mut self, id: PollerId, now: Instant) {
        self.pop_start_times.insert(id, now);
    }

    pub fn mark_idle(&mut self, id: PollerId) {
        self.pop_start_times.remove(&id);
    }

    /// Whether no poller has a request in flight, except to a broker that fails or has not responded for `timeout`.
    pub fn are_idle(&self, now: Instant, timeout: Duration) -> bool {
        self.pop_start_times.iter().all(|(id, started_at)| {
            now > *started_at + timeout || matches!(self.statuses.get(id), Some(PollStatus::Failed(_)))
        })
    }

    /// Returns an error if every broker fails. A transient error takes precedence.
    pub fn find_outage_error(&self) -> Option<Error> {
        let errors = self
            .statuses
            .values()
            .map(|status| if let PollStatus::Failed(error) = status { Some(error) } else { None });
        errors.collect::<Option<Vec<_>>>()?.into_iter().min_by_key(|error| error.is_permanent()).cloned()
    }

    /// Whether a recent pop, started after the idle check, drained each broker that does not fail.
    pub fn are_drained(&self, now: Instant) -> bool {
        let Some(check_started_at) = self.idle_check_started_at else { return false };
        let valid_from = self.invalid_until.map_or(check_started_at, |time| time.max(check_started_at));
        let is_drained = |status: &PollStatus| match status {
            PollStatus::Drained { requested_at, received_at } => {
                *requested_at >= valid_from && now < *received_at + DRAINED_STATUS_TIMEOUT
            }
            _ => false,
        };
        let mut readable = self.statuses.values().filter(|status| !matches!(status, PollStatus::Failed(_))).peekable();
        readable.peek().is_some() && readable.all(is_drained)
    }

    /// Returns the claim's `is_catching_up`. Each `false` needs new pops, since a timer can be sent at any time.
    pub fn record_claim(&mut self, has_timers: bool, now: Instant) -> bool {
        let is_idle = !has_timers && self.are_drained(now);
        self.idle_check_started_at =
            self.idle_check_started_at.filter(|_| !has_timers).or(Some(now)).filter(|_| !is_idle);
        !is_idle
    }

    /// Records that this process sent a timer that the broker delivers by `time`.
    pub fn invalidate_until(&mut self, time: Instant) {
        self.invalid_until = self.invalid_until.max(Some(time));
        self.idle_check_started_at.get_or_insert(time);
    }
}
