//! Implements [`Backend`] for a connection to a cluster.

use std::fmt;
use std::ops::Bound;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use expiry_core::backend::transition::Op;
use expiry_core::backend::{Backend, CallDeadline, Millis, Write, WriteResult, async_trait};
use expiry_core::{
    Capabilities, Capability, ClaimRequest, Claims, Error, Finding, Key, ListQuery, Page, Result, Settled, Settlement,
    Stats, TimerInfo,
};
use futures_util::future::{join_all, try_join_all};

use crate::commands::{CommandSender, group_by_partition};
use crate::format::command::compute_partition;
use crate::inspector::{Inspector, PartitionProblem};
use crate::owner::Owner;
use crate::partition_state::SortedTimers;
use crate::topics::{Cluster, Topics};
use crate::{MAX_RESPONSE_BYTES, handover, probes};

pub struct KafkaBackend(pub Arc<Cluster>);

pub struct KafkaQueue {
    topics: Arc<Topics>,
    commands: CommandSender,
    owner: Owner,
    inspector: Inspector,
}

pub fn create_capabilities(is_durable: bool) -> Capabilities {
    Capabilities::with_all_flags(Duration::from_millis(1))
        .with_flag(Capability::Durable, is_durable)
        .with_flag(Capability::WriteResults, false)
}

impl KafkaQueue {
    pub async fn open(cluster: &Arc<Cluster>, name: &str) -> Result<Self> {
        let topics = Arc::new(Topics::open(cluster, name).await?);
        Ok(Self {
            commands: CommandSender::new(cluster.clone(), topics.clone()),
            owner: Owner::new(cluster.settings.clone(), topics.clone()),
            inspector: Inspector::new(cluster.settings.clone(), topics.clone()),
            topics,
        })
    }

    /// With another partition count, a read would use the wrong partitions.
    async fn check_readable(&self) -> Result<()> {
        self.commands.monitor().check_topic(Instant::now()).await
    }

    fn partitions(&self) -> std::ops::Range<i32> {
        0..self.topics.partitions as i32
    }

    /// Passes each [`Op::Settle`] of `writes` to its partition's owner, and returns the results in order.
    async fn apply_settlements(&self, writes: &Arc<[Write]>, deadline: CallDeadline) -> Vec<Result<Settled>> {
        let settle = |(partition, indexes): (i32, Vec<usize>)| async move {
            let results = match self.owner.settle_claims(partition, writes, &indexes, deadline).await {
                Some(results) => results.map(|results| results.into_iter().map(Ok).collect()),
                None => {
                    let writes = indexes.iter().map(|&index| writes[index].clone()).collect();
                    handover::send_settlements(&self.commands, &self.inspector, partition, writes, deadline).await
                }
            };
            let results = results.unwrap_or_else(|error| vec![Err(error); indexes.len()]);
            indexes.into_iter().zip(results)
        };
        let groups = group_by_partition(writes, &self.topics);
        let mut ordered_results = vec![Ok(Settled::Stale); writes.len()];
        for (index, result) in join_all(groups.into_iter().map(settle)).await.into_iter().flatten() {
            ordered_results[index] = result;
        }
        ordered_results
    }
}

#[async_trait]
impl Backend for KafkaBackend {
    type Queue = KafkaQueue;

    fn capabilities(&self, queue: &KafkaQueue) -> Capabilities {
        create_capabilities(queue.topics.is_durable)
    }

    /// A replay may exceed the timeout, as long as records keep arriving.
    fn has_own_read_timeout(&self) -> bool {
        true
    }

    async fn open_queue(&self, _: &KafkaQueue, name: &str, _: CallDeadline) -> Result<KafkaQueue> {
        KafkaQueue::open(&self.0, name).await
    }

    async fn close_queue(&self, queue: &KafkaQueue, deadline: CallDeadline) {
        queue.inspector.clear_cache();
        queue.owner.close(deadline).await;
    }

    async fn write_timers(
        &self,
        queue: &KafkaQueue,
        writes: Vec<Write>,
        deadline: CallDeadline,
    ) -> Vec<Result<WriteResult>> {
        let is_settlement = |write: &Write| matches!(write.op, Op::Settle(..));
        let mut results = Vec::with_capacity(writes.len());
        for chunk in writes.chunk_by(|first, second| is_settlement(first) == is_settlement(second)) {
            if is_settlement(&chunk[0]) {
                let settled = queue.apply_settlements(&chunk.into(), deadline).await;
                results.extend(settled.into_iter().map(|result| result.map(WriteResult::Settled)));
            } else {
                let send_results = queue.commands.send_writes(chunk, deadline).await;
                let recorded = chunk.iter().filter_map(|write| write.op.to_recorded_result());
                results.extend(send_results.into_iter().zip(recorded).map(|(sent, recorded)| sent.and(Ok(recorded))));
            }
        }
        results
    }

    async fn wait_until_due(&self, queue: &KafkaQueue) -> Result<()> {
        queue.owner.wait_until_due().await
    }

    async fn claim_timers(&self, queue: &KafkaQueue, request: ClaimRequest, deadline: CallDeadline) -> Result<Claims> {
        queue.owner.claim_timers(request, deadline).await
    }

    async fn settle_claims(
        &self,
        queue: &KafkaQueue,
        settlements: Vec<Settlement>,
        deadline: CallDeadline,
    ) -> Vec<Result<Settled>> {
        queue.apply_settlements(&settlements.into_iter().map(Write::from).collect(), deadline).await
    }

    fn start_consuming(&self, queue: &KafkaQueue) {
        queue.owner.register_worker();
    }

    fn stop_consuming(&self, queue: &KafkaQueue) {
        queue.owner.leave_group();
    }

