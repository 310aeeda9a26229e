//! Keeps a possible poison timer's crash from counting against other such timers.
//!
//! The broker counts a redelivery for every message that a crashed process had popped, whether it was claimed or only
//! prefetched, and the worker makes a timer dead at its third lease expiry. So while a timer with two lease expiries
//! runs, the process holds no other.

use std::time::Duration;

use expiry_core::Token;
use tokio::time::{Instant, timeout};

use super::delivery::forward_messages;
use super::delivery_buffer::PrefetchedTimer;
use super::{POLL_TIMEOUT, Shared, State};
use crate::envelope::Envelope;

/// The worker's threshold for running a timer in isolation.
const POISON_LEASE_EXPIRY_COUNT: u8 = 2;
/// The longest that a claim waits for releases and for pops in flight.
pub const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long pops stay paused while a possible poison timer runs. It is below `lead`, so other timers are not late.
const POP_PAUSE_TIMEOUT: Duration = Duration::from_millis(500);
/// Possible poison timers arrive in groups, and each claim of one waits for the pops in flight. So for this long after
/// such a claim, pops wait only for [`SHORT_POLL_TIMEOUT`].
const SHORT_POLL_PERIOD: Duration = Duration::from_secs(3);
const SHORT_POLL_TIMEOUT: Duration = Duration::from_millis(70);

pub fn is_possible_poison(timer: &Envelope) -> bool {
    timer.expired_lease_count >= POISON_LEASE_EXPIRY_COUNT
}

/// The latest claim of a possible poison timer.
#[derive(Clone, Copy)]
pub struct Isolation {
    token: Token,
    claimed_at: Instant,
    pops_paused_until: Instant,
}

impl Isolation {
    pub fn new(token: Token, now: Instant) -> Self {
        Self { token, claimed_at: now, pops_paused_until: now + RELEASE_TIMEOUT + POP_PAUSE_TIMEOUT }
    }
}

impl State {
    pub(super) fn is_isolating(&self, now: Instant) -> bool {
        let claimed = self.isolation.and_then(|isolation| self.buffer.claimed.get(&isolation.token));
        claimed.is_some_and(|claimed| now < claimed.lease_end)
    }

    pub(super) fn are_pops_paused(&self, now: Instant) -> bool {
        self.isolation.is_some_and(|isolation| now < isolation.pops_paused_until) && self.is_isolating(now)
    }

    pub(super) fn get_poll_timeout(&self, now: Instant) -> Duration {
        match self.isolation {
            Some(isolation) if now < isolation.claimed_at + SHORT_POLL_PERIOD => SHORT_POLL_TIMEOUT,
            _ => POLL_TIMEOUT,
        }
    }
}

impl Shared {
    /// Releases the other possible poison timers, and waits until the pollers have released those in flight.
    pub(super) async fn isolate_poison_timer(&self, max_wait: Duration) {
        let prefetched = self.state.lock().buffer.take_if(|prefetched| is_possible_poison(&prefetched.timer));
        let acks = prefetched.into_iter().map(PrefetchedTimer::into_release).collect();
        // In a task, so that the timeout cannot cancel a release between its send and its acknowledgement.
        let release = self.tasks.spawn(forward_messages(self.queue.clone(), acks));
        let wait = async {
            let _ = release.await;
            loop {
                let buffer_changed = self.buffer_changed.notified();
                if self.state.lock().poll_statuses.are_idle(Instant::now(), RELEASE_TIMEOUT) {
                    break;
                }
                buffer_changed.await;
            }
        };
        if timeout(RELEASE_TIMEOUT.min(max_wait), wait).await.is_err() {
            tracing::debug!(queue = self.queue.name, "timed out releasing timers before a possible poison timer runs");
        }
        let (now, mut state) = (Instant::now(), self.state.lock());
        state.poll_statuses.invalidate_until(now);
        if let Some(isolation) = &mut state.isolation {
            isolation.pops_paused_until = now + POP_PAUSE_TIMEOUT;
        }
    }
}
