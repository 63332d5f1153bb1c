//! Compares the text of a column's value with a literal, exactly as Postgres compares the two.

use std::cmp::Ordering;

use super::syntax::Literal;
use crate::event::ColumnType;

const DAY_US: i128 = 86_400_000_000;

/// A literal in the form that suits its column's type.
#[derive(Debug)]
pub(super) enum Operand {
    /// The type prints each value in one way, so equal values have equal bytes.
    Bytes(Vec<u8>),
    Number(String),
    /// A date or a timestamp, as [`Moment::microseconds`] counts it.
    Moment(i128),
}

impl Operand {
    /// Converts `literal` for a column of the type `column`. An error completes the sentence "the column ...".
    pub fn new(column: &ColumnType, literal: &Literal, needs_order: bool) -> Result<Operand, &'static str> {
        match (&*column.base, literal) {
            _ if column.is_array => Err("is an array, so it can only be tested with IS NULL"),
            ("bool", Literal::Boolean(value)) => Ok(Operand::Bytes(vec![if *value { b't' } else { b'f' }])),
            ("bool", _) => Err("is a boolean, so it must be compared with TRUE or FALSE"),
            ("int2" | "int4" | "int8" | "numeric", Literal::Number(digits)) => {
                Ok(Operand::Number(digits.clone()))
            }
            ("int2" | "int4" | "int8" | "numeric", _) => {
                Err("is a number, so it must be compared with a number, without quotes")
            }
            ("text" | "varchar" | "enum", _) if needs_order => {
                Err("has an order that only Postgres knows, so it can only be compared with =, <> and IN")
            }
            ("text" | "varchar", Literal::Text(text)) => Ok(Operand::Bytes(text.clone().into())),
            ("text" | "varchar", _) => Err("is text, so it must be compared with text in single quotes"),
            ("enum", Literal::Text(label)) if column.labels.contains(label) => {
                Ok(Operand::Bytes(label.clone().into()))
            }
            ("enum", _) => Err("is an enum, so it must be compared with one of its labels"),
            ("uuid", Literal::Text(text)) if is_uuid(text) => {
                Ok(Operand::Bytes(text.to_ascii_lowercase().into()))
            }
            ("uuid", _) => Err("is a UUID, so it must be compared with one in single quotes, with its hyphens"),
            ("date", _) => moment(literal, |moment| moment.time_us.is_none())
                .ok_or("is a date, so it must be compared with one like '2030-01-31'"),
            ("timestamp", _) => moment(literal, |moment| moment.offset_us.is_none())
                .ok_or("is a timestamp, so it must be compared with one like '2030-01-31 12:00:00'"),
            ("timestamptz", _) => moment(literal, |moment| moment.offset_us.is_some()).ok_or(
                "is a timestamp with a time zone, so it must be compared with one like '2030-01-31 12:00:00+00'",
            ),
            _ => Err("has a type that Outfall cannot compare as Postgres does, so it can only be tested with IS NULL"),
        }
    }

    /// Returns how the value with this text compares with the operand. `None` if the text does not fit the type.
    pub fn compare(&self, text: &[u8]) -> Option<Ordering> {
        match self {
            Operand::Bytes(bytes) => Some(text.cmp(bytes)),
            Operand::Number(digits) => compare_numbers(str::from_utf8(text).ok()?, digits),
            Operand::Moment(microseconds) => match str::from_utf8(text).ok()? {
                "infinity" => Some(Ordering::Greater),
                "-infinity" => Some(Ordering::Less),
                text => Some(Moment::parse(text)?.microseconds().cmp(microseconds)),
            },
        }
    }
}

fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.bytes().all(|b| b == b'-' || b.is_ascii_hexdigit())
}

/// Compares two decimals digit by digit, so nothing is rounded. In Postgres, NaN is greater than every number.
fn compare_numbers(value: &str, literal: &str) -> Option<Ordering> {
    match value {
        "NaN" | "Infinity" => return Some(Ordering::Greater),
        "-Infinity" => return Some(Ordering::Less),
        _ => {}
    }
    let (value_sign, value_size) = sign_and_size(value)?;
    let (literal_sign, literal_size) = sign_and_size(literal)?;
    let by_size = value_size.cmp(&literal_size);
    Some(value_sign.cmp(&literal_sign).then(if value_sign < 0 { by_size.reverse() } else { by_size }))
}

