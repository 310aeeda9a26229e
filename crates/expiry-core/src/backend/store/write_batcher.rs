//! Batches writes: those that arrive during one round trip are sent together in the next, and a single write is sent
//! at once.

use std::mem::DropGuard;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::pending_writes::{Entry, PendingWrites, ResponseHandle};
use super::wakeup_timer::WakeupTimer;
use super::{Batching, Caller, Store, WriteError};
use crate::backend::transition::Op;
use crate::backend::{Backoff, CallDeadline, Write, WriteResult};
use crate::{Deadline, Error, ErrorReason, Outcome, Result};

/// The maximum memory of writes that have no result yet; further callers wait.
const MAX_PENDING_BYTES: usize = 32 << 20;
/// The memory of a write, in addition to its key and payload.
const ENTRY_BYTES: usize = 256;
/// Each retry of a locked write holds a connection while it waits, so more would starve the writes to other keys.
const MAX_CONCURRENT_RETRIES: usize = 3;
const LOCK_RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(2), Duration::from_millis(100));

/// Batches the writes of one [`Caller`]. Its tasks exist only while there are writes.
pub(super) struct WriteBatcher<S> {
    store: Arc<S>,
    caller: Caller,
    limits: Batching,
    wakeup_timer: WakeupTimer,
    capacity: Arc<Semaphore>,
    retry_permits: Semaphore,
    state: Mutex<State>,
    became_idle: Notify,
}

#[derive(Default)]
struct State {
    pending: PendingWrites,
    /// Tasks that take batches from `pending`.
    sender_count: usize,
    /// Tasks that retry locked writes.
    retry_task_count: usize,
    is_closed: bool,
}

type PendingResult = (CallDeadline, oneshot::Receiver<Result<WriteResult>>);

impl<S: Store> WriteBatcher<S> {
    pub fn new(store: Arc<S>, caller: Caller, limits: Batching, wakeup_timer: WakeupTimer) -> Arc<Self> {
        let capacity = Arc::new(Semaphore::new(MAX_PENDING_BYTES));
        let (retry_permits, state, became_idle) =
            (Semaphore::new(MAX_CONCURRENT_RETRIES), Mutex::default(), Notify::new());
        Arc::new(Self { store, caller, limits, wakeup_timer, capacity, retry_permits, state, became_idle })
    }

    pub async fn write_one(self: &Arc<Self>, write: Write, deadline: CallDeadline) -> Result<WriteResult> {
        let permit = self.reserve_capacity(compute_memory(&write), deadline).await?;
        let (sender, receiver) = oneshot::channel();
        self.enqueue_entries([(write, ResponseHandle { deadline, sender, _permit: permit })])?;
        self.receive_result((deadline, receiver)).await
    }

    /// Enqueues a few batches at a time, so that the timeout applies to each part of a large call.
    pub async fn write_many(
        self: &Arc<Self>,
        mut writes: impl ExactSizeIterator<Item = Write>,
        mut deadline: CallDeadline,
    ) -> Vec<Result<WriteResult>> {
        let write_count = writes.len();
        let mut results = Vec::with_capacity(write_count);
        let (mut previous_part, mut abort_error) = (Vec::new(), None);
        while !previous_part.is_empty() || (abort_error.is_none() && writes.len() > 0) {
            // The next part is enqueued before the previous one is awaited, so that the store never waits for this task.
            let mut next_part = Vec::new();
            if abort_error.is_none() && writes.len() > 0 {
                match self.enqueue_part(&mut writes, deadline).await {
                    Ok(part) => next_part = part,
                    Err(error) => abort_error = Some(error),
                }
            }
            let part_range = results.len()..;
            for pending_result in std::mem::replace(&mut previous_part, next_part) {
                results.push(self.receive_result(pending_result).await);
            }
            // After a part in which every write failed, each remaining part would wait for its own timeout.
            if let [Err(error), others @ ..] = &results[part_range]
                && others.iter().all(Result::is_err)
            {
                abort_error
                    .get_or_insert(error.with_context("not sent, since earlier items failed").into_unavailable());
            }
            deadline = deadline.renew_for_next_part();
        }
        if let Some(error) = abort_error {
            results.resize(write_count, Err(error));
        }
        results
    }

    pub async fn close_and_wait(&self) {
        loop {
            let became_idle = self.became_idle.notified();
            {
                let mut state = self.state.lock();
                state.is_closed = true;
                if state.sender_count + state.retry_task_count == 0 {
                    return;
                }
            }
            became_idle.await;
        }
    }

    /// Enqueues as many writes as can be in flight at once.
    async fn enqueue_part(
        self: &Arc<Self>,
        writes: &mut impl Iterator<Item = Write>,
        deadline: CallDeadline,
    ) -> Result<Vec<PendingResult>> {
        let (mut part, mut part_bytes) = (Vec::new(), 0);
        while part.len() < self.limits.max_writes * self.limits.max_in_flight
            && part_bytes < MAX_PENDING_BYTES / 8
            && let Some(write) = writes.next()
        {
            part_bytes += compute_memory(&write);
            part.push(write);
        }
        let mut part_permit = self.reserve_capacity(part_bytes, deadline).await?;
        let create_entry = |write: Write| {
            let (sender, receiver) = oneshot::channel();
            let permit =
                part_permit.split(compute_memory(&write)).expect("the part's permit covers each of its writes");
            ((write, ResponseHandle { deadline, sender, _permit: permit }), (deadline, receiver))
        };
        let (entries, pending_results): (Vec<_>, _) = part.into_iter().map(create_entry).unzip();
        self.enqueue_entries(entries)?;
        Ok(pending_results)
    }

