//! The contents of the two logs, and writes and deletions by other programs.

use std::time::Duration;

use anyhow::Result;
use expiry_core::{Claim, ErrorKind, Key, Outcome, Settled, Settlement, Severity, Timer};
use rdkafka::admin::AdminOptions;
use rdkafka::message::{Headers, Message};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use rdkafka::{Offset, TopicPartitionList};

use crate::support::*;

fn count_stored_bytes(fixture: &Fixture) -> usize {
    let records = ["commands", "state"].into_iter().flat_map(|suffix| fixture.read_records(suffix));
    records.map(|record| record.payload().map_or(0, <[u8]>::len)).sum()
}

#[tokio::test]
async fn compaction_removes_obsolete_records_and_keeps_pending_timers() -> Result<()> {
    let fixture = Fixture::new();
    let first = fixture.open("partitions=1").await?;
    let timer = |key: String, delay, payload: u8| Timer::after(key, delay).payload(vec![payload; 1000]);
    first.schedule(Timer::after("running", NOW).payload("kept")).await?;
    let running = claim_all(&first).await?.remove("running").unwrap();
    // More than one batch, so that the compaction takes several steps.
    schedule_timers(&first, (0..600).map(|index| timer(format!("stays:{index:03}"), HOUR, 0))).await?;
    for round in 0..10 {
        let keys = (0..1000).map(|index| format!("paid:{round}:{index}"));
        schedule_timers(&first, keys.clone().map(|key| timer(key, NOW, 0))).await?;
        first.cancel_many(keys.map(Key::from).collect()).await?;
    }
    schedule_timers(&first, (0..600).map(|index| timer(format!("stays:{index:03}"), NOW, 1))).await?;

    let pending_bytes = 600 * 1024;
    wait_until("the 11 MB of obsolete records are deleted", async || {
        first.backend().wait_until_due().await.unwrap();
        fixture.read_records("commands").len() <= 1 && count_stored_bytes(&fixture) < 2 * pending_bytes + 40_000
    })
    .await;
    first.close().await?;

    let second = fixture.open("").await?;
    let claims = claim_all(&second).await?;
    assert!(
        claims.keys().cloned().eq((0..600).map(|index| format!("stays:{index:03}"))),
        "claimed {:?}",
        claims.keys()
    );
    assert!(claims.values().all(|claim| claim.payload == vec![1; 1000] && claim.attempt == 1));
    assert_eq!(second.get("running").await?.unwrap().payload, "kept");

    let done = claims.into_values().chain([running]);
    let done = done.map(|claim| Settlement { key: claim.key, token: claim.token, outcome: Outcome::Done });
    assert!(
        second
            .backend()
            .settle_claims(done.collect())
            .await?
            .into_iter()
            .all(|result| matches!(result, Ok(Settled::Applied)))
    );
    wait_until("the topics are almost empty", async || count_stored_bytes(&fixture) < 1000).await;
    Ok(second.close().await?)
}

#[tokio::test]
async fn late_batch_of_former_owner_is_void() -> Result<()> {
    let fixture = Fixture::new();
    let former_owner = fixture.open("partitions=1").await?;
    former_owner.schedule(Timer::after("paid", HOUR)).await?;
    claim_all(&former_owner).await?;
    former_owner.close().await?;
    let mut batches = fixture.read_records("state").into_iter();
    let late_batch = batches.find(|batch| batch.payload().unwrap().windows(4).any(|bytes| bytes == b"paid")).unwrap();

    let owner = fixture.open("").await?;
    owner.cancel("paid").await?;
    claim_all(&owner).await?;
    fixture.append_record("state", late_batch.payload()).await;
    assert_eq!(owner.get("paid").await?, None);
    owner.schedule(Timer::after("unpaid", NOW)).await?;
    assert_eq!(claim_keys(&owner).await?, ["unpaid"]);
    let takeovers = fixture.read_records("state").iter().filter(|record| record.payload() == Some(TAKEOVER)).count();
    assert_eq!(takeovers, 2, "a void batch should not make the owner replay");
    owner.close().await?;

    assert_eq!(fixture.open("").await?.get("paid").await?, None);
    Ok(())
}

#[tokio::test]
async fn fenced_owner_returns_no_claim_before_next_takeover() -> Result<()> {
    let fixture = Fixture::new();
    let queue = fixture.open("partitions=1").await?;
    claim_all(&queue).await?;
    fixture.append_record("state", Some(TAKEOVER)).await;
    queue.schedule(Timer::after("order", NOW)).await?;

    let claim = claim_all(&queue).await?.remove("order").unwrap();
    // If it had returned the claim of its void batch, no other process would see the lease.
    assert_eq!((claim.attempt, fixture.open("").await?.stats().await?.running), (1, 1));
    Ok(queue.close().await?)
}

