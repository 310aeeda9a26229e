//! Topics that are deleted, recreated or extended while a handle is open.

use std::time::Duration;

use anyhow::Result;
use expiry_core::{Claim, ClaimRequest, Error, Outcome, Settlement, Timer};
use rdkafka::admin::{AdminOptions, NewPartitions, NewTopic, TopicReplication};
use tokio::time::{sleep, timeout};

use crate::support::*;

/// Longer than a handle relies on its latest check of the partition count.
const IDLE_DELAY: Duration = Duration::from_millis(1100);

async fn delete_topics(fixture: &Fixture) {
    delete_queue(&fixture.name).await;
    let is_deleted = async || {
        let metadata = create_admin().inner().fetch_metadata(None, TEST_TIMEOUT).unwrap();
        !metadata.topics().iter().any(|topic| topic.name().contains(&fixture.name))
    };
    wait_until("the topics are deleted", is_deleted).await;
}

/// Waits as an idle worker does, until a call fails.
async fn wait_for_worker_error(queue: &Queue) -> Error {
    let wait = async {
        loop {
            let claim = async {
                queue
                    .backend()
                    .wait_until_due()
                    .await
                    .and(queue.backend().claim_timers(ClaimRequest { limit: 1, lease: HOUR }).await)
            };
            if let Err(error) = claim.await {
                return error;
            }
        }
    };
    timeout(TEST_TIMEOUT, wait).await.expect("the worker should report the change")
}

/// Waits as an idle worker does, through transient errors, until it has claimed a timer.
async fn wait_for_claimed_key(queue: &Queue) -> String {
    let wait = async {
        loop {
            let claim = async {
                queue
                    .backend()
                    .wait_until_due()
                    .await
                    .and(queue.backend().claim_timers(ClaimRequest { limit: 1, lease: HOUR }).await)
            };
            match claim.await.map(|mut claims| claims.timers.pop()) {
                Ok(Some(claim)) => return claim.key.to_string(),
                Err(error) if error.is_permanent() => panic!("{error}"),
                _ => sleep(Duration::from_millis(50)).await,
            }
        }
    };
    timeout(TEST_TIMEOUT, wait).await.expect("the worker should claim a timer")
}

#[tokio::test]
async fn calls_name_deleted_topic() -> Result<()> {
    let fixture = Fixture::new();
    let queue = fixture.open("partitions=1&timeout=3s").await?;
    claim_all(&queue).await?;
    delete_topics(&fixture).await;
    sleep(IDLE_DELAY).await;

    let expected = format!("{} does not exist", fixture.get_topic_name("commands"));
    assert_message_contains(&queue.schedule(Timer::after("order", NOW)).await.unwrap_err(), &expected);
    assert_message_contains(&wait_for_worker_error(&queue).await, &expected);
    Ok(())
}

#[tokio::test]
async fn idle_producer_writes_nothing_after_recreation_with_other_partition_count() -> Result<()> {
    let fixture = Fixture::new();
    let stale = fixture.open("partitions=1").await?;
    stale.schedule(Timer::after("old", HOUR)).await?;
    delete_topics(&fixture).await;
    let current = fixture.open("partitions=2").await?;
    sleep(IDLE_DELAY).await;

    let error = stale.schedule(Timer::after("refused", NOW)).await.unwrap_err();
    assert!(error.is_permanent(), "{error:?}");
    assert_message_contains(&error, "has 2 partitions, but had 1");
    assert_message_contains(&stale.get("refused").await.unwrap_err(), "has 2 partitions, but had 1");
    current.schedule(Timer::after("new", NOW)).await?;
    assert_eq!(claim_keys(&current).await?, ["new"]);
    Ok(current.close().await?)
}

#[tokio::test]
async fn producer_recovers_after_recreation_and_acknowledged_timer_runs() -> Result<()> {
    let fixture = Fixture::new();
    let producer = fixture.open("partitions=1&timeout=3s").await?;
    producer.schedule(Timer::after("old", NOW)).await?;
    delete_topics(&fixture).await;
    let worker = fixture.open("partitions=1").await?;

    wait_until("a write succeeds", async || producer.schedule(Timer::after("new", NOW)).await.is_ok()).await;
    assert_eq!(claim_keys(&worker).await?, ["new"]);
    Ok(worker.close().await?)
}

/// The change follows `connect` at once, so usually only the check after the write can detect it.
#[tokio::test]
async fn write_is_not_acknowledged_right_after_partitions_are_added() -> Result<()> {
    let fixture = Fixture::new();
    let queue = fixture.open("partitions=1").await?;
    queue.get("order").await?;
    add_partition(&fixture).await?;
    assert_message_contains(
        &queue.schedule(Timer::after("order", NOW)).await.unwrap_err(),
        "has 2 partitions, but had 1",
    );
    Ok(())
}

#[tokio::test]
async fn running_worker_stops_after_partitions_are_added() -> Result<()> {
    let fixture = Fixture::new();
    let queue = fixture.open("partitions=1").await?;
    claim_all(&queue).await?;
    add_partition(&fixture).await?;

    let error = wait_for_worker_error(&queue).await;
    assert!(error.is_permanent(), "{error:?}");
    assert_message_contains(&error, "has 2 partitions, but had 1");
    Ok(queue.close().await?)
}

