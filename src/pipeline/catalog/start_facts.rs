//! Gathers the facts that decide how a run starts, and runs the checks that need no fencing.

use std::collections::{BTreeMap, BTreeSet};

use outfall_core::checkpoint::{Checkpoint, TrackedTable};
use outfall_core::delivery::ownership::{self, Claimant};
use outfall_core::delivery::source_checks::{self, SourceFacts};
use outfall_core::delivery::{self, StartFacts, StartPlan};
use outfall_core::event::TableName;
use outfall_core::fault::Fault;

use super::read::Catalog;
use crate::config::Connector;
use crate::dead_letters;
use crate::kafka::checkpoint_topic::ReadMode;
use crate::kafka::{Producer, TopicIds};
use crate::pipeline::checkpoint_store::{peek_checkpoint, peek_erased};
use crate::postgres::catalog::slot::SlotState;
use crate::postgres::catalog::{publication, table_lookup};
use crate::postgres::{Replication, Server, ServerIdentity, Session};
use crate::wal_messages::content;

impl Catalog {
    /// Gathers every fact except the topic ids, which [`read_topic_ids`] adds. The caller must have read `slot`
    /// before `checkpoint`, because a running worker advances both.
    pub async fn start_facts(
        &self,
        session: &Session,
        connector: &Connector,
        identity: &ServerIdentity,
        slot: Option<&SlotState>,
        mut checkpoint: Option<Checkpoint>,
    ) -> Result<StartFacts, Fault> {
        let tables = self.tracked_sources();
        if let Some(checkpoint) = &mut checkpoint {
            checkpoint.follow_rotations(&tables);
        }
        // A user who has erased the checkpoint and dropped the slot wants a fresh start, so that does not count.
        let has_run_before = slot.is_none()
            && checkpoint.is_none()
            && self.publication.as_ref().is_some_and(|state| state.is_used)
            && peek_erased(connector, session).await?.is_none();
        Ok(StartFacts {
            has_run_before,
            source: self.server.slot_identity(&connector.postgres, identity),
            past_timelines: identity.history.clone(),
            wal_end: Server::wal_end(session).await?,
            adopts_slot: connector.postgres.adopts_slot,
            slot: slot.map(|state| state.slot.clone()),
            publication: self.publication.as_ref().map(|state| state.publication.clone()),
            table_publication: self.table_publication_oid(),
            tables,
            table_publication_sources: self.table_publication_sources(),
            dead_letter_writes: match checkpoint.as_ref().and_then(|checkpoint| checkpoint.dead_letter_writes)
            {
                Some(_) => dead_letters::store::write_count(session, &connector.postgres.slot).await?,
                None => 0,
            },
            claimant: Claimant {
                name: connector.name.clone(),
                may_be_renamed: connector.origin.survives_rename,
                last_slot_user: match checkpoint {
                    Some(_) => None,
                    None => publication::last_connector(session, &connector.postgres).await?,
                },
            },
            sources: self.source_facts(session, connector, checkpoint.as_ref()).await?,
            topic_ids: BTreeMap::new(),
            checkpoint,
        })
    }

