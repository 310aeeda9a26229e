//! A queue that the last release's `expiry` command also uses.

use std::collections::BTreeSet;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use expiry_core::{Expired, Stats, Timer, Worker};
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::support::*;

fn create_released_command(fixture: &Fixture, arguments: &[&str]) -> Result<Command> {
    let mut command = Command::new(expiry_testkit::install_released_binary()?);
    command.args(["--url", &fixture.get_url("partitions=2&timeout=60s")]).args(arguments).kill_on_drop(true);
    Ok(command)
}

/// Returns the standard output.
async fn run_released_command(fixture: &Fixture, arguments: &[&str]) -> Result<String> {
    let output = create_released_command(fixture, arguments)?.output().await?;
    ensure!(output.status.success(), "{arguments:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

#[tokio::test]
async fn timers_survive_upgrade_and_rollback() -> Result<()> {
    let fixture = Fixture::new();
    run_released_command(&fixture, &["schedule", "in-state", "--in", "1h", "--payload", "eu-store"]).await?;
    run_released_command(&fixture, &["work", "--until-idle"]).await?;
    run_released_command(&fixture, &["schedule", "in-commands", "--in", "0s"]).await?;

    let queue = fixture.open("timeout=60s").await?;
    queue.reschedule("in-state", NOW.into()).await?;
    schedule_timers(&queue, ["for-rollback", "cancelled"].map(|key| Timer::after(key, HOUR))).await?;
    let claims = claim_all(&queue).await?;
    assert_eq!(Vec::from_iter(claims.keys()), ["in-commands", "in-state"]);
    assert_eq!(claims["in-state"].payload, "eu-store");
    queue.close().await?;

    let producer = fixture.open("timeout=60s").await?;
    producer.cancel("cancelled").await?;
    for key in ["for-rollback", "cancelled"] {
        producer.reschedule(key, NOW.into()).await?;
    }
    let output = run_released_command(&fixture, &["work", "--until-idle"]).await?;
    assert!(output.lines().count() == 1 && output.contains("for-rollback"), "{output}");
    let mut expected_stats = Stats::default();
    expected_stats.running = 2;
    assert_eq!(producer.stats().await?, expected_stats);
    assert_eq!(fixture.read_records("rejected").len(), 0);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn released_and_current_workers_run_each_timer_once() -> Result<()> {
    let fixture = Fixture::new();
    let queue = fixture.open("partitions=2&timeout=60s").await?;
    let [current_keys, released_keys] = [(); 2].map(|()| Arc::new(Mutex::new(Vec::<String>::new())));
    let recorded_keys = current_keys.clone();
    let current_worker = tokio::spawn(Worker::new(queue.clone()).run(move |expired: Expired| {
        recorded_keys.lock().push(expired.key.into());
        async { Ok(()) }
    }));
    let mut command = create_released_command(&fixture, &["work", "--", "sh", "-c", r#"echo "$EXPIRY_KEY""#])?;
    let mut released_worker = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let (mut lines, recorded_keys) =
        (BufReader::new(released_worker.stdout.take().unwrap()).lines(), released_keys.clone());
    tokio::spawn(async move {
        while let Ok(Some(key)) = lines.next_line().await {
            recorded_keys.lock().push(key);
        }
    });

    // Rounds continue until both workers have had a partition for a whole round.
    let mut expected_keys = BTreeSet::new();
    let mut round = 0;
    let run_round = async || {
        round += 1;
        let previous_counts = [&current_keys, &released_keys].map(|keys| keys.lock().len());
        let create_key = |name: &str| format!("{name}:{round}");
        run_released_command(&fixture, &["schedule", &create_key("released"), "--in", "0s"]).await.unwrap();
        queue.schedule(Timer::after(create_key("cancelled"), HOUR)).await.unwrap();
        run_released_command(&fixture, &["cancel", &create_key("cancelled")]).await.unwrap();
        let keys = Vec::from_iter((0..16).map(|index| create_key(&index.to_string())));
        let timers = keys.iter().map(|key| Timer::after(&**key, Duration::from_millis(100)));
        schedule_timers(&queue, timers).await.unwrap();
        expected_keys.extend(keys.into_iter().chain([create_key("released")]));
        wait_until("the queue is empty", async || queue.stats().await.unwrap() == Stats::default()).await;
        let count_runs = || current_keys.lock().len() + released_keys.lock().len();
        wait_until("every run is recorded", async || count_runs() >= expected_keys.len()).await;
        current_keys.lock().len() > previous_counts[0] && released_keys.lock().len() > previous_counts[1]
    };
    wait_until("both workers run timers", run_round).await;
    current_worker.abort();

    let mut actual_keys = [current_keys.lock().clone(), released_keys.lock().clone()].concat();
    actual_keys.sort();
    assert_eq!(actual_keys, Vec::from_iter(expected_keys));
    assert_eq!(fixture.read_records("rejected").len(), 0);
    Ok(released_worker.kill().await?)
}
