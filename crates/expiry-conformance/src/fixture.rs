//! The fixture of a case: a new queue, and helpers that operate on it.

use std::assert_matches;
use std::cell::RefCell;
use std::fmt::Debug;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use expiry_core::backend::Millis;
use expiry_core::{
    Cancelled, Claim, ClaimRequest, Deadline, ErrorKind, ExpiryScheduler, ExpirySchedulerExt, ListQuery, Outcome,
    Rescheduled, Result, Retried, Scheduled, Settled, Settlement, Timer, TimerInfo, Worker, now,
};
use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, join_all};
use tokio::time::{Instant, sleep, timeout};

pub type Queue = Arc<dyn ExpiryScheduler>;

/// The timeout for any expected event. It elapses only in a failing case.
pub const TEST_TIMEOUT: Duration = Duration::from_mins(1);
/// How long a case waits to confirm that an unexpected event does not occur.
pub const OBSERVATION_WINDOW: Duration = Duration::from_millis(300);
/// A delay or lease that is longer than any case.
pub const HOUR: Duration = Duration::from_hours(1);
pub const NO_DELAY: Duration = Duration::ZERO;
const CASE_TIMEOUT: Duration = Duration::from_mins(4);

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Returns the time `delay` from now, rounded up to a millisecond so that every backend stores it exactly.
pub fn compute_time_after(delay: Duration) -> SystemTime {
    (Millis::ceil(now()) + delay).into()
}

pub async fn sleep_until(time: SystemTime) {
    while let Ok(remaining) = time.duration_since(now()) {
        sleep(remaining.max(ms(1))).await;
    }
}

/// Awaits `future`, and panics with `description` after [`TEST_TIMEOUT`].
pub async fn await_with_timeout<T>(description: &str, future: impl Future<Output = T>) -> T {
    timeout(TEST_TIMEOUT, future)
        .await
        .unwrap_or_else(|_| panic!("timed out after {TEST_TIMEOUT:?} waiting for {description}"))
}

/// Collects the results of calls that must all succeed.
pub fn collect_results<T>(results: Vec<Result<T>>) -> Result<Vec<T>> {
    results.into_iter().collect()
}

pub fn create_settlement(claim: &Claim, outcome: Outcome) -> Settlement {
    Settlement { key: claim.key.clone(), token: claim.token, outcome }
}

pub fn create_immediate_retry() -> Outcome {
    Outcome::Retry { after: NO_DELAY, error: "declined".into() }
}

pub fn create_dead_outcome() -> Outcome {
    Outcome::Dead { error: "permanent failure".into() }
}

/// Returns every `Outcome` except `Extend`, with zero delays.
pub fn list_final_outcomes() -> [Outcome; 6] {
    let immediate_deadline = Deadline::After(NO_DELAY);
    [
        Outcome::Done,
        create_immediate_retry(),
        Outcome::Snooze(immediate_deadline),
        Outcome::Again(immediate_deadline),
        create_dead_outcome(),
        Outcome::Release { after: NO_DELAY },
    ]
}

#[track_caller]
pub fn assert_unsupported<T: Debug>(result: Result<T>) {
    assert_matches!(result, Err(ref error) if error.kind() == ErrorKind::Unsupported);
}

/// The status that a write returns, which is `Recorded` on a backend without the `verdicts` capability.
pub trait WriteStatus: Copy + Debug + PartialEq {
    const RECORDED: Self;
}

macro_rules! impl_write_status {
    ($($status:ident),*) => { $(impl WriteStatus for $status { const RECORDED: Self = Self::Recorded; })* };
}

impl_write_status!(Scheduled, Cancelled, Rescheduled, Retried);

type OpenQueue = dyn Fn(String) -> LocalBoxFuture<'static, Result<Queue>>;

/// Opens queues and tracks their handles, so that they are closed and removed after the case.
pub struct QueueFactory {
    open: Box<OpenQueue>,
    handles: RefCell<Vec<Queue>>,
}

impl QueueFactory {
    pub fn new(open: impl Fn(String) -> LocalBoxFuture<'static, Result<Queue>> + 'static) -> Self {
        Self { open: Box::new(open), handles: RefCell::default() }
    }

