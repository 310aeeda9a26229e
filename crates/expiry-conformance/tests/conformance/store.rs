//! An in-memory [`Store`] with injectable network faults, row locks and bugs.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt;
use std::mem::DropGuard;
use std::sync::Arc;
use std::time::Duration;

use expiry_core::backend::transition::{self, Op, Record, WriteResult};
use expiry_core::backend::{
    Batching, CallDeadline, Caller, CommonOptions, Millis, Store, StoreClaims, StoreConfig, WakeupTimer, Write,
    WriteError, async_trait, open_store,
};
use expiry_core::*;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

pub const TIMEOUT: Duration = Duration::from_secs(4);

/// A bug that violates the contract.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InjectedBug {
    FiresEarly,
    LosesTimers,
    CancelKeepsTimer,
    LateCancelReturnsPrevented,
    AcceptsStaleTokens,
    ReplacementKeepsOldTimer,
    IgnoresLeases,
    FoldsCase,
    ClaimsNewestFirst,
    NeverNotifies,
    OmitsLeaseExpiries,
}

/// Faults in the environment of a correct store. Each `*_probability` applies per call.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// The maximum one-way latency of a request or a reply.
    pub latency: Duration,
    /// A row of the batch is locked for up to `max_lock_duration`.
    pub lock_probability: f64,
    pub max_lock_duration: Duration,
    /// The call fails before it runs.
    pub refusal_probability: f64,
    /// The call runs, but its reply is an error or never arrives.
    pub lost_reply_probability: f64,
    /// The call runs late, possibly after the caller's timeout.
    pub stall_probability: f64,
}

pub struct Server {
    queues: HashMap<String, Table>,
    random: fastrand::Rng,
    bug: Option<InjectedBug>,
    pub faults: Faults,
    /// Violations by the write batcher of the preconditions of [`Store::write_batch`].
    pub precondition_violations: Vec<String>,
}

#[derive(Default)]
struct Table {
    records: BTreeMap<Key, Record>,
    by_time: BTreeSet<(Millis, Key)>,
    locked_until: HashMap<Key, Instant>,
    listeners: Vec<WakeupTimer>,
    schedule_count: u64,
}

impl Table {
    fn update_record<T>(&mut self, key: &Key, change: impl FnOnce(&mut Option<Record>) -> T) -> T {
        let mut slot = self.records.remove(key);
        if let Some(due) = slot.as_ref().and_then(Record::due_time) {
            self.by_time.remove(&(due, key.clone()));
        }
        let result = change(&mut slot);
        self.by_time.extend(slot.as_ref().and_then(Record::due_time).map(|due| (due, key.clone())));
        self.records.extend(slot.map(|record| (key.clone(), record)));
        result
    }

    fn is_locked(&self, key: &Key) -> bool {
        self.locked_until.get(key).is_some_and(|until| *until > Instant::now())
    }

    fn write(&mut self, Write { mut key, mut op }: Write, bug: Option<InjectedBug>) -> WriteResult {
        let old = self.records.get(&key).cloned();
        self.schedule_count += u64::from(matches!(op, Op::Schedule { .. }));
        match (bug, &mut op) {
            (Some(InjectedBug::FoldsCase), _) => key = key.to_lowercase().into(),
            (Some(InjectedBug::AcceptsStaleTokens), Op::Settle(token, _)) => {
                *token = old.as_ref().and_then(|old| old.phase.token()).unwrap_or(*token);
            }
            _ => {}
        }
        let mut result = self.update_record(&key, |slot| transition::apply_op(slot, op, now));
        match (bug, result) {
            (Some(InjectedBug::LosesTimers), WriteResult::Scheduled(_)) if self.schedule_count % 100 == 50 => {
                self.update_record(&key, |slot| *slot = None)
            }
            (Some(InjectedBug::CancelKeepsTimer), WriteResult::Cancelled(_))
            | (Some(InjectedBug::ReplacementKeepsOldTimer), WriteResult::Scheduled(Scheduled::Replaced)) => {
                self.update_record(&key, |slot| *slot = old)
            }
            (Some(InjectedBug::LateCancelReturnsPrevented), WriteResult::Cancelled(Cancelled::TooLate)) => {
                result = WriteResult::Cancelled(Cancelled::Prevented);
            }
            _ => {}
        }
        if let Some(due) = self.records.get(&key).and_then(Record::due_time) {
            self.listeners.iter().for_each(|wakeup_timer| wakeup_timer.schedule_wakeup(Deadline::At(due)));
        }
        result
    }

