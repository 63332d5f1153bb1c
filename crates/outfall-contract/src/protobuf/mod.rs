//! Protobuf: compiles `.proto` files, and converts between JSON and one of their messages.
//!
//! - `compile` compiles a file and its imports with protox, so `protoc` is not needed.
//! - `known_types` has the files that a schema can import without a copy of its own.
//! - `message` selects one message of the file, and encodes and decodes it with prost-reflect.
//! - `from_json` builds a message from a JSON payload, without rounding any number.
//! - `model` describes a message's types for comparison.

mod compile;
mod from_json;
mod known_types;
mod message;
mod model;

pub use compile::compile;
pub use message::MessageType;
