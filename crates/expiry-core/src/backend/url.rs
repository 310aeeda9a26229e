//! Splits a backend URL into its scheme, location and options.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::check::check_queue_name;
use super::location::decode_url_part;
use super::options::CommonOptions;
use crate::{Error, Result};

/// `scheme://location?name=value&…`. A backend takes the options that it knows, then calls [`StoreUrl::reject_unknown_options`].
///
/// The location is left to the backend, since it may be a file's path or a list of hosts. `Display` and `Debug`
/// show neither the login nor the options.
#[derive(Clone)]
pub struct StoreUrl {
    scheme: String,
    location: String,
    options: Vec<(String, String)>,
    known_names: Vec<&'static str>,
    /// An `@` after the `?` suggests a password with a bare `?` in it, so any part of the URL may be secret.
    may_contain_password: bool,
    /// A bare `&` in such a password makes the rest of it look like an option's name.
    has_password_option: bool,
}

impl StoreUrl {
    /// Splits `url` and percent-decodes its options.
    pub fn parse(url: &str) -> Result<Self> {
        let is_scheme =
            |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"+-".contains(&b));
        let Some((scheme, remainder)) = url.trim().split_once("://").filter(|(scheme, _)| is_scheme(scheme)) else {
            return Err(Error::invalid_input("the URL must begin with a scheme, as in sqlite://expiry.db or wheel://"));
        };
        let (location, query) = remainder.split_once('?').unwrap_or((remainder, ""));
        let mut url = Self {
            scheme: scheme.to_ascii_lowercase(),
            location: location.to_owned(),
            options: Vec::new(),
            known_names: Vec::new(),
            may_contain_password: query.contains('@'),
            has_password_option: query.to_ascii_lowercase().contains("pass"),
        };
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let (name, value) = (decode_url_part(name)?, decode_url_part(value)?);
            if url.options.iter().any(|(existing_name, _)| *existing_name == name) {
                return Err(url.create_option_error(&name, "is given twice"));
            }
            url.options.push((name, value));
        }
        Ok(url)
    }

    /// The scheme, in lower case.
    pub fn scheme(&self) -> &str {
        &self.scheme
    }

    /// The text between `://` and `?`, as written. It may hold a password.
    pub fn location(&self) -> &str {
        &self.location
    }

    /// Sets an option, replacing any value that it has.
    pub fn set_option(&mut self, name: &str, value: &str) {
        self.options.retain(|(existing_name, _)| existing_name != name);
        self.options.push((name.to_owned(), value.to_owned()));
    }

    /// Removes an option and parses its value. The error shows the parser's message, but not the value.
    pub fn take<T: FromStr<Err: fmt::Display>>(&mut self, name: &'static str) -> Result<Option<T>> {
        self.take_with(name, str::parse)
    }

    /// Removes an option such as `250ms` or `2s`, which must be above zero and at most a day.
    pub fn take_duration(&mut self, name: &'static str) -> Result<Option<Duration>> {
        self.take_with(name, |text| match parse_duration(text)? {
            duration if duration.is_zero() || duration > Duration::from_hours(24) => Err(Error::invalid_input(
                format_args!("expected a duration above zero and at most 24h, got {duration:?}"),
            )),
            duration => Ok(duration),
        })
    }

    /// Removes every option whose name begins with `prefix`, and returns them without it.
    pub fn take_prefixed(&mut self, prefix: &'static str) -> Vec<(String, String)> {
        self.known_names.push(prefix);
        let options = self.options.extract_if(.., |(name, _)| name.starts_with(prefix));
        options.map(|(name, value)| (name[prefix.len()..].to_owned(), value)).collect()
    }

    /// Removes `queue`, `timeout`, `require`, `create` and `migrate`.
    pub fn take_common(&mut self) -> Result<CommonOptions> {
        let defaults = CommonOptions::default();
        let queue = self.take("queue")?.unwrap_or(defaults.queue);
        check_queue_name(&queue)?;
        let parse_capabilities = |list: &str| list.split(',').map(str::parse).collect::<Result<_>>();
        Ok(CommonOptions {
            queue,
            timeout: self.take_duration("timeout")?.unwrap_or(defaults.timeout),
            required_capabilities: self.take_with("require", parse_capabilities)?.unwrap_or_default(),
            create: self.take("create")?.unwrap_or(defaults.create),
            migrate: self.take("migrate")?.unwrap_or(defaults.migrate),
        })
    }

    /// Fails if any option was not taken.
    pub fn reject_unknown_options(&self) -> Result<()> {
        match self.options.first() {
            None => Ok(()),
            Some((name, _)) => {
                Err(self
                    .create_option_error(name, format!("is unknown; expected one of {}", self.known_names.join(", "))))
            }
        }
    }

    /// [`take`](Self::take), with a parser of your own.
    pub fn take_with<T, E: fmt::Display>(
        &mut self,
        name: &'static str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        self.known_names.push(name);
        let Some(index) = self.options.iter().position(|(existing_name, _)| existing_name == name) else {
            return Ok(None);
        };
        let (_, value) = self.options.remove(index);
        parse(&value).map(Some).map_err(|cause| self.create_option_error(name, format!("is invalid: {cause}")))
    }

    fn create_option_error(&self, name: &str, problem: impl fmt::Display) -> Error {
        let scheme = &self.scheme;
        Error::invalid_input(
            match (self.may_contain_password || self.has_password_option) && !self.known_names.contains(&name) {
                true => {
                    format!("an option in the {scheme} URL {problem} (in a password, write `?` as %3F and `&` as %26)")
                }
                false => format!("option {name:?} in the {scheme} URL {problem}"),
            },
        )
    }
}

impl fmt::Display for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let after_login = self.location.rsplit('@').next().unwrap_or_default();
        // With its `@` missing, `user:password` looks like a host and a non-numeric port.
        let hosts = after_login.split('/').next().unwrap_or_default().split(',');
        let mut ports = hosts.filter_map(|host| Some(host.rsplit(']').next()?.split_once(':')?.1));
        let may_be_secret = self.may_contain_password || ports.any(|port| port.parse::<u16>().is_err());
        write!(f, "{}://{}", self.scheme, if may_be_secret { "…" } else { after_login })
    }
}

impl fmt::Debug for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Parses `30m`, `1h 30m`, `250ms`, `2 days` or `PT30M`. A day is 24 hours.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let days = jiff::SpanRelativeTo::days_are_24_hours();
    let duration = text.trim().parse().and_then(|span: jiff::Span| span.to_duration(days)).and_then(Duration::try_from);
    duration.map_err(|_| Error::invalid_input("expected a duration such as 250ms, 30s, 30m, 12h or 7d"))
}
