//! Converters as formats, and the modes of types.

use super::ConnectConfig;
use super::draft::Draft;
use super::keys::Keys;

/// The converters that a Connect worker can have as its defaults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Converter {
    String,
    Json,
    JsonWithSchema,
}

impl Converter {
    pub const NAMES: [(&str, Converter); 4] = [
        ("string", Converter::String),
        ("bytes", Converter::String),
        ("json", Converter::Json),
        ("json-with-schema", Converter::JsonWithSchema),
    ];

    pub fn parse(name: &str) -> Option<Converter> {
        let name = name.trim().replace('_', "-");
        Self::NAMES
            .iter()
            .find(|(known, _)| known.eq_ignore_ascii_case(&name))
            .map(|(_, converter)| *converter)
    }

    /// Which is also the name of its format.
    pub fn name(self) -> &'static str {
        Self::NAMES.iter().find(|(_, converter)| *converter == self).map_or("", |(name, _)| name)
    }

    /// Whether the config leaves the converter of its `key` or its `value` to the worker.
    pub fn is_inherited(config: &ConnectConfig, part: &str) -> bool {
        config.get(&format!("{part}.converter")).is_none_or(|class| class.trim().is_empty())
    }
}

pub fn write_types(keys: &mut Keys<'_>, draft: &mut Draft) {
    let modes: [(&str, &str, &[&str]); 4] = [
        ("decimals", "decimal.handling.mode", &["precise", "double", "string"]),
        (
            "times",
            "time.precision.mode",
            &[
                "adaptive",
                "adaptive_time_microseconds",
                "connect",
                "isostring",
                "microseconds",
                "nanoseconds",
            ],
        ),
        ("binary", "binary.handling.mode", &["bytes", "base64", "base64-url-safe", "hex"]),
        ("intervals", "interval.handling.mode", &["numeric", "string"]),
    ];
    if modes.iter().any(|(_, key, _)| keys.has(key)) {
        draft.section("[types]");
    }
    for (own, key, choices) in modes {
        if keys.has(key) {
            draft.text(own, &keys.choice(key, choices).replace('_', "-"), key);
        }
    }
}

pub fn write_formats(keys: &mut Keys<'_>, draft: &mut Draft) {
    let defaults = keys.environment.defaults;
    for (own, part, inherited) in [
        ("key_format", "key", defaults.key_converter),
        ("payload_format", "value", defaults.value_converter),
        ("header_format", "header", Some(Converter::String)),
    ] {
        let key = format!("{part}.converter");
        let format = format(keys, &key, true).unwrap_or_else(|| {
            for name in keys.below(&format!("{key}.")) {
                keys.get(&format!("{key}.{name}"));
                keys.warn(format!("the options below \"{key}\" have no effect, here as in Kafka Connect, since it is not set."));
            }
            inherited.unwrap_or_else(|| {
                keys.warn(format!("\"{key}\" is not set, so Outfall takes JSON with schemas. If the Connect workers have another, give --{part}-converter."));
                Converter::JsonWithSchema
            }).name().to_owned()
        });
        if format.ends_with("schema") {
            keys.choice("schema.name.adjustment.mode", &["none"]);
        }
        draft.text(own, &format, &key);
    }
}

/// `None`: it names no converter.
fn format(keys: &mut Keys<'_>, key: &str, may_delegate: bool) -> Option<String> {
    let class = keys.get(key)?;
    let (package, name) = class.rsplit_once('.').unwrap_or(("", &class));
    let is_kafkas = package.is_empty() || package.starts_with("org.apache.kafka.connect.");
    Some(match name.trim_end_matches("Converter") {
        "String" if is_kafkas => {
            let encoding = keys.spelling(&[format!("{key}.converter.encoding"), format!("{key}.encoding")]);
            keys.choice(&encoding, &["UTF-8", "UTF8"]);
            "string".into()
        }
        "SimpleHeader" | "ByteArray" if is_kafkas => "string".into(),
        "Json" if is_kafkas => {
            keys.choice(&format!("{key}.decimal.format"), &["BASE64"]);
            keys.flag(&format!("{key}.replace.null.with.default"), true);
            keys.get(&format!("{key}.schemas.cache.size"));
            if keys.flag(&format!("{key}.schemas.enable"), true) { "json-with-schema" } else { "json" }.into()
        }
        "BinaryData" | "ByteBuffer" | "ByteArray"
            if may_delegate && (is_kafkas || package == "io.debezium.converters") =>
        {
            let delegate = format(keys, &format!("{key}.delegate.converter.type"), false)
                .filter(|format| format != "string");
            delegate.map_or("string".into(), |json| format!("bytes-or-{json}"))
        }
        _ => {
            let fix = "Outfall has the String, JSON and byte-array converters. For Avro, Protobuf or JSON Schema, use a [[contract]] in a file of Outfall's own.";
            keys.refuse(key, "names a converter that Outfall does not have", fix);
            "string".into()
        }
    })
}
