//! The stored format, and corrupt records.

use std::time::{Duration, UNIX_EPOCH};

use expiry_core::{
    Cancelled, ClaimRequest, ListQuery, Outcome, Retried, Scheduled, Settled, Settlement, Severity, State, Timer,
    Token, Worker,
};
use percent_encoding::percent_decode_str;

use crate::support::*;

/// Runs commands whose words are percent-encoded.
fn run_encoded_commands(admin: &mut Admin, commands: &str) {
    for line in commands.lines().map(str::trim).filter(|line| !line.starts_with('#')) {
        let mut command = redis::Cmd::new();
        for word in line.split(' ') {
            command.arg(percent_decode_str(word).collect::<Vec<u8>>());
        }
        command.exec(&mut admin.0).unwrap();
    }
}

#[tokio::test]
async fn format_1_sample_is_readable_and_writable() {
    let name = generate_queue_name();
    run_encoded_commands(
        &mut Admin::from_url(&get_shared_url()),
        &include_str!("format-1.txt").replace("sample", &name),
    );
    let queue = open_queue(format!("{}?queue={name}", get_shared_url())).await;

    let (past, future) = (1_700_000_000, 4_102_444_800);
    for (key, state, payload, deadline, attempts, error) in [
        ("new", State::Pending, &b"eu-store"[..], future, 0, None),
        ("overdue", State::Pending, b"", past, 0, None),
        ("retrying", State::Pending, b"\0\xff", future, 2, Some("timed out")),
        ("running", State::Running, b"r", past, 3, None),
        ("replaced", State::Pending, b"next", future + 60, 0, None),
        ("dead", State::Dead, b"d", past, 25, Some("no such order")),
    ] {
        let timer = queue.get(key).await.unwrap().expect(key);
        assert_eq!((timer.state, &timer.payload[..], timer.attempts), (state, payload, attempts), "{key}");
        assert_eq!((timer.deadline, timer.last_error.as_deref()), (UNIX_EPOCH + Duration::from_secs(deadline), error));
    }
    assert_eq!(queue.get("cancelled").await.unwrap(), None);
    let stats = queue.stats().await.unwrap();
    assert_eq!((stats.pending, stats.due, stats.running, stats.dead), (4, 1, 1, 1));

    let claims = queue.backend().claim_timers(ClaimRequest { limit: 10, lease: HOUR }).await.unwrap().timers;
    assert_eq!(claims.iter().map(|claim| claim.key.as_str()).collect::<Vec<_>>(), ["overdue"]);
    for key in ["running", "replaced", "cancelled"] {
        let settlement = Settlement { key: key.into(), token: Token(42), outcome: Outcome::Done };
        assert_eq!(
            queue.backend().settle_claims(vec![settlement]).await.unwrap().remove(0).unwrap(),
            Settled::Applied,
            "{key}"
        );
    }
    assert_eq!(queue.cancel("new").await.unwrap(), Cancelled::Prevented);
    assert_eq!(queue.cancel("retrying").await.unwrap(), Cancelled::TooLate);
    assert_eq!(queue.retry("dead").await.unwrap(), Retried::Revived);
}

#[tokio::test]
async fn connect_rejects_queue_in_later_format() {
    let name = generate_queue_name();
    run_encoded_commands(
        &mut Admin::from_url(&get_shared_url()),
        &format!("SET expiry:{{{name}:0}}:queue format=2%20shards=1"),
    );
    assert_open_fails(format!("{}?queue={name}", get_shared_url()), "not in format 1").await;
}

#[tokio::test]
async fn claim_quarantines_unreadable_records_and_delivers_others() {
    const CORRUPT_RECORDS: &str =
        "ZADD @index 1 no-payload 1 later-format 1 truncated-state 1 invalid-state 1 %FF%FE -inf no-time
        HSET @payloads later-format %02secret truncated-state %01 invalid-state %01 %FF%FE %01
        HSET @states truncated-state %01%00 invalid-state abcdefghijklmnopqrstuvwxyz";
    let (name, mut admin) = (generate_queue_name(), Admin::from_url(&get_shared_url()));
    let prefix = format!("expiry:{{{name}:0}}:");
    let queue = open_queue(format!("{}?queue={name}", get_shared_url())).await;
    run_encoded_commands(&mut admin, &CORRUPT_RECORDS.replace('@', &prefix));
    schedule_all(&queue, create_timers(20, |key| Timer::at(key, UNIX_EPOCH + Duration::from_millis(2)))).await;

    assert_eq!(queue.list(ListQuery::default()).await.unwrap().timers.len(), 20);
    let error = queue.get("later-format").await.unwrap_err().to_string();
    assert!(error.contains("another format") && !error.contains("secret"), "{error}");

    let first = queue.backend().claim_timers(ClaimRequest { limit: 1, lease: HOUR }).await.unwrap().timers;
    assert_eq!(first[0].key, "order:0");
    assert_eq!(Worker::new(queue.clone()).run_until_idle(|_| async { Ok(()) }).await.unwrap().done, 19);
    let stats = queue.stats().await.unwrap();
    assert_eq!((stats.pending, stats.running, stats.dead), (0, 1, 0));

    let records = get_finding(&queue, "records").await;
    assert!(records.severity == Severity::Problem && records.message.contains("6 in"), "{records:?}");
    assert!(admin.run_query::<Vec<u8>>(&format!("HGET {prefix}aside later-format")).ends_with(b"\x02secret"));
}

#[tokio::test]
async fn schedule_succeeds_for_key_with_corrupt_state() {
    let name = generate_queue_name();
    let queue = open_queue(format!("{}?queue={name}", get_shared_url())).await;
    queue.schedule(Timer::after("order:1", HOUR)).await.unwrap();
    run_encoded_commands(
        &mut Admin::from_url(&get_shared_url()),
        &format!("HSET expiry:{{{name}:0}}:states order:1 junk"),
    );

    assert_eq!(queue.schedule(Timer::after("order:1", HOUR).payload("new")).await.unwrap(), Scheduled::Created);
    assert_eq!(queue.get("order:1").await.unwrap().unwrap().payload, "new");
    assert_eq!(get_finding(&queue, "records").await.severity, Severity::Problem);
}
