//! Reads a JSON payload one level at a time. Numbers are kept as text, so they are never rounded.

use std::borrow::Cow;
use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::text::{closest_match, quoted};

/// The deepest nesting of arrays and objects that a payload may have.
pub const MAX_DEPTH: usize = 64;
pub const MAX_BYTES: usize = 32 << 20;
/// The most digits that are processed for one decimal number.
pub const MAX_DIGITS: usize = 1000;

/// Why a payload is invalid. It never includes a value from the payload.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    /// A JSON pointer to the invalid value. It is empty for the payload as a whole.
    pub path: String,
    /// The rest of a sentence whose subject is the path, such as "must be a string".
    pub rule: String,
}

/// Text that is known to be one JSON value.
#[derive(Clone, Copy)]
pub struct Json<'a>(&'a str);

/// An object's members in their original order, including any with a repeated name.
pub type Members<'a> = Vec<(Cow<'a, str>, Json<'a>)>;

/// A number's exact value: `digits` times ten to the power of `exponent`.
pub struct Decimal {
    pub is_negative: bool,
    /// The values 0 to 9, without leading or trailing zeros. Empty for the number zero.
    digits: Vec<u8>,
    exponent: i64,
}

impl Violation {
    pub fn new(rule: impl Into<String>) -> Violation {
        Violation { path: String::new(), rule: rule.into() }
    }

    pub fn must_be(expected: &str) -> Violation {
        Violation::new(format!("must be {expected}"))
    }

    pub fn missing(name: &str) -> Violation {
        Violation::new("is missing").within(name)
    }

    /// A member that the schema does not have. This is an error, because ignoring the member would silently
    /// lose data.
    pub fn unknown<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Violation {
        let hint = closest_match(name, known).map(|near| format!(", which has {}", quoted(near)));
        Violation::new(format!("is not in the schema{}", hint.unwrap_or_default())).within(name)
    }

    /// Puts `step`, a member name or an array index, at the front of the path.
    pub fn within(mut self, step: impl fmt::Display) -> Violation {
        self.path = format!("/{}{}", escape_pointer_step(&step.to_string()), self.path);
        self
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.path.is_empty() {
            write!(f, "the payload {}", self.rule)
        } else {
            write!(f, "{} {}", quoted(&self.path), self.rule)
        }
    }
}

/// Escapes a member name for use as one step of a JSON pointer.
pub fn escape_pointer_step(name: &str) -> String {
    name.replace('~', "~0").replace('/', "~1")
}

/// Describes a syntax error by its location only, because serde's message can quote the payload.
pub fn not_json(error: &serde_json::Error) -> Violation {
    Violation::new(format!(
        "is not JSON that can be read, from line {}, column {}",
        error.line(),
        error.column()
    ))
}

