//! The cost of listing dead timers.

use std::collections::HashSet;
use std::time::{Instant, UNIX_EPOCH};

use expiry_core::{History, Key, ListQuery, State, Timer};

use crate::support::*;

/// Stores timers with equal deadlines that have failed once.
async fn store_failed_timers(queue: &Queue, prefix: &str, count: usize, dead: bool) {
    let history = History { attempts: 1, claimed: true, dead, last_error: Some("timed out".into()) };
    let create_timer = |key| Timer::at(format!("{prefix}{key}"), UNIX_EPOCH).history(history.clone());
    schedule_all(queue, create_timers(count, create_timer)).await;
}

/// Follows the cursor to the end, and passes each page's keys to `on_page`.
async fn list_keys(queue: &Queue, mut query: ListQuery, on_page: impl AsyncFn(&[Key])) -> Vec<Key> {
    let mut keys = Vec::new();
    loop {
        let page = queue.list(query.clone()).await.unwrap();
        let page_keys: Vec<_> = page.timers.into_iter().map(|timer| timer.key).collect();
        on_page(&page_keys).await;
        keys.extend(page_keys);
        query.cursor = page.next;
        if query.cursor.is_none() {
            return keys;
        }
    }
}

fn create_dead_query(limit: usize) -> ListQuery {
    ListQuery { state: Some(State::Dead), limit, ..ListQuery::default() }
}

#[tokio::test]
async fn listing_dead_timers_reads_no_retrying_timer() {
    let server = configure_server().start().unwrap();
    let (mut admin, queue) = (Admin::from_server(&server), open_queue(server.url()).await);
    store_failed_timers(&queue, "retrying:", 10_000, false).await;
    store_failed_timers(&queue, "dead:", 10, true).await;
    admin.run_command("CONFIG RESETSTAT");
    assert_eq!(list_keys(&queue, create_dead_query(100), async |_| {}).await.len(), 10);
    let request_count = admin.count_calls("evalsha") + admin.count_calls("hscan");
    assert!(request_count <= 3, "{request_count}");
}

#[tokio::test]
async fn listing_dead_timers_returns_each_once_while_they_are_retried() {
    let queue = open_queue(format!("{}?queue={}&shards=2", get_shared_url(), generate_queue_name())).await;
    for prefix in ["a", "B", "é", "~."] {
        store_failed_timers(&queue, prefix, 100, true).await;
    }
    let query = ListQuery { prefix: "é".into(), ..create_dead_query(7) };
    assert_eq!(list_keys(&queue, query, async |_| {}).await.len(), 100);

    let retry_timers = async |keys: &[Key]| {
        for key in keys.iter().skip(1) {
            queue.retry(key).await.unwrap();
        }
    };
    let keys = list_keys(&queue, create_dead_query(7), retry_timers).await;
    assert_eq!((keys.len(), keys.iter().collect::<HashSet<_>>().len()), (400, 400));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a measurement that stores two million timers"]
async fn measure_listing_with_million_timers() {
    for (retrying_count, dead_count) in [(1_000_000, 10), (0, 1_000_000)] {
        let server = configure_server().set("appendonly", "no").start().unwrap();
        let queue = open_queue(format!("{}?allow_data_loss=true", server.url())).await;
        store_failed_timers(&queue, "retrying:", retrying_count, false).await;
        store_failed_timers(&queue, "dead:", dead_count, true).await;
        let states = if retrying_count > 0 { &[Some(State::Dead)][..] } else { &[Some(State::Dead), None] };
        for &state in states {
            let started_at = Instant::now();
            let row_count = list_keys(&queue, ListQuery { state, ..create_dead_query(1000) }, async |_| {}).await.len();
            println!(
                "{retrying_count} retrying, {dead_count} dead, state {state:?}: {row_count} rows in {:?}",
                started_at.elapsed()
            );
        }
    }
}
