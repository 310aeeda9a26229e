//! The SQLite, PostgreSQL and MySQL backend of `expiry`: timers in one table of the application's own database.
//!
//! Enable the features `sqlite`, `postgres`, `mysql` and `tls` as needed. [`connect`] opens a URL. A [`SqlScheduler`]
//! can also be built on the application's pool, and can join its transactions:
//!
//! ```no_run
//! # #[cfg(feature = "postgres")]
//! # async fn place_order(pool: sqlx::PgPool) -> Result<(), Box<dyn std::error::Error>> {
//! # use std::time::Duration;
//! # use expiry_core::Timer;
//! let timeouts = expiry_polling::SqlScheduler::builder(pool.clone()).queue("unpaid-orders").build().await?;
//!
//! let mut tx = pool.begin().await?;
//! sqlx::query("INSERT INTO orders (id, status) VALUES (42, 'unpaid')").execute(&mut *tx).await?;
//! timeouts.schedule_in(&mut tx, Timer::after("order:42", Duration::from_mins(30))).await?;
//! tx.commit().await?;
//! # Ok(())
//! # }
//! ```

// Each dialect leaves some shared code unused, so only the build with all three reports dead code.
#![cfg_attr(not(all(feature = "sqlite", feature = "postgres", feature = "mysql")), allow(unused))]

mod builder;
mod changes;
mod claim;
mod connections;
mod connector;
mod database;
mod diagnose;
mod dialect;
mod driver;
mod inspect;
mod list;
mod migration;
#[cfg(feature = "mysql")]
mod mysql;
mod page;
mod pool;
#[cfg(feature = "postgres")]
mod postgres;
mod quota;
mod registry;
mod row;
mod scheduler;
mod schema;
mod session;
#[cfg(feature = "sqlite")]
mod sqlite;
mod store;
mod sweep;
mod url;
mod write;

pub use builder::SqlBuilder;
pub use dialect::SqlDatabase;
pub use scheduler::{CompleteError, SqlScheduler};
pub use schema::{SCHEMA_VERSION, schema};
pub use sqlx;
pub use sweep::SqlSource;
pub use url::{check_url, connect, migrate};

/// A queue in SQLite.
#[cfg(feature = "sqlite")]
pub type SqliteScheduler = SqlScheduler<sqlx::Sqlite>;
/// A queue in PostgreSQL.
#[cfg(feature = "postgres")]
pub type PgScheduler = SqlScheduler<sqlx::Postgres>;
/// A queue in MySQL or MariaDB.
#[cfg(feature = "mysql")]
pub type MySqlScheduler = SqlScheduler<sqlx::MySql>;
