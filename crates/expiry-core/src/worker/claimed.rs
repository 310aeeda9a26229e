//! What accompanies a timer from its claim to its settlement.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;
use tracing::Span;

use crate::{Claim, Outcome, Settlement};

/// A timer whose lease has expired this many times may be a poison timer, which crashes its process.
const POISON_EXPIRED_LEASE_COUNT: u8 = 2;

pub(super) fn may_be_poison(claim: &Claim) -> bool {
    claim.expired_lease_count >= POISON_EXPIRED_LEASE_COUNT
}

/// Whether its lease expired even while it was the only possible poison timer in its process.
pub(super) fn is_confirmed_poison(claim: &Claim) -> bool {
    claim.expired_lease_count > POISON_EXPIRED_LEASE_COUNT
}

/// The queue and the times of one claim.
#[derive(Clone, Copy)]
pub(super) struct ClaimOrigin {
    pub queue_index: usize,
    /// The leases began no earlier than this.
    pub requested_at: Instant,
    pub received_at: Instant,
    pub store_time: SystemTime,
}

impl ClaimOrigin {
    /// Returns a lower bound of the store's clock at `now`.
    pub fn estimate_store_time(&self, now: Instant) -> SystemTime {
        self.store_time + (now - self.received_at)
    }

    pub fn compute_lateness(&self, claim: &Claim, now: Instant) -> Duration {
        self.store_time.duration_since(claim.deadline.into()).unwrap_or_default() + (now - self.received_at)
    }
}

/// A timer whose outcome is decided.
pub(super) struct FinishedTimer {
    pub queue_index: usize,
    pub settlement: Settlement,
    pub is_discarded: bool,
    /// The span of the run in which the timer went dead.
    pub run_span: Option<Box<Span>>,
}

impl FinishedTimer {
    pub fn new(queue_index: usize, settlement: Settlement) -> Self {
        Self { queue_index, settlement, is_discarded: false, run_span: None }
    }

    /// A timer that no handler received.
    pub fn from_claim(origin: &ClaimOrigin, claim: Claim, outcome: Outcome) -> Self {
        Self::new(origin.queue_index, Settlement { key: claim.key, token: claim.token, outcome })
    }
}