async fn add_partition(fixture: &Fixture) -> Result<()> {
    let (topics, admin) = ([fixture.get_topic_name("commands"), fixture.get_topic_name("state")], create_admin());
    admin.create_partitions(&topics.each_ref().map(|name| NewPartitions::new(name, 2)), &AdminOptions::new()).await?;
    let is_extended = async || {
        admin.inner().fetch_metadata(Some(&topics[0]), TEST_TIMEOUT).unwrap().topics()[0].partitions().len() == 2
    };
    wait_until("the partition is added", is_extended).await;
    Ok(())
}

/// The new command has an offset that the worker has applied in the deleted topic, and is about to delete there.
#[tokio::test]
async fn running_worker_claims_first_timer_of_recreated_topics() -> Result<()> {
    let fixture = Fixture::new();
    // The worker's fetch is retried only after the new command is stored.
    let worker = fixture.open("partitions=1&rdkafka.fetch.error.backoff.ms=3000").await?;
    worker.schedule(Timer::after("old", NOW)).await?;
    assert_eq!(claim_keys(&worker).await?, ["old"]);
    delete_topics(&fixture).await;
    fixture.open("partitions=1").await?.schedule(Timer::after("new", NOW)).await?;

    assert_eq!(wait_for_claimed_key(&worker).await, "new");
    Ok(worker.close().await?)
}

/// The worker's next batch holds its position in the deleted command topic.
#[tokio::test]
async fn settlement_after_recreation_does_not_hide_new_commands() -> Result<()> {
    let fixture = Fixture::new();
    let worker = fixture.open("partitions=1&rdkafka.fetch.error.backoff.ms=3000").await?;
    worker.schedule(Timer::after("old", NOW)).await?;
    let Claim { key, token, .. } = claim_all(&worker).await?.remove("old").unwrap();
    delete_topics(&fixture).await;
    let producer = fixture.open("partitions=1").await?;
    producer.schedule(Timer::after("new", NOW)).await?;
    // A record in the new state topic makes the broker accept the worker's next sequence number.
    fixture.append_record("state", Some(TAKEOVER)).await;
    // It fails or is stale, depending on when the worker detects the recreation.
    let _ = worker.backend().settle_claims(vec![Settlement { key, token, outcome: Outcome::Done }]).await;

    assert_eq!(wait_for_claimed_key(&worker).await, "new");
    Ok(worker.close().await?)
}

#[tokio::test]
async fn stats_drops_cached_timers_of_deleted_topics() -> Result<()> {
    let fixture = Fixture::new();
    let queue = fixture.open("partitions=1").await?;
    queue.schedule(Timer::after("old", HOUR)).await?;
    assert_eq!(queue.stats().await?.pending, 1);
    delete_topics(&fixture).await;
    fixture.open("partitions=1").await?;

    wait_until("the new topics are read", async || queue.stats().await.is_ok_and(|stats| stats.pending == 0)).await;
    Ok(())
}

/// Replaces the command topic with an empty one, as if its log had been truncated to offset 0.
async fn truncate_command_log(fixture: &Fixture) -> Result<()> {
    let (topic, admin, options) = (fixture.get_topic_name("commands"), create_admin(), AdminOptions::new());
    admin.delete_topics(&[&topic], &options).await?;
    let definition = NewTopic::new(&topic, 1, TopicReplication::Fixed(1)).set("retention.ms", "-1");
    wait_until("the topic is created", async || admin.create_topics([&definition], &options).await.unwrap()[0].is_ok())
        .await;
    let is_empty = async || admin.inner().fetch_watermarks(&topic, 0, Duration::from_secs(1)) == Ok((0, 0));
    wait_until("the new topic is served", is_empty).await;
    Ok(())
}

/// Writes more command records than the tests' workers have applied, and returns their keys.
async fn grow_command_log(fixture: &Fixture) -> Result<Vec<String>> {
    let (producer, keys) = (fixture.open("").await?, Vec::from_iter((10..30).map(|index| index.to_string())));
    for key in &keys {
        producer.schedule(Timer::after(&**key, NOW)).await?;
    }
    Ok(keys)
}

#[tokio::test]
async fn new_owner_and_stats_apply_commands_of_log_that_was_truncated_and_grew_back() -> Result<()> {
    let fixture = Fixture::new();
    let previous_owner = fixture.open("partitions=1").await?;
    for key in ["first", "second"] {
        previous_owner.schedule(Timer::after(key, NOW)).await?;
    }
    assert_eq!(claim_keys(&previous_owner).await?, ["first", "second"]);
    previous_owner.close().await?;
    truncate_command_log(&fixture).await?;
    let expected_keys = grow_command_log(&fixture).await?;

    let queue = fixture.open("").await?;
    assert_eq!(queue.stats().await?.pending, expected_keys.len() as u64);
    assert_eq!(claim_keys(&queue).await?, expected_keys);
    Ok(queue.close().await?)
}

#[tokio::test]
async fn running_owner_applies_commands_of_log_that_was_truncated_and_grew_back() -> Result<()> {
    let fixture = Fixture::new();
    // The worker's fetch is retried only after the log has grown back.
    let worker = fixture.open("partitions=1&rdkafka.fetch.error.backoff.ms=3000").await?;
    worker.schedule(Timer::after("old", NOW)).await?;
    assert_eq!(claim_keys(&worker).await?, ["old"]);
    truncate_command_log(&fixture).await?;
    let mut missing_keys = grow_command_log(&fixture).await?;

    while !missing_keys.is_empty() {
        let claimed_key = wait_for_claimed_key(&worker).await;
        missing_keys.retain(|key| *key != claimed_key);
    }
    Ok(worker.close().await?)
}
