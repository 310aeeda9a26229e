#[path = "../all_databases/mod.rs"]
mod all_databases;
#[path = "../servers/mod.rs"]
mod servers;

mod failover;
mod key_lists;
mod planner;
mod settings;
mod urls;

use std::path::Path;

use all_databases::{connect_pool, execute_sql};
use expiry_testkit::Kind;

use crate::sqlite::format_bytes;
use crate::support::{block_on, connect, generate_unique_name, with_option};

type Db = sqlx::MySql;
const SCHEME: &str = "mysql";
const KIND: Kind = Kind::MySql;
const FIRST_PARAMETER: &str = "?";
const LOCK_TABLE: &str = "LOCK TABLES expiry_timers WRITE";
/// In these, `ROLE_NAME` stands for the user.
const COUNT_ROLE_CONNECTIONS: &str = "SELECT count(*) FROM information_schema.processlist WHERE user = 'ROLE_NAME'";
const SET_CONNECTION_LIMIT: &str = "ALTER USER ROLE_NAME WITH MAX_USER_CONNECTIONS";
const SET_PASSWORD: &str = "ALTER USER ROLE_NAME IDENTIFIED BY";

async fn terminate_connections(admin: &sqlx::MySqlPool, user: &str) {
    let select_ids = sqlx::query_scalar("SELECT CAST(id AS SIGNED) FROM information_schema.processlist WHERE user = ?");
    let ids: Vec<i64> = select_ids.bind(user).fetch_all(admin).await.unwrap();
    for id in ids {
        // The connection may have ended by itself.
        let _ = sqlx::raw_sql(sqlx::AssertSqlSafe(format!("KILL {id}"))).execute(admin).await;
    }
}

fn get_server_url() -> String {
    expiry_testkit::url("MYSQL")
}

fn build_tls_options(ca: &Path) -> String {
    format!("ssl-mode=verify_identity&ssl-ca={}", ca.display())
}

/// An empty database.
pub struct TestDatabase {
    name: String,
    url: String,
}

impl TestDatabase {
    async fn new() -> Self {
        let name = generate_unique_name();
        execute_sql(&connect_pool(&get_server_url()).await, format!("CREATE DATABASE {name}")).await;
        Self { url: format!("{}/{name}", get_server_url().rsplit_once('/').unwrap().0), name }
    }

    /// Returns the SQL that creates a role which can only log in, and the SQL that grants it the documented privileges.
    fn build_role_sql(&self) -> (String, String) {
        let name = &self.name;
        let create = format!("CREATE USER {name} IDENTIFIED BY 'pass/word'; GRANT SHOW VIEW ON {name}.* TO {name}");
        let grant = |table| format!("GRANT SELECT, INSERT, UPDATE, DELETE ON expiry_{table} TO {name};");
        (create, ["schema", "queues", "timers"].map(grant).concat())
    }
}

impl Drop for TestDatabase {
    fn drop(&mut self) {
        let sql = format!("SET lock_wait_timeout = 5; DROP USER IF EXISTS {0}; DROP DATABASE {0}", self.name);
        block_on(async { execute_sql(&connect_pool(&get_server_url()).await, sql).await });
    }
}

async fn remove_queue(queue: &str) {
    let id = format!("(SELECT id FROM expiry_queues WHERE name = '{queue}')");
    let rows =
        format!("DELETE FROM expiry_timers WHERE queue = {id}; DELETE FROM expiry_queues WHERE name = '{queue}'");
    execute_sql(
        &connect_pool(&get_server_url()).await,
        format!("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED; {rows}"),
    )
    .await;
}

expiry_conformance::conformance_tests!(
    conformance,
    async |queue| connect(&with_option(&get_server_url(), &format!("queue={queue}"))).await,
    remove_queue
);
