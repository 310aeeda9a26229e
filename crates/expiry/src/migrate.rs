use expiry_core::backend::StoreUrl;
use expiry_core::{MigrationReport, Result};

/// Applies the migrations that the store at `url` lacks, whatever its `migrate` option says. It creates no queue.
///
/// [`connect`](crate::connect) does the same by default, so this is for a deploy step that runs as a role with DDL
/// privileges. It is safe while other processes use the store, or migrate it. Only the SQL backends have migrations;
/// any other is checked for being reachable, and is at version 1.
///
/// # Errors
/// An invalid URL, a store that cannot be reached, or a role without DDL privileges.
pub async fn migrate(url: &str) -> Result<MigrationReport> {
    let mut url = StoreUrl::parse(url)?;
    url.take::<String>("require")?;
    #[cfg(any(feature = "sqlite", feature = "postgres", feature = "mysql"))]
    if crate::sql::schema(url.scheme()).is_ok() {
        return crate::sql::migrate(url).await;
    }
    url.set_option("create", "false");
    match crate::connect::open_url(url).await {
        Ok(scheduler) => scheduler.close().await?,
        Err(error) if error.is_queue_not_found() => {}
        Err(error) => return Err(error),
    }
    Ok(MigrationReport::new(1, 1))
}
