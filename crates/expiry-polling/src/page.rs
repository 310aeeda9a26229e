//! Reads rows with a bound on the bytes of their payloads.
//!
//! The first statement returns only small payloads, and the size of every payload. A second one, which is rarely
//! needed, returns the large payloads that fit.

use std::collections::HashMap;

use crate::dialect::{Dialect, ReadQuery};
use crate::row::{METADATA_COLUMNS, Row};
use crate::session::Session;

/// A claim or a page includes no more rows once their payloads total this size. `expiry_claim` has the same limit.
const MAX_PAYLOAD_BYTES: usize = 16 << 20;
/// The index of the payload's size in [`build_columns`].
const SIZE_COLUMN: usize = 9;

/// A row whose payload may not be loaded yet.
pub struct PartialRow {
    pub row: Row,
    payload_bytes: usize,
}

impl PartialRow {
    pub fn read<D: Dialect>(row: &D::Row) -> sqlx::Result<Self> {
        Ok(Self { row: Row::read::<D>(row)?, payload_bytes: D::read_int(row, SIZE_COLUMN)?.unwrap_or(0) as usize })
    }

    fn is_complete(&self) -> bool {
        self.row.record.as_ref().is_none_or(|record| record.payload.len() == self.payload_bytes)
    }
}

/// The columns for [`PartialRow::read`], in a statement that returns up to `row_limit` rows.
pub fn build_columns(row_limit: usize) -> String {
    let inline_bytes = MAX_PAYLOAD_BYTES / row_limit;
    format!("{METADATA_COLUMNS}, CASE WHEN length(payload) <= {inline_bytes} THEN payload END, length(payload)")
}

/// Removes the rows that follow the one whose payload reaches [`MAX_PAYLOAD_BYTES`]. Returns whether there were any.
pub fn truncate_rows(rows: &mut Vec<PartialRow>) -> bool {
    let (row_count, mut total_bytes) = (rows.len(), 0);
    rows.retain(|row| {
        let fits = total_bytes < MAX_PAYLOAD_BYTES;
        total_bytes += row.payload_bytes;
        fits
    });
    rows.len() < row_count
}

/// Reads each incomplete row again with its payload, and omits rows that no longer exist. `prefix` precedes each
/// statement.
pub async fn load_payloads<D: Dialect>(
    session: &mut Session<'_, D>,
    prefix: &str,
    rows: Vec<PartialRow>,
) -> sqlx::Result<Vec<Row>> {
    let keys: Vec<_> = rows.iter().filter(|row| !row.is_complete()).map(|partial| &partial.row.key[..]).collect();
    let mut complete_rows = HashMap::new();
    for keys in keys.chunks(session.max_rows_per_statement()) {
        let select = D::build_read_sql(session.queue, ReadQuery::SelectRows { keys });
        for row in session.read_rows(format!("{prefix}{select}")).await? {
            let row = Row::read::<D>(&row)?;
            complete_rows.insert(row.key.clone(), row);
        }
    }
    let complete_row = |partial: PartialRow| {
        if partial.is_complete() { Some(partial.row) } else { complete_rows.remove(&partial.row.key) }
    };
    Ok(rows.into_iter().filter_map(complete_row).collect())
}
