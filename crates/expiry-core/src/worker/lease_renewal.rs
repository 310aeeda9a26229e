//! Renews the leases of running timers, and releases timers that have waited too long for a handler.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep};

use super::active_leases::{Interruption, LeaseHandle};
use super::claim_buffer::BufferState;
use super::context::WorkerContext;
use super::retry_log::RetryLog;
use crate::{Key, Outcome, Settled, Settlement};

/// The longest that a claimed timer waits for a handler.
const PREFETCH_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) async fn run_lease_renewal(context: Arc<WorkerContext>) {
    let WorkerContext { buffer, settings, .. } = &*context;
    let prefetch_timeout = PREFETCH_TIMEOUT.min(settings.renewal_interval());
    // A renewal is never resent, and a slow one must not delay the next, which supersedes it.
    let mut renewals = FuturesUnordered::new();
    loop {
        let wait_for_tick = async {
            if buffer.check_condition(BufferState::holds_no_lease) {
                buffer.has_leases.notified().await;
            }
            sleep(prefetch_timeout / 2).await;
        };
        renewals.by_ref().chain(futures_util::stream::pending()).take_until(wait_for_tick).count().await;

        let now = Instant::now();
        if let Some(limit) = now.checked_sub(prefetch_timeout) {
            buffer.release_older_than(limit);
        }
        // During an outage, renewals of watched leases would otherwise accumulate in the backend.
        for (queue_index, leases) in take_due_renewals(&context, now, renewals.is_empty()) {
            renewals.push(renew_leases(&context, queue_index, leases));
        }
    }
}

/// Returns the leases to renew now, by queue index. It also marks those that have expired as lost.
fn take_due_renewals(
    context: &WorkerContext,
    now: Instant,
    includes_watched: bool,
) -> BTreeMap<usize, Vec<(Key, LeaseHandle)>> {
    let mut renewals = BTreeMap::<_, Vec<_>>::new();
    for slot in &context.slot_leases {
        for (lease_index, lease) in slot.leases.lock().iter_mut().enumerate() {
            if !lease.is_completed && lease.interruption.is_none() && now - lease.confirmed_at >= context.settings.lease
            {
                lease.interruption = Some(Interruption::LeaseLost);
                slot.notify_watchers();
            }
            let is_watched = includes_watched && lease.is_watched && lease.interruption.is_none();
            if !lease.is_completed && (is_watched || now - lease.renewed_at >= context.settings.renewal_interval()) {
                lease.renewed_at = now;
                let handle =
                    LeaseHandle { slot: slot.clone(), lease_index, queue_index: lease.queue_index, token: lease.token };
                renewals.entry(lease.queue_index).or_default().push((lease.key.clone(), handle));
            }
        }
    }
    renewals
}

/// After a stale result the handler continues, and its own outcome is rejected and counted.
async fn renew_leases(context: &WorkerContext, queue_index: usize, leases: Vec<(Key, LeaseHandle)>) {
    let (outcome, sent_at) = (Outcome::Extend(context.settings.lease), Instant::now());
    let create_settlement = |(key, handle): &(Key, LeaseHandle)| Settlement {
        key: key.clone(),
        token: handle.token,
        outcome: outcome.clone(),
    };
    let results = context.queues[queue_index].settle_claims(leases.iter().map(create_settlement).collect()).await;
    let results = results.unwrap_or_else(|error| vec![Err(error)]);
    for ((key, handle), result) in leases.iter().zip(&results) {
        match result {
            Ok(Settled::ExtendedAfterCancel) => handle.record_interruption(key, Interruption::Cancelled),
            Ok(Settled::ExtendedAfterReplace) => handle.record_interruption(key, Interruption::Replaced),
            Ok(Settled::Stale) => handle.record_interruption(key, Interruption::LeaseLost),
            Ok(Settled::Applied | Settled::Superseded) => handle.confirm_renewal(key, sent_at),
            Err(error) => error.resume_backend_panic(),
        }
    }
    if let Some(error) = results.into_iter().find_map(Result::err) {
        RetryLog::default().record_failure(context.reporters[queue_index].queue(), "renew leases", &error);
    }
}
