//! The librdkafka settings of each client: our defaults, then the application's, then what the contract needs.

use std::time::Duration;

use expiry_core::backend::ceil_millis;
use expiry_core::{Error, Result};
use rdkafka::config::FromClientConfigAndContext;
use rdkafka::error::KafkaError;
use rdkafka::{ClientConfig, ClientContext};

use super::last_error::format_one_line;

/// Each is used unless the application sets it under one of its names.
const DEFAULTS: &[(&[&str], &str)] = &[
    (&["client.id"], "expiry"),
    // Callers wait for their acknowledgement, so a delay batches nothing: 5 ms limits one caller to 170 a second.
    (&["linger.ms", "queue.buffering.max.ms"], "0"),
    (&["queue.buffering.max.kbytes"], "65536"),
    // A killed owner's partitions wait this long. With less, a pause of the process would move them.
    (&["session.timeout.ms"], "10000"),
    // Members learn of a rebalance from a heartbeat.
    (&["heartbeat.interval.ms"], "500"),
    // By default a full fetch queue pauses for a second, which makes reading three times slower.
    (&["fetch.queue.backoff.ms"], "10"),
    // For each partition that is being read.
    (&["queued.max.messages.kbytes"], "8192"),
    // Without it, a batch that is corrupt on the broker's disk would be quarantined as a foreign record.
    (&["check.crcs"], "true"),
    (&["fetch.error.backoff.ms"], "100"),
    (&["reconnect.backoff.max.ms"], "1000"),
    (&["socket.timeout.ms"], "10000"),
    (&["socket.connection.setup.timeout.ms"], "10000"),
    (&["socket.keepalive.enable"], "true"),
    (&["socket.nagle.disable"], "true"),
];

/// The application's values for these are dropped. Aliases are listed too.
const RESERVED: &[&str] = &[
    "acks",
    "allow.auto.create.topics",
    "auto.commit.enable",
    "auto.offset.reset",
    "delivery.report.only.error",
    "delivery.timeout.ms",
    "enable.auto.commit",
    "enable.auto.offset.store",
    "enable.idempotence",
    "enable.partition.eof",
    "fetch.min.bytes",
    "fetch.wait.max.ms",
    "group.id",
    "group.instance.id",
    "group.protocol",
    "group.remote.assignor",
    "isolation.level",
    "max.in.flight",
    "max.in.flight.requests.per.connection",
    "message.max.bytes",
    "message.send.max.retries",
    "message.timeout.ms",
    "partition.assignment.strategy",
    "request.required.acks",
    "retries",
    "statistics.interval.ms",
    "transactional.id",
];

/// Whether the backend decides this setting itself.
pub fn is_reserved(name: &str) -> bool {
    RESERVED.contains(&name.strip_prefix("topic.").unwrap_or(name))
}

#[derive(Clone, Copy)]
pub enum Role<'a> {
    Producer,
    /// A producer whose records reach the broker at their full size, even above the topic's limit.
    SizeProbe {
        max_message_bytes: usize,
    },
    /// Requests metadata and settings, and fetches no records.
    Admin,
    /// Requests offsets and single records. Its fetches do not wait, so they delay no other request.
    RecordProbe {
        group: &'a str,
    },
    /// Reads the partitions that it is assigned. librdkafka requires a group id for that, but does not join it.
    Reader {
        group: &'a str,
        /// A partition that is newly opened waits for the fetch in flight, which can take this long.
        fetch_wait: Duration,
    },
    Member {
        group: &'a str,
    },
}

#[derive(Clone)]
pub struct Settings {
    common: ClientConfig,
    pub timeout: Duration,
}

