use std::time::SystemTime;

use croner::parser::CronParser;
use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::clock::sleep_at_most;
use crate::{Error, Result};

/// A cron expression in a time zone.
#[derive(Clone, Debug)]
pub struct Cron {
    pattern: croner::Cron,
    zone: TimeZone,
}

impl Cron {
    /// Parses five fields, or six or seven with seconds first and the year last, in a zone such as `Asia/Shanghai`.
    ///
    /// An expression with a `?`, such as `0/3 * * * * ?`, is read as Quartz reads it, with Sunday as weekday 1. In any
    /// other, Sunday is 0 or 7. Names such as `MON` mean the same in both.
    pub fn new(expression: &str, zone: &str) -> Result<Self> {
        let parser = CronParser::builder().sloppy_ranges(true).alternative_weekdays(expression.contains('?')).build();
        let create_error = |cause: &dyn std::fmt::Display| {
            Error::invalid_input(format_args!("invalid cron expression {expression:?}: {cause}"))
        };
        let cron = Self {
            pattern: parser.parse(expression).map_err(|error| create_error(&error))?,
            zone: TimeZone::get(zone).map_err(|_| {
                Error::invalid_input(format_args!("unknown time zone {zone:?}; use a name such as UTC or Europe/Paris"))
            })?,
        };
        cron.next_after(crate::now()).ok_or_else(|| create_error(&"no future time matches it"))?;
        Ok(cron)
    }

    /// The first matching time after `time`, if there is one.
    pub fn next_after(&self, time: SystemTime) -> Option<SystemTime> {
        let second = Timestamp::from_second(Timestamp::try_from(time).ok()?.as_second()).ok()?;
        let next = self.pattern.find_next_occurrence(&second.to_zoned_datetime(self.zone.clone()), false).ok()?;
        next.timestamp().try_into().ok()
    }

    /// Waits for the next matching time, following the wall clock.
    pub(super) async fn wait_for_next(&self) -> Option<()> {
        let next = self.next_after(crate::now())?;
        while let Some(delay) = next.duration_since(crate::now()).ok().filter(|delay| !delay.is_zero()) {
            sleep_at_most(delay).await;
        }
        Some(())
    }
}
