//! `InsertHeader` adds a header with a fixed value.

use std::sync::Arc;

use crate::capture::derived::Part;
use crate::capture::transform::kind::{KAFKA, Kind, Parsed, Transform};
use crate::capture::transform::options::Options;
use crate::capture::transform::record::{Place, Record};
use crate::capture::transform::scalar;
use crate::capture::typed::{Datum, Schema};
use crate::event::Header;

pub const KIND: Kind = Kind {
    name: "InsertHeader",
    package: KAFKA,
    has_parts: false,
    options: &["header", "value.literal"],
    parse,
};

#[derive(Debug)]
struct InsertHeader {
    name: String,
    datum: Datum<'static>,
    preamble: Vec<u8>,
}

fn parse(options: &Options<'_>, _: Part) -> Parsed {
    let name = options.require("header")?.to_owned();
    let literal = options.text("value.literal").map_or_else(|| options.require("value.literal"), Ok)?;
    let (kind, datum) = typed_literal(literal).unwrap_or(("string", Datum::text(literal)));
    Ok(Arc::new(InsertHeader { name, datum, preamble: Schema::of(kind).required().preamble() }))
}

/// Kafka Connect gives a literal the narrowest type that fits, and prints it afresh. So `1.0` and `01` both become `1`.
fn typed_literal(text: &str) -> Option<(&'static str, Datum<'static>)> {
    if let Ok(flag) = text.parse::<bool>() {
        return Some(("boolean", Datum::number(flag)));
    }
    let whole = text.split_once('.').filter(|(_, fraction)| fraction.bytes().all(|digit| digit == b'0'));
    if let Ok(number) = whole.map_or(text, |(whole, _)| whole).parse::<i64>() {
        let fits = |bits: u32| matches!(number >> (bits - 1), 0 | -1);
        let (_, kind) = [(8, "int8"), (16, "int16"), (32, "int32"), (64, "int64")]
            .into_iter()
            .find(|(bits, _)| fits(*bits))?;
        return Some((kind, Datum::number(number)));
    }
    let number = text.parse::<f32>().ok().filter(|number| number.is_finite() && text.contains('.'))?;
    Some(("float", scalar::float(number)))
}

impl Transform for InsertHeader {
    fn apply(&self, place: &Place<'_>, record: &mut Record<'_>) -> Result<(), String> {
        let value = place.header_format.encode_header(&self.datum, || &self.preamble);
        record.headers.push(Header { name: self.name.clone(), value });
        Ok(())
    }

    fn header_names(&self) -> &[String] {
        std::slice::from_ref(&self.name)
    }
}
