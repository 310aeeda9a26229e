//! Servers that drop large responses, and claims whose response is lost.

use std::time::UNIX_EPOCH;

use expiry_core::{ClaimRequest, ErrorKind, ListQuery, Severity, Timer, Worker};
use expiry_testkit::{Proxy, Server};

use crate::support::*;

fn start_server(output_buffer_limit: &str) -> Server {
    configure_server().set("client-output-buffer-limit", format!("normal {output_buffer_limit} 0 0")).start().unwrap()
}

/// Lists the timers, then runs them with a single attempt each.
async fn check_timers_run(url: String, timer_count: usize, payload_bytes: usize) {
    let queue = open_queue(&url).await;
    schedule_all(&queue, create_timers(timer_count, |key| Timer::at(key, UNIX_EPOCH).payload(vec![7; payload_bytes])))
        .await;
    assert_eq!(queue.list(ListQuery::default()).await.unwrap().timers.len(), timer_count);

    let worker = Worker::new(open_queue(&url).await).concurrency(64).max_attempts(1);
    let summary = worker.run_until_idle(|expired| async move {
        assert_eq!(expired.attempt, 1);
        Ok(())
    });
    assert_eq!(summary.await.unwrap().done, timer_count as u64);
}

#[tokio::test]
async fn large_timers_run_under_output_buffer_limit() {
    let server = start_server("1mb");
    check_timers_run(server.url(), 32, 250_000).await;
    assert!(!server.read_log().contains("output buffer limits"), "a response was dropped");
    check_timers_run(format!("{}?queue=sharded&shards=16", server.url()), 32, 250_000).await;
}

#[tokio::test]
async fn large_timers_run_under_maxmemory_clients() {
    let server = Server::builder(expiry_testkit::Kind::Redis).set("maxmemory-clients", "4mb").start().unwrap();
    check_timers_run(server.url(), 32, 250_000).await;
}

#[tokio::test]
async fn dropped_response_is_retried_smaller_in_same_call() {
    let server = start_server("100kb");
    check_timers_run(server.url(), 64, 20_000).await;
    assert!(server.read_log().contains("output buffer limits"), "no response was dropped");
}

#[tokio::test]
async fn timer_above_output_buffer_limit_consumes_no_attempt_in_short_lived_processes() {
    let server = start_server("100kb");
    let queue = open_queue(server.url()).await;
    queue.schedule(Timer::at("large", UNIX_EPOCH).payload(vec![7; 250_000])).await.unwrap();
    for _ in 0..3 {
        let error = open_queue(server.url())
            .await
            .backend()
            .claim_timers(ClaimRequest { limit: 1, lease: HOUR })
            .await
            .unwrap_err();
        assert!(error.to_string().contains("client-output-buffer-limit"), "{error:?}");
    }
    assert_eq!(get_finding(&queue, "output buffer").await.severity, Severity::Warning);

    redis::cmd("CONFIG")
        .arg(("SET", "client-output-buffer-limit", "normal 0 0 0"))
        .exec(&mut Admin::from_server(&server).0)
        .unwrap();
    assert_eq!(
        queue.backend().claim_timers(ClaimRequest { limit: 1, lease: HOUR }).await.unwrap().timers[0].attempt,
        1
    );
}

#[tokio::test]
async fn timed_out_claim_is_released_without_touching_other_leases() {
    let server = configure_server().start().unwrap();
    let proxy = Proxy::start(&server.url()).unwrap();
    let (queue, other_worker) =
        (open_queue(format!("{}?timeout=2s", proxy.url())).await, open_queue(server.url()).await);
    schedule_all(&other_worker, create_timers(1300, |key| Timer::at(key, UNIX_EPOCH))).await;
    let mut leased_count =
        queue.backend().claim_timers(ClaimRequest { limit: 1, lease: HOUR }).await.unwrap().timers.len();
    while leased_count < 1200 {
        let request = ClaimRequest { limit: 1200 - leased_count, lease: HOUR };
        leased_count += other_worker.backend().claim_timers(request).await.unwrap().timers.len();
    }

    proxy.lose_replies();
    let error = queue.backend().claim_timers(ClaimRequest { limit: 100, lease: HOUR }).await.unwrap_err();
    assert_eq!((error.kind(), other_worker.stats().await.unwrap().running), (ErrorKind::OutcomeUnknown, 1300));
    proxy.clear_faults();
    queue.close().await.unwrap();
    let timers = other_worker.backend().claim_timers(ClaimRequest { limit: 500, lease: HOUR }).await.unwrap().timers;
    assert_eq!(timers.iter().map(|claim| claim.attempt).collect::<Vec<_>>(), [1; 100]);
}
