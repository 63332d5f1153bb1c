//! What `outfall check` finds for one connector file.

use outfall_core::fault::Fault;
use serde::Serialize;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub file: String,
    /// The connector's name, or `None` if the file could not be loaded.
    pub connector: Option<String>,
    /// What would stop the connector.
    pub problems: Vec<Fault>,
    pub warnings: Vec<String>,
    pub notes: Vec<String>,
}

impl Report {
    /// Like [`Result::ok`], but adds the fault to the problems.
    pub fn ok<T>(&mut self, outcome: Result<T, Fault>) -> Option<T> {
        outcome.map_err(|fault| self.problems.push(fault)).ok()
    }
}

/// A topic to which a source would publish, judging by its table.
pub struct NeededTopic {
    pub source: usize,
    pub topic: String,
}
