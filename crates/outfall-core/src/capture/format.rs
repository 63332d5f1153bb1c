//! The formats in which a key, a value or a header can be written.

use super::derived::Language;
use super::typed::{Datum, Notation, Schema};
use crate::event::Header;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    /// The text that Postgres prints.
    #[default]
    Raw,
    /// The typed value as text. In a key or a value, bytea is written as its bytes.
    String,
    /// The typed value as Kafka Connect's JSON converter writes it.
    Json {
        /// The value is wrapped as `{"schema":...,"payload":...}`.
        has_schema: bool,
        /// A bytea column is written as its bytes, and not as JSON.
        passes_bytes: bool,
    },
    /// The id of a derived schema, and then the typed value. A header cannot have this format.
    Registered { language: Language, passes_bytes: bool },
}

impl Format {
    /// The name of each format in a connector file.
    pub const NAMES: [(&str, Format); 10] = [
        ("raw", Format::Raw),
        ("string", Format::String),
        ("json", Format::Json { has_schema: false, passes_bytes: false }),
        ("json-with-schema", Format::Json { has_schema: true, passes_bytes: false }),
        ("bytes-or-json", Format::Json { has_schema: false, passes_bytes: true }),
        ("bytes-or-json-with-schema", Format::Json { has_schema: true, passes_bytes: true }),
        ("avro", Format::Registered { language: Language::Avro, passes_bytes: false }),
        ("json-schema", Format::Registered { language: Language::JsonSchema, passes_bytes: false }),
        ("bytes-or-avro", Format::Registered { language: Language::Avro, passes_bytes: true }),
        ("bytes-or-json-schema", Format::Registered { language: Language::JsonSchema, passes_bytes: true }),
    ];

    /// Whether each value must fit a schema, which it holds or names.
    pub fn has_schema(self) -> bool {
        self.has_preamble() || self.language().is_some()
    }

    /// Whether the schema's text precedes each value.
    pub fn has_preamble(self) -> bool {
        matches!(self, Format::Json { has_schema: true, .. })
    }

    /// The language of the format's schemas, if a registry keeps them.
    pub fn language(self) -> Option<Language> {
        match self {
            Format::Registered { language, .. } => Some(language),
            _ => None,
        }
    }

    pub fn passes_bytes(self) -> bool {
        matches!(
            self,
            Format::Json { passes_bytes: true, .. } | Format::Registered { passes_bytes: true, .. }
        )
    }

    /// The notation in which [`Format::write`] prints a typed value.
    pub fn notation(self) -> Notation {
        match self {
            Format::Raw | Format::String => Notation::String,
            Format::Registered { language: Language::Avro, .. } => Notation::Avro,
            Format::Json { .. } | Format::Registered { .. } => Notation::Json,
        }
    }

    /// Encodes the values of headers that are the same on every record.
    pub fn encode_fixed_headers(self, headers: &[(String, String)]) -> Vec<Header> {
        let encode = |(name, text): &(String, String)| {
            let value = self.encode_header(&Datum::text(text), || Schema::of("string").required().preamble());
            Header { name: name.clone(), value }
        };
        headers.iter().map(encode).collect()
    }

    /// Returns a header's value. Only the JSON formats have bytes for a null. For `preamble`, see [`Format::write`].
    pub fn encode_header<P: AsRef<[u8]>>(
        self,
        datum: &Datum<'_>,
        preamble: impl FnOnce() -> P,
    ) -> Option<Vec<u8>> {
        let mut value = Vec::new();
        match (self, datum) {
            (Format::Raw | Format::String, Datum::Null) => return None,
            (Format::Raw | Format::String, _) => datum.write_header(&mut value),
            _ => self.write(datum, preamble, &mut value),
        }
        Some(value)
    }

    /// Appends `datum` to `out`. `preamble` returns [`Schema::preamble`], and is called only if the format
    /// has one. A registered format is not written here, because it needs the schema's id.
    pub fn write<P: AsRef<[u8]>>(self, datum: &Datum<'_>, preamble: impl FnOnce() -> P, out: &mut Vec<u8>) {
        match (self, datum) {
            (Format::Raw | Format::String, Datum::Bytes(bytes)) => out.extend_from_slice(bytes),
            (Format::Raw | Format::String, _) => datum.write_string(out),
            (Format::Json { has_schema: false, .. } | Format::Registered { .. }, _) => datum.write_json(out),
            (Format::Json { has_schema: true, .. }, _) => {
                out.extend_from_slice(preamble().as_ref());
                datum.write_json(out);
                out.push(b'}');
            }
        }
    }
}
