//! Gives `sslmode` and the certificate files the meaning that they have in libpq.

use std::path::Path;

use expiry_core::Result;
use sqlx::postgres::PgConnectOptions;
use sqlx::postgres::PgSslMode::{Allow, Disable, Prefer, Require, VerifyCa, VerifyFull};

use super::sources::Environment;
use crate::connector::Host;
use crate::url::parameters::Parameters;

pub fn apply_tls(
    mut options: PgConnectOptions,
    parameters: &Parameters,
    environment: Environment,
) -> Result<Host<PgConnectOptions>> {
    let uses_system_roots = parameters.get("sslrootcert") == Some("system");
    let mode = parameters.parse_value("sslmode").unwrap_or(if uses_system_roots { VerifyFull } else { Prefer });
    if uses_system_roots && !matches!(mode, VerifyFull) {
        return Err(parameters.build_error("sslmode", "must be verify-full with sslrootcert=system"));
    }
    let is_tls_required = matches!(mode, Require | VerifyCa | VerifyFull);
    if !is_tls_required && (parameters.has_value("sslnegotiation", "direct") || parameters.get("ssl").is_some()) {
        let problem = "must be require or stricter with sslnegotiation=direct or ssl=true";
        return Err(parameters.build_error("sslmode", problem));
    }
    // libpq never uses TLS on a Unix socket.
    if matches!(mode, Disable) || options.get_socket().is_some() {
        return Ok(Host { options: options.ssl_mode(Disable), fallback_options: None });
    }

    // Under `prefer`, libpq falls back to plain text if a default file is unsuitable, so that mode uses no default
    // file.
    let find_file = |name, default_file: &str| {
        let default_path = environment("HOME").map(|home| format!("{home}/.postgresql/{default_file}"));
        let default_path = default_path.filter(|path| is_tls_required && Path::new(path).exists());
        parameters.get(name).map(str::to_owned).or(default_path)
    };
    // sqlx takes PEM text in place of a path in the environment.
    let is_pem = |value: &str| value.trim_start().starts_with("-----BEGIN");
    let root_certificate = find_file("sslrootcert", "root.crt");
    options = match root_certificate.as_deref() {
        None => options,
        // sqlx always trusts the system roots. This replaces the path that it took from `PGSSLROOTCERT`.
        Some("system") => options.ssl_root_cert_from_pem(Vec::new()),
        Some(pem) if is_pem(pem) => options.ssl_root_cert_from_pem(pem.into()),
        Some(path) => {
            parameters.check_readable("sslrootcert", path)?;
            options.ssl_root_cert(path)
        }
    };
    if parameters.has_value("sslcertmode", "disable") {
        if environment("PGSSLCERT").is_some() {
            return Err(parameters.build_error("sslcertmode", "cannot override PGSSLCERT, which sqlx always reads"));
        }
    } else if let Some(certificate) = find_file("sslcert", "postgresql.crt") {
        options = match is_pem(&certificate) {
            true => options.ssl_client_cert_from_pem(certificate),
            false => options.ssl_client_cert(certificate),
        };
        options = match find_file("sslkey", "postgresql.key") {
            Some(pem) if is_pem(&pem) => options.ssl_client_key_from_pem(pem),
            Some(path) => options.ssl_client_key(path),
            None => options,
        };
    }

    // sqlx ignores the root certificate below `verify-ca`. Without its TLS support, `verify-ca` fails to connect.
    let upgrade_mode = |mode| if root_certificate.is_some() { VerifyCa } else { mode };
    let (mode, fallback_mode) = match mode {
        Allow => (Disable, Some(upgrade_mode(Prefer))),
        Prefer => (upgrade_mode(Prefer), Some(Disable)),
        Require => (upgrade_mode(Require), None),
        _ => (mode, None),
    };
    let fallback_options = fallback_mode.map(|mode| options.clone().ssl_mode(mode));
    Ok(Host { options: options.ssl_mode(mode), fallback_options })
}
