//! The order in which a handle closes: first its workers stop, then its calls end.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::timeout;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Lifecycle {
    workers: watch::Sender<Workers>,
    is_closed: AtomicBool,
    closed: Notify,
    /// The writes, claims and settlements in progress.
    calls: TaskTracker,
}

#[derive(Default)]
struct Workers {
    count: usize,
    is_close_requested: bool,
    /// The longest that any of them can take to stop.
    shutdown_timeout: Duration,
}

impl Lifecycle {
    #[inline]
    pub fn check_open(&self) -> Result<()> {
        (!self.is_closed.load(Ordering::SeqCst)).ok_or_else(Error::closed)
    }

    /// Makes [`wait_for_calls`](Self::wait_for_calls) wait until the result is dropped.
    pub fn begin_call(&self) -> Result<TaskTrackerToken> {
        let token = self.calls.token();
        self.check_open().map(|()| token)
    }

    /// Runs `future`, and drops it if calls are rejected first.
    pub async fn run_until_closed<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        let closed = self.closed.notified();
        self.check_open()?;
        tokio::select! {
            biased;
            () = closed => Err(Error::closed()),
            output = future => Ok(output),
        }
    }

    pub fn add_worker(&self, shutdown_timeout: Duration) -> Result<()> {
        let is_added = self.workers.send_if_modified(|workers| {
            if !workers.is_close_requested {
                workers.count += 1;
                workers.shutdown_timeout = workers.shutdown_timeout.max(shutdown_timeout);
            }
            !workers.is_close_requested
        });
        is_added.ok_or_else(Error::closed)
    }

    /// Calls `on_last_worker` before another worker can be added.
    pub fn remove_worker(&self, on_last_worker: impl FnOnce()) {
        self.workers.send_modify(|workers| {
            workers.count -= 1;
            if workers.count == 0 {
                on_last_worker();
            }
        });
    }

    pub fn request_close(&self) {
        self.workers.send_modify(|workers| workers.is_close_requested = true);
    }

    pub async fn wait_for_close_request(&self) {
        let _ = self.workers.subscribe().wait_for(|workers| workers.is_close_requested).await;
    }

    /// Returns false if a worker did not stop in time, as happens when nothing polls its future.
    pub async fn wait_for_workers(&self) -> bool {
        let Workers { count, shutdown_timeout, .. } = *self.workers.borrow();
        let mut receiver = self.workers.subscribe();
        count == 0 || timeout(shutdown_timeout, receiver.wait_for(|workers| workers.count == 0)).await.is_ok()
    }

    pub fn reject_new_calls(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
        self.closed.notify_waiters();
        self.calls.close();
    }

    /// A call whose future is no longer polled never ends, so the wait ends after `call_timeout`.
    pub async fn wait_for_calls(&self, call_timeout: Duration) {
        if !self.calls.is_empty() {
            let _ = timeout(call_timeout, self.calls.wait()).await;
        }
    }
}
