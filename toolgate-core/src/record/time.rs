//! Wall-clock time as the journal keeps it.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// A moment, to the millisecond. It prints as RFC 3339 in UTC.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Default)]
pub struct Timestamp(i64);

/// The last moment of the year 9999, beyond which RFC 3339 has no spelling.
const LAST: i64 = 253_402_300_799_999;

impl Timestamp {
    /// The present, by this machine's clock.
    pub fn now() -> Self {
        SystemTime::now().into()
    }

    /// The moment so many milliseconds after the Unix epoch, kept within the years 1970 to 9999.
    pub fn from_millis(millis: i64) -> Self {
        Self(millis.clamp(0, LAST))
    }

    /// Milliseconds since the Unix epoch.
    pub fn millis(self) -> i64 {
        self.0
    }

    /// The moment `span` later.
    pub fn plus(self, span: Duration) -> Self {
        Self::from_millis(self.0.saturating_add(millis(span)))
    }

    /// The moment `span` earlier.
    pub fn minus(self, span: Duration) -> Self {
        Self::from_millis(self.0.saturating_sub(millis(span)))
    }

    /// The time since `earlier`, or zero if that is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis((self.0 - earlier.0).try_into().unwrap_or(0))
    }
}

fn millis(span: Duration) -> i64 {
    span.as_millis().try_into().unwrap_or(i64::MAX)
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self::from_millis(millis(time.duration_since(UNIX_EPOCH).unwrap_or_default()))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_millis(UNIX_EPOCH + self.since(Self(0))).fmt(f)
    }
}

impl FromStr for Timestamp {
    type Err = humantime::TimestampError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |text: &str| humantime::parse_rfc3339_weak(text).map(Self::from);
        // humantime reads only UTC, and after a fraction of a second it drops an offset without a word.
        let Some(sign) = text.rfind(['+', '-']).filter(|at| *at > "YYYY-MM-DD".len()) else {
            return parse(text);
        };
        let local = parse(&text[..sign])?;
        let offset = parse(&format!("1970-01-01T{}:00", &text[sign + 1..]))?;
        Ok(Self::from_millis(if text[sign..].starts_with('+') {
            local.0 - offset.0
        } else {
            local.0 + offset.0
        }))
    }
}
