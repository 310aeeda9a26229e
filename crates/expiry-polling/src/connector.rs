//! Opens connections, from a URL's options or like those of the application's pool.

mod endpoint;

use std::time::Duration;

use sqlx::pool::PoolOptions;
use sqlx::{ConnectOptions as _, Connection as _, Pool};

pub use self::endpoint::{Endpoint, Host};
use crate::driver::{ConnectOptions, Driver, ErrorClass, classify_error};

pub enum Source<D: Driver> {
    Url(Endpoint<D>),
    Pool(Pool<D>),
}

pub struct Connector<D: Driver> {
    /// The database's address, without credentials.
    pub address: String,
    pub application_pool: Option<Pool<D>>,
    /// Opens connections as the application's pool does, `after_connect` included; for a URL, with the host and TLS
    /// mode of the latest `open_connection`.
    pub template: Pool<D>,
    endpoint: Endpoint<D>,
}

impl<D: Driver> Connector<D> {
    /// One for each worker connection that can be opening concurrently, and one for the listener.
    const TEMPLATE_CONNECTIONS: u32 = 7;
    const SLOW_CONNECT_THRESHOLD: Duration = Duration::from_millis(500);

    pub fn new(source: Source<D>) -> Self {
        let (pool_options, mut endpoint, application_pool) = match source {
            // The timeout ends the template's attempt on a frozen host, so that its next one follows `endpoint`.
            Source::Url(endpoint) => (PoolOptions::new().acquire_timeout(endpoint.call_timeout), endpoint, None),
            Source::Pool(pool) => {
                (pool.options().clone(), Endpoint::new((*pool.connect_options()).clone()), Some(pool))
            }
        };
        let addresses: Vec<_> = endpoint.hosts.iter().map(|host| D::format_address(&host.options)).collect();
        for host in &mut endpoint.hosts {
            host.options = adapt_options::<D>(host.options.clone());
            host.fallback_options = host.fallback_options.take().map(adapt_options::<D>);
        }
        let pool_options = pool_options.min_connections(0).max_connections(Self::TEMPLATE_CONNECTIONS);
        let options = endpoint.hosts[0].options.clone();
        let template = pool_options.idle_timeout(None).max_lifetime(None).connect_lazy_with(options);
        Self { address: addresses.join(","), application_pool, template, endpoint }
    }

    pub async fn open_connection(&self) -> sqlx::Result<D::Connection> {
        let Some(pool) = &self.application_pool else {
            let (connection, options) = self.endpoint.open_connection().await?;
            self.template.set_connect_options(options.clone());
            return Ok(connection);
        };
        if D::HAS_PASSWORD {
            // The application may have rotated it.
            self.template.set_connect_options(adapt_options::<D>((*pool.connect_options()).clone()));
        }
        tokio::select! {
            connection = self.template.acquire() => Ok(connection?.detach()),
            error = self.detect_connection_limit() => Err(error),
        }
    }

    /// sqlx's pool silently retries a connection that a connection limit refuses, so a slow attempt is checked directly.
    async fn detect_connection_limit(&self) -> sqlx::Error {
        tokio::time::sleep(Self::SLOW_CONNECT_THRESHOLD).await;
        match self.template.connect_options().connect().await {
            Err(error) if classify_error::<D>(&error) == ErrorClass::ConnectionLimit => return error,
            Ok(connection) => drop(connection.close().await),
            Err(_) => {}
        }
        std::future::pending().await
    }
}

fn adapt_options<D: Driver>(options: ConnectOptions<D>) -> ConnectOptions<D> {
    D::adapt_options(options).disable_statement_logging()
}
