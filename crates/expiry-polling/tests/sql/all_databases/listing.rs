//! Listing dead timers.

use std::collections::BTreeSet;

use expiry_core::{ListQuery, State};

use super::{Fixture, SCHEME, execute_sql, format_bytes};
use crate::support::list_pages;

/// Inserts the keys `{prefix}{number}`. `number` runs from `first` for `count` rows, and `due` may refer to it.
pub async fn insert_rows(fixture: &Fixture, prefix: &str, first: usize, count: usize, due: &str, state: &str) {
    let (prefix, payload) = (format_bytes(prefix.as_bytes()), format_bytes(b"x"));
    let key = match SCHEME {
        "sqlite" => format!("CAST({prefix} || number AS BLOB)"),
        "mysql" => format!("concat({prefix}, number)"),
        _ => format!("{prefix} || convert_to(number::text, 'UTF8')"),
    };
    let sql = format!(
        "INSERT INTO expiry_timers (queue, timer_key, due, state, payload) \
         WITH RECURSIVE digits (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM digits WHERE n < 499) \
         SELECT id, {key}, {due}, {state}, {payload} FROM expiry_queues, ( \
             SELECT {first} + high.n * 500 + low.n AS number FROM digits high, digits low \
             WHERE high.n * 500 < {count} AND high.n * 500 + low.n < {count}) numbers"
    );
    execute_sql(&fixture.pool, sql).await;
}

async fn list_dead_keys(fixture: &Fixture, prefix: &str, limit: usize) -> Vec<String> {
    let query = ListQuery { state: Some(State::Dead), prefix: prefix.into(), limit, cursor: None };
    let pages = list_pages(&*fixture.timers, query).await;
    assert!(pages.iter().all(|page| page.len() <= limit));
    let mut keys: Vec<_> = pages.concat().into_iter().map(|timer| timer.key.to_string()).collect();
    keys.sort();
    keys
}

#[tokio::test]
async fn list_returns_each_dead_timer_once_for_any_limit_and_prefix() {
    let fixture = Fixture::open().await;
    let mut all_keys = BTreeSet::new();
    for (prefix, count, due) in [("a", 20, "number"), ("b", 30, "7"), ("c", 40, "100 + number % 3"), ("ab", 3, "0")] {
        insert_rows(&fixture, prefix, 0, count, due, "4").await;
        all_keys.extend((0..count).map(|number| format!("{prefix}{number}")));
    }
    insert_rows(&fixture, "a-pending", 0, 50, "7", "NULL").await;
    for (prefix, limit) in [("", 1), ("", 7), ("", 30), ("", 1000), ("a", 4), ("b1", 2), ("z", 5)] {
        let expected: Vec<_> = all_keys.iter().filter(|key| key.starts_with(prefix)).cloned().collect();
        assert_eq!(list_dead_keys(&fixture, prefix, limit).await, expected, "prefix {prefix:?}, limit {limit}");
    }
}

#[tokio::test]
async fn list_returns_each_of_many_dead_timers_with_equal_deadline_once() {
    let fixture = Fixture::open().await;
    insert_rows(&fixture, "a-pending", 0, 20_000, "5", "NULL").await;
    insert_rows(&fixture, "dead", 0, 34_000, "5", "4").await;
    insert_rows(&fixture, "dead", 34_000, 10, "number % 10", "4").await;
    let mut expected: Vec<_> = (0..34_010).map(|number| format!("dead{number}")).collect();
    expected.sort();
    assert!(list_dead_keys(&fixture, "", 1000).await == expected);
}