/// Returns -1, 0 or 1, and a tuple that sorts like the number without its sign.
fn sign_and_size(number: &str) -> Option<(i8, (usize, &str, &str))> {
    let (sign, digits) = number.strip_prefix('-').map_or((1, number), |digits| (-1, digits));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    if !whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let whole = whole.trim_start_matches('0');
    let fraction = fraction.trim_end_matches('0');
    let is_zero = whole.is_empty() && fraction.is_empty();
    Some((if is_zero { 0 } else { sign }, (whole.len(), whole, fraction)))
}

/// Converts a literal that is a real date or time, and for which `fits_type` holds.
fn moment(literal: &Literal, fits_type: impl Fn(&Moment) -> bool) -> Option<Operand> {
    let Literal::Text(text) = literal else { return None };
    let moment = Moment::parse(text).filter(|moment| moment.year >= 1 && fits_type(moment))?;
    jiff::civil::Date::new(moment.year.try_into().ok()?, moment.month as i8, moment.day as i8).ok()?;
    Some(Operand::Moment(moment.microseconds()))
}

/// A date or a timestamp in ISO form. Postgres has years far beyond those that `jiff` can hold.
struct Moment {
    /// The year 1 BC is 0.
    year: i128,
    month: i128,
    day: i128,
    time_us: Option<i128>,
    offset_us: Option<i128>,
}

impl Moment {
    fn parse(text: &str) -> Option<Moment> {
        let (text, is_bc) = text.strip_suffix(" BC").map_or((text, false), |text| (text, true));
        let (date, time) =
            text.split_once([' ', 'T']).map_or((text, None), |(date, time)| (date, Some(time)));
        let (year, month_and_day) = date.split_once('-')?;
        let (month, day) = month_and_day.split_once('-')?;
        let year = number(year, 4..=7, i128::MAX).filter(|year| *year >= 1)?;
        let mut moment = Moment {
            year: if is_bc { 1 - year } else { year },
            month: number(month, 2..=2, 12)?,
            day: number(day, 2..=2, 31)?,
            time_us: None,
            offset_us: None,
        };
        if let Some(time) = time {
            let (clock, zone) = time.split_at(time.find(['+', '-', 'Z']).unwrap_or(time.len()));
            moment.time_us = Some(clock_us(clock)?);
            moment.offset_us = if zone.is_empty() { None } else { Some(offset_us(zone)?) };
        }
        Some(moment)
    }

    /// Counts from a fixed moment in the year 0, in UTC.
    fn microseconds(&self) -> i128 {
        // A year that starts in March has its leap day at the end.
        let year = if self.month <= 2 { self.year - 1 } else { self.year };
        let days_before_month = (153 * ((self.month + 9) % 12) + 2) / 5;
        let leap_days = year.div_euclid(4) - year.div_euclid(100) + year.div_euclid(400);
        let days = 365 * year + leap_days + days_before_month + self.day;
        days * DAY_US + self.time_us.unwrap_or(0) - self.offset_us.unwrap_or(0)
    }
}

/// Parses `12:00:00`, with up to six fractional digits.
fn clock_us(clock: &str) -> Option<i128> {
    let (clock, fraction) = clock.split_once('.').unwrap_or((clock, "0"));
    let (hours, minutes_and_seconds) = clock.split_once(':')?;
    let (minutes, seconds) = minutes_and_seconds.split_once(':')?;
    let minutes = number(hours, 2..=2, 23)? * 60 + number(minutes, 2..=2, 59)?;
    let seconds = minutes * 60 + number(seconds, 2..=2, 59)?;
    let fraction_us = number(fraction, 1..=6, i128::MAX)? * 10_i128.pow(6 - fraction.len() as u32);
    Some(seconds * 1_000_000 + fraction_us)
}

/// Parses `Z`, `+02` or `-03:30`.
fn offset_us(zone: &str) -> Option<i128> {
    let (sign, size) = match zone.split_at(1) {
        ("Z", "") => return Some(0),
        ("+", size) => (1, size),
        ("-", size) => (-1, size),
        _ => return None,
    };
    let (hours, minutes) = size.split_once(':').unwrap_or((size, "00"));
    Some(sign * (number(hours, 2..=2, 15)? * 60 + number(minutes, 2..=2, 59)?) * 60_000_000)
}

fn number(digits: &str, lengths: std::ops::RangeInclusive<usize>, max: i128) -> Option<i128> {
    let is_digits = lengths.contains(&digits.len()) && digits.bytes().all(|byte| byte.is_ascii_digit());
    digits.parse().ok().filter(|number| is_digits && *number <= max)
}
