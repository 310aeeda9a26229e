//! Iterates over the pages of a listing, prefetching the next page while the caller processes the current one.

use expiry::{ListQuery, Page, TimerInfo};
use tokio::task::JoinSet;

use crate::args::TimerFilter;
use crate::store::Queue;

/// Later pages grow up to `MAX_PAGE_SIZE` timers, or `MAX_PAGE_BYTES` at the previous page's mean payload size.
const FIRST_PAGE_SIZE: usize = 100;
const MAX_PAGE_SIZE: usize = 4000;
const MAX_PAGE_BYTES: usize = 16 << 20;

pub struct PageReader {
    queue: Queue,
    query: ListQuery,
    remaining_count: usize,
    fetch_task: JoinSet<expiry::Result<Page>>,
}

impl PageReader {
    pub fn new(queue: &Queue, filter: TimerFilter, limit: Option<usize>) -> Self {
        let prefix = filter.prefix.unwrap_or_default();
        let query = ListQuery { state: filter.state, prefix, limit: FIRST_PAGE_SIZE, cursor: None };
        let mut pages = Self {
            queue: queue.clone(),
            query,
            remaining_count: limit.unwrap_or(usize::MAX),
            fetch_task: JoinSet::new(),
        };
        pages.prefetch_page(None);
        pages
    }

    /// The next timers, at least one; `None` at the end.
    pub async fn next_page(&mut self) -> anyhow::Result<Option<Vec<TimerInfo>>> {
        while let Some(fetched) = self.fetch_task.join_next().await {
            let Page { timers, next, .. } = fetched??;
            self.remaining_count = self.remaining_count.saturating_sub(timers.len());
            let bytes: usize = timers.iter().map(|timer| timer.payload.len()).sum();
            self.query.limit = MAX_PAGE_SIZE.min(MAX_PAGE_BYTES / (bytes / timers.len().max(1) + 1));
            if next.is_some() {
                self.prefetch_page(next);
            }
            if !timers.is_empty() {
                return Ok(Some(timers));
            }
        }
        Ok(None)
    }

    fn prefetch_page(&mut self, cursor: Option<String>) {
        if self.remaining_count > 0 {
            let query = ListQuery { cursor, limit: self.remaining_count.min(self.query.limit), ..self.query.clone() };
            let queue = self.queue.clone();
            self.fetch_task.spawn(async move { queue.list(query).await });
        }
    }
}
