//! Fills a queue from the application's own table.

#[cfg(feature = "cron")]
mod cron;
mod source;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

#[cfg(feature = "cron")]
pub use cron::Cron;
use futures_util::future::BoxFuture;
pub use source::{SourceError, SweepSource};
use tokio::time::{sleep, timeout};

use crate::error::format_error_chain;
use crate::{Error, ExpiryScheduler, Key, Result, Scheduled, Timer};

/// The longest that a source may take over one page.
const PAGE_TIMEOUT: Duration = Duration::from_mins(1);
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// Reads timers from a [`SweepSource`] and schedules those that the queue lacks.
///
/// It refills an in-process queue after a restart, adopts orders that predate their timers, repairs a crash between an
/// order's commit and its `schedule`, and replaces the job that polls the orders table. A page can be stale by the
/// time it is scheduled and so recreate a cancelled timer: the handler must let the order's row decide.
#[must_use = "a sweep does nothing until it is run"]
pub struct Sweep {
    job: SweepJob,
    repeat: Repeat,
    shutdown: BoxFuture<'static, ()>,
}

struct SweepJob {
    scheduler: Arc<dyn ExpiryScheduler>,
    source: Box<dyn SweepSource>,
}

#[derive(Debug)]
enum Repeat {
    Never,
    Every(Duration),
    #[cfg(feature = "cron")]
    Cron(Box<Cron>),
}

/// What one pass over the source did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Swept {
    /// Rows that received a timer. On a backend that returns only `Recorded`, every valid row.
    pub scheduled: u64,
    /// Rows that already had one.
    pub kept: u64,
    /// Rows past a limit of [`Timer::check_limits`]. Each is logged as an error, and delays no other.
    pub rejected: u64,
}

impl Sweep {
    /// A sweep of `source` into `scheduler`, which must be [keyed](crate::Capabilities::keyed).
    pub fn new(scheduler: Arc<dyn ExpiryScheduler>, source: impl SweepSource + 'static) -> Self {
        let job = SweepJob { scheduler, source: Box::new(source) };
        Self { job, repeat: Repeat::Never, shutdown: Box::pin(std::future::pending()) }
    }

    /// A sweep whose source is a closure that does what [`SweepSource::page`] describes.
    pub fn from_fn<P, F>(scheduler: Arc<dyn ExpiryScheduler>, page: P) -> Self
    where
        P: Fn(Option<Key>) -> F + Send + Sync + 'static,
        F: Future<Output = Result<Vec<Timer>, SourceError>> + Send,
    {
        Self::new(scheduler, source::FromFn(page))
    }

    /// Makes [`run`](Self::run) start another pass this long after the last one ended.
    pub fn every(mut self, interval: Duration) -> Self {
        self.repeat = Repeat::Every(interval);
        self
    }

    /// Makes [`run`](Self::run) start another pass at each time of `cron`. Times missed during a pass are skipped.
    #[cfg(feature = "cron")]
    pub fn cron(mut self, cron: Cron) -> Self {
        self.repeat = Repeat::Cron(Box::new(cron));
        self
    }

    /// Makes [`run`](Self::run) return when `signal` resolves, even in the middle of a pass.
    pub fn shutdown_on(mut self, signal: impl Future + Send + 'static) -> Self {
        self.shutdown = Box::pin(async move { drop(signal.await) });
        self
    }

    /// Makes one pass.
    ///
    /// # Errors
    /// The first failure of the source or the scheduler. Earlier pages stay scheduled, and another pass is safe.
    pub async fn run_once(self) -> Result<Swept> {
        let mut swept = Swept::default();
        self.job.run_pass(&mut None, &mut swept).await.map(|()| swept)
    }

    /// Makes a pass now, then as [`every`](Self::every) or `cron` says. A page that fails is retried each second.
    ///
    /// # Errors
    /// Only a [permanent](Error::is_permanent) one.
    pub async fn run(self) -> Result<()> {
        let Self { job, repeat, shutdown } = self;
        if matches!(repeat, Repeat::Every(Duration::ZERO)) {
            return Err(Error::invalid_input("a sweep's interval must be above zero"));
        }
        let passes = async {
            job.complete_pass().await?;
            while repeat.wait_for_next().await.is_some() {
                job.complete_pass().await?;
            }
            Ok(())
        };
        tokio::select! {
            result = passes => result,
            () = shutdown => Ok(()),
        }
    }
}

impl SweepJob {
    async fn complete_pass(&self) -> Result<()> {
        let (queue, mut after, mut swept) = (self.scheduler.queue_name(), None, Swept::default());
        while let Err(error) = self.run_pass(&mut after, &mut swept).await {
            if error.is_permanent() {
                return Err(error);
            }
            tracing::warn!(queue, %error, "a sweep failed; retrying");
            sleep(RETRY_DELAY).await;
        }
        tracing::debug!(queue, ?swept, "swept");
        Ok(())
    }

    /// Continues from `after`, which it moves past each page that is scheduled.
    async fn run_pass(&self, after: &mut Option<Key>, swept: &mut Swept) -> Result<()> {
        if !self.scheduler.capabilities().keyed {
            return Err(Error::unsupported("a sweep needs a keyed backend; this one would add every timer again"));
        }
        loop {
            let page = self.read_page(after.as_ref()).await?;
            let Some(last) = page.last().map(|timer| timer.key.clone()) else { return Ok(()) };
            if after.as_ref() == Some(&last) {
                return Err(Error::invalid_input(format_args!(
                    "the sweep's source ended two pages with {last:?}; it must return only rows after the key that it receives"
                )));
            }
            let row_count = page.len();
            let valid: Vec<_> =
                page.into_iter().filter(|timer| self.is_valid(timer)).map(Timer::keep_existing).collect();
            swept.rejected += (row_count - valid.len()) as u64;
            // The first item's own error is returned, since the batch's is never permanent after a partial success.
            let results = self.scheduler.schedule_many(valid).await.map_err(|error| {
                error.results().iter().find_map(|result| result.clone().err()).unwrap_or_else(|| error.into())
            })?;
            for result in results {
                match result {
                    Scheduled::Kept => swept.kept += 1,
                    _ => swept.scheduled += 1,
                }
            }
            *after = Some(last);
        }
    }

    async fn read_page(&self, after: Option<&Key>) -> Result<Vec<Timer>> {
        let page = timeout(PAGE_TIMEOUT, self.source.page(after)).await;
        page.unwrap_or_else(|_| Err(format!("no page within {PAGE_TIMEOUT:?}").into())).map_err(|error| {
            Error::unavailable(format_args!("the sweep's source failed: {}", format_error_chain(&*error)))
        })
    }

    fn is_valid(&self, timer: &Timer) -> bool {
        let queue = self.scheduler.queue_name();
        timer.check_limits().inspect_err(|error| tracing::error!(queue, %error, "a sweep rejected a row")).is_ok()
    }
}

impl Repeat {
    /// Waits for the next pass; `None` if there is none.
    async fn wait_for_next(&self) -> Option<()> {
        match self {
            Self::Never => return None,
            Self::Every(interval) => sleep(*interval).await,
            #[cfg(feature = "cron")]
            Self::Cron(cron) => cron.wait_for_next().await?,
        }
        Some(())
    }
}

impl fmt::Debug for Sweep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sweep")
            .field("scheduler", &self.job.scheduler)
            .field("repeat", &self.repeat)
            .finish_non_exhaustive()
    }
}
