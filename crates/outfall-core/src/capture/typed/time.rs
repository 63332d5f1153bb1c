//! Converts dates, times and intervals. Every Postgres session that Outfall opens prints dates in the ISO
//! style.
//!
//! jiff's calendar ends with the year 9999, but Postgres's goes further. The calendar repeats every 400
//! years, so each date is first shifted into jiff's range by a whole number of those cycles.

use jiff::SignedDuration;
use jiff::civil::Date;

use super::datum::Datum;

const DAY_US: i128 = 86_400_000_000;
/// The number of days in 400 years.
const CYCLE_DAYS: i64 = 146_097;
const EPOCH: Date = Date::constant(1970, 1, 1);

/// How a date or a time is represented. With the first three, a date is a number of days.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Milli,
    Micro,
    Nano,
    /// ISO 8601 text.
    Iso,
    /// One of Kafka Connect's logical types, which is a number in JSON and ISO 8601 text elsewhere.
    Connect,
}

/// Parses a date or a timestamp as microseconds since 1970. Text without an offset is taken as UTC.
pub fn instant_us(text: &str) -> Option<i128> {
    let is_bc = text.ends_with(" BC");
    let text = text.strip_suffix(" BC").unwrap_or(text);
    let (date, clock) = text.split_once(' ').unwrap_or((text, "00:00:00"));
    let mut parts = date.splitn(3, '-');
    let year = i64::from(parts.next()?.parse::<u32>().ok()?);
    let year = if is_bc { 1 - year } else { year };
    let month = parts.next()?.parse().ok()?;
    let day = parts.next()?.parse().ok()?;
    Some(i128::from(days_of(year, month, day)?) * DAY_US + utc_clock_us(clock)?)
}

fn days_of(year: i64, month: i8, day: i8) -> Option<i64> {
    let date = Date::new(year.rem_euclid(400) as i16, month, day).ok()?;
    Some(date.duration_since(EPOCH).as_hours() / 24 + year.div_euclid(400) * CYCLE_DAYS)
}

/// Returns the number of days from 1970 to the first of a month.
pub fn days_since_epoch(year: i64, month: i64) -> Option<i64> {
    days_of(year, month.try_into().ok()?, 1)
}

/// Returns the year, the month and the day that come this many days after the start of 1970.
pub fn civil_date(days: i64) -> Option<(i64, i64, i64)> {
    let date = EPOCH.checked_add(SignedDuration::from_hours(days.rem_euclid(CYCLE_DAYS) * 24)).ok()?;
    Some((i64::from(date.year()) + days.div_euclid(CYCLE_DAYS) * 400, date.month().into(), date.day().into()))
}

/// Prints a time as Kafka Connect does. It guesses the type from the value: up to the end of 1 January 1970 it is a time of
/// day, and at midnight it is a date.
pub fn connect_text(millis: i64) -> Option<String> {
    match i128::from(millis) * 1000 {
        micros @ ..DAY_US => Some(clock_text(micros.rem_euclid(DAY_US), Some(3))),
        micros if micros % DAY_US == 0 => date_text(micros),
        micros => instant_text(micros, Some(3)),
    }
}

/// Returns a value of Kafka Connect's type `Timestamp`.
pub fn connect_timestamp(millis: i64) -> Option<Datum<'static>> {
    Some(Datum::Logical(Box::new(Datum::number(millis)), connect_text(millis)?.into()))
}

/// Parses a time of day with an optional offset, as microseconds since midnight UTC. The offset can move the
/// result outside the day.
fn utc_clock_us(text: &str) -> Option<i128> {
    let (clock, offset) = text.split_at(text.find(['+', '-']).unwrap_or(text.len()));
    Some(clock_us(clock)? - if offset.is_empty() { 0 } else { clock_us(offset)? })
}

/// Parses `[+-]hours[:minutes[:seconds[.fraction]]]` as microseconds.
fn clock_us(text: &str) -> Option<i128> {
    let unsigned = text.trim_start_matches(['+', '-']);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let mut micros = 0;
    for (part, unit) in whole.split(':').zip([3_600_000_000, 60_000_000, 1_000_000]) {
        micros += i128::from(part.parse::<u64>().ok()?) * unit;
    }
    if !fraction.is_empty() {
        let missing_digits = 6u32.checked_sub(fraction.len() as u32)?;
        micros += i128::from(fraction.parse::<u32>().ok()?) * 10i128.pow(missing_digits);
    }
    Some(if text.starts_with('-') { -micros } else { micros })
}

