//! A popped message, which the broker redelivers unless it is acknowledged.

use std::sync::Arc;
use std::time::Duration;

use expiry_core::backend::CallDeadline;
use expiry_core::{Error, ErrorKind, Result};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::queue::{OutboundMessage, Queue};
use crate::remoting::{Broker, Receipt};

/// For this long after the invisible time, an acknowledgement can still precede the redelivery.
const ACK_GRACE_PERIOD: Duration = Duration::from_secs(1);
const MAX_CONCURRENT_SENDS: usize = 256;

pub struct Delivery {
    broker: Arc<Broker>,
    /// A lower bound, measured from the start of the request that set it.
    invisible_until: Mutex<Instant>,
    /// Locked during a renewal, because that invalidates the receipt.
    ack_state: tokio::sync::Mutex<AckState>,
}

struct AckState {
    receipt: Receipt,
    /// The successor, if any, is stored, and only the acknowledgement remains.
    is_ready_for_ack: bool,
    /// The successor may be stored, so it is not sent again. If it is not stored, the broker's redelivery replaces it.
    unknown_outcome: Option<Error>,
}

impl Delivery {
    pub fn new(broker: Arc<Broker>, receipt: Receipt, invisible_until: Instant) -> Arc<Self> {
        let ack_state = AckState { receipt, is_ready_for_ack: false, unknown_outcome: None }.into();
        Arc::new(Self { broker, invisible_until: invisible_until.into(), ack_state })
    }

    pub fn broker(&self) -> &Arc<Broker> {
        &self.broker
    }

    pub fn invisible_until(&self) -> Instant {
        *self.invisible_until.lock()
    }

    /// Whether the broker may redeliver the message, so that it must not be claimed.
    pub fn is_visible(&self, now: Instant) -> bool {
        now > self.invisible_until()
    }

    /// Whether it is too late for an acknowledgement.
    pub fn is_stale(&self, now: Instant) -> bool {
        now > self.invisible_until() + ACK_GRACE_PERIOD
    }

    pub fn has_request_in_flight(&self) -> bool {
        self.ack_state.try_lock().is_err()
    }

    /// Makes the message invisible for `invisible_time` from now.
    pub async fn change_invisible_time(
        &self,
        queue: &Queue,
        invisible_time: Duration,
        deadline: CallDeadline,
    ) -> Result<()> {
        let mut state = self.ack_state.lock().await;
        if !state.is_ready_for_ack {
            let (requested_at, topic, group) = (Instant::now(), &queue.topic.spec.name, &queue.context.group);
            state.receipt =
                self.broker.change_invisible_time(topic, group, state.receipt, invisible_time, deadline).await?;
            *self.invisible_until.lock() = requested_at + invisible_time;
        }
        Ok(())
    }

    /// Stores `successor` at most once, and returns the final receipt.
    async fn prepare_ack(
        &self,
        queue: &Queue,
        successor: Option<&OutboundMessage>,
        deadline: CallDeadline,
    ) -> Result<Receipt> {
        let mut state = self.ack_state.lock().await;
        if let Some(message) = successor.filter(|_| !state.is_ready_for_ack) {
            state.unknown_outcome.clone().map_or(Ok(()), Err)?;
            let result = Box::pin(queue.send_message(message, deadline)).await;
            state.unknown_outcome = result.clone().err().filter(|error| error.kind() == ErrorKind::OutcomeUnknown);
            result?;
        }
        state.is_ready_for_ack = true;
        Ok(state.receipt)
    }
}

/// A delivery to acknowledge, and the message that replaces it.
pub struct PendingAck {
    pub delivery: Arc<Delivery>,
    pub successor: Option<OutboundMessage>,
}

/// Stores each successor and only then acknowledges its delivery, so that a crash repeats a timer and never loses it.
///
/// Each broker's deliveries are processed independently, so that a frozen broker delays only its own.
pub async fn complete_deliveries(queue: &Queue, acks: &[PendingAck], deadline: CallDeadline) -> Vec<Result<()>> {
    let mut batches: Vec<(&Arc<Broker>, Vec<usize>)> = Vec::new();
    for (index, ack) in acks.iter().enumerate() {
        match batches.iter_mut().find(|(broker, _)| Arc::ptr_eq(broker, ack.delivery.broker())) {
            Some((_, indexes)) => indexes.push(index),
            None => batches.push((ack.delivery.broker(), vec![index])),
        }
    }
    let requests: Vec<_> =
        batches.iter().map(|(broker, indexes)| complete_batch(queue, broker, acks, indexes, deadline)).collect();
    let mut results = vec![Ok(()); acks.len()];
    for ((_, indexes), batch_results) in batches.iter().zip(join_all(requests).await) {
        for (index, result) in indexes.iter().zip(batch_results) {
            results[*index] = result;
        }
    }
    results
}

/// Completes the elements of `acks` at `indexes`, which were all popped from `broker`.
async fn complete_batch(
    queue: &Queue,
    broker: &Broker,
    acks: &[PendingAck],
    indexes: &[usize],
    deadline: CallDeadline,
) -> Vec<Result<()>> {
    let send_deadline = deadline.shorten_for_step();
    let prepare_ack = |position: usize| {
        let ack = &acks[indexes[position]];
        ack.delivery.prepare_ack(queue, ack.successor.as_ref(), send_deadline)
    };
    let mut prepared = Vec::with_capacity(indexes.len());
    if indexes.iter().any(|index| acks[*index].successor.is_some()) {
        prepared = stream::iter(0..indexes.len()).map(prepare_ack).buffered(MAX_CONCURRENT_SENDS).collect().await;
    } else {
        for position in 0..indexes.len() {
            prepared.push(prepare_ack(position).await);
        }
    }

    let receipts: Vec<Receipt> = prepared.iter().flatten().copied().collect();
    let ack_result =
        broker.acknowledge_messages(&queue.topic.spec.name, &queue.context.group, &receipts, deadline).await;
    let convert_result = |(prepared, index): (Result<Receipt>, &usize)| match prepared.map(|_| ack_result.clone())? {
        // `Unavailable` would mean that nothing was written.
        Err(error) if acks[*index].successor.is_some() => Err(error
            .with_context("the next message is stored, but this one may be redelivered")
            .into_outcome_unknown()),
        result => result,
    };
    prepared.into_iter().zip(indexes).map(convert_result).collect()
}

/// [`complete_deliveries`] for messages that no caller awaits. The broker redelivers those that fail.
pub async fn forward_messages(queue: Arc<Queue>, acks: Vec<PendingAck>) {
    let results = complete_deliveries(&queue, &acks, queue.create_deadline()).await;
    let mut errors = results.into_iter().filter_map(Result::err);
    if let Some(error) = errors.next() {
        let count = errors.count() + 1;
        tracing::warn!(queue = queue.name, count, %error, "could not forward messages; RocketMQ will redeliver them");
    }
}
