//! One request to several servers, of which some may not respond.

use std::time::Duration;

use expiry_core::backend::CallDeadline;
use expiry_core::{Error, Result};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, timeout_at};

/// How long the other servers are awaited after one has succeeded.
const STRAGGLER_TIMEOUT: Duration = Duration::from_secs(1);

/// Runs `requests` concurrently, and returns the successful results in the order of the requests.
///
/// After the first success, the others get [`STRAGGLER_TIMEOUT`] or a quarter of the time until `deadline`, so that a
/// frozen server leaves the caller time for its next request.
///
/// # Errors
/// If every request failed. A transient error takes precedence, because a retry may succeed on that server.
pub async fn collect_successes<T>(
    requests: Vec<impl Future<Output = Result<T>>>,
    deadline: CallDeadline,
) -> Result<Vec<T>> {
    let mut pending = FuturesUnordered::new();
    for (index, request) in requests.into_iter().enumerate() {
        pending.push(async move { (index, request.await) });
    }
    let (mut successes, mut errors) = (Vec::new(), Vec::new());
    while successes.is_empty() {
        match pending.next().await {
            Some((index, Ok(value))) => successes.push((index, value)),
            Some((_, Err(error))) => errors.push(error),
            None => return errors.into_iter().min_by_key(Error::is_permanent).map_or(Ok(Vec::new()), Err),
        }
    }
    let straggler_deadline = Instant::now() + STRAGGLER_TIMEOUT.min(deadline.remaining_time() / 4);
    while let Ok(Some((index, result))) = timeout_at(straggler_deadline, pending.next()).await {
        successes.extend(result.map(|value| (index, value)));
    }
    successes.sort_unstable_by_key(|(index, _)| *index);
    Ok(successes.into_iter().map(|(_, value)| value).collect())
}
