//! A server's address, and a connection to it that is reopened after it closes.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use expiry_core::backend::CallDeadline;
use expiry_core::{Error, Result};
use parking_lot::RwLock;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};

use super::connection::{Connection, build_timeout_error};
use super::{Credentials, Tls};

/// How every server of one cluster is reached.
pub struct Connector {
    pub login: Option<Credentials>,
    pub tls: Option<Tls>,
    pub timeout: Duration,
}

impl Connector {
    /// The deadline of a request that starts now.
    pub fn create_deadline(&self) -> CallDeadline {
        CallDeadline::from_timeout(self.timeout)
    }

    async fn open_socket(&self, address: &str, peer: String) -> io::Result<Connection> {
        // Brokers announce an IPv6 address with or without brackets.
        let parts = address.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse::<u16>().ok()?)));
        let (host, port) = parts.ok_or_else(|| io::Error::other("its address has no port"))?;
        let host = host.trim_matches(['[', ']']);
        let stream = TcpStream::connect((host, port)).await?;
        stream.set_nodelay(true)?;
        Ok(match &self.tls {
            Some(tls) => Connection::new(tls.start_handshake(host, stream).await?, peer, self.login.clone()),
            None => Connection::new(stream, peer, self.login.clone()),
        })
    }
}

pub struct Endpoint {
    pub address: String,
    /// Names the server in errors.
    pub peer: String,
    pub connector: Arc<Connector>,
    connection: RwLock<Option<Arc<Connection>>>,
    /// Locked while connecting. Keeps the latest failure, so that the callers of one attempt share its result.
    connect_lock: tokio::sync::Mutex<Option<(Instant, Error)>>,
}

impl Endpoint {
    pub fn new(role: &str, address: String, connector: Arc<Connector>) -> Self {
        let peer = format!("RocketMQ {role} at {address}").replace(char::is_control, "");
        Self { address, peer, connector, connection: RwLock::default(), connect_lock: Default::default() }
    }

    pub fn get_open_connection(&self) -> Option<Arc<Connection>> {
        self.connection.read().clone().filter(|connection| connection.is_open())
    }

    /// The open connection, or a new one that has passed `handshake`.
    pub async fn ensure_connection<F: Future<Output = Result<()>>>(
        &self,
        deadline: CallDeadline,
        handshake: impl FnOnce(Arc<Connection>) -> F,
    ) -> Result<Arc<Connection>> {
        match self.get_open_connection() {
            Some(connection) => Ok(connection),
            // Boxed, so that every call's future is not as large as a TLS handshake's.
            None => Box::pin(timeout_at(deadline.expires_at(), self.establish_connection(handshake)))
                .await
                .unwrap_or_else(|_| Err(build_timeout_error(&self.peer, deadline))),
        }
    }

    async fn establish_connection<F: Future<Output = Result<()>>>(
        &self,
        handshake: impl FnOnce(Arc<Connection>) -> F,
    ) -> Result<Arc<Connection>> {
        let requested_at = Instant::now();
        let mut failure = self.connect_lock.lock().await;
        if let Some(connection) = self.get_open_connection() {
            return Ok(connection);
        }
        if let Some((_, error)) = failure.as_ref().filter(|(failed_at, _)| *failed_at > requested_at) {
            return Err(error.clone());
        }
        let attempt = async {
            let connect_result = self.connector.open_socket(&self.address, self.peer.clone()).await;
            let convert_error = |cause: io::Error| {
                Error::unavailable(format_args!("cannot connect to {}: {cause}", self.peer)).with_source(cause)
            };
            let connection = Arc::new(connect_result.map_err(convert_error)?);
            handshake(connection.clone()).await?;
            *self.connection.write() = Some(connection.clone());
            Ok(connection)
        };
        attempt.await.inspect_err(|error: &Error| *failure = Some((Instant::now(), error.clone())))
    }
}
