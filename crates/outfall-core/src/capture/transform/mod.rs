//! A chain of Kafka Connect's stock transforms, which gives the same records as it does in Kafka Connect.
//!
//! A source without a chain, or whose chain only renames topics, writes each record straight from its row. Any other
//! source builds a typed [`Record`], passes it through the steps, and writes what is left. A step works out its effect
//! on a schema once, and keeps that as a recipe. For each record, it then only follows the recipe.
//!
//! - `chain` has the steps and their conditions, and `options` reads a step's options.
//! - `steps/` has one file for each transform, and `kind` says what each must provide.
//! - `hidden_fields` has the check that `MaskField` and `ReplaceField` share.
//! - `route` resolves a chain for one topic, and runs it.
//! - `record` is what a step works on, and `recipe` says how a step builds a value from the previous one.
//! - `output` writes the result in the source's formats.
//! - `scalar` and `date_format` convert single values as Java does.

mod chain;
mod date_format;
mod hidden_fields;
mod kind;
mod options;
mod output;
mod recipe;
mod record;
mod route;
mod scalar;
mod steps;
#[cfg(test)]
mod tests;

pub use chain::{Chain, Condition, Predicate, Step};
pub use kind::Kind;
pub use options::BadOption;
pub(super) use output::{Formats, Output, SchemaHeaders};
pub(super) use record::{Content, Record, Shape, Unwrapping};
pub(super) use route::Route;
