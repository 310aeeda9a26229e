use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};

use super::ExpiryScheduler;
use crate::{BatchResult, Cancelled, Error, Key, ListQuery, Result, Scheduled, Timer, TimerInfo};

/// The generic calls of every [`ExpiryScheduler`], which a `dyn` trait cannot have.
pub trait ExpirySchedulerExt: ExpiryScheduler {
    /// [`schedule_many`](ExpiryScheduler::schedule_many), from any iterator.
    fn schedule_many_from(
        &self,
        timers: impl IntoIterator<Item = Timer>,
    ) -> impl Future<Output = BatchResult<Scheduled>> + Send {
        self.schedule_many(timers.into_iter().collect())
    }

    /// [`cancel_many`](ExpiryScheduler::cancel_many), from any iterator of keys or strings.
    fn cancel_many_from(
        &self,
        keys: impl IntoIterator<Item: Into<Key>>,
    ) -> impl Future<Output = BatchResult<Cancelled>> + Send {
        self.cancel_many(keys.into_iter().map(Into::into).collect())
    }

    /// Every timer that matches `query`, read in pages of [`ListQuery::limit`]. The stream ends after an error.
    fn list_stream(&self, query: ListQuery) -> BoxStream<'_, Result<TimerInfo>> {
        let read_page = move |query: Option<ListQuery>| async move {
            let Some(query) = query else { return Ok::<_, Error>(None) };
            let page = self.list(query.clone()).await?;
            let next_query = page.next.map(|cursor| ListQuery { cursor: Some(cursor), ..query });
            Ok(Some((stream::iter(page.timers).map(Ok), next_query)))
        };
        stream::try_unfold(Some(query), read_page).try_flatten().boxed()
    }
}

impl<S: ExpiryScheduler + ?Sized> ExpirySchedulerExt for S {}
