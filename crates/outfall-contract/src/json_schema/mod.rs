//! JSON Schema: validates payloads, which are then published unchanged.
//!
//! - `bundle` joins a schema's files into one document, so that the validator never has to fetch anything.
//! - `validator` validates payloads with the jsonschema crate, and keeps their values out of its errors.
//! - `model` describes the schema's types for comparison.
//! - `reference_names` names the references between the files for a registry.

mod bundle;
mod model;
mod reference_names;
mod validator;

pub use model::types_of;
pub use reference_names::{name_references, resolve_address};
pub use validator::{Validator, parse};
