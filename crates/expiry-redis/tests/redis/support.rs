//! Fixtures and helpers for all tests.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use expiry_core::backend::StoreUrl;
use expiry_core::{Error, Expired, ExpiryScheduler, Finding, Key, Result, Summary, Timer, Worker};
use expiry_testkit::{Kind, Server, ServerBuilder};
use redis::FromRedisValue;
use tokio::task::JoinHandle;

pub type Queue = Arc<dyn ExpiryScheduler>;

pub const HOUR: Duration = Duration::from_hours(1);

pub fn get_server_kind() -> Kind {
    match std::env::var("EXPIRY_TEST_REDIS_KIND").as_deref() {
        Err(_) => Kind::Redis,
        Ok("6.2") => Kind::Redis6,
        Ok("valkey") => Kind::Valkey,
        Ok(other) => panic!("EXPIRY_TEST_REDIS_KIND is {other:?}; expected 6.2 or valkey"),
    }
}

pub fn configure_server() -> ServerBuilder {
    Server::builder(get_server_kind()).set("repl-diskless-sync-delay", "0")
}

/// The server for tests that do not change its settings.
pub fn get_shared_url() -> String {
    static PRIVATE_SERVER: LazyLock<Server> = LazyLock::new(|| configure_server().start().unwrap());
    if matches!(get_server_kind(), Kind::Redis) {
        expiry_testkit::url("REDIS")
    } else {
        PRIVATE_SERVER.url().to_string()
    }
}

pub fn generate_queue_name() -> String {
    format!("test-{:016x}", fastrand::u64(..))
}

pub async fn try_open_queue(url: impl AsRef<str>) -> Result<Queue> {
    expiry_redis::connect(StoreUrl::parse(url.as_ref())?).await
}

pub async fn open_queue(url: impl AsRef<str>) -> Queue {
    try_open_queue(url).await.unwrap()
}

/// Asserts that opening `url` fails with a one-line error that contains `cause`.
pub async fn assert_open_fails(url: impl AsRef<str>, cause: &str) -> Error {
    let error = try_open_queue(url).await.expect_err(cause);
    let text = error.to_string();
    assert!(text.contains(cause) && !text.contains('\n'), "expected {cause:?} in {text:?}");
    error
}

pub async fn get_finding(queue: &Queue, check: &str) -> Finding {
    queue.diagnose().await.unwrap().into_iter().find(|finding| finding.check == check).expect(check)
}

/// The ACL rules in `docs/redis.md`.
pub fn read_documented_acl() -> &'static str {
    let mut lines = include_str!("../../../../docs/redis.md").lines();
    lines.find(|line| line.contains("+evalsha")).expect("docs/redis.md has an ACL line")
}

/// Collects this thread's log in a file in `server`'s directory, and returns a function that reads it.
pub fn capture_log(server: &Server) -> impl Fn() -> String + use<> {
    let path = server.directory().join("client.log");
    let subscriber = tracing_subscriber::fmt().with_writer(std::fs::File::create(&path).unwrap()).finish();
    // With a single subscriber, `tracing` caches whether an event is enabled from the first thread that reaches it.
    let second_subscriber = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    let guards = (tracing::subscriber::set_default(subscriber), second_subscriber);
    move || {
        let _ = &guards;
        std::fs::read_to_string(&path).unwrap()
    }
}

/// A plain connection for administrative commands.
pub struct Admin(pub redis::Connection);

impl Admin {
    pub fn from_server(server: &Server) -> Self {
        Self::from_url(&server.url())
    }

    pub fn from_url(url: &str) -> Self {
        Self(redis::Client::open(url).unwrap().get_connection().unwrap())
    }

    pub fn run_query<T: FromRedisValue>(&mut self, line: &str) -> T {
        let words: Vec<_> = line.split(' ').collect();
        redis::cmd(words[0]).arg(&words[1..]).query(&mut self.0).unwrap_or_else(|error| panic!("{line}: {error}"))
    }

    pub fn run_command(&mut self, line: &str) {
        self.run_query::<redis::Value>(line);
    }

    /// How often the server has run `command`, in scripts too.
    pub fn count_calls(&mut self, command: &str) -> u64 {
        let statistics: String = self.run_query("INFO commandstats");
        let Some((_, rest)) = statistics.split_once(&format!("cmdstat_{command}:calls=")) else { return 0 };
        rest.split(',').next().unwrap().parse().unwrap()
    }

