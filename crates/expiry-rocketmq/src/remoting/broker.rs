//! The requests to one broker.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use expiry_core::backend::{Backoff, CallDeadline, Millis, ceil_millis};
use expiry_core::{Error, Result};
use futures_util::future::try_join_all;
use parking_lot::{Mutex, RwLock};
use tokio::time::{Instant, sleep};

use super::connection::Connection;
use super::endpoint::Endpoint;
use super::frame::{Request, Response};
use super::receipt::Scope;
use super::route::READ_WRITE;
use super::settings::MIN_BROKER_VERSION;
use super::{
    Connector, Delay, IfMissing, Malformed, OutgoingMessage, Receipt, Settings, StoredMessage, TopicSpec, request_code,
    response_code,
};

/// The maximum number of messages in a pop response.
pub const MAX_POP_COUNT: usize = 32;
/// A pop locks a queue while it reads, so this many pops can work at once.
const QUEUES_PER_TOPIC: u32 = 4;
/// With RocksDB pop state, a batch acknowledgement syncs once for each message, but concurrent requests share a sync.
/// This is the default of `ackMessageThreadPoolNums`.
const MAX_CONCURRENT_ROCKSDB_ACKS: usize = 16;
const SEND_BACKOFF: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(2));
const ANY_QUEUE: i32 = -1;
/// The shortest interval between background pings of a broker that is not responsive.
const PING_INTERVAL: Duration = Duration::from_millis(500);
/// How long a response counts as evidence that the broker is running. A worker's pops return more often than this.
const RESPONSIVE_PERIOD: Duration = Duration::from_secs(1);

pub struct Broker {
    pub name: String,
    endpoint: Endpoint,
    settings: RwLock<Arc<Settings>>,
    next_ping_at: Mutex<Instant>,
}

pub struct PopRequest<'a> {
    pub topic: &'a TopicSpec,
    pub group: &'a str,
    pub count: usize,
    /// How long the messages stay invisible to other consumers.
    pub invisible_time: Duration,
    /// How long the broker waits for a message if it has none.
    pub poll_timeout: Duration,
}

impl PopRequest<'_> {
    pub(super) fn build_request(&self, queue_id: i32) -> Request {
        let request =
            Request::new(request_code::POP).field("consumerGroup", self.group).field("topic", &self.topic.name);
        let request = request.field("queueId", queue_id).field("maxMsgNums", self.count);
        let request = request
            .field("invisibleTime", ceil_millis(self.invisible_time))
            .field("pollTime", ceil_millis(self.poll_timeout));
        // With `bornTime` 0 the broker uses its own clock. Mode 0 starts a new group at the oldest message.
        request.field("bornTime", 0).field("initMode", 0)
    }
}

pub struct PopResponse {
    pub messages: Vec<(StoredMessage, Receipt)>,
    /// Whether the broker has more.
    pub has_more: bool,
}

impl Broker {
    pub(super) fn new(name: &str, address: &str, connector: Arc<Connector>) -> Self {
        Self {
            name: name.to_owned(),
            endpoint: Endpoint::new(&format!("broker {name}"), address.to_owned(), connector),
            settings: RwLock::new(Arc::new(Settings::parse(""))),
            next_ping_at: Mutex::new(Instant::now()),
        }
    }

    pub(super) fn address(&self) -> &str {
        &self.endpoint.address
    }

    /// As read when the latest connection opened.
    pub fn settings(&self) -> Arc<Settings> {
        self.settings.read().clone()
    }

    /// Whether the broker responded within [`RESPONSIVE_PERIOD`]. If not, it is pinged in the background.
    pub(super) fn check_responsive(self: &Arc<Self>) -> bool {
        if self
            .endpoint
            .get_open_connection()
            .is_some_and(|connection| connection.has_responded_within(RESPONSIVE_PERIOD))
        {
            return true;
        }
        let (now, mut next_ping_at) = (Instant::now(), self.next_ping_at.lock());
        if now >= *next_ping_at {
            *next_ping_at = now + PING_INTERVAL;
            let broker = self.clone();
            tokio::spawn(async move { broker.send_ping(broker.create_deadline()).await });
        }
        false
    }

