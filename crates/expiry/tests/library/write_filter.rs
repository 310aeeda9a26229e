//! A scheduler whose writes fail or panic selectively.

use std::sync::Arc;

use async_trait::async_trait;
use expiry::{Capabilities, Error, ExpiryScheduler, Result};
use expiry_core::backend::{CallDeadline, Operation, Proxy, QueueHandle, Write, WriteResult, create_proxy_handle};
use expiry_core::{Settled, Settlement};

#[derive(Debug)]
struct WriteFilter {
    target: QueueHandle,
    check_write: fn(&Write) -> Result<()>,
}

/// Wraps `inner`, and forwards only the writes and settlements for which `check_write` succeeds.
pub fn filter_writes(
    inner: &Arc<dyn ExpiryScheduler>,
    check_write: fn(&Write) -> Result<()>,
) -> Arc<dyn ExpiryScheduler> {
    let target = inner.backend().clone();
    Arc::new(create_proxy_handle(WriteFilter { target, check_write }, inner.backend().options().clone()))
}

#[async_trait]
impl Proxy for WriteFilter {
    fn target(&self) -> Option<&QueueHandle> {
        Some(&self.target)
    }

    fn capabilities(&self) -> Capabilities {
        self.target.capabilities()
    }

    async fn resolve_target(&self, _: Operation, _: CallDeadline) -> Result<&QueueHandle> {
        Ok(&self.target)
    }

    async fn open_queue(&self, name: &str) -> Result<Self> {
        Ok(Self { target: self.target.open_queue(name).await?, ..*self })
    }

    async fn forward_writes(
        &self,
        target: &QueueHandle,
        writes: Vec<Write>,
        deadline: CallDeadline,
    ) -> Vec<Result<WriteResult>> {
        let mut results = Vec::new();
        for write in writes {
            match (self.check_write)(&write) {
                Ok(()) => results.extend(target.send_writes(vec![write], deadline).await),
                Err(error) => results.push(Err::<_, Error>(error)),
            }
        }
        results
    }

    async fn forward_settlements(
        &self,
        target: &QueueHandle,
        settlements: Vec<Settlement>,
    ) -> Result<Vec<Result<Settled>>> {
        settlements.iter().try_for_each(|settlement| (self.check_write)(&settlement.clone().into()))?;
        target.settle_claims(settlements).await
    }
}