    pub fn response_contains(&mut self, line: &str, text: &str) -> bool {
        self.run_query::<String>(line).contains(text)
    }
}

pub async fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let started_at = Instant::now();
    while !condition() {
        assert!(started_at.elapsed() < Duration::from_mins(1), "timed out after 60 s waiting until {description}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub async fn start_replica(master: &Server) -> Server {
    let replica = configure_server().set("replicaof", format!("127.0.0.1 {}", master.port())).start().unwrap();
    let mut admin = Admin::from_server(master);
    wait_until("the replica is online", || admin.response_contains("INFO replication", "state=online")).await;
    admin.run_command("SET replicated yes");
    wait_until("the replica follows", || admin.run_query::<u8>("WAIT 1 100") == 1).await;
    replica
}

pub fn create_timers(count: usize, timer: impl Fn(String) -> Timer) -> Vec<Timer> {
    (0..count).map(|number| timer(format!("order:{number}"))).collect()
}

pub async fn schedule_all(queue: &Queue, timers: Vec<Timer>) -> Vec<Key> {
    let keys = timers.iter().map(|timer| timer.key.clone()).collect();
    queue.schedule_many(timers).await.unwrap();
    keys
}

/// A running worker that records the keys delivered to it.
pub struct DeliveryRecorder {
    keys: Arc<Mutex<HashSet<Key>>>,
    worker: JoinHandle<Summary>,
}

impl DeliveryRecorder {
    pub fn start_worker(queue: &Queue) -> Self {
        Self::with_lease(queue, Duration::from_secs(3))
    }

    pub fn with_lease(queue: &Queue, lease: Duration) -> Self {
        let keys = Arc::new(Mutex::new(HashSet::new()));
        let (recorded_keys, worker) = (keys.clone(), Worker::new(queue.clone()).lease(lease));
        let handler = move |expired: Expired| {
            recorded_keys.lock().unwrap().insert(expired.key);
            async { Ok(()) }
        };
        Self { keys, worker: tokio::spawn(async move { worker.run(handler).await.unwrap() }) }
    }

    pub fn contains(&self, key: &str) -> bool {
        self.keys.lock().unwrap().contains(key)
    }

    pub async fn wait_for_keys(&self, keys: &[impl AsRef<str>]) {
        wait_until("every timer is delivered", || {
            assert!(!self.worker.is_finished(), "the worker stopped");
            keys.iter().all(|key| self.contains(key.as_ref()))
        })
        .await;
    }
}

impl Drop for DeliveryRecorder {
    fn drop(&mut self) {
        self.worker.abort();
    }
}

/// Tasks that schedule timers continuously, and record errors instead of stopping.
pub struct WriteLoad {
    acknowledged: Arc<Mutex<Vec<Key>>>,
    errors: Arc<Mutex<Vec<Error>>>,
    callers: tokio::task::JoinSet<()>,
}

impl WriteLoad {
    pub fn start_producers(queue: &Queue) -> Self {
        let mut load = Self { acknowledged: Arc::default(), errors: Arc::default(), callers: Default::default() };
        for caller in 0..8 {
            let (queue, acknowledged, errors) = (queue.clone(), load.acknowledged.clone(), load.errors.clone());
            load.callers.spawn(async move {
                for number in 0..u64::MAX {
                    let key = Key::from(format!("{caller}:{number}"));
                    match queue.schedule(Timer::after(&key, Duration::from_millis(number % 500))).await {
                        Ok(_) => acknowledged.lock().unwrap().push(key),
                        Err(error) => errors.lock().unwrap().push(error),
                    }
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
            });
        }
        load
    }

    /// Waits until over 200 more timers are acknowledged.
    pub async fn wait_for_progress(&self) {
        let count = || self.acknowledged.lock().unwrap().len();
        let initial_count = count();
        wait_until("more timers are acknowledged", || count() > initial_count + 200).await;
    }

    /// The keys that were acknowledged, and the errors.
    pub async fn stop_producers(mut self) -> (Vec<Key>, Vec<Error>) {
        self.callers.shutdown().await;
        (self.acknowledged.lock().unwrap().clone(), self.errors.lock().unwrap().clone())
    }
}
