//! What the outbox encoder needs from schema contracts. The crate `outfall-contract` implements these traits.

use std::fmt::{Debug, Display};

use crate::json::Violation;

/// The contracts of one connector.
pub trait ContractLookup: Debug + Send + Sync {
    /// The contract that applies to events of this type on this topic, if there is one.
    fn lookup(&self, topic: &[u8], event_type: Option<&[u8]>) -> Option<&dyn PayloadContract>;
}

/// One contract. Its `Display` form completes the phrase "the contract of ...".
pub trait PayloadContract: Display {
    /// Checks `payload` against the schema, and appends the record's value to `out`.
    /// After an error, `out` may hold a part of the value.
    fn write(&self, payload: &[u8], out: &mut Vec<u8>) -> Result<(), Violation>;
}
