#[path = "../all_databases/mod.rs"]
mod all_databases;
#[path = "../servers/mod.rs"]
mod servers;

mod diagnosis;
mod failover;
mod hosts;
mod migrations;
mod notifications;
mod planner;
mod pooler;
mod settings;
mod split_claims;
mod synchronous_standby;
mod urls;

use std::path::Path;

use all_databases::{connect_pool, execute_sql};
use expiry_testkit::Kind;

use crate::support::{block_on, connect, generate_unique_name, with_option};

type Db = sqlx::Postgres;
const SCHEME: &str = "postgres";
const KIND: Kind = Kind::Postgres;
const FIRST_PARAMETER: &str = "$1";
const LOCK_TABLE: &str = "BEGIN; LOCK expiry_timers";
/// In these, `ROLE_NAME` stands for the role.
const COUNT_ROLE_CONNECTIONS: &str = "SELECT count(*) FROM pg_stat_activity WHERE usename = 'ROLE_NAME'";
const SET_CONNECTION_LIMIT: &str = "ALTER ROLE ROLE_NAME CONNECTION LIMIT";
const SET_PASSWORD: &str = "ALTER ROLE ROLE_NAME PASSWORD";

async fn terminate_connections(admin: &sqlx::PgPool, role: &str) {
    execute_sql(
        admin,
        format!("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = '{role}'"),
    )
    .await;
}

fn get_server_url() -> String {
    expiry_testkit::url("POSTGRES")
}

fn format_bytes(bytes: &[u8]) -> String {
    format!("decode('{}', 'hex')", hex::encode(bytes))
}

fn build_tls_options(ca: &Path) -> String {
    format!("sslmode=verify-full&sslrootcert={}", ca.display())
}

/// An empty schema, which is much faster to create than a database.
pub struct TestDatabase {
    name: String,
    url: String,
}

impl TestDatabase {
    async fn new() -> Self {
        let name = generate_unique_name();
        execute_sql(&connect_pool(&get_server_url()).await, format!("CREATE SCHEMA {name}")).await;
        Self {
            url: with_option(&get_server_url(), &format!("application_name={name}&options=-csearch_path%3D{name}")),
            name,
        }
    }

    /// Returns the SQL that creates a role which can only log in, and the SQL that grants it the documented privileges.
    fn build_role_sql(&self) -> (String, String) {
        let name = &self.name;
        let create = format!("CREATE ROLE {name} LOGIN PASSWORD 'pass/word'; GRANT USAGE ON SCHEMA {name} TO {name}");
        let grant =
            format!("GRANT SELECT, INSERT, UPDATE, DELETE ON expiry_schema, expiry_queues, expiry_timers TO {name}");
        (create, format!("{grant}; {}", expiry_polling::schema(SCHEME).unwrap()))
    }
}

impl Drop for TestDatabase {
    fn drop(&mut self) {
        let sql = format!("SET lock_timeout = '5s'; DROP SCHEMA {0} CASCADE; DROP ROLE IF EXISTS {0}", self.name);
        block_on(async { execute_sql(&connect_pool(&get_server_url()).await, sql).await });
    }
}

async fn remove_queue(queue: &str) {
    let register = format!("DELETE FROM expiry_queues WHERE name = '{queue}' RETURNING id");
    let rows = format!("WITH gone AS ({register}) DELETE FROM expiry_timers USING gone WHERE queue = id");
    execute_sql(&connect_pool(&get_server_url()).await, rows).await;
}

expiry_conformance::conformance_tests!(
    conformance,
    async |queue| connect(&with_option(&get_server_url(), &format!("queue={queue}"))).await,
    remove_queue
);
