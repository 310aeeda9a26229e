//! Applies writes through a dialect's fast path if possible. The general path locks the rows, runs `transition`, and
//! stores the changes.

use std::collections::HashMap;
use std::time::SystemTime;

use expiry_core::backend::transition::{self, Op, Record, WriteResult};
use expiry_core::backend::{CallDeadline, Caller, Millis, WakeupTimer, Write, WriteError};
use expiry_core::{Cancelled, Deadline, Error, Outcome, Result, Scheduled, Settled};

use crate::changes::Changes;
use crate::database::Database;
use crate::dialect::{Dialect, NewTimer, Removal, WriteQuery};
use crate::driver::Statement;
use crate::row::{MAX_ROW_BYTES, Row};
use crate::session::{Session, Transaction};

/// Each step commits separately. Writes for which it has no result continue to the next step.
#[derive(Clone, Copy)]
enum WriteStep {
    Insert,
    Remove,
    General,
}

impl WriteStep {
    fn accepts_write(self, write: &Write) -> bool {
        match self {
            Self::Insert => to_new_timer(write).is_some(),
            Self::Remove => to_removal(write).is_some(),
            Self::General => true,
        }
    }

    async fn apply_writes<D: Dialect>(
        self,
        session: &mut Session<'_, D>,
        writes: &[&Write],
    ) -> sqlx::Result<Vec<Option<WriteResult>>> {
        Ok(match self {
            Self::Insert => {
                let timers: Vec<_> = writes.iter().filter_map(|write| to_new_timer(write)).collect();
                let inserted = D::insert_timers(session, &timers).await?;
                inserted
                    .into_iter()
                    .map(|is_applied| is_applied.then_some(WriteResult::Scheduled(Scheduled::Created)))
                    .collect()
            }
            Self::Remove => {
                let removals: Vec<_> = writes.iter().filter_map(|write| to_removal(write)).collect();
                let result = |removal: &Removal<'_>| match removal.token {
                    Some(_) => WriteResult::Settled(Settled::Applied),
                    None => WriteResult::Cancelled(Cancelled::Prevented),
                };
                let removed = D::remove_timers(session, &removals).await?;
                removals.iter().zip(removed).map(|(removal, is_applied)| is_applied.then(|| result(removal))).collect()
            }
            Self::General => apply_transitions(session, writes).await?.into_iter().map(Some).collect(),
        })
    }
}

fn to_new_timer(write: &Write) -> Option<NewTimer<'_>> {
    let Op::Schedule { deadline, ref payload, history: None, .. } = write.op else { return None };
    Some(NewTimer { key: write.key.as_bytes(), deadline, payload })
}

fn to_removal(write: &Write) -> Option<Removal<'_>> {
    let token = match write.op {
        Op::Cancel => None,
        Op::Settle(token, Outcome::Done) => Some(token.0 as i64),
        _ => return None,
    };
    Some(Removal { key: write.key.as_bytes(), token })
}

/// An upper bound on what `write` adds to a statement.
fn estimate_bytes(write: &Write) -> usize {
    MAX_ROW_BYTES + if let Op::Schedule { payload, .. } = &write.op { payload.len() } else { 0 }
}

/// Rejects a `write` that exceeds the server's statement size limit, since the server would close the connection.
pub fn check_size<D: Dialect>(database: &Database<D>, write: &Write) -> Result<()> {
    let (required_bytes, max_bytes) = (estimate_bytes(write), database.connections.max_statement_bytes());
    (required_bytes <= max_bytes).ok_or_else(|| {
        Error::unsupported(format_args!(
            "timer {:?} needs a statement of {required_bytes} bytes, and max_allowed_packet on {} leaves {max_bytes}; \
             raise it to at least 1M",
            write.key,
            database.location()
        ))
    })
}

/// Applies `writes` in as many batches as the server's limit on a statement's size requires.
pub async fn apply_writes<D: Dialect>(
    database: &Database<D>,
    queue: i32,
    mut writes: &[Write],
    caller: Caller,
    deadline: CallDeadline,
    wakeup_timer: Option<&WakeupTimer>,
) -> Vec<Result<WriteResult, WriteError>> {
    let (mut results, mut connection_error) = (Vec::with_capacity(writes.len()), None);
    while let [first, ..] = writes {
        let (max_bytes, mut total_bytes) = (database.connections.max_statement_bytes(), 0);
        let fits = |write: &&Write| {
            total_bytes += estimate_bytes(write);
            total_bytes <= max_bytes
        };
        let (head, tail) = writes.split_at(writes.iter().take_while(fits).count().max(1));
        match check_size(database, first) {
            Ok(()) => results.extend(
                apply_batch(database, queue, head, caller, deadline, wakeup_timer, &mut connection_error).await,
            ),
            Err(error) => results.extend(head.iter().map(|_| Err(error.clone().into()))),
        }
        writes = tail;
    }
    results
}

