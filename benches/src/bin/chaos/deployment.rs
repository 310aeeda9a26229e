//! The store under test, and the handles that inject its faults.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use expiry::Capabilities;
use expiry_benches::{EmptyStore, get_server_kind, supports_proxy};
use expiry_testkit::topology::{self, Topology};
use expiry_testkit::{Kind, Proxy, Server};
use tokio::runtime::Runtime;
use url::Url;

/// The liveness rule's bound is one lease and this margin.
const DELAY_MARGIN: Duration = Duration::from_secs(5);
/// On Kafka, a failed worker's or broker's partitions move only after its session has timed out.
const KAFKA_MAX_DELAY: Duration = Duration::from_secs(20);

pub struct Deployment {
    /// What clients and workers connect to.
    pub url: String,
    pub capabilities: Capabilities,
    /// Whether the server's clock sets and evaluates deadlines, so that a process's clock skew must have no effect.
    pub uses_server_clock: bool,
    /// `None` if traffic would bypass a proxy.
    pub proxy: Option<Proxy>,
    /// Only a server that this run started.
    pub server: Option<Server>,
    /// Only in a replicated run.
    pub topology: Option<Box<dyn Topology>>,
    /// A new queue on a server that this run did not start, or in a new SQLite file.
    temporary_store: Option<EmptyStore>,
    runtime: Runtime,
}

impl Deployment {
    pub fn open(url: &str) -> Result<Self> {
        let parsed_url = Url::parse(url).context("expected a URL such as sqlite:// or redis://127.0.0.1:6379")?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let scheme = parsed_url.scheme();
        let uses_server_clock = has_server_clock(scheme);
        ensure!(!matches!(scheme, "wheel" | "delay-queue"), "chaos needs a backend that several processes can share");

        let (mut server, mut temporary_store) = (None, None);
        let (proxy, url) = if scheme != "sqlite" && parsed_url.host_str().is_none_or(str::is_empty) {
            let (started, proxy, url) = start_server(scheme)?;
            server = Some(started);
            (Some(proxy), parsed_url.query().map_or(url.clone(), |options| format!("{url}?{options}")))
        } else {
            let url = temporary_store.insert(runtime.block_on(EmptyStore::create(url))?).url();
            let proxy = (supports_proxy(url) && parsed_url.port().is_some()).then(|| Proxy::start(url)).transpose()?;
            if proxy.is_none() && scheme != "sqlite" {
                println!("network     no faults; they need the URL of one SQL or Redis server, with its port");
            }
            let url = proxy.as_ref().map_or(url.to_owned(), Proxy::url);
            (proxy, url)
        };
        let capabilities = match runtime.block_on(fetch_capabilities(&url)) {
            Ok(capabilities) => capabilities,
            Err(error) => {
                temporary_store.map(|store| runtime.block_on(store.remove())).transpose()?;
                return Err(error.into());
            }
        };
        Ok(Self { url, capabilities, uses_server_clock, proxy, server, topology: None, temporary_store, runtime })
    }

