//! Translates Kafka Connect's converters into formats, and Debezium's type modes into the `[types]` section.

use outfall_core::capture::derived::Language;

use super::connect_config::{ConnectConfig, PARTS};
use super::name_adjustment::{self, SectionKind};
use super::older_spellings;
use super::option_reader::OptionReader;
use super::registry::{ConverterOptions, RegistryConverter, apicurio, confluent};
use super::toml_builder::SectionBuilder;
use crate::config::{Converter, WorkerDefaults};

/// Each key of `[types]`, its option, and the values of that option that Outfall supports.
const TYPE_MODES: [(&str, &str, &[&str]); 5] = [
    ("decimals", "decimal.handling.mode", &["precise", "double", "string"]),
    (
        "times",
        "time.precision.mode",
        &["adaptive", "adaptive_time_microseconds", "connect", "isostring", "microseconds", "nanoseconds"],
    ),
    ("binary", "binary.handling.mode", &["bytes", "base64", "base64-url-safe", "hex"]),
    ("intervals", "interval.handling.mode", &["numeric", "string"]),
    ("hstore", "hstore.handling.mode", &["json", "map"]),
];

impl Converter {
    /// Returns whether a config leaves a converter to the worker. `part` is `key`, `value` or `header`.
    pub fn is_inherited(config: &ConnectConfig, part: &str) -> bool {
        config.get(&format!("{part}.converter")).is_none_or(|class| class.trim().is_empty())
    }
}

/// Returns the config with the converters that it inherits from the worker's properties, and any warnings.
///
/// A converter's options all come from one of the two, so a config cannot send the worker's password elsewhere.
pub fn inherit(config: &ConnectConfig, defaults: &WorkerDefaults) -> (ConnectConfig, Vec<String>) {
    let mut merged = config.clone();
    let mut warnings = Vec::new();
    for (part, flag) in PARTS.into_iter().zip([defaults.key_converter, defaults.value_converter, None]) {
        if flag.is_none() {
            let options =
                defaults.converter_options.iter().map(|(name, value)| (name.as_str(), value.expose()));
            warnings.extend(inherit_part(&mut merged, part, options));
        }
    }
    (merged, warnings)
}

/// Gives the config the worker's converter for one part of the records, unless it has its own. Returns a warning if
/// that replaces options of the config.
pub fn inherit_part<'a>(
    config: &mut ConnectConfig,
    part: &str,
    worker_options: impl Iterator<Item = (&'a str, &'a str)>,
) -> Option<String> {
    let key = format!("{part}.converter");
    let inherited = worker_options.filter(|(name, _)| name.starts_with(&key));
    let inherited =
        ConnectConfig::from_iter(inherited.map(|(name, value)| (name.to_owned(), value.to_owned())));
    if !Converter::is_inherited(config, part) || !inherited.contains_key(&key) {
        return None;
    }
    let had_options = config.keys().any(|name| name.starts_with(&format!("{key}.")));
    config.retain(|name, _| !name.starts_with(&key));
    config.extend(inherited);
    had_options.then(|| ignored_options_warning(&key))
}

