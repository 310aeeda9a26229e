//! One queue's two topics, and what is written to them.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use compact_str::CompactString;
use expiry_core::backend::CallDeadline;
use expiry_core::backend::transition::{Phase, Record};
use expiry_core::{Key, Result};
use tokio::sync::OnceCell;

use crate::delay_policy::DelayPolicy;
use crate::envelope::Envelope;
use crate::remoting::{Cluster, Delay, IfMissing, OutgoingMessage, Topic, TopicSpec};

/// The shortest delay of [`OutboundMessage::Deferred`].
pub const DEFERRAL_DELAY: Duration = Duration::from_secs(1);

/// What the queues opened from one scheduler share.
#[derive(Clone)]
pub struct ConnectionContext {
    pub cluster: Arc<Cluster>,
    pub group: String,
    pub delay_policy: DelayPolicy,
    /// The maximum number of prefetched timers for one queue.
    pub hold: usize,
    /// Whether a queue's missing topic is created. The group and the dead topic of an existing queue always are.
    pub create: bool,
}

pub struct Queue {
    pub name: String,
    pub context: ConnectionContext,
    pub topic: Arc<Topic>,
    /// Most queues never need it.
    dead: OnceCell<Arc<Topic>>,
}

/// A message to send to the queue's topic or to its dead topic.
pub enum OutboundMessage {
    Timer(Envelope),
    /// A timer within the prefetch window that must not return for [`DEFERRAL_DELAY`].
    Deferred(Envelope),
    Dead(OutgoingMessage),
}

impl OutboundMessage {
    /// The message that stores `record`, which is pending or dead. `group` is [`Envelope::group`].
    pub fn from_record(key: Key, record: Record, group: Option<CompactString>) -> Self {
        let is_dead = record.phase == Phase::Dead;
        let timer = Envelope::from_record(key, record, group);
        if is_dead { Self::Dead(timer.encode_dead()) } else { Self::Timer(timer) }
    }
}

impl Queue {
    pub async fn open(context: ConnectionContext, name: &str, deadline: CallDeadline) -> Result<Arc<Self>> {
        let if_missing =
            if context.create { IfMissing::Create } else { IfMissing::Fail { queue_name: name.to_owned() } };
        let spec = TopicSpec { name: format!("expiry-{name}"), if_missing };
        let topic = Topic::open(context.cluster.clone(), spec, deadline).await?;
        Ok(Arc::new(Self { name: name.to_owned(), context, topic, dead: OnceCell::new() }))
    }

    /// The deadline of a background request that starts now.
    pub fn create_deadline(&self) -> CallDeadline {
        self.context.cluster.connector.create_deadline()
    }

    pub async fn send_message(&self, message: &OutboundMessage, deadline: CallDeadline) -> Result<()> {
        match message {
            OutboundMessage::Timer(timer) => {
                let next_hop = |broker: &_| {
                    self.context.delay_policy.compute_next_delay(timer.due.duration_since(SystemTime::now()), broker)
                };
                self.topic.send(&timer.encode(), next_hop, deadline).await
            }
            OutboundMessage::Deferred(timer) => {
                Box::pin(self.topic.send(&timer.encode(), |_| Delay::Timer(DEFERRAL_DELAY), deadline)).await
            }
            OutboundMessage::Dead(message) => Box::pin(self.send_dead_letter(message, deadline)).await,
        }
    }

    pub fn format_dead_topic_name(&self) -> String {
        // The underscore keeps this apart from the topic of any queue, one named `dead-…` included.
        format!("expiry_dead-{}", self.name)
    }

    async fn send_dead_letter(&self, message: &OutgoingMessage, deadline: CallDeadline) -> Result<()> {
        let name = self.format_dead_topic_name();
        let spec = TopicSpec { name: name.clone(), if_missing: IfMissing::Create };
        let open = self.dead.get_or_try_init(|| Topic::open(self.context.cluster.clone(), spec, deadline));
        let topic = deadline.limit_before_send(format!("RocketMQ topic {name}"), open).await?;
        topic.send(message, |_| Delay::None, deadline).await
    }
}
