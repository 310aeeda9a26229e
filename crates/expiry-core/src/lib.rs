//! The parts of `expiry` that every backend shares: the [`ExpiryScheduler`] trait and its types, and the worker.
//!
//! Applications use these through the `expiry` crate. Backend authors also use [`backend`].

pub mod backend;
mod batch_error;
mod capabilities;
mod claim;
mod clock;
mod error;
mod finding;
mod inspect;
mod key;
mod metrics;
mod migration;
mod payload;
mod scheduler;
mod sweep;
pub mod testing;
mod time;
mod timer;
mod worker;
mod write_result;

pub use batch_error::{BatchError, BatchResult};
pub use bytes::Bytes;
pub use capabilities::{Capabilities, Capability};
pub use claim::{Claim, ClaimRequest, Claims, Outcome, Settled, Settlement, Token};
pub use clock::now;
pub use error::{Error, ErrorKind, ErrorReason, Result};
pub use finding::{Finding, Severity};
pub use inspect::{ListQuery, Page, State, Stats, TimerInfo};
pub use key::Key;
pub use migration::MigrationReport;
pub use scheduler::{ExpiryScheduler, ExpirySchedulerExt, MemoryScheduler, create_lazy_scheduler};
#[cfg(feature = "cron")]
pub use sweep::Cron;
pub use sweep::{SourceError, Sweep, SweepSource, Swept};
pub use time::Deadline;
pub use timer::{History, Timer};
pub use worker::{Expired, HandlerError, HandlerOutcome, HandlerResult, Interruption, Summary, Worker, with_state};
pub use write_result::{Cancelled, Rescheduled, Retried, Scheduled};