fn date_text(micros: i128) -> Option<String> {
    let (year, month, day) = civil_date(micros.div_euclid(DAY_US).try_into().ok()?)?;
    let sign = match year {
        ..0 => "-",
        10_000.. => "+",
        _ => "",
    };
    Some(format!("{sign}{:04}-{month:02}-{day:02}", year.abs()))
}

/// Formats the fraction of a second, including its point. If `digits` is `None`, it has as many digits as it
/// needs.
fn fraction_text(micros: i128, digits: Option<u8>) -> String {
    let all = format!(".{:06}", micros.abs() % 1_000_000);
    let kept = digits.map_or(all.trim_end_matches('0'), |digits| &all[..=usize::from(digits)]);
    kept.trim_end_matches('.').to_owned()
}

fn clock_text(micros: i128, digits: Option<u8>) -> String {
    let seconds = micros / 1_000_000;
    format!(
        "{:02}:{:02}:{:02}{}Z",
        seconds / 3600,
        seconds / 60 % 60,
        seconds % 60,
        fraction_text(micros, digits)
    )
}

fn instant_text(micros: i128, digits: Option<u8>) -> Option<String> {
    Some(format!("{}T{}", date_text(micros)?, clock_text(micros.rem_euclid(DAY_US), digits)))
}

/// Expresses `micros` in `unit`. `text` formats the value with a given number of fractional digits. Returns
/// `None` if the number does not fit into 64 bits.
fn in_unit(micros: i128, unit: Unit, text: impl Fn(Option<u8>) -> Option<String>) -> Option<Datum<'static>> {
    let number = |count: i128| i64::try_from(count).ok().map(Datum::number);
    Some(match unit {
        Unit::Milli => number(micros.div_euclid(1000))?,
        Unit::Micro => number(micros)?,
        Unit::Nano => number(micros * 1000)?,
        Unit::Iso => Datum::text(text(None)?),
        Unit::Connect => Datum::Logical(Box::new(number(micros.div_euclid(1000))?), text(Some(3))?.into()),
    })
}

/// Converts a `date`. The infinities become the numbers that Debezium gives them.
pub fn date(text: &str, unit: Unit) -> Option<Datum<'static>> {
    let days = match text {
        "infinity" => 2_146_033_979,
        "-infinity" => -2_147_472_691,
        _ => instant_us(text)? / DAY_US,
    };
    Some(match unit {
        Unit::Iso => Datum::text(date_text(days * DAY_US)? + "Z"),
        Unit::Connect => Datum::Logical(Box::new(Datum::number(days)), date_text(days * DAY_US)?.into()),
        _ => Datum::number(days),
    })
}

pub fn time(text: &str, unit: Unit) -> Option<Datum<'static>> {
    let micros = clock_us(text)?;
    in_unit(micros, unit, |digits| Some(clock_text(micros, digits)))
}

/// Converts a `timestamp`. The infinities become the numbers that Debezium gives them.
pub fn timestamp(text: &str, unit: Unit) -> Option<Datum<'static>> {
    let micros = match (text, unit) {
        ("infinity", Unit::Micro | Unit::Nano) => return Some(Datum::number(i64::MAX)),
        ("-infinity", Unit::Micro | Unit::Nano) => return Some(Datum::number(i64::MIN)),
        ("infinity", _) => 9_223_372_036_825_200_000_000,
        ("-infinity", _) => -9_223_372_036_832_400_000_000,
        _ => instant_us(text)?,
    };
    in_unit(micros, unit, |digits| instant_text(micros, digits))
}

/// Converts a `timetz` to ISO 8601 text with its own offset, such as `12:00:00+02:00`.
pub fn zoned_time(text: &str) -> Option<Datum<'static>> {
    let (clock, offset) = text.split_at(text.find(['+', '-']).unwrap_or(text.len()));
    if offset.is_empty() || clock_us(offset)? == 0 {
        return utc_time(text);
    }
    let clock = clock_text(clock_us(clock)?, None);
    let minutes = if offset.contains(':') { "" } else { ":00" };
    Some(Datum::text(format!("{}{offset}{minutes}", clock.trim_end_matches('Z'))))
}

/// Converts a `timetz` to text in UTC. Postgres allows the time `24:00:00`, which is kept.
pub fn utc_time(text: &str) -> Option<Datum<'static>> {
    let micros = utc_clock_us(text)?;
    let is_end_of_day = micros == DAY_US && text.starts_with("24");
    Some(Datum::text(clock_text(if is_end_of_day { micros } else { micros.rem_euclid(DAY_US) }, None)))
}

