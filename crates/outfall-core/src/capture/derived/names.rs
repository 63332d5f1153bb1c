//! Adjusts the names of schemas and fields. Avro allows only ASCII letters, digits and `_`, and no digit at the start.

/// Debezium's `schema.name.adjustment.mode` and `field.name.adjustment.mode`. These apply to every format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum NameAdjustment {
    #[default]
    None,
    /// An underscore replaces each illegal character, and precedes a leading digit.
    Avro,
    /// An escape such as `_u002d` replaces each illegal character, and each underscore.
    AvroUnicode,
}

impl NameAdjustment {
    /// The name of each mode in a connector file.
    pub const NAMES: [(&str, NameAdjustment); 3] = [
        ("none", NameAdjustment::None),
        ("avro", NameAdjustment::Avro),
        ("avro-unicode", NameAdjustment::AvroUnicode),
    ];

    pub fn field_name(self, name: &str) -> String {
        self.adjust(name, false)
    }

    /// The dots between the parts of a schema's name stay.
    pub fn schema_name(self, name: &str) -> String {
        self.adjust(name, true)
    }

    /// Java has two characters for each one outside the basic plane, and so gives it two replacements.
    fn adjust(self, name: &str, keeps_dots: bool) -> String {
        if self == NameAdjustment::None {
            return name.to_owned();
        }
        let mut adjusted = String::new();
        for (index, unit) in name.encode_utf16().enumerate() {
            let character = char::from_u32(unit.into()).unwrap_or_default();
            let may_follow = character.is_ascii_digit() || (keeps_dots && character == '.');
            match self {
                _ if character.is_ascii_alphabetic() || (index > 0 && may_follow) => adjusted.push(character),
                NameAdjustment::AvroUnicode if unit <= 0xff => adjusted += &format!("_u00{unit:x}"),
                NameAdjustment::AvroUnicode => adjusted += &format!("_u{unit:x}"),
                _ if character.is_ascii_digit() => adjusted.extend(['_', character]),
                _ => adjusted.push('_'),
            }
        }
        adjusted
    }
}

/// Returns a field's name, or one part of a schema's name, as Avro allows it. A legal name stays as it is.
pub fn legal_avro_name(name: &str) -> String {
    if name.is_empty() { "_".into() } else { NameAdjustment::Avro.field_name(name) }
}
