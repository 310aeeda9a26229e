use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use async_trait::async_trait;
use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions};
use url::Url;

use super::Store;

pub struct Kafka;

#[async_trait]
impl Store for Kafka {
    async fn remove(&self, url: &Url, name: &str) -> Result<()> {
        let broker =
            format!("{}:{}", url.host_str().context("the URL has no broker host")?, url.port().unwrap_or(9092));
        let admin: AdminClient<_> = ClientConfig::new().set("bootstrap.servers", broker).create()?;
        let metadata = admin.inner().fetch_metadata(None, Duration::from_secs(30))?;
        let topics: Vec<_> = metadata.topics().iter().map(|topic| topic.name()).filter(|t| t.contains(name)).collect();
        if !topics.is_empty() {
            for deleted in admin.delete_topics(&topics, &AdminOptions::new()).await? {
                deleted.map_err(|(topic, error)| anyhow!("{topic}: {error}"))?;
            }
        }
        Ok(())
    }
}
