//! `TimestampConverter` converts a time between text, a number since 1970, and Kafka Connect's three types for times.

use std::sync::Arc;

use crate::capture::derived::Part;
use crate::capture::transform::date_format::DateFormat;
use crate::capture::transform::kind::{KAFKA, Kind, NULL_DEFAULTS, Parsed, Transform};
use crate::capture::transform::options::{BadOption, Options};
use crate::capture::transform::recipe::Typed;
use crate::capture::transform::record::{Place, Record};
use crate::capture::transform::scalar::{Class, Scalar};
use crate::capture::typed::{Datum, Schema, time};

pub const KIND: Kind = Kind {
    name: "TimestampConverter",
    package: KAFKA,
    has_parts: true,
    options: &["field", "target.type", "format", "unix.precision", NULL_DEFAULTS],
    parse,
};

#[derive(Clone, Debug)]
struct TimestampConverter {
    part: Part,
    /// `None` converts the whole key or value.
    field: Option<String>,
    target: Target,
    format: Option<DateFormat>,
    /// The length of one unit of a number since 1970.
    unit_ns: i128,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Target {
    Text,
    Unix,
    Date,
    Time,
    Timestamp,
}

fn parse(options: &Options<'_>, part: Part) -> Parsed {
    let targets = [
        ("string", Target::Text),
        ("unix", Target::Unix),
        ("Date", Target::Date),
        ("Time", Target::Time),
        ("Timestamp", Target::Timestamp),
    ];
    options.require("target.type")?;
    let target = options.choose("target.type", &targets)?;
    let pattern =
        if target == Target::Text { Some(options.require("format")?) } else { options.get("format") };
    let format = pattern.map(DateFormat::new).transpose();
    let format =
        format.map_err(|why| BadOption::new("format", why, "Write it like yyyy-MM-dd'T'HH:mm:ss.SSSX."))?;
    let units =
        [("milliseconds", 1_000_000), ("seconds", 1_000_000_000), ("microseconds", 1000), ("nanoseconds", 1)];
    let unit_ns = options.choose("unix.precision", &units)?;
    Ok(Arc::new(TimestampConverter {
        part,
        field: options.get("field").map(str::to_owned),
        target,
        format,
        unit_ns,
    }))
}

impl TimestampConverter {
    fn convert(&self, from: Typed) -> Typed {
        let schema = match self.target {
            Target::Text => Schema::of("string"),
            Target::Unix => Schema::of("int64"),
            Target::Date => Schema::connect("int32", "Date"),
            Target::Time => Schema::connect("int32", "Time"),
            Target::Timestamp => Schema::connect("int64", "Timestamp"),
        };
        let schema = Schema { is_optional: from.schema.is_optional, ..schema };
        // Only a 64-bit integer counts as a number since 1970.
        let class = Some(Class::of(&from.schema))
            .filter(|class| *class != Class::Integer || from.schema.kind == "int64");
        let converter = self.clone();
        let conversion = move |datum: &Datum<'_>| {
            let millis = converter.to_millis(class.ok_or(NOT_A_TIME)?.read(datum)?)?;
            converter.to_target(millis).ok_or("is a time outside the calendar")
        };
        from.convert(self.field.as_deref(), schema, Box::new(conversion))
    }

    fn to_millis(&self, scalar: Scalar) -> Result<i64, &'static str> {
        match scalar {
            Scalar::Date { number, unit_ms } => Ok(number.saturating_mul(unit_ms)),
            Scalar::Integer(number) => Ok(saturate(i128::from(number) * self.unit_ns / 1_000_000)),
            Scalar::Text(text) => {
                let format = self.format.as_ref().ok_or("is text, and the transform has no `format`")?;
                format.parse(&text).ok_or("does not match the transform's `format`")
            }
            _ => Err(NOT_A_TIME),
        }
    }

    fn to_target(&self, millis: i64) -> Option<Datum<'static>> {
        const DAY_MS: i64 = 86_400_000;
        let logical = |number: i64, millis: i64| {
            Some(Datum::Logical(Box::new(Datum::number(number)), time::connect_text(millis)?.into()))
        };
        let days = millis.div_euclid(DAY_MS);
        match self.target {
            Target::Text => self.format.as_ref()?.format(millis).map(Datum::text),
            Target::Unix => Some(Datum::number(saturate(i128::from(millis) * 1_000_000 / self.unit_ns))),
            Target::Date => logical((days as i32).into(), days.checked_mul(DAY_MS)?),
            Target::Time => logical(millis.rem_euclid(DAY_MS), millis.rem_euclid(DAY_MS)),
            Target::Timestamp => logical(millis, millis),
        }
    }
}

const NOT_A_TIME: &str = "is not text, a 64-bit integer or one of Kafka Connect's times";

fn saturate(number: i128) -> i64 {
    number.clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

impl Transform for TimestampConverter {
    fn apply(&self, place: &Place<'_>, record: &mut Record<'_>) -> Result<(), String> {
        record.reshape_even_null(self.part, place, |whole| {
            let Some(wanted) = &self.field else { return Ok(self.convert(whole)) };
            let convert = |(name, field): (String, Typed)| {
                let field = if name == *wanted { self.convert(field) } else { field };
                (name, field)
            };
            Typed::record_like(&whole.schema, whole.fields()?.into_iter().map(convert).collect())
        })
    }
}