    /// Waits for a response of any code, connecting first if necessary. The request changes nothing on the broker.
    pub(super) async fn send_ping(&self, deadline: CallDeadline) -> Result<()> {
        match self.endpoint.get_open_connection() {
            Some(connection) => {
                let request = Request::new(request_code::CHECK_CLIENT_CONFIG);
                connection.send_request(request, deadline).await.map(drop)
            }
            None => self.connect(deadline).await,
        }
    }

    pub(super) fn is_connected(&self) -> bool {
        self.endpoint.get_open_connection().is_some()
    }

    pub fn create_deadline(&self) -> CallDeadline {
        self.endpoint.connector.create_deadline()
    }

    /// Connects if necessary, and rejects a broker that cannot serve timers.
    pub async fn connect(&self, deadline: CallDeadline) -> Result<()> {
        self.ensure_connection(deadline).await.map(drop)
    }

    /// Reads the settings again.
    pub async fn refresh_settings(&self, deadline: CallDeadline) -> Result<Arc<Settings>> {
        self.read_settings(self.ensure_connection(deadline).await?, deadline).await?;
        Ok(self.settings())
    }

    async fn ensure_connection(&self, deadline: CallDeadline) -> Result<Arc<Connection>> {
        self.endpoint.ensure_connection(deadline, |connection| self.read_settings(connection, deadline)).await
    }

    async fn read_settings(&self, connection: Arc<Connection>, deadline: CallDeadline) -> Result<()> {
        let response = connection.send_request(Request::new(request_code::BROKER_CONFIG), deadline).await?;
        // Every broker release serves this request. A proxy does not, and may report no version.
        if response.code == response_code::UNSUPPORTED_REQUEST {
            return Err(self.convert_error(&response));
        }
        if response.version < MIN_BROKER_VERSION {
            return Err(Error::unsupported(format_args!(
                "{} is older than 5.3.0 (version number {}, expected at least {MIN_BROKER_VERSION}), and can lose \
                 the timers of a killed worker; upgrade it",
                self.endpoint.peer, response.version
            )));
        }
        let settings = match response.code {
            response_code::OK => Settings::parse(&String::from_utf8_lossy(&response.body)),
            // The login is valid, but may not read the settings.
            response_code::NO_PERMISSION if response.remark().contains("permission") => return Ok(()),
            _ => return Err(self.convert_error(&response)),
        };
        if !settings.wheel_enabled {
            return Err(self.build_wheel_disabled_error());
        }
        *self.settings.write() = Arc::new(settings);
        Ok(())
    }

    pub(super) async fn send_request(&self, request: Request, deadline: CallDeadline) -> Result<Response> {
        self.ensure_connection(deadline).await?.send_request(request, deadline).await
    }

    async fn send_checked_request(&self, request: Request, deadline: CallDeadline) -> Result<Response> {
        let response = self.send_request(request, deadline).await?;
        if response.code == response_code::OK { Ok(response) } else { Err(self.convert_error(&response)) }
    }

    /// Stores one message. It is sent again only after a response that shows that nothing was stored.
    ///
    /// There is no batch form on purpose: timer messages in a batch arrive at once, or stop the broker's timer wheel.
    pub async fn send(
        &self,
        topic: &TopicSpec,
        message: &OutgoingMessage,
        delay: impl Fn(&Settings) -> Delay,
        deadline: CallDeadline,
    ) -> Result<()> {
        let mut failure_count = 0;
        loop {
            let connection = self.ensure_connection(deadline).await?;
            let request = build_send_request(&topic.name, topic.may_create(), message, delay(&self.settings.read()));
            let response = connection.send_request(request, deadline).await?;
            if response.code == response_code::OK {
                return Ok(());
            }
            failure_count += 1;
            let retry_delay = SEND_BACKOFF.compute_delay(failure_count);
            let can_retry = 2 * retry_delay < deadline.remaining_time();
            match response.code {
                response_code::BUSY if can_retry => {}
                response_code::ILLEGAL_MESSAGE if self.update_max_delay(&response) && can_retry => {}
                response_code::NO_TOPIC if can_retry => Box::pin(self.ensure_topic(topic, deadline)).await?,
                _ if may_be_stored(&response) => return Err(self.convert_error(&response).into_outcome_unknown()),
                _ => return Err(self.convert_error(&response)),
            }
            sleep(retry_delay).await;
        }
    }

