use std::fmt::Display;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use expiry_core::{Error, ErrorReason, Result};
use parking_lot::{Mutex, RwLock};
use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{Header, Message, OwnedHeaders};
use rdkafka::metadata::Metadata;
use rdkafka::producer::{BaseRecord, DeliveryResult, Producer, ProducerContext, ThreadedProducer};
use tokio::sync::oneshot;

use super::last_error::{attach_source, is_permanent};
use super::leaders::{BrokerIds, REFRESH_REQUEST_TIMEOUT};
use super::{BackgroundDrop, LastClientError, MetadataClient, Role, Settings, convert_error_code, refresh_leaders};

/// Retry interval while the producer's queue is full.
const QUEUE_FULL_RETRY_INTERVAL: Duration = Duration::from_millis(2);
/// How often the leaders are refreshed while a record is unacknowledged. A stale leader acknowledges none.
const LEADER_REFRESH_INTERVAL: Duration = Duration::from_millis(500);

type Client = BackgroundDrop<ThreadedProducer<DeliveryContext>>;

/// An idempotent producer: a partition's records are first stored in the order sent, but can be stored again.
///
/// When any record exceeds `message.timeout.ms`, librdkafka increments the producer epoch and resends the other
/// unacknowledged records with new sequence numbers, which the broker cannot deduplicate. The reported offset is then
/// that of the last copy. Readers skip a repeated command by its id, and a repeated state record changes nothing.
///
/// A permanent error of a sent record means that a broker refused its last attempt. An earlier one may be stored.
pub struct Appender {
    settings: Settings,
    client: RwLock<Arc<Client>>,
    /// When the latest refresh of the leaders started, and its thread.
    last_refresh: Mutex<Option<(Instant, std::thread::JoinHandle<()>)>>,
}

/// A record to append.
#[derive(Clone, Copy)]
pub struct NewRecord<'a> {
    pub topic: &'a str,
    pub partition: i32,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: &'a [(&'a str, &'a [u8])],
}

impl<'a> NewRecord<'a> {
    /// A record with no key and no headers.
    pub fn new(topic: &'a str, partition: i32, value: &'a [u8]) -> Self {
        Self { topic, partition, key: None, value: Some(value), headers: &[] }
    }
}

/// A record in the producer's queue or in flight.
pub struct PendingDelivery<'a> {
    topic: &'a str,
    receiver: oneshot::Receiver<Result<i64>>,
}

impl Appender {
    pub fn new(settings: &Settings) -> Result<Self> {
        let client = RwLock::new(create_client(settings)?);
        Ok(Self { settings: settings.clone(), client, last_refresh: Mutex::default() })
    }