impl Settings {
    pub fn new(mut common: ClientConfig, timeout: Duration) -> Result<Self> {
        let configured: Vec<String> = common.config_map().into_keys().map(Into::into).collect();
        for name in configured.iter().filter(|name| is_reserved(name)) {
            common.remove(name);
        }
        for (names, value) in
            DEFAULTS.iter().filter(|(names, _)| !configured.iter().any(|name| names.contains(&&**name)))
        {
            common.set(names[0], *value);
        }
        // A topic that the broker creates automatically would delete timers after a week.
        common.set("allow.auto.create.topics", "false");
        let settings = Self { common, timeout };
        if settings.brokers().is_empty() {
            return Err(Error::invalid_input("the Kafka client configuration needs bootstrap.servers"));
        }
        // librdkafka would refuse this only when a worker starts, long after `connect`.
        let get_millis =
            |name, default| settings.common.get(name).map_or(Some(default), |text| text.parse::<u64>().ok());
        if get_millis("max.poll.interval.ms", 300_000) < get_millis("session.timeout.ms", 0) {
            return Err(Error::invalid_input("librdkafka's max.poll.interval.ms must be at least session.timeout.ms"));
        }
        settings.build_config(Role::Producer).create_native_config().map_err(convert_config_error)?;
        Ok(settings)
    }

    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { common: self.common.clone(), timeout }
    }

    pub fn brokers(&self) -> &str {
        self.common.get("bootstrap.servers").or(self.common.get("metadata.broker.list")).unwrap_or_default()
    }

    pub fn create<C: ClientContext, T: FromClientConfigAndContext<C>>(&self, role: Role<'_>, context: C) -> Result<T> {
        self.build_config(role).create_with_context(context).map_err(convert_config_error)
    }

    fn build_config(&self, role: Role<'_>) -> ClientConfig {
        let mut config = self.common.clone();
        if let Role::Reader { group, .. } | Role::RecordProbe { group } | Role::Member { group } = role {
            config.set("group.id", group).set("enable.auto.commit", "false").set("enable.auto.offset.store", "false");
        }
        // An end offset must then be the high watermark, which covers every acknowledged record.
        config.set("isolation.level", "read_uncommitted");
        match role {
            Role::Producer => config
                .set("acks", "all")
                .set("enable.idempotence", "true")
                .set("message.timeout.ms", ceil_millis(self.timeout).to_string()),
            Role::SizeProbe { max_message_bytes } => {
                for alias in ["compression.type", "topic.compression.codec", "topic.compression.type"] {
                    config.remove(alias);
                }
                config
                    .set("compression.codec", "none")
                    .set("message.max.bytes", max_message_bytes.to_string())
                    .set("message.timeout.ms", ceil_millis(self.timeout).to_string())
            }
            Role::Admin => &mut config,
            Role::RecordProbe { .. } => config
                .remove("fetch.message.max.bytes")
                .set("auto.offset.reset", "error")
                .set("enable.partition.eof", "true")
                .set("fetch.wait.max.ms", "0")
                // The broker returns at least one whole batch, and librdkafka then pauses until it is consumed.
                .set("max.partition.fetch.bytes", "16384")
                .set("queued.min.messages", "1"),
            Role::Reader { fetch_wait, .. } => config
                .set("auto.offset.reset", "error")
                .set("enable.partition.eof", "true")
                .set("fetch.wait.max.ms", ceil_millis(fetch_wait).to_string()),
            Role::Member { .. } => {
                config.set("partition.assignment.strategy", "cooperative-sticky").set("auto.offset.reset", "latest")
            }
        };
        config
    }
}

/// The result has no source, because the text of `error` can contain a secret.
fn convert_config_error(error: KafkaError) -> Error {
    let problem = match error {
        // This error's own text ends with the value, which may be a secret.
        KafkaError::ClientConfig(_, problem, _, value) => problem.replace(&format!("\"{value}\" for"), "for"),
        KafkaError::ClientCreation(problem) => problem,
        other => other.to_string(),
    };
    let needs_tls = !cfg!(feature = "tls") && (problem.contains("SSL") || problem.contains("SASL"));
    let hint = if needs_tls { "; TLS and SCRAM need the `tls` feature" } else { "" };
    Error::invalid_input(format_args!("librdkafka refuses its settings: {}{hint}", format_one_line(&problem)))
}