    /// Reads `max_delay` from an error response that contains it, since the settings may be hidden or may have changed.
    fn update_max_delay(&self, response: &Response) -> bool {
        let limit = response.remark().split_once("max delay ").and_then(|(_, rest)| rest.split_once("ms"));
        let Some(millis) = limit.and_then(|(millis, _)| millis.parse::<u64>().ok()) else { return false };
        Arc::make_mut(&mut self.settings.write()).max_delay = Duration::from_millis(millis.max(1000));
        true
    }

    /// Takes messages from any queue of the topic, and from the group's redeliveries.
    pub async fn pop(&self, pop: PopRequest<'_>) -> Result<PopResponse> {
        let deadline = CallDeadline::from_timeout(self.endpoint.connector.timeout + pop.poll_timeout);
        let response = self.send_request(pop.build_request(ANY_QUEUE), deadline).await?;
        let build_empty_response = |has_more| PopResponse { messages: Vec::new(), has_more };
        match response.code {
            response_code::OK | response_code::POLL_TIMEOUT => {
                PopResponse::from_response(&response).map_err(|_| self.build_malformed_error())
            }
            response_code::NO_TOPIC => {
                self.ensure_topic(pop.topic, deadline).await.map(|()| build_empty_response(true))
            }
            response_code::NO_GROUP => {
                self.create_group(pop.group, deadline).await.map(|()| build_empty_response(true))
            }
            _ => Err(self.convert_error(&response)),
        }
    }

    pub async fn acknowledge_messages(
        &self,
        topic: &str,
        group: &str,
        receipts: &[Receipt],
        deadline: CallDeadline,
    ) -> Result<()> {
        let scope = Scope { broker: &self.name, topic, group };
        let request_count = if self.settings.read().has_rocksdb_pop_state { MAX_CONCURRENT_ROCKSDB_ACKS } else { 1 };
        let batches = receipts.chunks(receipts.len().div_ceil(request_count).max(4));
        let requests: Vec<_> = batches.flat_map(|batch| Receipt::build_ack_requests(batch, scope)).collect();
        let has_several_requests = requests.len() > 1;
        let results = try_join_all(requests.into_iter().map(|request| self.send_checked_request(request, deadline)));
        // Every receipt gets this error, although another request may have been applied.
        results.await.map(drop).map_err(|error| match has_several_requests && !error.is_permanent() {
            true => error.into_outcome_unknown(),
            false => error,
        })
    }

    /// Makes a popped message invisible for `invisible_time` from now, which invalidates `receipt`.
    pub async fn change_invisible_time(
        &self,
        topic: &str,
        group: &str,
        receipt: Receipt,
        invisible_time: Duration,
        deadline: CallDeadline,
    ) -> Result<Receipt> {
        let request =
            receipt.build_request(request_code::CHANGE_INVISIBLE_TIME, Scope { broker: &self.name, topic, group });
        let response =
            self.send_checked_request(request.field("invisibleTime", ceil_millis(invisible_time)), deadline).await?;
        receipt.apply_renewal(&response).map_err(|_| self.build_malformed_error())
    }

    /// Checks for the topic first, because creating a topic that exists would overwrite an operator's settings.
    pub(super) async fn ensure_topic(&self, spec: &TopicSpec, deadline: CallDeadline) -> Result<()> {
        let TopicSpec { name: topic, if_missing } = spec;
        let existing =
            self.send_request(Request::new(request_code::TOPIC_CONFIG).field("topic", topic), deadline).await?;
        let created = match existing.code {
            response_code::OK => Ok(()),
            // A login that may not read the topic's settings has only the earlier response, which had no topic.
            response_code::NO_TOPIC | response_code::NO_PERMISSION
                if let IfMissing::Fail { queue_name } = if_missing =>
            {
                return Err(Error::queue_not_found(queue_name, &self.endpoint.peer));
            }
            response_code::NO_TOPIC => {
                let request =
                    Request::new(request_code::CREATE_TOPIC).field("topic", topic).field("defaultTopic", "TBW102");
                let request = request.field("readQueueNums", QUEUES_PER_TOPIC).field("perm", READ_WRITE);
                let request = request.field("writeQueueNums", QUEUES_PER_TOPIC).field("order", false);
                self.send_checked_request(request.field("topicFilterType", "SINGLE_TAG"), deadline).await.map(drop)
            }
            _ => Err(self.convert_error(&existing)),
        };
        created.map_err(|error| {
            error.with_context(format_args!("cannot create topic {topic} (`mqadmin updateTopic` can)"))
        })
    }

