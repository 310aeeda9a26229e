//! Batches each partition's writes separately, so that an unresponsive partition delays no write to another.

use std::sync::Arc;

use futures_util::future::join_all;

use super::wakeup_timer::WakeupTimer;
use super::write_batcher::WriteBatcher;
use super::{Batching, Caller, Store};
use crate::Result;
use crate::backend::{CallDeadline, Write, WriteResult};

/// One write batcher for each of [`Store::partition_count`] partitions.
pub(super) struct PartitionedWriter<S> {
    store: Arc<S>,
    batchers: Vec<Arc<WriteBatcher<S>>>,
}

impl<S: Store> PartitionedWriter<S> {
    pub fn new(store: Arc<S>, caller: Caller, limits: Batching, wakeup_timer: WakeupTimer) -> Self {
        let create_batcher = |_| WriteBatcher::new(store.clone(), caller, limits, wakeup_timer.clone());
        Self { batchers: (0..store.partition_count()).map(create_batcher).collect(), store }
    }

    /// Returns the results in the order of `writes`.
    pub async fn write_timers(
        &self,
        mut writes: impl ExactSizeIterator<Item = Write>,
        deadline: CallDeadline,
    ) -> Vec<Result<WriteResult>> {
        if writes.len() == 1
            && let Some(write) = writes.next()
        {
            return vec![self.batchers[self.store.find_partition(&write.key)].write_one(write, deadline).await];
        }
        // Boxed, so that the future of a single write stays small.
        Box::pin(self.write_many(writes, deadline)).await
    }

    async fn write_many(
        &self,
        writes: impl ExactSizeIterator<Item = Write>,
        deadline: CallDeadline,
    ) -> Vec<Result<WriteResult>> {
        if let [batcher] = &self.batchers[..] {
            return batcher.write_many(writes, deadline).await;
        }
        let mut groups = vec![Vec::new(); self.batchers.len()];
        let mut partitions = Vec::with_capacity(writes.len());
        for write in writes {
            let partition = self.store.find_partition(&write.key);
            partitions.push(partition);
            groups[partition].push(write);
        }
        let mut calls = Vec::with_capacity(groups.len());
        for (batcher, group) in self.batchers.iter().zip(groups) {
            calls.push(batcher.write_many(group.into_iter(), deadline));
        }
        let mut results: Vec<_> = join_all(calls).await.into_iter().map(Vec::into_iter).collect();
        partitions.into_iter().map(|partition| results[partition].next().expect("each write has a result")).collect()
    }

    /// Rejects new writes, and waits for the accepted ones, including those whose callers have stopped waiting.
    pub async fn close_and_wait(&self) {
        join_all(self.batchers.iter().map(|batcher| batcher.close_and_wait())).await;
    }
}
