//! The statements of the general path on SQLite, where a write transaction locks every row.

use sqlx::Sqlite;

use crate::dialect::{Dialect as _, ReadQuery, WriteQuery, format_keys, format_placeholder_rows};
use crate::row::{COLUMNS, MAX_ATTEMPTS, METADATA_COLUMNS, RUNNING, join_with_commas};

const TABLE_BY_KEY: &str = Sqlite::TABLE_BY_KEY;
const TABLE_BY_TIME: &str = Sqlite::TABLE_BY_TIME;

pub fn build_read_sql(queue: i32, query: ReadQuery<'_>) -> String {
    match query {
        ReadQuery::CountTables { name } => format!("SELECT count(*) FROM sqlite_schema WHERE name = '{name}'"),
        ReadQuery::SelectRows { keys } => format!(
            "SELECT {COLUMNS} FROM {TABLE_BY_KEY} WHERE queue = {queue} AND timer_key IN ({})",
            format_keys::<Sqlite>(keys)
        ),
        ReadQuery::CountStalledCommits { .. } => String::new(),
    }
}

pub fn build_write_sql(queue: i32, query: WriteQuery<'_>) -> String {
    match query {
        WriteQuery::InsertQueue { id, name } => format!(
            "INSERT INTO expiry_queues (id, name) VALUES ({id}, {}) ON CONFLICT DO NOTHING;",
            Sqlite::format_bytes(name)
        ),
        WriteQuery::LockRows { keys } => format!(
            "SELECT {METADATA_COLUMNS}, NULL FROM {TABLE_BY_KEY} WHERE queue = {queue} AND timer_key IN ({}) \
             ORDER BY timer_key;",
            format_keys::<Sqlite>(keys)
        ),
        WriteQuery::InsertAndLockRows { keys } => format!(
            "INSERT INTO expiry_timers (queue, timer_key, due, state, payload) VALUES {} ON CONFLICT DO NOTHING; {}",
            format_placeholder_rows::<Sqlite>(queue, keys),
            build_write_sql(queue, WriteQuery::LockRows { keys })
        ),
        WriteQuery::LockDueRows { columns, states, due_by, limit } => format!(
            "SELECT {columns} FROM {TABLE_BY_TIME} WHERE queue = {queue} AND {states} AND due <= {} \
             ORDER BY due LIMIT {limit};",
            due_by.0
        ),
        WriteQuery::Lease { keys, token, until } => format!(
            "UPDATE {TABLE_BY_KEY} SET deadline = coalesce(deadline, due), due = {}, state = {RUNNING}, token = {token}, \
             attempts = CASE WHEN attempts = {MAX_ATTEMPTS} THEN attempts ELSE coalesce(attempts, 0) + 1 END \
             WHERE queue = {queue} AND timer_key IN ({});",
            until.0,
            format_keys::<Sqlite>(keys)
        ),
        WriteQuery::Upsert { rows, columns } => format!(
            "INSERT INTO expiry_timers (queue, {COLUMNS}) VALUES {} ON CONFLICT (queue, timer_key) DO UPDATE SET {}",
            join_with_commas(rows.iter().map(|row| format!("({queue}, {row}, ?, ?)"))),
            join_with_commas(columns.iter().map(|column| format!("{column} = excluded.{column}")))
        ),
        WriteQuery::Delete { keys } => format!(
            "DELETE FROM {TABLE_BY_KEY} WHERE queue = {queue} AND timer_key IN ({});",
            format_keys::<Sqlite>(keys)
        ),
        WriteQuery::Notify { .. } | WriteQuery::SkipReplicaWait => String::new(),
    }
}
