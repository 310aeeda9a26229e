//! The statements of the general path on MySQL and MariaDB.

use sqlx::MySql;

use super::driver::filter_running_statements;
use crate::dialect::{Dialect as _, ReadQuery, WriteQuery, format_keys, format_placeholder_rows};
use crate::row::{COLUMNS, MAX_ATTEMPTS, METADATA_COLUMNS, RUNNING, join_with_commas};

pub fn build_read_sql(queue: i32, query: ReadQuery<'_>) -> String {
    match query {
        ReadQuery::CountTables { name } => format!(
            "SELECT count(*) FROM information_schema.tables WHERE table_schema = database() AND table_name = '{name}'"
        ),
        ReadQuery::SelectRows { keys } => {
            let (table, condition) = build_key_lookup(queue, keys);
            format!("SELECT {COLUMNS} FROM {table} WHERE {condition}")
        }
        ReadQuery::CountStalledCommits { min_age } => {
            format!("SELECT count(*) FROM {} AND state LIKE '%semi-sync%'", filter_running_statements(min_age))
        }
    }
}

pub fn build_write_sql(has_index_hint: bool, queue: i32, query: WriteQuery<'_>) -> String {
    match query {
        WriteQuery::InsertQueue { id, name } => format!(
            "INSERT INTO expiry_queues (id, name) VALUES ({id}, {}) ON DUPLICATE KEY UPDATE id = id;",
            MySql::format_bytes(name)
        ),
        WriteQuery::LockRows { keys } => {
            let (table, condition) = build_key_lookup(queue, keys);
            format!("SELECT {METADATA_COLUMNS}, NULL FROM {table} WHERE {condition} FOR UPDATE NOWAIT;")
        }
        WriteQuery::InsertAndLockRows { keys } => {
            let (table, condition) = build_key_lookup(queue, keys);
            format!(
                "INSERT INTO expiry_timers (queue, timer_key, due, state, payload) VALUES {} \
                 ON DUPLICATE KEY UPDATE due = due; \
                 SELECT {METADATA_COLUMNS}, NULL FROM {table} WHERE {condition} FOR UPDATE;",
                format_placeholder_rows::<MySql>(queue, keys)
            )
        }
        WriteQuery::LockDueRows { columns, states, due_by, limit } => format!(
            "SELECT {columns} FROM {} WHERE queue = {queue} AND {states} AND due <= {} \
             ORDER BY due LIMIT {limit} FOR UPDATE SKIP LOCKED;",
            MySql::TABLE_BY_TIME,
            due_by.0
        ),
        // MySQL assigns from left to right, so `deadline` must precede `due`.
        WriteQuery::Lease { keys, token, until } => {
            let (table, condition) = build_key_lookup(queue, keys);
            format!(
                "UPDATE {table} SET deadline = coalesce(deadline, due), due = {}, state = {RUNNING}, token = {token}, \
                 attempts = CASE WHEN attempts = {MAX_ATTEMPTS} THEN attempts ELSE coalesce(attempts, 0) + 1 END \
                 WHERE {condition};",
                until.0
            )
        }
        WriteQuery::Upsert { rows, columns } => format!(
            "INSERT INTO expiry_timers (queue, {COLUMNS}) VALUES {} ON DUPLICATE KEY UPDATE {}",
            join_with_commas(rows.iter().map(|row| format!("({queue}, {row}, ?, ?)"))),
            join_with_commas(columns.iter().map(|column| format!("{column} = VALUES({column})")))
        ),
        // A single-table DELETE with a forced index always reads a range for each key, and is faster than the join.
        WriteQuery::Delete { keys } if has_index_hint && keys.len() > 1 => format!(
            "DELETE /*+ INDEX(expiry_timers PRIMARY) */ FROM expiry_timers WHERE queue = {queue} AND timer_key IN ({});",
            format_keys::<MySql>(keys)
        ),
        WriteQuery::Delete { keys } => {
            let (table, condition) = build_key_lookup(queue, keys);
            format!("DELETE expiry_timers FROM {table} WHERE {condition};")
        }
        WriteQuery::Notify { .. } | WriteQuery::SkipReplicaWait => String::new(),
    }
}

/// Returns the table and the condition that select the rows with these `keys`, and read or lock no other row.
pub fn build_key_lookup(queue: i32, keys: &[&[u8]]) -> (String, String) {
    let (table, key) = match keys {
        [key] => (MySql::TABLE_BY_KEY.to_owned(), MySql::format_bytes(key)),
        // The optimizer plans a list that is a large share of the table as a scan, which locks other rows. This
        // join is always one lookup for each key.
        _ => {
            let keys = join_with_commas(keys.iter().map(|key| format!("\"{}\"", hex::encode(key))));
            let columns = "COLUMNS (hex_key VARCHAR(1024) CHARACTER SET ascii PATH '$')";
            // MySQL refuses a locking clause on a `JSON_TABLE` that is not inside a derived table.
            let key_list =
                format!("(SELECT unhex(hex_key) listed_key FROM JSON_TABLE('[{keys}]', '$[*]' {columns}) j)");
            (format!("{key_list} key_list STRAIGHT_JOIN {}", MySql::TABLE_BY_KEY), "listed_key".to_owned())
        }
    };
    (table, format!("queue = {queue} AND timer_key = {key}"))
}
