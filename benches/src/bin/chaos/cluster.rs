//! The processes of one run, and their journals.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use expiry_conformance::history::{self, Entry, Journal, Report, load};
use fastrand::Rng;
use tempfile::TempDir;

use crate::clock;
use crate::deployment::Deployment;
use crate::member::{Member, MemberConfig, Role, open_journal};

/// Shorter than most faults, so that they cause lease expiry.
pub const LEASE: Duration = Duration::from_secs(3);
/// The skew of a client's clock on a backend where that shifts deadlines.
const SKEW_SECONDS: i64 = 3;
/// The skew on a backend that uses the server's clock, where it must have no effect.
const SERVER_CLOCK_SKEW_SECONDS: i64 = 600;
/// The longest wait for any condition while no fault is active.
const WAIT_TIMEOUT: Duration = Duration::from_mins(2);

pub struct Cluster {
    // Fields drop in this order: the processes must exit before the deployment stops.
    pub members: Vec<Member>,
    stopping_members: Vec<Member>,
    pub deployment: Deployment,
    pub random: Rng,
    /// The driver's journal, which records the faults.
    pub journal: Arc<Journal>,
    /// The liveness rule's bound.
    pub max_delay: Duration,
    rate: u32,
    journals: Journals,
}

impl Cluster {
    pub fn new(deployment: Deployment, seed: u64, rate: u32) -> Result<Self> {
        let directory = TempDir::with_prefix("expiry-chaos-")?;
        let mut journals = Journals { directory, readers: Vec::new(), entries: Vec::new() };
        let journal = open_journal(&journals.create_file()?)?;
        Ok(Self {
            members: Vec::new(),
            stopping_members: Vec::new(),
            max_delay: deployment.compute_max_delay(LEASE),
            deployment,
            random: Rng::with_seed(seed),
            journal,
            rate,
            journals,
        })
    }

    pub fn client_role(&self) -> Role {
        Role::Client { rate: self.rate }
    }

    /// Starts three workers and two clients, and waits for the first delivery.
    pub fn start_load(&mut self, with_skew: bool) -> Result<()> {
        let worker = Role::Worker { lease: LEASE };
        [worker, worker, worker, self.client_role(), self.client_role()]
            .into_iter()
            .try_for_each(|role| self.start_member(role, with_skew))?;
        self.wait_until("the first timer to run", |entries| entries.iter().any(is_run))?;
        self.journal.record_outage(UNIX_EPOCH, SystemTime::now());
        Ok(())
    }

    pub fn start_member(&mut self, role: Role, with_skew: bool) -> Result<()> {
        let skew = match role {
            _ if !(with_skew && clock::CAN_SKEW) => 0,
            _ if self.deployment.uses_server_clock => SERVER_CLOCK_SKEW_SECONDS,
            Role::Client { .. } => SKEW_SECONDS,
            // Without a server clock, the worker's clock decides when a timer is due, so it must be accurate.
            _ => 0,
        };
        let skew_seconds = if self.random.bool() { skew } else { -skew };
        if skew != 0 {
            self.record_event("skewed clocks");
        }
        let (url, journal, seed) = (self.deployment.url.clone(), self.journals.create_file()?, self.random.u64(..));
        let config = MemberConfig {
            role,
            url,
            journal,
            seed,
            skew_seconds,
            uses_server_clock: self.deployment.uses_server_clock,
        };
        self.members.push(Member::spawn_process(&config)?);
        Ok(())
    }

    /// Records an event of `kind` that does not permit duplicate deliveries.
    pub fn record_event(&self, kind: &str) {
        self.journal.record_fault(kind, UNIX_EPOCH, UNIX_EPOCH);
    }

    pub fn begin_graceful_stop(&mut self, mut member: Member) {
        member.request_stop();
        self.stopping_members.push(member);
    }

    /// Stops the members that match `predicate` gracefully, and waits for them to exit.
    pub fn stop_members(&mut self, predicate: fn(&Member) -> bool) -> Result<()> {
        let members: Vec<_> = self.members.extract_if(.., |member| predicate(member)).collect();
        members.into_iter().for_each(|member| self.begin_graceful_stop(member));
        let deadline = Instant::now() + WAIT_TIMEOUT;
        while let Some(member) = self.stopping_members.first() {
            ensure!(Instant::now() < deadline, "a {:?} did not stop within {WAIT_TIMEOUT:?}", member.role);
            self.sleep_and_check(Duration::from_millis(50))?;
        }
        Ok(())
    }

    /// Sleeps for `duration`, then fails if a process has exited unexpectedly.
    pub fn sleep_and_check(&mut self, duration: Duration) -> Result<()> {
        sleep(duration);
        for member in &mut self.members {
            member.has_exited()?;
        }
        for mut member in std::mem::take(&mut self.stopping_members) {
            if !member.has_exited()? {
                self.stopping_members.push(member);
            }
        }
        Ok(())
    }

    /// Returns every entry that the processes have written so far.
    pub fn read_entries(&mut self) -> Result<&[Entry]> {
        self.journals.read_entries()
    }

    pub fn wait_until(&mut self, description: &str, mut condition: impl FnMut(&[Entry]) -> bool) -> Result<()> {
        let deadline = Instant::now() + WAIT_TIMEOUT;
        while !condition(self.read_entries()?) {
            ensure!(Instant::now() < deadline, "timed out after {WAIT_TIMEOUT:?} waiting for {description}");
            self.sleep_and_check(Duration::from_millis(20))?;
        }
        Ok(())
    }

    pub fn check_history(&mut self) -> Result<Report> {
        Ok(history::check_history(self.journals.read_entries()?, self.deployment.capabilities, self.max_delay))
    }

    /// Stops the clients, lets the workers finish, and checks the whole history.
    pub fn drain_and_check(&mut self) -> Result<Report> {
        self.stop_members(|member| member.is_client() || member.role == Role::IdleProducer)?;
        // After this delay every deadline has passed, so a cancelled timer that fires by mistake is detected.
        self.sleep_and_check(load::MAX_TIMER_DELAY + Duration::from_secs(SKEW_SECONDS.unsigned_abs() + 1))?;
        let deadline = Instant::now() + WAIT_TIMEOUT;
        while self.check_history()?.count_lost_timers() > 0 && Instant::now() < deadline {
            self.sleep_and_check(Duration::from_secs(2))?;
        }
        self.stop_members(|_| true)?;
        self.check_history()
    }

    pub fn keep_journals(&mut self) -> &Path {
        self.journals.directory.disable_cleanup(true);
        self.journals.directory.path()
    }
}

pub fn is_run(entry: &Entry) -> bool {
    matches!(entry, Entry::Begin { call: history::Call::Run { .. }, .. })
}

/// A file for each process, read as it grows.
struct Journals {
    directory: TempDir,
    /// Each reader, with its incomplete last line.
    readers: Vec<(BufReader<File>, String)>,
    entries: Vec<Entry>,
}

impl Journals {
    fn create_file(&mut self) -> Result<PathBuf> {
        let path = self.directory.path().join(format!("{}.jsonl", self.readers.len()));
        self.readers.push((BufReader::new(File::create_new(&path)?), String::new()));
        Ok(path)
    }

    fn read_entries(&mut self) -> Result<&[Entry]> {
        for (reader, line) in &mut self.readers {
            while reader.read_line(line)? > 0 && line.ends_with('\n') {
                self.entries
                    .push(serde_json::from_str(line).with_context(|| format!("invalid journal line {line:?}"))?);
                line.clear();
            }
        }
        Ok(&self.entries)
    }
}
