//! Dead letters and replays.

pub mod arguments;
pub mod command;
pub mod correction;
pub mod filter;
mod held_entities;
pub mod operations;
pub mod publish;
mod replay;
pub mod replay_command;
pub mod set_aside;
pub mod store;
