//! Schedulers from URLs.

mod location;
#[cfg(feature = "mysql")]
pub mod mysql;
mod parameters;
#[cfg(feature = "postgres")]
pub mod postgres;

use std::sync::Arc;

use expiry_core::backend::StoreUrl;
use expiry_core::{Capabilities, Error, ExpiryScheduler, MigrationReport, Result};

use crate::connector::Source;
use crate::schema::get_scheme_feature;
use crate::{SqlBuilder, SqlDatabase, SqlScheduler};

/// Evaluates `$body` with the builder for `$url`, whose type depends on the scheme.
macro_rules! with_builder {
    ($url:ident, |$builder:ident| $body:expr) => {
        match get_scheme_feature($url.scheme())? {
            #[cfg(feature = "sqlite")]
            "sqlite" => {
                let $builder = parse_builder::<sqlx::Sqlite>($url)?;
                $body
            }
            #[cfg(feature = "postgres")]
            "postgres" => {
                let $builder = parse_builder::<sqlx::Postgres>($url)?;
                $body
            }
            #[cfg(feature = "mysql")]
            "mysql" => {
                let $builder = parse_builder::<sqlx::MySql>($url)?;
                $body
            }
            feature => Err(Error::unsupported(format_args!("{} needs the `{feature}` feature, which is off", $url))),
        }
    };
}

/// Opens the queue that a `sqlite://`, `postgres://` or `mysql://` URL names.
///
/// Every database takes the options `queue`, `timeout`, `require`, `create`, `migrate`, `poll` and `connections`. SQLite
/// also takes `mode=rw`, with which a missing file is an error instead of being created.
pub async fn connect(url: StoreUrl) -> Result<Arc<dyn ExpiryScheduler>> {
    with_builder!(url, |builder| Ok(builder.build().await?))
}

/// Validates `url` as [`connect`] does, without contacting the server or opening the database file.
///
/// Returns the capabilities that hold before connecting. `durable` depends on the server's settings, so it is false,
/// and only [`connect`] checks `require`.
pub fn check_url(url: StoreUrl) -> Result<Capabilities> {
    with_builder!(url, |builder| builder.check_options())
}

/// Applies the migrations that the database at `url` lacks, creating the tables if there are none, and repeats the
/// grants. It creates no queue.
pub async fn migrate(mut url: StoreUrl) -> Result<MigrationReport> {
    url.set_option("create", "true");
    with_builder!(url, |builder| builder.migrate_schema().await)
}

impl<DB: SqlDatabase> SqlScheduler<DB> {
    /// Like [`connect`](crate::connect), but returns the concrete type.
    pub async fn connect(url: &str) -> Result<Arc<Self>> {
        parse_builder(StoreUrl::parse(url)?)?.build().await
    }
}

fn parse_builder<DB: SqlDatabase>(mut url: StoreUrl) -> Result<SqlBuilder<DB>> {
    if !DB::URL_SCHEMES.contains(&url.scheme()) {
        return Err(Error::invalid_input(format_args!("{url} is not a {} URL", DB::NAME)));
    }
    let common = url.take_common()?;
    let poll_interval = url.take_duration("poll")?.unwrap_or(DB::POLL_INTERVAL);
    let connections = url.take::<std::num::NonZeroU8>("connections")?;
    let endpoint = DB::parse_url(&mut url, common.create)?.with_call_timeout(common.timeout);
    let max_connections = connections.map(|count| count.get().into());
    Ok(SqlBuilder::new(Source::Url(endpoint), common, max_connections).poll_interval(poll_interval))
}
