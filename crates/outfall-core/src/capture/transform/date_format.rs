//! Formats and parses times with the patterns of Java's `SimpleDateFormat`, in UTC and in English.

use crate::capture::typed::time::{civil_date, days_since_epoch};

const DAY_MS: i64 = 86_400_000;
const LETTERS: &str = "yMdDEHhmsSazZX";
const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
/// 1970 began on a Thursday.
const WEEKDAYS: [&str; 7] = ["Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday"];

#[derive(Clone, Debug)]
pub struct DateFormat(Vec<Piece>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Piece {
    Literal(char),
    /// A letter, and how often it is repeated.
    Field(char, usize),
}

impl Piece {
    fn is_number(self) -> bool {
        matches!(
            self,
            Piece::Field('y' | 'd' | 'D' | 'H' | 'h' | 'm' | 's' | 'S', _) | Piece::Field('M', ..3)
        )
    }
}

impl DateFormat {
    /// An error completes the sentence "the format ...".
    pub fn new(pattern: &str) -> Result<DateFormat, String> {
        let mut pieces = Vec::new();
        let mut is_quoted = false;
        let mut characters = pattern.chars().peekable();
        while let Some(character) = characters.next() {
            match character {
                '\'' if characters.next_if_eq(&'\'').is_some() => pieces.push(Piece::Literal('\'')),
                '\'' => is_quoted = !is_quoted,
                _ if is_quoted || !character.is_ascii_alphabetic() => pieces.push(Piece::Literal(character)),
                _ if LETTERS.contains(character) => {
                    let repeats = std::iter::from_fn(|| characters.next_if_eq(&character)).count();
                    pieces.push(Piece::Field(character, repeats + 1));
                }
                _ => return Err(format!("has a letter other than {LETTERS} outside quotes")),
            }
        }
        if is_quoted { Err("has a quote that is not closed".into()) } else { Ok(DateFormat(pieces)) }
    }

    pub fn format(&self, millis: i64) -> Option<String> {
        let days = millis.div_euclid(DAY_MS);
        let clock = millis.rem_euclid(DAY_MS);
        let (year, month, day) = civil_date(days)?;
        let year_of_era = if year > 0 { year } else { 1 - year };
        let hour = clock / 3_600_000;
        let mut text = String::new();
        for piece in &self.0 {
            let (letter, width) = match *piece {
                Piece::Literal(character) => {
                    text.push(character);
                    continue;
                }
                Piece::Field(letter, width) => (letter, width),
            };
            let number = |number: i64| format!("{number:0width$}");
            let name = |name: &str| name[..if width > 3 { name.len() } else { 3 }].to_owned();
            text += &match letter {
                'y' if width == 2 => number(year_of_era % 100),
                'y' => number(year_of_era),
                'M' if width > 2 => name(MONTHS[month as usize - 1]),
                'M' => number(month),
                'd' => number(day),
                'D' => number(days - days_since_epoch(year, 1)? + 1),
                'E' => name(WEEKDAYS[days.rem_euclid(7) as usize]),
                'H' => number(hour),
                'h' => number((hour + 11) % 12 + 1),
                'm' => number(clock / 60_000 % 60),
                's' => number(clock / 1000 % 60),
                'S' => number(clock % 1000),
                'a' => (if hour < 12 { "AM" } else { "PM" }).to_owned(),
                'z' => (if width > 3 { "Coordinated Universal Time" } else { "UTC" }).to_owned(),
                'Z' => "+0000".to_owned(),
                _ => "Z".to_owned(),
            };
        }
        Some(text)
    }

    /// Returns milliseconds since 1970. As in Java, text after the last field is ignored, a field that is too large
    /// carries into the next one, and `S` counts milliseconds however many digits it has.
    pub fn parse(&self, mut text: &str) -> Option<i64> {
        let (mut year, mut month, mut day, mut clock) = (1970, 1, 1, 0);
        let has_hour_of_day = self.0.iter().any(|piece| matches!(piece, Piece::Field('H', _)));
        for (index, piece) in self.0.iter().enumerate() {
            let (letter, width) = match *piece {
                Piece::Literal(character) => {
                    text = text.strip_prefix(character)?;
                    continue;
                }
                Piece::Field(letter, width) => (letter, width),
            };
            text = text.trim_start_matches([' ', '\t']);
            // Only the width separates a number from one that follows it directly.
            let max_digits =
                if self.0.get(index + 1).is_some_and(|next| next.is_number()) { width } else { 9 };
            match letter {
                'M' if width > 2 => month = take_name(&mut text, &MONTHS)? + 1,
                'E' => drop(take_name(&mut text, &WEEKDAYS)?),
                'a' => {
                    clock += take_name(&mut text, &["AM", "PM"])? * i64::from(!has_hour_of_day) * DAY_MS / 2
                }
                'z' | 'Z' | 'X' => clock -= take_offset_ms(&mut text)?,
                // Java would choose the century by today's date.
                'y' if width <= 2 => year = take_number(&mut text, max_digits).filter(|year| *year >= 100)?,
                'y' => year = take_number(&mut text, max_digits)?,
                'M' => month = take_number(&mut text, max_digits)?,
                'd' | 'D' => day = take_number(&mut text, max_digits)?,
                'H' => clock += take_number(&mut text, max_digits)? * 3_600_000,
                'h' => clock += take_number(&mut text, max_digits)? % 12 * 3_600_000,
                'm' => clock += take_number(&mut text, max_digits)? * 60_000,
                's' => clock += take_number(&mut text, max_digits)? * 1000,
                _ => clock += take_number(&mut text, max_digits)?,
            }
        }
        let first_of_month =
            days_since_epoch(year + (month - 1).div_euclid(12), (month - 1).rem_euclid(12) + 1)?;
        (first_of_month + day - 1).checked_mul(DAY_MS)?.checked_add(clock)
    }
}

fn take_number(text: &mut &str, max_digits: usize) -> Option<i64> {
    let length = text.bytes().take(max_digits.min(9)).take_while(u8::is_ascii_digit).count();
    let (digits, rest) = text.split_at(length);
    *text = rest;
    digits.parse().ok()
}

/// Takes one of `names`, or its first three letters, and returns its index.
fn take_name(text: &mut &str, names: &[&str]) -> Option<i64> {
    let whole = names.iter().copied().enumerate();
    let short = names.iter().map(|name| name.get(..3).unwrap_or(name)).enumerate();
    let starts_with =
        |name: &str| text.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name));
    let (index, name) = whole.chain(short).find(|(_, name)| starts_with(name))?;
    *text = &text[name.len()..];
    Some(index as i64)
}

