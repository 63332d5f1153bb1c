//! The ways in which a record names its schema. Confluent has one, and Apicurio's serializers have several more.

use std::borrow::Cow;

use super::subject::Part;
use crate::event::EventWriter;

/// Which of a schema's numbers is its id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IdKind {
    /// The id in Confluent's API.
    #[default]
    Confluent,
    /// Apicurio's number for the schema's text.
    ApicurioContent,
    /// Apicurio's number for one version of one subject.
    ApicurioGlobal,
}

impl IdKind {
    /// The name of each kind in a connector file.
    pub const NAMES: [(&str, IdKind); 3] = [
        ("confluent", IdKind::Confluent),
        ("apicurio-content", IdKind::ApicurioContent),
        ("apicurio-global", IdKind::ApicurioGlobal),
    ];

    /// The name of the header in which Apicurio puts an id of this kind.
    pub fn header(self, part: Part) -> &'static str {
        match (self, part) {
            (IdKind::ApicurioGlobal, Part::Key) => "apicurio.key.globalId",
            (IdKind::ApicurioGlobal, Part::Value) => "apicurio.value.globalId",
            (_, Part::Key) => "apicurio.key.contentId",
            (_, Part::Value) => "apicurio.value.contentId",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IdPlace {
    /// A zero and four bytes precede the key or the value.
    #[default]
    Prefix,
    /// A zero and eight bytes precede it.
    LongPrefix,
    /// A header has the eight bytes, and nothing precedes the key or the value.
    Header,
}

impl IdPlace {
    /// The name of each place in a connector file.
    pub const NAMES: [(&str, IdPlace); 3] =
        [("prefix", IdPlace::Prefix), ("long-prefix", IdPlace::LongPrefix), ("header", IdPlace::Header)];
}

/// The default is Confluent's wire format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IdForm {
    pub kind: IdKind,
    pub place: IdPlace,
}

impl IdForm {
    /// Splits a key or a value into its schema's id and its data. `header` looks up a header of the same record.
    /// Returns `None` if the record does not name a schema in this form.
    pub fn read<'a, 'h>(
        self,
        part: Part,
        bytes: &'a [u8],
        header: impl FnOnce(&str) -> Option<&'h [u8]>,
    ) -> Option<(u32, &'a [u8])> {
        let narrow = |id: &[u8; 8]| u32::try_from(u64::from_be_bytes(*id)).ok();
        match self.place {
            IdPlace::Prefix => {
                let (id, data) = bytes.strip_prefix(&[0])?.split_first_chunk()?;
                Some((u32::from_be_bytes(*id), data))
            }
            IdPlace::LongPrefix => {
                let (id, data) = bytes.strip_prefix(&[0])?.split_first_chunk()?;
                Some((narrow(id)?, data))
            }
            IdPlace::Header => Some((narrow(header(self.kind.header(part))?.try_into().ok()?)?, bytes)),
        }
    }

    /// Like [`IdForm::read`], but returns the two together in Confluent's wire format, which is what decoders take.
    pub fn to_wire_format<'a, 'h>(
        self,
        part: Part,
        bytes: &'a [u8],
        header: impl FnOnce(&str) -> Option<&'h [u8]>,
    ) -> Option<Cow<'a, [u8]>> {
        let (id, data) = self.read(part, bytes, header)?;
        if self.place == IdPlace::Prefix {
            return Some(bytes.into());
        }
        let mut converted = Vec::new();
        write_schema_id(id, &mut converted);
        converted.extend_from_slice(data);
        Some(converted.into())
    }

    /// Returns the data of a key or a value that Outfall has written.
    pub fn without_prefix(self, bytes: &[u8]) -> Option<&[u8]> {
        match self.place {
            IdPlace::Prefix => bytes.get(5..),
            IdPlace::LongPrefix => bytes.get(9..),
            IdPlace::Header => Some(bytes),
        }
    }
}

/// A schema's id, and how records carry it.
#[derive(Clone, Copy, Debug)]
pub struct SchemaId {
    pub number: u32,
    pub form: IdForm,
}

impl SchemaId {
    /// Appends what precedes the data of a key or a value.
    pub fn write_prefix(self, out: &mut Vec<u8>) {
        match self.form.place {
            IdPlace::Prefix => write_schema_id(self.number, out),
            IdPlace::LongPrefix => {
                out.push(0);
                out.extend_from_slice(&u64::from(self.number).to_be_bytes());
            }
            IdPlace::Header => {}
        }
    }

    /// Kafka Connect converts the key and the value last, so these follow all other headers.
    pub fn write_headers(self, part: Part, event: &mut EventWriter<'_>) {
        if self.form.place == IdPlace::Header {
            let encoding =
                if part == Part::Key { "apicurio.key.encoding" } else { "apicurio.value.encoding" };
            event.header(self.form.kind.header(part), &u64::from(self.number).to_be_bytes());
            event.header(encoding, b"BINARY");
        }
    }
}

/// Appends the start of Confluent's wire format: a zero, and the schema's id.
pub fn write_schema_id(id: u32, out: &mut Vec<u8>) {
    out.push(0);
    out.extend_from_slice(&id.to_be_bytes());
}