    async fn receive_result(&self, (deadline, mut receiver): PendingResult) -> Result<WriteResult> {
        let result = match timeout_at(deadline.expires_at(), &mut receiver).await {
            Ok(result) => result,
            // A write that was sent is timing out now. One that is still pending may have no sender to reject it.
            Err(_) => {
                reject_late_writes(&mut self.state.lock());
                receiver.await
            }
        };
        result.unwrap_or_else(|_| Err(Error::outcome_unknown("the task that sent the call stopped")))
    }

    async fn reserve_capacity(&self, bytes: usize, deadline: CallDeadline) -> Result<OwnedSemaphorePermit> {
        let permit =
            timeout_at(compute_send_limit(deadline), self.capacity.clone().acquire_many_owned(bytes as u32)).await;
        permit.ok().and_then(Result::ok).ok_or_else(|| create_overload_error(deadline))
    }

    fn enqueue_entries(self: &Arc<Self>, entries: impl IntoIterator<Item = Entry>) -> Result<()> {
        let mut state = self.state.lock();
        // A large call can outlast the wait in `close`.
        (!state.is_closed).ok_or_else(Error::closed)?;
        entries.into_iter().for_each(|entry| state.pending.push(entry));
        self.start_sender_if_needed(state);
        Ok(())
    }

    fn start_sender_if_needed(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        let min_write_count = if state.sender_count == 0 { 1 } else { self.limits.overlap_at.max(1) };
        if state.pending.len() >= min_write_count && state.sender_count < self.limits.max_in_flight {
            state.sender_count += 1;
            drop(state);
            let guard = TaskGuard { batcher: self.clone(), get_count: Some(|state| &mut state.sender_count) };
            tokio::spawn(Self::send_batches(guard));
        }
    }

    async fn send_batches(mut guard: TaskGuard<S>) {
        let batcher = guard.batcher.clone();
        while let Some(batch) = batcher.take_next_batch(&mut guard) {
            let has_several_callers = batch.len() > 1;
            let locked = batcher.send_batch(batch).await;
            if !locked.is_empty() {
                batcher.state.lock().retry_task_count += 1;
                let guard =
                    TaskGuard { batcher: batcher.clone(), get_count: Some(|state| &mut state.retry_task_count) };
                tokio::spawn(async move { guard.batcher.retry_locked(locked).await });
            }
            // Callers that have just received a result often write again at once; let them join the next batch.
            if has_several_callers {
                tokio::task::yield_now().await;
            }
        }
    }

    /// Takes a batch, or releases `guard` under the same lock, so that no write is left without a sender.
    fn take_next_batch(self: &Arc<Self>, guard: &mut TaskGuard<S>) -> Option<Vec<Entry>> {
        let mut state = self.state.lock();
        reject_late_writes(&mut state);
        let batch = state.pending.take_batch(&self.limits);
        if batch.is_empty() {
            guard.decrement_count(&mut state);
            return None;
        }
        self.start_sender_if_needed(state);
        Some(batch)
    }

    /// Sends a batch and its results. Returns the writes whose rows were locked.
    async fn send_batch(&self, batch: Vec<Entry>) -> Vec<Entry> {
        let (writes, responses): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
        // The guard also releases the keys if this task is dropped.
        let mut writes = DropGuard::new(writes, |writes| self.state.lock().pending.release_keys(writes.iter()));
        let Some(deadline) = responses.iter().map(|response| response.deadline).min_by_key(CallDeadline::expires_at)
        else {
            return Vec::new();
        };
        let write_batch = async {
            let write = AssertUnwindSafe(self.store.write_batch(&writes, self.caller, deadline));
            let results = write.catch_unwind().await.map_err(Error::from_backend_panic)?;
            match (results.len(), writes.len()) {
                (actual, expected) if actual == expected => Ok(results),
                (actual, expected) => Err(Error::outcome_unknown(format_args!(
                    "the store returned {actual} results for {expected} writes"
                ))),
            }
        };
        let results = deadline.limit_write("a response from the store", write_batch).await;
        let results = results.unwrap_or_else(|error| vec![Err(error.into()); responses.len()]);

        let mut is_locked = results.iter().map(|result| matches!(result, Err(WriteError::Locked)));
        let locked_writes: Vec<_> = writes.extract_if(.., |_| is_locked.next() == Some(true)).collect();
        self.wake_workers(&writes);
        drop(writes);

        let mut locked_responses = Vec::new();
        for (response, result) in responses.into_iter().zip(results) {
            match result {
                Ok(result) => drop(response.sender.send(Ok(result))),
                Err(WriteError::Failed(error)) => drop(response.sender.send(Err(error))),
                Err(WriteError::Locked) => locked_responses.push(response),
            }
        }
        locked_writes.into_iter().zip(locked_responses).collect()
    }

