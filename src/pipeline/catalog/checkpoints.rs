//! Builds a first checkpoint from the catalog, and compares a stored checkpoint with the catalog.

use outfall_core::checkpoint::{Checkpoint, LatePublication, Publication, SlotIdentity, Stage, TrackedTable};
use outfall_core::event::Lsn;
use outfall_core::fault::Fault;

use super::read::Catalog;
use super::validate_tables;
use crate::cleanup;
use crate::config::Connector;
use crate::postgres::{Session, Settings};

impl Catalog {
    /// Fails if an outbox has lost a column that its section uses. That is a column that the section names, or
    /// an optional one that the table had according to `checkpoint`.
    pub fn check_columns(&self, checkpoint: Option<&Checkpoint>) -> Result<(), Fault> {
        if let Some(problem) = self.dropped_column_problems.first() {
            return Err(problem.clone());
        }
        let Some(checkpoint) = checkpoint else { return Ok(()) };
        for (table, columns) in self.outbox_tables.iter().zip(&self.optional_columns) {
            let Some(index) = TrackedTable::find(&checkpoint.tables, table.oid, &table.name) else {
                continue;
            };
            for column in columns {
                if !column.exists && checkpoint.tables[index].columns.contains_key(column.setting) {
                    return Err(validate_tables::vanished_column(&table.name, column.setting));
                }
            }
        }
        Ok(())
    }

    /// Returns the position from which the stream must use the separate publication for ordinary tables.
    /// Returns `None` if the checkpoint does not know the publication that exists now.
    pub fn table_publication_start(&self, checkpoint: &Checkpoint) -> Option<Lsn> {
        let recorded = checkpoint.table_publication?;
        if Some(recorded.oid) == self.table_publication_oid() { Some(recorded.from) } else { None }
    }

    /// Like [`Catalog::table_publication_start`], but also `None` until the checkpoint has reached that position.
    pub fn reached_table_publication_start(&self, checkpoint: &Checkpoint) -> Option<Lsn> {
        self.table_publication_start(checkpoint).filter(|from| *from <= checkpoint.lsn)
    }

    /// Returns the first checkpoint for a slot that is younger than the publications.
    pub fn first_checkpoint(&self, lsn: Lsn, source: SlotIdentity, publication: Publication) -> Checkpoint {
        let table_publication =
            self.table_publication_oid().map(|oid| LatePublication { oid, from: Lsn::ZERO });
        Checkpoint {
            table_publication,
            connector: Some(self.connector_name.clone()),
            publication_versions: self.publication_versions(),
            ..Checkpoint::first(lsn, source, publication, self.tracked_sources())
        }
    }

    /// Returns the first checkpoint for a slot that already exists. It creates or alters the publications first.
    pub async fn checkpoint_in_old_slot(
        &mut self,
        session: &Session,
        settings: &Settings,
        lsn: Lsn,
        source: SlotIdentity,
    ) -> Result<Checkpoint, Fault> {
        let had_table_publication = self.table_publication.is_some();
        let publication = self.ensure_publications(session, settings).await?;
        let mut checkpoint = self.first_checkpoint(lsn, source, publication);
        // The slot may hold unsigned WAL messages, so the connector file must say whether to trust them.
        for table in &mut checkpoint.tables {
            table.signing = None;
        }
        // A publication that was just created is younger than the slot, so the stream cannot use it yet.
        let table_publication = checkpoint.table_publication.filter(|_| had_table_publication);
        Ok(Checkpoint { stage: Stage::Final, table_publication, ..checkpoint })
    }

    /// Returns the checkpoint of a connector that continues at `lsn` in another program's slot.
    pub async fn checkpoint_in_adopted_slot(
        &mut self,
        session: &Session,
        connector: &Connector,
        source: SlotIdentity,
        lsn: Lsn,
    ) -> Result<Checkpoint, Fault> {
        let mut checkpoint = self.checkpoint_in_old_slot(session, &connector.postgres, lsn, source).await?;
        // The other program may not have published the existing rows, so clean-up must keep them.
        let next_transaction = cleanup::sql::next_transaction(session).await?;
        for table in &mut checkpoint.tables {
            table.unpublished_below = Some(next_transaction);
        }
        Ok(checkpoint)
    }
}
