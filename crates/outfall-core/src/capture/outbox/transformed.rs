//! Passes an outbox's records through its transforms.
//!
//! The topic comes from the row, and an expanded payload has the schema of its own members. So the chain is resolved for
//! each topic, and bound for each schema, when a row first has it.

use std::sync::{Arc, Mutex, PoisonError};

use foldhash::HashMap;

use super::config::OutboxConfig;
use crate::capture::bad_row::BadRow;
use crate::capture::format::Format;
use crate::capture::transform::{Chain, Output, Route, Shape};
use crate::capture::typed::Schema;

type TopicAndSchema = (Vec<u8>, Schema);

/// When an outbox has had this many pairs of a topic and a schema, they are all forgotten.
const MAX_ENTRANCES: usize = 1000;

#[derive(Debug)]
pub struct OutboxTransforms {
    chain: Chain,
    header_format: Format,
    key_schema: Schema,
    pub output: Output,
    entrances: Mutex<HashMap<TopicAndSchema, Arc<Entrance>>>,
}

/// Where the records with one topic and one schema enter the chain.
#[derive(Debug)]
pub struct Entrance {
    pub route: Route,
    pub key: Shape,
    pub value: Shape,
}

impl OutboxTransforms {
    /// Returns `None` unless the outbox has a transform that does more than rename topics.
    pub fn new(outbox: &OutboxConfig, key_schema: impl FnOnce() -> Schema) -> Option<OutboxTransforms> {
        outbox.transforms.changes_records().then(|| OutboxTransforms {
            chain: outbox.transforms.clone(),
            header_format: outbox.layout.headers,
            key_schema: key_schema(),
            output: Output::new(outbox.layout.formats()),
            entrances: Mutex::default(),
        })
    }

    pub fn may_drop_records(&self) -> bool {
        self.chain.may_drop_records()
    }

    pub fn entrance(&self, topic: Vec<u8>, value_schema: Schema) -> Result<Arc<Entrance>, BadRow> {
        let mut entrances = self.entrances.lock().unwrap_or_else(PoisonError::into_inner);
        let wanted = (topic, value_schema);
        if let Some(entrance) = entrances.get(&wanted) {
            return Ok(entrance.clone());
        }
        let route = Route::new(&self.chain, &String::from_utf8_lossy(&wanted.0), self.header_format)
            .map_err(|why| BadRow(why.into()))?;
        let entrance = Arc::new(Entrance {
            key: route.shape(self.key_schema.clone()),
            value: route.shape(wanted.1.clone()),
            route,
        });
        if entrances.len() >= MAX_ENTRANCES {
            entrances.clear();
        }
        entrances.insert(wanted, entrance.clone());
        Ok(entrance)
    }
}
