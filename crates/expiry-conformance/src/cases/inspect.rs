//! The inspection calls: `get`, `list` and `stats`.

use super::prelude::*;

pub async fn get_and_stats_reflect_each_timer_state(fixture: &Fixture) -> Result<()> {
    if fixture.check_unkeyed().await {
        return Ok(());
    }
    assert_eq!((fixture.get("order").await?, fixture.stats().await?), (None, Stats::default()));
    let deadline = compute_time_after(NO_DELAY) - HOUR;
    fixture.schedule_all([Timer::at("order", deadline).payload("eu-store"), Timer::after("later", HOUR)]).await?;
    let mut expected = fixture.get_existing("order").await?;
    let TimerInfo { key, payload, state, attempts, claimed, last_error, next_claim, .. } = expected.clone();
    assert_eq!((key.as_str(), &payload[..], expected.deadline), ("order", &b"eu-store"[..], deadline));
    assert_eq!((state, attempts, claimed, last_error, next_claim), (State::Pending, 0, false, None, Some(deadline)));
    let stats = fixture.stats().await?;
    assert_eq!((stats.pending, stats.due, stats.running, stats.dead), (2, 1, 0, 0));
    assert!(stats.oldest_due.is_some_and(|age| (HOUR - ms(2)..HOUR + TEST_TIMEOUT).contains(&age)), "{stats:?}");

    let requested_at = now();
    let claim = fixture.claim_key("order", HOUR).await?;
    let running = fixture.get_existing("order").await?;
    let next_claim = running.next_claim;
    assert!(
        next_claim.is_some_and(|end| (requested_at + HOUR - ms(1)..=compute_time_after(HOUR)).contains(&end)),
        "{running:?}"
    );
    (expected.state, expected.attempts, expected.claimed, expected.next_claim) = (State::Running, 1, true, next_claim);
    assert_eq!(running, expected);
    let mut expected_stats = Stats::default();
    (expected_stats.pending, expected_stats.running) = (1, 1);
    assert_eq!(fixture.stats().await?, expected_stats);

    fixture.apply_outcome(&claim, create_dead_outcome()).await?;
    (expected.state, expected.next_claim, expected.last_error) = (State::Dead, None, Some("permanent failure".into()));
    assert_eq!(fixture.get_existing("order").await?, expected);
    (expected_stats.running, expected_stats.dead) = (0, 1);
    assert_eq!(fixture.stats().await?, expected_stats);
    Ok(())
}

pub async fn list_returns_every_match_across_pages(fixture: &Fixture) -> Result<()> {
    if fixture.check_unkeyed().await {
        return Ok(());
    }
    fixture.schedule_and_claim("order:running").await?;
    let dead_claim = fixture.schedule_and_claim("order:dead").await?;
    fixture.apply_outcome(&dead_claim, create_dead_outcome()).await?;
    let patterns = ["a%1", "a_1", "a*1", "a?1", "a[b]", "a\\1", "ab1", "Ab1", "é1", "\u{10ffff}1"];
    fixture.schedule_all(create_timers(120, HOUR).chain(patterns.map(|key| Timer::after(key, HOUR)))).await?;

    let list_keys = async |state, prefix: &str, limit| {
        let timers = fixture.list_all(ListQuery { state, prefix: prefix.into(), limit, cursor: None }).await?;
        Ok::<Vec<_>, Error>(timers.into_iter().map(|info| info.key).collect())
    };
    assert_eq!(list_keys(None, "", ListQuery::MAX_LIMIT).await?.len(), 132);
    assert_each_key_once(&list_keys(Some(State::Pending), "order:", 50).await?, 120);
    assert_eq!(list_keys(Some(State::Running), "", 100).await?, ["order:running"]);
    assert_eq!(list_keys(Some(State::Dead), "order", 1).await?, ["order:dead"]);
    for key in patterns {
        assert_eq!(list_keys(None, key.trim_end_matches('1'), 100).await?, [key], "the prefix should match literally");
    }
    Ok(())
}

pub async fn remaining_time_counts_down_to_zero(fixture: &Fixture) -> Result<()> {
    if fixture.check_unkeyed().await {
        return Ok(());
    }
    let started_at = now();
    fixture.schedule_all([Timer::after("pending", HOUR), Timer::at("overdue", started_at - HOUR)]).await?;
    sleep(ms(50)).await;
    let remaining_time = fixture.get_existing("pending").await?.remaining_time();
    let elapsed = now().duration_since(started_at).unwrap_or_default();
    assert!((HOUR - elapsed..=HOUR - ms(45)).contains(&remaining_time), "{remaining_time:?} remain after {elapsed:?}");
    assert_eq!(fixture.get_existing("overdue").await?.remaining_time(), Duration::ZERO);
    Ok(())
}
