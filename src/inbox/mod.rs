//! `outfall inbox`: an operator's view of the tables that the consumer kits write.

pub mod arguments;
pub mod command;
mod store;
