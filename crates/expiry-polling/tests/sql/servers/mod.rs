//! Tests for PostgreSQL and MySQL, which have row locks and network connections.

mod access;
mod connection_limits;
mod locks;
mod lost_responses;
mod outages;

use super::all_databases::{Fixture, connect_pool, execute_sql};
use super::{
    COUNT_ROLE_CONNECTIONS, KIND, LOCK_TABLE, SET_CONNECTION_LIMIT, SET_PASSWORD, TestDatabase, build_tls_options,
    terminate_connections,
};
use crate::support::{connect, with_login};

/// Creates the schema and a role with only the documented grants, and returns that role's URL.
pub async fn create_restricted_role(database: &TestDatabase) -> String {
    connect(&database.url).await.unwrap().close().await.unwrap();
    let (create_role, grant) = database.build_role_sql();
    execute_sql(&connect_pool(&database.url).await, format!("{create_role}; {grant}")).await;
    with_login(&database.url, &format!("{}:pass%2Fword", database.name))
}
