//! A minimal backend that implements [`Backend`] directly, over a `BTreeMap` of records for each queue.
//!
//! It never waits in a call, so it needs no `CallDeadline`.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use expiry_core::backend::transition::{Record, apply_op, claim_record};
use expiry_core::backend::{
    Backend, CallDeadline, CommonOptions, Millis, QueueHandle, Write, WriteResult, async_trait, sleep_at_most,
};
use expiry_core::{
    Capabilities, Capability, ClaimRequest, Claims, ExpiryScheduler, Key, ListQuery, Page, Result, Stats, TimerInfo,
    Token, now,
};
use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Default)]
pub struct MapBackend {
    queues: Mutex<HashMap<String, Arc<MapQueue>>>,
}

#[derive(Default)]
pub struct MapQueue {
    records: Mutex<BTreeMap<Key, Record>>,
    changed: Notify,
}

impl fmt::Debug for MapQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MapQueue").finish_non_exhaustive()
    }
}

impl MapBackend {
    fn get_or_create_queue(&self, name: &str) -> Arc<MapQueue> {
        self.queues.lock().entry(name.to_owned()).or_default().clone()
    }
}

/// Passes the record of `key` to `update` as the `Option` that `transition` takes, and stores the result.
fn update_record<T>(
    records: &mut BTreeMap<Key, Record>,
    key: &Key,
    update: impl FnOnce(&mut Option<Record>) -> T,
) -> T {
    let mut slot = records.remove(key);
    let result = update(&mut slot);
    records.extend(slot.map(|record| (key.clone(), record)));
    result
}

#[async_trait]
impl Backend for MapBackend {
    type Queue = Arc<MapQueue>;

    fn capabilities(&self, _: &Self::Queue) -> Capabilities {
        Capabilities::with_all_flags(Duration::from_millis(1))
            .with_flag(Capability::Durable, false)
            .with_flag(Capability::Shared, false)
    }

    async fn open_queue(&self, _: &Self::Queue, name: &str, _: CallDeadline) -> Result<Self::Queue> {
        Ok(self.get_or_create_queue(name))
    }

    async fn write_timers(&self, queue: &Self::Queue, writes: Vec<Write>, _: CallDeadline) -> Vec<Result<WriteResult>> {
        let mut records = queue.records.lock();
        let apply_write = |Write { key, op }| Ok(update_record(&mut records, &key, |slot| apply_op(slot, op, now)));
        let results = writes.into_iter().map(apply_write).collect();
        queue.changed.notify_waiters();
        results
    }

    async fn wait_until_due(&self, queue: &Self::Queue) -> Result<()> {
        loop {
            let changed = queue.changed.notified();
            let due_time = queue.records.lock().values().filter_map(Record::due_time).min();
            match due_time.map(|due_time| due_time.duration_since(now())) {
                None => changed.await,
                Some(Duration::ZERO) => return Ok(()),
                Some(delay) => tokio::select! {
                    () = changed => {}
                    () = sleep_at_most(delay) => {}
                },
            }
        }
    }

    async fn claim_timers(&self, queue: &Self::Queue, request: ClaimRequest, _: CallDeadline) -> Result<Claims> {
        let mut records = queue.records.lock();
        let (store_time, token) = (now(), Token::random());
        let claim_time = Millis::floor(store_time);
        let mut due_keys: Vec<_> = records
            .iter()
            .filter_map(|(key, record)| Some((record.due_time().filter(|&time| time <= claim_time)?, key.clone())))
            .collect();
        due_keys.sort();
        let claim_key = |(_, key): (_, Key)| {
            update_record(&mut records, &key, |slot| claim_record(slot, &key, token, request.lease, claim_time))
        };
        let timers = due_keys.into_iter().filter_map(claim_key).take(request.limit).collect();
        Ok(Claims { timers, store_time, is_catching_up: false })
    }

    async fn get_timer(&self, queue: &Self::Queue, key: &str, _: CallDeadline) -> Result<Option<TimerInfo>> {
        Ok(queue.records.lock().get(key).and_then(|record| record.to_timer_info(key.into(), Millis::floor(now()))))
    }

    async fn list_timers(&self, queue: &Self::Queue, query: ListQuery, _: CallDeadline) -> Result<Page> {
        let (records, read_time) = (queue.records.lock(), Millis::floor(now()));
        let start = query.cursor.as_deref().map_or(Bound::Unbounded, Bound::Excluded);
        let timers: Vec<_> = records
            .range::<str, _>((start, Bound::Unbounded))
            .filter_map(|(key, record)| record.to_timer_info(key.clone(), read_time))
            .filter(|timer| query.is_match(&timer.key, timer.state))
            .take(query.limit)
            .collect();
        let cursor = timers.last().filter(|_| timers.len() == query.limit).map(|timer| timer.key.to_string());
        Ok(Page::new(timers, cursor))
    }

    async fn count_timers(&self, queue: &Self::Queue, _: CallDeadline) -> Result<Stats> {
        let (mut stats, read_time) = (Stats::default(), Millis::floor(now()));
        queue.records.lock().values().for_each(|record| record.add_to_stats(&mut stats, read_time));
        Ok(stats)
    }
}

pub async fn open_map_queue(name: &str) -> Result<Arc<dyn ExpiryScheduler>> {
    let backend = MapBackend::default();
    let queue = backend.get_or_create_queue(name);
    let options = CommonOptions { queue: name.to_owned(), ..CommonOptions::default() };
    Ok(Arc::new(QueueHandle::open(backend, queue, options).await?))
}

expiry_conformance::conformance_tests!(suite, open_map_queue);
