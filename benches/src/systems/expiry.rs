//! This library as an application uses it: `connect`, `Arc<dyn ExpiryScheduler>`, and a `Worker` with its defaults.

use std::sync::Arc;

use anyhow::{Result, ensure};
use expiry::{Cancelled, Expired, ExpiryScheduler, Rescheduled, Timer, Worker};
use tokio_util::sync::CancellationToken;

use super::{Handler, SystemCapabilities, TimerSystem};
use crate::Order;

pub struct Expiry(Arc<dyn ExpiryScheduler>);

impl Expiry {
    pub async fn connect(url: &str) -> Result<Self> {
        Ok(Self(expiry::connect(url).await?))
    }
}

impl TimerSystem for Expiry {
    fn capabilities(&self) -> SystemCapabilities {
        let capabilities = self.0.capabilities();
        SystemCapabilities { shared: capabilities.shared, keyed: capabilities.keyed, verdicts: capabilities.verdicts }
    }

    async fn open_second_queue(&self) -> Result<Self> {
        // Clean-up finds it by the first queue's name.
        Ok(Self(self.0.queue(&format!("{}_neighbour", self.0.queue_name())).await?))
    }

    async fn schedule(&self, order: Order) -> Result<()> {
        self.0.schedule(order.into()).await?;
        Ok(())
    }

    async fn schedule_many(&self, orders: impl Iterator<Item = Order> + Send) -> Result<()> {
        self.0.schedule_many(orders.map(Timer::from).collect()).await?;
        Ok(())
    }

    async fn cancel(&self, key: &str) -> Result<bool> {
        Ok(matches!(self.0.cancel(key).await?, Cancelled::Prevented | Cancelled::Recorded))
    }

    async fn postpone_timer(&self, order: Order) -> Result<()> {
        let outcome = self.0.reschedule(&order.key, order.deadline.into()).await?;
        ensure!(
            matches!(outcome, Rescheduled::Moved | Rescheduled::Recorded),
            "reschedule returned {outcome:?}; expected Moved or Recorded"
        );
        Ok(())
    }

    async fn count_unfinished(&self) -> Result<u64> {
        let stats = self.0.stats().await?;
        Ok(stats.pending + stats.running + stats.dead)
    }

    async fn run_worker(&self, handler: Handler, stop: CancellationToken) -> Result<()> {
        let handle = move |expired: Expired| async move {
            handler.notify_start(&expired.key);
            if let Some(wait) = handler.wait {
                // Boxed, so that the handler that does nothing stays as small as a user's would be.
                Box::pin(tokio::time::sleep(wait)).await;
            }
            Ok(())
        };
        Worker::new(self.0.clone()).shutdown_on(stop.cancelled_owned()).run(handle).await?;
        Ok(())
    }
}
