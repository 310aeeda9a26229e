//! Checks of names and options.

use std::time::Duration;

use crate::{Error, Result};

/// Checks that `name` is 1 to 64 of `A-Z`, `a-z`, `0-9`, `_` and `-`.
pub fn check_queue_name(name: &str) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-';
    if (1..=64).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(());
    }
    let prefix = &name[..name.floor_char_boundary(80)];
    Err(Error::invalid_input(format_args!("invalid queue name {prefix:?}; use 1 to 64 letters, digits, `_` and `-`")))
}

/// Checks that the option `name` is from 1 ms to 24 hours.
pub fn check_duration(name: &str, duration: Duration) -> Result<()> {
    (Duration::from_millis(1)..=Duration::from_hours(24)).contains(&duration).ok_or_else(|| {
        Error::invalid_input(format_args!("the {name} is {duration:?}; it must be from 1 ms to 24 hours"))
    })
}

/// Checks every item of a call before any is written, and names the index of the first invalid one.
pub(super) fn check_items<T>(items: impl IntoIterator<Item = T>, mut check: impl FnMut(T) -> Result<()>) -> Result<()> {
    let mut items = items.into_iter().enumerate();
    items.try_for_each(|(index, item)| check(item).map_err(|error| error.with_context(format_args!("item {index}"))))
}
