//! The timers that this process has popped: prefetched until they are due, then claimed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use expiry_core::backend::Millis;
use expiry_core::backend::transition::Record;
use expiry_core::{Key, Token};
use foldhash::HashMap;
use tokio::time::Instant;

use super::delivery::{Delivery, PendingAck};
use super::demand::CLAIM_WAIT_TIMEOUT;
use crate::envelope::Envelope;
use crate::queue::OutboundMessage;

const MAX_PREFETCHED_BYTES: usize = 32 << 20;

pub struct PrefetchedTimer {
    pub timer: Envelope,
    pub delivery: Arc<Delivery>,
    /// The later of its arrival and its due time.
    pub claimable_from: Instant,
}

impl PrefetchedTimer {
    /// A release sends the timer to the topic again, for any worker of its group, and consumes no attempt.
    pub fn into_release(self) -> PendingAck {
        PendingAck { delivery: self.delivery, successor: Some(OutboundMessage::Timer(self.timer)) }
    }
}

pub struct ClaimedTimer {
    pub key: Key,
    /// The running record, as `claim_record` left it.
    pub slot: Option<Record>,
    pub delivery: Arc<Delivery>,
    pub claimed_at: Instant,
    /// The duration of the claim or of its latest extension.
    pub lease: Duration,
    pub lease_end: Instant,
}

#[derive(Default)]
pub struct DeliveryBuffer {
    /// Ordered by due time, then by arrival.
    prefetched: BTreeMap<(Millis, u64), PrefetchedTimer>,
    prefetched_bytes: usize,
    arrival_count: u64,
    pub claimed: HashMap<Token, ClaimedTimer>,
}

impl DeliveryBuffer {
    pub fn insert(&mut self, prefetched: PrefetchedTimer) {
        self.arrival_count += 1;
        self.prefetched_bytes += prefetched.timer.payload.len();
        self.prefetched.insert((prefetched.timer.due, self.arrival_count), prefetched);
    }

    /// Returns how many more timers may be prefetched, out of `limit`.
    pub fn compute_capacity(&self, limit: usize) -> usize {
        if self.prefetched_bytes < MAX_PREFETCHED_BYTES { limit.saturating_sub(self.prefetched.len()) } else { 0 }
    }

    pub fn first_due_time(&self) -> Option<Millis> {
        self.prefetched.first_key_value().map(|((due, _), _)| *due)
    }

    pub fn count_due(&self, now: Millis, limit: usize) -> usize {
        match self.prefetched.last_key_value() {
            Some(((due, _), _)) if *due > now => self.prefetched.range(..=(now, u64::MAX)).take(limit).count(),
            _ => self.prefetched.len().min(limit),
        }
    }

    pub fn iter_prefetched(&self) -> impl Iterator<Item = &PrefetchedTimer> {
        self.prefetched.values()
    }

    pub fn take_due(&mut self, now: Millis) -> Option<PrefetchedTimer> {
        let prefetched = self.prefetched.first_entry().filter(|first| first.key().0 <= now)?.remove();
        self.prefetched_bytes -= prefetched.timer.payload.len();
        Some(prefetched)
    }

    pub fn take_all(&mut self) -> Vec<PrefetchedTimer> {
        self.take_if(|_| true)
    }

    /// Takes the timers that have exceeded [`CLAIM_WAIT_TIMEOUT`], except the first `retained_count`.
    pub fn take_unclaimed(&mut self, now: Instant, retained_count: usize) -> Vec<PrefetchedTimer> {
        let mut visited_count = 0;
        self.take_if(|prefetched| {
            visited_count += 1;
            visited_count > retained_count && now > prefetched.claimable_from + CLAIM_WAIT_TIMEOUT
        })
    }

    /// Removes the timers that the broker redelivers.
    pub fn remove_expired(&mut self, now: Instant) {
        self.take_if(|prefetched| prefetched.delivery.is_visible(now));
        self.claimed.retain(|_, claimed| !claimed.delivery.is_stale(now));
    }

    pub fn take_if(&mut self, mut predicate: impl FnMut(&PrefetchedTimer) -> bool) -> Vec<PrefetchedTimer> {
        let entries = self.prefetched.extract_if(.., |_, prefetched| predicate(prefetched));
        let taken: Vec<_> = entries.map(|(_, prefetched)| prefetched).collect();
        self.prefetched_bytes -= taken.iter().map(|prefetched| prefetched.timer.payload.len()).sum::<usize>();
        taken
    }
}
