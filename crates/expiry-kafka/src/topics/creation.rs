//! Creates a queue's missing topics.

use std::sync::Arc;
use std::time::{Duration, Instant};

use expiry_core::{Error, ErrorReason, Result};
use rdkafka::admin::{AdminOptions, NewTopic, TopicReplication};
use rdkafka::error::RDKafkaErrorCode as Code;

use super::layout::{QueueLayout, TopicLayout};
use super::{Admin, Cluster, TopicOptions, Topics, create_options};
use crate::client::{REFRESH_REQUEST_TIMEOUT, convert_error_code, refresh_leaders, run_blocking};

/// Enough for eight worker processes. Each costs a worker a thread, and a claim at light load a request.
const DEFAULT_PARTITIONS: u32 = 8;
const DEFAULT_REPLICATION: i32 = 3;
/// The replication factor that stands for the cluster's `default.replication.factor`.
const CLUSTER_REPLICATION: i32 = -1;
const RECHECK_INTERVAL: Duration = Duration::from_millis(20);
/// No new check starts this close to the deadline, where it would fail with a less precise error.
const MIN_CHECK_TIMEOUT: Duration = Duration::from_millis(250);

/// Only a partition's owner knows which records are obsolete, and it deletes those itself.
const REQUIRED_SETTINGS: [(&str, &str); 3] =
    [("cleanup.policy", "delete"), ("retention.ms", "-1"), ("retention.bytes", "-1")];

/// These are omitted if the cluster refuses them, as a managed service's policy may.
const PREFERRED_SETTINGS: [(&str, &str); 3] = [
    // The broker frees disk space a segment at a time.
    ("segment.bytes", "16777216"),
    ("max.message.bytes", "1048588"),
    // The broker then decompresses a foreign record whose codec this client lacks, which would stop the partition.
    ("compression.type", "uncompressed"),
];

/// Without a checksum in the state, a worker detects a new command topic only while that is shorter than the old one.
pub(super) const MISSING_COMMANDS_FIX: &str =
    "create it yourself, and have a worker serve the queue before anything is scheduled";

/// Returns the layouts of the command and state topics, once all three topics exist.
pub(super) async fn ensure_topics(
    topics: &Topics,
    cluster: &Arc<Cluster>,
    admin: &Arc<Admin>,
    deadline: Instant,
) -> Result<[TopicLayout; 2]> {
    let mut layout = QueueLayout::fetch_layout(topics, cluster, deadline).await?;
    if layout.broker_count > 1 && layout.topics.iter().any(Option::is_none) {
        // A broker that is partitioned from the controller knows no new topic, and cannot create one.
        let (shared_cluster, admin, topic) = (cluster.clone(), admin.clone(), topics.commands.clone());
        run_blocking(move || {
            refresh_leaders(&shared_cluster.appender, &[&topic], REFRESH_REQUEST_TIMEOUT);
            refresh_leaders(admin.inner(), &[&topic], REFRESH_REQUEST_TIMEOUT);
            Ok(())
        })
        .await?;
        layout = QueueLayout::fetch_layout(topics, cluster, deadline).await?;
    }
    let mut is_created = false;
    loop {
        let missing_topic = layout.find_missing_topic(topics);
        let is_timed_out = || deadline - Instant::now() < MIN_CHECK_TIMEOUT;
        let mut may_create = !is_created;
        // A new command topic's offsets would start at 0, before the position that the state holds.
        if let ([None, Some(state), _], false) = (layout.topics, is_created) {
            match sum_end_offsets(cluster, &topics.state, state, deadline).await? {
                Some(0) => {}
                None if !is_timed_out() => may_create = false,
                _ => {
                    return Err(Error::unavailable(format_args!(
                        "topic {missing_topic} is missing though {} may hold timers; if it was deleted, \
                         {MISSING_COMMANDS_FIX}",
                        topics.state
                    )));
                }
            }
        }
        match layout.topics {
            [Some(commands), Some(state), Some(_)] if !is_created => return Ok([commands, state]),
            // A write to a partition whose leader is not ready can have an unknown outcome.
            [Some(commands), Some(state), Some(_)]
                if state.has_leaders
                    && sum_end_offsets(cluster, &topics.commands, commands, deadline).await?.is_some() =>
            {
                return Ok([commands, state]);
            }
            [None, None, _] if !cluster.may_create_topics => {
                let address = format_args!("Kafka at {}", cluster.settings.brokers().escape_debug());
                return Err(Error::queue_not_found(&topics.queue, address));
            }
            _ if may_create && !cluster.may_create_topics => {
                return Err(Error::unsupported(format_args!(
                    "topic {missing_topic} does not exist and `create` is off; create the queue's topics or turn it on"
                )));
            }
            _ if may_create => {
                create_topics(topics, &cluster.options, admin, &layout, deadline).await?;
                is_created = true;
            }
            _ if is_created && is_timed_out() => {
                let error = Error::unavailable(format_args!("topic {missing_topic} was created but is not ready yet"));
                return Err(error.with_reason(ErrorReason::TimedOut));
            }
            _ => tokio::time::sleep(RECHECK_INTERVAL).await,
        }
        layout = QueueLayout::fetch_layout(topics, cluster, deadline).await?;
    }
}

