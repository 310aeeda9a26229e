//! Writes calls to a journal as they happen.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use expiry_core::backend::transition::Op;
use expiry_core::backend::{
    CallDeadline, Operation, Proxy, QueueHandle, Write, WriteResult, async_trait, create_proxy_handle,
};
use expiry_core::*;
use parking_lot::Mutex;

use super::{Call, Due, Effect, Entry, Nanos, Reply};

fn to_nanos(duration: Duration) -> Nanos {
    duration.as_nanos().try_into().unwrap_or(Nanos::MAX)
}

fn to_epoch_nanos(time: SystemTime) -> Nanos {
    to_nanos(time.duration_since(UNIX_EPOCH).unwrap_or_default())
}

/// Parses the version in a payload. Returns 0, which the load generator never uses, for any other payload.
fn parse_version(payload: &[u8]) -> u64 {
    str::from_utf8(payload).ok().and_then(|text| text.parse().ok()).unwrap_or(0)
}

/// The destination of one process's entries.
pub struct Journal {
    clock: fn() -> SystemTime,
    write: Box<dyn Fn(Entry) + Send + Sync>,
    next_id: AtomicU64,
    last_timestamp: Mutex<Nanos>,
}

impl Journal {
    /// `clock` must return the unskewed time. Before it returns, `write` must store the entry so that it survives a
    /// crash of this process.
    pub fn new(clock: fn() -> SystemTime, write: impl Fn(Entry) + Send + Sync + 'static) -> Arc<Self> {
        let next_id = AtomicU64::new(Token::random().0);
        Arc::new(Self { clock, write: Box::new(write), next_id, last_timestamp: Mutex::new(0) })
    }

    /// Returns the unskewed time.
    pub fn now(&self) -> SystemTime {
        (self.clock)()
    }

    /// Records a fault that began at `from` and can affect deliveries until `to`.
    pub fn record_fault(&self, kind: &str, from: SystemTime, to: SystemTime) {
        (self.write)(Entry::Fault { kind: kind.to_owned(), from: to_epoch_nanos(from), to: to_epoch_nanos(to) });
    }

    /// Records that no claim is required from `from` to `to`. See [`Entry::Outage`].
    pub fn record_outage(&self, from: SystemTime, to: SystemTime) {
        (self.write)(Entry::Outage { from: to_epoch_nanos(from), to: to_epoch_nanos(to) });
    }

    /// Records a handler's run. If the future is dropped or the process crashes, the run has no [`Entry::End`].
    pub async fn record_run(&self, expired: &Expired, handler: impl Future<Output = HandlerResult>) -> HandlerResult {
        let token = expired.token().map_or(0, |token| token.0);
        let id = self.record_begin(
            &expired.key,
            self.next_timestamp(),
            Call::Run { version: parse_version(&expired.payload), token },
        );
        let result = handler.await;
        self.record_end(id, if result.is_ok() { Reply::Succeeded } else { Reply::Unfinished });
        result
    }

    /// Returns a strictly increasing timestamp, so that entries are ordered even on a paused clock.
    fn next_timestamp(&self) -> Nanos {
        let mut last = self.last_timestamp.lock();
        *last = to_epoch_nanos(self.now()).max(*last + 1);
        *last
    }

    fn record_begin(&self, key: &str, at: Nanos, call: Call) -> u64 {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        (self.write)(Entry::Begin { id, key: key.to_owned(), at, call });
        id
    }

    fn record_end(&self, id: u64, reply: Reply) {
        (self.write)(Entry::End { id, at: self.next_timestamp(), reply });
    }
}

/// A scheduler that records the writes and claims that pass through it.
#[derive(Debug)]
pub struct Recorder(QueueHandle);

impl Recorder {
    /// `delay_clock` is the clock from which `inner` measures a relative delay: its server's or this process's.
    pub fn new(inner: Arc<dyn ExpiryScheduler>, journal: Arc<Journal>, delay_clock: fn() -> SystemTime) -> Arc<Self> {
        let proxy = RecordingProxy { target: inner.backend().clone(), journal, delay_clock };
        Arc::new(Self(create_proxy_handle(proxy, inner.backend().options().clone())))
    }

    /// The journal that this recorder writes to.
    pub fn journal(&self) -> &Arc<Journal> {
        &self.0.downcast_queue::<RecordingProxy>().expect("`new` created the handle over a `RecordingProxy`").journal
    }
}

impl ExpiryScheduler for Recorder {
    fn backend(&self) -> &QueueHandle {
        &self.0
    }
}

struct RecordingProxy {
    target: QueueHandle,
    journal: Arc<Journal>,
    delay_clock: fn() -> SystemTime,
}

impl RecordingProxy {
    fn convert_deadline(&self, deadline: Deadline) -> Due {
        match deadline {
            Deadline::At(time) => Due::At(to_epoch_nanos(time.into())),
            Deadline::After(delay) => Due::From(to_epoch_nanos((self.delay_clock)()) + to_nanos(delay)),
        }
    }

