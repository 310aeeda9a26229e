//! Real requests by which `diagnose` tests what a producer and a worker need. They change no timer and join no group.

use std::sync::Arc;
use std::time::Instant;

use expiry_core::{Error, ErrorReason, Finding, Result};
use futures_util::future::try_join_all;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::{Offset, TopicPartitionList};
use tokio::time::timeout;

use crate::client::{BackgroundDrop, LastClientError, Role, run_blocking};
use crate::commands::CommandSender;
use crate::topics::{Cluster, Topics};

/// The largest `max.message.bytes` that the probe of the state topic exceeds.
const MAX_PROBE_BYTES: usize = 16 << 20;
/// Above the partition count of any queue.
const MISSING_PARTITION: i32 = 1_000_000;

pub async fn run_probes(cluster: &Arc<Cluster>, topics: &Topics, commands: &CommandSender) -> [Finding; 3] {
    let (schedule, claim, group) = tokio::join!(
        probe_commands(cluster, topics, commands),
        probe_state(cluster, topics),
        probe_group(cluster, topics)
    );
    [
        ("schedule", schedule, "producers and workers need Write on the command topic, and its in-sync replicas"),
        ("claim", claim, "workers need Write on the state topic, and its in-sync replicas"),
        ("consumer group", group, "workers need Read on the group and on the topics, and a group coordinator"),
    ]
    .map(|(check, result, fix)| result.unwrap_or_else(|error| Finding::problem(check, error.to_string(), fix)))
}

/// Stores a command record with no operations in each partition.
async fn probe_commands(cluster: &Cluster, topics: &Topics, commands: &CommandSender) -> Result<Finding> {
    let deadline = Instant::now() + cluster.settings.timeout;
    try_join_all((0..topics.partitions as i32).map(|partition| commands.send_empty_record(partition, deadline)))
        .await?;
    Ok(Finding::ok("schedule", format!("each partition of {} stored an empty command", topics.commands)))
}

/// Sends a record above the topic's size limit, because every valid state record would affect the partition's owner.
/// The leader checks the size after the ACL and `min.insync.replicas`.
async fn probe_state(cluster: &Cluster, topics: &Topics) -> Result<Finding> {
    let topic = &topics.state;
    let Some(size_limit) = topics.fetch_state_size_limit(cluster).await?.filter(|limit| *limit <= MAX_PROBE_BYTES)
    else {
        let message =
            format!("writes to {topic} are untested: its max.message.bytes is hidden or above {MAX_PROBE_BYTES}");
        return Ok(Finding::warning(
            "claim",
            message,
            "grant DescribeConfigs on the topic, and set max.message.bytes=1048588",
        ));
    };
    let role = Role::SizeProbe { max_message_bytes: 2 * MAX_PROBE_BYTES };
    let producer: BackgroundDrop<FutureProducer<LastClientError>> =
        BackgroundDrop::new(cluster.settings.create(role, LastClientError::default())?);
    let value = vec![0; size_limit + 1];
    let record = FutureRecord::<(), _>::to(topic).partition(0).payload(&value);
    match producer.send(record, cluster.settings.timeout).await {
        Err((error, _)) if error.rdkafka_error_code() != Some(Code::MessageSizeTooLarge) => {
            Err(LastClientError::default().convert_error(format_args!("cannot write to {topic}"), &error))
        }
        _ => Ok(Finding::ok("claim", format!("this login can write to {topic}"))),
    }
}

/// Commits an offset for a partition that does not exist. The broker checks the ACLs first, and stores nothing.
async fn probe_group(cluster: &Arc<Cluster>, topics: &Topics) -> Result<Finding> {
    let (group, topic, settings) = (topics.group.clone(), topics.state.clone(), cluster.settings.clone());
    let commit = run_blocking(move || {
        let consumer: BackgroundDrop<BaseConsumer<LastClientError>> =
            BackgroundDrop::new(settings.create(Role::Member { group: &group }, LastClientError::default())?);
        let mut offsets = TopicPartitionList::new();
        let result = offsets.add_partition_offset(&topic, MISSING_PARTITION, Offset::Offset(0));
        match result.and_then(|()| consumer.commit(&offsets, CommitMode::Sync)) {
            Ok(()) | Err(KafkaError::ConsumerCommit(Code::UnknownTopicOrPartition)) => {
                Ok(Finding::ok("consumer group", format!("this login can join group {group} and read {topic}")))
            }
            Err(error) => Err(consumer.context().convert_error(format_args!("cannot use group {group}"), &error)),
        }
    });
    let (group, limit) = (&topics.group, cluster.settings.timeout);
    let result = timeout(limit, commit).await;
    result.map_err(|_| {
        Error::unavailable(format_args!("the coordinator of group {group} did not respond within {limit:?}"))
            .with_reason(ErrorReason::TimedOut)
    })?
}
