//! The ways to recover. Each is one flag of `outfall recover`.

use outfall_core::event::Position;
use outfall_core::fault::{Code, Fault};

use crate::ops::user_condition;

#[derive(Clone, Debug)]
pub enum Method {
    /// Publishes the rows that the topics lack. It holds the SQL condition of `--where`, if there is one.
    FromTable(Option<String>),
    /// Continues without the events in the gap.
    AcceptGap,
    /// Continues from a slot that has no checkpoint.
    AdoptSlot,
    /// Keeps the event at this position as a dead letter.
    DeadLetter(Position),
}

impl Method {
    pub(super) fn command(&self) -> &'static str {
        match self {
            Method::FromTable(_) => "recover --from-table",
            Method::AcceptGap => "recover --accept-gap",
            Method::AdoptSlot => "recover --adopt-slot",
            Method::DeadLetter(_) => "recover --dead-letter",
        }
    }

    /// Returns the fault that says why this method cannot be used.
    pub fn refusal(&self, cause: &str, fix: &str) -> Fault {
        Fault::new(Code::PostgresSetup, format!("`{}` does not apply: {cause}", self.command()), fix)
    }

    pub(super) fn reads_tables(&self) -> bool {
        matches!(self, Method::FromTable(_))
    }

    /// Returns the SQL condition that chooses among the outboxes' rows, or `None` if no table is read.
    pub(super) fn row_condition(&self) -> Option<String> {
        let Method::FromTable(condition) = self else { return None };
        Some(user_condition(condition.as_deref()))
    }
}
