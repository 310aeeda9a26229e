//! The last release's `expiry` command shares a queue with this crate, as in a rolling deploy.

use std::collections::HashSet;
use std::process::Stdio;
use std::time::Duration;

use expiry_core::{Outcome, Timer};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;
use tokio::time::timeout;

use crate::support::*;

fn build_released_command(queue: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(expiry_testkit::install_released_binary().unwrap());
    command.env("EXPIRY_URL", format!("{}?queue={queue}", get_shared_url())).env_remove("EXPIRY_LOG");
    command.args(arguments).stdin(Stdio::null()).kill_on_drop(true);
    command
}

async fn run_released(queue: &str, arguments: &[&str], expected_status: i32) {
    let output = timeout(TEST_TIMEOUT, build_released_command(queue, arguments).output()).await.unwrap().unwrap();
    assert_eq!(output.status.code(), Some(expected_status), "{arguments:?}: {output:?}");
}

#[tokio::test]
async fn timers_stored_by_release_fire() {
    let queue = generate_queue_name();
    run_released(&queue, &["schedule", "retried", "--in", "0s", "--payload", "us-store"], 0).await;
    run_released(&queue, &["work", "--until-idle", "--", "false"], 1).await;
    run_released(&queue, &["schedule", "订单 42", "--in", "4s", "--payload", "eu\nstore"], 0).await;

    let mut worker = RunningWorker::start_worker(&open(&get_shared_url(), &queue, "").await.unwrap());
    let mut runs = [worker.wait_for_run().await.0, worker.wait_for_run().await.0];
    runs.sort_by_key(|run| run.attempt);
    let [new, retried] = runs;
    assert_eq!((new.key.as_str(), &new.payload[..], new.attempt), ("订单 42", &b"eu\nstore"[..], 1));
    assert_eq!((retried.key.as_str(), &retried.payload[..]), ("retried", &b"us-store"[..]));
    assert!(retried.attempt >= 2, "{retried:?}");
}

#[tokio::test]
async fn released_and_new_processes_run_each_timer_once() {
    const TIMERS_PER_PRODUCER: usize = 200;
    let queue = generate_queue_name();
    let scheduler = open(&get_shared_url(), &queue, "").await.unwrap();
    scheduler.schedule(Timer::after("retried", Duration::ZERO)).await.unwrap();
    let claim = claim_next_timer(&scheduler, from_secs(15)).await;
    settle_claim(&scheduler, &claim, Outcome::Retry { after: from_secs(1), error: "declined".into() }).await;
    scheduler.close().await.unwrap();

    let mut released_worker =
        build_released_command(&queue, &["--json", "work"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(released_worker.stdout.take().unwrap()).lines();
    let mut read_released_run = async || {
        let line = lines.next_line().await.unwrap().expect("the released worker should keep running");
        serde_json::from_str::<serde_json::Value>(&line).unwrap()
    };
    let run = timeout(TEST_TIMEOUT, read_released_run()).await.unwrap();
    assert!(run["key"] == "retried" && run["attempt"] == 2, "{run}");

    let scheduler = open(&get_shared_url(), &queue, "").await.unwrap();
    let mut new_worker = RunningWorker::start_with_lease(&scheduler, from_secs(15));
    let mut released_producer = build_released_command(&queue, &["import", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    let (mut input, mut pending_keys) = (released_producer.stdin.take().unwrap(), HashSet::new());
    for index in 0..TIMERS_PER_PRODUCER {
        let (released_key, new_key) = (format!("released:{index}"), format!("new:{index}"));
        let line = serde_json::json!({ "key": released_key, "deadline": "2020-01-01T00:00:00Z" });
        input.write_all(format!("{line}\n").as_bytes()).await.unwrap();
        scheduler.schedule(Timer::after(&new_key, Duration::from_millis(index as u64 * 25))).await.unwrap();
        pending_keys.extend([released_key, new_key]);
    }
    drop(input);
    assert!(released_producer.wait().await.unwrap().success());

    loop {
        let read_key = async {
            tokio::select! {
                run = read_released_run() => run["key"].as_str().unwrap().to_owned(),
                (run, _) = new_worker.wait_for_run() => run.key.into(),
            }
        };
        // The released worker's invisible time is 20 s, after which an unacknowledged timer would run again.
        match timeout(if pending_keys.is_empty() { from_secs(22) } else { TEST_TIMEOUT }, read_key).await {
            Ok(key) => assert!(pending_keys.remove(&key), "{key} ran twice"),
            Err(_) => break,
        }
    }
    assert_eq!(pending_keys, HashSet::new());
}
