//! `outfall routes` and `outfall sandbox`.

pub mod arguments;
mod exec;
pub mod sandbox;
pub mod serve;
