//! Pops from one broker while there is demand, and buffers or forwards each message.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use expiry_core::backend::Millis;
use expiry_core::backend::transition::{Op, apply_op, claim_record};
use expiry_core::{Outcome, Result, Token};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::Shared;
use super::delivery::{Delivery, PendingAck, forward_messages};
use super::delivery_buffer::PrefetchedTimer;
use super::poison_isolation::is_possible_poison;
use super::poll_statuses::{PollStatus, PollerId};
use crate::envelope::Envelope;
use crate::queue::{DEFERRAL_DELAY, OutboundMessage};
use crate::remoting::{Broker, MAX_POP_COUNT, OutgoingMessage, PopRequest, PopResponse, Receipt, StoredMessage};

const MAX_CONCURRENT_POPS: usize = 32;
/// With RocksDB pop state, the broker serves one pop of a group and topic at a time, and returns nothing to the others.
const MAX_CONCURRENT_ROCKSDB_POPS: usize = 3;
/// Maximum number of pops still forwarding early or unreadable messages.
const MAX_FORWARD_TASKS: usize = 8;
const RETRY_DELAY: Duration = Duration::from_millis(200);

pub struct Poller {
    shared: Arc<Shared>,
    broker: Arc<Broker>,
    id: PollerId,
    /// The sum of `count` over the pops in flight.
    requested_count: usize,
    has_more: bool,
    /// The latest messages were not due yet, so the next ones will probably not add to the backlog either.
    is_ahead: bool,
    retry_at: Option<Instant>,
    is_failing: bool,
}

#[derive(Clone, Copy)]
struct PopPlan {
    count: usize,
    poll_timeout: Duration,
}

struct CompletedPop {
    plan: PopPlan,
    requested_at: Instant,
    invisible_until: Instant,
    result: Result<PopResponse>,
}

impl Poller {
    pub fn new(shared: Arc<Shared>, broker: Arc<Broker>) -> Self {
        let id = shared.state.lock().poll_statuses.add_poller();
        Self {
            shared,
            broker,
            id,
            requested_count: 0,
            has_more: false,
            is_ahead: false,
            retry_at: None,
            is_failing: false,
        }
    }

    /// After `stop` it waits for the pops in flight, because dropping one would leave its messages invisible.
    pub async fn run_until_stopped(mut self, stop: CancellationToken) {
        let shared = self.shared.clone();
        let (mut pops, mut forward_tasks) = (FuturesUnordered::new(), FuturesUnordered::new());
        loop {
            let demand_changed = shared.demand_changed.notified();
            let is_stopping = stop.is_cancelled();
            if pops.is_empty() && forward_tasks.is_empty() {
                self.mark_idle();
                if is_stopping {
                    return;
                }
            }
            while !is_stopping
                && forward_tasks.len() < MAX_FORWARD_TASKS
                && let Some(plan) = self.plan_pop(pops.len())
            {
                self.requested_count += plan.count;
                pops.push(pop_messages(&shared, self.broker.clone(), plan));
            }
            let retry_at = self.retry_at;
            tokio::select! {
                Some(pop) = pops.next() => {
                    let acks = self.process_pop(pop);
                    if !acks.is_empty() {
                        forward_tasks.push(forward_messages(shared.queue.clone(), acks));
                    }
                }
                Some(()) = forward_tasks.next() => {}
                () = demand_changed => {}
                () = async { sleep_until(retry_at.unwrap_or_else(Instant::now)).await }, if retry_at.is_some() => {
                    self.retry_at = None;
                }
                () = stop.cancelled(), if !is_stopping => {}
            }
        }
    }

    fn mark_idle(&self) {
        let mut state = self.shared.state.lock();
        state.poll_statuses.mark_idle(self.id);
        if state.are_pops_paused(Instant::now()) {
            self.shared.buffer_changed.notify_waiters();
        }
    }

