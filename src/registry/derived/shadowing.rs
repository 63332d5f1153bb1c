//! Gives ids to the schemas of records that are only compared with those of another producer, which registers them.

use std::time::Duration;

use outfall_core::capture::derived::DerivedSchema;

/// How often the registry is asked for a schema that is awaited.
pub const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Beyond this many schemas that the registry lacks, their records cannot be decoded.
const MAX_MISSING_SCHEMAS: usize = 1000;

pub struct Shadowing {
    /// How long to wait for the other producer to register a schema. Once that has been in vain, this is zero.
    pub patience: Duration,
    /// The schemas that the registry lacks. Their ids count down from `u32::MAX`, which no registry reaches.
    missing: Vec<DerivedSchema>,
}

impl Shadowing {
    pub fn new(patience: Duration) -> Shadowing {
        Shadowing { patience, missing: Vec::new() }
    }

    pub fn missing_schema(&self, id: u32) -> Option<&DerivedSchema> {
        self.missing.get((u32::MAX - id) as usize)
    }

    /// Returns the id that stands for the schema.
    pub fn add_missing(&mut self, schema: &DerivedSchema) -> Option<u32> {
        self.patience = Duration::ZERO;
        if self.missing.len() < MAX_MISSING_SCHEMAS && !self.missing.contains(schema) {
            self.missing.push(schema.clone());
        }
        Some(u32::MAX - self.missing.iter().position(|missing| missing == schema)? as u32)
    }
}
