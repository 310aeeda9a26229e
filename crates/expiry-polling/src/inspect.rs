//! The read-only calls `get` and `stats`.

use std::time::Duration;

use expiry_core::backend::Millis;
use expiry_core::{Stats, TimerInfo};

use crate::dialect::{Dialect, ReadQuery};
use crate::row::{CANCELLED, REPLACED, RUNNING, Row};
use crate::session::Session;

pub async fn get_timer<D: Dialect>(session: &mut Session<'_, D>, key: &str) -> sqlx::Result<Option<TimerInfo>> {
    let select = D::build_read_sql(session.queue, ReadQuery::SelectRows { keys: &[key.as_bytes()] });
    let sql = format!("{}{select};", session.database.sql.read_prefix);
    let (rows, now) = session.read_with_clock(sql).await?;
    Ok(rows.first().map(Row::read::<D>).transpose()?.and_then(|row| row.to_info(Millis::floor(now))))
}

/// Counts ranges of the time index, in one statement so that the counts are consistent.
pub async fn read_stats<D: Dialect>(session: &mut Session<'_, D>) -> sqlx::Result<Stats> {
    let now = Millis::floor(session.read_with_clock(String::new()).await?.1).0 as i64;
    let expired_leases = format!("state IN ({RUNNING}, {REPLACED}) AND due <= {now}");
    let claimable_from = "CASE WHEN deadline > due THEN deadline ELSE due END";
    let values = [
        ("count(*)", format!("state IS NULL AND due <= {now}")),
        ("count(*)", format!("state IS NULL AND due > {now}")),
        ("count(*)", format!("{expired_leases} AND {claimable_from} <= {now}")),
        ("count(*)", format!("state IN ({RUNNING}, {REPLACED})")),
        ("count(*)", format!("state = {RUNNING} AND due > {now}")),
        ("count(*)", format!("state > {CANCELLED}")),
        ("due", format!("state IS NULL AND due <= {now} ORDER BY due LIMIT 1")),
        (&format!("min({claimable_from})"), format!("{expired_leases} AND {claimable_from} <= {now}")),
    ];
    let (table, queue) = (D::TABLE_BY_TIME, session.queue);
    let values = values.map(|(value, rest)| format!("(SELECT {value} FROM {table} WHERE queue = {queue} AND {rest})"));
    let (read_prefix, count_prefix) = (&session.database.sql.read_prefix, session.database.sql.count_prefix);
    let sql = format!("{read_prefix}{count_prefix}SELECT {}", values.join(", "));
    let row = session.read_rows(sql).await?.pop().ok_or(sqlx::Error::RowNotFound)?;

    let count = |column| D::read_int(&row, column).map(|count| count.unwrap_or(0) as u64);
    let (due_count, future_count, expired_count, leased_count, running) =
        (count(0)?, count(1)?, count(2)?, count(3)?, count(4)?);
    let oldest_due = D::read_int(&row, 6)?.into_iter().chain(D::read_int(&row, 7)?).min();
    let mut stats = Stats::default();
    stats.pending = due_count + future_count + leased_count - running;
    stats.due = due_count + expired_count;
    stats.running = running;
    stats.dead = count(5)?;
    stats.oldest_due = oldest_due.map(|due| Duration::from_millis(now.abs_diff(due)));
    Ok(stats)
}
