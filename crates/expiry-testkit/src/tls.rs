//! Certificates that last as long as one test.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;
use xtask::ServerBuilder;

/// A new certificate authority, and a certificate from it for `localhost` and `127.0.0.1`.
#[derive(Debug)]
pub struct Certificates {
    /// The authority's certificate, as PEM.
    pub ca: String,
    /// The server's certificate, as PEM.
    pub certificate: String,
    /// The server's PKCS #8 key, as PEM.
    pub key: String,
    dir: TempDir,
}

impl Certificates {
    /// Generates fresh keys. A second call gives an authority that the first one's clients do not trust.
    pub fn generate() -> Result<Self> {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "expiry test authority");
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

        let mut server = CertificateParams::new(["localhost", "127.0.0.1"].map(String::from))?;
        server.distinguished_name.push(DnType::CommonName, "localhost");
        let key = KeyPair::generate()?;
        let certificate = server.signed_by(&key, &authority)?.pem();

        let generated = Self { ca: authority.pem(), certificate, key: key.serialize_pem(), dir: TempDir::new()? };
        fs::write(generated.ca_path(), &generated.ca)?;
        Ok(generated)
    }

    /// A file that holds [`ca`](Self::ca) until `self` is dropped.
    pub fn ca_path(&self) -> PathBuf {
        self.dir.path().join("ca.pem")
    }

    /// Configures `server` to present this certificate.
    pub fn configure_server_tls(&self, server: ServerBuilder) -> ServerBuilder {
        server.tls(&self.ca, &self.certificate, &self.key)
    }
}
