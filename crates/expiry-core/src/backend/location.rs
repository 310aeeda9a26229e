//! Parses the login and hosts of a URL. No error quotes the text, because any part of it may belong to a password.

use percent_encoding::percent_decode_str;

use crate::{Error, Result};

/// `[login@]hosts[/path]`
pub struct Location<'a> {
    /// The decoded text before the last `@`, if there is one.
    pub login: Option<Login>,
    /// As written; see [`parse_host_list`].
    pub hosts: &'a str,
    /// As written, without its leading and trailing `/`.
    pub path: &'a str,
}

/// `user[:password]`, percent-decoded.
#[derive(Clone, Default)]
pub struct Login {
    /// The text before the first `:`.
    pub user: String,
    /// The text after the first `:`, if there is one.
    pub password: Option<String>,
}

impl<'a> Location<'a> {
    /// Splits [`StoreUrl::location`](super::StoreUrl::location).
    pub fn parse(text: &'a str) -> Result<Self> {
        let (login, remainder) =
            text.rsplit_once('@').map_or((None, text), |(login, remainder)| (Some(login), remainder));
        let (hosts, path) = remainder.split_once('/').unwrap_or((remainder, ""));
        Ok(Self { login: login.map(Login::parse).transpose()?, hosts, path: path.trim_matches('/') })
    }
}

impl Login {
    /// Splits `text` at its first `:`, and decodes both parts.
    pub fn parse(text: &str) -> Result<Self> {
        let (user, password) = text.split_once(':').map_or((text, None), |(user, password)| (user, Some(password)));
        Ok(Self { user: decode_url_part(user)?, password: password.map(decode_url_part).transpose()? })
    }
}

/// Percent-decodes one part of a URL.
pub fn decode_url_part(text: &str) -> Result<String> {
    let decoded = percent_decode_str(text).decode_utf8().ok().filter(|decoded| !decoded.contains('\0'));
    decoded
        .map(Into::into)
        .ok_or_else(|| Error::invalid_input("a part of the URL is not UTF-8 once decoded, or contains NUL"))
}

/// Parses one or more addresses, separated by `,`. Like the servers' own clients, it accepts spaces around an address
/// and a trailing separator.
pub fn parse_host_list(text: &str, default_port: u16) -> Option<Vec<(&str, u16)>> {
    let addresses = text.split(',').map(str::trim).filter(|address| !address.is_empty());
    let hosts: Vec<_> = addresses.map(|address| parse_address(address, default_port)).collect::<Option<_>>()?;
    (!hosts.is_empty()).then_some(hosts)
}

/// Splits `host[:port]`, where the host is a name, an IPv4 address, or an IPv6 address that keeps its brackets.
pub fn parse_address(text: &str, default_port: u16) -> Option<(&str, u16)> {
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok().filter(|port| *port > 0)?),
        None => (text, default_port),
    };
    let is_host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => !host.is_empty() && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte)),
    };
    is_host.then_some((host, port))
}
