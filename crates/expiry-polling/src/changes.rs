//! Stores the records that `transition` changed.

use expiry_core::backend::transition::{Phase, Record};

use crate::dialect::{Dialect, WriteQuery};
use crate::driver::{Statement, Value};
use crate::row::{CANCELLED, COLUMNS, DEAD, REPLACED, RUNNING, join_with_commas};
use crate::session::{Session, Transaction};

/// Pending changes to rows that the transaction has locked.
#[derive(Default)]
pub struct Changes<'a> {
    /// Records with a new payload.
    pub replaced: Vec<(&'a [u8], Record)>,
    /// Records whose stored payload is unchanged.
    pub updated: Vec<(&'a [u8], Record)>,
    pub deleted: Vec<&'a [u8]>,
}

impl Changes<'_> {
    /// Writes the changes, runs `last`, and commits `transaction`. Returns the rows of `last`.
    pub async fn commit<D: Dialect>(
        self,
        mut transaction: Transaction<'_, '_, D>,
        last: Statement<'_>,
    ) -> sqlx::Result<Vec<D::Row>> {
        for (records, with_payload) in [(&self.replaced, true), (&self.updated, false)] {
            if !records.is_empty() {
                let upsert = build_upsert(&transaction, records, with_payload);
                transaction.run_statement(&upsert).await?;
            }
        }
        let mut request = Statement::default();
        if !self.deleted.is_empty() {
            request = transaction.build_write(WriteQuery::Delete { keys: &self.deleted });
        }
        request.append_statement(last);
        transaction.commit(request).await
    }
}

fn build_upsert<'a, D: Dialect>(
    session: &Session<'_, D>,
    records: &'a [(&[u8], Record)],
    with_payload: bool,
) -> Statement<'a> {
    let (mut rows, mut values) = (Vec::new(), Vec::new());
    for (key, record) in records {
        let state = match record.phase {
            Phase::Pending => None,
            Phase::Running(_) => Some(RUNNING),
            Phase::Replaced(_) => Some(REPLACED),
            Phase::Cancelled(_) => Some(CANCELLED),
            Phase::Dead => Some(DEAD),
        };
        let numbers = [
            Some(record.next_claim.0 as i64),
            (record.deadline != record.next_claim).then_some(record.deadline.0 as i64),
            state,
            record.phase.token().map(|token| token.0 as i64),
            (record.claimed || record.attempts > 0).then_some(record.attempts.into()),
            (record.expired_lease_count > 0).then_some(record.expired_lease_count.into()),
        ];
        let numbers = join_with_commas(numbers.map(|number| number.map_or("NULL".to_owned(), |n| n.to_string())));
        let payload = if with_payload { &record.payload[..] } else { &[] };
        values.extend([Value::Bytes(record.last_error.as_deref().map(str::as_bytes)), Value::Bytes(Some(payload))]);
        rows.push(format!("{}, {numbers}", D::format_bytes(key)));
    }
    let columns: Vec<_> = COLUMNS.split(", ").skip(1).filter(|column| with_payload || *column != "payload").collect();
    Statement { values, ..session.build_write(WriteQuery::Upsert { rows: &rows, columns: &columns }) }
}
