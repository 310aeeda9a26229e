//! Ends and extends claims.

use std::time::SystemTime;

use expiry_core::backend::CallDeadline;
use expiry_core::backend::transition::{Op, apply_op};
use expiry_core::{Outcome, Result, Settled, Settlement};
use futures_util::future::{join, join_all};
use tokio::time::Instant;

use super::Shared;
use super::delivery::{PendingAck, complete_deliveries};
use crate::queue::OutboundMessage;

impl Shared {
    pub async fn settle_claims(&self, settlements: Vec<Settlement>, deadline: CallDeadline) -> Vec<Result<Settled>> {
        let mut results = vec![Ok(Settled::Stale); settlements.len()];
        let (mut extensions, mut acks, mut completed) = (Vec::new(), Vec::new(), Vec::new());
        {
            let (now, wall_time, state) = (Instant::now(), SystemTime::now(), &mut *self.state.lock());
            for (index, Settlement { key, token, outcome }) in settlements.into_iter().enumerate() {
                let claimed = state.buffer.claimed.get_mut(&token);
                let Some(claimed) = claimed.filter(|claimed| claimed.key == key && !claimed.delivery.is_stale(now))
                else {
                    continue;
                };
                let extension = if let Outcome::Extend(lease) = outcome { Some(lease) } else { None };
                let is_release = matches!(outcome, Outcome::Release { .. });
                // A copy, because the claim stays valid if the request fails.
                let (mut slot, delivery) = (claimed.slot.clone(), claimed.delivery.clone());
                results[index] = apply_op(&mut slot, Op::Settle(token, outcome), || wall_time).try_into();
                if let Some(lease) = extension {
                    (claimed.slot, claimed.lease, claimed.lease_end) = (slot, lease, now + lease);
                    let invisible_time = self.compute_invisibility(delivery.broker(), lease).max_time;
                    extensions.push(async move {
                        (index, delivery.change_invisible_time(&self.queue, invisible_time, deadline).await)
                    });
                    continue;
                }
                if !is_release {
                    state.demand.record_completion(claimed.claimed_at, now);
                }
                let group = self.queue.context.group.as_str();
                let successor = slot.map(|record| OutboundMessage::from_record(key, record, Some(group.into())));
                acks.push(PendingAck { delivery, successor });
                completed.push((index, token, state.buffer.claimed.remove(&token)));
            }
        }

        let (extension_results, ack_results) =
            join(join_all(extensions), complete_deliveries(&self.queue, &acks, deadline)).await;
        for (index, result) in extension_results {
            if let Err(error) = result {
                results[index] = Err(error);
            }
        }
        let mut state = self.state.lock();
        for ((index, token, claimed), result) in completed.into_iter().zip(ack_results) {
            if let Err(error) = result {
                // The claim stays valid, so that the settlement can be retried.
                state.buffer.claimed.extend(claimed.map(|claimed| (token, claimed)));
                results[index] = Err(error);
            }
        }
        if acks.iter().any(|ack| ack.successor.is_some()) {
            state.poll_statuses.invalidate_until(Instant::now());
        }
        results
    }
}
