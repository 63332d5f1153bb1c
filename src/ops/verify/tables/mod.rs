//! Verifies that an ordinary table's topic folds to the table.
//!
//! - `rounds`: reads the table, the slot and the topic, in the order that makes the result exact.
//! - `rows`: reads the table's rows in short statements.
//! - `limits`: what cannot be verified, and which differences the connector file asks for.
//! - `report`: counts the keys by their verdict.

mod limits;
mod report;
mod rounds;
mod rows;

pub use report::{KeyVerdict, TableReport};
pub use rounds::verify;