/// After a failure to get a connection, `connection_error` fails every later step. If each waited again, the last would
/// reach `deadline`, and writes that were never sent would have an unknown outcome.
async fn apply_batch<D: Dialect>(
    database: &Database<D>,
    queue: i32,
    batch: &[Write],
    caller: Caller,
    deadline: CallDeadline,
    wakeup_timer: Option<&WakeupTimer>,
    connection_error: &mut Option<Error>,
) -> Vec<Result<WriteResult, WriteError>> {
    let mut results = vec![Err(WriteError::Locked); batch.len()];
    // Sorted by key, so that concurrent batches acquire their locks in the same order.
    let mut sorted_indexes: Vec<_> = (0..batch.len()).collect();
    sorted_indexes.sort_unstable_by_key(|&index| &batch[index].key);
    let mut has_result = vec![false; batch.len()];

    for step in [WriteStep::Insert, WriteStep::Remove, WriteStep::General] {
        let indexes: Vec<_> =
            sorted_indexes.iter().copied().filter(|&i| !has_result[i] && step.accepts_write(&batch[i])).collect();
        if indexes.is_empty() {
            continue;
        }
        let writes: Vec<_> = indexes.iter().map(|&index| &batch[index]).collect();
        let session = match connection_error.take() {
            Some(error) => Err(error),
            None => Session::open(database, caller, queue, deadline).await,
        };
        let step_result = match session {
            Ok(mut session) => {
                let result = step.apply_writes(&mut session, &writes).await;
                // Settling a replaced run makes its replacement claimable, at a time that only the stored row has.
                if let Some((wakeup_timer, due)) = wakeup_timer.zip(session.earliest_due) {
                    wakeup_timer.schedule_wakeup(Deadline::At(due));
                }
                session.finish_attempt(result).await
            }
            Err(error) => Err(connection_error.insert(error).clone().into()),
        };
        for (position, index) in indexes.into_iter().enumerate() {
            if let Some(result) =
                step_result.as_ref().map(|results| results[position]).map_err(Clone::clone).transpose()
            {
                (results[index], has_result[index]) = (result, true);
            }
        }
    }
    results
}

/// Applies `write` in the application's transaction.
pub async fn apply_in_transaction<D: Dialect>(
    session: &mut Session<'_, D>,
    write: &Write,
) -> sqlx::Result<WriteResult> {
    if WriteStep::Insert.accepts_write(write)
        && let [Some(result)] = WriteStep::Insert.apply_writes(session, &[write]).await?[..]
    {
        return Ok(result);
    }
    Ok(apply_transitions(session, &[write]).await?[0])
}

async fn apply_transitions<D: Dialect>(
    session: &mut Session<'_, D>,
    writes: &[&Write],
) -> sqlx::Result<Vec<WriteResult>> {
    let (transaction, mut rows, now) = lock_rows(session, writes).await?;
    let mut changes = Changes::default();
    let mut earliest_due = None;
    let mut results = Vec::with_capacity(writes.len());
    for write in writes {
        let key = write.key.as_bytes();
        let stored = rows.remove(key);
        let mut record = stored.clone().flatten();
        let result = transition::apply_op(&mut record, write.op.clone(), || now);
        results.push(result);

        let is_new = matches!(result, WriteResult::Scheduled(Scheduled::Created | Scheduled::Replaced));
        match record {
            None => changes.deleted.extend(stored.map(|_| key)),
            Some(record) if !is_new && stored.flatten().as_ref() == Some(&record) => {}
            Some(record) => {
                if record.phase.token().is_none() {
                    earliest_due = earliest_due.into_iter().chain(record.due_time()).min();
                }
                if is_new { &mut changes.replaced } else { &mut changes.updated }.push((key, record));
            }
        }
    }
    let next_poll = Millis::ceil(now).0 + transaction.notify_horizon_millis() as u64;
    let mut last = Statement::default();
    if let Some(due) = earliest_due.filter(|due| due.0 <= next_poll) {
        last = transaction.build_write(WriteQuery::Notify { due });
    }
    // The release of a claim that stalled on an absent replica must not wait for that replica too. If a failover loses
    // the release, the leases expire.
    let is_release = |write: &&Write| matches!(write.op, Op::Settle(_, Outcome::Release { .. }));
    if writes.iter().all(is_release) && transaction.database.connections.has_worker_stalled() {
        last.append_statement(transaction.build_write(WriteQuery::SkipReplicaWait));
    }
    changes.commit(transaction, last).await?;
    session.earliest_due = earliest_due;
    Ok(results)
}

type Records = HashMap<Vec<u8>, Option<Record>>;

/// Begins a transaction, locks the rows of `writes`, and then reads the clock.
///
/// If a key has no row and may be written, it is locked by inserting a placeholder row. The application's transaction
/// always starts with that insert: under MySQL's default isolation level, selecting a missing row would take a gap
/// lock, and on SQLite a transaction that reads first cannot wait for the write lock.
async fn lock_rows<'s, 'a, D: Dialect>(
    session: &'s mut Session<'a, D>,
    writes: &[&Write],
) -> sqlx::Result<(Transaction<'s, 'a, D>, Records, SystemTime)> {
    let keys: Vec<_> = writes.iter().map(|write| write.key.as_bytes()).collect();
    let lock = session.build_write(match session.is_joined() {
        true => WriteQuery::InsertAndLockRows { keys: &keys },
        false => WriteQuery::LockRows { keys: &keys },
    });
    let (mut transaction, rows, mut now) = session.begin_transaction(lock).await?;
    transaction.check_writable()?;
    let read_record = |row: &D::Row| Row::read::<D>(row).map(|row| (row.key, row.record));
    let mut records: Records = rows.iter().map(read_record).collect::<sqlx::Result<_>>()?;

    let schedules = writes.iter().filter(|write| matches!(write.op, Op::Schedule { .. }));
    let new_keys: Vec<_> =
        schedules.map(|write| write.key.as_bytes()).filter(|key| !records.contains_key(*key)).collect();
    if !new_keys.is_empty() && !transaction.is_joined() {
        let lock = transaction.build_write(WriteQuery::InsertAndLockRows { keys: &new_keys });
        let new_rows;
        (new_rows, now) = transaction.run_with_clock(lock).await?;
        transaction.check_writable()?;
        records.extend(new_rows.iter().map(read_record).collect::<sqlx::Result<Vec<_>>>()?);
    }
    Ok((transaction, records, now))
}
