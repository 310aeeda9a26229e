//! The thread that serves one partition, so that a slow replay or a failed leader delays no other partition.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use expiry_core::backend::transition::Op;
use expiry_core::backend::{Head, Millis, Write};
use expiry_core::{Claim, Error, ErrorReason, Outcome, Result, Settled, Token};
use parking_lot::Mutex;
use rdkafka::Offset;
use tokio::sync::oneshot;

use super::group_state::{Condition, GroupState};
use super::log_verification::{LogSnapshot, LogVerification};
use super::partition_replica::PartitionReplica;
use super::request::Request;
use super::state_writer::PartitionLogs;
use crate::client::PartitionError;
use crate::commands::convert_refusal;
use crate::partition_source::PartitionSource;

/// How often the applied position is committed and a compaction is considered.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(2);
/// The longest sleep, which bounds how late a step of the wall clock is detected.
const MAX_SLEEP_INTERVAL: Duration = Duration::from_millis(250);
/// After a broker has not responded for this long, claims no longer wait for the partition.
const SLOW_RESPONSE_TIMEOUT: Duration = Duration::from_secs(2);
/// The delay before another takeover. A fenced process learns within it that the partition was reassigned.
const TAKEOVER_RETRY_DELAY: Duration = Duration::from_secs(1);
/// The same after a corrupt batch, which stays until an operator acts. Each attempt appends a record and replays.
const CORRUPTION_RETRY_DELAY: Duration = Duration::from_secs(10);
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A result that may be sent once its changes are committed.
enum Response {
    Claimed(Vec<Claim>, oneshot::Sender<Result<Vec<Claim>>>),
    Settled(Result<Vec<Settled>>, oneshot::Sender<Result<Vec<Settled>>>),
}

/// Serves the partition until its stop flag is set, and takes it over again after any transient error.
///
/// While `is_unassigned` is set, the group may have assigned the partition to another process.
pub(super) fn run_partition(logs: PartitionLogs<'_>, group_state: &GroupState, is_unassigned: &AtomicBool) {
    let (queue, partition) = (&logs.source.topics.queue, logs.source.partition);
    while !logs.source.is_stopped() {
        let Err(error) = run_session(logs, group_state) else { return };
        let is_fenced = matches!(error, PartitionError::Fenced | PartitionError::OffsetOutOfRange);
        let (condition, delay) = match error {
            PartitionError::Stopped => return,
            PartitionError::Fenced | PartitionError::OffsetOutOfRange => {
                tracing::info!(queue, partition, "another worker took the partition over");
                (Condition::Loading, TAKEOVER_RETRY_DELAY)
            }
            PartitionError::Recreated(error) => return group_state.report_failure(error),
            PartitionError::Failed(error) if error.is_permanent() => return group_state.report_failure(error),
            PartitionError::Failed(error) => {
                tracing::warn!(queue, partition, %error, "the partition will be replayed");
                (Condition::Stalled(error), TAKEOVER_RETRY_DELAY)
            }
            PartitionError::Corrupt(error) => {
                tracing::error!(queue, partition, %error, "the partition is stopped; run `expiry doctor`");
                (Condition::Stalled(error), CORRUPTION_RETRY_DELAY)
            }
        };
        group_state.update_status(partition, |status| (status.inbox, status.condition) = (None, condition));
        let retry_time = Instant::now() + delay;
        let should_wait = || Instant::now() < retry_time || (is_fenced && is_unassigned.load(Ordering::SeqCst));
        while should_wait() && !logs.source.is_stopped() {
            thread::sleep(STOP_POLL_INTERVAL);
        }
    }
}

fn run_session(logs: PartitionLogs<'_>, group_state: &GroupState) -> Result<(), PartitionError> {
    let (started_at, (sender, inbox)) = (Instant::now(), mpsc::channel());
    let status = &StatusPublisher { source: logs.source, group_state, is_serving: Cell::new(false) };
    let on_delay = &|delay| status.report_delay(delay);
    let probe_lock = &Mutex::new(());
    let replica = PartitionReplica::take_over(logs, sender.clone(), on_delay, probe_lock)?;
    let (queue, partition, timers) = (&logs.source.topics.queue, logs.source.partition, replica.state.timer_count());
    tracing::info!(queue, partition, timers, elapsed = ?started_at.elapsed(), "serving a partition");
    group_state.update_status(partition, |status| status.inbox = Some(sender.clone()));
    let mut session = PartitionSession { source: logs.source, status, replica, inbox };
    session.publish_due_time();
    status.set_condition(Condition::Serving);
    let ((snapshot_sender, snapshots), (verification_sender, verifications)) =
        (mpsc::channel::<LogSnapshot>(), mpsc::channel());
    let verify_snapshots = move || {
        for snapshot in snapshots {
            let _ = verification_sender.send((snapshot, snapshot.verify_topics(logs.source, probe_lock)));
            let _ = sender.send(Request::Wake);
        }
    };
    thread::scope(|scope| {
        let verifier = thread::Builder::new().name("expiry-verify".into()).spawn_scoped(scope, verify_snapshots);
        verifier.map_err(|error| Error::unavailable(format_args!("cannot spawn thread expiry-verify: {error}")))?;
        let result = session.serve_until_stopped(snapshot_sender, verifications);
        // The scope still waits for the verifier, during which no claim may wait for this partition.
        status.set_condition(Condition::Loading);
        result
    })
}

