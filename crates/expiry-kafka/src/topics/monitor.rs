//! Detects that the command topic was deleted, recreated or extended while a handle is open.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use expiry_core::{Error, ErrorReason, Result};
use parking_lot::RwLock;
use rdkafka::error::RDKafkaErrorCode as Code;
use tokio::time::timeout_at;

use super::{Cluster, Topics};
use crate::client::{Appender, convert_error_code, run_blocking};

/// How long calls reuse a check, which limits a busy handle to one metadata request in this time.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a routine check may delay its caller when a broker is unresponsive.
pub const CHECK_TIMEOUT: Duration = Duration::from_millis(250);

/// The result of comparing the command topic with the partition count read by `connect`.
#[derive(Clone)]
pub enum TopicStatus {
    Unchanged,
    /// The topic is missing, inaccessible, or has another partition count.
    Unusable(Error),
    /// No broker responded.
    Unknown(Error),
}

impl TopicStatus {
    /// Requests the command topic's metadata. It blocks.
    pub fn fetch_status(appender: &Appender, topics: &Topics, deadline: Instant) -> Self {
        let (name, expected) = (&topics.commands, topics.partitions as usize);
        let metadata = match appender.fetch_metadata(name, deadline) {
            Ok(metadata) => metadata,
            Err(error) if error.is_permanent() => return Self::Unusable(error),
            Err(error) => return Self::Unknown(error),
        };
        let Some(topic) = metadata.topics().first() else {
            return Self::Unknown(Error::unavailable(format_args!("Kafka returned no metadata for {name}")));
        };
        match (topic.error().map(Code::from), topic.partitions().len()) {
            (None, actual) if actual == expected => Self::Unchanged,
            (None, actual) => Self::Unusable(Error::permanently_unavailable(format_args!(
                "{name} has {actual} partitions, but had {expected} when this handle connected; connect again if the \
                 queue was recreated, or export it and import it into a new one if partitions were added"
            ))),
            // Transient, because the handle works again once the topics are recreated with the same count.
            (Some(Code::UnknownTopicOrPartition), _) => Self::Unusable(Error::unavailable(format_args!(
                "topic {name} does not exist; it was deleted after this handle connected"
            ))),
            (Some(code), _) => match convert_error_code(format_args!("cannot use topic {name}"), code) {
                error if error.is_permanent() => Self::Unusable(error),
                error => Self::Unknown(error),
            },
        }
    }

    /// Fails only if the topic is known to be unusable. An outage is left to the caller's own request.
    pub fn check_usable(self) -> Result<()> {
        match self {
            Self::Unusable(error) => Err(error),
            Self::Unchanged | Self::Unknown(_) => Ok(()),
        }
    }
}

/// Shares checks of the command topic among a handle's calls.
pub struct TopicMonitor {
    cluster: Arc<Cluster>,
    topics: Arc<Topics>,
    /// The latest status, and when its request started.
    latest: RwLock<(Instant, TopicStatus)>,
    /// Held during a request, so that concurrent callers share it.
    request_lock: tokio::sync::Mutex<()>,
    /// For each partition, a recently acknowledged offset, or [`NO_OFFSET`].
    offsets: Vec<AtomicI64>,
}

/// Above every offset, so that the first write to a partition is checked like one whose offset decreased.
const NO_OFFSET: i64 = i64::MAX;

impl TopicMonitor {
    pub fn new(cluster: Arc<Cluster>, topics: Arc<Topics>) -> Self {
        let offsets = (0..topics.partitions).map(|_| AtomicI64::new(NO_OFFSET)).collect();
        let latest = RwLock::new((Instant::now(), TopicStatus::Unchanged));
        Self { cluster, topics, latest, request_lock: tokio::sync::Mutex::default(), offsets }
    }

    /// Fails if a check within the last [`CHECK_INTERVAL`] found the topic unusable.
    pub async fn check_topic(&self, now: Instant) -> Result<()> {
        let timeout = CHECK_TIMEOUT.min(self.cluster.settings.timeout / 4);
        self.get_status(|started_at, _| now < started_at + CHECK_INTERVAL, now + timeout).await.check_usable()
    }

    /// An offset that was acknowledged in `partition`. A record sent after this call must get a higher one.
    pub fn get_acknowledged_offset(&self, partition: i32) -> i64 {
        self.offsets[partition as usize].load(Relaxed)
    }

    /// Checks a record that was stored at `offset`. If that is not above `previous_offset`, which
    /// [`get_acknowledged_offset`](Self::get_acknowledged_offset) returned, the topic may have been recreated.
    pub async fn check_write(
        &self,
        partition: i32,
        previous_offset: i64,
        offset: i64,
        deadline: Instant,
    ) -> Result<()> {
        if offset <= previous_offset {
            let acknowledged_at = Instant::now();
            // An `Unknown` status may come from `check_topic`, whose timeout is shorter than `deadline`.
            let is_reusable =
                |started_at, status: &_| started_at >= acknowledged_at && !matches!(status, &TopicStatus::Unknown(_));
            if let TopicStatus::Unusable(error) | TopicStatus::Unknown(error) =
                self.get_status(is_reusable, deadline).await
            {
                return Err(error.into_outcome_unknown());
            }
        }
        self.offsets[partition as usize].store(offset, Relaxed);
        Ok(())
    }

    /// The latest status if `is_reusable` accepts it and its start time, or else a new one.
    async fn get_status(&self, is_reusable: impl Fn(Instant, &TopicStatus) -> bool, deadline: Instant) -> TopicStatus {
        let get_reusable_status = || {
            let (started_at, status) = &*self.latest.read();
            is_reusable(*started_at, status).then(|| status.clone())
        };
        if let Some(status) = get_reusable_status() {
            return status;
        }
        let Ok(_guard) = timeout_at(deadline.into(), self.request_lock.lock()).await else {
            let name = &self.topics.commands;
            let error = Error::unavailable(format_args!("the metadata request for {name} timed out"));
            return TopicStatus::Unknown(error.with_reason(ErrorReason::TimedOut));
        };
        if let Some(status) = get_reusable_status() {
            return status;
        }
        let (cluster, topics, started_at) = (self.cluster.clone(), self.topics.clone(), Instant::now());
        let status = run_blocking(move || Ok(TopicStatus::fetch_status(&cluster.appender, &topics, deadline))).await;
        let status = status.unwrap_or_else(TopicStatus::Unknown);
        *self.latest.write() = (started_at, status.clone());
        status
    }
}
