//! An empty database for one test, on a shared SQL server.

use expiry::sql::sqlx::{AssertSqlSafe, Connection, Executor, MySqlConnection, PgConnection};

/// Dropping this value drops the database, and any PostgreSQL role with the same name.
pub struct TestDatabase {
    pub name: String,
    pub url: String,
    server_url: String,
}

impl TestDatabase {
    /// `server` is `POSTGRES` or `MYSQL`.
    pub fn create(server: &str) -> Self {
        let (name, server_url) = (format!("cli_{:016x}", fastrand::u64(..)), expiry_testkit::url(server));
        execute_sql(&server_url, &format!("CREATE DATABASE {name}")).unwrap();
        Self { url: format!("{}/{name}", server_url.rsplit_once('/').unwrap().0), name, server_url }
    }

    pub fn execute(&self, sql: &str) {
        execute_sql(&self.url, sql).unwrap();
    }
}

impl Drop for TestDatabase {
    fn drop(&mut self) {
        let Self { name, server_url, .. } = self;
        if server_url.starts_with("postgres") {
            let _ = execute_sql(server_url, &format!("DROP DATABASE {name} WITH (FORCE)"));
            let _ = execute_sql(server_url, &format!("DROP ROLE IF EXISTS {name}"));
        } else {
            let _ = execute_sql(server_url, &format!("DROP DATABASE {name}"));
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn execute_sql(url: &str, sql: &str) -> anyhow::Result<()> {
    if url.starts_with("postgres") {
        PgConnection::connect(url).await?.execute(AssertSqlSafe(sql)).await?;
    } else {
        MySqlConnection::connect(url).await?.execute(AssertSqlSafe(sql)).await?;
    }
    Ok(())
}
