//! Collects the timers of one claim from the partitions' threads.

use std::collections::VecDeque;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant, SystemTime};

use expiry_core::backend::CallDeadline;
use expiry_core::{Claim, ClaimRequest, Claims, Error, Result, Timer};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::oneshot;
use tokio::time::timeout_at;

use super::group_state::{Condition, GroupState, Membership, PartitionStatus};
use super::request::{Request, create_timeout_error};
use crate::MAX_RESPONSE_BYTES;

/// After its first timers arrive, a claim waits for slower partitions as long as those timers took, within these bounds.
/// With a fixed timeout, all but the fastest partition of a slow cluster would claim and release their timers forever.
const MIN_PARTIAL_CLAIM_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_PARTIAL_CLAIM_TIMEOUT: Duration = Duration::from_secs(2);

/// A partition to claim from.
struct Candidate {
    partition: i32,
    inbox: Sender<Request>,
    has_backlog: bool,
}

pub(super) struct ClaimBatch {
    request: ClaimRequest,
    started_at: Instant,
    /// The serving partitions that have due timers, oldest first.
    due_candidates: VecDeque<Candidate>,
    other_candidates: VecDeque<Candidate>,
    timers: Vec<Claim>,
    /// The size of the payloads of `timers`.
    payload_bytes: usize,
    error: Option<Error>,
    /// A partition did not respond, so it may hold due timers.
    is_partial: bool,
}

impl ClaimBatch {
    pub fn new(request: ClaimRequest, membership: &Membership) -> Self {
        let mut serving = Vec::from_iter(membership.partitions.iter().filter(|(_, status)| status.is_serving()));
        serving.sort_by_key(|(_, status)| status.due_time);
        // The error of a stalled partition would make the worker back off, so it is returned only if none is serving.
        let error = membership.conditions().find_map(|condition| match condition {
            Condition::Stalled(error) if serving.is_empty() => Some(error.clone()),
            _ => None,
        });
        let (mut due_candidates, mut other_candidates) = (VecDeque::new(), VecDeque::new());
        for (&partition, status) in serving {
            let has_backlog = status.has_backlog && status.due_time.is_some();
            let candidates = if status.due_time.is_some() { &mut due_candidates } else { &mut other_candidates };
            candidates.extend(status.inbox.clone().map(|inbox| Candidate { partition, inbox, has_backlog }));
        }
        let (started_at, timers, is_partial) = (Instant::now(), Vec::new(), membership.is_catching_up());
        Self { request, started_at, due_candidates, other_candidates, timers, payload_bytes: 0, error, is_partial }
    }

    pub async fn collect_claims(
        mut self,
        group_state: &GroupState,
        state_topic: &str,
        deadline: CallDeadline,
    ) -> Result<Claims> {
        let due_candidates = std::mem::take(&mut self.due_candidates);
        self.claim_from(due_candidates, group_state, state_topic, deadline).await;
        if self.timers.is_empty() {
            // An empty result is correct only after every partition has read its commands to the end.
            let other_candidates = std::mem::take(&mut self.other_candidates);
            self.claim_from(other_candidates, group_state, state_topic, deadline).await;
        }
        match self.error {
            Some(error) if self.timers.is_empty() => Err(error),
            _ => Ok(Claims { timers: self.timers, store_time: SystemTime::now(), is_catching_up: self.is_partial }),
        }
    }

