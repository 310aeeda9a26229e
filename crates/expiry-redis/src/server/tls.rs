//! The options of a `rediss` URL.

use expiry_core::backend::StoreUrl;
use expiry_core::{Error, Result};
use redis::sentinel::SentinelClientBuilder;
use redis::{Client, ConnectionInfo, RedisResult};

#[cfg(feature = "tls")]
pub struct Tls(redis::TlsCertificates);

#[cfg(feature = "tls")]
impl Tls {
    pub fn take_from(url: &mut StoreUrl) -> Result<Self> {
        let mut read_file = |option| {
            let create_read_error =
                |cause| Error::invalid_input(format_args!("cannot read the file in `{option}`: {cause}"));
            url.take::<String>(option)?.map(|path| std::fs::read(path).map_err(create_read_error)).transpose()
        };
        let root_cert = read_file("tls_ca")?;
        let client_tls = match (read_file("tls_cert")?, read_file("tls_key")?) {
            (Some(client_cert), Some(client_key)) => Some(redis::ClientTlsConfig { client_cert, client_key }),
            (None, None) => None,
            _ => return Err(Error::invalid_input("give both `tls_cert` and `tls_key`, or neither")),
        };
        Ok(Self(redis::TlsCertificates { client_tls, root_cert }))
    }

    pub fn create_client(&self, info: ConnectionInfo) -> RedisResult<Client> {
        Client::build_with_tls(info, self.0.clone())
    }

    pub fn configure_sentinel(&self, builder: SentinelClientBuilder) -> SentinelClientBuilder {
        install_crypto_provider();
        builder
            .set_client_to_redis_tls_mode(redis::TlsMode::Secure)
            .set_client_to_redis_certificates(self.0.clone())
            .set_client_to_sentinel_tls_mode(redis::TlsMode::Secure)
            .set_client_to_sentinel_certificates(self.0.clone())
    }
}

/// The `redis` crate accepts no provider but the process-wide one. If there is none, it installs the only one that is
/// compiled in, and panics if there are two. Call this only directly before a TLS connection.
#[cfg(feature = "tls")]
#[allow(deprecated, reason = "ring is light to build, and a provider that the application installed is kept")]
pub fn install_crypto_provider() {
    let _ = rustls::crypto::ring::default_provider().install_default();
}

#[cfg(not(feature = "tls"))]
pub enum Tls {}

#[cfg(not(feature = "tls"))]
impl Tls {
    pub fn take_from(_: &mut StoreUrl) -> Result<Self> {
        Err(Error::unsupported("a rediss URL needs expiry's `tls` feature"))
    }

    pub fn create_client(&self, _: ConnectionInfo) -> RedisResult<Client> {
        match *self {}
    }

    pub fn configure_sentinel(&self, _: SentinelClientBuilder) -> SentinelClientBuilder {
        match *self {}
    }
}
