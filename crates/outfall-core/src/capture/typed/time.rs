//! Dates, times and intervals, from the ISO style that every session pins. jiff's calendar ends at the
//! year 9999 and Postgres's goes on, so a date is first moved by whole cycles of 400 years.

use jiff::SignedDuration;
use jiff::civil::Date;

use super::datum::Datum;

const DAY_US: i128 = 86_400_000_000;
const CYCLE_DAYS: i64 = 146_097;
const EPOCH: Date = Date::constant(1970, 1, 1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Milli,
    Micro,
    Nano,
    Iso,
    /// Milliseconds in JSON, and ISO text elsewhere.
    Connect,
}

/// Since 1970. Text without an offset is taken as UTC.
pub fn instant_us(text: &str) -> Option<i128> {
    let (text, is_bc) = text.strip_suffix(" BC").map_or((text, false), |text| (text, true));
    let (date, clock) = text.split_once(' ').unwrap_or((text, "00:00:00"));
    let mut parts = date.splitn(3, '-');
    let year = i64::from(parts.next()?.parse::<u32>().ok()?);
    let year = if is_bc { 1 - year } else { year };
    let date =
        Date::new(year.rem_euclid(400) as i16, parts.next()?.parse().ok()?, parts.next()?.parse().ok()?)
            .ok()?;
    let days = date.duration_since(EPOCH).as_hours() / 24 + year.div_euclid(400) * CYCLE_DAYS;
    Some(i128::from(days) * DAY_US + utc_clock_us(clock)?)
}

fn utc_clock_us(text: &str) -> Option<i128> {
    let (clock, offset) = text.split_at(text.find(['+', '-']).unwrap_or(text.len()));
    Some(clock_us(clock)? - if offset.is_empty() { 0 } else { clock_us(offset)? })
}

/// `[+-]hours[:minutes[:seconds[.fraction]]]`.
fn clock_us(text: &str) -> Option<i128> {
    let (whole, fraction) = text
        .trim_start_matches(['+', '-'])
        .split_once('.')
        .unwrap_or((text.trim_start_matches(['+', '-']), ""));
    let mut micros = 0;
    for (part, unit) in whole.split(':').zip([3_600_000_000, 60_000_000, 1_000_000]) {
        micros += i128::from(part.parse::<u64>().ok()?) * unit;
    }
    if !fraction.is_empty() {
        micros +=
            i128::from(fraction.parse::<u32>().ok()?) * 10i128.pow(6u32.checked_sub(fraction.len() as u32)?);
    }
    Some(if text.starts_with('-') { -micros } else { micros })
}

fn date_text(micros: i128) -> Option<String> {
    let days = i64::try_from(micros.div_euclid(DAY_US)).ok()?;
    let date = EPOCH.checked_add(SignedDuration::from_hours(days.rem_euclid(CYCLE_DAYS) * 24)).ok()?;
    let year = i64::from(date.year()) + days.div_euclid(CYCLE_DAYS) * 400;
    let sign = match year {
        ..0 => "-",
        10_000.. => "+",
        _ => "",
    };
    Some(format!("{sign}{:04}-{:02}-{:02}", year.abs(), date.month(), date.day()))
}

/// With so many digits, or else as many as it takes.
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

/// `None`: the count does not fit into 64 bits.
fn count(micros: i128, unit: Unit, text: impl Fn(Option<u8>) -> Option<String>) -> Option<Datum<'static>> {
    let number = |count: i128| i64::try_from(count).ok().map(Datum::number);
    Some(match unit {
        Unit::Milli => number(micros.div_euclid(1000))?,
        Unit::Micro => number(micros)?,
        Unit::Nano => number(micros * 1000)?,
        Unit::Iso => Datum::text(text(None)?),
        Unit::Connect => Datum::Logical(Box::new(number(micros.div_euclid(1000))?), text(Some(3))?),
    })
}

/// The infinities are the figures that Debezium gives them.
pub fn date(text: &str, unit: Unit) -> Option<Datum<'static>> {
    let days = match text {
        "infinity" => 2_146_033_979,
        "-infinity" => -2_147_472_691,
        _ => instant_us(text)? / DAY_US,
    };
    Some(match unit {
        Unit::Iso => Datum::text(date_text(days * DAY_US)? + "Z"),
        Unit::Connect => Datum::Logical(Box::new(Datum::number(days)), date_text(days * DAY_US)?),
        _ => Datum::number(days),
    })
}

pub fn time(text: &str, unit: Unit) -> Option<Datum<'static>> {
    let micros = clock_us(text)?;
    count(micros, unit, |digits| Some(clock_text(micros, digits)))
}

pub fn timestamp(text: &str, unit: Unit) -> Option<Datum<'static>> {
    let micros = match (text, unit) {
        ("infinity", Unit::Micro | Unit::Nano) => return Some(Datum::number(i64::MAX)),
        ("-infinity", Unit::Micro | Unit::Nano) => return Some(Datum::number(i64::MIN)),
        ("infinity", _) => 9_223_372_036_825_200_000_000,
        ("-infinity", _) => -9_223_372_036_832_400_000_000,
        _ => instant_us(text)?,
    };
    count(micros, unit, |digits| instant_text(micros, digits))
}

pub fn zoned_time(text: &str) -> Option<Datum<'static>> {
    let micros = utc_clock_us(text)?;
    let is_days_end = micros == DAY_US && text.starts_with("24");
    Some(Datum::text(clock_text(if is_days_end { micros } else { micros.rem_euclid(DAY_US) }, None)))
}

pub fn zoned_timestamp(text: &str, digits: u8) -> Option<Datum<'static>> {
    Some(Datum::text(if text.ends_with("infinity") {
        text.into()
    } else {
        instant_text(instant_us(text)?, Some(digits))?
    }))
}

/// As a count, a month is a twelfth of 365.25 days.
pub fn interval(text: &str, as_text: bool) -> Option<Datum<'static>> {
    if text.ends_with("infinity") {
        let count = if text.starts_with('-') { i64::MIN } else { i64::MAX };
        return Some(if as_text { Datum::text(text) } else { Datum::number(count) });
    }
    let ([mut years, mut months, mut days, mut micros], mut words) = ([0i128; 4], text.split(' '));
    while let Some(figure) = words.next() {
        match words.next().map(|unit| unit.trim_end_matches('s')) {
            None => micros = clock_us(figure)?,
            Some("year") => years = figure.parse::<i32>().ok()?.into(),
            Some("mon") => months = figure.parse::<i32>().ok()?.into(),
            Some("day") => days = figure.parse::<i32>().ok()?.into(),
            Some(_) => return None,
        }
    }
    if !as_text {
        return count(
            (years * 12 + months) * (DAY_US * 1461 / 48) + days * DAY_US + micros,
            Unit::Micro,
            |_| None,
        );
    }
    let (hours, minutes, rest) = (micros / 3_600_000_000, micros / 60_000_000 % 60, micros % 60_000_000);
    let (sign, seconds) = (if rest < 0 { "-" } else { "" }, rest.abs() / 1_000_000);
    Some(Datum::text(format!(
        "P{years}Y{months}M{days}DT{hours}H{minutes}M{sign}{seconds}{}S",
        fraction_text(rest, None)
    )))
}
