//! Queues on the shared broker, and plain clients that inspect their topics.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use expiry_core::backend::StoreUrl;
use expiry_core::{Claim, ClaimRequest, ExpiryScheduler, Result, Timer, Token};
use rdkafka::admin::{AdminClient, AdminOptions};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::OwnedMessage;
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

pub type Queue = Arc<dyn ExpiryScheduler>;

/// The longest wait for an expected event.
pub const TEST_TIMEOUT: Duration = Duration::from_mins(1);
pub const HOUR: Duration = Duration::from_hours(1);
pub const NOW: Duration = Duration::ZERO;
pub const TAKEOVER: &[u8] = include_bytes!("../samples/v1-takeover.bin");

pub async fn connect(url: &str) -> Result<Queue> {
    expiry_kafka::connect(StoreUrl::parse(url)?).await
}

pub async fn open(queue: &str) -> Result<Queue> {
    connect(&format!("{}?queue={queue}&partitions=2", expiry_testkit::url("KAFKA"))).await
}

pub async fn delete_queue(queue: &str) {
    let topics = ["commands", "state", "rejected"].map(|name| format!("expiry.{queue}.{name}"));
    create_admin().delete_topics(&topics.each_ref().map(String::as_str), &AdminOptions::new()).await.unwrap();
}

pub fn create_client_config() -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", expiry_testkit::url("KAFKA").trim_start_matches("kafka://"));
    config
}

pub fn create_admin() -> AdminClient<DefaultClientContext> {
    create_client_config().create().unwrap()
}

/// A new queue's name. Dropping it deletes the queue's topics.
pub struct Fixture {
    pub name: String,
}

impl Fixture {
    pub fn new() -> Self {
        Self { name: format!("test-{:x}", Token::random().0) }
    }

    pub fn get_url(&self, options: &str) -> String {
        format!("{}?queue={}&{options}", expiry_testkit::url("KAFKA"), self.name)
    }

    pub async fn open(&self, options: &str) -> Result<Queue> {
        connect(&self.get_url(options)).await
    }

    pub fn get_topic_name(&self, suffix: &str) -> String {
        format!("expiry.{}.{suffix}", self.name)
    }

    /// Writes to the first partition of one of its topics, as another program would.
    pub async fn append_record(&self, suffix: &str, value: Option<&[u8]>) {
        let (producer, topic): (FutureProducer, _) =
            (create_client_config().create().unwrap(), self.get_topic_name(suffix));
        let record = FutureRecord { payload: value, ..FutureRecord::to(&topic).key("foreign").partition(0) };
        producer.send(record, TEST_TIMEOUT).await.unwrap();
    }

    /// Every record that the first partition of one of its topics still holds.
    pub fn read_records(&self, suffix: &str) -> Vec<OwnedMessage> {
        let mut config = create_client_config();
        config.set("group.id", "unused").set("enable.auto.commit", "false").set("enable.partition.eof", "true");
        let consumer: BaseConsumer =
            config.set("auto.offset.reset", "earliest").set("fetch.wait.max.ms", "10").create().unwrap();
        let mut partition = TopicPartitionList::new();
        partition.add_partition_offset(&self.get_topic_name(suffix), 0, Offset::Beginning).unwrap();
        consumer.assign(&partition).unwrap();
        let (mut records, deadline) = (Vec::new(), Instant::now() + TEST_TIMEOUT);
        loop {
            match consumer.poll(Duration::from_secs(1)) {
                Some(Err(KafkaError::PartitionEOF(_))) => return records,
                Some(record) => records.push(record.unwrap().detach()),
                None => assert!(Instant::now() < deadline, "the end of the partition was not reached"),
            }
        }
    }

    /// Returns the number of processes in its group.
    pub fn count_members(&self) -> usize {
        let groups =
            create_admin().inner().fetch_group_list(Some(&format!("expiry.{}", self.name)), TEST_TIMEOUT).unwrap();
        groups
            .groups()
            .iter()
            .filter(|group| !["Empty", "Dead"].contains(&group.state()))
            .map(|group| group.members().len())
            .sum()
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        let runtime = || tokio::runtime::Builder::new_current_thread().build().unwrap();
        std::thread::scope(|scope| drop(scope.spawn(|| runtime().block_on(delete_queue(&self.name))).join()));
    }
}

pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + TEST_TIMEOUT;
    while !condition().await {
        assert!(Instant::now() < deadline, "waited {TEST_TIMEOUT:?} until {description}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

pub async fn schedule_timers(queue: &Queue, timers: impl IntoIterator<Item = Timer>) -> Result<()> {
    queue.schedule_many(timers.into_iter().collect()).await?;
    Ok(())
}

/// Claims, for an hour, everything that is due once the queue has caught up.
pub async fn claim_all(queue: &Queue) -> Result<BTreeMap<String, Claim>> {
    let (mut claimed, deadline) = (BTreeMap::new(), Instant::now() + TEST_TIMEOUT);
    loop {
        // A deadline of "now" was rounded up.
        tokio::time::sleep(Duration::from_millis(5)).await;
        let claims = queue.backend().claim_timers(ClaimRequest { limit: 10_000, lease: HOUR }).await?;
        if claims.timers.is_empty() && !claims.is_catching_up {
            return Ok(claimed);
        }
        for claim in claims.timers {
            assert_eq!(claimed.insert(claim.key.to_string(), claim), None, "a timer was claimed twice");
        }
        assert!(Instant::now() < deadline, "the queue never caught up");
    }
}

pub async fn claim_keys(queue: &Queue) -> Result<Vec<String>> {
    Ok(claim_all(queue).await?.into_keys().collect())
}

#[track_caller]
pub fn assert_message_contains(error: &expiry_core::Error, expected_text: &str) {
    assert!(error.to_string().contains(expected_text), "{error:?} should contain {expected_text:?}");
}
