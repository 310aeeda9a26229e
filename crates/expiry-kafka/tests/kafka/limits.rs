//! Bounds on the size of a claim and of a page.

use anyhow::Result;
use expiry_core::{ClaimRequest, ListQuery, Timer};

use crate::support::*;

const TIMER_COUNT: usize = 80;
/// 16 MiB of the largest payloads, and one more for each partition.
const MAX_RESPONSE_TIMERS: usize = 66;

async fn open_with_large_timers(fixture: &Fixture) -> Result<Queue> {
    let queue = fixture.open("partitions=2&timeout=60s").await?;
    let create_timer = |index: usize| Timer::after(index.to_string(), NOW).payload(vec![7; Timer::MAX_PAYLOAD_BYTES]);
    schedule_timers(&queue, (0..TIMER_COUNT).map(create_timer)).await?;
    Ok(queue)
}

#[tokio::test]
async fn list_bounds_page_in_bytes_and_returns_every_timer() -> Result<()> {
    let fixture = Fixture::new();
    let queue = open_with_large_timers(&fixture).await?;
    let first = queue.list(ListQuery::default()).await?;
    assert!(first.timers.len() <= MAX_RESPONSE_TIMERS, "a page of {} timers", first.timers.len());
    let second = queue.list(ListQuery { cursor: first.next, ..ListQuery::default() }).await?;
    assert_eq!((first.timers.len() + second.timers.len(), second.next), (TIMER_COUNT, None));
    Ok(())
}

#[tokio::test]
async fn claim_is_bounded_in_bytes_and_returns_every_timer() -> Result<()> {
    let fixture = Fixture::new();
    let queue = open_with_large_timers(&fixture).await?;
    // `backlog` succeeds once both partitions are loaded.
    wait_until("both partitions are served", async || {
        queue.backend().wait_until_due().await.and(queue.backend().count_backlog().await).is_ok()
    })
    .await;
    let claimed_count = queue.backend().claim_timers(ClaimRequest { limit: 1000, lease: HOUR }).await?.timers.len();
    assert!(claimed_count <= MAX_RESPONSE_TIMERS, "a claim of {claimed_count} timers");
    // A partition that responds late releases its claims, so they are claimed here.
    assert_eq!(claimed_count + claim_all(&queue).await?.len(), TIMER_COUNT);
    Ok(queue.close().await?)
}