#[tokio::test]
async fn foreign_and_corrupt_records_are_quarantined_and_reported() -> Result<()> {
    let fixture = Fixture::new();
    let queue = fixture.open("partitions=1").await?;
    queue.schedule(Timer::after("before", NOW)).await?;
    let original = fixture.read_records("commands").pop().unwrap();
    let mut corrupt = original.payload().unwrap().to_vec();
    corrupt[20] ^= 1;
    fixture.append_record("commands", Some(&corrupt)).await;
    fixture.append_record("commands", None).await;
    fixture.append_record("state", Some(b"{}")).await;
    // A transaction ends in a marker, an offset for which no consumer receives a record.
    let producer: FutureProducer = create_client_config().set("transactional.id", &fixture.name).create()?;
    producer.init_transactions(TEST_TIMEOUT)?;
    producer.begin_transaction()?;
    let topic = fixture.get_topic_name("commands");
    producer.send(FutureRecord::<(), _>::to(&topic).payload("hello"), TEST_TIMEOUT).await.unwrap();
    producer.commit_transaction(TEST_TIMEOUT)?;

    assert_eq!(queue.stats().await?.pending, 1);
    assert_eq!(claim_keys(&queue).await?, ["before"]);
    queue.schedule(Timer::after("after", NOW)).await?;
    assert_eq!(claim_keys(&queue).await?, ["after"]);

    let rejected = fixture.read_records("rejected");
    let values: Vec<_> = rejected.iter().map(Message::payload).collect();
    assert_eq!(values, [Some(&b"{}"[..]), Some(&corrupt), None, Some(b"hello")]);
    let headers: Vec<_> = rejected[1].headers().unwrap().iter().map(|header| header.value.unwrap()).collect();
    assert_eq!(headers, [format!("{topic}/0/{}", original.offset() + 1).as_bytes(), b"its checksum does not match"]);
    let finding = queue.diagnose().await?.into_iter().find(|finding| finding.check == "rejected records").unwrap();
    assert!(finding.severity == Severity::Warning && finding.message.contains("holds 4"), "{finding:?}");
    Ok(queue.close().await?)
}

#[tokio::test]
async fn record_in_later_format_is_not_skipped() -> Result<()> {
    let fixture = Fixture::new();
    let queue = fixture.open("partitions=1").await?;
    let record = b"XPRY\x02C";
    fixture.append_record("commands", Some(&[&record[..], &crc32fast::hash(record).to_be_bytes()].concat())).await;

    for error in [claim_all(&queue).await.unwrap_err(), queue.stats().await.unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert_message_contains(&error, "upgrade this process");
    }
    assert_eq!(fixture.read_records("commands").len(), 1);
    Ok(queue.close().await?)
}

#[tokio::test]
async fn owner_continues_after_operator_deletes_commands() -> Result<()> {
    let fixture = Fixture::new();
    let queue = fixture.open("partitions=1").await?;
    queue.schedule(Timer::after("deleted", NOW)).await?;
    queue.schedule(Timer::after("left", NOW)).await?;
    let mut start_offsets = TopicPartitionList::new();
    let last_offset = fixture.read_records("commands").pop().unwrap().offset();
    start_offsets.add_partition_offset(&fixture.get_topic_name("commands"), 0, Offset::Offset(last_offset))?;
    create_admin()
        .delete_records(&start_offsets, &AdminOptions::new().operation_timeout(Some(Duration::from_secs(30))))
        .await?;

    assert_eq!(queue.stats().await?.pending, 1);
    assert_eq!(claim_keys(&queue).await?, ["left"]);
    Ok(queue.close().await?)
}

/// On a real stale leader, the owner's metadata refresh usually hides a missing barrier, so this reads the log.
#[tokio::test]
async fn claim_follows_barrier_sent_after_deadline() -> Result<()> {
    /// The envelope, the partition count and the sender's clock.
    const EMPTY_COMMAND_BYTES: usize = 22;
    let fixture = Fixture::new();
    let queue = fixture.open("partitions=1").await?;
    claim_all(&queue).await?;
    queue.schedule(Timer::after("order", NOW)).await?;
    let claim = claim_all(&queue).await?.remove("order").unwrap();

    let barrier = fixture.read_records("commands").pop().unwrap();
    assert_eq!(barrier.payload().unwrap().len(), EMPTY_COMMAND_BYTES);
    assert!(barrier.timestamp().to_millis() >= Some(claim.deadline.0 as i64), "{barrier:?} precedes {claim:?}");
    Ok(queue.close().await?)
}

/// Completes a timer, and then stores its `schedule` record again, as the sender's retry can.
async fn check_resent_command_is_skipped(should_take_over: bool) -> Result<()> {
    let fixture = Fixture::new();
    let mut queue = fixture.open("partitions=1&timeout=60s").await?;
    queue.schedule(Timer::after("finished", NOW)).await?;
    let original = fixture.read_records("commands").pop().unwrap();
    let Claim { key, token, .. } = claim_all(&queue).await?.remove("finished").unwrap();
    let results = queue.backend().settle_claims(vec![Settlement { key, token, outcome: Outcome::Done }]).await?;
    assert!(matches!(results[..], [Ok(Settled::Applied)]), "{results:?}");
    if should_take_over {
        // The owner deletes the first, empty command, and would delete `original` in the same request.
        wait_until("commands are deleted", async || fixture.read_records("commands")[0].offset() > 0).await;
        queue.close().await?;
        queue = fixture.open("").await?;
    }

    let (producer, topic): (FutureProducer, _) = (create_client_config().create()?, fixture.get_topic_name("commands"));
    let copy = FutureRecord { key: original.key(), payload: original.payload(), ..FutureRecord::to(&topic) };
    producer.send(copy, TEST_TIMEOUT).await.unwrap();
    queue.schedule(Timer::after("later", NOW)).await?;
    let inspected = queue.get("finished").await?;
    assert_eq!((claim_keys(&queue).await?, inspected), (vec!["later".to_owned()], None));
    Ok(queue.close().await?)
}

#[tokio::test]
async fn resent_command_does_not_restore_finished_timer() -> Result<()> {
    check_resent_command_is_skipped(false).await
}

#[tokio::test]
async fn resent_command_does_not_restore_finished_timer_after_takeover() -> Result<()> {
    check_resent_command_is_skipped(true).await
}
