//! All rounding happens here: deadlines round up, clocks round down.

use std::ops::Add;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::{Error, Result, now};

/// Whole milliseconds since 1970, the unit in which every backend stores time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Millis(pub u64);

impl Millis {
    /// The last millisecond of the year 9999.
    pub const MAX: Self = Self(253_402_300_799_999);

    /// A clock reading, rounded down.
    #[inline]
    pub fn floor(time: SystemTime) -> Self {
        Self(since_epoch(time).as_millis().try_into().unwrap_or(u64::MAX))
    }

    /// A deadline, rounded up. Anything before 1970 rounds up to 1970.
    #[inline]
    pub fn ceil(time: SystemTime) -> Self {
        Self(ceil_millis(since_epoch(time)))
    }

    /// How long after `now` this is; zero if it has passed.
    pub fn duration_since(self, now: SystemTime) -> Duration {
        Duration::from_millis(self.0).saturating_sub(since_epoch(now))
    }
}

/// Rounds the duration up and stops at [`Millis::MAX`].
impl Add<Duration> for Millis {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(ceil_millis(duration))).min(Self::MAX)
    }
}

impl From<Millis> for SystemTime {
    #[inline]
    fn from(time: Millis) -> Self {
        UNIX_EPOCH + Duration::from_millis(time.min(Millis::MAX).0)
    }
}

/// A duration in whole milliseconds, rounded up.
#[inline]
pub fn ceil_millis(duration: Duration) -> u64 {
    duration.as_secs().saturating_mul(1000).saturating_add(duration.subsec_nanos().div_ceil(1_000_000).into())
}

#[inline]
fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// When a timer is due.
///
/// A [`SystemTime`] or a [`Duration`] converts into it. So do the times and signed durations of `chrono`, `time` and
/// `jiff`, each with the feature of that name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deadline {
    /// At a time on the wall clock.
    At(Millis),
    /// This long after the store receives it, by the server's clock where the backend has one.
    After(Duration),
}

impl Deadline {
    /// At `time`, rounded up to the millisecond.
    #[inline]
    pub fn at(time: impl Into<SystemTime>) -> Self {
        Self::At(Millis::ceil(time.into()))
    }

    /// After `delay`.
    #[inline]
    pub fn after(delay: Duration) -> Self {
        Self::After(delay)
    }

    /// Returns the absolute time. `now` is called only for [`Deadline::After`].
    #[inline]
    pub fn resolve_time(self, now: impl FnOnce() -> SystemTime) -> Millis {
        match self {
            Self::At(time) => time.min(Millis::MAX),
            Self::After(delay) => Millis::ceil(now()) + delay,
        }
    }

    /// Checks that this falls before the year 10000.
    #[inline]
    pub fn check_limits(self) -> Result<()> {
        const CENTURY: Duration = Duration::from_hours(100 * 365 * 24);
        let is_in_range = match self {
            Self::At(time) => time <= Millis::MAX,
            Self::After(delay) => delay < CENTURY || delay <= Millis::MAX.duration_since(now()),
        };
        is_in_range.ok_or_else(|| Error::invalid_input("the deadline is past the end of the year 9999"))
    }
}

impl From<SystemTime> for Deadline {
    fn from(time: SystemTime) -> Self {
        Self::at(time)
    }
}

impl From<Duration> for Deadline {
    fn from(delay: Duration) -> Self {
        Self::after(delay)
    }
}

/// Implements `From` for a library's times and signed durations. A negative duration is due now.
#[cfg(any(feature = "chrono", feature = "jiff", feature = "time"))]
macro_rules! convert_into_deadline {
    ($($source:ty => |$value:ident| $deadline:expr,)+) => {
        $(impl From<$source> for Deadline {
            fn from($value: $source) -> Self {
                $deadline
            }
        })+
    };
}

#[cfg(feature = "chrono")]
impl<Zone: chrono::TimeZone> From<chrono::DateTime<Zone>> for Deadline {
    fn from(time: chrono::DateTime<Zone>) -> Self {
        Self::at(time)
    }
}

#[cfg(feature = "chrono")]
convert_into_deadline! {
    chrono::TimeDelta => |delay| Self::after(delay.to_std().unwrap_or_default()),
}

#[cfg(feature = "time")]
convert_into_deadline! {
    time::OffsetDateTime => |time| Self::at(time),
    time::UtcDateTime => |time| Self::at(time),
    time::Duration => |delay| Self::after(delay.try_into().unwrap_or_default()),
}

#[cfg(feature = "jiff")]
convert_into_deadline! {
    jiff::Timestamp => |time| Self::At(Millis(ceil_millis(time.as_duration().try_into().unwrap_or_default()))),
    jiff::ZonedDateTime => |time| time.timestamp().into(),
    &jiff::ZonedDateTime => |time| time.timestamp().into(),
    jiff::SignedDuration => |delay| Self::after(delay.try_into().unwrap_or_default()),
}