    async fn get_timer(&self, queue: &KafkaQueue, key: &str, _: CallDeadline) -> Result<Option<TimerInfo>> {
        queue.check_readable().await?;
        let (partition, key) = (compute_partition(key, queue.topics.partitions), Key::from(key));
        queue.inspector.read_timers(partition, move |timers| timers.get(&key)?.to_timer_info(key, read_clock())).await
    }

    async fn list_timers(&self, queue: &KafkaQueue, query: ListQuery, _: CallDeadline) -> Result<Page> {
        queue.check_readable().await?;
        let cursor = query.cursor.as_deref().map(|cursor| parse_cursor(cursor, queue.topics.partitions)).transpose()?;
        let (first, mut after) = cursor.unwrap_or_default();
        let (mut page, mut page_bytes) = (Page::default(), 0);
        for partition in first..queue.partitions().end {
            let remaining_query = ListQuery { limit: query.limit - page.timers.len(), ..query.clone() };
            let after = std::mem::take(&mut after);
            let max_bytes = MAX_RESPONSE_BYTES - page_bytes;
            let timers = queue
                .inspector
                .read_timers(partition, move |timers| select_timers(timers, &remaining_query, &after, max_bytes))
                .await?;
            page_bytes += timers.iter().map(|timer| timer.payload.len()).sum::<usize>();
            page.timers.extend(timers);
            let is_full = page.timers.len() == query.limit || page_bytes >= MAX_RESPONSE_BYTES;
            if let Some(last) = page.timers.last().filter(|_| is_full) {
                page.next = Some(format!("{partition}:{}", last.key));
                break;
            }
        }
        Ok(page)
    }

    async fn count_timers(&self, queue: &KafkaQueue, _: CallDeadline) -> Result<Stats> {
        queue.check_readable().await?;
        let count = |timers: &SortedTimers| {
            let (mut stats, now) = (Stats::default(), read_clock());
            timers.values().for_each(|record| record.add_to_stats(&mut stats, now));
            stats
        };
        let mut total = Stats::default();
        for stats in
            try_join_all(queue.partitions().map(|partition| queue.inspector.read_timers(partition, count))).await?
        {
            total += stats;
        }
        Ok(total)
    }

    async fn count_backlog(&self, queue: &KafkaQueue, deadline: CallDeadline) -> Result<Stats> {
        queue.owner.count_backlog(deadline).await
    }

    async fn diagnose_queue(&self, queue: &KafkaQueue, _: CallDeadline) -> Result<Vec<Finding>> {
        let mut findings = queue.topics.diagnose(&self.0).await?;
        if findings.iter().any(|finding| finding.check == "topics") {
            return Ok(findings);
        }
        let problems =
            try_join_all(queue.partitions().map(|partition| queue.inspector.find_problem(partition))).await?;
        let mut partition_check = queue.commands.monitor().check_topic(Instant::now()).await;
        for problem in problems.into_iter().flatten() {
            match problem {
                PartitionProblem::ForeignPartitionCount(count) => {
                    partition_check = queue.topics.check_partition_count(Some(count));
                }
                PartitionProblem::CorruptBatch(error) => findings.push(Finding::problem(
                    "records",
                    format!("{error}, so workers do not serve that partition"),
                    "make a replica with an intact copy the leader; or delete the records up to the next batch, \
                     which loses them",
                )),
            }
        }
        match partition_check {
            // A probe holds this handle's partition count, which would stop a worker that uses another.
            Ok(()) => findings.extend(probes::run_probes(&self.0, &queue.topics, &queue.commands).await),
            Err(error) => findings.push(Finding::problem(
                "partitions",
                error.to_string(),
                "never add partitions to a queue's topics",
            )),
        }
        findings.push(match queue.inspector.count_rejected().await? {
            0 => Finding::ok("rejected records", "none has been quarantined"),
            count => Finding::warning(
                "rejected records",
                format!("{} holds {count} that were corrupt or foreign", queue.topics.rejected),
                "read their expiry.origin and expiry.reason headers, and stop whatever writes them",
            ),
        });
        Ok(findings)
    }
}

fn read_clock() -> Millis {
    Millis::floor(SystemTime::now())
}

/// Returns the timers that match, from the first key after `after`, until their payloads reach `max_bytes`.
fn select_timers(timers: &SortedTimers, query: &ListQuery, after: &str, max_bytes: usize) -> Vec<TimerInfo> {
    let mut total_bytes = 0;
    let (prefix, now) = (query.prefix.as_str(), read_clock());
    let from = if after < prefix { Bound::Included(prefix) } else { Bound::Excluded(after) };
    timers
        .range::<str, _>((from, Bound::Unbounded))
        .take_while(|(key, _)| key.starts_with(prefix))
        .filter(|(key, record)| record.state(now).is_some_and(|state| query.is_match(key, state)))
        .filter_map(|(key, record)| record.to_timer_info(key.clone(), now))
        .take(query.limit)
        .take_while(|timer| {
            let has_capacity = total_bytes < max_bytes;
            total_bytes += timer.payload.len();
            has_capacity
        })
        .collect()
}

/// Returns the partition, and the last key that was listed from it.
fn parse_cursor(cursor: &str, partitions: u32) -> Result<(i32, String)> {
    let parse = |(partition, key): (&str, &str)| {
        Some((partition.parse::<u32>().ok().filter(|&partition| partition < partitions)? as i32, key.to_owned()))
    };
    cursor.split_once(':').and_then(parse).ok_or_else(|| Error::invalid_input("the cursor is not from this backend"))
}

impl fmt::Debug for KafkaQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KafkaQueue").field("name", &self.topics.queue).finish_non_exhaustive()
    }
}
