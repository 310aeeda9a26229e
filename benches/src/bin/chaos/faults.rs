//! Injects faults in rounds. Each round is a random permutation of all faults, so even a short run has each one.

use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use expiry_testkit::Proxy;
use rustix::process::Signal;

use crate::cluster::{Cluster, LEASE};
use crate::member::{Member, Role};

/// How long after its end a fault can still cause a duplicate: calls time out, and groups re-form.
pub const RECOVERY_WINDOW: Duration = Duration::from_secs(15);
/// Follows every second round. It exceeds `RECOVERY_WINDOW`, so that some periods permit no duplicate delivery.
pub const FAULT_FREE_PERIOD: Duration = Duration::from_secs(30);
/// Longer than a lease, a call's timeout and a consumer's session.
const MAX_FAULT_DURATION: Duration = Duration::from_secs(20);

pub const PROCESS_FAULTS: [Fault; 4] =
    [Fault::KillWorker, Fault::FreezeWorker, Fault::ReplaceWorker, Fault::KillClient];

#[derive(Clone, Copy)]
pub enum Fault {
    KillWorker,
    FreezeWorker,
    ReplaceWorker,
    KillClient,
    KillServer,
    Network(&'static str, fn(&Proxy)),
}

pub fn inject_faults(cluster: &mut Cluster, duration: Duration) -> Result<()> {
    let mut faults = PROCESS_FAULTS.to_vec();
    if cluster.deployment.server.is_some() && cluster.deployment.capabilities.durable {
        faults.push(Fault::KillServer);
    }
    if cluster.deployment.proxy.is_some() {
        faults.extend([
            Fault::Network("cuts", Proxy::close_connections),
            Fault::Network("refusals", Proxy::refuse),
            Fault::Network("stalls", Proxy::stall),
            Fault::Network("lost replies", Proxy::lose_replies),
        ]);
    }

    let mut injector = FaultInjector::start_load(cluster, duration)?;
    let end = Instant::now() + duration;
    for round in 1.. {
        injector.cluster.random.shuffle(&mut faults);
        for &fault in &faults {
            if round > 1 && Instant::now() >= end {
                return injector.resume_frozen_worker();
            }
            let interval = injector.max_fault_duration.mul_f64(injector.cluster.random.f64() / 6.0);
            injector.sleep_and_check(interval)?;
            injector.inject_fault(fault)?;
        }
        if round % 2 == 0 {
            injector.sleep_and_check(FAULT_FREE_PERIOD.min(end.saturating_duration_since(Instant::now())))?;
        }
    }
    Ok(())
}

pub struct FaultInjector<'a> {
    pub cluster: &'a mut Cluster,
    max_fault_duration: Duration,
    /// A worker stays frozen while other faults are injected.
    frozen: Option<FrozenWorker>,
}

struct FrozenWorker {
    member: Member,
    since: SystemTime,
    until: Instant,
}

impl<'a> FaultInjector<'a> {
    /// Starts the load for a run of `duration`, and returns after its initial fault-free period.
    pub fn start_load(cluster: &'a mut Cluster, duration: Duration) -> Result<Self> {
        cluster.start_load(true)?;
        let mut injector = Self { cluster, max_fault_duration: MAX_FAULT_DURATION.min(duration / 4), frozen: None };
        // Even a short run needs a period in which no fault permits a duplicate, with a graceful restart in it.
        injector.sleep_and_check(LEASE)?;
        injector.inject_fault(Fault::ReplaceWorker)?;
        injector.sleep_and_check(2 * LEASE)?;
        Ok(injector)
    }

    pub fn inject_fault(&mut self, fault: Fault) -> Result<()> {
        let from = SystemTime::now();
        let fraction = self.cluster.random.f64();
        let kind = match fault {
            Fault::KillWorker => {
                drop(self.replace_random_member(false)?);
                "worker kills"
            }
            Fault::KillClient => {
                drop(self.replace_random_member(true)?);
                self.cluster.record_event("client kills");
                return Ok(());
            }
            Fault::ReplaceWorker => {
                let worker = self.replace_random_member(false)?;
                self.cluster.begin_graceful_stop(worker);
                self.cluster.record_event("graceful restarts");
                return Ok(());
            }
            Fault::FreezeWorker => {
                self.resume_frozen_worker()?;
                let member = self.remove_random_member(false);
                member.send_signal(Signal::STOP)?;
                // The other workers keep serving, so only the start of a freeze is an outage.
                self.cluster.journal.record_outage(from, SystemTime::now());
                let until = Instant::now() + self.max_fault_duration.mul_f64(0.25 + 0.75 * fraction);
                self.frozen = Some(FrozenWorker { member, since: from, until });
                return Ok(());
            }
            Fault::KillServer => {
                self.cluster.deployment.server.iter_mut().for_each(|server| server.kill());
                self.sleep_and_check(self.max_fault_duration.mul_f64(fraction / 6.0))?;
                self.cluster.deployment.server.iter_mut().try_for_each(|server| server.restart())?;
                "server kills"
            }
            Fault::Network(kind, begin) => {
                self.cluster.deployment.proxy.iter().for_each(begin);
                // Cubing the fraction makes most network faults short.
                self.sleep_and_check(self.max_fault_duration.mul_f64(0.02 + 0.6 * fraction.powi(3)))?;
                self.cluster.deployment.proxy.iter().for_each(Proxy::clear_faults);
                kind
            }
        };
        self.cluster.journal.record_outage(from, SystemTime::now());
        self.cluster.journal.record_fault(kind, from, SystemTime::now() + RECOVERY_WINDOW);
        Ok(())
    }

    /// Removes a random client, or a worker if `is_client` is false, from the cluster.
    fn remove_random_member(&mut self, is_client: bool) -> Member {
        let Cluster { members, random, .. } = &mut *self.cluster;
        random.shuffle(members);
        let has_role =
            |member: &Member| if is_client { member.is_client() } else { matches!(member.role, Role::Worker { .. }) };
        members.remove(members.iter().position(has_role).expect("the cluster always has a client and a worker"))
    }

    fn replace_random_member(&mut self, is_client: bool) -> Result<Member> {
        let member = self.remove_random_member(is_client);
        self.cluster.start_member(member.role, true)?;
        Ok(member)
    }

    /// Sleeps for `duration`, and resumes the frozen worker when its freeze ends.
    pub fn sleep_and_check(&mut self, duration: Duration) -> Result<()> {
        let until = Instant::now() + duration;
        if let Some(resume_at) = self.frozen.as_ref().map(|frozen| frozen.until).filter(|resume_at| *resume_at < until)
        {
            self.cluster.sleep_and_check(resume_at.saturating_duration_since(Instant::now()))?;
            self.resume_frozen_worker()?;
        }
        self.cluster.sleep_and_check(until.saturating_duration_since(Instant::now()))
    }

    pub fn resume_frozen_worker(&mut self) -> Result<()> {
        if let Some(FrozenWorker { member, since, .. }) = self.frozen.take() {
            member.send_signal(Signal::CONT)?;
            self.cluster.members.push(member);
            if self.cluster.deployment.has_single_writer() {
                self.cluster.journal.record_outage(since, SystemTime::now());
            }
            self.cluster.journal.record_fault("worker freezes", since, SystemTime::now() + RECOVERY_WINDOW);
        }
        Ok(())
    }
}
