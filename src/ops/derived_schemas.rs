//! Finds the schemas that a connector would derive now, and asks the registry about them. `outfall check`,
//! `outfall contracts` and `outfall migrate plan` use this.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, PoisonError};

use outfall_core::capture::ChangeEncoder;
use outfall_core::capture::derived::{DerivedSchema, SchemaIds};
use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::{Batch, Position, TableName};
use outfall_core::fault::{Code, Fault};

use super::outbox_rows;
use crate::backfill::work_table::{Selection, SnapshotSession};
use crate::config::Connector;
use crate::pipeline::{self, Catalog};
use crate::postgres::Session;
use crate::postgres::catalog::table::Table;
use crate::registry::{Registry, Standing};

/// An outbox's schemas depend on its rows, so they are taken from this many of the newest.
const SAMPLE_ROWS: u64 = 1000;

pub struct SourceSchema {
    pub table: TableName,
    pub schema: DerivedSchema,
}

impl SourceSchema {
    /// Says what publishing a record with this schema would do. This blocks, and changes nothing.
    pub fn standing(&self, registry: &Registry, may_register: bool) -> Result<Standing, Fault> {
        Ok(match registry.derived_standing(&self.schema, may_register)? {
            Standing::Refused(fault) => Standing::Refused(self.name_table_in(fault)),
            standing => standing,
        })
    }

    /// Returns the schema's id, after registering the schema if it is new. This blocks.
    pub fn register(&self, registry: &Registry) -> Result<u32, Fault> {
        registry.derived_id(&self.schema, true).map_err(|fault| self.name_table_in(fault))
    }

    fn name_table_in(&self, fault: Fault) -> Fault {
        match fault.code {
            Code::SchemaRefused => {
                Fault { cause: format!("{} cannot be published: {}", self.table, fault.cause), ..fault }
            }
            _ => fault,
        }
    }
}

/// Lists the present schemas of the connector's tables and outboxes. `checkpoint` knows which columns are protected under
/// an earlier name, so it may be `None` only for a connector that has not run. A table without an encoder is left out.
pub async fn list(
    connector: &Connector,
    session: &Session,
    catalog: &Catalog,
    checkpoint: Option<&Checkpoint>,
) -> Result<Vec<SourceSchema>, Fault> {
    let mut schemas = Vec::new();
    for (source, table) in catalog.ordinary_sources() {
        let description = checkpoint.and_then(|checkpoint| checkpoint.descriptions.get(&table.oid));
        let description = description.map(|description| &**description);
        let encoder =
            pipeline::present_encoder(connector, source, &table.definition, description, &Default::default());
        let own = encoder.iter().flat_map(ChangeEncoder::schemas);
        schemas.extend(own.map(|schema| SourceSchema { table: table.name.clone(), schema: schema.clone() }));
    }
    for (table, &source) in catalog.outbox_tables.iter().zip(&catalog.source_indexes) {
        if connector.outboxes[source].layout.needs_registry() && table.require_reading(session).is_ok() {
            let own = of_recent_rows(connector, session, source, table).await?;
            schemas.extend(own.into_iter().map(|schema| SourceSchema { table: table.name.clone(), schema }));
        }
    }
    Ok(schemas)
}

async fn of_recent_rows(
    connector: &Connector,
    session: &Session,
    source: usize,
    table: &Table,
) -> Result<Vec<DerivedSchema>, Fault> {
    let Ok(encoder) = pipeline::outbox_encoder(connector, source, &table.shape(), None) else {
        return Ok(Vec::new());
    };
    let collector = Arc::new(Collector::default());
    let encoder = encoder.with_schema_ids(collector.clone());
    let snapshot = SnapshotSession::open(session.connect_again().await?, None).await?;
    let is_recent = outbox_rows::is_recent(table, SAMPLE_ROWS);
    let condition = super::outbox_sql::admitted_rows(table, &connector.outboxes[source], is_recent);
    let selection = Selection::unordered(table, condition);
    let mut rows = snapshot.rows(&selection, 0, Connector::MAX_DEAD_LETTER_ROW_BYTES).await?;
    while let Some(row) = rows.next().await? {
        // A bad row has no schema.
        let _ = encoder.write(&row.cells()?.values, Position::default(), 1, None, &mut Batch::default());
    }
    let mut schemas = std::mem::take(&mut *collector.0.lock().unwrap_or_else(PoisonError::into_inner));
    let mut seen = HashSet::new();
    schemas.retain(|schema| seen.insert(schema.clone()));
    Ok(schemas)
}

/// Remembers the schemas that an encoder asks about.
#[derive(Debug, Default)]
struct Collector(Mutex<Vec<DerivedSchema>>);

impl SchemaIds for Collector {
    fn id(&self, schema: &DerivedSchema) -> Result<u32, Fault> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(schema.clone());
        Ok(0)
    }
}