    /// Takes the timestamp before evaluating `call`, so that a relative delay starts within the call's interval.
    fn begin_call(&self, key: &str, call: impl FnOnce() -> Call) -> u64 {
        let at = self.journal.next_timestamp();
        self.journal.record_begin(key, at, call())
    }

    /// Returns `None` for a write that the checker does not model.
    fn begin_write(&self, Write { key, op }: &Write) -> Option<u64> {
        Some(match *op {
            Op::Schedule { deadline, ref payload, keep_existing, .. } => self.begin_call(key, || Call::Schedule {
                version: parse_version(payload),
                due: self.convert_deadline(deadline),
                keep_existing,
            }),
            Op::Cancel => self.begin_call(key, || Call::Cancel),
            Op::Reschedule(deadline) => {
                self.begin_call(key, || Call::Reschedule { due: self.convert_deadline(deadline) })
            }
            Op::Retry | Op::Settle(..) => return None,
        })
    }

    fn begin_settle(&self, Settlement { key, token, outcome }: &Settlement) -> u64 {
        let effect = || match *outcome {
            Outcome::Done => Effect::Done,
            Outcome::Dead { .. } => Effect::Dead,
            Outcome::Retry { after, .. } | Outcome::Release { after } => Effect::Requeue(to_nanos(after)),
            Outcome::Snooze(deadline) | Outcome::Again(deadline) => {
                Effect::SetDeadline(self.convert_deadline(deadline))
            }
            Outcome::Extend(lease) => Effect::Extend(to_nanos(lease)),
        };
        self.begin_call(key, || Call::Settle { token: token.0, effect: effect() })
    }

    fn end_call(&self, id: u64, result: Result<WriteResult, &Error>) {
        let reply = match result {
            Ok(result) => convert_to_reply(result),
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => Reply::Unknown,
            Err(_) => Reply::Failed,
        };
        self.journal.record_end(id, reply);
    }
}

fn convert_to_reply(result: WriteResult) -> Reply {
    macro_rules! match_replies {
        ($($status:ident { $($variant:ident)* })*) => {
            match result {
                $($(WriteResult::$status($status::$variant) => Reply::$variant,)*)*
                WriteResult::Settled(Settled::ExtendedAfterCancel | Settled::ExtendedAfterReplace) => Reply::Applied,
                other => panic!("the history checker has no reply for {other:?}"),
            }
        };
    }
    match_replies! {
        Scheduled { Created Replaced Kept Recorded }
        Cancelled { Prevented TooLate NotFound Recorded }
        Rescheduled { Moved TooLate NotFound Recorded }
        Settled { Applied Superseded Stale }
    }
}

#[async_trait]
impl Proxy for RecordingProxy {
    fn target(&self) -> Option<&QueueHandle> {
        Some(&self.target)
    }

    fn capabilities(&self) -> Capabilities {
        self.target.capabilities()
    }

    async fn resolve_target(&self, _: Operation, _: CallDeadline) -> Result<&QueueHandle> {
        Ok(&self.target)
    }

    async fn open_queue(&self, _: &str) -> Result<Self> {
        Err(Error::unsupported("a journal covers one queue; create a separate Recorder for each queue"))
    }

    async fn forward_writes(
        &self,
        target: &QueueHandle,
        writes: Vec<Write>,
        deadline: CallDeadline,
    ) -> Vec<Result<WriteResult>> {
        let ids: Vec<_> = writes.iter().map(|write| self.begin_write(write)).collect();
        let results = target.send_writes(writes, deadline).await;
        for (id, result) in ids.into_iter().zip(&results) {
            id.inspect(|&id| self.end_call(id, result.as_ref().copied()));
        }
        results
    }

    async fn forward_claim(&self, target: &QueueHandle, request: ClaimRequest) -> Result<Claims> {
        let requested_at = self.journal.next_timestamp();
        let claims = target.claim_timers(request).await?;
        for Claim { key, payload, deadline, token, .. } in &claims.timers {
            let deadline = to_epoch_nanos((*deadline).into());
            let call = Call::Claim {
                version: parse_version(payload),
                token: token.0,
                deadline,
                lease: to_nanos(request.lease),
            };
            self.journal.record_end(self.journal.record_begin(key, requested_at, call), Reply::Succeeded);
        }
        Ok(claims)
    }

    async fn forward_settlements(
        &self,
        target: &QueueHandle,
        settlements: Vec<Settlement>,
    ) -> Result<Vec<Result<Settled>>> {
        let ids: Vec<_> = settlements.iter().map(|settlement| self.begin_settle(settlement)).collect();
        let results = target.settle_claims(settlements).await;
        for (index, id) in ids.into_iter().enumerate() {
            self.end_call(
                id,
                results.as_ref().and_then(|results| results[index].as_ref()).copied().map(WriteResult::Settled),
            );
        }
        results
    }
}

impl fmt::Debug for RecordingProxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.target.fmt(f)
    }
}
