//! Connections to MySQL and MariaDB.

use std::sync::atomic::AtomicBool;
use std::time::Duration;

use expiry_core::backend::async_trait;
use sqlx::MySql;
use sqlx::error::DatabaseError;
use sqlx::mysql::{MySqlConnectOptions, MySqlDatabaseError};

use crate::driver::{Driver, ErrorClass, SessionSql, Statement, driver_methods};

#[async_trait]
impl Driver for MySql {
    /// Whether the server has the `INDEX` optimizer hint.
    type Shared = AtomicBool;

    // The application's connections have a lock timeout of 50 s, which would block a whole batch.
    const USES_APPLICATION_POOL: bool = false;
    // MariaDB 12 reports `read_only` as a word; earlier versions and MySQL report a number.
    const SERVER_STATE_COLUMNS: Option<&str> =
        Some("timestampdiff(MICROSECOND, '1970-01-01', utc_timestamp(6)), concat(@@read_only) NOT IN ('0', 'OFF')");

    driver_methods!();

    fn build_session_sql(timeout: Duration) -> SessionSql {
        // A shorter idle timeout frees a frozen worker's locks on due timers soon enough for another to claim them. It
        // is at least 3 s, because a connection that was idle for less than 2 s is reused without a ping.
        let transaction_seconds = (timeout * 5 / 8).as_secs().max(3);
        SessionSql {
            begin: "BEGIN;".to_owned(),
            // DDL commits implicitly, but each statement of the schema is atomic and idempotent.
            begin_migration: "BEGIN",
            before_worker_begin: format!("SET wait_timeout = {transaction_seconds};"),
            before_worker_commit: format!("SET wait_timeout = {};", compute_idle_seconds(timeout)),
            ..SessionSql::default()
        }
    }

    fn build_running_statement_count(min_age: Duration) -> Option<String> {
        Some(format!("SELECT count(*) FROM {}", filter_running_statements(min_age)))
    }

    fn read_bytes(row: &Self::Row, column: usize) -> sqlx::Result<Option<Vec<u8>>> {
        sqlx::Row::try_get_unchecked(row, column)
    }

    fn format_address(options: &MySqlConnectOptions) -> String {
        format!("{}:{}", options.get_host(), options.get_port())
    }

    fn classify_database_error(error: &dyn DatabaseError) -> ErrorClass {
        match error.try_downcast_ref::<MySqlDatabaseError>().map_or(0, MySqlDatabaseError::number) {
            1020 | 1205 | 1213 | 3572 => ErrorClass::Locked,
            1040 | 1203 | 1226 => ErrorClass::ConnectionLimit,
            // The last five are an expired password or a locked account.
            1044..=1046 | 1049 | 1130 | 1698 | 1820 | 1862 | 3118 | 3955 | 4151 => crate::driver::LOGIN_REFUSED,
            1142 | 1143 => ErrorClass::AccessDenied(
                "the user needs SELECT, INSERT, UPDATE and DELETE on the tables whose names begin with expiry_",
            ),
            1290 | 1792 | 1836 => ErrorClass::ReadOnly,
            1054 | 1146 | 1176 => crate::driver::SCHEMA_INCOMPLETE,
            1064 => ErrorClass::Permanent("expiry needs MySQL 8.0 or MariaDB 10.6"),
            1665 => ErrorClass::Permanent("set binlog_format to ROW or MIXED"),
            // Shutdown, kill, a failed commit, a broken connection.
            1053 | 1152..=1161 | 1180 | 1317 | 1927 | 4031 => ErrorClass::Interrupted,
            _ => ErrorClass::Transient,
        }
    }

    async fn set_up_connection(connection: &mut Self::Connection, timeout: Duration) -> sqlx::Result<usize> {
        let idle_seconds = compute_idle_seconds(timeout);
        let sql = format!("{SESSION_SETTINGS}, wait_timeout = {idle_seconds}; SELECT @@max_allowed_packet");
        let rows = Self::run_statement(connection, &Statement::new(sql)).await?;
        let packet_bytes = Self::read_int(rows.first().ok_or(sqlx::Error::RowNotFound)?, 0)?.unwrap_or(0) as usize;
        Ok(packet_bytes.saturating_sub(MAX_FIXED_SQL_BYTES))
    }
}

/// The other sessions whose statement on expiry's tables has run for at least `min_age`.
pub fn filter_running_statements(min_age: Duration) -> String {
    format!(
        "information_schema.processlist WHERE id <> connection_id() AND db = database() \
         AND instr(info, 'expiry_') > 0 AND time >= {}",
        min_age.as_secs()
    )
}

/// `wait_timeout`, which frees the row locks of a client that is cut off in the middle of a transaction.
fn compute_idle_seconds(timeout: Duration) -> u64 {
    4 * timeout.as_secs().max(1)
}

/// Every session variable that expiry's statements depend on. `lock_wait_timeout` covers table and metadata locks, and
/// the default isolation level would also take gap locks.
const SESSION_SETTINGS: &str = "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED; \
    SET SESSION autocommit = 1, completion_type = 0, innodb_lock_wait_timeout = 1, \
    lock_wait_timeout = 1, sql_safe_updates = 0, sql_select_limit = 18446744073709551615, sql_big_selects = 1, \
    unique_checks = 1, sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION'";
/// Maximum size of a request, excluding its rows.
const MAX_FIXED_SQL_BYTES: usize = 4096;