    /// Halves a batch until each locked row is alone, and retries those until their calls time out.
    fn retry_locked(self: &Arc<Self>, mut locked: Vec<Entry>) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            let mut failure_count = 0;
            while let [(_, response)] = &locked[..] {
                failure_count += 1;
                let retry_at = Instant::now() + LOCK_RETRY_BACKOFF.compute_delay(failure_count);
                sleep_until(retry_at.min(compute_send_limit(response.deadline))).await;
                locked = self.resend_locked(locked).await;
            }
            // A sender that has since ended may have skipped writes to the keys that were just released.
            self.start_sender_if_needed(self.state.lock());
            if !locked.is_empty() {
                let second_half = locked.split_off(locked.len() / 2);
                let retry_half = async |half| self.retry_locked(self.resend_locked(half).await).await;
                join(retry_half(locked), retry_half(second_half)).await;
            }
        })
    }

    /// [`send_batch`](Self::send_batch) for locked writes. Those that get no retry permit in time are rejected.
    async fn resend_locked(&self, mut locked: Vec<Entry>) -> Vec<Entry> {
        while let Some(send_limit) = locked.iter().map(|(_, response)| compute_send_limit(response.deadline)).min() {
            if Instant::now() < send_limit
                && let Ok(_permit) = timeout_at(send_limit, self.retry_permits.acquire()).await
            {
                return self.send_batch(locked).await;
            }
            for (write, response) in
                locked.extract_if(.., |(_, response)| compute_send_limit(response.deadline) == send_limit)
            {
                self.state.lock().pending.release_keys(std::iter::once(&write));
                let error = Error::unavailable(format_args!("timer {:?} is locked by another transaction", write.key));
                let _ = response.sender.send(Err(error.with_reason(ErrorReason::TimedOut)));
            }
        }
        locked
    }

    /// Wakes this process's workers for the earliest timer that these writes may have made due.
    fn wake_workers(&self, writes: &[Write]) {
        let (mut earliest_time, mut shortest_delay) = (None, None);
        for deadline in writes.iter().filter_map(|write| get_due_time(&write.op)) {
            match deadline {
                Deadline::At(time) => earliest_time = Some(time.min(earliest_time.unwrap_or(time))),
                Deadline::After(delay) => shortest_delay = Some(delay.min(shortest_delay.unwrap_or(delay))),
            }
        }
        let deadlines = [earliest_time.map(Deadline::At), shortest_delay.map(Deadline::After)];
        deadlines.into_iter().flatten().for_each(|deadline| self.wakeup_timer.schedule_wakeup(deadline));
    }
}

/// The last time at which a write is sent. After it, `Unavailable` is more useful than a likely `OutcomeUnknown`.
fn compute_send_limit(deadline: CallDeadline) -> Instant {
    deadline.expires_at() - deadline.timeout() / 4
}

fn reject_late_writes(state: &mut State) {
    let now = Instant::now();
    while let Some((_, response)) = state.pending.pop_if(|response| compute_send_limit(response.deadline) < now) {
        let _ = response.sender.send(Err(create_overload_error(response.deadline)));
    }
}

fn create_overload_error(deadline: CallDeadline) -> Error {
    deadline.create_timeout_error("earlier calls to finish").with_context("the call was not sent")
}

/// Returns when `op` can make its timer claimable.
fn get_due_time(op: &Op) -> Option<Deadline> {
    match *op {
        Op::Schedule { deadline, .. } | Op::Reschedule(deadline) => Some(deadline),
        Op::Settle(_, Outcome::Snooze(deadline) | Outcome::Again(deadline)) => Some(deadline),
        Op::Settle(_, Outcome::Retry { after, .. } | Outcome::Release { after } | Outcome::Extend(after)) => {
            Some(Deadline::After(after))
        }
        Op::Retry => Some(Deadline::After(Duration::ZERO)),
        Op::Cancel | Op::Settle(_, Outcome::Done | Outcome::Dead { .. }) => None,
    }
}

fn compute_memory(write: &Write) -> usize {
    ENTRY_BYTES + write.data_bytes()
}

/// Counts a task in [`State`] until it ends, even by a panic or with its runtime.
struct TaskGuard<S> {
    batcher: Arc<WriteBatcher<S>>,
    get_count: Option<fn(&mut State) -> &mut usize>,
}

impl<S> TaskGuard<S> {
    fn decrement_count(&mut self, state: &mut State) {
        if let Some(get_count) = self.get_count.take() {
            *get_count(state) -= 1;
            if state.is_closed {
                self.batcher.became_idle.notify_waiters();
            }
        }
    }
}

impl<S> Drop for TaskGuard<S> {
    fn drop(&mut self) {
        if self.get_count.is_some() {
            let batcher = self.batcher.clone();
            self.decrement_count(&mut batcher.state.lock());
        }
    }
}
