//! Why a row cannot be published.

use crate::event::Position;
use crate::fault::{Code, Fault};
use crate::text::quoted;

/// Why a row cannot be published. It names no value but the topic.
#[derive(Debug, PartialEq, Eq)]
pub struct BadRow(pub String);

impl BadRow {
    pub fn fault(
        &self,
        table: &dyn std::fmt::Display,
        id: Option<&[u8]>,
        position: Position,
        fix: &str,
    ) -> Fault {
        let row = id.map_or("a row".to_owned(), |id| format!("the row with id {}", quoted(id)));
        let cause = format!("{row} of {table}, at position {position}, cannot be published: {}", self.0);
        Fault::new(Code::BadEvent, cause, fix).or_set_aside(position)
    }
}
