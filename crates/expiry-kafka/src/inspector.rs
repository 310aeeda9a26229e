//! Computes a queue's timers as its owners would, by replaying the state and then the commands. It joins no group.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use expiry_core::{Error, Result};
use parking_lot::Mutex;

use crate::client::{BackgroundDrop, BrokerMonitor, PartitionError, Reader, Settings, StoredRecord, run_blocking};
use crate::partition_source::{CommandLogStatus, PartitionSource};
use crate::partition_state::{PartitionState, Snapshot, SortedTimers};
use crate::topics::Topics;

/// The cache is dropped one to two intervals after its last use, so paging and polling read only new records.
const EVICTION_INTERVAL: Duration = Duration::from_secs(30);
const FETCH_WAIT_TIMEOUT: Duration = Duration::from_millis(10);
/// How often a replay restarts because an owner deleted the records that it was reading.
const MAX_REPLAY_ATTEMPTS: usize = 8;

pub struct Inspector {
    settings: Settings,
    topics: Arc<Topics>,
    cache: Arc<Mutex<Option<Cache>>>,
}

struct Cache {
    views: Arc<BackgroundDrop<Views>>,
    last_use: Instant,
}

struct Views {
    reader: Reader,
    /// Whether the reader has compared its leaders with those of other brokers, as its first source may be stale.
    has_refreshed_leaders: AtomicBool,
    /// Callers wait for a view asynchronously, so an outage occupies at most one blocking thread for each partition.
    partitions: Vec<Arc<tokio::sync::Mutex<View>>>,
}

/// What prevents workers from serving a partition.
pub enum PartitionProblem {
    /// Its records were written for this partition count, which is not the topic's.
    ForeignPartitionCount(u32),
    CorruptBatch(Error),
}

impl Inspector {
    pub fn new(settings: Settings, topics: Arc<Topics>) -> Self {
        Self { settings, topics, cache: Arc::default() }
    }

    /// Passes a partition's timers to `read`, after applying the writes that were acknowledged before this call.
    pub async fn read_timers<T: Send + 'static>(
        &self,
        partition: i32,
        read: impl FnOnce(&SortedTimers) -> T + Send + 'static,
    ) -> Result<T> {
        self.read_state(partition, |state| read(state.timers())).await?
    }

    pub async fn find_problem(&self, partition: i32) -> Result<Option<PartitionProblem>> {
        Ok(match self.read_state(partition, PartitionState::foreign_partition_count).await? {
            Ok(count) => count.map(PartitionProblem::ForeignPartitionCount),
            Err(error) => Some(PartitionProblem::CorruptBatch(error)),
        })
    }

    /// Returns the number of records in the `rejected` topic.
    pub async fn count_rejected(&self) -> Result<i64> {
        let (views, topic) = (self.get_views()?, self.topics.rejected.clone());
        run_blocking(
            move || Ok(views.reader.fetch_end_offset(&topic, 0)? - views.reader.fetch_start_offset(&topic, 0)?),
        )
        .await
    }

    pub fn clear_cache(&self) {
        *self.cache.lock() = None;
    }

    /// The inner error is that of a corrupt batch.
    async fn read_state<T: Send + 'static>(
        &self,
        partition: i32,
        read: impl FnOnce(&PartitionState<Snapshot>) -> T + Send + 'static,
    ) -> Result<Result<T>> {
        let (views, topics, started_at) = (self.get_views()?, self.topics.clone(), Instant::now());
        let mut view = views.partitions[partition as usize].clone().lock_owned().await;
        run_blocking(move || {
            // Callers that queued behind a replay that failed must not each wait for a whole timeout.
            if let Some((error, _)) = view.failure.as_ref().filter(|(_, failed_at)| *failed_at > started_at) {
                return Err(error.clone());
            }
            let stop = &AtomicBool::new(false);
            let source = PartitionSource { reader: &views.reader, topics: &topics, partition, stop };
            let result = update_replica(view.replica.take(), source, &views.has_refreshed_leaders);
            views.reader.poll_events();
            let error = match result {
                Ok(replica) => return Ok(Ok(read(&view.replica.insert(replica).state))),
                Err(PartitionError::Corrupt(error)) => return Ok(Err(error)),
                Err(PartitionError::Failed(error)) => error,
                Err(_) => Error::unavailable(format_args!("{} changes faster than it can be replayed", topics.state)),
            };
            view.failure = Some((error.clone(), Instant::now()));
            Err(error)
        })
        .await
    }

    fn get_views(&self) -> Result<Arc<BackgroundDrop<Views>>> {
        let mut cache = self.cache.lock();
        if let Some(cache) = &mut *cache {
            cache.last_use = Instant::now();
            return Ok(cache.views.clone());
        }
        let reader = Reader::new(&self.settings, &self.topics.group, FETCH_WAIT_TIMEOUT)?;
        let partitions = (0..self.topics.partitions).map(|_| Arc::default()).collect();
        let views = Arc::new(BackgroundDrop::new(Views { reader, has_refreshed_leaders: false.into(), partitions }));
        let (monitor, weak_views) =
            (BrokerMonitor::new(&self.settings, self.topics.log_names()), Arc::downgrade(&views));
        crate::spawn_thread("expiry-monitor".into(), move || monitor_brokers(monitor, &weak_views))?;
        *cache = Some(Cache { views: views.clone(), last_use: Instant::now() });
        tokio::spawn(evict_when_unused(Arc::downgrade(&self.cache)));
        Ok(views)
    }
}