    /// Returns the next pop to start, if there is demand for one beside the `in_flight_count` others.
    fn plan_pop(&self, in_flight_count: usize) -> Option<PopPlan> {
        let max_in_flight = match (self.has_more, self.broker.settings().has_rocksdb_pop_state) {
            (false, _) => 1,
            (true, true) => MAX_CONCURRENT_ROCKSDB_POPS,
            (true, false) => MAX_CONCURRENT_POPS,
        };
        if self.retry_at.is_some() || in_flight_count >= max_in_flight {
            return None;
        }
        let (now, mut state) = (Instant::now(), self.shared.state.lock());
        if state.are_pops_paused(now) {
            return None;
        }
        // A failing broker is retried even without demand, or its error would be reported after it has recovered.
        let limit = state.demand.compute_prefetch_limit(now).max(self.is_failing.into());
        let shortfall = limit - state.buffer.count_due(Millis::floor(SystemTime::now()), limit);
        let shortfall =
            if self.is_ahead && shortfall > 0 { MAX_POP_COUNT } else { shortfall.saturating_sub(self.requested_count) };
        let capacity =
            state.buffer.compute_capacity(self.shared.queue.context.hold).saturating_sub(self.requested_count);
        let count = shortfall.min(capacity).min(MAX_POP_COUNT);
        // A pop costs the broker the same at any size, so only the first may be small.
        if count == 0 || (count < MAX_POP_COUNT && in_flight_count > 0) {
            return None;
        }
        state.poll_statuses.mark_busy(self.id, now);
        // A pop that loses the broker's lock to another would wait in the long poll, despite the backlog.
        let poll_timeout = if in_flight_count == 0 { state.get_poll_timeout(now) } else { Duration::ZERO };
        Some(PopPlan { count, poll_timeout })
    }

    /// Buffers the timers that are due soon, and returns the other messages.
    fn process_pop(
        &mut self,
        CompletedPop { plan, requested_at, invisible_until, result }: CompletedPop,
    ) -> Vec<PendingAck> {
        self.requested_count -= plan.count;
        let now = Instant::now();
        let (status, messages) = match result {
            // Concurrent pops compete for a lock, so only one that ran alone shows that the broker is drained.
            Ok(PopResponse { messages, has_more: false })
                if self.requested_count == 0 && !plan.poll_timeout.is_zero() =>
            {
                self.has_more = false;
                (PollStatus::Drained { requested_at, received_at: now }, messages)
            }
            Ok(PopResponse { messages, has_more }) => {
                self.has_more = has_more && !messages.is_empty();
                (PollStatus::HasMore, messages)
            }
            Err(error) => {
                if !self.is_failing {
                    tracing::warn!(queue = self.shared.queue.name, %error, "cannot receive timers; retrying");
                }
                (self.has_more, self.retry_at) = (false, Some(now + RETRY_DELAY));
                (PollStatus::Failed(error), Vec::new())
            }
        };
        self.is_failing = matches!(status, PollStatus::Failed(_));
        let (timers, mut acks) = self.decode_messages(messages, invisible_until, now);

        let mut state = self.shared.state.lock();
        for prefetched in timers {
            if !is_possible_poison(&prefetched.timer) || !state.is_isolating(now) {
                state.buffer.insert(prefetched);
            } else if state.are_pops_paused(now) {
                acks.push(prefetched.into_release());
            } else {
                // Pops have resumed beside a slow handler, so a release without a delay would return immediately.
                state.poll_statuses.invalidate_until(now + DEFERRAL_DELAY + 2 * self.broker.settings().precision);
                let PrefetchedTimer { timer, delivery, .. } = prefetched;
                acks.push(PendingAck { delivery, successor: Some(OutboundMessage::Deferred(timer)) });
            }
        }
        state.poll_statuses.set_status(self.id, status);
        drop(state);
        self.shared.buffer_changed.notify_waiters();
        acks
    }

