//! Outfall's core: events, positions and checkpoints, the pgoutput format, the encoding of rows as records, and the
//! decisions that make delivery exactly once. Nothing in this crate does I/O.

#![forbid(unsafe_code)]

pub mod capture;
pub mod checkpoint;
pub mod decimal;
pub mod delivery;
pub mod event;
pub mod fault;
pub mod json;
pub mod pgoutput;
pub mod secret;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
pub mod text;
