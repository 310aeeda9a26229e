use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use expiry_core::backend::StoreUrl;
use expiry_core::{Claim, ClaimRequest, Expired, ExpiryScheduler, Outcome, Result, Settled, Settlement, Token, Worker};
use expiry_testkit::{Server, ServerBuilder};
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

pub type Scheduler = Arc<dyn ExpiryScheduler>;

/// The timeout for an expected event.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);
/// Long enough for the broker to redeliver a message of a [`RunningWorker`] whose acknowledgement did not count.
pub const REDELIVERY_WINDOW: Duration = Duration::from_secs(14);
/// The URL option for a broker that has just started, and loads classes during its first call of each kind.
pub const LONG_TIMEOUT_OPTION: &str = "&timeout=60s";

pub fn from_secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn get_shared_url() -> String {
    expiry_testkit::url("ROCKETMQ")
}

pub fn generate_queue_name() -> String {
    format!("test-{:x}", Token::random().0)
}

pub async fn connect(url: &str) -> Result<Scheduler> {
    expiry_rocketmq::connect(StoreUrl::parse(url)?).await
}

pub async fn open(url: &str, queue: &str, options: &str) -> Result<Scheduler> {
    connect(&format!("{url}?queue={queue}{options}")).await
}

pub async fn claim_next_timer(scheduler: &Scheduler, lease: Duration) -> Claim {
    let claim = async {
        loop {
            scheduler.backend().wait_until_due().await.unwrap();
            if let Some(claim) =
                scheduler.backend().claim_timers(ClaimRequest { limit: 1, lease }).await.unwrap().timers.pop()
            {
                return claim;
            }
        }
    };
    timeout(TEST_TIMEOUT, claim).await.expect("a timer to claim")
}

pub async fn settle_claim(scheduler: &Scheduler, claim: &Claim, outcome: Outcome) -> Settled {
    let settlement = Settlement { key: claim.key.clone(), token: claim.token, outcome };
    scheduler.backend().settle_claims(vec![settlement]).await.unwrap().remove(0).unwrap()
}

/// Starts a private broker without the optimizing compiler. Open it with [`LONG_TIMEOUT_OPTION`].
pub fn start_broker(broker: ServerBuilder) -> Server {
    with_start_lock(|| broker.java_option("-XX:TieredStopAtLevel=1").java_option("-XX:+UseSerialGC").start().unwrap())
}

/// Starts servers one test at a time, because concurrent JVM starts saturate a small machine.
pub fn with_start_lock<T>(start_servers: impl FnOnce() -> T) -> T {
    static START_LOCK: Mutex<()> = Mutex::new(());
    let _guard = START_LOCK.lock();
    start_servers()
}

/// Runs Apache's `run_mqadmin` until it prints what `is_done` accepts.
///
/// Its request timeout is a fixed 3 s, which a cold JVM can spend loading classes, and the error message varies.
pub async fn run_mqadmin(server: &Server, arguments: &[&str], is_done: impl Fn(&str) -> bool) {
    for _ in 0..5 {
        let mut command = server.build_tool_command("org.apache.rocketmq.tools.command.MQAdminStartup");
        command.args(arguments);
        let output = tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap();
        let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        if is_done(&printed) {
            return;
        }
        println!("{printed}");
    }
    panic!("mqadmin {arguments:?} did not print what was expected");
}

/// A worker that reports each run, until it is dropped.
pub struct RunningWorker {
    runs: UnboundedReceiver<(Expired, SystemTime)>,
    _worker: AbortOnDropHandle<()>,
}

impl RunningWorker {
    pub fn start_worker(scheduler: &Scheduler) -> Self {
        Self::start_with_lease(scheduler, from_secs(8))
    }

    pub fn start_with_lease(scheduler: &Scheduler, lease: Duration) -> Self {
        let (report, runs) = unbounded_channel();
        let worker = Worker::new(scheduler.clone()).lease(lease).run(move |expired: Expired| {
            let _ = report.send((expired, SystemTime::now()));
            async { Ok(()) }
        });
        Self { runs, _worker: AbortOnDropHandle::new(tokio::spawn(async { worker.await.map(drop).unwrap() })) }
    }

    /// The next run and its lateness. An early run fails the test.
    pub async fn wait_for_run(&mut self) -> (Expired, Duration) {
        let (expired, at) = timeout(TEST_TIMEOUT, self.runs.recv()).await.expect("a run").expect("a live worker");
        let lateness = at.duration_since(expired.deadline).expect("no early run");
        (expired, lateness)
    }

    /// Waits until each of `keys` has run, and returns the other keys that ran meanwhile.
    pub async fn expect_all(&mut self, mut keys: HashSet<String>) -> HashSet<String> {
        let mut others = HashSet::new();
        while !keys.is_empty() {
            let key = self.wait_for_run().await.0.key.into();
            if !keys.remove(&key) {
                others.insert(key);
            }
        }
        others
    }

    /// The keys that have run and were not yet reported.
    pub fn drain_reported_keys(&mut self) -> impl Iterator<Item = String> {
        std::iter::from_fn(|| Some(self.runs.try_recv().ok()?.0.key.into()))
    }

    pub async fn expect_none_for(&mut self, duration: Duration) {
        if let Ok(run) = timeout(duration, self.runs.recv()).await {
            panic!("unexpected {run:?}");
        }
    }
}
