//! Deadline timers that are never early, never lost and can be cancelled, on the store you already run.
//!
//! [`connect`] opens a queue, [`ExpiryScheduler`] schedules and cancels its timers, and a [`Worker`] runs a handler for
//! each one that falls due.
//!
//! ```
//! use std::time::Duration;
//! use expiry::{Expired, Timer, Worker};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> expiry::Result<()> {
//! let payment_timeout = Duration::from_mins(30);
//! let orders = expiry::connect("wheel://?queue=unpaid-orders").await?;
//! orders.schedule(Timer::after("order:41", payment_timeout)).await?;
//! orders.schedule(Timer::after("order:42", payment_timeout)).await?;
//! orders.cancel("order:41").await?; // it was paid
//!
//! let close = |expired: Expired| async move { Ok(println!("closing {}", expired.key)) };
//! let summary = Worker::new(orders).shutdown_on(tokio::time::sleep(2 * payment_timeout)).run(close).await?;
//! assert_eq!(summary.done, 1);
//! # Ok(())
//! # }
//! ```
//!
//! Delivery is at least once, and a payment can race its deadline. So have the handler close the order only if its row
//! still says that it is unpaid.
//!
//! # Features
//!
//! | feature | adds |
//! |---|---|
//! | `wheel`, `delay-queue` (default) | `wheel://` and `delay-queue://`, in this process |
//! | `sqlite`, `postgres`, `mysql` | those schemes, and the `sql` module for the application's pool and transactions |
//! | `redis`, `kafka`, `rocketmq` | those schemes, each with a module that holds its builder |
//! | `tls` | TLS for the backends that are on |
//! | `chrono`, `jiff`, `time` | conversions of that crate's times and durations into a [`Deadline`] |
//! | `json` | typed payloads: `Timer::json_payload` and `Expired::parse_json` |
//! | `cron` | cron expressions for [`Sweep`] |
//! | `metrics` | counters, gauges and a lateness histogram, through the `metrics` crate |

mod connect;
#[cfg(all(doctest, feature = "postgres", feature = "redis", feature = "kafka", feature = "rocketmq"))]
mod manual;
mod migrate;

pub use connect::{connect, connect_lazy};
#[cfg(feature = "cron")]
pub use expiry_core::Cron;
pub use expiry_core::{
    BatchError, BatchResult, Bytes, Cancelled, Capabilities, Capability, Deadline, Error, ErrorKind, ErrorReason,
    Expired, ExpiryScheduler, ExpirySchedulerExt, Finding, HandlerError, HandlerOutcome, HandlerResult, History,
    Interruption, Key, ListQuery, MigrationReport, Page, Rescheduled, Result, Retried, Scheduled, Severity,
    SourceError, State, Stats, Summary, Sweep, SweepSource, Swept, Timer, TimerInfo, Worker, now, testing, with_state,
};
#[cfg(feature = "delay-queue")]
pub use expiry_delay_queue::DelayQueueScheduler;
#[cfg(feature = "kafka")]
pub use expiry_kafka as kafka;
#[cfg(any(feature = "sqlite", feature = "postgres", feature = "mysql"))]
pub use expiry_polling as sql;
#[cfg(feature = "redis")]
pub use expiry_redis as redis;
#[cfg(feature = "rocketmq")]
pub use expiry_rocketmq as rocketmq;
#[cfg(feature = "wheel")]
pub use expiry_wheel::WheelScheduler;
pub use migrate::migrate;