fn monitor_brokers(mut monitor: BrokerMonitor, views: &Weak<BackgroundDrop<Views>>) {
    loop {
        std::thread::sleep(BrokerMonitor::POLL_INTERVAL);
        let Some(views) = views.upgrade() else { return };
        monitor.poll_brokers(&views.reader.clients());
    }
}

async fn evict_when_unused(cache: Weak<Mutex<Option<Cache>>>) {
    loop {
        tokio::time::sleep(EVICTION_INTERVAL).await;
        let Some(cache) = cache.upgrade() else { return };
        let mut cache = cache.lock();
        let is_idle = |view: &Arc<tokio::sync::Mutex<View>>| view.try_lock().is_ok();
        cache.take_if(|cache| {
            cache.last_use.elapsed() >= EVICTION_INTERVAL && cache.views.partitions.iter().all(is_idle)
        });
        if cache.is_none() {
            return;
        }
    }
}

#[derive(Default)]
struct View {
    replica: Option<Replica>,
    failure: Option<(Error, Instant)>,
}

struct Replica {
    state: PartitionState<Snapshot>,
    /// The offset after the last state record that was applied.
    state_end_offset: i64,
}

/// Applies the new records of both topics to `cached`, or replays the partition if `cached` is no longer valid.
fn update_replica(
    mut cached: Option<Replica>,
    source: PartitionSource<'_>,
    has_refreshed_leaders: &AtomicBool,
) -> Result<Replica, PartitionError> {
    let PartitionSource { reader, topics, partition, .. } = source;
    if !has_refreshed_leaders.load(Ordering::Relaxed) {
        // In an outage this request fails first, so that the refresh does not extend the call's timeout.
        reader.fetch_end_offset(&topics.state, partition)?;
        if !has_refreshed_leaders.swap(true, Ordering::Relaxed) {
            reader.refresh_offset_leaders(&topics.log_names());
        }
    }
    for _ in 0..MAX_REPLAY_ATTEMPTS {
        let is_cached = cached.is_some();
        let mut replica = match read_state_topic(cached.take(), source) {
            Err(PartitionError::OffsetOutOfRange) => continue,
            other => other?,
        };
        let verify_command = || source.verify_command(replica.state.header().last_command, reader.timeout());
        let mut status = verify_command()?;
        if status == CommandLogStatus::TooShort {
            // A stale leader's log is too short as well, and applying it again would restore finished timers.
            reader.refresh_offset_leaders(&topics.log_names());
            status = verify_command()?;
        }
        if status != CommandLogStatus::Intact {
            // The cached timers may be those of deleted topics.
            if is_cached {
                continue;
            }
            replica.state.reset_command_position(reader.fetch_start_offset(&topics.commands, partition)?);
        }
        match read_command_topic(&mut replica, source) {
            Err(PartitionError::OffsetOutOfRange) => cached = Some(replica),
            other => return other.map(|()| replica),
        }
    }
    Err(PartitionError::OffsetOutOfRange)
}

fn read_state_topic(cached: Option<Replica>, source: PartitionSource<'_>) -> Result<Replica, PartitionError> {
    let end_offset = source.reader.fetch_end_offset(&source.topics.state, source.partition)?;
    let state = match cached {
        Some(replica) if replica.state_end_offset == end_offset => replica.state,
        Some(Replica { mut state, state_end_offset }) if state_end_offset < end_offset => {
            state.undo_commands();
            source.replay_state(&mut state, state_end_offset..end_offset, log_invalid_record)?;
            state
        }
        _ => source.load_state(end_offset, Snapshot::default, log_invalid_record)?,
    };
    Ok(Replica { state, state_end_offset: end_offset })
}

fn read_command_topic(replica: &mut Replica, source: PartitionSource<'_>) -> Result<(), PartitionError> {
    let PartitionSource { reader, topics, partition, stop } = source;
    let end_offset = reader.fetch_end_offset(&topics.commands, partition)?;
    let next_offset = replica.state.header().applied.offset;
    if next_offset >= end_offset {
        return Ok(());
    }
    source.load_recent_commands(&mut replica.state, end_offset)?;
    let result =
        reader.open_cursor(&topics.commands, partition, next_offset, || {})?.read_to(end_offset, stop, |record| {
            if let Err(error) = replica.state.apply_command(record.offset, record.key, record.value.unwrap_or_default())
            {
                log_invalid_record(&record, topics.get_quarantine_reason(error)?);
            }
            Ok(())
        });
    if let Err(PartitionError::OffsetOutOfRange) = result {
        // An owner deletes commands only after a state record reflects them. With no new state record, they are lost.
        let start_offset = reader.fetch_start_offset(&topics.commands, partition)?;
        if replica.state_end_offset == reader.fetch_end_offset(&topics.state, partition)? {
            replica.state.reset_command_position(start_offset.max(replica.state.header().applied.offset));
        }
    }
    result
}

/// Only the partition's owner quarantines a record.
fn log_invalid_record(&StoredRecord { topic, partition, offset, .. }: &StoredRecord<'_>, reason: &'static str) {
    tracing::debug!(topic, partition, offset, "skipped a record: {reason}");
}
