//! The scenarios of `--drill`, each of which measures the recovery from one fault.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use expiry_conformance::history::{Call, Effect, Entry, Reply};
use expiry_core::backend::{DEFAULT_TIMEOUT, StoreUrl};

use crate::cluster::{Cluster, is_run};
use crate::faults::RECOVERY_WINDOW;
use crate::member::{Member, Role};

const SECOND: Duration = Duration::from_secs(1);
/// The default lease of a `Worker`.
const LEASE: Duration = Duration::from_secs(15);
const MAX_GROWTH_KIB: u64 = 64 << 10;

/// Returns the id, start time and details of each call that began after `from`.
fn list_calls(entries: &[Entry], from: SystemTime) -> impl Iterator<Item = (u64, SystemTime, Call)> {
    let calls = entries.iter().filter_map(|entry| match entry {
        Entry::Begin { id, at, call, .. } => Some((*id, UNIX_EPOCH + Duration::from_nanos(*at), *call)),
        _ => None,
    });
    calls.filter(move |(_, at, _)| *at > from)
}

/// Returns the time of each timer version's first run after `from`.
fn find_first_runs(entries: &[Entry], from: SystemTime) -> HashMap<u64, SystemTime> {
    let mut runs = HashMap::new();
    for (_, at, call) in list_calls(entries, from) {
        if let Call::Run { version, .. } = call {
            runs.entry(version).and_modify(|first| *first = at.min(*first)).or_insert(at);
        }
    }
    runs
}

/// Kills a worker just after it has renewed its leases, which is the worst case for recovery time.
pub fn measure_worker_kill(cluster: &mut Cluster) -> Result<()> {
    cluster.max_delay = cluster.deployment.compute_max_delay(LEASE);
    cluster.start_member(Role::StuckWorker { lease: LEASE }, false)?;
    cluster.start_member(cluster.client_role(), false)?;
    cluster
        .wait_until("the worker's handlers to fill", |entries| entries.iter().filter(|e| is_run(e)).count() >= 64)?;
    cluster.stop_members(Member::is_client)?;
    let stopped_at = SystemTime::now();
    let is_renewal = |(_, _, call)| matches!(call, Call::Settle { effect: Effect::Extend(_), .. });
    cluster.wait_until("a renewal", |entries| list_calls(entries, stopped_at).any(is_renewal))?;
    cluster.sleep_and_check(SECOND / 20)?;

    cluster.members.clear();
    let killed_at = SystemTime::now();
    cluster.journal.record_fault("worker kills", killed_at, killed_at + RECOVERY_WINDOW);
    // Until now every handler was blocked.
    cluster.journal.record_outage(UNIX_EPOCH, killed_at);
    let entries = cluster.read_entries()?;
    let mut claimed_versions: HashSet<_> = find_first_runs(entries, UNIX_EPOCH).into_keys().collect();
    // A timer that the client cancelled or replaced while its handler ran is not delivered again.
    let find_key = |version| {
        entries.iter().find_map(|entry| match entry {
            Entry::Begin { key, call: Call::Run { version: ran, .. }, .. } if *ran == version => Some(key),
            _ => None,
        })
    };
    let list_writes = |expected_key| {
        entries.iter().filter(move |entry| match entry {
            Entry::Begin { key, call: Call::Schedule { .. } | Call::Cancel, .. } => Some(key) == expected_key,
            _ => false,
        })
    };
    claimed_versions.retain(|version| list_writes(find_key(*version)).count() == 1);

    cluster.start_member(Role::Worker { lease: LEASE }, false)?;
    let mut slowest = None;
    cluster.wait_until("the killed worker's timers to run again", |entries| {
        let runs = find_first_runs(entries, killed_at);
        slowest =
            claimed_versions.iter().try_fold(killed_at, |slowest, version| Some(slowest.max(*runs.get(version)?)));
        slowest.is_some()
    })?;
    let delay = slowest.context("no timer ran again")?.duration_since(killed_at)?;
    println!(
        "recovery    {} timers ran again within {delay:.2?} of the kill; the lease is {LEASE:?}",
        claimed_versions.len()
    );
    ensure!(!claimed_versions.is_empty(), "the killed worker held no timer that must run again");
    ensure!(delay <= LEASE + SECOND, "recovery took {delay:.2?}; expected at most {:?}", LEASE + SECOND);
    Ok(())
}

