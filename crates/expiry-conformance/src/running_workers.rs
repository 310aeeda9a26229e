//! Background workers, and a log of their handler invocations.

use std::future::ready;
use std::time::{Duration, SystemTime};

use expiry_core::{Bytes, Expired, HandlerResult, Key, Result, Summary, Worker, now};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::fixture::{OBSERVATION_WINDOW, TEST_TIMEOUT, await_with_timeout};

/// One invocation of a handler.
#[derive(Clone, Debug)]
pub struct HandlerRun {
    pub key: Key,
    pub payload: Bytes,
    pub deadline: SystemTime,
    pub attempt: u32,
    pub started: SystemTime,
}

impl HandlerRun {
    pub fn lateness(&self) -> Duration {
        self.started.duration_since(self.deadline).unwrap_or_else(|_| panic!("{self:?} started early"))
    }
}

/// Returns the keys of `runs`, sorted.
pub fn collect_sorted_keys(runs: &[HandlerRun]) -> Vec<&str> {
    let mut keys: Vec<_> = runs.iter().map(|run| run.key.as_str()).collect();
    keys.sort_unstable();
    keys
}

/// The handler runs, in the order in which they started.
#[derive(Clone, Default)]
pub struct RunLog(watch::Sender<Vec<HandlerRun>>);

impl RunLog {
    pub fn record_run(&self, expired: &Expired) {
        let (key, payload) = (expired.key.clone(), expired.payload.clone());
        let run = HandlerRun { key, payload, deadline: expired.deadline, attempt: expired.attempt, started: now() };
        self.0.send_modify(|runs| runs.push(run));
    }

    /// Returns all runs, and panics if one started before its deadline.
    pub fn get_all(&self) -> Vec<HandlerRun> {
        let runs = self.0.borrow().clone();
        runs.iter().for_each(|run| _ = run.lateness());
        runs
    }
}

/// A one-shot signal that blocks its waiters until it is opened.
#[derive(Clone, Default)]
pub struct Latch(watch::Sender<bool>);

impl Latch {
    pub fn open(&self) {
        self.0.send_replace(true);
    }

    pub fn wait_until_open(&self) -> impl Future<Output = ()> + Send + use<> {
        let latch = self.0.clone();
        async move { drop(latch.subscribe().wait_for(|is_open| *is_open).await) }
    }
}

/// Workers in background tasks, which are aborted on drop.
#[derive(Default)]
pub struct RunningWorkers {
    pub runs: RunLog,
    stop_signal: Latch,
    workers: JoinSet<Result<Summary>>,
}

impl RunningWorkers {
    /// Starts a worker whose handler succeeds immediately.
    pub fn from_worker(worker: Worker) -> Self {
        Self::default().add_worker(worker, |_| ready(Ok(())))
    }

    pub fn with_handler<F>(worker: Worker, handler: impl Fn(Expired) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = HandlerResult> + Send + 'static,
    {
        Self::default().add_worker(worker, handler)
    }

    /// Adds a worker.
    pub fn add_worker<F>(mut self, worker: Worker, handler: impl Fn(Expired) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = HandlerResult> + Send + 'static,
    {
        let runs = self.runs.clone();
        self.workers.spawn(worker.shutdown_on(self.stop_signal.wait_until_open()).run(move |expired: Expired| {
            runs.record_run(&expired);
            handler(expired)
        }));
        self
    }

    /// Adds a worker that runs `handler` on each timer of a batch.
    pub fn add_batch_worker(mut self, worker: Worker, handler: fn(&Expired) -> HandlerResult) -> Self {
        let runs = self.runs.clone();
        self.workers.spawn(worker.shutdown_on(self.stop_signal.wait_until_open()).run_batch(
            move |batch: Vec<Expired>| {
                batch.iter().for_each(|expired| runs.record_run(expired));
                ready(Ok(batch.iter().map(handler).collect()))
            },
        ));
        self
    }

    /// Waits until the recorded runs satisfy `condition`, and panics after [`TEST_TIMEOUT`].
    pub async fn wait_until(
        &mut self,
        description: &str,
        mut condition: impl FnMut(&[HandlerRun]) -> bool,
    ) -> Vec<HandlerRun> {
        let mut changes = self.runs.0.subscribe();
        let is_in_time = tokio::select! {
            result = timeout(TEST_TIMEOUT, changes.wait_for(|runs| condition(runs))) => result.is_ok(),
            Some(result) = self.workers.join_next() => panic!("a worker exited before the stop signal: {result:?}"),
        };
        let runs = self.runs.get_all();
        let last_runs = &runs[runs.len().saturating_sub(5)..];
        assert!(
            is_in_time,
            "timed out after {TEST_TIMEOUT:?} waiting for {description}: got {} runs, ending with {last_runs:?}",
            runs.len()
        );
        runs
    }

    pub async fn wait_for_runs(&mut self, count: usize) -> Vec<HandlerRun> {
        self.wait_until(&format!("{count} runs"), |runs| runs.len() >= count).await
    }

    /// Waits for `count` runs, checks that no more follow, and stops the workers.
    pub async fn stop_after_runs(mut self, count: usize) -> Result<Vec<HandlerRun>> {
        self.wait_for_runs(count).await;
        sleep(OBSERVATION_WINDOW).await;
        self.stop_gracefully().await?;
        let runs = self.runs.get_all();
        assert_eq!(
            runs.len(),
            count,
            "more than {count} runs, including {:?}",
            &runs[count..runs.len().min(count + 5)]
        );
        Ok(runs)
    }

    /// Signals the workers to stop, without waiting for them.
    pub fn signal_stop(&self) {
        self.stop_signal.open();
    }

    /// Stops the workers gracefully.
    pub async fn stop_gracefully(&mut self) -> Result<Vec<Summary>> {
        self.signal_stop();
        let workers = std::mem::take(&mut self.workers);
        await_with_timeout("the workers to stop", workers.join_all()).await.into_iter().collect()
    }
}
