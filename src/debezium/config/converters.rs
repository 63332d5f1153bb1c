//! Translates Kafka Connect's converters into formats, and Debezium's type modes into the `[types]` section.

use super::connect_config::ConnectConfig;
use super::older_spellings;
use super::option_reader::OptionReader;
use super::toml_builder::SectionBuilder;
use crate::config::Converter;

/// Each key of `[types]`, its option, and the values of that option that Outfall supports.
const TYPE_MODES: [(&str, &str, &[&str]); 4] = [
    ("decimals", "decimal.handling.mode", &["precise", "double", "string"]),
    (
        "times",
        "time.precision.mode",
        &["adaptive", "adaptive_time_microseconds", "connect", "isostring", "microseconds", "nanoseconds"],
    ),
    ("binary", "binary.handling.mode", &["bytes", "base64", "base64-url-safe", "hex"]),
    ("intervals", "interval.handling.mode", &["numeric", "string"]),
];

impl Converter {
    /// Returns whether a config leaves a converter to the worker. `part` is `key` or `value`.
    pub fn is_inherited(config: &ConnectConfig, part: &str) -> bool {
        config.get(&format!("{part}.converter")).is_none_or(|class| class.trim().is_empty())
    }
}

/// Returns the `[types]` section. It keeps Debezium's lossy forms, which the config's consumers already read.
pub fn types_section(reader: &mut OptionReader<'_>) -> SectionBuilder {
    let mut section = SectionBuilder::default();
    section.set("lossy", true, "connector.class");
    for (file_key, key, choices) in TYPE_MODES {
        if reader.is_set(key) {
            let mode = reader.choice(key, choices).replace('_', "-");
            section.set_literal(file_key, &mode, key);
        }
    }
    section
}

/// Writes `key_format`, `payload_format` and `header_format`.
pub fn write_formats(reader: &mut OptionReader<'_>, section: &mut SectionBuilder) {
    let defaults = reader.environment.defaults;
    for (file_key, part, worker_converter) in [
        ("key_format", "key", defaults.key_converter),
        ("payload_format", "value", defaults.value_converter),
        ("header_format", "header", Some(Converter::String)),
    ] {
        let key = format!("{part}.converter");
        let format = match read_format(reader, &key, Role::Outer) {
            Some(format) => format,
            None => inherited_converter(reader, part, worker_converter).name().to_owned(),
        };
        if format.ends_with("schema") {
            reader.allow_only("schema.name.adjustment.mode", &["none"]);
        }
        section.set_literal(file_key, &format, &key);
    }
}

/// Returns the converter for a `part` of the record for which the config names none.
fn inherited_converter(
    reader: &mut OptionReader<'_>,
    part: &str,
    worker_converter: Option<Converter>,
) -> Converter {
    let key = format!("{part}.converter");
    for name in reader.names_under(&format!("{key}.")) {
        reader.get(&format!("{key}.{name}"));
        reader.warn(&format!(
            "the options under \"{key}\" have no effect, because \"{key}\" is not set. Kafka Connect ignores them too."
        ));
    }
    worker_converter.unwrap_or_else(|| {
        reader.warn(&format!(
            "\"{key}\" is not set, so Outfall uses JSON with schemas. \
             If the Connect workers use another converter, give --{part}-converter."
        ));
        Converter::JsonWithSchema
    })
}

/// Debezium's `BinaryDataConverter` passes bytes through, and gives any other value to a delegate.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Outer,
    /// A delegate cannot have a delegate of its own.
    Delegate,
}

/// Returns the format of the converter class that the option `key` names, or `None` if it is not set.
fn read_format(reader: &mut OptionReader<'_>, key: &str, role: Role) -> Option<String> {
    let class = reader.get(key)?;
    let (package, name) = class.rsplit_once('.').unwrap_or(("", &class));
    let name = name.trim_end_matches("Converter");
    let is_from_kafka = package.is_empty() || package.starts_with("org.apache.kafka.connect.");
    let is_binary_data = (name == "BinaryData" || older_spellings::BINARY_DATA_CONVERTERS.contains(&name))
        && (is_from_kafka || package == "io.debezium.converters");
    let converter = match name {
        "String" if is_from_kafka => {
            let encoding_key =
                reader.first_set(&[format!("{key}.converter.encoding"), format!("{key}.encoding")]);
            reader.allow_only(&encoding_key, &["UTF-8", "UTF8"]);
            Converter::String
        }
        "SimpleHeader" | "ByteArray" if is_from_kafka => Converter::String,
        "Json" if is_from_kafka => read_json_converter(reader, key),
        _ if is_binary_data && role == Role::Outer => {
            match read_format(reader, &format!("{key}.delegate.converter.type"), Role::Delegate) {
                Some(json) if json != Converter::String.name() => return Some(format!("bytes-or-{json}")),
                _ => Converter::String,
            }
        }
        _ => {
            let fix = "Outfall has the String, JSON and byte-array converters. \
                       For Avro, Protobuf or JSON Schema, use a [[contract]] in a connector file.";
            reader.refuse(key, "names a converter that Outfall does not have", fix);
            Converter::String
        }
    };
    Some(converter.name().to_owned())
}

fn read_json_converter(reader: &mut OptionReader<'_>, key: &str) -> Converter {
    reader.allow_only(&format!("{key}.decimal.format"), &["BASE64"]);
    // These two options are checked, but have no effect.
    reader.flag(&format!("{key}.replace.null.with.default"));
    reader.get(&format!("{key}.schemas.cache.size"));
    let has_schemas = reader.flag(&format!("{key}.schemas.enable")).unwrap_or(true);
    if has_schemas { Converter::JsonWithSchema } else { Converter::Json }
}
