//! The error for a row that cannot be published.

use crate::event::Position;
use crate::fault::{Code, Fault};
use crate::text::quoted;

/// Why a row cannot be published, as a clause such as "its payload is too large". It includes no value
/// from the row, except for the topic and the event's type.
#[derive(Debug, PartialEq, Eq)]
pub struct BadRow(pub String);

impl BadRow {
    /// Builds the fault for this row. The fault's fix also offers to make the event a dead letter.
    pub fn fault(
        &self,
        table: &dyn std::fmt::Display,
        id: Option<&[u8]>,
        position: Position,
        fix: &str,
    ) -> Fault {
        let row = id.map_or("a row".to_owned(), |id| format!("the row with id {}", quoted(id)));
        let cause = format!("{row} of {table}, at position {position}, cannot be published: {}", self.0);
        Fault::new(Code::BadEvent, cause, fix).offer_dead_letter(position)
    }
}

/// Why a row has not become an event.
#[derive(Debug)]
pub enum Unwritten {
    Bad(BadRow),
    /// The row may be valid under a schema that is not in force yet. The run must end with this fault, so that a
    /// later run can try the row again.
    Waiting(Fault),
}

impl From<BadRow> for Unwritten {
    fn from(bad: BadRow) -> Unwritten {
        Unwritten::Bad(bad)
    }
}