    /// Claims from a partition with a backlog alone, which takes the fewest requests, and from others concurrently.
    async fn claim_from(
        &mut self,
        mut candidates: VecDeque<Candidate>,
        group_state: &GroupState,
        state_topic: &str,
        call_deadline: CallDeadline,
    ) {
        let mut deadline = call_deadline.expires_at().into_std();
        while let (Some(first), capacity @ 1..) = (candidates.front(), self.request.limit - self.timers.len())
            && let free_bytes @ 1.. = MAX_RESPONSE_BYTES.saturating_sub(self.payload_bytes)
        {
            // Each partition can exceed its share of `free_bytes` by one payload.
            let max_count = capacity.min(free_bytes.div_ceil(Timer::MAX_PAYLOAD_BYTES));
            let count = if first.has_backlog { 1 } else { candidates.len().min(max_count) };
            let max_bytes = free_bytes / count;
            let request = ClaimRequest { limit: capacity / count, ..self.request };
            let send_request = |candidate: Candidate| async move {
                let (sender, receiver) = oneshot::channel();
                let _ = candidate.inbox.send(Request::Claim(request, max_bytes, sender));
                (receiver.await, candidate)
            };
            let mut pending_partitions: Vec<_> =
                candidates.iter().take(count).map(|candidate| candidate.partition).collect();
            let mut responses: FuturesUnordered<_> = candidates.drain(..count).map(send_request).collect();
            while !responses.is_empty() {
                // A partition releases the timers that it claimed for a caller that has stopped waiting.
                let wake_time = deadline.min(Instant::now() + MIN_PARTIAL_CLAIM_TIMEOUT);
                let Ok(Some((response, candidate))) = timeout_at(wake_time.into(), responses.next()).await else {
                    if wake_time == deadline {
                        self.error = Some(create_timeout_error(state_topic, call_deadline));
                    } else if !is_blocking_other_partitions(&group_state.lock(), &pending_partitions) {
                        continue;
                    }
                    self.is_partial = true;
                    return;
                };
                pending_partitions.retain(|&partition| partition != candidate.partition);
                match response {
                    Ok(Ok(timers)) => {
                        if self.timers.is_empty() && !timers.is_empty() {
                            let timeout =
                                self.started_at.elapsed().clamp(MIN_PARTIAL_CLAIM_TIMEOUT, MAX_PARTIAL_CLAIM_TIMEOUT);
                            deadline = deadline.min(Instant::now() + timeout);
                        }
                        let payload_bytes: usize = timers.iter().map(|timer| timer.payload.len()).sum();
                        self.payload_bytes += payload_bytes;
                        let has_backlog = timers.len() == request.limit || payload_bytes >= max_bytes;
                        group_state.update_status(candidate.partition, |status| status.has_backlog = has_backlog);
                        candidates.extend(has_backlog.then_some(Candidate { has_backlog, ..candidate }));
                        self.timers.extend(timers);
                    }
                    Ok(Err(error)) => (self.error, self.is_partial) = (Some(error), true),
                    Err(_) => self.is_partial = true,
                }
            }
            if self.started_at.elapsed() > MIN_PARTIAL_CLAIM_TIMEOUT / 2 && !self.timers.is_empty() {
                return;
            }
        }
    }
}

/// Whether every one of `pending_partitions` is waiting for a slow broker, while another partition has due timers.
fn is_blocking_other_partitions(membership: &Membership, pending_partitions: &[i32]) -> bool {
    let is_serving = |partition| membership.partitions.get(partition).is_some_and(PartitionStatus::is_serving);
    !pending_partitions.iter().any(is_serving) && membership.partitions.values().any(PartitionStatus::is_claimable)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use expiry_core::backend::Millis;

    use super::*;

    #[tokio::test]
    async fn claim_stops_waiting_for_slow_partition_when_another_is_due() {
        let (group_state, (inbox, _requests)) = (GroupState::default(), mpsc::channel());
        let create_status = |due_time| PartitionStatus {
            condition: Condition::Serving,
            inbox: Some(inbox.clone()),
            due_time,
            ..Default::default()
        };
        group_state.lock().partitions.insert(0, create_status(Some(Millis(1))));
        let batch = ClaimBatch::new(ClaimRequest { limit: 10, lease: Duration::from_secs(15) }, &group_state.lock());
        group_state.update_status(0, |status| status.condition = Condition::Loading);
        group_state.lock().partitions.insert(1, create_status(Some(Millis(2))));

        let deadline = CallDeadline::from_timeout(Duration::from_secs(8));
        let claims =
            batch.collect_claims(&group_state, "state", deadline).await.expect("the claim should not time out");
        assert!(claims.timers.is_empty() && claims.is_catching_up);
    }
}
