//! Avro: parses schemas, and converts directly between JSON text and Avro's binary encoding.
//!
//! This does not use the apache-avro crate. That crate drops the `x-unit` of a primitive or a decimal, ignores
//! an invalid decimal type instead of refusing it, and builds a tree of values for each datum. The encoding is
//! tested against Apache's Python library.
//!
//! - `types` holds a parsed schema, in the form that the encoder and the decoder use.
//! - `parse` builds that form and the model, and `logical_type` helps it with `logicalType` attributes.
//! - `encode` converts JSON to Avro, and `time` helps it with dates and times.
//! - `decode` converts Avro to JSON.

mod decode;
mod encode;
mod logical_type;
mod parse;
mod time;
mod types;

pub use decode::decode;
pub use encode::encode;
pub use parse::parse;
pub use types::AvroSchema;