/// Stops the store under load: paused for half of `duration`, so that calls hang, then killed, so that they fail.
pub fn measure_outage(cluster: &mut Cluster, duration: Duration) -> Result<()> {
    let timeout = StoreUrl::parse(&cluster.deployment.url)?.take_duration("timeout")?.unwrap_or(DEFAULT_TIMEOUT);
    cluster.start_load(false)?;
    cluster.sleep_and_check(10 * SECOND)?;
    let initial_kib = measure_peak_kib(cluster, SECOND)?;

    let down_at = SystemTime::now();
    let file_lock = cluster.deployment.server.is_none().then(|| cluster.deployment.lock_file()).transpose()?;
    cluster.deployment.server.iter_mut().for_each(|server| server.pause());
    let midway_kib = measure_peak_kib(cluster, duration / 2)?;
    cluster.deployment.server.iter_mut().for_each(|server| server.kill());
    let final_kib = measure_peak_kib(cluster, duration / 2)?;
    drop(file_lock);
    cluster.deployment.server.iter_mut().try_for_each(|server| server.restart())?;
    let up_at = SystemTime::now();
    cluster.journal.record_fault("outages", down_at, up_at + RECOVERY_WINDOW);
    cluster.journal.record_outage(down_at, up_at);

    let (mut first_write, mut first_run) = (None, None);
    cluster.wait_until("writes and runs to resume", |entries| {
        first_write = find_first_acknowledged_schedule(entries, up_at);
        first_run = find_first_runs(entries, up_at).into_values().min();
        first_write.and(first_run).is_some()
    })?;
    let since_recovery =
        |time: Option<SystemTime>| time.and_then(|time| time.duration_since(up_at).ok()).unwrap_or_default();
    println!(
        "resumed     writes {:.2?} and runs {:.2?} after the store",
        since_recovery(first_write),
        since_recovery(first_run)
    );
    println!("memory      largest process {initial_kib} KiB before, {midway_kib} midway, {final_kib} at the end");
    cluster.sleep_and_check(10 * SECOND)?;

    let report = cluster.check_history()?;
    ensure!(
        midway_kib.max(final_kib) < initial_kib + MAX_GROWTH_KIB,
        "resident memory grew by {MAX_GROWTH_KIB} KiB or more during the outage"
    );
    ensure!(report.failed_count + report.unknown_count > 0, "no call failed during the outage");
    ensure!(
        report.longest_write < timeout + SECOND,
        "a call took {:?}; the timeout is {timeout:?}",
        report.longest_write
    );
    Ok(())
}

/// Returns the largest resident memory of any process during the next `duration`.
fn measure_peak_kib(cluster: &mut Cluster, duration: Duration) -> Result<u64> {
    let (until, mut peak) = (Instant::now() + duration, 0);
    while Instant::now() < until {
        cluster.sleep_and_check(SECOND)?;
        peak = cluster
            .members
            .iter()
            .try_fold(peak, |peak, member| member.read_resident_kib().map(|kib| kib.max(peak)))?;
    }
    Ok(peak)
}

fn find_first_acknowledged_schedule(entries: &[Entry], from: SystemTime) -> Option<SystemTime> {
    let schedules = list_calls(entries, from).filter(|(_, _, call)| matches!(call, Call::Schedule { .. }));
    let ids: HashSet<_> = schedules.map(|(id, ..)| id).collect();
    let acknowledged = entries.iter().filter_map(|entry| match entry {
        Entry::End { id, at, reply } if ids.contains(id) && !matches!(reply, Reply::Failed | Reply::Unknown) => {
            Some(*at)
        }
        _ => None,
    });
    acknowledged.min().map(|at| UNIX_EPOCH + Duration::from_nanos(at))
}
