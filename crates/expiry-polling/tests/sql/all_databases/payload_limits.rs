//! Claims and pages are bounded in bytes.

use std::time::{Duration, UNIX_EPOCH};

use expiry_core::{Bytes, ClaimRequest, ExpiryScheduler, ListQuery, Timer};
use expiry_polling::SqlScheduler;

use super::Fixture;
use crate::support::{HOUR, TEST_TIMEOUT, from_millis, list_pages};

const SMALL_COUNT: usize = 300;
const LARGE_COUNT: usize = 100;
const MAX_RESPONSE_BYTES: usize = (16 << 20) + Timer::MAX_PAYLOAD_BYTES;

fn build_payload(index: usize) -> Bytes {
    vec![index as u8; if index < SMALL_COUNT { 1 } else { Timer::MAX_PAYLOAD_BYTES }].into()
}

/// Small payloads, then large ones, in the order of both key and deadline.
async fn create_filled_fixture() -> Fixture {
    let mut fixture = Fixture::open().await;
    // An unoptimized build takes seconds to decode a full response.
    fixture.timers = SqlScheduler::builder(fixture.pool.clone()).timeout(TEST_TIMEOUT).build().await.unwrap();
    let build_timer = |index: usize| {
        Timer::at(format!("{index:04}"), UNIX_EPOCH + from_millis(index as u64)).payload(build_payload(index))
    };
    fixture.timers.schedule_many((0..SMALL_COUNT + LARGE_COUNT).map(build_timer).collect()).await.unwrap();
    fixture
}

#[track_caller]
fn assert_bounded_and_complete(responses: Vec<Vec<Bytes>>) {
    for payloads in &responses {
        let response_bytes: usize = payloads.iter().map(Bytes::len).sum();
        assert!(response_bytes <= MAX_RESPONSE_BYTES, "{response_bytes} bytes");
    }
    assert!(responses.concat().into_iter().eq((0..SMALL_COUNT + LARGE_COUNT).map(build_payload)));
}

async fn claim_all(fixture: &Fixture, lease: Duration) -> Vec<Vec<Bytes>> {
    let mut responses = Vec::new();
    while responses.iter().map(Vec::len).sum::<usize>() < SMALL_COUNT + LARGE_COUNT {
        let claims = fixture.timers.backend().claim_timers(ClaimRequest { limit: 1000, lease }).await.unwrap().timers;
        assert!(!claims.is_empty());
        responses.push(claims.into_iter().map(|claim| claim.payload).collect());
    }
    responses
}

#[tokio::test]
async fn list_bounds_page_bytes() {
    let fixture = create_filled_fixture().await;
    let pages = list_pages(&*fixture.timers, ListQuery { limit: 10_000, ..ListQuery::default() }).await;
    let read_payloads = |page: Vec<expiry_core::TimerInfo>| page.into_iter().map(|timer| timer.payload).collect();
    assert_bounded_and_complete(pages.into_iter().map(read_payloads).collect());
}

#[tokio::test]
async fn claim_bounds_bytes_of_pending_timers_and_of_expired_leases() {
    let fixture = create_filled_fixture().await;
    assert_bounded_and_complete(claim_all(&fixture, HOUR).await);
    super::execute_sql(&fixture.pool, "UPDATE expiry_timers SET due = deadline").await;
    assert_bounded_and_complete(claim_all(&fixture, HOUR).await);
}
