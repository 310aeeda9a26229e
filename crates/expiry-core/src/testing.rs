//! Tools for an application's own tests.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;

pub use crate::backend::Operation;
use crate::backend::{CallDeadline, Proxy, QueueHandle, create_proxy_handle};
pub use crate::clock::set_paused_clock;
use crate::{Capabilities, Error, ExpiryScheduler, Result};

/// Each operation's error, and how many more calls return it.
type InjectedErrors = Mutex<HashMap<Operation, (Error, u64)>>;

/// A scheduler that returns chosen errors, and passes every other call to another scheduler.
///
/// A call that fails does not reach that scheduler. Queues opened from this one share its errors. Close
/// this scheduler rather than the inner one, which does not know of this one's workers.
#[derive(Debug)]
pub struct FailingScheduler {
    handle: QueueHandle,
    errors: Arc<InjectedErrors>,
}

impl FailingScheduler {
    /// Wraps `inner`, with no error set.
    pub fn new(inner: Arc<dyn ExpiryScheduler>) -> Arc<Self> {
        let (target, errors) = (inner.backend().clone(), Arc::<InjectedErrors>::default());
        let options = target.options().clone();
        Arc::new(Self {
            handle: create_proxy_handle(ErrorInjector { target, errors: errors.clone() }, options),
            errors,
        })
    }

    /// Makes the next call of this kind return `error`.
    pub fn fail_once(&self, operation: Operation, error: Error) {
        self.errors.lock().insert(operation, (error, 1));
    }

    /// Makes every call of this kind return `error`, until [`clear_errors`](Self::clear_errors).
    pub fn fail_always(&self, operation: Operation, error: Error) {
        self.errors.lock().insert(operation, (error, u64::MAX));
    }

    /// Lets every call pass again.
    pub fn clear_errors(&self) {
        self.errors.lock().clear();
    }
}

impl ExpiryScheduler for FailingScheduler {
    fn backend(&self) -> &QueueHandle {
        &self.handle
    }
}

#[derive(Debug)]
struct ErrorInjector {
    target: QueueHandle,
    errors: Arc<InjectedErrors>,
}

#[async_trait]
impl Proxy for ErrorInjector {
    fn target(&self) -> Option<&QueueHandle> {
        Some(&self.target)
    }

    fn capabilities(&self) -> Capabilities {
        self.target.capabilities()
    }

    async fn resolve_target(&self, operation: Operation, _: CallDeadline) -> Result<&QueueHandle> {
        match self.errors.lock().get_mut(&operation) {
            Some((error, remaining_count @ 1..)) => {
                *remaining_count -= 1;
                Err(error.clone())
            }
            _ => Ok(&self.target),
        }
    }

    async fn open_queue(&self, name: &str) -> Result<Self> {
        Ok(Self { target: self.target.open_queue(name).await?, errors: self.errors.clone() })
    }
}
