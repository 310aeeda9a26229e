//! Lists timers: dead ones through the index on state and time, and all others in key order.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};

use expiry_core::backend::Millis;
use expiry_core::{Error, ListQuery, Page, Result, State};

use crate::dialect::Dialect;
use crate::page::{self, PartialRow};
use crate::row::{DEAD, RUNNING};
use crate::session::Session;

/// If more dead rows than this have the same `due`, they are scanned in key order, because sorting them for each page
/// is quadratic.
const MAX_SORTED_ROWS: usize = 32_768;
/// Maximum number of keys that such a scan reads for one page.
const MAX_SCAN_ROWS: usize = 65_536;
/// A range that a prefix filters covers at least this many rows, since few of them may match.
const MIN_FILTERED_RANGE_ROWS: usize = 4096;
/// An empty range is followed by the next one, up to this many for one page.
const MAX_RANGES_PER_PAGE: usize = 4;

/// Where a page starts. As text it is `STATE:DUE:SCAN_ROWS`, then `:KEY` if it has one. The key is in hexadecimal
/// because a corrupt row's key need not be UTF-8.
#[derive(Clone)]
pub struct Cursor {
    /// The stored `state` and `due` that a listing of dead timers has reached.
    state: i64,
    due: i64,
    /// How many keys the next page may read, while rows with this `due` are found in key order; otherwise 0.
    scan_rows: usize,
    last_key: Option<Vec<u8>>,
}

impl Cursor {
    pub fn from_query(query: &ListQuery) -> Result<Self> {
        let Some(text) = &query.cursor else { return Ok(Self::from_state(DEAD)) };
        let parse_cursor = || {
            let mut parts = text.splitn(4, ':');
            let (state, due) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
            let scan_rows = MAX_SCAN_ROWS.min(parts.next()?.parse().ok()?);
            Some(Self { state, due, scan_rows, last_key: parts.next().map(hex::decode).transpose().ok()? })
        };
        parse_cursor().ok_or_else(|| Error::invalid_input("invalid cursor; pass the `next` of the previous page"))
    }

    fn from_state(state: i64) -> Self {
        Self { state, due: i64::MIN, scan_rows: 0, last_key: None }
    }

    fn with_due(&self, due: i64) -> Self {
        Self { due, ..Self::from_state(self.state) }
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.state, self.due, self.scan_rows)?;
        self.last_key.as_ref().map_or(Ok(()), |key| write!(f, ":{}", hex::encode(key)))
    }
}

/// The rows that one statement of a listing reads.
struct RowRange {
    table: String,
    condition: String,
    order: &'static str,
    /// Where the listing continues if the range has fewer rows than the limit.
    next: Option<Cursor>,
}

/// `row_limit_hint` stores how many rows fit in recent pages, since MySQL reads a whole payload to get its length.
pub async fn list_timers<D: Dialect>(
    session: &mut Session<'_, D>,
    query: &ListQuery,
    cursor: Cursor,
    row_limit_hint: &AtomicUsize,
) -> sqlx::Result<Page> {
    let (prefix, queue) = (&session.database.sql.read_prefix, session.queue);
    let limit = query.limit.min(row_limit_hint.load(Ordering::Relaxed));
    let (mut next, mut timers) = (Some(cursor), Vec::new());
    for _ in 0..MAX_RANGES_PER_PAGE {
        let Some(mut cursor) = next.take() else { break };
        let RowRange { table, condition, order, next: next_range } =
            plan_range(session, query, &mut cursor, limit).await?;
        let columns = page::build_columns(limit);
        let sql = format!(
            "{prefix}SELECT {columns} FROM {table} WHERE queue = {queue} AND {condition} ORDER BY {order} LIMIT {limit};"
        );
        let (rows, now) = session.read_with_clock(sql).await?;
        let mut rows = rows.iter().map(PartialRow::read::<D>).collect::<sqlx::Result<Vec<_>>>()?;
        let is_full = rows.len() == limit;
        let is_truncated = page::truncate_rows(&mut rows);
        let Some(PartialRow { row: last_row, .. }) = rows.last() else {
            next = next_range;
            continue;
        };
        next = match is_full || is_truncated {
            true => Some(Cursor { due: last_row.stored_due, last_key: Some(last_row.key.clone()), ..cursor }),
            false => next_range,
        };
        row_limit_hint.update(Ordering::Relaxed, Ordering::Relaxed, |hint| match is_truncated {
            true => 2 * rows.len(),
            false => hint.saturating_mul(4),
        });
        let rows = page::load_payloads(session, prefix, rows).await?;
        timers.extend(rows.iter().filter_map(|row| row.to_info(Millis::floor(now))));
        timers.retain(|timer| query.is_match(&timer.key, timer.state));
        break;
    }
    Ok(Page::new(timers, next.as_ref().map(Cursor::to_string)))
}

