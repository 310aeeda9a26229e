//! The general claim path: polls without locking, then locks the due rows, runs `transition`, and stores the changes.

use std::time::Duration;

use expiry_core::backend::transition::{self, Phase};
use expiry_core::backend::{Millis, StoreClaims};
use expiry_core::{ClaimRequest, Key, Token};

use crate::changes::Changes;
use crate::dialect::{Dialect, WriteQuery};
use crate::driver::Statement;
use crate::page::{self, PartialRow};
use crate::row::{CANCELLED, RUNNING, Row, join_with_commas};
use crate::session::Session;

/// The ranges of the time index that a claim reads: pending timers, then the three leased states.
const STATE_RANGES: [&str; 4] = ["state IS NULL", "state = 1", "state = 2", "state = 3"];

/// Marks the claims of processes that release their leases if the response is lost. Version 1 does not release them.
pub const CLAIM_TAG: &str = "/* expiry_releasable_claim */";

/// Delay before the next claim when due rows were locked.
pub const LOCKED_ROW_RETRY_DELAY: Duration = Duration::from_millis(50);

pub async fn claim_timers<D: Dialect>(
    session: &mut Session<'_, D>,
    request: ClaimRequest,
    token: Token,
) -> sqlx::Result<StoreClaims> {
    session.commit_tag = CLAIM_TAG;
    loop {
        let (claims, has_cleaned_rows) = claim_once(session, request, token).await?;
        // Rows that yield no claim, such as expired leases of cancelled timers, must not hide later due rows.
        if !(has_cleaned_rows && claims.timers.is_empty()) {
            return Ok(claims);
        }
    }
}

/// Returns the claims, and whether it changed a row that yielded no claim.
async fn claim_once<D: Dialect>(
    session: &mut Session<'_, D>,
    request: ClaimRequest,
    token: Token,
) -> sqlx::Result<(StoreClaims, bool)> {
    let (queue, limit) = (session.queue, request.limit);
    let earliest_due_sql =
        format!("{}{}", session.database.sql.read_prefix, build_earliest_due_query::<D>(queue, None));
    let row = session.read_rows(earliest_due_sql).await?.pop().ok_or(sqlx::Error::RowNotFound)?;
    let earliest_due = read_earliest_due::<D>(&row)?;
    let polled_at = match D::SERVER_STATE_COLUMNS {
        Some(_) => session.decode_server_state(&row, STATE_RANGES.len())?,
        None => std::time::SystemTime::now(),
    };
    session.check_writable()?;
    let due_by = Millis::floor(polled_at);
    let due_ranges = STATE_RANGES.iter().zip(earliest_due).filter(|(_, due)| due.is_some_and(|due| due <= due_by));
    let columns = page::build_columns(limit * due_ranges.clone().count().max(1));
    let mut lock = Statement::default();
    for (states, _) in due_ranges {
        lock.append_statement(session.build_write(WriteQuery::LockDueRows {
            columns: &columns,
            states,
            due_by,
            limit,
        }));
    }
    if lock.sql.is_empty() {
        let next_due = earliest_due.into_iter().flatten().min();
        return Ok((StoreClaims { timers: Vec::new(), store_time: polled_at, next_due, is_partial: false }, false));
    }

    let (mut transaction, rows, store_time) = session.begin_transaction(lock).await?;
    let now = Millis::floor(store_time);
    let mut rows = rows.iter().map(PartialRow::read::<D>).collect::<sqlx::Result<Vec<_>>>()?;
    rows.sort_by_key(|partial| partial.row.record.as_ref().map(|record| record.next_claim));
    let is_truncated = rows.len() > limit;
    rows.truncate(limit);
    let is_truncated = page::truncate_rows(&mut rows) || is_truncated;
    let rows = page::load_payloads(&mut transaction, "", rows).await?;

    let (mut timers, mut leased_keys, mut changes, mut has_cleaned_rows) =
        (Vec::new(), Vec::new(), Changes::default(), false);
    for row in &rows {
        let mut record = row.record.clone();
        let was_pending = record.as_ref().is_some_and(|record| record.phase == Phase::Pending);
        let claim = transition::claim_record(&mut record, &row.key(), token, request.lease, now);
        match record {
            Some(_) if was_pending && claim.is_some() => leased_keys.push(&row.key[..]),
            Some(_) if record == row.record && !row.is_unreadable => continue,
            Some(record) => changes.updated.push((&row.key, record)),
            None => changes.deleted.push(&row.key),
        }
        report_if_unreadable(row);
        has_cleaned_rows |= claim.is_none();
        timers.extend(claim);
    }

    let mut last = Statement::default();
    if !leased_keys.is_empty() {
        let (token, until) = (token.0 as i64, now + request.lease);
        last = transaction.build_write(WriteQuery::Lease { keys: &leased_keys, token, until });
    }
    if timers.len() < limit && !has_cleaned_rows && !is_truncated {
        last.sql += &build_earliest_due_query::<D>(queue, None);
        last.sql += &build_earliest_due_query::<D>(queue, Some(due_by));
    }
    let next_due = match &changes.commit(transaction, last).await?[..] {
        [all, later] => {
            let is_any_locked = read_earliest_due::<D>(all)?.into_iter().flatten().any(|due| due <= due_by);
            let retry_at = is_any_locked.then(|| now + LOCKED_ROW_RETRY_DELAY);
            read_earliest_due::<D>(later)?.into_iter().flatten().chain(retry_at).min()
        }
        _ => Some(now),
    };
    Ok((StoreClaims { timers, store_time, next_due, is_partial: false }, has_cleaned_rows))
}