    /// Returns the timers within the prefetch window, and the messages to forward, quarantine or skip.
    fn decode_messages(
        &mut self,
        messages: Vec<(StoredMessage, Receipt)>,
        invisible_until: Instant,
        now: Instant,
    ) -> (Vec<PrefetchedTimer>, Vec<PendingAck>) {
        self.is_ahead = !messages.is_empty();
        let (wall_time, context) = (SystemTime::now(), &self.shared.queue.context);
        let prefetch_window = context.delay_policy.compute_prefetch_window(&self.broker.settings());
        let (mut timers, mut acks) = (Vec::with_capacity(messages.len()), Vec::new());
        for (message, receipt) in messages {
            let delivery = Delivery::new(self.broker.clone(), receipt, invisible_until);
            let successor = match Envelope::decode_body(&message.body) {
                Err(reason) => Some(self.build_quarantine_message(&message, reason)),
                Ok(Envelope { group: Some(group), .. }) if group != context.group => None,
                Ok(mut timer) => {
                    timer.group = Some(context.group.as_str().into());
                    let remaining = timer.due.duration_since(wall_time);
                    // A timer that is redelivered before it is due cannot have been claimed.
                    if remaining.is_zero() {
                        timer = replay_expired_leases(timer, message.redelivery_count, wall_time);
                        self.is_ahead = false;
                    }
                    if remaining <= prefetch_window {
                        timers.push(PrefetchedTimer { timer, delivery, claimable_from: now + remaining });
                        continue;
                    }
                    Some(OutboundMessage::Timer(timer))
                }
            };
            acks.push(PendingAck { delivery, successor });
        }
        (timers, acks)
    }

    /// Copies `message` for the dead topic, without the properties that would delay or redirect it.
    fn build_quarantine_message(&self, message: &StoredMessage, reason: &str) -> OutboundMessage {
        tracing::warn!(queue = self.shared.queue.name, reason, "moving a message to the topic of dead timers");
        let mut copy = OutgoingMessage::new(message.body.clone()).property("EXPIRY_SET_ASIDE", reason);
        copy.compression = message.compression;
        for name in ["KEYS", "TAGS", "UNIQ_KEY"] {
            if let Some(value) = message.get_property(name) {
                copy = copy.property(name, value);
            }
        }
        OutboundMessage::Dead(copy)
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        self.shared.state.lock().poll_statuses.remove_poller(self.id);
    }
}

/// Counts each redelivery of a due `timer` as a claim whose lease expired, up to the range of `expired_lease_count`.
fn replay_expired_leases(mut timer: Envelope, redelivery_count: u32, now: SystemTime) -> Envelope {
    if redelivery_count == 0 {
        return timer;
    }
    let (group, token) = (timer.group.take(), Token(0));
    let (key, record) = timer.into_record();
    let mut slot = Some(record);
    // Only the next claim counts a lease expiry, so there is one more claim, which is released.
    for _ in 0..=redelivery_count.min(u8::MAX.into()) {
        claim_record(&mut slot, &key, token, Duration::ZERO, Millis::floor(now));
    }
    apply_op(&mut slot, Op::Settle(token, Outcome::RELEASE), || now);
    Envelope::from_record(key, slot.expect("a release keeps the record"), group)
}

async fn pop_messages(shared: &Shared, broker: Arc<Broker>, plan: PopPlan) -> CompletedPop {
    // Connecting reads the settings that determine the invisible time.
    let connect_result = broker.connect(broker.create_deadline()).await;
    let lease = shared.state.lock().lease;
    let (queue, invisible_time) = (&shared.queue, shared.compute_invisibility(&broker, lease).max_time);
    let PopPlan { count, poll_timeout } = plan;
    let request =
        PopRequest { topic: &queue.topic.spec, group: &queue.context.group, count, invisible_time, poll_timeout };
    let requested_at = Instant::now();
    let result = async { connect_result.map(|()| broker.pop(request))?.await }.await;
    CompletedPop { plan, requested_at, invisible_until: requested_at + invisible_time, result }
}
