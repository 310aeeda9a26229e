//! Sends operations to the command topic.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Instant, SystemTime};

use expiry_core::backend::{CallDeadline, Write};
use expiry_core::{Error, Result};
use futures_util::future::join_all;

use crate::client::PendingDelivery;
use crate::format::command::{CommandWriter, RecordId, compute_partition};
use crate::topics::{Cluster, TopicMonitor, Topics};

/// Writes one handle's commands.
///
/// A broker can refuse a retry of a record that it has stored, and librdkafka does not report that there was a retry.
/// So a refused operation has an unknown outcome. To report a missing permission as a permanent error, the first call
/// and each call after a refusal send a record with no operations first.
pub struct CommandSender {
    cluster: Arc<Cluster>,
    topics: Arc<Topics>,
    monitor: TopicMonitor,
    /// Whether a record was stored since the last refusal.
    is_accepted: AtomicBool,
    /// See [`RecordId`].
    sender_id: u64,
    next_sequence: AtomicU64,
}

impl CommandSender {
    pub fn new(cluster: Arc<Cluster>, topics: Arc<Topics>) -> Self {
        let monitor = TopicMonitor::new(cluster.clone(), topics.clone());
        // `RandomState` is seeded by the operating system, so equal clocks and process ids do not give equal ids.
        let sender_id = RandomState::new().hash_one((SystemTime::now(), std::process::id()));
        Self {
            cluster,
            topics,
            monitor,
            is_accepted: AtomicBool::new(false),
            sender_id,
            next_sequence: AtomicU64::new(0),
        }
    }

    pub fn monitor(&self) -> &TopicMonitor {
        &self.monitor
    }

    /// Stores `writes` in as few records as possible, and returns their results in order.
    pub async fn send_writes(&self, writes: &[Write], deadline: CallDeadline) -> Vec<Result<()>> {
        let (started_at, now, deadline) = (Instant::now(), SystemTime::now(), deadline.expires_at().into_std());
        let groups = group_by_partition(writes, &self.topics);
        if let Some(&partition) = groups.keys().next()
            && let Err(error) = self.check_writable(partition, started_at, deadline).await
        {
            return vec![Err(error); writes.len()];
        }
        let mut deliveries = Vec::new();
        for (&partition, indexes) in &groups {
            let mut remaining = &indexes[..];
            while !remaining.is_empty() {
                let mut writer = CommandWriter::new(self.topics.partitions, now);
                let mut op_count = 0;
                while !writer.is_full()
                    && let Some(Write { key, op }) = remaining.get(op_count).map(|&index| &writes[index])
                {
                    writer.push(key, op);
                    op_count += 1;
                }
                let sent_indexes;
                (sent_indexes, remaining) = remaining.split_at(op_count);
                let record = self.send_record(partition, Some(self.create_record_id()), writer, deadline).await;
                let result = async move { self.wait_for_record(record?, deadline).await.map_err(convert_refusal) };
                deliveries.push(async move { (sent_indexes, result.await) });
            }
        }
        let mut results = vec![Ok(()); writes.len()];
        // Awaited concurrently, so that the records that need a metadata request share it.
        for (indexes, result) in join_all(deliveries).await {
            if let Err(error) = result {
                indexes.iter().for_each(|&index| results[index] = Err(error.clone()));
            }
        }
        results
    }

    /// Stores a record with no operations.
    pub async fn send_empty_record(&self, partition: i32, deadline: Instant) -> Result<()> {
        let writer = CommandWriter::new(self.topics.partitions, SystemTime::now());
        self.wait_for_record(self.send_record(partition, None, writer, deadline).await?, deadline).await
    }

    /// After an error, no operation was sent.
    async fn check_writable(&self, partition: i32, now: Instant, deadline: Instant) -> Result<()> {
        self.monitor.check_topic(now).await?;
        if self.is_accepted.load(Ordering::Relaxed) {
            return Ok(());
        }
        match self.send_empty_record(partition, deadline).await {
            Err(error) if error.is_permanent() => Err(error),
            Err(_) if Instant::now() >= deadline => {
                Err(self.cluster.appender.create_unavailable_error(&self.topics.commands))
            }
            // The empty record can be lost at a change of leader, which need not fail the call.
            _ => self.monitor.check_topic(now).await,
        }
    }

    fn create_record_id(&self) -> RecordId {
        let sequence = self.next_sequence.fetch_add(1, Ordering::Relaxed);
        RecordId { sender: self.sender_id, sequence, timeout: self.cluster.settings.timeout }
    }

    async fn send_record(
        &self,
        partition: i32,
        id: Option<RecordId>,
        writer: CommandWriter,
        deadline: Instant,
    ) -> Result<SentRecord<'_>> {
        let (previous_offset, value) = (self.monitor.get_acknowledged_offset(partition), writer.finish_record());
        let (topic, id) = (&*self.topics.commands, id.map(RecordId::to_bytes));
        let key = id.as_ref().map(|id| &id[..]);
        let delivery = self.cluster.appender.send_record(topic, partition, key, &value, deadline).await?;
        Ok(SentRecord { partition, previous_offset, delivery })
    }

    async fn wait_for_record(&self, record: SentRecord<'_>, deadline: Instant) -> Result<()> {
        let result = self.cluster.appender.wait_for_delivery(record.delivery, deadline).await;
        match &result {
            Ok(_) if !self.is_accepted.load(Ordering::Relaxed) => self.is_accepted.store(true, Ordering::Relaxed),
            Err(error) if error.is_permanent() => self.is_accepted.store(false, Ordering::Relaxed),
            _ => {}
        }
        self.monitor.check_write(record.partition, record.previous_offset, result?, deadline).await
    }
}

struct SentRecord<'a> {
    partition: i32,
    /// See [`TopicMonitor::get_acknowledged_offset`].
    previous_offset: i64,
    delivery: PendingDelivery<'a>,
}

/// Converts the error of a record that was sent. See [`CommandSender`].
pub fn convert_refusal(error: Error) -> Error {
    if error.is_permanent() { error.into_outcome_unknown() } else { error }
}

/// Returns the indexes of each partition's writes, in order.
pub fn group_by_partition(writes: &[Write], topics: &Topics) -> BTreeMap<i32, Vec<usize>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (index, Write { key, .. }) in writes.iter().enumerate() {
        groups.entry(compute_partition(key, topics.partitions)).or_default().push(index);
    }
    groups
}
