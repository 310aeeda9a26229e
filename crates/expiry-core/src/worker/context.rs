use std::sync::Arc;

use parking_lot::Mutex;

use super::active_leases::ActiveLeases;
use super::claim_buffer::ClaimBuffer;
use super::reporter::{DeadHook, Reporter, Summary};
use super::settings::{Settings, Until};
use crate::backend::QueueHandle;
use crate::{Error, Result};

/// What a worker's tasks share.
pub(super) struct WorkerContext {
    /// Never empty, and all on one backend. A `queue_index` is an index into this and into `reporters`.
    pub queues: Arc<[QueueHandle]>,
    pub reporters: Vec<Reporter>,
    pub summary: Arc<Mutex<Summary>>,
    pub settings: Settings,
    pub until: Until,
    pub buffer: ClaimBuffer,
    /// One for each handler slot.
    pub slot_leases: Vec<Arc<ActiveLeases>>,
}

impl WorkerContext {
    pub fn new(queues: Vec<QueueHandle>, settings: Settings, until: Until, on_dead: Option<DeadHook>) -> Result<Self> {
        let queue_names: Arc<[String]> = queues.iter().map(|queue| queue.options().queue.clone()).collect();
        if let Some(index) = queues.iter().position(|queue| !queue.shares_backend_with(&queues[0])) {
            return Err(Error::invalid_input(format_args!(
                "queue {:?} is on other connections than queue {:?}; open it with `queue(name)`",
                queue_names[index], queue_names[0]
            )));
        }
        let summary = Arc::<Mutex<Summary>>::default();
        Ok(Self {
            queues: queues.into(),
            reporters: queue_names.iter().map(|name| Reporter::new(name, on_dead.clone(), summary.clone())).collect(),
            summary,
            settings,
            until,
            buffer: ClaimBuffer::new(settings),
            slot_leases: (0..settings.concurrency).map(|_| Arc::new(ActiveLeases::new(queue_names.clone()))).collect(),
        })
    }
}