/// Takes a zone such as `Z`, `UTC`, `+02`, `-0530` or `GMT+05:30`.
fn take_offset_ms(text: &mut &str) -> Option<i64> {
    let has_name = take_name(text, &["Z", "UTC", "GMT"]).is_some();
    let Some(index) = take_name(text, &["+", "-"]) else { return has_name.then_some(0) };
    let hours = take_number(text, 2)?;
    *text = text.strip_prefix(':').unwrap_or(text);
    let minutes = hours * 60 + take_number(text, 2).unwrap_or(0);
    Some(minutes * if index == 0 { 60_000 } else { -60_000 })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// 2026-01-31 15:04:05.006, which is a Saturday.
    const TIME: i64 = 1_769_871_845_006;

    #[test]
    fn times_are_formatted_and_parsed_as_java_does_it() {
        for (pattern, text, parsed) in [
            ("yyyy-MM-dd'T'HH:mm:ss.SSSXXX", "2026-01-31T15:04:05.006Z", Some(TIME)),
            ("yyyyMMddHHmmss", "20260131150405", Some(TIME - 6)),
            ("EEE, d MMMM y h:mm:ss a z", "Sat, 31 January 2026 3:04:05 PM UTC", Some(TIME - 6)),
            ("D 'o''clock' SSSSSS Z", "31 o'clock 000006 +0000", Some(30 * DAY_MS + 6)),
            ("dd/MM/yy", "31/01/26", None),
        ] {
            let format = DateFormat::new(pattern).unwrap();
            assert_eq!(format.format(TIME).unwrap(), text);
            assert_eq!(format.parse(text), parsed, "{pattern}");
        }
        let format = DateFormat::new("yyyy-MM-dd HH:mm:ssX").unwrap();
        assert_eq!(format.parse("2025-13-31 17:04:05+02:00 and more"), Some(TIME - 6));
        assert!(DateFormat::new("YYYY").is_err() && DateFormat::new("'open").is_err());
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn no_pattern_time_or_text_causes_a_panic(pattern in "[yMdDEHhmsSazZX' :é-]{0,30}", millis: i64, text in "[0-9 :Zé+-]{0,40}") {
            if let Ok(format) = DateFormat::new(&pattern) {
                prop_assert!(format.format(millis).is_some());
                format.parse(&text);
            }
        }
    }
}
