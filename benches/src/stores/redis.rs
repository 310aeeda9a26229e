use anyhow::Result;
use async_trait::async_trait;
use redis::{Client, Commands, Connection, InfoDict};
use url::Url;

use super::{Store, format_client_url};

pub struct Redis;

#[async_trait]
impl Store for Redis {
    /// The whole server's memory, so nothing else may use it meanwhile.
    async fn measure_bytes(&self, url: &Url) -> Result<Option<i64>> {
        Ok(redis::cmd("INFO").arg("memory").query::<InfoDict>(&mut connect(url)?)?.get("used_memory"))
    }

    async fn remove(&self, url: &Url, name: &str) -> Result<()> {
        let mut connection = connect(url)?;
        let mut cursor = 0;
        loop {
            let mut scan = redis::cmd("SCAN");
            scan.arg(cursor).arg("MATCH").arg(format!("*{name}*")).arg("COUNT").arg(10_000);
            let keys: Vec<Vec<u8>>;
            (cursor, keys) = scan.query::<(u64, _)>(&mut connection)?;
            if !keys.is_empty() {
                // Not UNLINK, whose background work would affect the next run.
                connection.del::<_, ()>(keys)?;
            }
            if cursor == 0 {
                return Ok(());
            }
        }
    }
}

fn connect(url: &Url) -> Result<Connection> {
    Ok(Client::open(format_client_url(url))?.get_connection()?)
}