/// Converts a `timestamptz` to text in UTC, with this many fractional digits.
pub fn zoned_timestamp(text: &str, digits: u8) -> Option<Datum<'static>> {
    if text.ends_with("infinity") {
        return Some(Datum::text(text));
    }
    rewrite_utc_timestamp(text, digits)
        .or_else(|| instant_text(instant_us(text)?, Some(digits)))
        .map(Datum::text)
}

/// Converts the usual `timestamptz` without any arithmetic, which is several times faster. For example,
/// `2024-05-01 12:00:00.5+00` becomes `2024-05-01T12:00:00.500Z` with three digits. Returns `None` for any other form.
fn rewrite_utc_timestamp(text: &str, digits: u8) -> Option<String> {
    const FORM: &[u8] = b"0000-00-00 00:00:00.000000";
    let text = text.strip_suffix("+00").filter(|text| text.len() <= FORM.len())?;
    let fits = |(byte, form): (u8, &u8)| if *form == b'0' { byte.is_ascii_digit() } else { byte == *form };
    if !text.bytes().zip(FORM).all(fits) {
        return None;
    }
    let mut iso = String::with_capacity(FORM.len() + 1);
    iso.extend([text.get(..10)?, "T", text.get(11..19)?]);
    if digits > 0 {
        iso.push('.');
        let fraction = text.get(20..).unwrap_or_default();
        iso.extend(fraction.chars().chain(std::iter::repeat('0')).take(digits.into()));
    }
    iso.push('Z');
    Some(iso)
}

/// The parts of an interval. Each has its own sign.
#[derive(Default)]
struct Interval {
    years: i128,
    months: i128,
    days: i128,
    micros: i128,
}

impl Interval {
    /// Parses text such as `1 year 2 mons -3 days 04:05:06.7`.
    fn parse(text: &str) -> Option<Interval> {
        let mut interval = Interval::default();
        let mut words = text.split(' ');
        while let Some(number) = words.next() {
            match words.next().map(|unit| unit.trim_end_matches('s')) {
                None => interval.micros = clock_us(number)?,
                Some("year") => interval.years = number.parse::<i32>().ok()?.into(),
                Some("mon") => interval.months = number.parse::<i32>().ok()?.into(),
                Some("day") => interval.days = number.parse::<i32>().ok()?.into(),
                Some(_) => return None,
            }
        }
        Some(interval)
    }
}

/// Converts an interval to microseconds. A month counts as a twelfth of 365.25 days.
pub fn interval_micros(text: &str) -> Option<Datum<'static>> {
    const MONTH_US: i128 = DAY_US * 1461 / 48;
    if text.ends_with("infinity") {
        return Some(Datum::number(if text.starts_with('-') { i64::MIN } else { i64::MAX }));
    }
    let Interval { years, months, days, micros } = Interval::parse(text)?;
    let total = (years * 12 + months) * MONTH_US + days * DAY_US + micros;
    i64::try_from(total).ok().map(Datum::number)
}

/// Converts an interval to ISO 8601 text, such as `P1Y2M-3DT4H5M6.7S`.
pub fn interval_text(text: &str) -> Option<Datum<'static>> {
    if text.ends_with("infinity") {
        return Some(Datum::text(text));
    }
    let Interval { years, months, days, micros } = Interval::parse(text)?;
    let hours = micros / 3_600_000_000;
    let minutes = micros / 60_000_000 % 60;
    let micros_in_minute = micros % 60_000_000;
    let sign = if micros_in_minute < 0 { "-" } else { "" };
    let seconds = micros_in_minute.abs() / 1_000_000;
    let fraction = fraction_text(micros_in_minute, None);
    Some(Datum::text(format!("P{years}Y{months}M{days}DT{hours}H{minutes}M{sign}{seconds}{fraction}S")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn rewriting_a_utc_timestamp_gives_the_same_text_as_converting_it(
            text in r"[0-9]{3}[1-9]-(0[1-9]|1[0-2])-[01][1-9] [01][0-9]:[0-5][0-9]:[0-5][0-9](\.[0-9]{1,6})?\+00",
            digits in 0..=6u8,
        ) {
            let converted = instant_text(instant_us(&text).unwrap(), Some(digits)).unwrap();
            prop_assert_eq!(rewrite_utc_timestamp(&text, digits), Some(converted));
        }
    }
}
