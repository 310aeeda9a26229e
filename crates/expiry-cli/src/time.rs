//! Parses and formats times, through a civil date because `jiff::Timestamp` ends a day before the year 9999 does.

use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use expiry::{Deadline, Error, Result};
use jiff::SignedDuration;
use jiff::civil::DateTime;
use jiff::fmt::temporal::Pieces;
use serde::{Serialize, Serializer};

const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);

/// Parses an RFC 3339 time. A time without a UTC offset is rejected, since an assumed offset could be off by hours.
pub fn parse_time(text: &str) -> Result<SystemTime> {
    const FORMAT_EXAMPLE: &str = "such as 2030-06-01T12:00:00Z or 2030-06-01T12:00:00+02:00";
    let pieces = Pieces::parse(text.trim())
        .map_err(|_| Error::invalid_input(format_args!("expected a valid RFC 3339 time, {FORMAT_EXAMPLE}")))?;
    let (Some(time), Some(offset)) = (pieces.time(), pieces.to_numeric_offset()) else {
        return Err(Error::invalid_input(format_args!("the time has no offset from UTC; write one, {FORMAT_EXAMPLE}")));
    };
    let since_epoch =
        pieces.date().to_datetime(time).duration_since(EPOCH) - SignedDuration::from_secs(offset.seconds().into());
    let time = UNIX_EPOCH + Duration::try_from(since_epoch).unwrap_or_default();
    Deadline::at(time).check_limits().map(|()| time)
}

/// Formats a time in UTC, to the millisecond. The width is fixed, so the text sorts chronologically.
#[derive(Clone, Copy)]
pub struct Utc(pub SystemTime);

impl fmt::Display for Utc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.3}Z", EPOCH.saturating_add(self.0.duration_since(UNIX_EPOCH).unwrap_or_default()))
    }
}

impl Serialize for Utc {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Formats `time` as `in 29m 59s` or `3h 2m ago`, relative to the local clock.
pub fn format_relative_time(time: SystemTime) -> String {
    match time.duration_since(SystemTime::now()) {
        Ok(remaining) => format!("in {}", format_duration(remaining)),
        Err(error) => format!("{} ago", format_duration(error.duration())),
    }
}

/// Formats `duration` in its two largest units.
pub fn format_duration(duration: Duration) -> String {
    match duration.as_secs() {
        0 => format!("{}ms", duration.as_millis()),
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m {}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h {}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d {}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

#[cfg(test)]
mod tests {
    use expiry_core::backend::Millis;

    use super::*;

    #[test]
    fn parse_time_round_trips_formatted_deadline() {
        let mut rng = fastrand::Rng::with_seed(1);
        for millis in (0..10_000).map(|_| rng.u64(..=Millis::MAX.0)).chain([0, Millis::MAX.0]) {
            let time = Millis(millis).into();
            assert_eq!(parse_time(&Utc(time).to_string()).unwrap(), time);
        }
    }

    #[test]
    fn parse_time_applies_utc_offset() {
        for (text, utc) in [
            ("2030-06-01T00:00:00+02:00", "2030-05-31T22:00:00.000Z"),
            ("2030-06-01 00:00:00.25-03", "2030-06-01T03:00:00.250Z"),
            ("9999-12-31T23:59:59.999+00:01", "9999-12-31T23:58:59.999Z"),
            ("1969-07-20T20:17:00Z", "1970-01-01T00:00:00.000Z"),
        ] {
            assert_eq!(Utc(parse_time(text).unwrap()).to_string(), utc);
        }
    }

    #[test]
    fn parse_time_rejects_missing_offset_and_invalid_timestamp() {
        for (text, cause) in [
            ("2030-06-01T00:00:00", "no offset"),
            ("2030-06-01", "no offset"),
            ("2030-02-30T00:00:00Z", "RFC 3339"),
            ("01/02/2030 10:00", "RFC 3339"),
            ("9999-12-31T23:59:59.9991Z", "year 9999"),
            ("9999-12-31T23:00:00-01:00", "year 9999"),
        ] {
            assert!(parse_time(text).unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}