/// The settings that a refusal of the cluster can change.
#[derive(Clone, Copy)]
struct CreationRequest {
    replication: i32,
    has_preferred_settings: bool,
}

async fn create_topics(
    topics: &Topics,
    options: &TopicOptions,
    admin: &Admin,
    layout: &QueueLayout,
    deadline: Instant,
) -> Result<()> {
    let existing_count = layout.topics[0].or(layout.topics[1]).map(|topic| topic.partition_count);
    let partition_count = existing_count.or(options.partitions).unwrap_or(DEFAULT_PARTITIONS) as i32;
    // Returns the first topic that was refused, and why.
    let send_request = async |request: CreationRequest, admin_options: AdminOptions| {
        let preferred_settings = if request.has_preferred_settings { &PREFERRED_SETTINGS[..] } else { &[] };
        let log_settings = [&REQUIRED_SETTINGS, preferred_settings].concat();
        let min_in_sync = ("min.insync.replicas", if request.replication >= 3 { "2" } else { "1" });
        let define_topic = |name, num_partitions, settings: &[(&'static str, &'static str)]| {
            let (replication, config) =
                (TopicReplication::Fixed(request.replication), [settings, &[min_in_sync]].concat());
            NewTopic { name, num_partitions, replication, config }
        };
        let definitions = [
            define_topic(&topics.commands, partition_count, &log_settings),
            define_topic(&topics.state, partition_count, &log_settings),
            define_topic(&topics.rejected, 1, &[("cleanup.policy", "delete")]),
        ];
        let missing =
            definitions.iter().zip(layout.topics).filter_map(|(topic, layout)| layout.is_none().then_some(topic));
        let response = admin.create_topics(Vec::from_iter(missing), &admin_options).await;
        let results =
            response.map_err(|error| admin.inner().context().convert_error("cannot create topics", &error))?;
        Ok::<_, Error>(results.into_iter().filter_map(Result::err).find(|(_, code)| *code != Code::TopicAlreadyExists))
    };

    // The metadata omits a broker that is down, but the controller still assigns replicas to it.
    let replication = options.replication.map_or(DEFAULT_REPLICATION, i32::from);
    let mut request = CreationRequest { replication, has_preferred_settings: true };
    while let Some((topic, code)) = send_request(request, create_options(deadline)).await? {
        match code {
            Code::PolicyViolation | Code::InvalidConfig if request.has_preferred_settings => {
                request.has_preferred_settings = false;
            }
            Code::InvalidReplicationFactor if options.replication.is_none() && request.replication > 1 => {
                // Fewer replicas are acceptable only if the cluster is not short of brokers by its own default.
                let validation = CreationRequest { replication: CLUSTER_REPLICATION, ..request };
                let refusal = send_request(validation, create_options(deadline).validate_only(true)).await?;
                if let Some((_, Code::InvalidReplicationFactor)) = refusal {
                    return Err(Error::unavailable(format_args!(
                        "cannot create topic {topic}: the cluster has {} brokers, fewer than its \
                         default.replication.factor; start the others, or set `replication`",
                        layout.broker_count
                    )));
                }
                request.replication -= 1;
            }
            _ => return Err(convert_error_code(format_args!("cannot create topic {topic}"), code)),
        }
    }
    Ok(())
}

/// Returns how many records the topic has ever held, or `None` unless every partition's leader responds.
async fn sum_end_offsets(
    cluster: &Arc<Cluster>,
    topic: &str,
    layout: TopicLayout,
    deadline: Instant,
) -> Result<Option<i64>> {
    if !layout.has_leaders {
        return Ok(None);
    }
    let (cluster, topic, partitions) = (cluster.clone(), topic.to_owned(), 0..layout.partition_count as i32);
    run_blocking(move || Ok(partitions.map(|index| cluster.appender.fetch_end_offset(&topic, index, deadline)).sum()))
        .await
}
