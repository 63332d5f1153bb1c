//! A JSON payload, read one level at a time. Numbers stay the text that they were, so none is ever rounded.

use std::borrow::Cow;
use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::text::{nearest, quoted};

pub const MAX_DEPTH: usize = 64;
pub const MAX_BYTES: usize = 32 << 20;
pub const MAX_DIGITS: usize = 1000;

/// Why a payload does not fit. It names no value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    /// A JSON pointer. Empty: the payload as a whole.
    pub path: String,
    /// Completes the path.
    pub rule: String,
}

/// Text that is known to be one JSON value.
#[derive(Clone, Copy)]
pub struct Json<'a>(&'a str);

pub type Members<'a> = Vec<(Cow<'a, str>, Json<'a>)>;

/// A number's exact value: its digits, with no zero at either end, times ten to the exponent.
pub struct Decimal {
    pub is_negative: bool,
    digits: Vec<u8>,
    exponent: i64,
}

impl Violation {
    pub fn new(rule: impl Into<String>) -> Violation {
        Violation { path: String::new(), rule: rule.into() }
    }

    pub fn must_be(what: &str) -> Violation {
        Violation::new(format!("must be {what}"))
    }

    pub fn missing(name: &str) -> Violation {
        Violation::new("is missing").within(name)
    }

    /// Leaving it out would lose it without a word.
    pub fn unknown<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Violation {
        let hint = nearest(name, known).map(|near| format!(", which has {}", quoted(near)));
        Violation::new(format!("is not in the schema{}", hint.unwrap_or_default())).within(name)
    }

    pub fn within(mut self, step: impl fmt::Display) -> Violation {
        self.path = format!("/{}{}", escape(&step.to_string()), self.path);
        self
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {}",
            if self.path.is_empty() { "the payload".into() } else { quoted(&self.path) },
            self.rule
        )
    }
}

/// One step of a JSON pointer.
pub fn escape(name: &str) -> String {
    name.replace('~', "~0").replace('/', "~1")
}

pub fn not_json(error: &serde_json::Error) -> Violation {
    Violation::new(format!(
        "is not JSON that can be read, from line {}, column {}",
        error.line(),
        error.column()
    ))
}