    fn claim(&mut self, request: ClaimRequest, token: Token, bug: Option<InjectedBug>) -> StoreClaims {
        let store_time = now();
        let clock_offset = Duration::from_millis(if bug == Some(InjectedBug::FiresEarly) { 20 } else { 0 });
        let now = Millis::floor(store_time + clock_offset);
        let lease = if bug == Some(InjectedBug::IgnoresLeases) { Duration::from_millis(10) } else { request.lease };
        let due = self.by_time.range(..(Millis(now.0 + 1), Key::default())).map(|(_, key)| key);
        let due = due.filter(|key| !self.is_locked(key)).cloned();
        let keys: Vec<_> = match bug {
            Some(InjectedBug::ClaimsNewestFirst) => due.rev().take(request.limit).collect(),
            _ => due.take(request.limit).collect(),
        };
        let claim = |key| self.update_record(key, |slot| transition::claim_record(slot, key, token, lease, now));
        let mut timers: Vec<_> = keys.iter().filter_map(claim).collect();
        if bug == Some(InjectedBug::OmitsLeaseExpiries) {
            timers.iter_mut().for_each(|claim| claim.expired_lease_count = 0);
        }
        let next_due = self.by_time.iter().find(|(_, key)| !self.is_locked(key)).map(|(due, _)| *due);
        StoreClaims { timers, store_time, next_due, is_partial: false }
    }
}

/// One client's connection to a queue on a [`Server`].
pub struct FaultyStore {
    server: Arc<Mutex<Server>>,
    queue: String,
    batching: Batching,
    in_flight: Mutex<HashSet<(bool, Key)>>,
}

impl Server {
    pub fn new(seed: u64, faults: Faults, bug: Option<InjectedBug>) -> Arc<Mutex<Self>> {
        let random = fastrand::Rng::with_seed(seed);
        Arc::new(Mutex::new(Self { queues: HashMap::new(), random, bug, faults, precondition_violations: Vec::new() }))
    }

    pub fn connect(server: &Arc<Mutex<Self>>, queue: &str, batching: Batching) -> Arc<dyn ExpiryScheduler> {
        let (server, queue) = (server.clone(), queue.to_owned());
        let options = CommonOptions { queue: queue.clone(), timeout: TIMEOUT, ..CommonOptions::default() };
        let open = open_store(FaultyStore { server, queue, batching, in_flight: Mutex::default() }, options);
        Arc::new(open.now_or_never().expect("nothing should wait").expect("no capability is required"))
    }

    /// Locks a row as an application's transaction would.
    pub fn lock_row(&mut self, queue: &str, key: &str, time: Duration) {
        self.queues.entry(queue.into()).or_default().locked_until.insert(key.into(), Instant::now() + time);
    }

    fn generate_duration(&mut self, max_duration: Duration) -> Duration {
        max_duration.mul_f64(self.random.f64())
    }
}

impl FaultyStore {
    /// Runs `request` on the server, across a network that may fail.
    async fn send_request<T: Send + 'static>(
        &self,
        request: impl FnOnce(&mut Table, Option<InjectedBug>) -> T + Send + 'static,
    ) -> Result<T> {
        let (request_delay, reply_delay, is_refused, is_reply_lost, hangs) = {
            let server = &mut *self.server.lock();
            let Faults { latency, refusal_probability, lost_reply_probability, stall_probability, .. } = server.faults;
            let max_request_delay = if server.random.f64() < stall_probability { 2 * TIMEOUT } else { latency };
            let (request_delay, reply_delay) =
                (server.generate_duration(max_request_delay), server.generate_duration(latency));
            (
                request_delay,
                reply_delay,
                server.random.f64() < refusal_probability,
                server.random.f64() < lost_reply_probability,
                server.random.bool(),
            )
        };
        if is_refused {
            sleep(reply_delay).await;
            return Err(Error::unavailable("connection refused"));
        }
        // A request that was sent runs even if the caller has dropped its future.
        let (server, queue, arrival) = (self.server.clone(), self.queue.clone(), Instant::now() + request_delay);
        let reply = tokio::spawn(async move {
            sleep_until(arrival).await;
            let server = &mut *server.lock();
            request(server.queues.entry(queue).or_default(), server.bug)
        });
        let reply = reply.await.expect("the server should not panic");
        sleep(if is_reply_lost && hangs { 100 * TIMEOUT } else { reply_delay }).await;
        if is_reply_lost { Err(Error::outcome_unknown("connection reset")) } else { Ok(reply) }
    }

    /// Checks the preconditions of [`Store::write_batch`], and marks the keys of `batch` as in flight until the guard is
    /// dropped.
    fn track_batch<'a>(&'a self, batch: &'a [Write], caller: Caller) -> impl Drop + 'a {
        let is_worker = caller == Caller::Worker;
        let precondition_violations = &mut self.server.lock().precondition_violations;
        if !(1..=self.batching.max_writes).contains(&batch.len()) {
            precondition_violations.push(format!("batch size {} is outside 1..=max_writes", batch.len()));
        }
        for write in batch {
            let is_new_key = self.in_flight.lock().insert((is_worker, write.key.clone()));
            if !is_new_key || matches!(write.op, Op::Settle(..)) != is_worker {
                precondition_violations.push(format!("{write:?} is in flight twice, or is not from a {caller:?}"));
            }
        }
        DropGuard::new(batch, move |batch| {
            for write in batch {
                self.in_flight.lock().remove(&(is_worker, write.key.clone()));
            }
        })
    }
}

