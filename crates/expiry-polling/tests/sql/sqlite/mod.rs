#[path = "../all_databases/mod.rs"]
mod all_databases;

mod files;
mod host_faults;

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};

use tempfile::TempDir;

use crate::support::{connect, with_option};

type Db = sqlx::Sqlite;
const SCHEME: &str = "sqlite";
const FIRST_PARAMETER: &str = "?";

pub fn format_bytes(bytes: &[u8]) -> String {
    format!("x'{}'", hex::encode(bytes))
}

/// A file that does not exist yet.
pub struct TestDatabase {
    url: String,
    directory: TempDir,
}

impl TestDatabase {
    async fn new() -> Self {
        let directory = TempDir::new().unwrap();
        Self { url: format!("sqlite://{}/shop.db?mode=rwc", directory.path().display()), directory }
    }
}

static DATABASES: LazyLock<Mutex<HashMap<String, TestDatabase>>> = LazyLock::new(Mutex::default);

async fn create_queue_url(queue: &str) -> String {
    let database = TestDatabase::new().await;
    with_option(&DATABASES.lock().unwrap().entry(queue.to_owned()).or_insert(database).url, &format!("queue={queue}"))
}

expiry_conformance::conformance_tests!(
    conformance,
    async |queue| connect(&create_queue_url(queue).await).await,
    async |queue| { drop(DATABASES.lock().unwrap().remove(queue)) }
);
