//! Creates and alters a connector's publications, so that they send what its sources need.

use std::collections::BTreeMap;

use outfall_core::checkpoint::Publication;
use outfall_core::event::Operation;
use outfall_core::fault::Fault;

use super::read::Catalog;
use crate::postgres::catalog::{publication, published_operations};
use crate::postgres::{Session, Settings};

impl Catalog {
    /// Returns the version of each publication that exists, by its OID.
    pub fn publication_versions(&self) -> BTreeMap<u32, u32> {
        let states = self.publication.iter().chain(&self.table_publication);
        states.map(|state| (state.publication.oid, state.version)).collect()
    }

    pub fn table_publication_oid(&self) -> Option<u32> {
        self.table_publication.as_ref().map(|state| state.publication.oid)
    }

    /// Returns the SQL that [`Catalog::ensure_publications`] would run, or the fault that it would fail with.
    pub async fn plan_publications(&self, session: &Session, settings: &Settings) -> Result<String, Fault> {
        let specs = self.publication_specs(settings);
        let mut sql = publication::plan(session, settings, self.publication.as_ref(), &specs[0]).await?;
        if let Some(spec) = specs.get(1).filter(|spec| !spec.tables.is_empty()) {
            sql += &publication::plan(session, settings, self.table_publication.as_ref(), spec).await?;
        }
        Ok(sql)
    }

    /// Makes the publications send every table, and returns the main one.
    pub async fn ensure_publications(
        &mut self,
        session: &Session,
        settings: &Settings,
    ) -> Result<Publication, Fault> {
        // Both are planned first, so that neither is changed if the other one is refused.
        self.plan_publications(session, settings).await?;
        let specs = self.publication_specs(settings);
        let main_state = publication::ensure(session, settings, &specs[0]).await?;
        if let Some(spec) = specs.get(1).filter(|spec| !spec.tables.is_empty()) {
            self.table_publication = Some(publication::ensure(session, settings, spec).await?);
        }
        let publication = main_state.publication.clone();
        self.publication = Some(main_state);
        self.widen_publication(session, settings).await?;
        Ok(publication)
    }

    /// Runs the SQL of [`Catalog::plan_widening`], and returns whether there was any.
    pub async fn widen_publication(&mut self, session: &Session, settings: &Settings) -> Result<bool, Fault> {
        let Some(sql) = self.plan_widening(session, settings).await? else { return Ok(false) };
        published_operations::apply(session, &sql).await?;
        self.publication = publication::read(session, settings, &self.publication_specs(settings)[0]).await?;
        Ok(true)
    }

    /// Returns the SQL that changes which operations the main publication sends, if a change is due.
    /// [`published_operations`] has the rules.
    pub async fn plan_widening(
        &self,
        session: &Session,
        settings: &Settings,
    ) -> Result<Option<String>, Fault> {
        let Some(state) = &self.publication else { return Ok(None) };
        published_operations::plan(session, settings, state, &self.outbox_tables, &self.pattern_schemas).await
    }

    /// Warns of a partitioned outbox whose publication sends no deletes, unless a start would fix that. Postgres
    /// sends a row that moves between partitions as a delete and an insert, so the row would look new.
    pub async fn moved_rows_warning(
        &self,
        session: &Session,
        settings: &Settings,
    ) -> Result<Option<String>, Fault> {
        let Some(state) = self.publication.as_ref().filter(|state| !state.publishes(Operation::Delete))
        else {
            return Ok(None);
        };
        let Some(table) = self.outbox_tables.iter().find(|table| table.is_partitioned) else {
            return Ok(None);
        };
        let fix = published_operations::publish_deletes_sql(state);
        if self.plan_widening(session, settings).await?.as_ref() == Some(&fix) {
            return Ok(None);
        }
        Ok(Some(format!(
            "an UPDATE that moves a row of {} to another partition would publish it again, since the publication sends no deletes. \
             If the application does that, give every table of the publication a primary key. If Outfall may not alter the publication, also run \
             {fix} and then `outfall recover FILE --accept-gap`.",
            table.name
        )))
    }
}
