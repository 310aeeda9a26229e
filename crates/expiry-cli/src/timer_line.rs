//! A timer as a line of JSON: what `export` writes and `import` reads.

use std::borrow::Cow;

use anyhow::{Context, Result, anyhow, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use expiry::{Bytes, History, State, Timer, TimerInfo};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::error::Category;
use serde_json::value::RawValue;

use crate::time::{self, Utc};

/// A payload, serialized under a field name that identifies its encoding.
#[derive(Serialize)]
pub enum Payload<'a> {
    #[serde(rename = "payload")]
    Text(&'a str),
    #[serde(rename = "payload_base64")]
    Binary(String),
}

impl<'a> Payload<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        str::from_utf8(bytes).map_or_else(|_| Self::Binary(BASE64_STANDARD.encode(bytes)), Self::Text)
    }
}

/// A stored timer.
#[derive(Serialize)]
pub struct TimerLine<'a> {
    key: &'a str,
    deadline: Utc,
    #[serde(flatten)]
    payload: Payload<'a>,
    #[serde(serialize_with = "serialize_state")]
    state: State,
    attempts: u32,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    claimed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_error: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    next_claim: Option<Utc>,
}

fn serialize_state<S: Serializer>(state: &State, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(state)
}

impl<'a> TimerLine<'a> {
    /// Includes every field of `timer`.
    pub fn from_timer(timer: &'a TimerInfo) -> Self {
        Self {
            key: &timer.key,
            deadline: Utc(timer.deadline),
            payload: Payload::new(&timer.payload),
            state: timer.state,
            attempts: timer.attempts,
            claimed: timer.claimed,
            last_error: timer.last_error.as_deref(),
            next_claim: timer.next_claim.map(Utc),
        }
    }

    /// Omits `next_claim`, because a lease or a backoff does not transfer to another store.
    pub fn for_export(timer: &'a TimerInfo) -> Self {
        Self { next_claim: None, ..Self::from_timer(timer) }
    }
}

/// The values are unparsed, so that an error can name its field and never quotes a payload. An unknown field is
/// rejected: it may be a misspelled `payload`, or data from a later version that must not be dropped.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, bound(deserialize = "'de: 'a"))]
struct RawFields<'a> {
    key: Option<&'a RawValue>,
    deadline: Option<&'a RawValue>,
    payload: Option<&'a RawValue>,
    payload_base64: Option<&'a RawValue>,
    state: Option<&'a RawValue>,
    attempts: Option<&'a RawValue>,
    claimed: Option<&'a RawValue>,
    last_error: Option<&'a RawValue>,
    #[serde(rename = "next_claim")]
    _next_claim: Option<&'a RawValue>,
}

/// Reads a line, and checks the timer against the library's limits.
pub fn parse_line(line: &[u8]) -> Result<Timer> {
    let line = str::from_utf8(line).map_err(|_| anyhow!("not UTF-8; save the file as UTF-8"))?;
    // Concatenated files can have a byte-order mark on any line.
    let line = line.trim_start_matches('\u{feff}');
    match line.trim_start().chars().next() {
        Some('{') => {}
        Some('[') => bail!("expected a JSON object, not an array; `jq -c '.[]'` turns an array into lines"),
        _ => bail!(r#"expected a JSON object such as {{"key": "order:42", "deadline": "2030-06-01T12:00:00Z"}}"#),
    }
    let fields: RawFields = serde_json::from_str(line).map_err(|error| {
        let cause = error.to_string();
        let cause = cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause);
        const FORMAT_HINT: &str = "write one complete object per line, ending in LF or CRLF, as `jq -c` does";
        match error.classify() {
            Category::Eof => anyhow!("the JSON object is truncated; {FORMAT_HINT}"),
            Category::Data => anyhow!("{}", truncate_to_bytes(cause, 300)),
            _ if cause == "trailing characters" => {
                anyhow!("trailing characters at column {}; {FORMAT_HINT}", error.column())
            }
            _ => anyhow!("not valid JSON at column {}: {cause}", error.column()),
        }
    })?;

    let key = fields.key.context("`key` is missing")?;
    let is_integer = key.get().bytes().all(|byte| byte.is_ascii_digit());
    let key = if is_integer { key.get().into() } else { parse_string_field(key, "key")? };

    let deadline = fields.deadline.context("`deadline` is missing")?.get();
    let deadline = time::parse_time(&parse_json_string(deadline).unwrap_or_default())
        .with_context(|| format!("invalid `deadline` {}", truncate_to_bytes(deadline, 60)))?;

    let timer = Timer::at(&*key, deadline).payload(fields.parse_payload()?).history(fields.parse_history()?);
    timer.check_limits()?;
    Ok(timer)
}