    pub async fn run_case(self, body: impl Fn(&Fixture) -> LocalBoxFuture<'_, Result<()>>, remove: impl AsyncFn(&str)) {
        let name = format!("conformance-{:012x}", fastrand::u64(..1 << 48));
        let queue = self.open_queue(&name).await.expect("the backend should open a new queue");
        let fixture = Fixture { queue, factory: self };
        let case_result = AssertUnwindSafe(timeout(CASE_TIMEOUT, body(&fixture))).catch_unwind().await;

        let handles = fixture.factory.handles.take();
        let close_results = timeout(TEST_TIMEOUT, join_all(handles.iter().map(|handle| handle.close()))).await;
        let mut names: Vec<_> = handles.iter().map(|handle| handle.queue_name()).collect();
        names.sort_unstable();
        names.dedup();
        for name in names {
            remove(name).await;
        }
        let case_result = case_result.unwrap_or_else(|panic| resume_unwind(panic));
        case_result.expect("the case should finish within CASE_TIMEOUT").expect("no call should fail");
        collect_results(close_results.expect("close should finish within TEST_TIMEOUT"))
            .expect("close should succeed, even on a closed handle");
    }

    async fn open_queue(&self, name: &str) -> Result<Queue> {
        Ok(self.track_handle((self.open)(name.to_owned()).await?, name))
    }

    fn track_handle(&self, queue: Queue, name: &str) -> Queue {
        assert_eq!(queue.queue_name(), name, "queue_name() differs from the requested name");
        self.handles.borrow_mut().push(queue.clone());
        queue
    }
}

/// A new queue for one case. Dereferences to its scheduler.
pub struct Fixture {
    pub queue: Queue,
    factory: QueueFactory,
}

impl Deref for Fixture {
    type Target = dyn ExpiryScheduler;

    fn deref(&self) -> &Self::Target {
        &*self.queue
    }
}

impl Fixture {
    pub fn is_keyed(&self) -> bool {
        self.capabilities().keyed
    }

    /// Returns whether the backend is not `keyed`. If so, first asserts that every keyed call returns `Unsupported`.
    pub async fn check_unkeyed(&self) -> bool {
        if !self.is_keyed() {
            assert_unsupported(self.cancel("order").await);
            assert_unsupported(self.cancel_many(vec!["order".into()]).await.map_err(Into::into));
            assert_unsupported(self.reschedule("order", HOUR.into()).await);
            assert_unsupported(self.get("order").await);
            assert_unsupported(self.retry("order").await);
            assert_unsupported(self.schedule(Timer::after("order", NO_DELAY).keep_existing()).await);
        }
        !self.is_keyed()
    }

    /// Returns `status`, or `Recorded` if the backend lacks the `verdicts` capability.
    pub fn get_expected_status<V: WriteStatus>(&self, status: V) -> V {
        if self.capabilities().verdicts { status } else { V::RECORDED }
    }

    /// Opens the same queue again: on a new connection if the backend is `shared`, otherwise through this handle.
    pub async fn open_second_handle(&self) -> Result<Queue> {
        match self.capabilities().shared {
            true => self.reopen_queue().await,
            false => self.open_sibling(self.queue_name()).await,
        }
    }

    /// Opens the same queue on a new connection.
    pub async fn reopen_queue(&self) -> Result<Queue> {
        self.factory.open_queue(self.queue_name()).await
    }

    /// Opens `name` with [`ExpiryScheduler::queue`]. The queue is closed and removed after the case.
    pub async fn open_sibling(&self, name: &str) -> Result<Queue> {
        Ok(self.factory.track_handle(self.queue.queue(name).await?, name))
    }

    pub fn create_worker(&self) -> Worker {
        Worker::new(self.queue.clone())
    }

    /// Schedules timers, all of which must be accepted.
    pub async fn schedule_all(&self, timers: impl IntoIterator<Item = Timer>) -> Result<()> {
        self.schedule_many_from(timers).await?;
        Ok(())
    }

    /// Claims until it holds `count` timers, and returns them in the order claimed.
    pub async fn claim_many(&self, count: usize, lease: Duration) -> Result<Vec<Claim>> {
        let (mut claims, timeout_at) = (Vec::new(), Instant::now() + TEST_TIMEOUT);
        while claims.len() < count {
            assert!(Instant::now() < timeout_at, "claimed only {} of {count} timers in {TEST_TIMEOUT:?}", claims.len());
            claims.extend(claim_or_wait(&self.queue, ClaimRequest { limit: count - claims.len(), lease }).await?);
        }
        Ok(claims)
    }

