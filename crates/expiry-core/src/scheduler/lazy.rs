//! A scheduler that connects at its first call.

use std::fmt;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;

use super::ExpiryScheduler;
use crate::backend::{CallDeadline, CommonOptions, Operation, Proxy, QueueHandle, create_proxy_handle};
use crate::{Capabilities, Error, Result};

type Connect = dyn Fn() -> BoxFuture<'static, Result<Arc<dyn ExpiryScheduler>>> + Send + Sync;

/// Creates a scheduler whose calls each run `connect`, until that succeeds. Until then it reports `capabilities`.
pub fn create_lazy_scheduler<F>(
    options: CommonOptions,
    capabilities: Capabilities,
    connect: impl Fn() -> F + Send + Sync + 'static,
) -> Arc<dyn ExpiryScheduler>
where
    F: Future<Output = Result<Arc<dyn ExpiryScheduler>>> + Send + 'static,
{
    let connection = LazyConnection { connect: Box::new(move || Box::pin(connect())), attempt: OpenAttempt::default() };
    Arc::new(create_proxy_handle(LazyQueue::new(&options.queue, capabilities, Arc::new(connection)), options))
}

/// The latest attempt to open a handle. It runs in a task, so that it can outlast the calls that wait for it.
#[derive(Default)]
struct OpenAttempt(Mutex<Option<Shared<BoxFuture<'static, Result<QueueHandle>>>>>);

impl OpenAttempt {
    /// Returns the latest attempt, or starts `open` if there is none or it has failed.
    fn join_or_start(
        &self,
        open: impl Future<Output = Result<QueueHandle>> + Send + 'static,
    ) -> impl Future<Output = Result<QueueHandle>> {
        let mut latest = self.0.lock();
        latest.take_if(|attempt| matches!(attempt.peek(), Some(Err(_))));
        let start_attempt = || {
            let attempt = open.boxed().shared();
            tokio::spawn(attempt.clone());
            attempt
        };
        latest.get_or_insert_with(start_attempt).clone()
    }

    fn take_handle(&self) -> Option<QueueHandle> {
        self.0.lock().take()?.peek()?.clone().ok()
    }
}

/// Shared by a lazy scheduler and the queues opened from it.
struct LazyConnection {
    connect: Box<Connect>,
    /// Its handle serves no calls, so that any queue can open after any other has closed.
    attempt: OpenAttempt,
}

struct LazyQueue {
    name: String,
    capabilities: Capabilities,
    /// `None` once this queue is closed.
    connection: Mutex<Option<Arc<LazyConnection>>>,
    attempt: OpenAttempt,
    target: OnceLock<QueueHandle>,
}

impl LazyQueue {
    fn new(name: &str, capabilities: Capabilities, connection: Arc<LazyConnection>) -> Self {
        let (name, connection) = (name.to_owned(), Mutex::new(Some(connection)));
        Self { name, capabilities, connection, attempt: OpenAttempt::default(), target: OnceLock::new() }
    }

    fn clone_connection(&self) -> Result<Arc<LazyConnection>> {
        self.connection.lock().clone().ok_or_else(Error::closed)
    }
}

async fn open_target(connection: Arc<LazyConnection>, name: String) -> Result<QueueHandle> {
    let shared_connection = connection.clone();
    let connect = async move { Ok((shared_connection.connect)().await?.backend().clone()) };
    connection.attempt.join_or_start(connect).await?.open_queue(&name).await
}

#[async_trait]
impl Proxy for LazyQueue {
    fn target(&self) -> Option<&QueueHandle> {
        self.target.get()
    }

    fn capabilities(&self) -> Capabilities {
        self.target().map_or(self.capabilities, QueueHandle::capabilities)
    }

    async fn resolve_target(&self, _: Operation, deadline: CallDeadline) -> Result<&QueueHandle> {
        if let Some(target) = self.target() {
            return Ok(target);
        }
        let attempt = self.attempt.join_or_start(open_target(self.clone_connection()?, self.name.clone()));
        let target = deadline.limit_before_send("a connection", attempt).await?;
        Ok(self.target.get_or_init(|| target))
    }

    async fn open_queue(&self, name: &str) -> Result<Self> {
        Ok(Self::new(name, self.capabilities, self.clone_connection()?))
    }

    async fn release_resources(&self) {
        let connection = self.connection.lock().take().and_then(Arc::into_inner);
        let root_handle = connection.and_then(|connection| connection.attempt.take_handle());
        for handle in self.attempt.take_handle().into_iter().chain(root_handle) {
            handle.close_queue().await;
        }
    }
}

impl fmt::Debug for LazyQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LazyScheduler").field("queue", &self.name).field("target", &self.target()).finish()
    }
}
