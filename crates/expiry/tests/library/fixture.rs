use std::sync::{Arc, Mutex};
use std::time::Duration;

use expiry::{Expired, ExpiryScheduler, HandlerResult, Summary, Timer, Worker};
use proptest::test_runner::{Config, RngSeed};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

pub const IN_PROCESS_URLS: [&str; 2] = ["wheel://", "delay-queue://"];

pub fn build_proptest_config(case_count: u32) -> Config {
    Config { cases: case_count, rng_seed: RngSeed::Fixed(2027), failure_persistence: None, ..Config::default() }
}

/// Creates a wheel with `timer_count` timers that are due now.
pub async fn create_backlog(timer_count: usize) -> Arc<dyn ExpiryScheduler> {
    let queue = expiry::connect("wheel://").await.unwrap();
    queue
        .schedule_many((0..timer_count).map(|n| Timer::after(format!("order:{n}"), Duration::from_secs(0))).collect())
        .await
        .unwrap();
    queue
}

/// A worker in the background, and a log of when each of its handlers started.
pub struct RunningWorker {
    starts: Arc<Mutex<Vec<(String, Duration)>>>,
    shutdown_sender: oneshot::Sender<()>,
    task: JoinHandle<expiry::Result<Summary>>,
}

impl RunningWorker {
    pub fn new(queue: &Arc<dyn ExpiryScheduler>) -> Self {
        Self::with_handler(Worker::new(queue.clone()), |_| async { Ok(()) })
    }

    pub fn with_handler<F>(worker: Worker, handler: impl Fn(Expired) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = HandlerResult> + Send + 'static,
    {
        let (starts, started_at) = (Arc::new(Mutex::new(Vec::new())), Instant::now());
        let (shutdown_sender, shutdown_receiver) = oneshot::channel();
        let log = starts.clone();
        let task = tokio::spawn(worker.shutdown_on(shutdown_receiver).run(move |expired| {
            log.lock().unwrap().push((expired.key.to_string(), started_at.elapsed()));
            handler(expired)
        }));
        Self { starts, shutdown_sender, task }
    }

    /// Sleeps for `duration`, then returns the key and start time of each handler that started since the last call.
    pub async fn collect_starts(&self, duration: Duration) -> Vec<(String, Duration)> {
        sleep(duration).await;
        std::mem::take(&mut self.starts.lock().unwrap())
    }

    pub async fn shut_down(self) -> Summary {
        drop(self.shutdown_sender);
        self.task.await.unwrap().unwrap()
    }
}
