//! The SQL of the schema and its migrations.

use expiry_core::{Error, Result};

/// The version in `expiry_schema`. Migrations only add, so they leave it unchanged and are recorded separately.
pub const SCHEMA_VERSION: u32 = 1;

/// One database's SQL. Every script can be run twice.
pub struct Scripts {
    /// Migration 1 first. A script is frozen once it is released.
    pub migrations: &'static [&'static str],
    /// Runs after any migration.
    pub grants: &'static str,
    /// All migrations, then the grants.
    combined: &'static str,
}

macro_rules! scripts {
    ([$($migration:literal),+] $(, $grants:literal)?) => {
        Scripts {
            migrations: &[$(include_str!($migration)),+],
            grants: concat!($(include_str!($grants))?),
            combined: concat!($(include_str!($migration),)+ $(include_str!($grants))?),
        }
    };
}

pub const SQLITE: Scripts = scripts!(["sqlite/1_tables.sql"]);
pub const POSTGRES: Scripts = scripts!(["postgres/1_tables.sql", "postgres/2_functions.sql"], "postgres/grants.sql");
pub const MYSQL: Scripts = scripts!(["mysql/1_tables.sql"]);

/// Every migration and its grants, for the database of a URL scheme: `sqlite`, `postgres` or `mysql`.
///
/// It is for an administrator or the application's own migrations, with `?migrate=false`. It creates the schema or
/// brings an older one up to date, and running it twice is safe.
pub fn schema(scheme: &str) -> Result<&'static str> {
    Ok(match get_scheme_feature(scheme)? {
        "sqlite" => SQLITE.combined,
        "postgres" => POSTGRES.combined,
        _ => MYSQL.combined,
    })
}

/// The Cargo feature that a URL `scheme` needs.
pub(crate) fn get_scheme_feature(scheme: &str) -> Result<&'static str> {
    match scheme {
        "sqlite" => Ok("sqlite"),
        "postgres" | "postgresql" => Ok("postgres"),
        "mysql" | "mariadb" => Ok("mysql"),
        _ => Err(Error::unsupported(format_args!(
            "unsupported SQL scheme {scheme:?}; expected sqlite, postgres or mysql"
        ))),
    }
}
