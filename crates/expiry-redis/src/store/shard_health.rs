//! Excludes a failed shard from claims until it responds again, so that it does not delay the other shards' timers.

use std::sync::Arc;
use std::time::Duration;

use expiry_core::{Error, ErrorKind};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::layout::Shard;
use crate::scripts;
use crate::server::Router;

const PROBE_INTERVAL: Duration = Duration::from_millis(200);
/// A shard that has not served a request for this long is down.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(1);

/// The error and the start time of a claim that failed.
type ClaimFailure = (Error, Instant);

/// The failure of each excluded shard.
pub struct ShardHealth(Arc<Mutex<Vec<Option<ClaimFailure>>>>);

impl ShardHealth {
    pub fn new(shard_count: usize) -> Self {
        Self(Arc::new(Mutex::new(vec![None; shard_count])))
    }

    /// The shards to claim from, in random order, and the error of one that is excluded.
    pub fn select_shards(&self) -> (Vec<usize>, Option<Error>) {
        let failures = self.0.lock();
        let mut indexes: Vec<_> = (0..failures.len()).filter(|index| failures[*index].is_none()).collect();
        fastrand::shuffle(&mut indexes);
        (indexes, failures.iter().flatten().next().map(|(error, _)| error.clone()))
    }

    pub fn is_down(&self, index: usize) -> bool {
        self.0.lock()[index].as_ref().is_some_and(|(_, started_at)| started_at.elapsed() >= RESPONSE_TIMEOUT)
    }

    /// Excludes the shard at `index` until a background probe succeeds. A queue's only shard is never excluded.
    pub fn record_failure(
        &self,
        router: &Arc<Router>,
        index: usize,
        shard: &Shard,
        error: &Error,
        started_at: Instant,
    ) {
        // Later claims lease nothing in this shard, so their outcome is known.
        let error = match error.kind() {
            ErrorKind::OutcomeUnknown => {
                Error::unavailable(format_args!("shard {index} has not responded since a claim failed"))
            }
            _ => error.clone(),
        };
        let mut failures = self.0.lock();
        if failures.len() == 1 || failures[index].replace((error, started_at)).is_some() {
            return;
        }
        let (failures, router) = (Arc::downgrade(&self.0), Arc::downgrade(router));
        let (slot, request) = (shard.slot, scripts::SAMPLE.create_request(&shard.script_keys()));
        tokio::spawn(async move {
            loop {
                sleep(PROBE_INTERVAL).await;
                let (Some(failures), Some(router)) = (failures.upgrade(), router.upgrade()) else { return };
                if router.is_responsive(slot, &request).await {
                    failures.lock()[index] = None;
                    return;
                }
            }
        });
    }
}
