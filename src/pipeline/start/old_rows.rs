//! Checks and plans the existing rows of all new ordinary tables together, so that many tables take no more queries than
//! one.

use std::collections::BTreeMap;

use outfall_core::capture::OldRows;
use outfall_core::checkpoint::Checkpoint;
use outfall_core::fault::{Class, Fault};

use crate::backfill::copy;
use crate::backfill::work_table::SnapshotSession;
use crate::config::Connector;
use crate::kafka::Failure;
use crate::pipeline::catalog::Catalog;
use crate::postgres::Session;
use crate::postgres::catalog::table::Table;

/// The most tables that get a fault of their own which counts their rows. The fault of the others has no count.
const MAX_COUNTED_TABLES: usize = 10;

/// An ordinary table that is new to a connector, and what is to happen to its existing rows.
#[derive(Clone, Copy)]
pub struct NewTable<'a> {
    /// The index of the table's source in the connector.
    pub source: usize,
    pub table: &'a Table,
    pub old_rows: OldRows,
}

impl<'a> NewTable<'a> {
    /// Returns the ordinary tables among `choices`, which are by source.
    pub fn among(catalog: &'a Catalog, choices: &[(usize, OldRows)]) -> Vec<NewTable<'a>> {
        let tables = BTreeMap::from_iter(catalog.ordinary_sources());
        let new_table =
            |&(source, old_rows)| Some(NewTable { source, table: tables.get(&source)?, old_rows });
        choices.iter().filter_map(new_table).collect()
    }

    /// Whether the rows are copied to the work table, because they cannot be read in chunks.
    pub fn is_copied(&self, connector: &Connector) -> bool {
        self.old_rows == OldRows::Publish && !copy::is_read_in_chunks(connector, self.source, self.table)
    }
}

/// Returns the fault of [`copy::check_old_rows`] for each table that has one, by OID.
pub async fn refusals(session: &Session, tables: &[NewTable<'_>]) -> Result<BTreeMap<u32, Fault>, Fault> {
    let mut refusals = BTreeMap::new();
    let mut undecided = BTreeMap::new();
    for NewTable { table, old_rows, .. } in tables.iter().filter(|new| new.old_rows != OldRows::Leave) {
        if let Err(fault) = table.require_reading(session) {
            refusals.insert(table.oid, fault);
        } else if *old_rows == OldRows::Undecided {
            undecided.insert(table.oid, *table);
        }
    }
    if undecided.is_empty() {
        return Ok(refusals);
    }
    let probe = |table: &&Table| format!("SELECT {} FROM {} LIMIT 1;", table.oid, table.sql_from_item());
    let sql = String::from_iter(undecided.values().map(probe));
    for (index, row) in session.long_query("look for the tables' old rows", &sql).await?.iter().enumerate() {
        let Some(table) = undecided.get(&row.get(0)?) else { continue };
        let outcome = if index < MAX_COUNTED_TABLES {
            copy::check_old_rows(session, OldRows::Undecided, table).await
        } else {
            Err(copy::undecided_fault(table, "rows"))
        };
        match outcome {
            Err(fault) if fault.class == Class::Retry => return Err(fault),
            outcome => refusals.extend(outcome.err().map(|fault| (table.oid, fault))),
        }
    }
    Ok(refusals)
}

/// Fails with the first of the tables' [`refusals`].
pub async fn check(session: &Session, tables: &[NewTable<'_>]) -> Result<(), Fault> {
    refusals(session, tables).await?.into_values().next().map_or(Ok(()), Err)
}

/// Does [`copy::prepare`] for `choices`, and checks the ordinary tables among them together.
pub async fn prepare(
    connector: &Connector,
    session: &Session,
    catalog: &Catalog,
    choices: &[(usize, OldRows)],
    is_first_start: bool,
) -> Result<bool, Fault> {
    check(session, &NewTable::among(catalog, choices)).await?;
    let is_checked = |&(source, old_rows): &(usize, OldRows)| {
        old_rows == OldRows::Undecided && connector.source(source).table().is_some()
    };
    let others = Vec::from_iter(choices.iter().copied().filter(|choice| !is_checked(choice)));
    copy::prepare(connector, session, catalog, &others, is_first_start).await
}

/// Checks the tables again as `view` sees them, and adds their chunked snapshots to `checkpoint`. Returns the tables that
/// must be copied instead.
pub async fn plan_snapshots<'a>(
    connector: &Connector,
    view: &SnapshotSession,
    tables: &[NewTable<'a>],
    checkpoint: &mut Checkpoint,
) -> Result<Vec<NewTable<'a>>, Failure> {
    check(&view.session, tables).await?;
    let published = tables.iter().filter(|new| new.old_rows == OldRows::Publish);
    let (copied, chunked): (Vec<NewTable>, Vec<NewTable>) =
        published.partition(|new| new.is_copied(connector));
    let chunked = Vec::from_iter(chunked.iter().map(|new| (new.source, new.table)));
    copy::start_chunked_backfills(connector, view, &chunked, checkpoint).await?;
    Ok(copied)
}
