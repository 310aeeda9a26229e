//! Creates, measures and removes the store behind a URL. No other part of the driver depends on the backend.

#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "redis")]
mod redis;
#[cfg(feature = "sqlite")]
mod sqlite;

use anyhow::{Context, Result};
use async_trait::async_trait;
use expiry_testkit::{Kind, Server};
use url::Url;

use crate::heap;
use crate::job::SkipReason;

/// `name` is unique to one run, and safe in SQL, in a file name and as a queue name.
#[async_trait]
trait Store: Sync {
    /// Creates the storage for one run, and returns its URL.
    async fn create(&self, url: &Url, _name: &str) -> Result<Url> {
        Ok(url.clone())
    }

    /// Returns the store's size, if it is known. `url` is the result of `create`.
    async fn measure_bytes(&self, _url: &Url) -> Result<Option<i64>> {
        Ok(None)
    }

    /// Takes the arguments that `create` took.
    async fn remove(&self, url: &Url, name: &str) -> Result<()>;
}

fn select_store(url: &Url) -> &'static dyn Store {
    match url.scheme() {
        "wheel" | "delay-queue" | "memory" => &HeapStore,
        #[cfg(feature = "sqlite")]
        "sqlite" => &sqlite::Sqlite,
        #[cfg(feature = "postgres")]
        "postgres" | "postgresql" => &postgres::Postgres,
        #[cfg(feature = "mysql")]
        "mysql" | "mariadb" => &mysql::MySql,
        #[cfg(feature = "redis")]
        "redis" | "rediss" => &redis::Redis,
        #[cfg(feature = "kafka")]
        "kafka" => &kafka::Kafka,
        _ => &UnmanagedStore,
    }
}

struct HeapStore;

#[async_trait]
impl Store for HeapStore {
    async fn measure_bytes(&self, _: &Url) -> Result<Option<i64>> {
        Ok(Some(heap::read_allocated_bytes()))
    }

    async fn remove(&self, _: &Url, _: &str) -> Result<()> {
        Ok(())
    }
}

/// A server that the driver has no client for.
struct UnmanagedStore;

#[async_trait]
impl Store for UnmanagedStore {
    async fn remove(&self, url: &Url, _: &str) -> Result<()> {
        static WARNED: std::sync::Once = std::sync::Once::new();
        WARNED.call_once(|| eprintln!("queues named {NAME_PREFIX}* stay on the {} server", url.scheme()));
        Ok(())
    }
}

const NAME_PREFIX: &str = "expiry_bench_";

/// A new queue, in a new database where the server has those, so that a run touches no other data.
pub struct EmptyStore {
    server: Url,
    name: String,
    url: Url,
}

impl EmptyStore {
    /// Creates the store on the server of `url`. An SQLite file goes into a new directory beside the file that
    /// `url` names.
    pub async fn create(url: &str) -> Result<Self> {
        let server = Url::parse(url)?;
        let name = format!("{NAME_PREFIX}{:08x}", fastrand::u32(..));
        let mut url = select_store(&server).create(&server, &name).await.context("cannot create an empty store")?;
        retain_options(&mut url, |option| option != "queue");
        url.query_pairs_mut().append_pair("queue", &name);
        Ok(Self { server, name, url })
    }

    /// The URL for `expiry::connect`.
    pub fn url(&self) -> &str {
        self.url.as_str()
    }

    /// Deletes the store with whatever is left in it.
    pub async fn remove(self) -> Result<()> {
        let removed = select_store(&self.server).remove(&self.server, &self.name).await;
        removed.with_context(|| format!("cannot remove {}", self.name))
    }
}

/// Returns the size of the store at `url`, if it is known. Only the difference between two calls is meaningful.
pub async fn measure_bytes(url: &str) -> Result<Option<i64>> {
    let url = Url::parse(url)?;
    select_store(&url).measure_bytes(&url).await
}

/// The server that a URL of this scheme needs.
pub fn get_server_kind(scheme: &str) -> Result<Kind> {
    Ok(match scheme {
        "postgres" | "postgresql" => Kind::Postgres,
        "mysql" => Kind::MySql,
        "redis" => Kind::Redis,
        "kafka" => Kind::Kafka,
        "rocketmq" => Kind::RocketMq,
        _ => anyhow::bail!("cannot start a server for {scheme}://; start one and pass its URL"),
    })
}

/// Starts a server for the scheme of `url`, if it needs one, and returns it with a URL that keeps the options.
pub fn start_private_server(url: &str) -> Result<(Option<Server>, String)> {
    let parsed = Url::parse(url)?;
    if matches!(parsed.scheme(), "wheel" | "delay-queue" | "sqlite") {
        return Ok((None, url.to_owned()));
    }
    let server = Server::start(get_server_kind(parsed.scheme())?)?;
    let mut url = Url::parse(&server.url())?;
    url.set_query(parsed.query());
    Ok((Some(server), url.into()))
}

/// Whether all traffic passes a proxy at the URL's address. Brokers, clusters and sentinels redirect clients.
pub fn supports_proxy(url: &str) -> bool {
    matches!(url.split(':').next(), Some("postgres" | "postgresql" | "mysql" | "mariadb" | "redis"))
}

/// A delay that traffic bypasses would make the result too optimistic.
pub fn check_proxy_support(url: &str) -> Result<(), SkipReason> {
    let bypassed = || SkipReason::NotApplicable("its traffic would not pass the proxy that adds --delay".to_owned());
    supports_proxy(url).ok_or_else(bypassed)
}

fn retain_options(url: &mut Url, keep: impl Fn(&str) -> bool) {
    let kept: Vec<_> = url.query_pairs().into_owned().filter(|(option, _)| keep(option)).collect();
    url.set_query(None);
    if !kept.is_empty() {
        url.query_pairs_mut().extend_pairs(kept);
    }
}

/// The URL for the server's own client library, which knows none of expiry's options.
#[cfg(any(feature = "postgres", feature = "mysql", feature = "redis", feature = "sqlite"))]
pub fn format_client_url(url: &Url) -> String {
    let mut url = url.clone();
    retain_options(&mut url, |option| option.starts_with("ssl"));
    url.into()
}
