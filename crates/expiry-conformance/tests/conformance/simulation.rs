//! Runs `open_store` and `Worker` on paused time over a store with every fault, and checks the history.
//!
//! A seed fixes the settings, the load and the faults, but not the order in which tokio polls ready futures.

use std::sync::Arc;
use std::time::Duration;

use expiry_conformance::history::{self, Entry, Journal, Recorder, Report, Rule, load};
use expiry_core::backend::Batching;
use expiry_core::{Expired, ExpiryScheduler, Summary, Worker, now};
use fastrand::Rng;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::ms;
use crate::store::{Faults, InjectedBug, Server, TIMEOUT};

const LEASE: Duration = Duration::from_secs(2);
const MAX_DELAY: Duration = LEASE.saturating_add(Duration::from_secs(5));
const LOAD_DURATION: Duration = Duration::from_secs(12);

struct Simulation {
    random: Rng,
    server: Arc<Mutex<Server>>,
    journal: Arc<Journal>,
    baseline_faults: Faults,
    workers: Vec<(JoinHandle<expiry_core::Result<Summary>>, oneshot::Sender<()>)>,
}

impl Simulation {
    fn connect(&mut self) -> Arc<Recorder> {
        let max_writes = [1, 3, 100][self.random.usize(..3)];
        let (max_in_flight, overlap_at) = (self.random.usize(1..4), self.random.usize(1..4));
        let batching = Batching { max_writes, max_bytes: 1 << 20, max_in_flight, overlap_at };
        Recorder::new(Server::connect(&self.server, "orders", batching), self.journal.clone(), now)
    }

    fn start_worker(&mut self) {
        let (stop, stopped) = oneshot::channel();
        let worker = Worker::new(self.connect()).lease(LEASE).backoff(ms(50), ms(400)).shutdown_on(stopped);
        let worker = worker.concurrency([2, 8, 64][self.random.usize(..3)]).batch_size(4);
        let journal = self.journal.clone();
        let handle = move |expired| load::handle_timer(journal.clone(), expired, LEASE);
        let task = match self.random.u8(..3) {
            0 => tokio::spawn(worker.run_batch(move |batch: Vec<Expired>| {
                let results = join_all(batch.into_iter().map(&handle));
                async { Ok(results.await) }
            })),
            _ => tokio::spawn(worker.run(handle)),
        };
        self.workers.push((task, stop));
    }

    async fn stop_worker(&mut self) {
        let (task, stop) = self.workers.remove(0);
        drop(stop);
        let result =
            timeout(Duration::from_secs(26), task).await.expect("a worker should stop within its grace period");
        result.expect("a worker should not panic").expect("a worker should recover from every fault");
    }

    async fn inject_fault(&mut self) {
        let (baseline_faults, from) = (self.baseline_faults, now());
        let probability = [0.05, 0.3, 1.0][self.random.usize(..3)];
        let (kind, faults) = match self.random.u8(..7) {
            0 => (
                "long locks",
                Faults { lock_probability: probability, max_lock_duration: 2 * TIMEOUT, ..baseline_faults },
            ),
            1 => ("refusals", Faults { refusal_probability: probability, ..baseline_faults }),
            2 => ("lost replies", Faults { lost_reply_probability: probability, ..baseline_faults }),
            3 => ("stalls", Faults { stall_probability: probability, ..baseline_faults }),
            4 => (
                "combined",
                Faults {
                    lock_probability: 0.2,
                    max_lock_duration: TIMEOUT,
                    refusal_probability: 0.1,
                    lost_reply_probability: 0.1,
                    stall_probability: 0.1,
                    ..baseline_faults
                },
            ),
            5 => {
                self.workers.remove(0).0.abort();
                self.start_worker();
                self.journal.record_outage(from, from);
                return self.journal.record_fault("worker kills", from, now());
            }
            // A graceful stop must not cause duplicates, so it is not recorded as a fault.
            _ => {
                self.start_worker();
                return self.stop_worker().await;
            }
        };
        self.server.lock().faults = faults;
        sleep(ms(self.random.u64(100..5000))).await;
        self.server.lock().faults = baseline_faults;
        // A lock or a stalled request can last `2 * TIMEOUT` longer than the fault.
        self.journal.record_outage(from, now() + 2 * TIMEOUT);
        self.journal.record_fault(kind, from, now() + 2 * TIMEOUT);
    }
}

