//! Tests for all three databases.

mod crashes;
mod diagnosis;
mod errors;
mod fast_paths;
pub mod listing;
mod options;
mod payload_limits;
mod pools;
mod queues;
mod rows;
mod schema;
mod sweep;
mod transactions;

use std::sync::Arc;

use expiry_polling::SqlScheduler;
use sqlx::pool::PoolOptions;
use sqlx::{AssertSqlSafe, Executor, Pool};

use super::{Db, FIRST_PARAMETER, SCHEME, TestDatabase, format_bytes};

pub type Scheduler = Arc<SqlScheduler<Db>>;

/// An application with an `orders` table, and timers on its pool.
pub struct Fixture {
    pub pool: Pool<Db>,
    pub timers: Scheduler,
    pub database: TestDatabase,
}

impl Fixture {
    pub async fn open() -> Self {
        let database = TestDatabase::new().await;
        let pool = connect_pool(&database.url).await;
        execute_sql(&pool, "CREATE TABLE orders (id BIGINT PRIMARY KEY, closed BIGINT NOT NULL DEFAULT 0)").await;
        Self { timers: SqlScheduler::builder(pool.clone()).build().await.unwrap(), pool, database }
    }

    /// Inserts orders with the ids `0..count`.
    pub async fn add_orders(&self, count: usize) {
        let ids: Vec<_> = (0..count).map(|id| format!("({id})")).collect();
        execute_sql(&self.pool, format!("INSERT INTO orders (id) VALUES {}", ids.join(","))).await;
    }

    pub async fn count_rows(&self, rows: &str) -> i64 {
        sqlx::query_scalar(AssertSqlSafe(format!("SELECT count(*) FROM {rows}"))).fetch_one(&self.pool).await.unwrap()
    }
}

pub async fn connect_pool(url: &str) -> Pool<Db> {
    PoolOptions::new().max_connections(10).connect(url).await.unwrap()
}

pub async fn execute_sql(executor: impl Executor<'_, Database = Db>, sql: impl Into<String>) {
    executor.execute(AssertSqlSafe(sql.into())).await.unwrap();
}

/// Closes the order of a `key` such as `order:7`, and returns the uncommitted transaction.
async fn close_order(pool: &Pool<Db>, key: &str) -> sqlx::Result<sqlx::Transaction<'static, Db>> {
    let mut tx = pool.begin().await?;
    let id: i64 = key["order:".len()..].parse().unwrap();
    tx.execute(AssertSqlSafe(format!("UPDATE orders SET closed = closed + 1 WHERE id = {id}"))).await?;
    Ok(tx)
}
