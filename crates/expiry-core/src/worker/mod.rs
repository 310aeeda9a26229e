//! Runs handlers, on any backend. Timers flow one way:
//!
//! 1. `claimer` claims them into the `claim_buffer`.
//! 2. Each `handler_slot` takes them from there and runs one handler at a time. Meanwhile `lease_renewal` extends the
//!    slot's `active_leases`.
//! 3. `settler` stores the outcomes.
//!
//! `run` starts and stops these stages. They share the `context`, and none imports another.

mod active_leases;
mod claim_buffer;
mod claimed;
mod claimer;
mod context;
mod expired;
mod handler;
mod handler_error;
mod handler_slot;
mod lease_renewal;
mod poison_isolation;
mod queue_rotation;
mod rate_limiter;
mod reporter;
mod retry_log;
mod run;
mod settings;
mod settler;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use active_leases::Interruption;
pub use expired::Expired;
use futures_util::future::BoxFuture;
pub use handler::with_state;
use handler::{BatchHandler, SingleHandler};
pub use handler_error::{HandlerError, HandlerOutcome, HandlerResult};
use reporter::DeadHook;
pub use reporter::Summary;
use run::run_worker;
use settings::{Settings, Until};

use crate::backend::{Backoff, QueueHandle};
use crate::{ExpiryScheduler, Key, Result};

/// Claims a queue's due timers and runs a handler for each.
///
/// Delivery is at least once: after a crash or a lost lease a handler runs again, so it must be idempotent.
/// A setting out of range is reported by the `run` call, as [`InvalidInput`](crate::ErrorKind::InvalidInput).
#[must_use = "a worker does nothing until it is run"]
pub struct Worker {
    queues: Vec<QueueHandle>,
    settings: Settings,
    shutdown: BoxFuture<'static, ()>,
    on_dead: Option<DeadHook>,
    /// Whether every queue was open when it was added.
    was_open: bool,
}

impl Worker {
    /// A worker with the defaults that each setting states.
    pub fn new(scheduler: Arc<dyn ExpiryScheduler>) -> Self {
        let (queues, was_open) = (vec![scheduler.backend().clone()], scheduler.backend().check_open().is_ok());
        Self {
            queues,
            settings: Settings::default(),
            shutdown: Box::pin(std::future::pending()),
            on_dead: None,
            was_open,
        }
    }

    /// Also serves `scheduler`, which must come from [`queue`](ExpiryScheduler::queue) on the same connections.
    ///
    /// The queues share the handler, the settings and the limits, and those with due timers get equal shares of each
    /// claim. [`Expired::queue_name`] identifies a timer's queue; a batch holds the timers of one. Closing any of
    /// the queues shuts the worker down.
    pub fn add_queue(mut self, scheduler: Arc<dyn ExpiryScheduler>) -> Self {
        self.was_open &= scheduler.backend().check_open().is_ok();
        self.queues.push(scheduler.backend().clone());
        self
    }

    /// How many handlers run at once: 1 to 65,536, by default 64.
    pub fn concurrency(mut self, handlers: usize) -> Self {
        self.settings.concurrency = handlers;
        self
    }