/// Refuses what is too large or too deep, in one pass and before any parser sees it.
pub fn check_limits(text: &[u8]) -> Result<(), Violation> {
    if text.len() > MAX_BYTES {
        return Err(Violation::new("is larger than 32 MiB"));
    } else if memchr::memchr2_iter(b'{', b'[', text).nth(MAX_DEPTH).is_none() {
        return Ok(());
    }
    let (mut depth, mut is_quoted, mut bytes) = (0, false, text.iter());
    while let Some(byte) = bytes.next() {
        match (byte, is_quoted) {
            (b'"', _) => is_quoted = !is_quoted,
            (b'\\', true) => drop(bytes.next()),
            (b'{' | b'[', false) if depth == MAX_DEPTH => {
                return Err(Violation::new(format!("nests deeper than {MAX_DEPTH} levels")));
            }
            (b'{' | b'[', false) => depth += 1,
            (b'}' | b']', false) => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    Ok(())
}

impl<'a> Json<'a> {
    pub const NULL: Json<'static> = Json("null");

    pub fn parse(text: &'a [u8]) -> Result<Json<'a>, Violation> {
        check_limits(text)?;
        serde_json::from_slice(text).map_err(|error| not_json(&error))
    }

    pub fn raw(self) -> &'a str {
        self.0
    }

    pub fn is_null(self) -> bool {
        self.0 == "null"
    }

    pub fn boolean(self) -> Result<bool, Violation> {
        self.0.parse().map_err(|_| Violation::must_be("true or false"))
    }

    pub fn is_text(self) -> bool {
        self.0.starts_with('"')
    }

    pub fn is_number(self) -> bool {
        self.0.starts_with(|c: char| c == '-' || c.is_ascii_digit())
    }

    pub fn text(self) -> Result<Cow<'a, str>, Violation> {
        match self.0.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
            None => Err(Violation::must_be("a string")),
            Some(plain) if !plain.contains('\\') => Ok(plain.into()),
            Some(_) => serde_json::from_str::<String>(self.0)
                .map(Cow::from)
                .map_err(|_| Violation::must_be("valid Unicode")),
        }
    }

    /// From base64, or from the `\x` and hex that Postgres makes of bytea.
    pub fn bytes(self) -> Result<Vec<u8>, Violation> {
        let bytes =
            self.text().ok().and_then(|text| match (text.strip_prefix("\\x"), text.trim_end_matches('=')) {
                (Some(digits), _) => hex::decode(digits).ok(),
                (None, bare) => STANDARD_NO_PAD.decode(bare).or_else(|_| URL_SAFE_NO_PAD.decode(bare)).ok(),
            });
        bytes.ok_or_else(|| Violation::must_be("bytes, in base64 or as \\x and hex"))
    }

    /// A number, or one in a string, which is how JavaScript keeps it exact.
    pub fn decimal(self) -> Option<Decimal> {
        Decimal::parse(self.0.trim_matches('"'))
    }

    pub fn integer<T: TryFrom<i128>>(self, what: &str) -> Result<T, Violation> {
        let exact = || {
            let number = self.decimal()?;
            let size = number
                .scaled(0)?
                .try_fold(0i128, |sum, digit| sum.checked_mul(10)?.checked_add(digit.into()))?;
            Some(if number.is_negative { -size } else { size })
        };
        self.0
            .parse()
            .ok()
            .or_else(exact)
            .and_then(|number| number.try_into().ok())
            .ok_or_else(|| Violation::must_be(what))
    }

    /// It must read back as it is written, in the shortest form or to as many digits as it has.
    /// The three that JSON lacks are strings, as Postgres writes them.
    pub fn float<T: std::str::FromStr + fmt::LowerExp>(self) -> Result<T, Violation> {
        let same = |number: &T| {
            let (given, back) = (Decimal::parse(self.0)?, Decimal::parse(&format!("{number:e}"))?);
            let in_full =
                Decimal::parse(&format!("{number:.*e}", given.digits.len().clamp(1, MAX_DIGITS) - 1))?;
            [back, in_full].into_iter().find(|it| {
                it.digits == given.digits && (it.exponent == given.exponent || it.digits.is_empty())
            })
        };
        let number = match self.0 {
            "\"NaN\"" | "\"Infinity\"" | "\"-Infinity\"" => self.0.trim_matches('"').parse().ok(),
            text => text.parse().ok().filter(|number| same(number).is_some()),
        };
        number.ok_or_else(|| Violation::must_be("a number that its floating point holds without rounding"))
    }

    pub fn items(self) -> Result<Vec<Json<'a>>, Violation> {
        serde_json::from_str(self.0).map_err(|_| Violation::must_be("an array"))
    }

    pub fn members(self) -> Result<Members<'a>, Violation> {
        let mut reader = serde_json::Deserializer::from_str(self.0);
        reader.deserialize_map(MembersVisitor).map_err(|_| Violation::must_be("an object"))
    }
}

impl<'de> Deserialize<'de> for Json<'de> {
    fn deserialize<D: Deserializer<'de>>(reader: D) -> Result<Json<'de>, D::Error> {
        <&RawValue>::deserialize(reader).map(|raw| Json(raw.get()))
    }
}

struct MembersVisitor;

#[derive(serde::Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de> Visitor<'de> for MembersVisitor {
    type Value = Members<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Members<'de>, A::Error> {
        let mut members = Vec::with_capacity(8);
        while let Some((Name(name), value)) = map.next_entry()? {
            members.push((name, value));
        }
        Ok(members)
    }
}

impl Decimal {
    fn parse(text: &str) -> Option<Decimal> {
        let (is_negative, text) = text.strip_prefix('-').map_or((false, text), |rest| (true, rest));
        let (number, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let all = whole.bytes().chain(fraction.bytes());
        if whole.is_empty() || !all.clone().all(|digit| digit.is_ascii_digit()) {
            return None;
        }
        let mut digits: Vec<_> = all.map(|digit| digit - b'0').skip_while(|digit| *digit == 0).collect();
        let mut exponent = i64::from(exponent.parse::<i32>().ok()?) - fraction.len() as i64;
        while digits.pop_if(|digit| *digit == 0).is_some() {
            exponent += 1;
        }
        Some(Decimal { is_negative, digits, exponent })
    }

    /// The digits of the number times ten to the `scale`. `None`: that is no whole number.
    pub fn scaled(&self, scale: u32) -> Option<impl Iterator<Item = u8> + Clone> {
        let zeros = if self.digits.is_empty() {
            0
        } else {
            usize::try_from(self.exponent + i64::from(scale)).ok()?
        };
        Some(self.digits.iter().copied().chain(std::iter::repeat_n(0, zeros.min(MAX_DIGITS))))
    }
}