impl RawFields<'_> {
    fn parse_payload(&self) -> Result<Bytes> {
        Ok(match (self.payload, self.payload_base64) {
            (None, None) => Bytes::new(),
            (Some(raw), None) if raw.get().starts_with('"') => parse_string_field(raw, "payload")?.into_owned().into(),
            (Some(json), None) => json.get().to_owned().into(),
            (None, Some(raw)) => {
                let bytes = BASE64_STANDARD.decode(&*parse_string_field(raw, "payload_base64")?);
                bytes.map_err(|_| anyhow!("`payload_base64` is not padded, standard base64"))?.into()
            }
            (Some(_), Some(_)) => bail!("set either `payload` or `payload_base64`, not both"),
        })
    }

    fn parse_history(&self) -> Result<History> {
        let state = |raw| {
            anyhow::Ok(truncate_to_bytes(parse_string_field(raw, "state")?.trim(), 60).to_ascii_lowercase().parse()?)
        };
        let state: Option<State> = self.state.map(state).transpose()?;
        // Spreadsheet and dataframe tools write 3 as "3" or 3.0.
        let attempts = self.attempts.map_or(Ok(0), |raw| raw.get().trim_matches('"').trim_end_matches(".0").parse());
        let claimed = self.claimed.map_or(Ok(false), |raw| raw.get().parse());
        Ok(History {
            attempts: attempts.map_err(|_| anyhow!("`attempts` must be a non-negative integer"))?,
            claimed: claimed.map_err(|_| anyhow!("`claimed` must be true or false"))? || state == Some(State::Running),
            dead: state == Some(State::Dead),
            last_error: self
                .last_error
                .map(|raw| parse_string_field(raw, "last_error").map(Cow::into_owned))
                .transpose()?,
        })
    }
}

fn parse_string_field<'a>(raw: &'a RawValue, field: &str) -> Result<Cow<'a, str>> {
    parse_json_string(raw.get()).with_context(|| format!("`{field}` must be a string of valid Unicode"))
}

fn parse_json_string(json: &str) -> Option<Cow<'_, str>> {
    match json.contains('\\') {
        true => serde_json::from_str(json).ok().map(Cow::Owned),
        false => json.strip_prefix('"')?.strip_suffix('"').map(Cow::Borrowed),
    }
}

/// Returns at most the first `max_bytes` of `text`, to limit the input that an error message quotes.
fn truncate_to_bytes(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}

#[cfg(test)]
mod tests {

    use expiry_core::backend::Millis;
    use expiry_core::backend::transition::Record;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    prop_compose! {
        fn arbitrary_timer()(
            key in "[^\0]{1,20}",
            payload: Vec<u8>,
            millis in ..=253_402_300_799_999_u64,
            state in prop::sample::select(&[State::Pending, State::Running, State::Dead][..]),
            attempts: u32,
            last_error in prop::option::of("\\PC{0,20}"),
        ) -> TimerInfo {
            let record = Record { attempts, claimed: true, last_error, ..Record::new(Millis(millis), payload.into()) };
            let mut timer = record.to_timer_info(key.into(), Millis(0)).expect("the record is not cancelled");
            (timer.state, timer.next_claim) = (state, None);
            timer
        }
    }

    fn export_timer(timer: &TimerInfo) -> Vec<u8> {
        serde_json::to_vec(&TimerLine::for_export(timer)).unwrap()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(15), failure_persistence: None, ..Default::default() })]

        #[test]
        fn parse_line_round_trips_exported_timer(timer in arbitrary_timer(), byte_order_mark in "\u{feff}?") {
            let parsed = parse_line(&[byte_order_mark.as_bytes(), &export_timer(&timer)].concat()).unwrap();
            let Timer { key, payload, deadline, history, .. } = Timer::from(timer);
            prop_assert_eq!((parsed.key, parsed.payload, parsed.deadline, parsed.history), (key, payload, deadline, history));
        }

        #[test]
        fn parse_line_rejects_corrupt_line_or_returns_valid_timer(timer in arbitrary_timer(), index: prop::sample::Index, byte: u8) {
            let mut line = export_timer(&timer);
            let index = index.index(line.len());
            prop_assert!(parse_line(&line[..index]).is_err());
            line[index] = byte;
            prop_assert!(parse_line(&line).ok().is_none_or(|timer| timer.check_limits().is_ok()));
        }
    }
}
