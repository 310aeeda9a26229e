//! A queue's topics: their names, and the checks that they exist and can keep timers.

mod checks;
mod creation;
mod layout;
mod monitor;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use expiry_core::{Error, Finding, Result, Severity};
use layout::{QueueLayout, TopicLayout};
pub use monitor::{CHECK_TIMEOUT, TopicMonitor, TopicStatus};
use rdkafka::admin::{AdminClient, AdminOptions, ResourceSpecifier};

use crate::client::{Appender, BackgroundDrop, LastClientError, Role, Settings};
use crate::format::DecodeError;

const SETTINGS_RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// The least timeout of an admin request, for a call whose deadline is nearer.
const MIN_REQUEST_TIMEOUT: Duration = Duration::from_millis(100);

/// How a connection names and creates topics.
#[derive(Clone, Debug)]
pub struct TopicOptions {
    pub prefix: String,
    pub partitions: Option<u32>,
    pub replication: Option<u16>,
}

/// What the queues opened from one scheduler share.
pub struct Cluster {
    pub settings: Settings,
    pub options: TopicOptions,
    pub may_create_topics: bool,
    pub appender: Appender,
}

/// One queue's names in Kafka, and what `connect` read of its topics.
#[derive(Clone, Debug)]
pub struct Topics {
    pub queue: String,
    pub group: String,
    pub commands: String,
    pub state: String,
    /// Holds quarantined records.
    pub rejected: String,
    /// The partition count of `commands` and of `state`.
    pub partitions: u32,
    /// Whether the settings of both are known to keep an acknowledged record when a broker is killed.
    pub is_durable: bool,
}

type Admin = BackgroundDrop<AdminClient<LastClientError>>;
/// Empty if the broker returned an error for the topic.
type TopicSettings = HashMap<String, String>;

impl Topics {
    /// Creates the missing topics, if that is allowed, and refuses topics that could lose timers.
    pub async fn open(cluster: &Arc<Cluster>, queue: &str) -> Result<Self> {
        let deadline = Instant::now() + cluster.settings.timeout;
        let group = format!("{}.{queue}", cluster.options.prefix);
        let [commands, state, rejected] = ["commands", "state", "rejected"].map(|name| format!("{group}.{name}"));
        let mut topics =
            Self { queue: queue.into(), group, commands, state, rejected, partitions: 0, is_durable: true };

        let admin = Arc::new(create_admin(cluster)?);
        let layouts = creation::ensure_topics(&topics, cluster, &admin, deadline).await?;
        topics.partitions = layouts[0].partition_count;
        if let Some(expected) = cluster.options.partitions.filter(|&expected| expected != topics.partitions) {
            return Err(Error::invalid_input(format_args!(
                "{} has {} partitions, not {expected}; a queue keeps its count, so omit `partitions` or use a new queue",
                topics.commands, topics.partitions
            )));
        }
        let mut findings = vec![checks::check_partition_counts(&topics, layouts)];
        let settings = topics.fetch_log_settings(cluster, &admin, deadline).await?;
        let mut is_durable = true;
        for ((topic, layout), settings) in topics.log_names().into_iter().zip(layouts).zip(&settings) {
            is_durable &= checks::is_durable(layout.replica_count, settings);
            // A login without DescribeConfigs may connect, but not with `require=durable`.
            if settings.is_empty() {
                tracing::warn!(topic, "cannot read the topic's settings, so its retention may delete timers");
            } else {
                findings.extend(checks::check_settings(topic, layout.replica_count, settings));
            }
        }
        topics.is_durable = is_durable;
        match findings.into_iter().find(|finding| finding.severity == Severity::Problem) {
            Some(Finding { message, fix, .. }) => {
                Err(Error::unsupported(format_args!("{message}; {}", fix.unwrap_or_default())))
            }
            None => Ok(topics),
        }
    }

