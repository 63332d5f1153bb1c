//! The keys that make a record differ from its row's columns: formats, types, expansion and envelope.

use std::sync::LazyLock;

use outfall_core::capture::typed::{Binary, Decimals, Times, Types};
use outfall_core::capture::{Expand, Format, OptionalColumn, RecordLayout};
use outfall_core::event::Identifier;

use super::section::{Field, Section};

/// In a fixed header it stands for a UUID that is new in each process.
pub const RUN_ID: &str = "{run}";

pub fn types(mut section: Section<'_>) -> Types {
    let types = Types {
        decimals: section.choose(
            "decimals",
            &[("precise", Decimals::Precise), ("double", Decimals::Double), ("string", Decimals::String)],
        ),
        times: section.choose(
            "times",
            &[
                ("adaptive", Times::Adaptive),
                ("adaptive-time-microseconds", Times::AdaptiveTimeMicroseconds),
                ("connect", Times::Connect),
                ("isostring", Times::IsoString),
                ("microseconds", Times::Microseconds),
                ("nanoseconds", Times::Nanoseconds),
            ],
        ),
        binary: section.choose(
            "binary",
            &[
                ("bytes", Binary::Bytes),
                ("base64", Binary::Base64),
                ("base64-url-safe", Binary::Base64UrlSafe),
                ("hex", Binary::Hex),
            ],
        ),
        intervals_as_text: section.choose("intervals", &[("numeric", false), ("string", true)]),
    };
    section.finish();
    types
}

pub fn layout(section: &mut Section<'_>, prefix: String, types: Types, required: bool) -> RecordLayout {
    let expand = section.get("expand").and_then(|field| expand(&field));
    let envelope = section.get("envelope").map(|field| envelope(&field, required)).unwrap_or_default();
    let is_structured = expand.is_some() || !envelope.is_empty();
    let payload = section.get("payload_format").and_then(|field| match field.choice(&Format::NAMES)? {
        Format::Raw if is_structured => {
            field.refuse("is \"raw\" beside `expand` or `envelope`", "Set it to \"json\".")
        }
        format => Some(format),
    });
    let json = Format::Json { has_schema: false, passes_bytes: false };
    RecordLayout {
        key: section.choose("key_format", &Format::NAMES),
        payload: payload.unwrap_or(if is_structured { json } else { Format::Raw }),
        headers: section.choose("header_format", &Format::NAMES),
        envelope_name: section.column("envelope_name"),
        envelope_version: section.column("envelope_version"),
        tombstone_on_empty: section.flag("tombstone_on_empty").unwrap_or(false),
        partition: section.column("partition"),
        timestamp: section.column("timestamp"),
        default_timestamp: section
            .choose("default_timestamp", &outfall_core::capture::DefaultTimestamp::NAMES),
        fixed_headers: fixed_headers(section),
        omits_position: section.flag("position") == Some(false),
        types,
        prefix,
        expand,
        envelope,
    }
}

pub fn fixed_headers(section: &mut Section<'_>) -> Vec<(String, String)> {
    static UUID: LazyLock<String> = LazyLock::new(|| {
        let digits = format!("{:032x}", fastrand::u128(..));
        format!(
            "{}-{}-4{}-8{}-{}",
            &digits[..8],
            &digits[8..12],
            &digits[13..16],
            &digits[17..20],
            &digits[20..]
        )
    });
    let fixed = |(name, field): (String, Field<'_>)| match field.scalar()? {
        _ if name.trim().is_empty()
            || name.contains('\0')
            || outfall_core::capture::header::ALL.contains(&name.trim()) =>
        {
            field.refuse("is not a header name that is free", "Choose another.")
        }
        value => Some((name.trim().to_owned(), value.replace(RUN_ID, &UUID))),
    };
    section.get("fixed_headers").iter().flat_map(Field::leaves).filter_map(fixed).collect()
}

fn expand(field: &Field<'_>) -> Option<Expand> {
    if !field.is_section() {
        return field.boolean()?.then(Expand::default);
    }
    let (mut section, choices) = (field.section()?, [("drop", false), ("keep", true)]);
    let expand = Expand {
        keeps_nulls: section.choose("nulls", &choices),
        keeps_empty_arrays: section.choose("empty_arrays", &choices),
    };
    section.finish();
    Some(expand)
}

fn envelope(field: &Field<'_>, required: bool) -> Vec<(String, OptionalColumn)> {
    let member = |(name, field): (String, Field<'_>)| match name.trim() {
        "" | "payload" => field.refuse("is not a name that is free in the envelope", "Choose another."),
        name => Some((name.to_owned(), OptionalColumn { name: Identifier::new(&field.text()?), required })),
    };
    field.leaves().into_iter().filter_map(member).collect()
}
