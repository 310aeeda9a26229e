use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use async_trait::async_trait;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{Connection, SqliteConnection};
use url::Url;

use super::{Store, format_client_url};

pub struct Sqlite;

#[async_trait]
impl Store for Sqlite {
    async fn create(&self, url: &Url, name: &str) -> Result<Url> {
        let directory = get_store_directory(url, name)?;
        fs::create_dir(&directory)?;
        let mut created = Url::parse("sqlite:///")?;
        created.set_path(&directory.join("timers.db").to_string_lossy().replace('%', "%25"));
        created.set_query(url.query());
        Ok(created)
    }

    /// Counts pages, since the write-ahead log holds copies of them.
    async fn measure_bytes(&self, url: &Url) -> Result<Option<i64>> {
        let pages = "SELECT page_count * page_size FROM pragma_page_count(), pragma_page_size()";
        let mut connection = SqliteConnection::connect(&format_client_url(url)).await?;
        Ok(Some(sqlx::query_scalar(pages).fetch_one(&mut connection).await?))
    }

    async fn remove(&self, url: &Url, name: &str) -> Result<()> {
        Ok(fs::remove_dir_all(get_store_directory(url, name)?)?)
    }
}

/// Returns a directory beside the file that `url` names, so that `url` selects the disk.
fn get_store_directory(url: &Url, name: &str) -> Result<PathBuf> {
    let options: SqliteConnectOptions = format_client_url(url).parse()?;
    Ok(std::path::absolute(options.get_filename().parent().unwrap_or(Path::new(".")).join(name))?)
}
