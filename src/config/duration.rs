//! Lengths of time, as people write them in connector files and in flags.

use std::time::Duration;

/// Parses text such as `7d`, `1h 30m` or `90 seconds`.
///
/// A day is 24 hours. Months and years are not accepted, because their length varies.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let span: jiff::Span = text.trim().to_lowercase().parse().ok()?;
    let signed = span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?;
    signed.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_of_time_are_read_as_people_write_them() {
        let cases = [
            ("7d", Some(604_800)),
            (" 1H 30m", Some(5400)),
            ("2 weeks", Some(1_209_600)),
            ("0s", Some(0)),
            ("7", None),
            ("1mo", None),
            ("-1d", None),
        ];
        for (text, seconds) in cases {
            assert_eq!(parse_duration(text).map(|time| time.as_secs()), seconds, "{text}");
        }
    }
}