/// Publishes a partition's condition to the workers.
struct StatusPublisher<'a> {
    source: PartitionSource<'a>,
    group_state: &'a GroupState,
    is_serving: Cell<bool>,
}

impl StatusPublisher<'_> {
    fn set_condition(&self, condition: Condition) {
        self.is_serving.set(matches!(condition, Condition::Serving));
        self.group_state.update_status(self.source.partition, |status| status.condition = condition);
    }

    /// Reports that a write has been unacknowledged for `delay`.
    fn report_delay(&self, delay: Duration) {
        let PartitionSource { reader, topics, partition, .. } = self.source;
        if delay >= reader.timeout() {
            self.set_condition(Condition::Stalled(
                Error::unavailable(format_args!(
                    "Kafka has not acknowledged a write to partition {partition} of queue {} for {delay:.1?}",
                    topics.queue
                ))
                .with_reason(ErrorReason::TimedOut),
            ));
        } else if delay >= SLOW_RESPONSE_TIMEOUT && self.is_serving.get() {
            self.set_condition(Condition::Loading);
        }
    }
}

/// The time from one takeover to the next error or revocation.
struct PartitionSession<'a> {
    source: PartitionSource<'a>,
    status: &'a StatusPublisher<'a>,
    replica: PartitionReplica<'a>,
    inbox: Receiver<Request>,
}

