//! Connections to PostgreSQL.

use std::time::Duration;

use expiry_core::backend::{async_trait, ceil_millis};
use sqlx::Postgres;
use sqlx::error::DatabaseError;
use sqlx::postgres::{PgConnectOptions, PgDatabaseError};

use super::{bytea, listener};
use crate::claim::{CLAIM_TAG, LOCKED_ROW_RETRY_DELAY};
use crate::driver::{Driver, ErrorClass, SessionSql, Statement, driver_methods};

pub const ROW_SECURITY_FIX: &str =
    "disable row-level security on expiry's tables, or connect as their owner or as a role with BYPASSRLS";

#[async_trait]
impl Driver for Postgres {
    type Shared = listener::Listener;

    const SERVER_STATE_COLUMNS: Option<&str> = Some("(date_part('epoch', clock_timestamp()) * 1000000)::bigint, 0");

    driver_methods!();

    fn build_session_sql(timeout: Duration) -> SessionSql {
        // Shorter than the call's timeout, so that the server ends a statement before its connection is abandoned.
        let millis = ceil_millis(timeout * 7 / 8);
        // With `row_security` off, a policy that would hide rows raises an error. The idle timeout frees the row locks
        // of a client that is disconnected in the middle of a transaction.
        let settings = format!(
            "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off; \
             SET LOCAL enable_indexscan = on; SET LOCAL jit = off; SET LOCAL row_security = off; \
             SET LOCAL statement_timeout = {millis}; SET LOCAL idle_in_transaction_session_timeout = {millis};"
        );
        SessionSql {
            begin: format!("BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '25ms';{settings}"),
            read_prefix: settings,
            // Until a vacuum, an index scan reads a table page for each row; a bitmap scan reads each page once.
            count_prefix: "SET LOCAL enable_bitmapscan = on;",
            // The lock's number is "expiry" in ASCII. New objects are created in the schema of the existing tables.
            begin_migration: "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock(111567956439673); \
                SELECT set_config('search_path', relnamespace::regnamespace::text, true) FROM pg_class \
                WHERE relname = 'expiry_timers' AND pg_table_is_visible(oid)",
            ..SessionSql::default()
        }
    }

    fn read_bytes(row: &Self::Row, column: usize) -> sqlx::Result<Option<Vec<u8>>> {
        bytea::read_column(row, column)
    }

    fn build_running_statement_count(min_age: Duration) -> Option<String> {
        Some(format!("SELECT count(*) FROM {}", filter_running_statements("expiry_", min_age)))
    }

    fn format_address(options: &PgConnectOptions) -> String {
        format!("{}:{}", options.get_host(), options.get_port())
    }

    fn classify_database_error(error: &dyn DatabaseError) -> ErrorClass {
        let routine = error.try_downcast_ref::<PgDatabaseError>().and_then(PgDatabaseError::routine);
        match error.code().as_deref().unwrap_or_default() {
            "55P03" | "40P01" | "40001" => ErrorClass::Locked,
            "28000" | "28P01" | "3D000" => crate::driver::LOGIN_REFUSED,
            "42501" if matches!(routine, Some("check_enable_rls" | "ExecWithCheckOptions")) => {
                ErrorClass::AccessDenied(ROW_SECURITY_FIX)
            }
            "42501" => ErrorClass::AccessDenied(
                "grant the role SELECT, INSERT, UPDATE and DELETE on expiry_timers, expiry_queues and expiry_schema, \
                 then run `expiry migrate` as their owner, which grants the rest",
            ),
            "53300" => ErrorClass::ConnectionLimit,
            "25006" => ErrorClass::ReadOnly,
            "3F000" | "42P01" | "42703" | "42883" => crate::driver::SCHEMA_INCOMPLETE,
            "26000" | "42P05" => ErrorClass::Permanent(
                "a pooler in transaction mode is mixing up prepared statements; use session mode, \
                 or PgBouncer 1.21 or later with max_prepared_statements above 0",
            ),
            // A shutdown or a broken connection can be reported after the commit.
            code if ["08", "57P", "58", "XX"].iter().any(|class| code.starts_with(class)) => ErrorClass::Interrupted,
            _ => ErrorClass::Transient,
        }
    }

    fn may_quote_payload(error: &dyn DatabaseError) -> bool {
        // `Debug` shows both fields. `detail` can quote the row, and `where` the statement's bound values.
        error.try_downcast_ref::<PgDatabaseError>().is_none_or(|error| error.detail().or(error.r#where()).is_some())
    }

    async fn terminate_stalled_claims(connection: &mut Self::Connection, min_age: Duration) -> sqlx::Result<()> {
        // This is safe for another process's claim too: its outcome becomes unknown, and that process releases it.
        let claims = filter_running_statements(CLAIM_TAG, min_age);
        let sql = format!("SELECT pg_terminate_backend(pid) FROM {claims} AND wait_event = 'SyncRep'");
        let statement = Statement::new(sql);
        while !Self::run_statement(connection, &statement).await?.is_empty() {
            tokio::time::sleep(LOCKED_ROW_RETRY_DELAY).await;
        }
        Ok(())
    }
}

/// The other sessions of this role whose statement contains `text` and has run for at least `min_age`.
pub fn filter_running_statements(text: &str, min_age: Duration) -> String {
    format!(
        "pg_stat_activity WHERE pid <> pg_backend_pid() AND datname = current_database() AND usename = session_user \
         AND state = 'active' AND strpos(query, '{text}') > 0 AND query_start <= clock_timestamp() - interval '{} ms'",
        min_age.as_millis()
    )
}
