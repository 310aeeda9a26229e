//! Payloads in `Debug` output and as JSON. No payload text may reach a log or an error.

use std::fmt;

/// Shows a payload's length in `Debug` output, instead of its bytes.
pub(crate) struct RedactedPayload<'a>(pub &'a [u8]);

impl fmt::Debug for RedactedPayload<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} bytes>", self.0.len())
    }
}

/// Parses a JSON payload. The error gives the position and what was expected there, but no value.
#[cfg(feature = "json")]
pub(crate) fn parse_json<'a, T: serde::Deserialize<'a>>(payload: &'a [u8]) -> crate::Result<T> {
    serde_json::from_slice(payload).map_err(|error| {
        // serde quotes a rejected value before ", expected", and a custom `Deserialize` can quote it anywhere.
        let message = error.to_string();
        let is_serde_message =
            ["invalid type: ", "invalid value: ", "invalid length ", "unknown variant `", "unknown field `"]
                .iter()
                .any(|prefix| message.starts_with(prefix));
        let reason = match message.rsplit_once(", expected ") {
            _ if !error.is_data() || message.starts_with("missing field `") => message.clone(),
            Some((_, expected)) if is_serde_message => format!("expected {expected}"),
            _ => format!("invalid value at line {} column {}", error.line(), error.column()),
        };
        let type_name = std::any::type_name::<T>();
        crate::Error::invalid_input(format_args!("the payload is not JSON for {type_name}: {reason}"))
    })
}