/// The rows that are leased under one of `tokens`.
pub async fn find_leases<D: Dialect>(
    session: &mut Session<'_, D>,
    tokens: &[Token],
) -> sqlx::Result<Vec<(Key, Token)>> {
    let (prefix, queue) = (&session.database.sql.read_prefix, session.queue);
    let states = format!("state BETWEEN {RUNNING} AND {CANCELLED}");
    let (table, tokens) =
        (D::format_table_by_state(queue, &states), join_with_commas(tokens.iter().map(|token| token.0 as i64)));
    let sql = format!(
        "{prefix}SELECT timer_key, token FROM {table} WHERE queue = {queue} AND {states} AND token IN ({tokens})"
    );
    let read_lease = |row: &D::Row| {
        let key = String::from_utf8_lossy(&D::read_bytes(row, 0)?.unwrap_or_default()).as_ref().into();
        Ok((key, Token(D::read_int(row, 1)?.unwrap_or_default() as u64)))
    };
    session.read_rows(sql).await?.iter().map(read_lease).collect()
}

pub fn report_if_unreadable(row: &Row) {
    if row.is_unreadable {
        tracing::warn!(key = ?row.key(), "quarantined an unreadable row as a dead timer");
    }
}

/// Selects the earliest `due` in each of [`STATE_RANGES`], then the server's clock and read-only flag.
fn build_earliest_due_query<D: Dialect>(queue: i32, after: Option<Millis>) -> String {
    let after = after.map(|time| format!("AND due > {}", time.0)).unwrap_or_default();
    let earliest_due = STATE_RANGES.map(|range| {
        format!("(SELECT due FROM {} WHERE queue = {queue} AND {range} {after} ORDER BY due LIMIT 1)", D::TABLE_BY_TIME)
    });
    format!("SELECT {}, {};", join_with_commas(earliest_due), D::SERVER_STATE_COLUMNS.unwrap_or("NULL, 0"))
}

fn read_earliest_due<D: Dialect>(row: &D::Row) -> sqlx::Result<[Option<Millis>; STATE_RANGES.len()]> {
    let mut earliest_due = [None; STATE_RANGES.len()];
    for (column, due) in earliest_due.iter_mut().enumerate() {
        *due = D::read_int(row, column)?.map(|due| Millis(due.max(0) as u64));
    }
    Ok(earliest_due)
}
