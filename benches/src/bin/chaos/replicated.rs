//! Injects every fault of a replicated deployment, with worker and client faults before and during each.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use expiry_testkit::topology::{Availability, Topology};

use crate::cluster::Cluster;
use crate::faults::{FAULT_FREE_PERIOD, FaultInjector, PROCESS_FAULTS, RECOVERY_WINDOW};
use crate::idle;

/// An observation period exceeds the liveness rule's bound by this much, so that a stall in it is a violation.
const OBSERVATION_MARGIN: Duration = Duration::from_secs(4);
/// The time after a fault of a worker or client, or after recovery, before the next step.
const STEP_INTERVAL: Duration = Duration::from_secs(1);

/// Injects each of `selected_names`, or each of the topology's faults if that is empty, at least once.
pub fn inject_faults(cluster: &mut Cluster, duration: Duration, selected_names: &[String]) -> Result<()> {
    let mut names = get_topology(cluster).fault_names().to_vec();
    for name in selected_names {
        ensure!(names.contains(&name.as_str()), "unknown fault {name:?}; expected one of {names:?}");
    }
    names.retain(|name| selected_names.is_empty() || selected_names.iter().any(|selected| selected == name));

    let observation_period = cluster.max_delay + OBSERVATION_MARGIN;
    let mut injector = FaultInjector::start_load(cluster, duration)?;
    idle::start_idle_cases(injector.cluster, duration)?;
    let mut process_faults = PROCESS_FAULTS.into_iter().cycle();
    let mut inject_process_fault = |injector: &mut FaultInjector| {
        injector.inject_fault(process_faults.next().expect("the cycle is endless"))?;
        injector.sleep_and_check(STEP_INTERVAL)
    };

    let (started_at, end) = (Instant::now(), Instant::now() + duration);
    for round in 1.. {
        injector.cluster.random.shuffle(&mut names);
        for name in &names {
            if round > 1 && Instant::now() >= end {
                return injector.resume_frozen_worker();
            }
            idle::schedule_for_next_fault(injector.cluster)?;
            inject_process_fault(&mut injector)?;
            let (seed, injected_at) = (injector.cluster.random.u64(..), SystemTime::now());
            let availability = get_topology(injector.cluster).inject_fault(name, seed);
            let availability = availability.with_context(|| format!("cannot inject {name:?}"))?;
            let failed_over_at = SystemTime::now();
            // A worker fault restarts every delay, so there is none during an observation period.
            let is_serving = availability == Availability::Serving;
            let fraction = if is_serving { 1.0 } else { injector.cluster.random.f64().max(0.25) };
            idle::request_idle_writes(injector.cluster)?;
            injector.sleep_and_check(observation_period.mul_f64(fraction))?;
            if is_serving {
                idle::check_idle_writes(injector.cluster, failed_over_at)
                    .with_context(|| format!("during {name:?}"))?;
            }
            inject_process_fault(&mut injector)?;

            let healing_at = SystemTime::now();
            get_topology(injector.cluster).clear_faults().with_context(|| format!("cannot heal {name:?}"))?;
            let max_failover_duration = get_topology(injector.cluster).max_failover_duration();
            let serving_at =
                max_failover_duration.map_or(failed_over_at, |limit| failed_over_at.min(injected_at + limit));
            let (healed_at, journal) = (SystemTime::now(), &injector.cluster.journal);
            journal.record_fault(name, injected_at, healed_at + RECOVERY_WINDOW);
            journal.record_outage(injected_at, if is_serving { serving_at } else { healed_at });
            // Healing changes the servers' roles too, but they must keep serving during it.
            [healing_at, healed_at].into_iter().for_each(|time| journal.record_outage(time, time));
            eprintln!(
                "{:>5}s      {name}: {availability:?} after {:.1?}, healed in {:.1?}",
                started_at.elapsed().as_secs(),
                failed_over_at.duration_since(injected_at)?,
                healed_at.duration_since(healing_at)?
            );
            injector.sleep_and_check(if !is_serving || round % 2 == 0 { observation_period } else { STEP_INTERVAL })?;
        }
        if round % 2 == 0 {
            injector.sleep_and_check(
                FAULT_FREE_PERIOD.saturating_sub(observation_period).min(end.saturating_duration_since(Instant::now())),
            )?;
        }
    }
    Ok(())
}

fn get_topology(cluster: &mut Cluster) -> &mut dyn Topology {
    cluster.deployment.topology.as_deref_mut().expect("a replicated run has a topology")
}
