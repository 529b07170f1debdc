//! A time on the command line: a date, a whole time, or a span back from now.

use std::str::FromStr;
use std::time::Duration;

use toolgate::record::Timestamp;

const DAY: Duration = Duration::from_hours(24);

#[derive(Debug, Clone, Copy)]
pub(crate) enum Moment {
    Ago(Duration),
    /// The start of a day, in UTC.
    Day(Timestamp),
    At(Timestamp),
}

impl Moment {
    /// Where a period begins that is said to start here.
    pub(crate) fn start(self, now: Timestamp) -> Timestamp {
        match self {
            Self::Ago(span) => now.minus(span),
            Self::Day(time) | Self::At(time) => time,
        }
    }

    /// The first moment after a period that is said to end here. A day is part of it.
    pub(crate) fn end(self, now: Timestamp) -> Timestamp {
        match self {
            Self::Day(start) => start.plus(DAY),
            _ => self.start(now),
        }
    }
}

impl FromStr for Moment {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        if let Ok(day) = format!("{text}T00:00:00Z").parse() {
            return Ok(Self::Day(day));
        }
        if let Ok(time) = text.parse() {
            return Ok(Self::At(time));
        }
        humantime::parse_duration(text).map(Self::Ago).map_err(|_| {
            "give a date such as 2027-01-31, a time such as 2027-01-31T09:00:00Z, or a span such as 2h or 7d"
        })
    }
}