    /// Checks the topics as they are now.
    pub async fn diagnose(&self, cluster: &Arc<Cluster>) -> Result<Vec<Finding>> {
        let deadline = Instant::now() + cluster.settings.timeout;
        let layout = QueueLayout::fetch_layout(self, cluster, deadline).await?;
        let [Some(commands), Some(state), Some(_)] = layout.topics else {
            let message = format!("{} does not exist", layout.find_missing_topic(self));
            let fix = match layout.topics {
                [None, Some(_), _] => creation::MISSING_COMMANDS_FIX,
                _ => "create it, or connect again to have it created",
            };
            return Ok(vec![Finding::problem("topics", message, fix)]);
        };
        let layouts: [TopicLayout; 2] = [commands, state];
        let mut findings = vec![checks::check_partition_counts(self, layouts)];
        let settings = self.fetch_log_settings(cluster, &create_admin(cluster)?, deadline).await?;
        for ((topic, layout), settings) in self.log_names().into_iter().zip(layouts).zip(&settings) {
            findings.extend(checks::check_settings(topic, layout.replica_count, settings));
        }
        Ok(findings)
    }

    /// Fails if a record was written for `foreign_count` partitions, instead of the topics' count.
    pub fn check_partition_count(&self, foreign_count: Option<u32>) -> Result<()> {
        let Some(foreign_count) = foreign_count else { return Ok(()) };
        Err(Error::unsupported(format_args!(
            "queue {} holds timers spread over {foreign_count} partitions but its topics have {}, so a cancel would \
             miss its timer; export the queue and import it into a new one",
            self.queue, self.partitions
        )))
    }

    /// Returns the reason to quarantine a record, or an error if it must not be skipped.
    pub fn get_quarantine_reason(&self, error: DecodeError) -> Result<&'static str> {
        match error {
            DecodeError::Foreign(reason) => Ok(reason),
            DecodeError::Newer(version) => Err(Error::unsupported(format_args!(
                "queue {} holds a record in format {version}, from a later release of expiry; upgrade this process",
                self.queue
            ))),
        }
    }

    /// The command topic and the state topic.
    pub fn log_names(&self) -> [&str; 2] {
        [&self.commands, &self.state]
    }

    fn names(&self) -> [&str; 3] {
        [&self.commands, &self.state, &self.rejected]
    }

    /// Returns the state topic's `max.message.bytes`, unless this login cannot read it.
    pub async fn fetch_state_size_limit(&self, cluster: &Cluster) -> Result<Option<usize>> {
        let deadline = Instant::now() + cluster.settings.timeout;
        let settings = fetch_settings(cluster, &create_admin(cluster)?, &self.state, deadline).await?;
        Ok(settings.get("max.message.bytes").and_then(|bytes| bytes.parse().ok()))
    }

    async fn fetch_log_settings(
        &self,
        cluster: &Cluster,
        admin: &Admin,
        deadline: Instant,
    ) -> Result<[TopicSettings; 2]> {
        let [commands, state] = self.log_names().map(|topic| fetch_settings(cluster, admin, topic, deadline));
        Ok(tokio::try_join!(commands, state)?.into())
    }
}

/// `rdkafka` drops a topic's error and returns no settings. The error is transient if the broker does not know a new
/// topic yet, so an empty result is retried for a quarter of the timeout.
async fn fetch_settings(cluster: &Cluster, admin: &Admin, topic: &str, deadline: Instant) -> Result<TopicSettings> {
    let retry_deadline = deadline.min(Instant::now() + cluster.settings.timeout / 4);
    loop {
        let resource = [ResourceSpecifier::Topic(topic)];
        let response = admin.describe_configs(&resource, &create_options(deadline)).await.map_err(|error| {
            admin.inner().context().convert_error(format_args!("cannot read the settings of {topic}"), &error)
        })?;
        let entries = response.into_iter().flatten().flat_map(|topic| topic.entries);
        let settings = TopicSettings::from_iter(entries.filter_map(|entry| Some((entry.name, entry.value?))));
        if !settings.is_empty() || Instant::now() + SETTINGS_RETRY_INTERVAL >= retry_deadline {
            return Ok(settings);
        }
        tokio::time::sleep(SETTINGS_RETRY_INTERVAL).await;
    }
}

fn create_admin(cluster: &Cluster) -> Result<Admin> {
    cluster.settings.create(Role::Admin, LastClientError::default()).map(BackgroundDrop::new)
}

fn create_options(deadline: Instant) -> AdminOptions {
    let timeout = Some((deadline - Instant::now()).max(MIN_REQUEST_TIMEOUT));
    AdminOptions::new().request_timeout(timeout).operation_timeout(timeout)
}
