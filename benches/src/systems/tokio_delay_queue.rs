//! tokio-util's `DelayQueue` and a map from key to entry, under one lock.
//!
//! Written to be fast: a key is allocated once for both, a batch takes the lock once, and handlers are called in the
//! delivery loop, with no task, lease or retry.

use std::collections::HashMap;
use std::future::poll_fn;
use std::hint::black_box;
use std::sync::Arc;
use std::task::{Context, Poll};

use anyhow::Result;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::time::{DelayQueue, delay_queue};

use super::{Handler, SystemCapabilities, TimerSystem, to_instant};
use crate::Order;

const DELIVERY_BATCH_SIZE: usize = 256;

#[derive(Default)]
pub struct TokioDelayQueue(Mutex<Timers>);

#[derive(Default)]
struct Timers {
    queue: DelayQueue<(Arc<str>, Bytes)>,
    entries: HashMap<Arc<str>, delay_queue::Key>,
}

impl Timers {
    fn insert(&mut self, key: Arc<str>, order: Order) {
        let entry = self.queue.insert_at((key.clone(), order.payload), to_instant(order.deadline));
        if let Some(replaced) = self.entries.insert(key, entry) {
            self.queue.remove(&replaced);
        }
    }

    /// An empty queue keeps the waker too, and uses it at the next insert.
    fn poll_due(&mut self, context: &mut Context, due: &mut Vec<(Arc<str>, Bytes)>) -> Poll<()> {
        while due.len() < DELIVERY_BATCH_SIZE
            && let Poll::Ready(Some(expired)) = self.queue.poll_expired(context)
        {
            let (key, payload) = expired.into_inner();
            self.entries.remove(&key);
            due.push((key, payload));
        }
        if due.is_empty() { Poll::Pending } else { Poll::Ready(()) }
    }
}

impl TimerSystem for TokioDelayQueue {
    fn capabilities(&self) -> SystemCapabilities {
        SystemCapabilities::IN_PROCESS
    }

    async fn open_second_queue(&self) -> Result<Self> {
        Ok(Self::default())
    }

    async fn schedule(&self, order: Order) -> Result<()> {
        let key = order.key.as_str().into();
        self.0.lock().insert(key, order);
        Ok(())
    }

    async fn schedule_many(&self, orders: impl Iterator<Item = Order> + Send) -> Result<()> {
        let mut timers = self.0.lock();
        orders.for_each(|order| timers.insert(order.key.as_str().into(), order));
        Ok(())
    }

    async fn cancel(&self, key: &str) -> Result<bool> {
        let mut timers = self.0.lock();
        let removed = timers.entries.remove(key).map(|entry| timers.queue.remove(&entry));
        drop(timers);
        Ok(removed.is_some())
    }

    async fn postpone_timer(&self, order: Order) -> Result<()> {
        let Timers { queue, entries } = &mut *self.0.lock();
        let entry = entries.get(order.key.as_str()).ok_or_else(|| anyhow::anyhow!("no timer to postpone"))?;
        queue.reset_at(entry, to_instant(order.deadline));
        Ok(())
    }

    async fn count_unfinished(&self) -> Result<u64> {
        Ok(self.0.lock().queue.len() as u64)
    }

    async fn run_worker(&self, handler: Handler, stop: CancellationToken) -> Result<()> {
        let deliver = async {
            let mut due = Vec::with_capacity(DELIVERY_BATCH_SIZE);
            loop {
                poll_fn(|context| self.0.lock().poll_due(context, &mut due)).await;
                for (key, payload) in due.drain(..) {
                    handler.notify_start(&key);
                    black_box(payload);
                }
                tokio::task::coop::consume_budget().await;
            }
        };
        stop.run_until_cancelled(deliver).await;
        Ok(())
    }
}