    /// How long a crashed worker's timers stay blocked, by default 15 s. It is renewed while a handler runs, so it
    /// need not cover the handler; it must outlast a pause of the process or the store, or timers run twice.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.settings.lease = lease;
        self
    }

    /// How long a handler may run before it is dropped and counts as failed, by default 5 minutes.
    pub fn handler_timeout(mut self, timeout: Duration) -> Self {
        self.settings.handler_timeout = timeout;
        self
    }

    /// How many attempts a timer gets before it goes dead, by default 25.
    ///
    /// A timer goes dead from crashes only after it has also crashed in isolation from other timers, which takes three
    /// attempts even if this is lower.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.settings.max_attempts = attempts;
        self
    }

    /// The delay after a first failure, which doubles up to `longest`. Each delay is reduced by up to a quarter at random.
    /// By default 1 s and 1 hour, which spreads 25 attempts over about 11 hours.
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        self.settings.backoff = Backoff::new(first, longest);
        self
    }

    /// How long running handlers get to finish at shutdown, by default 20 s. Then they are dropped, and their timers
    /// released with no attempt consumed.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.settings.grace = grace;
        self
    }

    /// The maximum number of timers in one call of a batch handler: 1 to 10,000, by default 1,000.
    pub fn batch_size(mut self, timers: usize) -> Self {
        self.settings.batch_size = timers;
        self
    }

    /// Starts at most `timers` in each `period`, evenly spaced. The limit is this worker's own.
    pub fn rate_limit(mut self, timers: u32, period: Duration) -> Self {
        self.settings.rate_limit = Some((timers, period));
        self
    }

    /// Finishes a timer without running it if it is more than `limit` past its deadline, and counts it as discarded.
    pub fn discard_if_later_than(mut self, limit: Duration) -> Self {
        self.settings.discard_after = Some(limit);
        self
    }

    /// Calls `hook` with the key and last error of each timer that this worker has recorded as dead. It must not
    /// block. A crash can skip the call, so alert on [`Stats::dead`](crate::Stats::dead) as well.
    pub fn on_dead(mut self, hook: impl Fn(&Key, &str) + Send + Sync + 'static) -> Self {
        self.on_dead = Some(Arc::new(hook));
        self
    }

    /// Stops when `signal` resolves: claims no more, releases the timers that have not started, and waits up to the
    /// [`grace`](Self::grace) for the others. Closing the scheduler does the same.
    pub fn shutdown_on(mut self, signal: impl Future + Send + 'static) -> Self {
        self.shutdown = Box::pin(async move { drop(signal.await) });
        self
    }

    /// Runs `handler` for each due timer until shutdown, retrying through outages. A panic counts as a failure.
    ///
    /// # Errors
    /// Only a [permanent](crate::Error::is_permanent) one, such as a dropped table or a panic in one of the
    /// worker's own tasks.
    /// [Denied access](crate::Error::is_access_denied) is logged at `ERROR` and retried.
    ///
    /// # Cancel safety
    /// Dropping the future drops its handlers as a crash would: their timers run again when their leases end.
    pub async fn run<H, F>(self, handler: H) -> Result<Summary>
    where
        H: Fn(Expired) -> F + Send + Sync + 'static,
        F: Future<Output = HandlerResult> + Send,
    {
        run_worker(self, SingleHandler(handler), Until::Shutdown).await
    }

    /// Like [`run`](Self::run), but returns once nothing is due or running. Timers that wait for a later time, a
    /// retry included, stay pending.
    ///
    /// # Errors
    /// Any failed claim: a one-shot job should not hang on an outage.
    pub async fn run_until_idle<H, F>(self, handler: H) -> Result<Summary>
    where
        H: Fn(Expired) -> F + Send + Sync + 'static,
        F: Future<Output = HandlerResult> + Send,
    {
        run_worker(self, SingleHandler(handler), Until::Idle).await
    }

    /// Like [`run`](Self::run), but passes up to [`batch_size`](Self::batch_size) timers at once, without waiting
    /// to fill a batch. The handler returns one result per timer, in order, or one error for them all.
    pub async fn run_batch<H, F>(self, handler: H) -> Result<Summary>
    where
        H: Fn(Vec<Expired>) -> F + Send + Sync + 'static,
        F: Future<Output = Result<Vec<HandlerResult>, HandlerError>> + Send,
    {
        run_worker(self, BatchHandler(handler), Until::Shutdown).await
    }

    /// [`run_batch`](Self::run_batch), returning as [`run_until_idle`](Self::run_until_idle) does.
    pub async fn run_batch_until_idle<H, F>(self, handler: H) -> Result<Summary>
    where
        H: Fn(Vec<Expired>) -> F + Send + Sync + 'static,
        F: Future<Output = Result<Vec<HandlerResult>, HandlerError>> + Send,
    {
        run_worker(self, BatchHandler(handler), Until::Idle).await
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { queues, settings, .. } = self;
        f.debug_struct("Worker").field("queues", queues).field("settings", settings).finish_non_exhaustive()
    }
}
