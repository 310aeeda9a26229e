use anyhow::Result;
use async_trait::async_trait;
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use url::Url;

use super::{Store, format_client_url};

pub struct Postgres;

#[async_trait]
impl Store for Postgres {
    async fn create(&self, url: &Url, name: &str) -> Result<Url> {
        execute(url, format!("CREATE DATABASE {name}")).await?;
        let mut url = url.clone();
        url.set_path(name);
        Ok(url)
    }

    async fn measure_bytes(&self, url: &Url) -> Result<Option<i64>> {
        let tables_and_indexes =
            "SELECT coalesce(sum(pg_total_relation_size(relid)), 0)::bigint FROM pg_stat_user_tables";
        let mut connection = PgConnection::connect(&format_client_url(url)).await?;
        Ok(Some(sqlx::query_scalar(tables_and_indexes).fetch_one(&mut connection).await?))
    }

    async fn remove(&self, url: &Url, name: &str) -> Result<()> {
        execute(url, format!("DROP DATABASE {name} WITH (FORCE)")).await
    }
}

async fn execute(url: &Url, sql: String) -> Result<()> {
    let mut connection = PgConnection::connect(&format_client_url(url)).await?;
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut connection).await?;
    Ok(connection.close().await?)
}
