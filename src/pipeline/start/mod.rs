//! The start of a run: from taking the slot to the first message of the stream.

mod first_start;
pub mod history;
mod new_tables;
pub mod protocol;
pub mod renamed_file;