    /// Queues a record, waiting for capacity until `deadline`. After an error, the record was not sent.
    pub async fn send_record<'a>(
        &self,
        topic: &'a str,
        partition: i32,
        key: Option<&[u8]>,
        value: &[u8],
        deadline: Instant,
    ) -> Result<PendingDelivery<'a>> {
        let record = NewRecord { key, ..NewRecord::new(topic, partition, value) };
        loop {
            let (sender, receiver) = oneshot::channel();
            if self.try_enqueue(record, ReportSender::Async(sender), deadline)? {
                return Ok(PendingDelivery { topic, receiver });
            }
            tokio::time::sleep(QUEUE_FULL_RETRY_INTERVAL).await;
        }
    }

    /// Waits until the record is stored, or until `deadline`, and returns its offset.
    pub async fn wait_for_delivery(&self, mut delivery: PendingDelivery<'_>, deadline: Instant) -> Result<i64> {
        loop {
            let wake_time = deadline.min(Instant::now() + LEADER_REFRESH_INTERVAL);
            match tokio::time::timeout_at(wake_time.into(), &mut delivery.receiver).await {
                Ok(Ok(report)) => return report,
                Err(_) if wake_time < deadline => self.start_leader_refresh(delivery.topic),
                Ok(Err(_)) | Err(_) => return Err(self.create_timeout_error(self.settings.timeout)),
            }
        }
    }

    /// Stores `record` and returns its offset. It blocks.
    ///
    /// While the record is unacknowledged, `should_wait` is called periodically with the time since this call.
    pub fn append_record(&self, record: NewRecord<'_>, mut should_wait: impl FnMut(Duration) -> bool) -> Result<i64> {
        let (started_at, (sender, receiver)) = (Instant::now(), mpsc::sync_channel(1));
        while !self.try_enqueue(record, ReportSender::Blocking(sender.clone()), started_at + self.settings.timeout)? {
            std::thread::sleep(QUEUE_FULL_RETRY_INTERVAL);
        }
        drop(sender);
        loop {
            // librdkafka reports on every record within `message.timeout.ms`.
            match receiver.recv_timeout(LEADER_REFRESH_INTERVAL) {
                Ok(report) => return report,
                Err(RecvTimeoutError::Timeout) if should_wait(started_at.elapsed()) => {
                    self.start_leader_refresh(record.topic);
                }
                Err(_) => return Err(self.create_timeout_error(started_at.elapsed())),
            }
        }
    }

    /// Requests the metadata of `topic`. It blocks until `deadline`, except after a refused login.
    pub fn fetch_metadata(&self, topic: &str, deadline: Instant) -> Result<Metadata> {
        let (client, started_at) = (self.get_client(), Instant::now());
        let (last_error, brokers) = (&client.context().0, self.settings.brokers().escape_debug());
        // The producer starts to connect when it is created, shortly before the first call.
        let connected_at = started_at.checked_sub(Duration::from_secs(1)).unwrap_or(started_at);
        let mut timeout = REFRESH_REQUEST_TIMEOUT;
        loop {
            let sent_at = Instant::now();
            let error = match client.client().fetch_metadata(Some(topic), timeout.min(deadline - sent_at)) {
                Ok(metadata) => {
                    last_error.clear_refusal();
                    return Ok(metadata);
                }
                Err(error) => error,
            };
            if let Some(refusal) = last_error.get_refusal(connected_at) {
                return Err(refusal.with_context("cannot connect to Kafka"));
            }
            self.start_leader_refresh(topic);
            std::thread::sleep((sent_at + timeout).min(deadline) - Instant::now());
            if Instant::now() >= deadline {
                let error = last_error.convert_error(format_args!("cannot reach Kafka at {brokers}"), &error);
                return Err(if error.is_permanent() { error } else { error.with_reason(ErrorReason::TimedOut) });
            }
            timeout *= 2;
        }
    }

    /// Returns a partition's end offset if its leader responds, which begins shortly after its election. It blocks.
    pub fn fetch_end_offset(&self, topic: &str, partition: i32, deadline: Instant) -> Option<i64> {
        let watermarks = self.get_client().client().fetch_watermarks(topic, partition, deadline - Instant::now());
        watermarks.ok().map(|(_, end_offset)| end_offset)
    }

    /// Returns the error of a call that sent no operation, because an earlier record for `topic` was not confirmed.
    pub fn create_unavailable_error(&self, topic: &str) -> Error {
        let timeout = KafkaError::MessageProduction(Code::MessageTimedOut);
        self.client.read().context().0.convert_error(format_args!("cannot write to {topic}"), &timeout)
    }

    fn get_client(&self) -> Arc<Client> {
        self.client.read().clone()
    }

    /// Refreshes the leaders of `topic` on another thread, unless a refresh is running or recent. librdkafka then
    /// resends unacknowledged records to the new leader.
    fn start_leader_refresh(&self, topic: &str) {
        let mut last_refresh = self.last_refresh.lock();
        if last_refresh
            .as_ref()
            .is_none_or(|(at, thread)| thread.is_finished() && at.elapsed() >= LEADER_REFRESH_INTERVAL)
        {
            let (client, topic) = (self.get_client(), topic.to_owned());
            let refresh = move || drop(refresh_leaders(client.client(), &[&topic], REFRESH_REQUEST_TIMEOUT));
            let thread = std::thread::Builder::new().name("expiry-refresh".into()).spawn(refresh);
            *last_refresh = thread.ok().map(|thread| (Instant::now(), thread));
        }
    }

    /// Returns `false` if the caller should retry.
    fn try_enqueue(&self, record: NewRecord<'_>, sender: ReportSender, deadline: Instant) -> Result<bool> {
        let NewRecord { topic, partition, key, value: payload, headers } = record;
        let insert_header = |headers: OwnedHeaders, &(key, value)| headers.insert(Header { key, value: Some(value) });
        let headers = (!headers.is_empty()).then(|| headers.iter().fold(OwnedHeaders::new(), insert_header));
        let (partition, delivery_opaque) = (Some(partition), Box::new(sender));
        let record = BaseRecord { topic, partition, payload, key, timestamp: None, headers, delivery_opaque };
        let Err((error, _)) = self.client.read().send(record) else { return Ok(true) };
        match error.rdkafka_error_code() {
            Some(Code::QueueFull) if Instant::now() < deadline => Ok(false),
            Some(Code::Fatal) if Instant::now() < deadline => {
                // An idempotent producer never recovers from an inconsistent sequence number.
                let mut client = self.client.write();
                if client.client().fatal_error().is_some() {
                    *client = create_client(&self.settings)?;
                }
                Ok(false)
            }
            _ => Err(self.client.read().context().0.convert_error(format_args!("cannot write to {topic}"), &error)),
        }
    }

    fn create_timeout_error(&self, timeout: Duration) -> Error {
        self.client
            .read()
            .context()
            .create_unconfirmed_error(format_args!("no response within {timeout:.1?}"))
            .with_reason(ErrorReason::TimedOut)
    }
}