async fn plan_range<D: Dialect>(
    session: &mut Session<'_, D>,
    query: &ListQuery,
    cursor: &mut Cursor,
    limit: usize,
) -> sqlx::Result<RowRange> {
    let keys = build_key_condition::<D>(query.prefix.as_bytes(), cursor.last_key.as_deref());
    match query.state {
        Some(State::Dead) => {
            let min_range_rows = if query.prefix.is_empty() { 0 } else { MIN_FILTERED_RANGE_ROWS };
            plan_dead_range(session, cursor, &keys, limit.max(min_range_rows)).await
        }
        // The time index finds the few running timers without reading the pending ones.
        Some(State::Running) => Ok(build_state_range::<D>(session.queue, format!("state = {RUNNING}"), &keys, None)),
        _ => Ok(RowRange { table: D::TABLE_BY_KEY.to_owned(), condition: keys, order: "timer_key", next: None }),
    }
}

/// Plans the remaining rows with `cursor.due` or, at the start of a small group of rows with equal `due`, all groups
/// that fit in `limit`.
async fn plan_dead_range<D: Dialect>(
    session: &mut Session<'_, D>,
    cursor: &mut Cursor,
    keys: &str,
    limit: usize,
) -> sqlx::Result<RowRange> {
    let (queue, state, due) = (session.queue, cursor.state, cursor.due);
    if cursor.last_key.is_none() {
        let later_rows = format!("state = {state} AND due >= {due}");
        let (condition, next) = match select_at_offset(session, "due", &later_rows, limit).await? {
            Some(end) => (format!("{later_rows} AND due < {end}"), Some(cursor.with_due(end))),
            None => (later_rows, find_next_state(session, state).await?),
        };
        if next.as_ref().is_none_or(|next| (next.state, next.due) != (state, due)) {
            return Ok(RowRange { order: "due, timer_key", ..build_state_range::<D>(queue, condition, keys, next) });
        }
    }

    let group = format!("state = {state} AND due = {due}");
    let next_group = match due.checked_add(1) {
        Some(due) => Some(cursor.with_due(due)),
        None => find_next_state(session, state).await?,
    };
    if cursor.scan_rows == 0
        && (D::TIME_INDEX_HAS_KEYS || select_at_offset(session, "due", &group, MAX_SORTED_ROWS).await?.is_none())
    {
        return Ok(build_state_range::<D>(queue, group, keys, next_group));
    }
    // The scan shrinks after a full page, and grows after a short one.
    let (prefix, table, offset) = (&session.database.sql.read_prefix, D::TABLE_BY_KEY, cursor.scan_rows.max(limit));
    cursor.scan_rows = offset.div_ceil(2);
    let sql = format!(
        "{prefix}SELECT timer_key FROM {table} WHERE queue = {queue} AND {keys} ORDER BY timer_key LIMIT 1 OFFSET {offset}"
    );
    let end_key = session.read_rows(sql).await?.first().map_or(Ok(None), |row| D::read_bytes(row, 0))?;
    let bound = end_key.as_ref().map(|key| format!("AND timer_key <= {}", D::format_bytes(key))).unwrap_or_default();
    let next = if end_key.is_some() {
        Some(Cursor { last_key: end_key, scan_rows: 2 * offset, ..*cursor })
    } else {
        next_group
    };
    Ok(RowRange { table: table.to_owned(), condition: format!("{group} AND {keys} {bound}"), order: "timer_key", next })
}

fn build_state_range<D: Dialect>(queue: i32, states: String, keys: &str, next: Option<Cursor>) -> RowRange {
    RowRange {
        table: D::format_table_by_state(queue, &states),
        condition: format!("{states} AND {keys}"),
        order: "timer_key",
        next,
    }
}

/// A corrupt row can have any state above `DEAD`, and counts as dead.
async fn find_next_state<D: Dialect>(session: &mut Session<'_, D>, state: i64) -> sqlx::Result<Option<Cursor>> {
    Ok(select_at_offset(session, "state", &format!("state > {state}"), 0).await?.map(Cursor::from_state))
}

/// `column` of the row at `offset` in the index on state and time.
async fn select_at_offset<D: Dialect>(
    session: &mut Session<'_, D>,
    column: &str,
    condition: &str,
    offset: usize,
) -> sqlx::Result<Option<i64>> {
    let (prefix, table, queue) = (&session.database.sql.read_prefix, D::TABLE_BY_TIME, session.queue);
    let rows = format!("{table} WHERE queue = {queue} AND {condition} ORDER BY state, due");
    session.read_int(format!("{prefix}SELECT {column} FROM {rows} LIMIT 1 OFFSET {offset}")).await
}

fn build_key_condition<D: Dialect>(prefix: &[u8], last_key: Option<&[u8]>) -> String {
    let lower_bound = match last_key.filter(|key| *key >= prefix) {
        Some(key) => format!("timer_key > {}", D::format_bytes(key)),
        None => format!("timer_key >= {}", D::format_bytes(prefix)),
    };
    if prefix.is_empty() {
        return lower_bound;
    }
    // 0xff never occurs in UTF-8, so this bound follows every key with `prefix`.
    format!("{lower_bound} AND timer_key < {}", D::format_bytes(&[prefix, &[0xff]].concat()))
}
