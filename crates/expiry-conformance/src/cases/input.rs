//! Rule 7: input is stored unchanged or rejected with a specific error.

use std::fmt::Debug;

use expiry_core::backend::Millis;

use super::prelude::*;

/// Asserts that `result` is a permanent `InvalidInput` error whose message contains `cause`.
#[track_caller]
fn assert_rejected<T: Debug>(result: Result<T, impl Into<Error>>, cause: &str) {
    let error: Error = result.expect_err("invalid input was accepted").into();
    assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error:?}");
    assert!(error.is_permanent() && error.to_string().contains(cause), "{error:?} should mention {cause:?}");
}

/// Returns invalid keys, each with a substring of its expected error message.
fn list_invalid_keys() -> [(String, &'static str); 4] {
    [(String::new(), "empty"), ("k".repeat(513), "512"), ("é".repeat(257), "512"), ("a\0b".into(), "NUL")]
}

pub async fn keys_round_trip_unchanged(fixture: &Fixture) -> Result<()> {
    let similar_keys =
        ["a", "A", "a ", " a", " ", "é", "e\u{301}", "e", "ß", "ss", "1", "01", "1.0", "1e0", "😀", "😁"];
    let syntax_keys =
        ["'; DROP TABLE timers; --", "\"", "\\", "%", "_", "*", "?", "$1", "{a}", "{", "]]", "a,b", "NULL"];
    let separator_keys = ["a:b", "a\tb", "a\r\nb", "\u{1}", "\u{2}", "a\u{1}b\u{2}c", "\u{7f}", "\u{10ffff}"];
    let longest = ["k".repeat(512), "k".repeat(511) + "l", "😀".repeat(128)];
    let mut all_keys: Vec<_> = similar_keys.into_iter().chain(syntax_keys).chain(separator_keys).collect();
    all_keys.extend(longest.iter().map(String::as_str));
    all_keys.sort_unstable();

    let timer = |key: &&str| Timer::after(*key, NO_DELAY).payload(key.to_string());
    let (single_keys, batched_keys) = all_keys.split_at(all_keys.len() / 2);
    let mut results = fixture.schedule_many(batched_keys.iter().map(timer).collect()).await?;
    for key in single_keys {
        results.push(fixture.schedule(timer(key)).await?);
    }
    assert_eq!(results, vec![fixture.get_expected_status(Scheduled::Created); all_keys.len()]);
    if !fixture.check_unkeyed().await {
        let listed = fixture.list_all(ListQuery::default()).await?;
        assert_eq!(listed.iter().map(|info| info.key.as_str()).collect::<Vec<_>>(), all_keys);
        for key in ["A", "a ", "e\u{301}", "%", &longest[1]] {
            assert_eq!(fixture.get_existing(key).await?.payload, key);
        }
    }

    let runs = RunningWorkers::from_worker(fixture.create_worker()).stop_after_runs(all_keys.len()).await?;
    assert_eq!(collect_sorted_keys(&runs), all_keys);
    assert!(runs.iter().all(|run| run.payload == run.key.as_str()), "{runs:?}");
    fixture.assert_empty().await
}

pub async fn payloads_round_trip_unchanged(fixture: &Fixture) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(7);
    let mut payloads = vec![vec![], vec![0], vec![b' '], (0..=255).collect(), b"\xff\xfe'\"\\\r\n".to_vec()];
    // The total size exceeds the request size limit of most servers.
    payloads.extend((0..20).map(|_| {
        let mut largest = vec![0; Timer::MAX_PAYLOAD_BYTES];
        random.fill(&mut largest);
        largest
    }));
    fixture
        .schedule_all(
            create_timers(payloads.len(), NO_DELAY)
                .zip(&payloads)
                .map(|(timer, payload)| timer.payload(payload.clone())),
        )
        .await?;

    // Twice, because a retry writes the timer again.
    for outcome in [create_immediate_retry(), Outcome::Done] {
        let mut claims = fixture.claim_many(payloads.len(), HOUR).await?;
        claims.sort_by_key(|claim| claim.key.clone());
        for (claim, payload) in claims.iter().zip(&payloads) {
            assert!(claim.payload == payload[..], "the payload of {claim:?} changed");
        }
        collect_results(
            fixture
                .backend()
                .settle_claims(claims.iter().map(|claim| create_settlement(claim, outcome.clone())).collect())
                .await?,
        )?;
    }
    Ok(())
}

