use anyhow::Result;
use async_trait::async_trait;
use sqlx::{AssertSqlSafe, Connection, MySqlConnection};
use url::Url;

use super::{Store, format_client_url};

const TABLES: &str = "FROM information_schema.tables WHERE table_schema = DATABASE()";

pub struct MySql;

#[async_trait]
impl Store for MySql {
    async fn create(&self, url: &Url, name: &str) -> Result<Url> {
        sqlx::raw_sql(AssertSqlSafe(format!("CREATE DATABASE {name}"))).execute(&mut connect(url).await?).await?;
        let mut url = url.clone();
        url.set_path(name);
        Ok(url)
    }

    async fn measure_bytes(&self, url: &Url) -> Result<Option<i64>> {
        let mut connection = connect(url).await?;
        // The sizes in information_schema are as old as the last ANALYZE.
        let names = AssertSqlSafe(format!("SELECT CAST(GROUP_CONCAT(table_name) AS CHAR) {TABLES}"));
        let names: String = sqlx::query_scalar(names).fetch_one(&mut connection).await?;
        sqlx::raw_sql(AssertSqlSafe(format!("ANALYZE TABLE {names}"))).execute(&mut connection).await?;
        let bytes = AssertSqlSafe(format!("SELECT CAST(SUM(data_length + index_length) AS SIGNED) {TABLES}"));
        Ok(Some(sqlx::query_scalar(bytes).fetch_one(&mut connection).await?))
    }

    async fn remove(&self, url: &Url, name: &str) -> Result<()> {
        sqlx::raw_sql(AssertSqlSafe(format!("DROP DATABASE {name}"))).execute(&mut connect(url).await?).await?;
        Ok(())
    }
}

async fn connect(url: &Url) -> Result<MySqlConnection> {
    Ok(MySqlConnection::connect(&format_client_url(url)).await?)
}
