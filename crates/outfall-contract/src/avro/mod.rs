//! Avro, straight from JSON text and back.
//!
//! The apache-avro crate builds a tree of values for each datum, takes JSON numbers as floating point, and drops
//! the `x-unit` of a primitive. So the format, which is small, is written here, and tested against Apache's Python.

mod decode;
mod encode;
pub mod parse;

use serde_json::Value;

use crate::model::Id;

/// A type has the same id here as in the model.
pub struct Plan {
    types: Vec<Type>,
    root: Id,
    pub name: Option<String>,
    /// With each type of another file written out where it is first used.
    pub whole: Value,
}

#[derive(Clone)]
enum Type {
    Null,
    Boolean,
    Int(Time),
    Long(Time),
    Float,
    Double,
    /// With its size, if it is a `fixed`.
    Bytes(Option<usize>),
    Decimal {
        size: Option<usize>,
        precision: usize,
        scale: u32,
    },
    String {
        is_uuid: bool,
    },
    Enum(Vec<String>),
    Array(Id),
    Map(Id),
    Record(Vec<Slot>),
    /// Each branch with its index, in the order in which they are tried, and what the union is called.
    Union(Vec<(usize, Id)>, String),
}

/// What a number counts. The figure is its unit in nanoseconds.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Time {
    None,
    Date,
    OfDay(i128),
    Instant(i128),
    Local(i128),
}

#[derive(Clone)]
struct Slot {
    name: String,
    id: Id,
    /// As JSON.
    default: Option<String>,
}
