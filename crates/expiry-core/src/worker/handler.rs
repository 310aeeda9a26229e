//! The signatures of handlers.

use super::expired::Expired;
use super::handler_error::{HandlerError, HandlerResult};

/// Makes a handler, for any of a [`Worker`](crate::Worker)'s `run` calls, that passes a clone of `state` to `handler`.
///
/// ```
/// # use std::sync::{Arc, Mutex};
/// # use expiry_core::{Expired, Worker, with_state};
/// # async fn run_example(worker: Worker) -> expiry_core::Result<()> {
/// let closed_keys = Arc::new(Mutex::new(Vec::new()));
/// let close_order = with_state(closed_keys, async |closed_keys, expired: Expired| {
///     closed_keys.lock().unwrap().push(expired.key);
///     Ok(())
/// });
/// worker.run(close_order).await?;
/// # Ok(()) }
/// ```
pub fn with_state<State: Clone, Input, F>(state: State, handler: impl Fn(State, Input) -> F) -> impl Fn(Input) -> F {
    move |input| handler(state.clone(), input)
}

/// A handler of either signature, as a handler slot calls it.
pub(super) trait Handler: Send + Sync + 'static {
    const TAKES_BATCHES: bool;

    /// Empties `timers` and pushes a result for each, or returns one error for them all.
    fn handle_timers(
        &self,
        timers: &mut Vec<Expired>,
        results: &mut Vec<HandlerResult>,
    ) -> impl Future<Output = HandlerResult> + Send;
}

pub(super) struct SingleHandler<H>(pub H);

impl<H, F> Handler for SingleHandler<H>
where
    H: Fn(Expired) -> F + Send + Sync + 'static,
    F: Future<Output = HandlerResult> + Send,
{
    const TAKES_BATCHES: bool = false;

    async fn handle_timers(&self, timers: &mut Vec<Expired>, results: &mut Vec<HandlerResult>) -> HandlerResult {
        if let Some(timer) = timers.pop() {
            results.push((self.0)(timer).await);
        }
        Ok(())
    }
}

pub(super) struct BatchHandler<H>(pub H);

impl<H, F> Handler for BatchHandler<H>
where
    H: Fn(Vec<Expired>) -> F + Send + Sync + 'static,
    F: Future<Output = Result<Vec<HandlerResult>, HandlerError>> + Send,
{
    const TAKES_BATCHES: bool = true;

    async fn handle_timers(&self, timers: &mut Vec<Expired>, results: &mut Vec<HandlerResult>) -> HandlerResult {
        let timer_count = timers.len();
        *results = (self.0)(std::mem::take(timers)).await?;
        match results.len() {
            result_count if result_count == timer_count => Ok(()),
            result_count => {
                Err(format!("the batch handler returned {result_count} results for {timer_count} timers").into())
            }
        }
    }
}