/// Rejects text that is too large or too deeply nested. Call this before giving the text to a parser.
pub fn check_limits(text: &[u8]) -> Result<(), Violation> {
    if text.len() > MAX_BYTES {
        return Err(Violation::new("is larger than 32 MiB"));
    }
    // Most payloads have too few opening brackets to exceed the depth limit.
    if memchr::memchr2_iter(b'{', b'[', text).nth(MAX_DEPTH).is_none() {
        return Ok(());
    }
    let mut depth = 0;
    let mut in_string = false;
    let mut bytes = text.iter();
    while let Some(byte) = bytes.next() {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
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

    /// Reads a string, and resolves its escapes.
    pub fn text(self) -> Result<Cow<'a, str>, Violation> {
        match self.0.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
            None => Err(Violation::must_be("a string")),
            Some(plain) if !plain.contains('\\') => Ok(plain.into()),
            Some(_) => serde_json::from_str::<String>(self.0)
                .map(Cow::from)
                .map_err(|_| Violation::must_be("valid Unicode")),
        }
    }

    /// Reads bytes from a string. The string is base64, or `\x` followed by hex as Postgres prints bytea.
    pub fn bytes(self) -> Result<Vec<u8>, Violation> {
        let decode = |text: Cow<'_, str>| {
            if let Some(digits) = text.strip_prefix("\\x") {
                return hex::decode(digits).ok();
            }
            let unpadded = text.trim_end_matches('=');
            STANDARD_NO_PAD.decode(unpadded).or_else(|_| URL_SAFE_NO_PAD.decode(unpadded)).ok()
        };
        self.text()
            .ok()
            .and_then(decode)
            .ok_or_else(|| Violation::must_be("bytes, in base64 or as \\x and hex"))
    }

    /// Reads a number. The number may be inside a string, which is how JavaScript programs keep it exact.
    pub fn decimal(self) -> Option<Decimal> {
        Decimal::parse(self.0.trim_matches('"'))
    }

    /// Reads an integer in any exact notation, such as `100`, `1e2` or `"100.0"`. `expected` completes the
    /// error "must be ...".
    pub fn integer<T: TryFrom<i128>>(self, expected: &str) -> Result<T, Violation> {
        let number = self.0.parse().ok().or_else(|| self.decimal()?.to_i128());
        number.and_then(|number| number.try_into().ok()).ok_or_else(|| Violation::must_be(expected))
    }

    /// Reads a floating-point number that `T` can hold without visible rounding.
    ///
    /// JSON has no NaN or infinities, so these are accepted as the strings that Postgres writes for them.
    pub fn float<T: std::str::FromStr + fmt::LowerExp>(self) -> Result<T, Violation> {
        let number = match self.0 {
            "\"NaN\"" | "\"Infinity\"" | "\"-Infinity\"" => self.0.trim_matches('"').parse().ok(),
            text => text.parse().ok().filter(|number| prints_as(number, self.0)),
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

/// Whether `number` has the value of `text` when it is printed, either in its shortest form or with as many
/// digits as `text` has.
fn prints_as(number: &impl fmt::LowerExp, text: &str) -> bool {
    let Some(given) = Decimal::parse(text) else { return false };
    let precision = given.digits.len().clamp(1, MAX_DIGITS) - 1;
    let is_same = |printed: String| {
        Decimal::parse(&printed).is_some_and(|printed| {
            printed.digits == given.digits
                && (printed.exponent == given.exponent || printed.digits.is_empty())
        })
    };
    is_same(format!("{number:e}")) || is_same(format!("{number:.precision$e}"))
}

impl<'de> Deserialize<'de> for Json<'de> {
    fn deserialize<D: Deserializer<'de>>(reader: D) -> Result<Json<'de>, D::Error> {
        <&RawValue>::deserialize(reader).map(|raw| Json(raw.get()))
    }
}

struct MembersVisitor;

/// A member name, which is borrowed from the payload unless it has escapes.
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
        let is_negative = text.starts_with('-');
        let text = text.strip_prefix('-').unwrap_or(text);
        let (number, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let characters = whole.bytes().chain(fraction.bytes());
        if whole.is_empty() || !characters.clone().all(|digit| digit.is_ascii_digit()) {
            return None;
        }
        let mut digits: Vec<_> =
            characters.map(|digit| digit - b'0').skip_while(|digit| *digit == 0).collect();
        let mut exponent = i64::from(exponent.parse::<i32>().ok()?) - fraction.len() as i64;
        while digits.pop_if(|digit| *digit == 0).is_some() {
            exponent += 1;
        }
        Some(Decimal { is_negative, digits, exponent })
    }

    /// Returns `None` if the number has a fraction or is out of range.
    fn to_i128(&self) -> Option<i128> {
        let mut magnitude = 0i128;
        for digit in self.scaled(0)? {
            magnitude = magnitude.checked_mul(10)?.checked_add(digit.into())?;
        }
        Some(if self.is_negative { -magnitude } else { magnitude })
    }

    /// Returns the digits of the number times ten to the power of `scale`, or `None` if that is not an
    /// integer. At most [`MAX_DIGITS`] zeros are appended.
    pub fn scaled(&self, scale: u32) -> Option<impl Iterator<Item = u8> + Clone> {
        let zeros = if self.digits.is_empty() {
            0
        } else {
            usize::try_from(self.exponent + i64::from(scale)).ok()?
        };
        Some(self.digits.iter().copied().chain(std::iter::repeat_n(0, zeros.min(MAX_DIGITS))))
    }
}