#[async_trait]
impl Store for FaultyStore {
    fn capabilities(&self) -> Capabilities {
        Capabilities::with_all_flags(Duration::from_millis(1))
    }

    fn config(&self) -> StoreConfig {
        StoreConfig { poll_interval: Duration::from_secs(1), batching: self.batching }
    }

    async fn write_batch(
        &self,
        batch: &[Write],
        caller: Caller,
        _: CallDeadline,
    ) -> Vec<Result<WriteResult, WriteError>> {
        let _in_flight_guard = self.track_batch(batch, caller);
        let (new_lock, reports_locked_rows) = {
            let server = &mut *self.server.lock();
            let row = server.random.choice(batch).filter(|_| server.random.f64() < server.faults.lock_probability);
            let until = Instant::now() + server.generate_duration(server.faults.max_lock_duration);
            (row.map(|write| (write.key.clone(), until)), server.random.bool())
        };
        let writes = batch.to_vec();
        let results = self.send_request(move |table, bug| {
            table.locked_until.retain(|_, until| *until > Instant::now());
            table.locked_until.extend(new_lock);
            let all_fail = !reports_locked_rows && writes.iter().any(|write| table.is_locked(&write.key));
            let apply_write = |write: Write| match all_fail || table.is_locked(&write.key) {
                true => Err(WriteError::Locked),
                false => Ok(table.write(write, bug)),
            };
            writes.into_iter().map(apply_write).collect()
        });
        results.await.unwrap_or_else(|error| vec![Err(error.into()); batch.len()])
    }

    async fn claim_timers(&self, request: ClaimRequest, token: Token, _: CallDeadline) -> Result<StoreClaims> {
        self.send_request(move |table, bug| table.claim(request, token, bug)).await
    }

    async fn watch_queue(&self, wakeup_timer: WakeupTimer) {
        let server = &mut *self.server.lock();
        if server.bug != Some(InjectedBug::NeverNotifies) {
            wakeup_timer.wake_now();
            server.queues.entry(self.queue.clone()).or_default().listeners.push(wakeup_timer);
        }
    }

    async fn get_timer(&self, key: &str, _: CallDeadline) -> Result<Option<TimerInfo>> {
        let key = Key::from(key);
        self.send_request(move |table, _| table.records.get(&key)?.to_timer_info(key, Millis::floor(now()))).await
    }

    async fn list_timers(&self, query: &ListQuery, _: CallDeadline) -> Result<Page> {
        let query = query.clone();
        self.send_request(move |table, _| {
            let after = Key::from(query.cursor.as_deref().unwrap_or_default());
            let records = table.records.iter().skip_while(|(key, _)| **key <= after);
            let infos = records.filter_map(|(key, record)| record.to_timer_info(key.clone(), Millis::floor(now())));
            let timers: Vec<_> = infos.filter(|info| query.is_match(&info.key, info.state)).take(query.limit).collect();
            let next = timers.get(query.limit - 1).map(|last| last.key.to_string());
            Page::new(timers, next)
        })
        .await
    }

    async fn count_timers(&self, _: CallDeadline) -> Result<Stats> {
        self.send_request(|table, _| {
            let mut stats = Stats::default();
            table.records.values().for_each(|record| record.add_to_stats(&mut stats, Millis::floor(now())));
            stats
        })
        .await
    }

    async fn diagnose_queue(&self, _: CallDeadline) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    async fn open_queue(&self, name: &str, _: CallDeadline) -> Result<Self> {
        Ok(Self {
            server: self.server.clone(),
            queue: name.into(),
            batching: self.batching,
            in_flight: Mutex::default(),
        })
    }
}

impl fmt::Debug for FaultyStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FaultyStore").field("queue", &self.queue).finish_non_exhaustive()
    }
}
