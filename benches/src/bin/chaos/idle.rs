//! Cases that constant load does not cover, because a busy client detects a failover at once: a producer that writes
//! once a minute and after each failover, and a queue whose only timers are far ahead.

use std::collections::HashSet;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use expiry::{ExpiryScheduler, Timer};
use expiry_conformance::history::{self, Call, Entry, Recorder, Reply};
use futures_util::future::try_join_all;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{sleep, timeout};

use crate::cluster::Cluster;
use crate::member::{Member, Role};

/// The queue of the far-ahead timers. The idle producer writes to the queue of the load.
pub const QUEUE_NAME: &str = "chaos-idle";

const PRODUCER_KEY_PREFIX: &str = "idle-producer:";
const FAR_AHEAD_KEY_PREFIX: &str = "far-ahead:";
const WRITE_INTERVAL: Duration = Duration::from_mins(1);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// The time to the first far-ahead deadline and between the later ones. The first fault begins within seconds.
const DEADLINE_INTERVAL: Duration = Duration::from_secs(45);
/// Longer than a process fault and the step after it, which precede a fault of the deployment.
const NEXT_FAULT_DELAY: Duration = Duration::from_secs(4);
/// Enough to reach most shards or partitions of a queue.
const TIMERS_PER_DEADLINE: u32 = 16;

/// Starts the idle processes for a run of `duration`, and returns when the far-ahead timers are stored.
pub fn start_idle_cases(cluster: &mut Cluster, duration: Duration) -> Result<()> {
    cluster.start_member(Role::IdleProducer, true)?;
    cluster.start_member(Role::IdleWorker, true)?;
    let deadline_count = (duration.div_duration_f64(DEADLINE_INTERVAL) as u32).max(1);
    run_far_ahead_producer(cluster, DEADLINE_INTERVAL, deadline_count)
}

/// Stores timers that become due early in the next fault, so that a stall which ends with the fault is detected.
pub fn schedule_for_next_fault(cluster: &mut Cluster) -> Result<()> {
    run_far_ahead_producer(cluster, NEXT_FAULT_DELAY, 1)
}

fn run_far_ahead_producer(cluster: &mut Cluster, interval: Duration, deadline_count: u32) -> Result<()> {
    cluster.start_member(Role::FarAheadProducer { interval, deadline_count }, false)?;
    cluster.stop_members(|member| matches!(member.role, Role::FarAheadProducer { .. }))
}

/// Makes the idle producer write now.
pub fn request_idle_writes(cluster: &mut Cluster) -> Result<()> {
    cluster.members.iter_mut().filter(|member| member.role == Role::IdleProducer).try_for_each(Member::request_write)
}

/// Fails unless the idle producer has stored the timers that were requested at `requested_at`.
pub fn check_idle_writes(cluster: &mut Cluster, requested_at: SystemTime) -> Result<()> {
    let start = requested_at.duration_since(UNIX_EPOCH)?.as_nanos() as u64;
    let (mut call_ids, mut stored_count) = (HashSet::new(), 0);
    for entry in cluster.read_entries()? {
        match entry {
            Entry::Begin { id, key, at, call: Call::Schedule { .. } }
                if *at >= start && key.starts_with(PRODUCER_KEY_PREFIX) =>
            {
                call_ids.insert(id);
            }
            Entry::End { id, reply: Reply::Created | Reply::Recorded, .. } => {
                stored_count += u32::from(call_ids.contains(id))
            }
            _ => {}
        }
    }
    let elapsed = requested_at.elapsed()?;
    ensure!(
        stored_count >= TIMERS_PER_DEADLINE,
        "the idle producer stored {stored_count} of {TIMERS_PER_DEADLINE} timers in {elapsed:.1?}"
    );
    Ok(())
}

/// Writes at the start, on each of `requests`, `WRITE_INTERVAL` after its last write, and once more at the end.
pub async fn run_idle_producer(queue: &Recorder, mut requests: UnboundedReceiver<()>) -> Result<()> {
    let mut is_stopped = false;
    for round in 0.. {
        let key_prefixes: Vec<_> =
            (0..TIMERS_PER_DEADLINE).map(|index| format!("{PRODUCER_KEY_PREFIX}{round}:{index}")).collect();
        try_join_all(key_prefixes.iter().map(|prefix| schedule_with_retries(queue, prefix, Duration::from_secs(2))))
            .await?;
        if is_stopped {
            break;
        }
        is_stopped = timeout(WRITE_INTERVAL, requests.recv()).await == Ok(None);
    }
    Ok(())
}

pub async fn schedule_far_ahead(queue: &Recorder, interval: Duration, deadline_count: u32) -> Result<()> {
    for index in 0..deadline_count * TIMERS_PER_DEADLINE {
        let key_prefix = format!("{FAR_AHEAD_KEY_PREFIX}{}:{index}", std::process::id());
        schedule_with_retries(queue, &key_prefix, interval * (1 + index / TIMERS_PER_DEADLINE)).await?;
    }
    Ok(())
}

/// Each attempt has its own key, so that one with an unknown outcome cannot hide the loss of the acknowledged one.
async fn schedule_with_retries(queue: &Recorder, key_prefix: &str, delay: Duration) -> Result<()> {
    for attempt in 1.. {
        let version = fastrand::u64(1..1 << 40);
        match queue.schedule(Timer::after(format!("{key_prefix}:{attempt}"), delay).payload(version.to_string())).await
        {
            Err(error) if !error.is_permanent() => sleep(RETRY_INTERVAL).await,
            result => return Ok(result.map(drop)?),
        }
    }
    Ok(())
}

/// Prints the report of each idle case, and fails if one had no delivery.
pub fn check_idle_cases(cluster: &mut Cluster) -> Result<()> {
    let (capabilities, max_delay) = (cluster.deployment.capabilities, cluster.max_delay);
    for (label, prefix) in [("idle writer", PRODUCER_KEY_PREFIX), ("far ahead", FAR_AHEAD_KEY_PREFIX)] {
        let is_selected = |entry: &&Entry| !matches!(entry, Entry::Begin { key, .. } if !key.starts_with(prefix));
        let entries: Vec<_> = cluster.read_entries()?.iter().filter(is_selected).cloned().collect();
        let report = history::check_history(&entries, capabilities, max_delay);
        let history::Report { write_count, failed_count, unknown_count, run_count, longest_delay, violations, .. } =
            report;
        println!(
            "{label:<12}{write_count} writes ({failed_count} failed, {unknown_count} unknown), {run_count} runs, longest delay \
             {longest_delay:.2?}, {} violations",
            violations.len()
        );
        ensure!(run_count > 0, "no timer with the key prefix {prefix:?} ran");
    }
    Ok(())
}
