//! Settles claims whose partition has moved, as commands for its new owner.
//!
//! So a rebalance neither waits for a handler nor repeats one. A command that is stored before its lease expires is
//! applied before the timer can be claimed again, like a cancel that is stored before the deadline.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use expiry_core::backend::transition::{self, Op, Record};
use expiry_core::backend::{CallDeadline, Millis, Write};
use expiry_core::{Error, ErrorReason, Outcome, Result, Settled};
use tokio::time::{timeout, timeout_at};

use crate::commands::CommandSender;
use crate::inspector::Inspector;
use crate::partition_state::SortedTimers;

/// How long an outcome waits for the replay. A longer wait could exceed its lease or the worker's grace period.
const REPLAY_TIMEOUT: Duration = Duration::from_secs(3);

/// Sends settlements that all belong to `partition`, and computes their results from a replay.
pub async fn send_settlements(
    commands: &CommandSender,
    inspector: &Inspector,
    partition: i32,
    writes: Arc<[Write]>,
    deadline: CallDeadline,
) -> Result<Vec<Result<Settled>>> {
    let read_records = || {
        let writes = writes.clone();
        inspector.read_timers(partition, move |timers| {
            SortedTimers::from_iter(
                writes.iter().filter_map(|Write { key, .. }| Some((key.clone(), timers.get(key)?.clone()))),
            )
        })
    };
    let read_after_send =
        async || deadline.limit_read("a partition's replay", read_records()).await.map_err(Error::into_outcome_unknown);
    let replay_timeout = REPLAY_TIMEOUT.min(Duration::from_millis(deadline.remaining_time().as_millis() as u64 / 2));
    let create_late_error = || {
        let message = format!("settlement result unknown: replay of partition {partition} exceeded {replay_timeout:?}");
        Error::outcome_unknown(message).with_reason(ErrorReason::TimedOut)
    };

    let mut is_replay_late = false;
    // A renewal must not wait for a replay. It keeps its token, so a later replay gives the same result.
    let (send_results, mut records) =
        if writes.iter().all(|write| matches!(write.op, Op::Settle(_, Outcome::Extend(_)))) {
            (commands.send_writes(&writes, deadline).await, read_after_send().await?)
        } else {
            let mut replay = pin!(read_records());
            match timeout(replay_timeout, &mut replay).await {
                Ok(Err(error)) => return Err(error),
                Ok(Ok(records)) => (commands.send_writes(&writes, deadline).await, records),
                Err(_) => {
                    is_replay_late = true;
                    let send_results = commands.send_writes(&writes, deadline).await;
                    let result = timeout_at(deadline.expires_at(), replay).await.map_err(|_| create_late_error())?;
                    (send_results, result.map_err(Error::into_outcome_unknown)?)
                }
            }
        };

    // After its lease, a command races with the next claim, and has lost if the timer now has that claim's token.
    let now = SystemTime::now();
    let is_lease_expired = |record: &Record| record.phase.token().is_some() && record.next_claim <= Millis::floor(now);
    if records.values().any(is_lease_expired) {
        for (key, new) in read_after_send().await? {
            if let Some(old) = records.get_mut(&key).filter(|old| is_lease_expired(old) && new.phase.token().is_some())
            {
                *old = new;
            }
        }
    }
    let compute_result = |(Write { key, op }, send_result): (&Write, Result<()>)| {
        let mut slot = records.remove(key);
        let result = transition::apply_op(&mut slot, op.clone(), || now);
        records.extend(slot.map(|record| (key.clone(), record)));
        match send_result.and(result.try_into()) {
            // The replay may include this settlement, whose token then appears stale.
            Ok(Settled::Stale) if is_replay_late => Err(create_late_error()),
            result => result,
        }
    };
    Ok(writes.iter().zip(send_results).map(compute_result).collect())
}