    /// Starts the replicated deployment for the scheme of `url`, whose options are kept.
    pub fn start_replicated(url: &str) -> Result<Self> {
        let parsed_url = Url::parse(url).context("expected a URL such as postgres:// or redis+cluster://")?;
        ensure!(
            parsed_url.host_str().is_none_or(str::is_empty),
            "--replicated starts its own servers; remove the URL's host"
        );
        let topology = start_topology(parsed_url.scheme())?;
        let mut url = topology.url();
        if let Some(options) = parsed_url.query() {
            url = format!("{url}{}{options}", if url.contains('?') { '&' } else { '?' });
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (capabilities, uses_server_clock) =
            (runtime.block_on(fetch_capabilities(&url))?, has_server_clock(parsed_url.scheme()));
        let topology = Some(topology);
        Ok(Self {
            url,
            capabilities,
            uses_server_clock,
            proxy: None,
            server: None,
            topology,
            temporary_store: None,
            runtime,
        })
    }

    /// The liveness rule's bound for workers with this `lease`.
    pub fn compute_max_delay(&self, lease: Duration) -> Duration {
        (lease + DELAY_MARGIN).max(if self.url.starts_with("kafka") { KAFKA_MAX_DELAY } else { Duration::ZERO })
    }

    /// Whether a frozen worker can block every other process, as it does while it holds SQLite's write lock.
    pub fn has_single_writer(&self) -> bool {
        self.url.starts_with("sqlite:")
    }

    /// Holds the write lock of an SQLite file, which simulates an outage, until the result is dropped.
    pub fn lock_file(&self) -> Result<Box<dyn std::any::Any>> {
        #[cfg(feature = "sqlite")]
        if self.url.starts_with("sqlite:") {
            use sqlx::{Connection, SqliteConnection};
            return self.runtime.block_on(async {
                let mut connection = SqliteConnection::connect(self.url.split('?').next().unwrap_or_default()).await?;
                sqlx::raw_sql("BEGIN IMMEDIATE").execute(&mut connection).await?;
                Ok(Box::new(connection) as _)
            });
        }
        bail!("only a server that this run started can be taken down; pass a URL with no host")
    }
}

impl Drop for Deployment {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.temporary_store.take().map(|store| self.runtime.block_on(store.remove())) {
            eprintln!("{error:#}");
        }
    }
}

fn has_server_clock(scheme: &str) -> bool {
    !matches!(scheme, "sqlite" | "kafka" | "rocketmq")
}

async fn fetch_capabilities(url: &str) -> expiry::Result<Capabilities> {
    let queue = expiry::connect(url).await?;
    queue.close().await.map(|()| queue.capabilities())
}

fn start_topology(scheme: &str) -> Result<Box<dyn Topology>> {
    Ok(match scheme {
        "postgres" | "postgresql" => Box::new(topology::postgres::PostgresPair::start()?),
        #[cfg(feature = "mysql")]
        "mysql" => Box::new(topology::mysql::MySqlPair::start()?),
        "redis" | "redis+sentinel" => Box::new(topology::redis_sentinel::RedisSentinel::start()?),
        "redis+cluster" => Box::new(topology::redis_cluster::RedisCluster::start()?),
        "kafka" => Box::new(topology::kafka::KafkaCluster::start()?),
        "rocketmq" => Box::new(topology::rocketmq::RocketMqCluster::start()?),
        _ => bail!("{scheme}:// has no replicated deployment"),
    })
}

/// Starts a server that persists every acknowledged write, behind a proxy, and returns the URL for clients.
fn start_server(scheme: &str) -> Result<(Server, Proxy, String)> {
    let builder = match get_server_kind(scheme)? {
        Kind::Redis => Server::builder(Kind::Redis).set("appendfsync", "always"),
        Kind::Kafka => {
            // The broker must advertise the proxy, so the proxy starts first and is redirected to the broker.
            let placeholder = expiry_testkit::Ports::reserve()?;
            let proxy = Proxy::start(&format!("kafka://127.0.0.1:{}", placeholder.main))?;
            let listeners = format!("CLIENT://127.0.0.1:{},INTERNAL://127.0.0.1:{{port+1}}", proxy.port());
            let server = Server::builder(Kind::Kafka).set("advertised.listeners", listeners).start()?;
            proxy.redirect(&server.address());
            let url = proxy.url();
            return Ok((server, proxy, url));
        }
        Kind::RocketMq => {
            // A broker advertises the port that it listens on, so the proxy takes that port on the advertised address.
            const BEHIND_PROXY: &str = "127.0.0.2";
            let builder = Server::builder(Kind::RocketMq).set("flushDiskType", "SYNC_FLUSH");
            let server = builder.set("bindAddress", BEHIND_PROXY).start()?;
            let proxy = Proxy::start_on(server.port(), &format!("{BEHIND_PROXY}:{}", server.port()))?;
            let url = server.url();
            return Ok((server, proxy, url));
        }
        kind => Server::builder(kind),
    };
    let server = builder.start()?;
    let proxy = Proxy::start(&server.url())?;
    let url = proxy.url();
    Ok((server, proxy, url))
}
