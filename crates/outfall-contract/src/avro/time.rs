//! Converts dates and times from text, as Postgres writes them in JSON, to the integers that Avro stores.

use jiff::tz::Offset;
use jiff::{Timestamp, civil};
use outfall_core::json::{Json, Violation};

// The units of time, in nanoseconds.
pub const NANOSECOND: i128 = 1;
pub const MICROSECOND: i128 = 1000;
pub const MILLISECOND: i128 = 1_000_000;
const DAY: i128 = 86_400_000_000_000;

/// A logical type that stores a date or a time in an `int` or a `long`. Each `unit` is in nanoseconds.
#[derive(Clone, Copy)]
pub enum TimeType {
    Date,
    TimeOfDay { unit: i128 },
    Timestamp { unit: i128 },
    LocalTimestamp { unit: i128 },
}

/// Reads the value of an `int` or a `long`. If the type is a date or a time, the value may be text.
///
/// `expected` describes the integer type for an error, as in "a whole number of 32 bits".
pub fn integer_or_time<T: TryFrom<i128>>(
    json: Json<'_>,
    time_type: Option<TimeType>,
    expected: &str,
) -> Result<T, Violation> {
    let Some(time_type) = time_type.filter(|_| json.is_text()) else { return json.integer(expected) };
    let Some(nanoseconds) = time_type.parse_nanoseconds(&json.text()?) else {
        return Err(Violation::must_be(&format!("{expected}, or a time like {}", time_type.example())));
    };
    let unit = time_type.unit();
    if nanoseconds % unit != 0 {
        return Err(Violation::new("is finer than its type's unit of time"));
    }
    (nanoseconds / unit).try_into().map_err(|_| Violation::new("is a time that its type cannot hold"))
}

impl TimeType {
    /// Returns the nanoseconds since 1970, or since midnight for a time of day.
    ///
    /// jiff's parsers for civil dates and times silently drop the parts of the text that they do not need, such
    /// as an offset. That would lose information, so such text is refused here.
    fn parse_nanoseconds(self, text: &str) -> Option<i128> {
        match self {
            TimeType::Timestamp { .. } => Some(text.parse::<Timestamp>().ok()?.as_nanosecond()),
            TimeType::LocalTimestamp { .. } => {
                let has_offset = text.parse::<Timestamp>().is_ok();
                if has_offset {
                    return None;
                }
                let local: civil::DateTime = text.parse().ok()?;
                Some(Offset::UTC.to_timestamp(local).ok()?.as_nanosecond())
            }
            TimeType::TimeOfDay { .. } => {
                let has_date_or_offset = text.contains(['+', '-', 'Z', 'z']);
                if has_date_or_offset {
                    return None;
                }
                let time: civil::Time = text.parse().ok()?;
                Some(time.duration_since(civil::Time::midnight()).as_nanos())
            }
            TimeType::Date => {
                let has_time = text.contains(':');
                if has_time {
                    return None;
                }
                let date: civil::Date = text.parse().ok()?;
                Some(date.duration_since(civil::date(1970, 1, 1)).as_nanos())
            }
        }
    }

    fn unit(self) -> i128 {
        match self {
            TimeType::Date => DAY,
            TimeType::TimeOfDay { unit }
            | TimeType::Timestamp { unit }
            | TimeType::LocalTimestamp { unit } => unit,
        }
    }

    fn example(self) -> &'static str {
        match self {
            TimeType::Date => "2026-01-31",
            TimeType::TimeOfDay { .. } => "12:00:00",
            TimeType::Timestamp { .. } => "2026-01-31T12:00:00Z, with its offset",
            TimeType::LocalTimestamp { .. } => "2026-01-31T12:00:00, with no offset",
        }
    }
}
