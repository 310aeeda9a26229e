//! TLS, or an `Unsupported` error without the `tls` feature.

use std::path::PathBuf;

pub use connector::Tls;

#[derive(Clone, Debug, Default)]
pub struct TlsOptions {
    /// A PEM file of authorities to trust in place of the system's.
    pub ca: Option<PathBuf>,
    /// The name that every certificate must contain, instead of the host in the address.
    pub server_name: Option<String>,
}

#[cfg(feature = "tls")]
mod connector {
    use std::io;
    use std::sync::Arc;

    use expiry_core::{Error, Result};
    use tokio::net::TcpStream;
    use tokio_rustls::TlsConnector;
    use tokio_rustls::client::TlsStream;
    use tokio_rustls::rustls::pki_types::pem::PemObject;
    use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
    use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};

    use super::TlsOptions;

    pub struct Tls {
        connector: TlsConnector,
        server_name: Option<ServerName<'static>>,
    }

    impl Tls {
        pub fn new(options: &TlsOptions) -> Result<Self> {
            let authorities = match &options.ca {
                None => rustls_native_certs::load_native_certs().certs,
                Some(path) => CertificateDer::pem_file_iter(path).and_then(Iterator::collect).map_err(|cause| {
                    Error::invalid_input(format_args!("cannot read tls_ca {path:?}: {cause}")).with_source(cause)
                })?,
            };
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(authorities);
            if roots.is_empty() {
                return Err(Error::invalid_input("found no certificate authority; give tls_ca a PEM file with one"));
            }
            // Naming the provider keeps this independent of whichever the application installs.
            #[allow(deprecated, reason = "ring has no post-quantum key exchange, but is light to build")]
            let config = ClientConfig::builder_with_provider(Arc::new(crypto::ring::default_provider()))
                .with_safe_default_protocol_versions()
                .map_err(|cause| Error::unsupported(&cause).with_source(cause))?
                .with_root_certificates(roots)
                .with_no_client_auth();
            let server_name = options.server_name.clone().map(ServerName::try_from).transpose();
            let server_name = server_name
                .map_err(|cause| Error::invalid_input("tls_server_name is not a host name").with_source(cause))?;
            Ok(Self { connector: Arc::new(config).into(), server_name })
        }

        pub async fn start_handshake(&self, host: &str, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
            let name = self.server_name.clone().map_or_else(|| host.to_owned().try_into(), Ok);
            self.connector.connect(name.map_err(io::Error::other)?, stream).await
        }
    }
}

#[cfg(not(feature = "tls"))]
mod connector {
    use expiry_core::{Error, Result};
    use tokio::net::TcpStream;

    pub enum Tls {}

    impl Tls {
        pub fn new(_: &super::TlsOptions) -> Result<Self> {
            Err(Error::unsupported("TLS to RocketMQ needs the `tls` feature; turn it on in Cargo.toml"))
        }

        pub async fn start_handshake(&self, _: &str, _: TcpStream) -> std::io::Result<TcpStream> {
            match *self {}
        }
    }
}
