//! A spawned task per timer, and a map from key to abort handle.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hint::black_box;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use parking_lot::Mutex;

use tokio::task::{self, AbortHandle};
use tokio::time::sleep_until;
use tokio_util::sync::CancellationToken;

use super::{Handler, SystemCapabilities, TimerSystem, to_instant};
use crate::Order;

#[derive(Default)]
pub struct TokioSleep {
    tasks: Mutex<HashMap<Arc<str>, AbortHandle>>,
    handler: OnceLock<Handler>,
}

impl TokioSleep {
    fn spawn_timer_task(&'static self, order: Order) {
        let (key, deadline, payload) = (Arc::<str>::from(&*order.key), to_instant(order.deadline), order.payload);
        let own_key = key.clone();
        // Spawned under the lock, or a task that is already due could look for its entry too soon.
        let mut tasks = self.tasks.lock();
        let task = tokio::spawn(async move {
            sleep_until(deadline).await;
            self.fire_timer(own_key);
            black_box(payload);
        });
        if let Some(replaced) = tasks.insert(key, task.abort_handle()) {
            replaced.abort();
        }
    }

    fn fire_timer(&self, key: Arc<str>) {
        // An abort can come too late to stop the task, so the task fires only if it is still in the map.
        let key = match self.tasks.lock().entry(key) {
            Entry::Occupied(entry) if entry.get().id() == task::id() => entry.remove_entry().0,
            _ => return,
        };
        if let Some(handler) = self.handler.get() {
            handler.notify_start(&key);
        }
    }
}

impl TimerSystem for TokioSleep {
    fn capabilities(&self) -> SystemCapabilities {
        SystemCapabilities::IN_PROCESS
    }

    async fn open_second_queue(&self) -> Result<Self> {
        Ok(Self::default())
    }

    async fn schedule(&'static self, order: Order) -> Result<()> {
        self.spawn_timer_task(order);
        Ok(())
    }

    async fn schedule_many(&'static self, orders: impl Iterator<Item = Order> + Send) -> Result<()> {
        orders.for_each(|order| self.spawn_timer_task(order));
        Ok(())
    }

    async fn cancel(&self, key: &str) -> Result<bool> {
        let task = self.tasks.lock().remove(key);
        Ok(task.inspect(AbortHandle::abort).is_some())
    }

    async fn count_unfinished(&self) -> Result<u64> {
        Ok(self.tasks.lock().len() as u64)
    }

    async fn run_worker(&self, handler: Handler, stop: CancellationToken) -> Result<()> {
        anyhow::ensure!(self.handler.set(handler).is_ok(), "the handler is already set");
        stop.cancelled().await;
        Ok(())
    }
}