    async fn source_facts(
        &self,
        session: &Session,
        connector: &Connector,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<SourceFacts, Fault> {
        let without_trust = connector.messages.iter().filter(|section| section.trust.is_none());
        let mut sources = SourceFacts {
            may_be_removed: connector.origin.is_from_api,
            without_trust: without_trust.map(|section| content::shape(section).table).collect(),
            publication_versions: self.publication_versions(),
            ..SourceFacts::default()
        };
        let Some(checkpoint) = checkpoint else { return Ok(sources) };
        sources.publication_name = publication::name_of(session, checkpoint.publication.oid).await?;
        let listed = Vec::from_iter(self.all_tables().map(|table| table.oid));
        let skipped = checkpoint.skipped_tables.iter().flat_map(|passed| passed.oids.iter().copied());
        let known = Vec::from_iter(checkpoint.tables.iter().map(|table| table.oid).chain(skipped));
        let existing = table_lookup::existing(session, &known, &listed).await?;
        let listed = BTreeSet::from_iter(listed);
        for tracked in checkpoint.tables.iter().filter(|tracked| !listed.contains(&tracked.oid)) {
            if has_departed(connector, tracked, existing.get(&tracked.oid)) {
                sources.departed_oids.insert(tracked.oid);
                if awaits_successor(connector, checkpoint, &tracked.name) {
                    sources.awaited_oids.insert(tracked.oid);
                }
            }
        }
        sources.existing_oids = existing.into_keys().collect();
        if checkpoint.skipped_tables.is_none() {
            sources.newest_oid = Some(table_lookup::newest_oid(session).await?);
        }
        Ok(sources)
    }

    /// Fails if this worker could not take over from the process that holds the slot.
    pub async fn check_standby_worker(
        &self,
        session: &Session,
        connector: &Connector,
        slot: &SlotState,
    ) -> Result<(), Fault> {
        let (_replication, identity) = Replication::connect(session).await?;
        let check = |facts: &StartFacts| {
            ownership::check_slot_holder(facts)?;
            ownership::check_owner(facts)?;
            source_checks::check_connector_file(facts)
        };
        self.check_stored(session, connector, &identity, Some(slot), check).await
    }

    /// Reads the checkpoint without changing anything. Returns the facts, and how a run would start from them or
    /// why it would stop.
    pub async fn forecast(
        &self,
        session: &Session,
        connector: &Connector,
        identity: &ServerIdentity,
        slot: Option<&SlotState>,
    ) -> Result<(StartFacts, Result<StartPlan, Fault>), Fault> {
        let checkpoint = peek_checkpoint(
            connector,
            Some(session),
            slot.map(|state| state.slot.confirmed_lsn),
            ReadMode::Settled,
        )
        .await?;
        let mut facts = self.start_facts(session, connector, identity, slot, checkpoint).await?;
        if facts.checkpoint.as_ref().is_some_and(|checkpoint| !checkpoint.topic_ids.is_empty()) {
            let producer = Producer::connect(&connector.kafka, connector.kafka.batch_bytes()).await?;
            read_topic_ids(&mut facts, &producer.topic_ids()).await?;
        }
        let plan = delivery::resume(&facts);
        Ok((facts, plan))
    }

    /// Fails if this worker must not fence the connector, for example because the checkpoint is another database's.
    pub async fn check_before_fencing(
        &self,
        session: &Session,
        connector: &Connector,
        identity: &ServerIdentity,
        slot: Option<&SlotState>,
    ) -> Result<(), Fault> {
        self.check_stored(session, connector, identity, slot, delivery::check_before_fencing).await
    }

    /// Runs `check` on the stored checkpoint, without fencing.
    async fn check_stored(
        &self,
        session: &Session,
        connector: &Connector,
        identity: &ServerIdentity,
        slot: Option<&SlotState>,
        check: impl Fn(&StartFacts) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let mut outcome = Ok(());
        // The quick read may find the checkpoint of an aborted transaction. So a failure counts only if the
        // slower read confirms it.
        for mode in [ReadMode::Latest, ReadMode::Settled] {
            let checkpoint =
                peek_checkpoint(connector, Some(session), slot.map(|state| state.slot.confirmed_lsn), mode)
                    .await?;
            outcome = check(&self.start_facts(session, connector, identity, slot, checkpoint).await?);
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }
}

/// Whether a tracked source that the catalog lacks is an ordinary table that has left by itself, and not through an edit
/// of the connector file. `present_name` is `None` if the table has been dropped, or is now a partition of a source.
fn has_departed(connector: &Connector, tracked: &TrackedTable, present_name: Option<&TableName>) -> bool {
    let is_selected = connector.table_source(&tracked.name).is_some();
    let is_outbox = connector
        .outbox_sections()
        .any(|outbox| outbox.target.is_named(&tracked.name) || outbox.target.selects(&tracked.name));
    // An entry gets its flag at the first start that finds its table.
    let is_ordinary =
        tracked.is_ordinary || (is_selected && !is_outbox && tracked.oid != TrackedTable::MESSAGES_OID);
    let is_passed_over = connector.selection.passed_over.contains(&tracked.oid);
    is_ordinary && present_name.is_none_or(|name| is_selected && (*name != tracked.name || is_passed_over))
}

/// Whether a table that is not yet a source has this name, or a section waits for one.
fn awaits_successor(connector: &Connector, checkpoint: &Checkpoint, name: &TableName) -> bool {
    let is_tracked = |oid: &u32| checkpoint.tables.iter().any(|tracked| tracked.oid == *oid);
    connector.absent_tables.iter().any(|section| section.target.is_named(name))
        || connector.selection.tables.iter().any(|(oid, other)| other == name && !is_tracked(oid))
}

/// Adds to `facts` the current id of each topic that the checkpoint has pinned.
pub async fn read_topic_ids(facts: &mut StartFacts, ids: &TopicIds) -> Result<(), Fault> {
    if let Some(checkpoint) = &facts.checkpoint {
        facts.topic_ids = ids.read(checkpoint.partitions.keys()).await?;
    }
    Ok(())
}
