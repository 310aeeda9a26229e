//! The implementation of [`Backend`].

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use expiry_core::backend::transition::{Op, apply_op};
use expiry_core::backend::{Backend, CallDeadline, Write, WriteResult, async_trait};
use expiry_core::{
    Capabilities, Capability, ClaimRequest, Claims, Error, ErrorKind, Finding, Result, Scheduled, Settled, Settlement,
};
use futures_util::{StreamExt, stream};

use crate::consumer::{Consumer, POLL_TIMEOUT};
use crate::diagnose::diagnose_queue;
use crate::queue::{ConnectionContext, OutboundMessage, Queue};

const MAX_CONCURRENT_SENDS: usize = 256;

pub fn build_capabilities(is_durable: bool) -> Capabilities {
    Capabilities::with_all_flags(POLL_TIMEOUT)
        .with_flag(Capability::Durable, is_durable)
        .with_flag(Capability::Keyed, false)
        .with_flag(Capability::WriteResults, false)
}

/// One queue and its consumer.
pub struct OpenQueue {
    queue: Arc<Queue>,
    consumer: Consumer,
}

impl OpenQueue {
    pub async fn open(context: &ConnectionContext, name: &str, deadline: CallDeadline) -> Result<Self> {
        let queue = Queue::open(context.clone(), name, deadline).await?;
        Ok(Self { consumer: Consumer::new(queue.clone()), queue })
    }

    async fn write_timer(&self, write: Write, now: SystemTime, deadline: CallDeadline) -> Result<WriteResult> {
        match write {
            Write { key, op: op @ Op::Schedule { keep_existing: false, .. } } => {
                let mut slot = None;
                apply_op(&mut slot, op, || now);
                let message = OutboundMessage::from_record(key, slot.expect("a schedule creates a record"), None);
                self.queue.send_message(&message, deadline).await?;
                Ok(WriteResult::Scheduled(Scheduled::Recorded))
            }
            Write { key, op: Op::Settle(token, outcome) } => {
                let settle = self.consumer.settle_claims(vec![Settlement { key, token, outcome }], deadline);
                Box::pin(settle).await.remove(0).map(WriteResult::Settled)
            }
            Write { op, .. } => Err(Error::unsupported(format_args!("RocketMQ cannot look up a timer for {op:?}"))),
        }
    }
}

#[async_trait]
impl Backend for ConnectionContext {
    type Queue = OpenQueue;

    fn capabilities(&self, open: &OpenQueue) -> Capabilities {
        let brokers: Vec<_> = open.queue.topic.get_readable_brokers().iter().map(|broker| broker.settings()).collect();
        build_capabilities(
            brokers.iter().any(|settings| settings.is_known) && brokers.iter().all(|settings| settings.is_durable()),
        )
    }

    fn has_own_read_timeout(&self) -> bool {
        true
    }

    async fn open_queue(&self, _parent: &OpenQueue, name: &str, deadline: CallDeadline) -> Result<OpenQueue> {
        OpenQueue::open(self, name, deadline).await
    }

    /// Each batch of releases has its own timeout, because a timer that is not released can consume an attempt.
    async fn close_queue(&self, open: &OpenQueue, _deadline: CallDeadline) {
        open.consumer.close().await;
    }

    async fn write_timers(
        &self,
        open: &OpenQueue,
        mut writes: Vec<Write>,
        deadline: CallDeadline,
    ) -> Vec<Result<WriteResult>> {
        let now = SystemTime::now();
        if writes.len() == 1 {
            return vec![open.write_timer(writes.remove(0), now, deadline).await];
        }
        // In an outage the remaining timers fail immediately, instead of each after its own `timeout`.
        let outage = &OnceLock::new();
        let write_timer = |write| async move {
            if let Some(error) = outage.get() {
                return Err(Error::clone(error));
            }
            let deadline = deadline.renew_for_next_part();
            open.write_timer(write, now, deadline).await.inspect_err(|error| {
                if error.kind() == ErrorKind::Unavailable && deadline.remaining_time().is_zero() {
                    outage.get_or_init(|| error.with_context("not sent"));
                }
            })
        };
        stream::iter(writes).map(write_timer).buffered(MAX_CONCURRENT_SENDS).collect().await
    }

    async fn wait_until_due(&self, open: &OpenQueue) -> Result<()> {
        open.consumer.wait_until_due().await
    }

    async fn claim_timers(&self, open: &OpenQueue, request: ClaimRequest, deadline: CallDeadline) -> Result<Claims> {
        open.consumer.claim_timers(request, deadline).await
    }

    async fn settle_claims(
        &self,
        open: &OpenQueue,
        settlements: Vec<Settlement>,
        deadline: CallDeadline,
    ) -> Vec<Result<Settled>> {
        open.consumer.settle_claims(settlements, deadline).await
    }

    fn stop_consuming(&self, open: &OpenQueue) {
        open.consumer.stop_consuming();
    }

    async fn diagnose_queue(&self, open: &OpenQueue, deadline: CallDeadline) -> Result<Vec<Finding>> {
        Ok(diagnose_queue(&open.queue, deadline).await)
    }
}

impl fmt::Debug for OpenQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (queue, group) = (&self.queue.name, &self.queue.context.group);
        f.debug_struct("RocketMqScheduler").field("queue", queue).field("group", group).finish_non_exhaustive()
    }
}
