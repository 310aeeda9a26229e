//! expiry and its peers behind one interface. Calls are dispatched statically, so the interface adds no overhead.

mod expiry;
#[cfg(feature = "postgres")]
mod orders_table;
mod tokio_delay_queue;
mod tokio_sleep;

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

pub use self::expiry::Expiry;
#[cfg(feature = "postgres")]
pub use self::orders_table::OrdersTable;
pub use self::tokio_delay_queue::TokioDelayQueue;
pub use self::tokio_sleep::TokioSleep;
use crate::job::Metrics;
use crate::{Order, OrderFactory};

/// The differences between systems that change how a workload runs.
#[derive(Clone, Copy)]
pub struct SystemCapabilities {
    /// Other processes see the same timers.
    pub shared: bool,
    /// Timers can be cancelled and counted.
    pub keyed: bool,
    /// Calls return their write result, unlike on a log-based backend, and counting is cheap enough to poll.
    pub verdicts: bool,
}

impl SystemCapabilities {
    const IN_PROCESS: Self = Self { shared: false, keyed: true, verdicts: true };
}

/// What runs when a timer is due.
#[derive(Clone, Copy)]
pub struct Handler {
    /// Called with the order's index.
    pub on_start: &'static (dyn Fn(u64) + Sync),
    /// How long the handler then waits.
    pub wait: Option<Duration>,
}

impl Handler {
    #[inline]
    fn notify_start(&self, key: &str) {
        (self.on_start)(OrderFactory::parse_index(key));
    }
}

pub trait TimerSystem: Sized + Send + Sync + 'static {
    fn capabilities(&self) -> SystemCapabilities;

    /// A second queue on the same store.
    async fn open_second_queue(&self) -> Result<Self>;

    fn schedule(&'static self, order: Order) -> impl Future<Output = Result<()>> + Send;

    fn schedule_many(
        &'static self,
        orders: impl Iterator<Item = Order> + Send,
    ) -> impl Future<Output = Result<()>> + Send;

    /// Returns false if the system reports that no timer was cancelled.
    fn cancel(&self, key: &str) -> impl Future<Output = Result<bool>> + Send;

    /// Moves a pending timer to the order's deadline.
    fn postpone_timer(&'static self, order: Order) -> impl Future<Output = Result<()>> + Send {
        self.schedule(order)
    }

    /// Timers that the store has not recorded as done. Needs [`SystemCapabilities::keyed`].
    async fn count_unfinished(&self) -> Result<u64>;

    /// Delivers due timers until `stop`.
    fn run_worker(&'static self, handler: Handler, stop: CancellationToken) -> impl Future<Output = Result<()>> + Send;

    /// Metrics that only this system has.
    fn extra_metrics(&self) -> Metrics {
        Metrics::new()
    }
}

/// Reads no clock after the first call, because a program that uses tokio's timers would already have an `Instant`.
#[inline]
fn to_instant(deadline: SystemTime) -> Instant {
    static ORIGIN: LazyLock<(SystemTime, Instant)> = LazyLock::new(|| (SystemTime::now(), Instant::now()));
    let (wall, instant) = *ORIGIN;
    instant + deadline.duration_since(wall).unwrap_or_default()
}
