//! A database client's connection parameters, checked against a table of what expiry does with each.

use std::collections::HashMap;
use std::fmt::Display;
use std::str::FromStr;

use expiry_core::backend::StoreUrl;
use expiry_core::{Error, Result};

#[derive(Clone, Copy)]
pub enum Support {
    /// Any value. The caller applies it, or it has no effect.
    Any,
    Integer,
    /// One of these space-separated values, in any case.
    OneOf(&'static str),
    /// Like `OneOf`, with the reason why the client's other values are refused.
    Only(&'static str, &'static str),
    /// Unsupported, with the reason.
    Refused(&'static str),
}

/// A parameter's space-separated spellings, of which the first is its name, and its support.
pub type Definition = (&'static str, Support);

pub fn get_name((spellings, _): &Definition) -> &'static str {
    spellings.split_once(' ').map_or(spellings, |(name, _)| name)
}

pub struct Parameters {
    definitions: &'static [Definition],
    /// Maps a parameter's name to its value and its origin.
    values: HashMap<&'static str, (String, String)>,
}

impl Parameters {
    /// Takes all remaining options of `url`, and fails if one is not in `definitions`.
    pub fn take_from(url: &mut StoreUrl, definitions: &'static [Definition], ignore_case: bool) -> Result<Self> {
        let mut parameters = Self { definitions, values: HashMap::new() };
        let mut unmatched = url.clone();
        for definition @ (spellings, support) in definitions {
            if !matches!(support, Support::Refused(_)) {
                // This adds the name to those that `finish` suggests.
                unmatched.take::<String>(get_name(definition))?;
            }
            for spelling in spellings.split(' ') {
                if unmatched.clone().take::<String>(spelling)?.is_some() {
                    unmatched.take::<String>(spelling)?;
                }
            }
        }
        for (spelling, value) in url.take_prefixed("") {
            let spelling = if ignore_case { spelling.to_ascii_lowercase() } else { spelling };
            let Some(name) = parameters.find_name(&spelling) else {
                return unmatched.reject_unknown_options().map(|()| parameters);
            };
            let origin = format!("option {spelling:?} in the {} URL", url.scheme());
            if parameters.values.insert(name, (value, origin)).is_some() {
                return Err(parameters.build_error(name, "is given twice, with different spellings"));
            }
        }
        Ok(parameters)
    }

    pub fn find_name(&self, spelling: &str) -> Option<&'static str> {
        let is_match = |(spellings, _): &&Definition| spellings.split(' ').any(|known| known == spelling);
        self.definitions.iter().find(is_match).map(get_name)
    }

    /// Sets `name` unless it is set already or `value` is empty.
    pub fn set_default(&mut self, name: &'static str, value: &str, origin: impl Display) {
        if !value.is_empty() {
            self.values.entry(name).or_insert_with(|| (value.to_owned(), origin.to_string()));
        }
    }

    /// Fails if a value is invalid or unsupported.
    pub fn check_support(&self) -> Result<()> {
        for definition @ (_, support) in self.definitions {
            let name = get_name(definition);
            let Some((value, _)) = self.values.get(name) else { continue };
            let is_one_of = |values: &str| values.split(' ').any(|allowed| allowed.eq_ignore_ascii_case(value));
            let problem = match *support {
                Support::Integer if value.trim().parse::<i32>().is_err() => "must be an integer".to_owned(),
                Support::OneOf(values) if !is_one_of(values) => format!("must be one of {}", values.replace(' ', ", ")),
                Support::Only(values, reason) if !is_one_of(values) => {
                    format!("can only be {}: {reason}", values.replace(' ', " or "))
                }
                Support::Refused(reason) if !value.is_empty() => format!("is not supported: {reason}"),
                _ => continue,
            };
            return Err(self.build_error(name, problem));
        }
        Ok(())
    }

    /// The value of `name`, unless it is absent or empty.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(|(value, _)| value.as_str()).filter(|value| !value.is_empty())
    }

    pub fn has_value(&self, name: &str, value: &str) -> bool {
        self.get(name).is_some_and(|actual| actual.eq_ignore_ascii_case(value))
    }

    /// Parses a value that `check_support` has accepted.
    pub fn parse_value<T: FromStr>(&self, name: &str) -> Option<T> {
        self.get(name)?.trim().parse().ok()
    }

    /// Names where `name` was set, but not its value, which may be part of a password.
    pub fn build_error(&self, name: &str, problem: impl Display) -> Error {
        let origin = self.values.get(name).map_or(name, |(_, origin)| origin);
        Error::invalid_input(format_args!("{origin} {problem}"))
    }

    /// Fails if `path`, which `name` gives, cannot be opened. sqlx's error would not say which file it is.
    pub fn check_readable(&self, name: &str, path: &str) -> Result<()> {
        let problem = |error| self.build_error(name, format_args!("names a file that cannot be read: {error}"));
        std::fs::File::open(path).map(drop).map_err(problem)
    }
}