pub async fn schedule_accepts_deadlines_up_to_year_9999(fixture: &Fixture) -> Result<()> {
    const DAY: Duration = Duration::from_hours(24);
    let max_time = SystemTime::from(Millis::MAX);
    // These include times that overflow 32 bits of milliseconds and 32 bits of seconds.
    let times = [
        compute_time_after(25 * DAY),
        compute_time_after(50 * DAY),
        compute_time_after(800 * DAY),
        UNIX_EPOCH + ms(1000 << 32),
        max_time - ms(1),
        max_time,
    ];
    fixture.schedule_all(times.iter().enumerate().map(|(number, time)| Timer::at(format_key(number), *time))).await?;
    fixture.schedule(Timer::after("millennia", 365 * 7000 * DAY)).await?;
    if !fixture.check_unkeyed().await {
        let listed = fixture.list_all(ListQuery::default()).await?;
        assert!(listed[0].deadline > now() + 365 * 6999 * DAY, "{listed:?}");
        assert_eq!(listed[1..].iter().map(|info| info.deadline).collect::<Vec<_>>(), times);
    }
    fixture.assert_nothing_due().await
}

pub async fn schedule_rejects_invalid_timer_and_writes_nothing(fixture: &Fixture) -> Result<()> {
    let mut invalid_inputs = vec![
        (Timer::after("order", NO_DELAY).payload(vec![0; Timer::MAX_PAYLOAD_BYTES + 1]), "256 KiB"),
        (Timer::at("order", SystemTime::from(Millis::MAX) + Duration::from_nanos(100)), "9999"),
        (Timer::new("order", Deadline::At(Millis(u64::MAX))), "9999"),
        (Timer::after("order", 8000 * 366 * 24 * HOUR), "9999"),
        (Timer::after("order", Duration::MAX), "9999"),
    ];
    invalid_inputs.extend(list_invalid_keys().map(|(key, cause)| (Timer::after(key, NO_DELAY), cause)));
    for (timer, cause) in invalid_inputs {
        assert_rejected(fixture.schedule(timer.clone()).await, cause);
        let batch = create_timers(2, NO_DELAY).chain([timer]).chain(create_timers(1, NO_DELAY)).collect();
        let result = fixture.schedule_many(batch).await;
        assert_rejected(result.clone(), cause);
        assert_rejected(result, "item 2");
    }
    assert!(fixture.schedule_many(Vec::new()).await?.is_empty());
    fixture.assert_empty().await
}

pub async fn every_call_rejects_invalid_key(fixture: &Fixture) -> Result<()> {
    if fixture.check_unkeyed().await {
        return Ok(());
    }
    fixture.schedule(Timer::after("order", HOUR)).await?;
    let before = fixture.get_existing("order").await?;
    for (key, cause) in list_invalid_keys() {
        assert_rejected(fixture.cancel(&key).await, cause);
        assert_rejected(fixture.cancel_many(vec!["order".into(), (&key).into()]).await, cause);
        assert_rejected(fixture.reschedule(&key, HOUR.into()).await, cause);
        assert_rejected(fixture.get(&key).await, cause);
        assert_rejected(fixture.retry(&key).await, cause);
        if !key.is_empty() {
            assert_rejected(fixture.list(ListQuery { prefix: key, ..ListQuery::default() }).await, cause);
        }
    }
    assert_rejected(fixture.reschedule("order", Duration::MAX.into()).await, "9999");
    for limit in [0, ListQuery::MAX_LIMIT + 1] {
        assert_rejected(fixture.list(ListQuery { limit, ..ListQuery::default() }).await, "limit");
    }
    // The cursor format is backend-specific, so an arbitrary string may be a valid cursor.
    for cursor in ["", "'\0é", "99999999999999999999999:1"] {
        let page = fixture.list(ListQuery { cursor: Some(cursor.into()), ..ListQuery::default() }).await;
        assert!(page.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::InvalidInput), "{page:?}");
    }
    assert!(fixture.cancel_many(Vec::new()).await?.is_empty());
    assert_eq!(fixture.get_existing("order").await?, before);
    Ok(())
}