    async fn create_group(&self, group: &str, deadline: CallDeadline) -> Result<()> {
        let request =
            Request::new(request_code::CREATE_GROUP).body(serde_json::json!({ "groupName": group }).to_string());
        let context = format!("cannot create consumer group {group} (`mqadmin updateSubGroup` can)");
        self.send_checked_request(request, deadline).await.map(drop).map_err(|error| error.with_context(context))
    }

    pub(super) fn convert_error(&self, response: &Response) -> Error {
        let message = format!("{} responded: {}", self.endpoint.peer, response.format_remark());
        match response.code {
            response_code::UNSUPPORTED_REQUEST => Error::unsupported(format_args!(
                "{message}; this address is a RocketMQ proxy or another server that is not a broker, so put the name \
                 server's address in the URL"
            )),
            response_code::SYSTEM_ERROR if response.remark().contains("timerWheelEnable") => {
                self.build_wheel_disabled_error()
            }
            response_code::NO_PERMISSION if response.remark().starts_with("subscription group no permission") => {
                Error::access_denied(format_args!("{message}; set consumeEnable=true on the group"))
            }
            // With "forbidden" it is not the ACL, but an operator who has closed the broker or topic for a while.
            response_code::NO_PERMISSION if !response.remark().contains("forbidden") => {
                Error::access_denied(format_args!("{message}; check the login and its permissions"))
            }
            response_code::NO_PERMISSION => Error::unavailable(format_args!(
                "{message}; check the topic's `perm` and the broker's brokerPermission"
            )),
            response_code::ILLEGAL_MESSAGE => Error::unsupported(message),
            _ => Error::unavailable(message),
        }
    }

    fn build_wheel_disabled_error(&self) -> Error {
        let peer = &self.endpoint.peer;
        Error::unsupported(format_args!("{peer} has its timer wheel off; set timerWheelEnable=true and restart it"))
    }

    pub(super) fn build_malformed_error(&self) -> Error {
        Error::unavailable(format_args!("{} sent a malformed response", self.endpoint.peer))
    }
}

pub(super) fn build_send_request(topic: &str, may_create: bool, message: &OutgoingMessage, delay: Delay) -> Request {
    // With `autoCreateTopicEnable`, the broker copies a missing topic from the template, unless that is missing too.
    let template = if may_create { "TBW102" } else { topic };
    // In order: producer group, topic, template topic and its queues, queue (any), flags, time, user flag.
    let request = Request::new(request_code::SEND).field("a", "expiry").field("b", topic).field("c", template);
    let request = request.field("d", QUEUES_PER_TOPIC).field("e", ANY_QUEUE).field("f", message.compression);
    let request = request.field("g", Millis::floor(SystemTime::now()).0).field("h", 0);
    request.field("i", message.format_properties(delay)).body(message.body.clone())
}

/// Whether a failed send may have reached the log anyway.
fn may_be_stored(response: &Response) -> bool {
    let remark = response.remark();
    match response.code {
        response_code::FLUSH_TIMEOUT | response_code::NO_REPLICA | response_code::REPLICA_TIMEOUT => true,
        response_code::SYSTEM_ERROR => !remark.contains("flow control") && !remark.contains("timerWheelEnable"),
        _ => false,
    }
}

impl PopResponse {
    fn from_response(response: &Response) -> Result<Self, Malformed> {
        let with_receipt = |message| Receipt::new(&message, response).map(|receipt| (message, receipt));
        let messages =
            StoredMessage::decode_all(&response.body)?.into_iter().map(with_receipt).collect::<Result<_, _>>()?;
        Ok(Self { messages, has_more: response.parse_number_field("restNum").is_ok_and(|rest| rest > 0) })
    }
}
