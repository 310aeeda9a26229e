//! The statements of the general path on PostgreSQL.

use sqlx::Postgres;

use super::driver::filter_running_statements;
use super::listener::CHANNEL;
use crate::dialect::{Dialect as _, ReadQuery, WriteQuery, format_keys, format_placeholder_rows};
use crate::row::{COLUMNS, MAX_ATTEMPTS, METADATA_COLUMNS, RUNNING, join_with_commas};

pub fn build_read_sql(queue: i32, query: ReadQuery<'_>) -> String {
    match query {
        ReadQuery::CountTables { name } => {
            format!("SELECT count(*) FROM pg_class WHERE pg_table_is_visible(oid) AND relname = '{name}'")
        }
        ReadQuery::SelectRows { keys } => format!(
            "SELECT {COLUMNS} FROM expiry_timers WHERE queue = {queue} AND timer_key IN ({})",
            format_keys::<Postgres>(keys)
        ),
        ReadQuery::CountStalledCommits { min_age } => {
            format!("SELECT count(*) FROM {} AND wait_event = 'SyncRep'", filter_running_statements("expiry_", min_age))
        }
    }
}

pub fn build_write_sql(queue: i32, query: WriteQuery<'_>) -> String {
    match query {
        WriteQuery::InsertQueue { id, name } => format!(
            "INSERT INTO expiry_queues (id, name) VALUES ({id}, {}) ON CONFLICT DO NOTHING;",
            Postgres::format_bytes(name)
        ),
        // The transaction's `lock_timeout` limits the wait.
        WriteQuery::LockRows { keys } => format!(
            "SELECT {METADATA_COLUMNS}, NULL FROM expiry_timers WHERE queue = {queue} AND timer_key IN ({}) \
             ORDER BY timer_key FOR UPDATE;",
            format_keys::<Postgres>(keys)
        ),
        WriteQuery::InsertAndLockRows { keys } => format!(
            "INSERT INTO expiry_timers (queue, timer_key, due, state, payload) VALUES {} \
             ON CONFLICT (queue, timer_key) DO UPDATE SET due = 0 WHERE false; {}",
            format_placeholder_rows::<Postgres>(queue, keys),
            build_write_sql(queue, WriteQuery::LockRows { keys })
        ),
        WriteQuery::LockDueRows { columns, states, due_by, limit } => format!(
            "SELECT {columns} FROM expiry_timers WHERE queue = {queue} AND {states} AND due <= {} \
             ORDER BY due LIMIT {limit} FOR UPDATE SKIP LOCKED;",
            due_by.0
        ),
        WriteQuery::Lease { keys, token, until } => format!(
            "UPDATE expiry_timers SET deadline = coalesce(deadline, due), due = {}, state = {RUNNING}, token = {token}, \
             attempts = CASE WHEN attempts = {MAX_ATTEMPTS} THEN attempts ELSE coalesce(attempts, 0) + 1 END \
             WHERE queue = {queue} AND timer_key IN ({});",
            until.0,
            format_keys::<Postgres>(keys)
        ),
        WriteQuery::Upsert { rows, columns } => format!(
            "INSERT INTO expiry_timers (queue, {COLUMNS}) VALUES {} ON CONFLICT (queue, timer_key) DO UPDATE SET {}",
            join_with_commas((1..).zip(rows).map(|(number, row)| format!(
                "({queue}, {row}, ${}, ${})",
                2 * number - 1,
                2 * number
            ))),
            join_with_commas(columns.iter().map(|column| format!("{column} = excluded.{column}")))
        ),
        WriteQuery::Delete { keys } => format!(
            "DELETE FROM expiry_timers WHERE queue = {queue} AND timer_key IN ({});",
            format_keys::<Postgres>(keys)
        ),
        WriteQuery::Notify { due } => format!("NOTIFY {CHANNEL}, '{queue} {}';", due.0),
        WriteQuery::SkipReplicaWait => "SET LOCAL synchronous_commit = local;".to_owned(),
    }
}