impl MetadataClient for Appender {
    fn fetch_broker_ids(&self, topic: &str, timeout: Duration) -> Option<BrokerIds> {
        self.get_client().client().fetch_broker_ids(topic, timeout)
    }

    fn contact_all_brokers(&self, timeout: Duration) {
        self.get_client().client().contact_all_brokers(timeout);
    }
}

fn create_client(settings: &Settings) -> Result<Arc<Client>> {
    Ok(Arc::new(BackgroundDrop::new(settings.create(Role::Producer, DeliveryContext::default())?)))
}

/// Receives a record's offset or error.
enum ReportSender {
    Async(oneshot::Sender<Result<i64>>),
    Blocking(mpsc::SyncSender<Result<i64>>),
}

#[derive(Default)]
struct DeliveryContext(LastClientError);

impl DeliveryContext {
    fn create_unconfirmed_error(&self, default_cause: impl Display) -> Error {
        let cause = self.0.get_cause().unwrap_or_else(|| default_cause.to_string());
        Error::outcome_unknown(format_args!("Kafka did not confirm the write: {cause}"))
    }
}

impl ClientContext for DeliveryContext {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.0.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.0.error(error, reason);
    }
}

impl ProducerContext for DeliveryContext {
    type DeliveryOpaque = Box<ReportSender>;

    fn delivery(&self, result: &DeliveryResult<'_>, sender: Self::DeliveryOpaque) {
        let report = match result {
            Ok(record) if record.offset() >= 0 => Ok(record.offset()),
            // librdkafka reports success, with no offset, for a refused record once a later one is stored. But a
            // broker that does not know the producer yet accepts a gap in the sequence, and the record is then lost.
            Ok(_) => Err(self.create_unconfirmed_error("the partition's leader was changing")),
            Err((error, record)) => {
                let converted = match error.rdkafka_error_code() {
                    Some(code) if is_permanent(code) => {
                        convert_error_code(format_args!("cannot write to {}", record.topic()), code)
                    }
                    _ => self.create_unconfirmed_error(error),
                };
                Err(attach_source(converted, error))
            }
        };
        match *sender {
            ReportSender::Async(sender) => drop(sender.send(report)),
            ReportSender::Blocking(sender) => drop(sender.send(report)),
        }
    }
}

#[cfg(test)]
mod tests {
    use expiry_core::ErrorKind;
    use rdkafka::ClientConfig;
    use rdkafka::mocking::MockCluster;
    use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

    use super::*;

    /// A real broker has this state only for milliseconds: it refuses one request, and then accepts the next one from
    /// a producer that it does not know.
    #[tokio::test]
    async fn record_refused_at_leader_change_is_not_acknowledged() -> anyhow::Result<()> {
        let cluster = MockCluster::new(1)?;
        cluster.create_topic("commands", 1, 1)?;
        // Keeps both requests in flight at once.
        cluster.broker_round_trip_time(1, Duration::from_millis(300))?;
        cluster.request_errors(RDKafkaApiKey::Produce, &[RDKafkaRespErr::RD_KAFKA_RESP_ERR_NOT_LEADER_FOR_PARTITION]);
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", cluster.bootstrap_servers()).set("batch.num.messages", "1");
        let timeout = Duration::from_mins(1);
        let (appender, deadline) = (Appender::new(&Settings::new(config, timeout)?)?, Instant::now() + timeout);

        let refused = appender.send_record("commands", 0, None, b"refused", deadline).await?;
        let accepted = appender.send_record("commands", 0, None, b"accepted", deadline).await?;
        assert_eq!(appender.wait_for_delivery(accepted, deadline).await?, 0);
        assert_eq!(appender.wait_for_delivery(refused, deadline).await.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
        assert_eq!(appender.fetch_end_offset("commands", 0, deadline), Some(1));
        Ok(())
    }
}