/// Runs the workload, ends the faults, drains the queue, and checks the history.
async fn run_simulation(seed: u64, has_faults: bool, bug: Option<InjectedBug>) -> Report {
    fastrand::seed(seed);
    let mut random = Rng::with_seed(seed);
    let baseline_faults = Faults {
        latency: ms(random.u64(1..15)),
        lock_probability: 0.03,
        max_lock_duration: ms(30),
        ..Faults::default()
    };
    let entries = Arc::new(Mutex::new(Vec::<Entry>::new()));
    let sink = entries.clone();
    let journal = Journal::new(now, move |entry| sink.lock().push(entry));
    let mut simulation = Simulation {
        random,
        server: Server::new(seed, baseline_faults, bug),
        journal,
        baseline_faults,
        workers: Vec::new(),
    };
    (0..2).for_each(|_| simulation.start_worker());

    let queues = [simulation.connect(), simulation.connect()];
    let start_client =
        |queue: &Arc<Recorder>| load::run_client(queue.clone(), simulation.random.u64(..), 15, sleep(LOAD_DURATION));
    let clients = tokio::spawn(join_all(queues.iter().map(start_client).collect::<Vec<_>>()));
    let until = now() + LOAD_DURATION;
    while now() < until {
        sleep(ms(simulation.random.u64(..2000))).await;
        if has_faults {
            simulation.inject_fault().await;
        }
    }
    clients.await.expect("no client should panic");

    // A stalled request may still arrive. Timers that remain after a minute count as lost.
    sleep(2 * TIMEOUT).await;
    for _ in 0..60 {
        if queues[0].stats().await.is_ok_and(|stats| (stats.pending, stats.running) == (0, 0)) {
            break;
        }
        sleep(ms(1000)).await;
    }
    while !simulation.workers.is_empty() {
        simulation.stop_worker().await;
    }
    for queue in &queues {
        timeout(TIMEOUT, queue.close()).await.expect("an idle queue should close").expect("close should succeed");
    }
    assert_eq!(simulation.server.lock().precondition_violations, [""; 0], "seed {seed}");
    history::check_history(&entries.lock(), queues[0].capabilities(), MAX_DELAY)
}

/// Returns the seeds to run. Override them with `EXPIRY_SIMULATION_SEEDS=100..2000`.
fn read_seed_range() -> std::ops::Range<u64> {
    let parse = |text: String| text.split_once("..").and_then(|(from, to)| Some(from.parse().ok()?..to.parse().ok()?));
    std::env::var("EXPIRY_SIMULATION_SEEDS")
        .map_or(0..30, |text| parse(text).expect("EXPIRY_SIMULATION_SEEDS should have the form FROM..TO"))
}

#[tokio::test(start_paused = true)]
async fn simulation_with_faults_has_no_violations() {
    let (mut write_count, mut unknown_count, mut duplicate_count, mut stale_count) = (0, 0, 0, 0);
    for seed in read_seed_range() {
        let report = run_simulation(seed, true, None).await;
        assert!(report.violations.is_empty(), "seed {seed}\n{report}");
        write_count += report.write_count;
        unknown_count += report.unknown_count;
        duplicate_count += report.duplicate_count;
        stale_count += report.stale_count;
    }
    println!(
        "{write_count} writes, {unknown_count} unknown, {duplicate_count} duplicates, {stale_count} stale settlements"
    );
    assert!(
        unknown_count > 0 && duplicate_count > 0 && stale_count > 0,
        "the faults should cause unknown outcomes, duplicates and stale settlements"
    );
}

#[tokio::test(start_paused = true)]
async fn simulation_without_faults_has_no_failures_or_duplicates() {
    for seed in read_seed_range().take(5) {
        let report = run_simulation(seed, false, None).await;
        assert!(report.violations.is_empty() && report.run_count > 200, "seed {seed}\n{report}");
        assert_eq!((report.failed_count, report.duplicate_count), (0, 0), "seed {seed}\n{report}");
    }
}

#[tokio::test(start_paused = true)]
async fn simulation_with_injected_bug_violates_expected_rule() {
    let bugs = [
        (InjectedBug::FiresEarly, Rule::NeverEarly),
        (InjectedBug::LosesTimers, Rule::NeverLost),
        (InjectedBug::CancelKeepsTimer, Rule::NoClaimAfterCancel),
        (InjectedBug::LateCancelReturnsPrevented, Rule::AccurateResults),
        (InjectedBug::ReplacementKeepsOldTimer, Rule::NoClaimAfterReplace),
        (InjectedBug::IgnoresLeases, Rule::OneHandler),
        (InjectedBug::AcceptsStaleTokens, Rule::Fenced),
    ];
    'bugs: for (bug, rule) in bugs {
        for seed in 0..30 {
            if run_simulation(seed, true, Some(bug)).await.violations.iter().any(|violation| violation.rule == rule) {
                continue 'bugs;
            }
        }
        panic!("{bug:?} caused no violation of {rule:?}");
    }
}
