//! Reads `[types]`, and the keys that make a record differ from its row's columns: formats, JSON expansion,
//! the envelope and fixed headers.

use std::sync::LazyLock;

use outfall_core::capture::derived::{Language, NameAdjustment, SchemaSettings, SubjectStrategy};
use outfall_core::capture::typed::{Binary, Decimals, Times, Types};
use outfall_core::capture::{DefaultTimestamp, Expand, Format, OptionalColumn, RecordLayout, header};
use outfall_core::event::Identifier;

use crate::config::section::{Field, Section};

/// In the value of a fixed header, this text is replaced with a UUID that is new in each process.
pub const RUN_ID_PLACEHOLDER: &str = "{run}";

static RUN_ID: LazyLock<String> = LazyLock::new(|| {
    uuid::Builder::from_random_bytes(fastrand::u128(..).to_be_bytes()).into_uuid().to_string()
});

/// JSON without a schema, which is the default format of a value that has several fields.
pub const PLAIN_JSON: Format = Format::Json { has_schema: false, passes_bytes: false };

pub fn read_types(mut section: Section<'_>) -> Types {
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
        hstore_as_map: section.choose("hstore", &[("json", false), ("map", true)]),
        is_lossy: section.flag("lossy").unwrap_or(false),
    };
    section.finish();
    types
}

/// Reads the format keys of an outbox. `columns_must_exist` applies to the columns in `envelope`.
pub fn read_layout(
    section: &mut Section<'_>,
    schema_prefix: String,
    types: Types,
    columns_must_exist: bool,
) -> RecordLayout {
    let expand = section.get("expand").and_then(|field| read_expand(&field));
    let envelope =
        section.get("envelope").map(|field| read_envelope(&field, columns_must_exist)).unwrap_or_default();
    let is_structured = expand.is_some() || !envelope.is_empty();
    let payload = section.get("payload_format").and_then(|field| match field.choice(&Format::NAMES)? {
        Format::Raw if is_structured => field
            .refuse("is \"raw\", which cannot be used with `expand` or `envelope`", "Set it to \"json\"."),
        format => Some(format),
    });
    let key = section.choose("key_format", &Format::NAMES);
    let payload = payload.unwrap_or(if is_structured { PLAIN_JSON } else { Format::Raw });
    RecordLayout {
        key,
        payload,
        headers: read_header_format(section),
        schemas: read_schema_settings(section, key, payload),
        envelope_name: section.column("envelope_name"),
        envelope_version: section.column("envelope_version"),
        tombstone_on_empty: section.flag("tombstone_on_empty").unwrap_or(false),
        partition: section.column("partition"),
        timestamp: section.column("timestamp"),
        default_timestamp: section.choose("default_timestamp", &DefaultTimestamp::NAMES),
        fixed_headers: read_fixed_headers(section),
        omits_position: section.flag("position") == Some(false),
        types,
        prefix: schema_prefix,
        expand,
        envelope,
    }
}

pub fn read_header_format(section: &mut Section<'_>) -> Format {
    let choices = Vec::from_iter(Format::NAMES.into_iter().filter(|(_, format)| format.language().is_none()));
    section.choose("header_format", &choices)
}

/// Reads the keys that name a source's schemas and their subjects.
pub fn read_schema_settings(section: &mut Section<'_>, key: Format, value: Format) -> SchemaSettings {
    let mut read_is_plain = |name, format: Format| {
        let field = section.get(name)?;
        if format.language() != Some(Language::Avro) {
            return field.refuse("has no effect on a format other than Avro", "Remove it.");
        }
        Some(!field.boolean()?)
    };
    let has_plain_key_schema = read_is_plain("key_connect_properties", key).unwrap_or(false);
    let has_plain_value_schema = read_is_plain("connect_properties", value).unwrap_or(false);
    let mut read_subject = |name, format: Format, format_key: &str| {
        let field = section.get(name)?;
        if format.language().is_none() {
            let cause =
                format!("has no effect, because no registry keeps the schemas of this `{format_key}`");
            return field.refuse(&cause, &format!("Remove it, or set `{format_key} = \"avro\"`."));
        }
        field.choice(&SubjectStrategy::NAMES)
    };
    SchemaSettings {
        key_subject: read_subject("key_subject", key, "key_format").unwrap_or_default(),
        value_subject: read_subject("subject", value, "payload_format").unwrap_or_default(),
        schema_names: section.choose("schema_names", &NameAdjustment::NAMES),
        field_names: NameAdjustment::None,
        has_plain_key_schema,
        has_plain_value_schema,
        requires_records: false,
    }
}

/// Reads `fixed_headers`, and returns each header's name and value.
pub fn read_fixed_headers(section: &mut Section<'_>) -> Vec<(String, String)> {
    let mut headers = Vec::new();
    for (name, field) in section.get("fixed_headers").iter().flat_map(Field::leaves) {
        let Some(value) = field.scalar() else { continue };
        let name = name.trim();
        if name.is_empty() || name.contains('\0') || header::ALL.contains(&name) {
            field.report("is not an available header name", "Choose another.");
        } else {
            headers.push((name.to_owned(), value.replace(RUN_ID_PLACEHOLDER, &RUN_ID)));
        }
    }
    headers
}

/// Reads `expand`, which is a boolean or a table of settings.
fn read_expand(field: &Field<'_>) -> Option<Expand> {
    if !field.is_section() {
        return field.boolean()?.then(Expand::default);
    }
    let mut section = field.section()?;
    let choices = [("drop", false), ("keep", true)];
    let expand = Expand {
        keeps_nulls: section.choose("nulls", &choices),
        keeps_empty_arrays: section.choose("empty_arrays", &choices),
    };
    section.finish();
    Some(expand)
}

/// Reads `envelope`, and returns the name and the column of each field that goes beside the payload.
fn read_envelope(envelope: &Field<'_>, columns_must_exist: bool) -> Vec<(String, OptionalColumn)> {
    let mut members = Vec::new();
    for (name, field) in envelope.leaves() {
        let name = name.trim();
        if name.is_empty() || name == "payload" {
            field.report("is not an available name in the envelope", "Choose another.");
        } else if let Some(column) = field.text() {
            let column = OptionalColumn { name: Identifier::new(&column), required: columns_must_exist };
            members.push((name.to_owned(), column));
        }
    }
    members
}