impl PartitionSession<'_> {
    fn serve_until_stopped(
        mut self,
        snapshots: Sender<LogSnapshot>,
        verifications: Receiver<(LogSnapshot, LogVerification)>,
    ) -> Result<(), PartitionError> {
        // `None` while a verification is in progress.
        let (mut last_checkpoint, mut sleep_duration) = (Some(Instant::now()), Duration::ZERO);
        while !self.source.is_stopped() {
            let requests = self.receive_requests(sleep_duration);
            if !requests.is_empty() || !self.status.is_serving.get() {
                self.serve_requests(requests)?;
            }
            let has_more_commands = self.replica.poll_commands()?;
            if let Ok((snapshot, verification)) = verifications.try_recv() {
                last_checkpoint = Some(snapshot.taken_at);
                let checkpoint = self.replica.apply_verification(snapshot, verification)?;
                self.status.group_state.update_status(self.source.partition, |status| status.checkpoint = checkpoint);
            }
            if last_checkpoint.is_some_and(|time| time.elapsed() >= CHECKPOINT_INTERVAL) && self.status.is_serving.get()
            {
                last_checkpoint = None;
                snapshots.send(self.replica.write_checkpoint()?).expect("the verifier ends only after this sender");
                self.replica.state.start_compaction_if_needed();
            }
            self.replica.state.advance_compaction();
            self.replica.commit_batches()?;
            let idle_duration = self.publish_due_time();
            let is_busy = has_more_commands || self.replica.state.is_compacting();
            sleep_duration = if is_busy { Duration::ZERO } else { idle_duration };
        }
        // Every uncommitted change came from a command, which the next owner applies again.
        Ok(())
    }

    /// Waits up to `timeout` for a request, and returns the claims and settlements in the inbox.
    fn receive_requests(&self, timeout: Duration) -> Vec<Request> {
        let mut requests = Vec::new();
        for request in self.inbox.recv_timeout(timeout).into_iter().chain(self.inbox.try_iter()) {
            match request {
                Request::Count(first_id, sender) => {
                    let _ = sender.send(self.replica.state.count_timers(first_id, read_clock()));
                }
                Request::Wake => {}
                Request::Claim(..) | Request::Settle(..) => requests.push(request),
            }
        }
        requests
    }

    /// Serves `requests` with at most one barrier and one commit.
    fn serve_requests(&mut self, mut requests: Vec<Request>) -> Result<(), PartitionError> {
        if let Err(error) = self.catch_up(&mut requests)? {
            self.status.set_condition(Condition::Stalled(error.clone()));
            for request in requests {
                match request {
                    Request::Claim(.., sender) => drop(sender.send(Err(error.clone()))),
                    Request::Settle(.., sender) => drop(sender.send(Err(error.clone()))),
                    Request::Count(..) | Request::Wake => {}
                }
            }
            return Ok(());
        }
        let responses = Vec::from_iter(requests.into_iter().filter_map(|request| self.apply_request(request)));
        self.replica.state.flush_changes();
        let result = self.replica.commit_batches();
        let error = match &result {
            Ok(()) => None,
            Err(PartitionError::Failed(error) | PartitionError::Recreated(error)) => Some(error),
            Err(_) => return result,
        };
        if error.is_none() {
            self.publish_due_time();
            if !self.status.is_serving.get() {
                self.status.set_condition(Condition::Serving);
            }
        }
        let mut undelivered_claims = Vec::new();
        for response in responses {
            match (response, error) {
                (Response::Claimed(claims, sender), None) => {
                    undelivered_claims.extend(sender.send(Ok(claims)).err().into_iter().flatten().flatten());
                }
                (Response::Claimed(_, sender), Some(error)) => drop(sender.send(Err(error.clone()))),
                (Response::Settled(results, sender), None) => drop(sender.send(results)),
                (Response::Settled(_, sender), Some(error)) => drop(sender.send(Err(convert_refusal(error.clone())))),
            }
        }
        result?;
        self.release_claims(undelivered_claims)
    }

    /// Applies the commands that were acknowledged before this call. After the inner error, the session can continue.
    ///
    /// Only a claim of a due timer needs a barrier. Other requests use an end offset, which adds no record.
    fn catch_up(&mut self, requests: &mut Vec<Request>) -> Result<Result<()>, PartitionError> {
        let convert_error = |error: Error| if error.is_permanent() { Err(error.into()) } else { Ok(Err(error)) };
        if !self.needs_barrier(requests) {
            match self.fetch_end_offset(requests) {
                Ok(end_offset) => {
                    if end_offset < self.replica.state.header().applied.offset {
                        self.replica.check_state_topic()?;
                    }
                    self.replica.apply_commands(end_offset)?;
                }
                Err(error) => return convert_error(error),
            }
            if !self.needs_barrier(requests) {
                return Ok(Ok(()));
            }
        }
        let barrier_time = read_clock();
        let on_delay = |delay| requests.retain(|request| delay < SLOW_RESPONSE_TIMEOUT || !request.is_claim());
        match self.replica.append_barrier(on_delay) {
            Ok(barrier_offset) => self.replica.apply_commands_before_barrier(barrier_offset)?,
            Err(error) => return convert_error(error),
        }
        self.replica.state.record_barrier(barrier_time);
        Ok(Ok(()))
    }

    fn needs_barrier(&mut self, requests: &[Request]) -> bool {
        requests.iter().any(Request::is_claim) && self.replica.state.needs_barrier(read_clock())
    }

    /// Requests the end of the command topic. If the broker is slow, it removes the claims from `requests`.
    fn fetch_end_offset(&self, requests: &mut Vec<Request>) -> Result<i64> {
        let PartitionSource { reader, topics, partition, .. } = self.source;
        let result = reader.fetch_offset(&topics.commands, partition, Offset::End, SLOW_RESPONSE_TIMEOUT);
        if result.is_ok() || !self.status.is_serving.get() {
            return result;
        }
        self.status.set_condition(Condition::Loading);
        requests.retain(|request| !request.is_claim());
        reader.fetch_end_offset(&topics.commands, partition)
    }

    fn apply_request(&mut self, request: Request) -> Option<Response> {
        let (state, now) = (&mut self.replica.state, SystemTime::now());
        match request {
            Request::Claim(request, max_bytes, sender) if !sender.is_closed() => {
                let claims = state.claim_timers(request, max_bytes, Token::random(), Millis::floor(now));
                Some(Response::Claimed(claims, sender))
            }
            Request::Settle(writes, indexes, sender) => {
                let writes = indexes.into_iter().map(|index| writes[index].clone());
                Some(Response::Settled(
                    writes.map(|Write { key, op }| state.apply_settlement(key, op, now)).collect(),
                    sender,
                ))
            }
            Request::Claim(..) | Request::Count(..) | Request::Wake => None,
        }
    }

    /// Releases claims whose caller has stopped waiting.
    fn release_claims(&mut self, claims: Vec<Claim>) -> Result<(), PartitionError> {
        for Claim { key, token, .. } in claims {
            let release = Op::Settle(token, Outcome::Release { after: Duration::ZERO });
            self.replica.state.apply_settlement(key, release, SystemTime::now())?;
        }
        self.replica.state.flush_changes();
        self.replica.commit_batches()
    }

    /// Publishes when the oldest claimable timer came due, and returns how long the thread may sleep.
    fn publish_due_time(&mut self) -> Duration {
        let now = SystemTime::now();
        let (due_time, sleep_duration) = match self.replica.state.get_head(Millis::floor(now)) {
            Head::Due(_, due_time) => (Some(due_time), MAX_SLEEP_INTERVAL),
            Head::Busy => (None, Duration::ZERO),
            Head::NotBefore(time) => (None, time.duration_since(now).min(MAX_SLEEP_INTERVAL)),
            Head::Empty => (None, MAX_SLEEP_INTERVAL),
        };
        self.status.group_state.update_status(self.source.partition, |status| status.due_time = due_time);
        sleep_duration
    }
}

fn read_clock() -> Millis {
    Millis::floor(SystemTime::now())
}
