use std::fmt;
use std::sync::Arc;

use expiry_core::backend::{CommonOptions, QueueHandle, check_queue_name};
use expiry_core::{Error, Result};
use rdkafka::ClientConfig;

use crate::backend::{KafkaBackend, KafkaQueue};
use crate::client::{Appender, Settings};
use crate::scheduler::KafkaScheduler;
use crate::topics::{Cluster, TopicOptions};

/// A single worker runs two threads for each partition.
const MAX_PARTITIONS: u32 = 1024;

/// Sets up a [`KafkaScheduler`] on the application's own client configuration.
///
/// ```no_run
/// # async fn example() -> expiry_core::Result<()> {
/// use expiry_kafka::{ClientConfig, KafkaScheduler};
///
/// let mut config = ClientConfig::new();
/// config.set("bootstrap.servers", "kafka-1:9092,kafka-2:9092");
/// let orders = KafkaScheduler::builder(config).queue("unpaid-orders").partitions(16).connect().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Builder {
    pub(crate) config: ClientConfig,
    pub(crate) common: CommonOptions,
    pub(crate) topics: TopicOptions,
}

impl KafkaScheduler {
    /// Starts from `config`, which gives the brokers, the login and any tuning.
    ///
    /// Settings on which the contract depends, such as `acks`, `group.id` and `enable.auto.commit`, are replaced, so the
    /// configuration of the application's own producers and consumers can be used.
    pub fn builder(config: ClientConfig) -> Builder {
        let topics = TopicOptions { prefix: "expiry".into(), partitions: None, replication: None };
        Builder { config, common: CommonOptions::default(), topics }
    }
}

impl Builder {
    expiry_core::common_option_setters!();

    /// What the names of topics and groups begin with; `expiry` by default.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.topics.prefix = prefix.into();
        self
    }

    /// The partition count, which is also the most worker processes that a queue can use.
    ///
    /// A queue that exists must have this count. By default it may have any, and a new one gets 8.
    pub fn partitions(mut self, count: u32) -> Self {
        self.topics.partitions = Some(count);
        self
    }

    /// The replication factor of new topics; by default 3, or fewer in a smaller cluster.
    pub fn replication(mut self, factor: u16) -> Self {
        self.topics.replication = Some(factor);
        self
    }

    /// Connects to the brokers, creates the queue's missing topics, and checks their settings. It joins no group.
    ///
    /// # Errors
    /// [`Unsupported`](expiry_core::ErrorKind::Unsupported) if a topic's settings could lose timers, or the queue lacks a
    /// capability that [`require`](Self::require) lists.
    pub async fn connect(self) -> Result<KafkaScheduler> {
        let settings = self.create_settings()?;
        let appender = Appender::new(&settings)?;
        let cluster =
            Arc::new(Cluster { appender, settings, options: self.topics, may_create_topics: self.common.create });
        let queue = KafkaQueue::open(&cluster, &self.common.queue).await?;
        QueueHandle::open(KafkaBackend(cluster), queue, self.common).await.map(KafkaScheduler)
    }

    /// Validates every option, and returns the clients' settings.
    pub(crate) fn create_settings(&self) -> Result<Settings> {
        self.common.check_limits()?;
        let TopicOptions { prefix, partitions, replication, .. } = &self.topics;
        let problem = if prefix.len() > 128 || prefix.split('.').any(|part| check_queue_name(part).is_err()) {
            "the prefix must be up to 128 letters, digits, `_` and `-`, with single dots between words".into()
        } else if let Some(count) = partitions.filter(|count| !(1..=MAX_PARTITIONS).contains(count)) {
            format!("the partition count must be 1 to {MAX_PARTITIONS}, got {count}")
        } else if *replication == Some(0) {
            "the replication factor must be at least 1, got 0".into()
        } else {
            return Settings::new(self.config.clone(), self.common.timeout);
        };
        Err(Error::invalid_input(problem))
    }
}

/// Omits the client configuration, which may hold secrets under any name.
impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("common", &self.common).field("topics", &self.topics).finish_non_exhaustive()
    }
}
