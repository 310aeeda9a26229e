use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use expiry_core::backend::StoreUrl;
use expiry_core::{
    Claim, ClaimRequest, Error, Expired, ExpiryScheduler, ListQuery, Outcome, Result, Settlement, Severity, State,
    Summary, Timer, TimerInfo, Worker,
};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

pub const HOUR: Duration = Duration::from_hours(1);
/// Long enough for a loaded machine. Only a failing test reaches it.
pub const TEST_TIMEOUT: Duration = Duration::from_mins(1);

pub const fn from_millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn generate_unique_name() -> String {
    format!("test_{:016x}", fastrand::u64(..))
}

pub fn with_option(url: &str, option: &str) -> String {
    format!("{url}{}{option}", if url.contains('?') { '&' } else { '?' })
}

pub fn with_login(url: &str, login: &str) -> String {
    let (scheme, rest) = url.split_once("://").unwrap();
    format!("{scheme}://{login}@{}", rest.rsplit('@').next().unwrap())
}

pub async fn connect(url: &str) -> Result<Arc<dyn ExpiryScheduler>> {
    expiry_polling::connect(StoreUrl::parse(url)?).await
}

#[track_caller]
pub fn assert_mentions(error: &Error, text: &str) {
    assert!(error.to_string().contains(text), "{error:?} does not mention {text:?}");
}

pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !condition().await {
        assert!(start.elapsed() < TEST_TIMEOUT, "timed out waiting until {description}");
        tokio::time::sleep(from_millis(50)).await;
    }
}

/// Schedules `count` timers with the keys `order:0`, `order:1` and so on.
pub async fn schedule_orders(timers: &dyn ExpiryScheduler, count: usize, delay: Duration) {
    let orders = (0..count).map(|id| Timer::after(format!("order:{id}"), delay)).collect();
    timers.schedule_many(orders).await.unwrap();
}

pub fn build_overdue_timer(key: &str) -> Timer {
    Timer::at(key, std::time::SystemTime::now() - HOUR)
}

pub async fn claim_timers(timers: &dyn ExpiryScheduler, limit: usize) -> Vec<Claim> {
    timers.backend().claim_timers(ClaimRequest { limit, lease: HOUR }).await.unwrap().timers
}

/// Returns every page of `query`.
pub async fn list_pages(scheduler: &dyn ExpiryScheduler, mut query: ListQuery) -> Vec<Vec<TimerInfo>> {
    let mut pages = Vec::new();
    loop {
        let page = scheduler.list(query.clone()).await.unwrap();
        pages.push(page.timers);
        query.cursor = page.next;
        if query.cursor.is_none() {
            return pages;
        }
    }
}

/// The findings of `diagnose` that have this severity, as text.
pub async fn describe_findings(scheduler: &dyn ExpiryScheduler, severity: Severity) -> String {
    let findings = scheduler.diagnose().await.unwrap().into_iter().filter(|finding| finding.severity == severity);
    findings.map(|finding| format!("{}: {}; {:?}\n", finding.check, finding.message, finding.fix)).collect()
}

/// Sends every statement of a scheduler except that of `stats`, and removes the timers that it creates.
pub async fn run_every_statement(timers: &dyn ExpiryScheduler, round: usize) {
    let key = |name: &str| format!("{round}:{name}");
    for _ in 0..2 {
        timers.schedule(Timer::after(key("far"), HOUR)).await.unwrap();
        timers.schedule_many(["a", "b", "c", "d"].map(|name| build_overdue_timer(&key(name))).into()).await.unwrap();
    }
    timers.reschedule(&key("far"), HOUR.into()).await.unwrap();
    timers.backend().claim_timers(ClaimRequest { limit: 2, lease: from_millis(1) }).await.unwrap();
    tokio::time::sleep(from_millis(3)).await;
    let claims = claim_timers(timers, 10).await;
    assert_eq!(claims.len(), 4);
    let outcomes = [Outcome::Done, Outcome::Extend(HOUR), Outcome::Dead { error: "no".into() }, Outcome::Done];
    let settlement = |(claim, outcome): (&Claim, _)| Settlement { key: claim.key.clone(), token: claim.token, outcome };
    timers.backend().settle_claims(claims.iter().zip(outcomes).map(settlement).collect()).await.unwrap();
    assert!(claim_timers(timers, 10).await.is_empty());

    timers.get(&key("far")).await.unwrap().unwrap();
    for state in [None, Some(State::Pending), Some(State::Running), Some(State::Dead)] {
        timers.list(ListQuery { state, ..ListQuery::default() }).await.unwrap();
    }
    timers.list(ListQuery { prefix: "pending:00001".into(), ..ListQuery::default() }).await.unwrap();
    timers.retry(&claims[2].key).await.unwrap();
    timers.cancel_many(["far", "a", "b", "c", "d"].map(|name| key(name).into()).into()).await.unwrap();
    timers.backend().settle_claims(vec![settlement((&claims[1], Outcome::Done))]).await.unwrap();
}

/// Collects the timers that a worker receives. Dropping it stops the worker.
pub struct Deliveries {
    received: mpsc::UnboundedReceiver<Expired>,
    _worker: JoinSet<Result<Summary>>,
}

impl Deliveries {
    pub fn start_worker(timers: Arc<dyn ExpiryScheduler>) -> Self {
        let (sender, received) = mpsc::unbounded_channel();
        let run = Worker::new(timers).lease(from_millis(3000)).run(move |expired| {
            let _ = sender.send(expired);
            async { Ok(()) }
        });
        let mut worker = JoinSet::new();
        worker.spawn(run);
        Self { received, _worker: worker }
    }

    pub async fn next(&mut self) -> Expired {
        tokio::time::timeout(TEST_TIMEOUT, self.received.recv())
            .await
            .expect("no delivery")
            .expect("the worker stopped")
    }
}

/// This binary, running one ignored test. Dropping it sends SIGKILL.
pub struct Process(Child);

impl Process {
    const URL: &str = "EXPIRY_TEST_CHILD_URL";

    pub fn spawn_test(module: &str, test: &str, url: &str) -> Self {
        let name = format!("{}::{test}", module.split_once("::").unwrap().1);
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([&name, "--exact", "--ignored", "--nocapture"]).env(Self::URL, url).stdout(Stdio::null());
        Self(command.spawn().unwrap())
    }

    /// In the child, the URL that it was started with.
    pub fn read_url() -> String {
        std::env::var(Self::URL).expect("EXPIRY_TEST_CHILD_URL is set only in a child process")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Runs `future` on another thread, for cleanup in a `Drop`, which cannot block on the test's runtime.
pub fn block_on(future: impl Future<Output = ()> + Send) {
    let run = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future);
    std::thread::scope(|scope| drop(scope.spawn(run).join()));
}
