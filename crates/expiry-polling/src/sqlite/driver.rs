//! Connections to SQLite.

use std::sync::OnceLock;
use std::time::Duration;

use expiry_core::Result;
use expiry_core::backend::async_trait;
use sqlx::Sqlite;
use sqlx::error::DatabaseError;
use sqlx::sqlite::SqliteConnectOptions;

use super::file::{self, FileIdentity};
use crate::dialect::MAX_CLAIM;
use crate::driver::{Driver, ErrorClass, SessionSql, Statement, driver_methods};

#[async_trait]
impl Driver for Sqlite {
    type Shared = OnceLock<FileIdentity>;

    const HAS_SINGLE_WRITER: bool = true;
    const HAS_PASSWORD: bool = false;
    const SERVER_STATE_COLUMNS: Option<&str> = None;

    driver_methods!();

    fn build_session_sql(_timeout: Duration) -> SessionSql {
        let begin = "BEGIN IMMEDIATE;";
        SessionSql { begin: begin.to_owned(), begin_migration: begin, ..SessionSql::default() }
    }

    fn read_bytes(row: &Self::Row, column: usize) -> sqlx::Result<Option<Vec<u8>>> {
        sqlx::Row::try_get_unchecked(row, column)
    }

    fn adapt_options(options: SqliteConnectOptions) -> SqliteConnectOptions {
        let options = options.row_buffer_size(MAX_CLAIM + 8);
        let is_special_name = options.get_filename().to_str().is_some_and(file::is_special_name);
        match file::resolve_path(options.get_filename()) {
            Ok(path) if !is_special_name => options.filename(path),
            // For a path that cannot be resolved, opening it reports the cause.
            Ok(_) | Err(_) => options,
        }
    }

    fn format_address(options: &SqliteConnectOptions) -> String {
        format!("{:?}", options.get_filename())
    }

    fn classify_database_error(error: &dyn DatabaseError) -> ErrorClass {
        const BUSY_SNAPSHOT: i32 = 517;
        let code = error.code().and_then(|code| code.parse().ok()).unwrap_or(0);
        match code & 0xff {
            _ if code == BUSY_SNAPSHOT => ErrorClass::Locked,
            1 => crate::driver::SCHEMA_INCOMPLETE,
            3 | 8 => ErrorClass::AccessDenied("this process must be able to write the file and its directory"),
            5 => ErrorClass::Busy,
            6 => ErrorClass::Locked,
            10 => ErrorClass::Interrupted,
            11 => ErrorClass::Permanent("restore the file from a backup"),
            14 => ErrorClass::CannotOpen("check that its directory exists and that this process may write there"),
            26 => ErrorClass::Permanent("name a SQLite database, or a path where one can be created"),
            _ => ErrorClass::Transient,
        }
    }

    fn check_storage(file: &Self::Shared) -> Result<()> {
        file.get().map_or(Ok(()), FileIdentity::check_unchanged)
    }

    async fn set_up_connection(connection: &mut Self::Connection, _timeout: Duration) -> sqlx::Result<usize> {
        // In WAL mode, anything less than FULL can lose commits on power loss.
        let sql = "PRAGMA busy_timeout = 5000; PRAGMA synchronous = FULL; PRAGMA cache_size = -16384; \
            PRAGMA wal_autocheckpoint = 4000; PRAGMA busy_timeout = 8";
        Self::run_statement(connection, &Statement::new(sql)).await.map(|_| usize::MAX)
    }
}
