//! Plumbing that any part of Outfall may use.

pub mod credentials;
pub mod files;
