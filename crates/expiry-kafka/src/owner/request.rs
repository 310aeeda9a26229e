//! The messages that a partition's thread receives.

use std::sync::Arc;

use expiry_core::backend::{CallDeadline, SlotId, Write};
use expiry_core::{Claim, ClaimRequest, Error, Result, Settled, Stats};
use tokio::sync::oneshot;

/// If a response's sender is dropped, the request had no effect, and this thread cannot serve it.
pub(super) enum Request {
    /// With the most payload bytes to claim.
    Claim(ClaimRequest, usize, oneshot::Sender<Result<Vec<Claim>>>),
    /// The settlements at these indexes.
    Settle(Arc<[Write]>, Vec<usize>, oneshot::Sender<Result<Vec<Settled>>>),
    /// Counts timers from this slot on, and responds with the slot at which to continue.
    Count(SlotId, oneshot::Sender<(Stats, Option<SlotId>)>),
    /// Commands have arrived, or the stop flag is set.
    Wake,
}

impl Request {
    pub fn is_claim(&self) -> bool {
        matches!(self, Self::Claim(..))
    }
}

/// Returns the error of a claim or settlement that has no response at `deadline`.
pub(super) fn create_timeout_error(state_topic: &str, deadline: CallDeadline) -> Error {
    deadline.create_timeout_error(format_args!("Kafka to acknowledge a write to {state_topic}")).into_outcome_unknown()
}