fn ignored_options_warning(key: &str) -> String {
    format!(
        "the options under \"{key}\" have no effect, because \"{key}\" is not set. Kafka Connect ignores them too."
    )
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

/// The converter of one part of a record.
struct Chosen {
    /// The name of its format in a connector file.
    format: String,
    /// Set if a registry keeps its schemas.
    registered: Option<RegistryConverter>,
}

impl From<Converter> for Chosen {
    fn from(converter: Converter) -> Chosen {
        Chosen { format: converter.name().to_owned(), registered: None }
    }
}

pub struct Converters {
    key: Chosen,
    value: Chosen,
    header: Chosen,
}

impl Converters {
    pub fn read(reader: &mut OptionReader<'_>) -> Converters {
        let defaults = reader.environment.defaults;
        let mut read = |part, worker_converter| {
            read_converter(reader, &format!("{part}.converter"), part, Role::Outer)
                .unwrap_or_else(|| inherited_converter(reader, part, worker_converter).into())
        };
        Converters {
            key: read("key", defaults.key_converter),
            value: read("value", defaults.value_converter),
            header: read("header", Some(Converter::String)),
        }
    }

    fn registered(&self) -> impl Iterator<Item = &RegistryConverter> {
        self.key.registered.iter().chain(&self.value.registered)
    }

    /// Returns the `[registry]` section, if a converter needs one.
    pub fn registry_section(&self, reader: &mut OptionReader<'_>) -> Option<SectionBuilder> {
        if let (Some(key), Some(value)) = (&self.key.registered, &self.value.registered) {
            key.registry.require_same(&value.registry, reader);
        }
        Some(self.registered().next()?.registry.section())
    }

    /// Writes a source's formats, and the keys that shape and name its schemas.
    pub fn write_formats(
        &self,
        reader: &mut OptionReader<'_>,
        section: &mut SectionBuilder,
        kind: SectionKind,
    ) {
        section.set_literal("key_format", &self.key.format, "key.converter");
        section.set_literal("payload_format", &self.value.format, "value.converter");
        section.set_literal("header_format", &self.header.format, "header.converter");
        for (prefix, chosen) in [("key_", &self.key), ("", &self.value)] {
            if let Some(converter) = &chosen.registered {
                converter.write_schema_keys(section, prefix);
            }
        }
        let has_avro = [&self.key, &self.value].iter().any(|chosen| chosen.format.ends_with("avro"));
        let scrubbing = self.registered().find_map(|converter| converter.scrubbing_option.as_deref());
        name_adjustment::write(reader, section, kind, has_avro, scrubbing);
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
        reader.warn(&ignored_options_warning(&key));
    }
    worker_converter.unwrap_or_else(|| {
        reader.warn(&format!(
            "\"{key}\" is not set, so Outfall uses JSON with schemas. \
             If the Connect workers use another converter, give --{part}-converter or --connect-properties."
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

/// Returns the converter that the option `key` names, or `None` if it is not set.
fn read_converter(reader: &mut OptionReader<'_>, key: &str, part: &str, role: Role) -> Option<Chosen> {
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
            match read_converter(reader, &format!("{key}.delegate.converter.type"), part, Role::Delegate) {
                Some(delegate) if delegate.format != Converter::String.name() => {
                    return Some(Chosen { format: format!("bytes-or-{}", delegate.format), ..delegate });
                }
                _ => Converter::String,
            }
        }
        _ if part == "header" => {
            let fix = "For headers, Outfall has the String, JSON, byte-array and simple header converters.";
            reader.refuse(key, "names a converter that Outfall does not have", fix);
            Converter::String
        }
        _ => {
            let options = &mut ConverterOptions::new(reader, key);
            let (format, converter) = match (package, name) {
                ("io.confluent.connect.avro", "Avro") => {
                    ("avro", confluent::read(options, part, Language::Avro))
                }
                ("io.confluent.connect.json", "JsonSchema") => {
                    ("json-schema", confluent::read(options, part, Language::JsonSchema))
                }
                ("io.apicurio.registry.utils.converter", "Avro") => {
                    ("avro", apicurio::read(options, role == Role::Delegate))
                }
                _ => {
                    let fix = "Outfall has the String, JSON and byte-array converters, and by their full class names \
                               Confluent's for Avro and JSON Schema and Apicurio's for Avro. \
                               For Protobuf, use a [[contract]] in a connector file.";
                    reader.refuse(key, "names a converter that Outfall does not have", fix);
                    return Some(Converter::String.into());
                }
            };
            options.warn_of_unknown();
            return Some(Chosen { format: format.to_owned(), registered: Some(converter) });
        }
    };
    Some(converter.into())
}

fn read_json_converter(reader: &mut OptionReader<'_>, key: &str) -> Converter {
    reader.allow_only(&format!("{key}.decimal.format"), &["BASE64"]);
    // These two options are checked, but have no effect.
    reader.flag(&format!("{key}.replace.null.with.default"));
    reader.get(&format!("{key}.schemas.cache.size"));
    let has_schemas = reader.flag(&format!("{key}.schemas.enable")).unwrap_or(true);
    if has_schemas { Converter::JsonWithSchema } else { Converter::Json }
}
