//! Reads the catalog for the descriptions of ordinary tables: when a table is added, and whenever the decoder asks.
//! [`outfall_core::description`] explains what the readings are for.

use std::collections::{BTreeMap, BTreeSet};

use outfall_core::checkpoint::{Checkpoint, TrackedTable};
use outfall_core::description::{CatalogReading, Descriptions, StreamedRelation};
use outfall_core::event::Lsn;
use outfall_core::fault::{Code, Fault};

use super::catalog::Catalog;
use super::decoder::Decoder;
use super::signal;
use crate::config::{Connector, Source};
use crate::postgres::catalog::definitions;
use crate::postgres::{Session, Visibility};

/// Gives the decoder the reading that it is waiting for. Every batch so far must have been queued.
pub async fn serve(decoder: &mut Decoder, session: &Session) -> Result<(), Fault> {
    let oids = decoder.tables_to_read();
    let (mut reading, mut visibility) = read(session, &decoder.tables.descriptions, &oids).await?;

    // The stream delivers a commit before queries see it. That matters only if the transaction has altered the table.
    if let Some((relation, xid)) = decoder.waiting_relation() {
        let definition = reading.tables.get(&relation.oid).and_then(Option::as_deref);
        let is_exact =
            definition.is_some_and(|definition| StreamedRelation::is_exactly(relation, definition));
        if !is_exact && !visibility.sees(xid) {
            if !signal::wait_until_visible(session, xid).await? {
                let cause = format!(
                    "the transaction that altered {} is committed, but not yet visible",
                    relation.name
                );
                let fix = "Postgres may be waiting for a synchronous replica. Outfall tries again.";
                return Err(Fault::new(Code::PostgresUnavailable, cause, fix));
            }
            (reading, visibility) = read(session, &decoder.tables.descriptions, &oids).await?;
        }
    }
    decoder.observe(&reading, visibility)
}

async fn read(
    session: &Session,
    descriptions: &Descriptions,
    oids: &[u32],
) -> Result<(CatalogReading, Visibility), Fault> {
    let (mut reading, visibility) = definitions::read(session, oids).await?;
    let attached = descriptions.attached_partitions(&reading);
    reading.empty_partitions = definitions::without_rows(session, &attached).await?;
    Ok((reading, visibility))
}

/// Reads the catalog's ordinary tables, and returns their descriptions. `checkpoint` is `None` for a connector that has
/// never started. This fails wherever a run would, for example at an exclusion that names no column.
///
/// The descriptions of a new table must be in the checkpoint that adds it, so that none of its changes is older.
pub async fn describe_sources(
    session: &Session,
    connector: &Connector,
    catalog: &Catalog,
    checkpoint: Option<&Checkpoint>,
) -> Result<Descriptions, Fault> {
    let mut descriptions = checkpoint.map_or_else(Descriptions::of_new_connector, Descriptions::new);
    let source_oids = BTreeSet::from_iter(catalog.ordinary_tables.iter().map(|table| table.oid));
    let oids = Vec::from_iter(source_oids.iter().copied().chain(descriptions.existing_oids()));
    if oids.is_empty() {
        return Ok(descriptions);
    }
    for (source, table) in catalog.ordinary_sources() {
        let Source::Table(section) = connector.source(source) else { continue };
        // A table that a migration has created must not stop a running connector, so only an edit of the file asks.
        let is_added_by_file = checkpoint.is_none_or(|checkpoint| {
            let is_tracked = TrackedTable::find(&checkpoint.tables, table.oid, &table.name).is_some();
            section.target.selector.is_none()
                && !is_tracked
                && descriptions.iter().all(|(_, other)| other.name != table.name)
        });
        if is_added_by_file {
            Descriptions::require_partition_choice(section, &table.definition)?;
        }
    }
    let (reading, _) = read(session, &descriptions, &oids).await?;
    descriptions.observe(connector, &reading, |oid| source_oids.contains(&oid), Lsn::ZERO)?;
    Ok(descriptions)
}

/// Puts what has changed in `descriptions` into `checkpoint`, and logs their notices.
pub fn record(mut descriptions: Descriptions, checkpoint: &mut Checkpoint) {
    for observation in descriptions.take_observations() {
        checkpoint.record_observation(&observation);
    }
    for notice in descriptions.notices {
        tracing::warn!("{notice}");
    }
}

/// Returns the tables whose descriptions in `checkpoint` are out of date, according to `catalog`.
pub fn outdated_tables(catalog: &Catalog, checkpoint: &Checkpoint) -> Vec<u32> {
    let current =
        BTreeMap::from_iter(catalog.ordinary_tables.iter().map(|table| (table.oid, &table.definition)));
    let existing = checkpoint.descriptions.iter().filter(|(_, description)| description.dropped_at.is_none());
    let outdated = existing.filter(|(oid, description)| {
        description.has_past()
            || current.get(oid).is_none_or(|definition| !description.is_current(definition))
    });
    outdated.map(|(oid, _)| *oid).collect()
}