    /// Claims the next timer, which must have this key.
    pub async fn claim_key(&self, key: &str, lease: Duration) -> Result<Claim> {
        let claim = self.claim_many(1, lease).await?.remove(0);
        assert_eq!(claim.key, key, "claimed a timer with an unexpected key");
        Ok(claim)
    }

    /// Schedules a timer and claims it for an hour.
    pub async fn schedule_and_claim(&self, key: &str) -> Result<Claim> {
        self.schedule(Timer::after(key, NO_DELAY).payload("first")).await?;
        self.claim_key(key, HOUR).await
    }

    pub async fn settle_one(&self, claim: &Claim, outcome: Outcome) -> Result<Settled> {
        let mut results = self.backend().settle_claims(vec![create_settlement(claim, outcome)]).await?;
        assert_eq!(results.len(), 1);
        results.remove(0)
    }

    /// Settles `claim` and asserts that the result is `Applied`.
    pub async fn apply_outcome(&self, claim: &Claim, outcome: Outcome) -> Result<()> {
        assert_eq!(self.settle_one(claim, outcome.clone()).await?, Settled::Applied, "{outcome:?} on {claim:?}");
        Ok(())
    }

    /// Settles a claim whose timer was replaced or cancelled. A log-based backend may apply that write and the
    /// settlement in either order.
    pub async fn settle_superseded(&self, claim: &Claim, outcome: Outcome) -> Result<()> {
        let expected = if outcome == Outcome::Done { Settled::Applied } else { Settled::Superseded };
        let result = self.settle_one(claim, outcome.clone()).await?;
        let is_expected = result == expected || (result == Settled::Applied && !self.capabilities().verdicts);
        assert!(is_expected, "{outcome:?} on {claim:?} returned {result:?}, expected {expected:?}");
        Ok(())
    }

    /// Asserts that no timer can be claimed. Claiming a probe timer first proves that the backend has caught up.
    pub async fn assert_nothing_due(&self) -> Result<()> {
        self.schedule(Timer::after("probe", NO_DELAY)).await?;
        let probe = self.claim_key("probe", HOUR).await?;
        let window_end = Instant::now() + OBSERVATION_WINDOW;
        while Instant::now() < window_end {
            let claimed = claim_or_wait(&self.queue, ClaimRequest { limit: 10, lease: HOUR }).await?;
            assert_eq!(claimed, [], "expected no due timers");
        }
        self.apply_outcome(&probe, Outcome::Done).await
    }

    /// Asserts that no timer is due and, on a `keyed` backend, that none is listed.
    pub async fn assert_empty(&self) -> Result<()> {
        if self.is_keyed() {
            assert_eq!(self.list_all(ListQuery::default()).await?, []);
        }
        self.assert_nothing_due().await
    }

    /// Returns the timer with `key`, and panics if there is none.
    pub async fn get_existing(&self, key: &str) -> Result<TimerInfo> {
        Ok(self.get(key).await?.unwrap_or_else(|| panic!("timer {key:?} is missing")))
    }

    /// Returns the timers on all pages of `query`, sorted by key.
    pub async fn list_all(&self, mut query: ListQuery) -> Result<Vec<TimerInfo>> {
        let mut timers = Vec::new();
        loop {
            let page = self.list(query.clone()).await?;
            assert!(
                page.timers.len() <= query.limit,
                "a page of {} timers exceeds the limit of {query:?}",
                page.timers.len()
            );
            timers.extend(page.timers);
            query.cursor = page.next;
            if query.cursor.is_none() {
                timers.sort_by(|a, b| a.key.cmp(&b.key));
                return Ok(timers);
            }
        }
    }
}

/// Claims once, and asserts that the limit and the deadlines were respected. Waits briefly if nothing was claimed.
pub async fn claim_or_wait(queue: &Queue, request: ClaimRequest) -> Result<Vec<Claim>> {
    let claims = queue.backend().claim_timers(request).await?;
    assert!(
        claims.timers.len() <= request.limit,
        "{} claimed timers exceed the limit of {request:?}",
        claims.timers.len()
    );
    for claim in &claims.timers {
        let claimed_at = claims.store_time.min(now());
        assert!(SystemTime::from(claim.deadline) <= claimed_at, "{claim:?} was claimed early, at {claimed_at:?}");
    }
    if claims.timers.is_empty() {
        sleep(ms(5)).await;
        timeout(ms(100), queue.backend().wait_until_due()).await.unwrap_or(Ok(()))?;
    }
    Ok(claims.timers)
}
