//! The worker's side of a queue.
//!
//! A timer's last message arrives about `lead` early. It is *prefetched*: kept here, unacknowledged and invisible to
//! other consumers, until it is due. A claim takes it from the buffer without a request to the broker.

mod delivery;
mod delivery_buffer;
mod demand;
mod invisibility;
mod maintenance;
mod poison_isolation;
mod poll_statuses;
mod poller;
mod settle;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use expiry_core::backend::transition::claim_record;
use expiry_core::backend::{CallDeadline, Millis, sleep_at_most};
use expiry_core::{ClaimRequest, Claims, Result, Settled, Settlement, Token};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use self::delivery_buffer::{ClaimedTimer, DeliveryBuffer, PrefetchedTimer};
use self::demand::Demand;
use self::invisibility::Invisibility;
use self::maintenance::run_maintenance;
use self::poison_isolation::{Isolation, is_possible_poison};
use self::poll_statuses::PollStatuses;
use crate::queue::Queue;
use crate::remoting::Broker;

/// How long a pop waits at the broker. The broker can miss a notification, so this also bounds that lateness.
pub const POLL_TIMEOUT: Duration = Duration::from_millis(500);

/// A claim takes no more timers once their payloads reach this size.
const MAX_CLAIM_BYTES: usize = 16 << 20;

/// Starts its tasks at the first claim. Dropping it releases the prefetched timers in the background.
pub struct Consumer {
    shared: Arc<Shared>,
}

struct Shared {
    queue: Arc<Queue>,
    state: Mutex<State>,
    /// Stops the maintenance task when it is dropped.
    maintenance: Mutex<Option<DropGuard>>,
    /// The tasks that `close` waits for.
    tasks: TaskTracker,
    buffer_changed: Notify,
    demand_changed: Notify,
}

struct State {
    buffer: DeliveryBuffer,
    demand: Demand,
    poll_statuses: PollStatuses,
    isolation: Option<Isolation>,
    /// The lease of the latest claim, and so probably of the next.
    lease: Duration,
    last_token: Token,
}

impl Consumer {
    pub fn new(queue: Arc<Queue>) -> Self {
        let state = Mutex::new(State {
            buffer: DeliveryBuffer::default(),
            demand: Demand::new(Instant::now()),
            poll_statuses: PollStatuses::default(),
            isolation: None,
            lease: Duration::ZERO,
            last_token: Token::random(),
        });
        let shared = Shared {
            queue,
            state,
            maintenance: Mutex::default(),
            tasks: TaskTracker::new(),
            buffer_changed: Notify::new(),
            demand_changed: Notify::new(),
        };
        Self { shared: Arc::new(shared) }
    }

    pub async fn wait_until_due(&self) -> Result<()> {
        let shared = &self.shared;
        shared.state.lock().demand.waiter_count += 1;
        shared.demand_changed.notify_waiters();
        let _waiter = std::mem::DropGuard::new((), |()| {
            let demand = &mut shared.state.lock().demand;
            demand.waiter_count -= 1;
            demand.last_request_at = Instant::now();
        });
        loop {
            let buffer_changed = shared.buffer_changed.notified();
            // Popping starts with a claim, because a pop needs the lease.
            if shared.maintenance.lock().is_none() {
                return Ok(());
            }
            let first_due_time = {
                let state = shared.state.lock();
                if state.poll_statuses.are_drained(Instant::now()) {
                    return Ok(());
                }
                state.check_outage()?;
                state.buffer.first_due_time()
            };
            match first_due_time.map(|due| due.duration_since(SystemTime::now())) {
                Some(Duration::ZERO) => return Ok(()),
                Some(remaining) => tokio::select! {
                    () = buffer_changed => {}
                    () = sleep_at_most(remaining) => {}
                },
                None => buffer_changed.await,
            }
        }
    }

    pub async fn claim_timers(&self, request: ClaimRequest, deadline: CallDeadline) -> Result<Claims> {
        let shared = &self.shared;
        let (claims, has_possible_poison) = shared.lease_due_timers(request)?;
        shared.maintenance.lock().get_or_insert_with(|| {
            let stop = CancellationToken::new();
            shared.tasks.spawn(run_maintenance(shared.clone(), stop.clone()));
            stop.drop_guard()
        });
        shared.demand_changed.notify_waiters();
        if has_possible_poison {
            shared.isolate_poison_timer(deadline.remaining_time().min(request.lease / 2)).await;
        }
        Ok(claims)
    }

    pub async fn settle_claims(&self, settlements: Vec<Settlement>, deadline: CallDeadline) -> Vec<Result<Settled>> {
        self.shared.settle_claims(settlements, deadline).await
    }

    /// Stops popping and releases the prefetched timers. Claims stay valid, and the next one restarts maintenance.
    pub fn stop_consuming(&self) {
        *self.shared.maintenance.lock() = None;
        self.shared.buffer_changed.notify_waiters();
    }

    /// Stops popping, and waits until the prefetched timers are released.
    pub async fn close(&self) {
        self.stop_consuming();
        self.shared.tasks.close();
        self.shared.tasks.wait().await;
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.stop_consuming();
    }
}

impl State {
    /// An outage is reported only when the buffer is empty, because a worker backs off after an error.
    fn check_outage(&self) -> Result<()> {
        match self.buffer.first_due_time() {
            Some(_) => Ok(()),
            None => self.poll_statuses.find_outage_error().map_or(Ok(()), Err),
        }
    }
}

impl Shared {
    /// Also returns whether the last timer is a possible poison timer, which ends a claim.
    fn lease_due_timers(&self, ClaimRequest { limit, lease }: ClaimRequest) -> Result<(Claims, bool)> {
        let state = &mut *self.state.lock();
        let (now, store_time) = (Instant::now(), SystemTime::now());
        (state.lease, state.demand.last_request_at, state.demand.shortfall) = (lease, now, limit);
        state.check_outage()?;

        let claim_time = Millis::floor(store_time);
        let (mut timers, mut payload_bytes, mut has_possible_poison) = (Vec::new(), 0, false);
        while timers.len() < limit
            && payload_bytes < MAX_CLAIM_BYTES
            && !has_possible_poison
            && let Some(PrefetchedTimer { timer, delivery, .. }) = state.buffer.take_due(claim_time)
        {
            if delivery.is_visible(now) {
                continue;
            }
            let token = Token(state.last_token.0.wrapping_add(1));
            state.last_token = token;
            if is_possible_poison(&timer) {
                (state.isolation, has_possible_poison) = (Some(Isolation::new(token, now)), true);
            }
            let (key, record) = timer.into_record();
            payload_bytes += record.payload.len();
            let mut slot = Some(record);
            timers.extend(claim_record(&mut slot, &key, token, lease, claim_time));
            let claimed = ClaimedTimer { key, slot, delivery, claimed_at: now, lease, lease_end: now + lease };
            state.buffer.claimed.insert(token, claimed);
        }
        state.demand.shortfall -= timers.len();
        let is_catching_up = state.poll_statuses.record_claim(!timers.is_empty(), now);
        Ok((Claims { timers, store_time, is_catching_up }, has_possible_poison))
    }

    fn compute_invisibility(&self, broker: &Broker, lease: Duration) -> Invisibility {
        Invisibility::new(lease, &broker.settings(), &self.queue.context.delay_policy)
    }
}
