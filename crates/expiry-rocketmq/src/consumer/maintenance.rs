//! The consumer's background task: it runs a poller for each broker, and renews or releases what they popped.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Shared;
use super::delivery::forward_messages;
use super::delivery_buffer::PrefetchedTimer;
use super::poller::Poller;
use crate::remoting::Broker;

const MAINTENANCE_INTERVAL: Duration = Duration::from_millis(200);
/// Small enough that the batch's successors are stored within one `timeout`.
const MAX_RELEASE_BATCH_SIZE: usize = 1024;

/// Runs until `stop` is cancelled, then releases the prefetched timers.
pub async fn run_maintenance(shared: Arc<Shared>, stop: CancellationToken) {
    let (mut pollers, mut tasks) = (Vec::new(), JoinSet::new());
    while !stop.is_cancelled() {
        update_pollers(&shared, &mut pollers, &mut tasks);
        release_unclaimed_timers(&shared, &mut tasks);
        renew_invisibility(&shared, &mut tasks);
        shared.demand_changed.notify_waiters();
        while tasks.try_join_next().is_some() {}
        stop.run_until_cancelled(sleep(MAINTENANCE_INTERVAL)).await;
    }
    drop(pollers);
    // An unresponsive broker can block its poller for a whole `timeout`, so the first release does not wait for it.
    let take_all = || shared.state.lock().buffer.take_all();
    let prefetched = take_all();
    renew_invisibility(&shared, &mut tasks);
    release_timers(shared.clone(), prefetched).await;
    while tasks.join_next().await.is_some() {}
    release_timers(shared.clone(), take_all()).await;
}

fn update_pollers(shared: &Arc<Shared>, pollers: &mut Vec<(Arc<Broker>, DropGuard)>, tasks: &mut JoinSet<()>) {
    let brokers = shared.queue.topic.get_readable_brokers();
    pollers.retain(|(polled, _)| brokers.iter().any(|broker| Arc::ptr_eq(broker, polled)));
    for broker in brokers {
        if !pollers.iter().any(|(polled, _)| Arc::ptr_eq(&broker, polled)) {
            let stop = CancellationToken::new();
            tasks.spawn(Poller::new(shared.clone(), broker.clone()).run_until_stopped(stop.clone()));
            pollers.push((broker, stop.drop_guard()));
        }
    }
}

/// Another worker may have free slots for the timers that this process does not claim.
fn release_unclaimed_timers(shared: &Arc<Shared>, tasks: &mut JoinSet<()>) {
    let (now, state) = (Instant::now(), &mut *shared.state.lock());
    state.buffer.remove_expired(now);
    let unclaimed = match state.demand.is_active(now) {
        true => state.buffer.take_unclaimed(now, state.demand.count_fast_completions(now)),
        false => state.buffer.take_all(),
    };
    if !unclaimed.is_empty() {
        tasks.spawn(release_timers(shared.clone(), unclaimed));
    }
}

fn renew_invisibility(shared: &Shared, tasks: &mut JoinSet<()>) {
    let state = shared.state.lock();
    let now = Instant::now();
    let prefetched = state.buffer.iter_prefetched().map(|timer| (&timer.delivery, state.lease, Duration::MAX));
    let claimed = state.buffer.claimed.values();
    let claimed = claimed.map(|timer| (&timer.delivery, timer.lease, timer.lease_end.saturating_duration_since(now)));
    for (delivery, lease, required) in prefetched.chain(claimed) {
        let remaining = delivery.invisible_until().saturating_duration_since(now);
        if let Some(invisible_time) =
            shared.compute_invisibility(delivery.broker(), lease).plan_renewal(remaining, required)
            && !delivery.has_request_in_flight()
        {
            let (queue, delivery) = (shared.queue.clone(), delivery.clone());
            tasks.spawn(async move {
                if let Err(error) =
                    delivery.change_invisible_time(&queue, invisible_time, queue.create_deadline()).await
                {
                    tracing::debug!(queue = queue.name, %error, "could not renew a timer's invisible time");
                }
            });
        }
    }
}

async fn release_timers(shared: Arc<Shared>, mut timers: Vec<PrefetchedTimer>) {
    while !timers.is_empty() {
        let (now, batch) = (Instant::now(), timers.drain(..timers.len().min(MAX_RELEASE_BATCH_SIZE)));
        let acks = batch.filter(|timer| !timer.delivery.is_visible(now)).map(PrefetchedTimer::into_release).collect();
        forward_messages(shared.queue.clone(), acks).await;
        shared.state.lock().poll_statuses.invalidate_until(Instant::now());
    }
}
