//! Backends on a server that can change a record atomically.

mod partitioned_writer;
mod pending_writes;
mod queue;
mod unconfirmed_claims;
mod wakeup_timer;
mod write_batcher;

use std::fmt::Debug;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
pub use queue::{get_store, open_store};
pub use wakeup_timer::WakeupTimer;

use super::{CallDeadline, Write, WriteResult};
use crate::time::Millis;
use crate::{Capabilities, Claim, ClaimRequest, Error, Finding, Key, ListQuery, Page, Result, Stats, TimerInfo, Token};

/// One queue's requests to a server. [`open_store`] adds write batching, lock retries and wake-ups.
///
/// Input has been checked. Any call's future is dropped at its `deadline`, and a read's or a claim's also when its
/// caller stops waiting, so a dropped call must leave no transaction open. A store reconnects by itself and never
/// resends a write that may have run.
#[async_trait]
pub trait Store: Debug + Send + Sync + Sized + 'static {
    /// What this store, as deployed, can promise.
    fn capabilities(&self) -> Capabilities;

    /// Its poll interval and batch limits. Read once.
    fn config(&self) -> StoreConfig;

    /// How many parts of the queue can fail independently; at least 1. A batch holds the writes of one partition, and
    /// [`Batching`] applies to each partition. Read once.
    fn partition_count(&self) -> usize {
        1
    }

    /// The partition that holds `key`, below [`partition_count`](Self::partition_count).
    fn find_partition(&self, _key: &str) -> usize {
        0
    }

    /// Applies each write as [`apply_op`](super::transition::apply_op) would, and returns their results in order.
    ///
    /// No key occurs twice in a batch, or in two batches in flight for one `caller`. A write that makes a timer due
    /// within [`StoreConfig::poll_interval`] should wake every [`watch_queue`](Self::watch_queue). That includes the
    /// end of a run that unblocks a replacement, which only the store can detect.
    ///
    /// At `deadline` every outcome is unknown, so wait for a connection in [`CallDeadline::limit_before_send`].
    async fn write_batch(
        &self,
        batch: &[Write],
        caller: Caller,
        deadline: CallDeadline,
    ) -> Vec<Result<WriteResult, WriteError>>;

    /// Applies [`claim_record`](super::transition::claim_record) to due records, oldest first, skipping locked ones.
    ///
    /// If it may have leased timers that it does not return, it fails with
    /// [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown) or sets [`StoreClaims::is_partial`].
    async fn claim_timers(&self, request: ClaimRequest, token: Token, deadline: CallDeadline) -> Result<StoreClaims>;

    /// Finds the records that are leased under one of `tokens`, expired leases included.
    ///
    /// It is called after a claim's response was lost, and those timers are released so that they lose no attempt.
    /// With the default, they are claimable again when their leases expire.
    async fn find_leases(&self, _tokens: &[Token], _deadline: CallDeadline) -> Result<LeaseSearch> {
        Ok(LeaseSearch { leases: Vec::new(), is_complete: true })
    }

    /// Sets `wakeup_timer` whenever another handle or process may have made a timer due before the next poll, and
    /// after any gap in listening. It starts with the first worker and is dropped at close.
    async fn watch_queue(&self, _wakeup_timer: WakeupTimer) {}

    /// See [`ExpiryScheduler::get`](crate::ExpiryScheduler::get).
    async fn get_timer(&self, key: &str, deadline: CallDeadline) -> Result<Option<TimerInfo>>;

    /// See [`ExpiryScheduler::list`](crate::ExpiryScheduler::list).
    async fn list_timers(&self, query: &ListQuery, deadline: CallDeadline) -> Result<Page>;

    /// See [`ExpiryScheduler::stats`](crate::ExpiryScheduler::stats).
    async fn count_timers(&self, deadline: CallDeadline) -> Result<Stats>;

    /// See [`ExpiryScheduler::diagnose`](crate::ExpiryScheduler::diagnose).
    async fn diagnose_queue(&self, deadline: CallDeadline) -> Result<Vec<Finding>>;

    /// Opens the store of another queue, on the same connections.
    async fn open_queue(&self, name: &str, deadline: CallDeadline) -> Result<Self>;

    /// Called at most once, after the last write. Connections that another queue still uses must stay open.
    async fn close_queue(&self) {}
}

/// The poll interval and batch limits of a [`Store`].
#[derive(Clone, Copy, Debug)]
pub struct StoreConfig {
    /// The longest that a worker sleeps without trying a claim.
    pub poll_interval: Duration,
    /// How writes are batched.
    pub batching: Batching,
}

/// The limits of write batches, for each [`Caller`].
#[derive(Clone, Copy, Debug)]
pub struct Batching {
    /// The maximum number of writes in a batch.
    pub max_writes: usize,
    /// A batch takes no more writes once its keys and payloads reach this.
    pub max_bytes: usize,
    /// The maximum number of batches in flight.
    pub max_in_flight: usize,
    /// How many writes must wait before a batch is sent beside one already in flight.
    pub overlap_at: usize,
}

/// Whose writes a batch holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// The application's: anything but [`Op::Settle`](super::transition::Op::Settle).
    Application,
    /// A worker's: only settlements. These renew leases, so they need a connection that handlers cannot starve.
    Worker,
}

/// Why a [`Write`] has no result.
#[derive(Clone, Debug)]
pub enum WriteError {
    /// It did not run, because its row or another in the same statement is locked, or deadlocked. It is sent again
    /// in ever smaller batches, separately from new writes. Use a lock timeout of tens of milliseconds, and report
    /// exactly the locked rows where that is cheap.
    Locked,
    /// It failed, and the caller gets this error.
    Failed(Error),
}

impl From<Error> for WriteError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// The result of [`Store::find_leases`].
#[derive(Clone, Debug)]
pub struct LeaseSearch {
    /// The key and token of each lease that was found.
    pub leases: Vec<(Key, Token)>,
    /// False if a shard could not be searched. The search is then repeated later.
    pub is_complete: bool,
}

/// The result of [`Store::claim_timers`].
#[derive(Clone, Debug)]
pub struct StoreClaims {
    /// The leased timers.
    pub timers: Vec<Claim>,
    /// The reading of the clock by which they were due, at its full precision.
    pub store_time: SystemTime,
    /// When to claim next: the earliest record that is not yet due, or any past time if the claim stopped short of
    /// the due ones. Records skipped as locked must not count, or the worker would spin. It may be left out if it is
    /// beyond the next poll, or if the claim reached its limit.
    pub next_due: Option<Millis>,
    /// Whether the claim took several requests and the outcome of one is unknown, so that its token may lease timers
    /// that are not in `timers`.
    pub is_partial: bool,
}