pub async fn invalid_claim_or_settlement_changes_nothing(fixture: &Fixture) -> Result<()> {
    fixture.schedule(Timer::after("order", NO_DELAY)).await?;
    let invalid_leases = [NO_DELAY, ClaimRequest::MAX_LEASE + ms(1), Duration::MAX];
    assert_rejected(fixture.backend().claim_timers(ClaimRequest { limit: 0, lease: HOUR }).await, "limit");
    for lease in invalid_leases {
        assert_rejected(fixture.backend().claim_timers(ClaimRequest { limit: 1, lease }).await, "lease");
    }
    let largest = ClaimRequest { limit: usize::MAX, lease: ClaimRequest::MAX_LEASE };
    let claim = await_with_timeout("the timer", async {
        loop {
            if let Some(claim) = claim_or_wait(&fixture.queue, largest).await?.pop() {
                return Ok::<_, Error>(claim);
            }
        }
    });
    let claim = claim.await?;
    assert_eq!(claim.attempt, 1);

    let out_of_range = Deadline::After(Duration::MAX);
    let mut invalid_inputs = vec![(Outcome::Snooze(out_of_range), "9999"), (Outcome::Again(out_of_range), "9999")];
    invalid_inputs.extend(invalid_leases.map(|lease| (Outcome::Extend(lease), "lease")));
    for (outcome, cause) in invalid_inputs {
        assert_rejected(
            fixture
                .backend()
                .settle_claims(vec![
                    create_settlement(&claim, create_immediate_retry()),
                    create_settlement(&claim, outcome),
                ])
                .await,
            cause,
        );
    }
    assert!(fixture.backend().settle_claims(Vec::new()).await?.is_empty());
    fixture.apply_outcome(&claim, Outcome::Done).await?;
    fixture.assert_empty().await
}

pub async fn queue_rejects_invalid_names_and_accepts_maximum_length(fixture: &Fixture) -> Result<()> {
    for name in ["", &"q".repeat(65), "a b", "a.b", "a/b", "a:b", "{a}", "a'b", "é", "a\0"] {
        assert_rejected(fixture.queue.queue(name).await, "queue name");
    }
    let longest = fixture.open_sibling(&format!("{:_<60}-Az9", fixture.queue_name())).await?;
    longest.schedule(Timer::after("order", NO_DELAY)).await?;
    assert_eq!(
        collect_sorted_keys(&RunningWorkers::from_worker(Worker::new(longest)).stop_after_runs(1).await?),
        ["order"]
    );
    Ok(())
}

pub async fn settle_accepts_any_error_text_and_backoff(fixture: &Fixture) -> Result<()> {
    let special_characters = "it's \"100%\" \\ \u{1}\u{2}\r\n😀";
    let outcomes = [
        Outcome::Dead { error: special_characters.into() },
        Outcome::Dead { error: String::new() },
        Outcome::Retry { after: Duration::MAX, error: format!("\0{}", "é".repeat(100_000)) },
        Outcome::Release { after: Duration::MAX },
    ];
    fixture.schedule_all(create_timers(outcomes.len(), NO_DELAY)).await?;
    let mut claims = fixture.claim_many(outcomes.len(), HOUR).await?;
    claims.sort_by_key(|claim| claim.key.clone());
    for (claim, outcome) in claims.iter().zip(outcomes) {
        fixture.apply_outcome(claim, outcome).await?;
    }
    if !fixture.check_unkeyed().await {
        let listed = fixture.list_all(ListQuery::default()).await?;
        let errors: Vec<_> = listed.iter().map(|info| info.last_error.as_deref()).collect();
        assert_eq!(errors, [Some(special_characters), Some(""), Some(&format!(" {}", "é".repeat(511))), None]);
        assert!(listed[2..].iter().all(|info| info.next_claim == Some(Millis::MAX.into())), "{listed:?}");
    }
    fixture.assert_nothing_due().await
}

pub async fn history_round_trips_through_schedule_and_list(fixture: &Fixture) -> Result<()> {
    let create_history =
        |attempts, dead| History { attempts, claimed: true, dead, last_error: Some("it's déclined".into()) };
    let deadline = compute_time_after(NO_DELAY) - HOUR;
    let timers = vec![
        Timer::at("dead", deadline).payload("a").history(create_history(25, true)),
        Timer::at("new", deadline + 2 * HOUR).payload("b"),
        Timer::at("retried", deadline).payload("c").history(create_history(3, false)),
        Timer::at("snoozed", deadline + 2 * HOUR).history(History { claimed: true, ..History::default() }),
        Timer::at("u32-max", deadline + 2 * HOUR).history(create_history(u32::MAX, false)),
    ];
    let stored = fixture.schedule_all(timers.clone()).await;
    if fixture.check_unkeyed().await && stored.is_err() {
        assert_unsupported(stored);
        return fixture.assert_nothing_due().await;
    }
    stored?;
    if fixture.is_keyed() {
        let exported = fixture.list_all(ListQuery::default()).await?;
        assert_eq!(exported.into_iter().map(Timer::from).collect::<Vec<_>>(), timers);
        assert_eq!(fixture.cancel("snoozed").await?, fixture.get_expected_status(Cancelled::TooLate));
    }
    assert_eq!(fixture.claim_key("retried", HOUR).await?.attempt, 4);
    fixture.assert_nothing_due().await
}
