//! Gives ids to the schemas of records that are only compared with those of another producer, which registers them.

use std::time::{Duration, Instant};

use outfall_core::capture::derived::DerivedSchema;
use outfall_core::fault::Fault;

use super::{DerivedSchemas, UNREGISTERED_ID};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Beyond this many schemas that the registry lacks, their records cannot be decoded.
const MAX_MISSING_SCHEMAS: usize = 1000;

pub struct Shadowing {
    /// How long to wait for the other producer to register a schema. Once that has been in vain, this is zero.
    patience: Duration,
    /// The schemas that the registry lacks. Their ids count down from `u32::MAX`, which no registry reaches.
    missing: Vec<DerivedSchema>,
}

impl DerivedSchemas {
    /// From now on, a new schema is waited for, because the other producer may not have reached its first record yet.
    pub fn begin_shadowing(&self, patience: Duration) {
        self.with_state(|state| state.shadowing = Some(Shadowing { patience, missing: Vec::new() }));
    }

    /// Returns the schema that has got this id because the registry lacks it.
    pub fn missing_schema(&self, id: u32) -> Option<DerivedSchema> {
        self.with_state(|state| state.shadowing.as_ref()?.missing.get((u32::MAX - id) as usize).cloned())
    }

    /// Returns the schema's id without registering it. This blocks.
    pub(super) fn look_up(&self, schema: &DerivedSchema) -> Result<u32, Fault> {
        let began = Instant::now();
        let patience = self.with_state(|state| Some(state.shadowing.as_ref()?.patience)).unwrap_or_default();
        loop {
            match self.ask(schema)? {
                UNREGISTERED_ID if began.elapsed() < patience => {
                    tokio::task::block_in_place(|| std::thread::sleep(POLL_INTERVAL));
                }
                UNREGISTERED_ID => break,
                id => return Ok(id),
            }
        }
        let id = self.with_state(|state| state.shadowing.as_mut()?.add_missing(schema));
        Ok(id.unwrap_or(UNREGISTERED_ID))
    }
}

impl Shadowing {
    fn add_missing(&mut self, schema: &DerivedSchema) -> Option<u32> {
        self.patience = Duration::ZERO;
        if self.missing.len() < MAX_MISSING_SCHEMAS && !self.missing.contains(schema) {
            self.missing.push(schema.clone());
        }
        Some(u32::MAX - self.missing.iter().position(|missing| missing == schema)? as u32)
    }
}
