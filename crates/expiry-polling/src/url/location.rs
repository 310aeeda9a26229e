//! Parses `[user[:password]@][host][:port][,…][/database]`.
//!
//! Core's `Location` and `parse_host_list` do not follow libpq, where a host can be empty or a percent-encoded socket
//! path, a port can be empty, and the first `/` ends the hosts.

use expiry_core::backend::{Login, StoreUrl, decode_url_part};
use expiry_core::{Error, Result};

/// Percent-decoded parts, each empty if absent.
pub struct Location {
    pub user: String,
    pub password: Option<String>,
    /// Never empty. An IPv6 address has no brackets.
    pub hosts: Vec<(String, Option<u16>)>,
    pub database: String,
}

impl Location {
    /// Parses `text`, the location of `url`. An error never quotes it, since any part may belong to a password.
    pub fn parse(text: &str, url: &StoreUrl) -> Result<Self> {
        Self::parse_parts(text).map_err(|reason| {
            let fix = "in a user or password, percent-encode / ? # and @";
            Error::invalid_input(format_args!("invalid URL {url}: {reason}; {fix}"))
        })
    }

    fn parse_parts(text: &str) -> Result<Self> {
        let (authority, database) = text.split_once('/').unwrap_or((text, ""));
        // An unencoded `/` in a password ends the host early, and the rest of the password is read as the database.
        if database.contains('@') {
            return Err(Error::invalid_input("the database name contains @"));
        }
        let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let Login { user, password } = Login::parse(login)?;
        Ok(Self {
            user,
            password: password.filter(|password| !password.is_empty()),
            hosts: hosts.split(',').map(parse_host).collect::<Result<_>>()?,
            database: decode_url_part(database.trim_start_matches('/'))?,
        })
    }
}

fn parse_host(text: &str) -> Result<(String, Option<u16>)> {
    let (host, port) = match text.strip_prefix('[') {
        Some(rest) => match rest.split_once(']') {
            Some((address, "")) => (address, ""),
            Some((address, rest)) if let Some(port) = rest.strip_prefix(':') => (address, port),
            _ => return Err(Error::invalid_input("expected an IPv6 host as [address] or [address]:port")),
        },
        None => text.split_once(':').unwrap_or((text, "")),
    };
    let port = (!port.is_empty())
        .then(|| parse_port(port).ok_or_else(|| Error::invalid_input("a port is not a number from 1 to 65535")));
    Ok((decode_url_part(host)?, port.transpose()?))
}

pub fn parse_port(text: &str) -> Option<u16> {
    text.trim().parse().ok().filter(|port| *port > 0)
}
