//! Describes what a recovery would do and what it would lose, without changing anything.

use std::sync::Arc;

use outfall_core::capture::OldRows;
use outfall_core::checkpoint::Checkpoint;
use outfall_core::delivery::{self, StartFacts};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, format_bytes, quoted};

use super::diagnosis::{Diagnosis, SlotStep, diagnose};
use super::method::Method;
use super::missing::{self, Search};
use super::next_checkpoint::removed_sources;
use super::waiting_rows::{self, MissingRows, TableRows};
use crate::backfill::work_table::SnapshotSession;
use crate::config::Connector;
use crate::dead_letters::set_aside;
use crate::ops::inspection::{Database, Inspection, Purpose};
use crate::ops::{MAX_LISTED_NAMES, Proposal};
use crate::postgres::Server;
use crate::postgres::catalog::slot::SlotState;

pub async fn propose(connector: &Arc<Connector>, method: &Method) -> Result<Proposal, Fault> {
    let inspection = Inspection::open(connector).await?;
    let catalog = inspection.validated_catalog().await?;
    let facts = inspection.forecast(&catalog, Purpose::Recover).await?.facts;
    let slot = inspection.slot().await?;
    let database = Database { connector, session: &inspection.session, catalog: &catalog };

    let mut proposal = Proposal::default();
    if slot.is_some_and(|state| state.holder.is_some()) {
        proposal.steps.push("Take the slot from the running worker, which continues afterwards.".into());
    }
    if let Method::DeadLetter(position) = method {
        set_aside::check(database, &facts, *position).await?;
        let step = "Keep that event as a dead letter when the connector reaches it, and continue.";
        let warning = "Later events of its entity are held behind it, until it is retried or discarded.";
        proposal.steps.push(step.into());
        proposal.warnings.push(warning.into());
        return Ok(proposal);
    }

    let diagnosis = diagnose(database, method, &facts).await?;
    describe_gaps(database, &facts, &diagnosis, &mut proposal).await?;
    if !catalog.plan_publications(database.session, &connector.postgres).await?.is_empty() {
        proposal.steps.push("Put every table into its publication.".into());
    }
    proposal.steps.push(describe_slot_step(&connector.postgres.slot, slot, diagnosis.slot_step));
    if diagnosis.has_lost_backfill && !method.reads_tables() {
        let remaining = facts.checkpoint.as_ref().map_or(0, |stored| stored.backfill.remaining());
        let rows = counted(remaining, "row");
        proposal
            .steps
            .push(format!("Give up the {rows} left of the backfill, and continue with the stream."));
    }
    if facts.checkpoint.is_none() {
        let warning = "Each topic's pinned partition count is worked out from its newest records. \
                       Where they cannot be read, keys are spread over all its partitions.";
        proposal.warnings.push(warning.into());
    }
    if diagnosis.publishes_rows(method) {
        count_rows(database, method, &diagnosis, facts.checkpoint.as_ref(), &mut proposal).await?;
    }
    if method.reads_tables() {
        describe_limits(database, method, &diagnosis, &mut proposal);
    } else {
        proposal.warnings.push(describe_loss(&facts, &diagnosis));
    }
    Ok(proposal)
}

/// Warns of the fault that stops the connector, and of every other gap that the repair would also accept.
async fn describe_gaps(
    database: Database<'_>,
    facts: &StartFacts,
    diagnosis: &Diagnosis,
    proposal: &mut Proposal,
) -> Result<(), Fault> {
    let warnings = &mut proposal.warnings;
    if let Some(fault) = &diagnosis.fault {
        warnings.push(format!("The connector stops because {}.", fault.cause));
    }
    let code = diagnosis.fault.as_ref().map(|fault| fault.code);
    if code == Some(Code::OtherDatabase) {
        let warning = "If that other database still has its connector, this takes the checkpoint from it, and stops it.";
        warnings.push(warning.into());
    }
    if let Some(stored) = &facts.checkpoint {
        let other_gaps =
            delivery::independent_gaps(stored, facts).into_iter().filter(|gap| Some(gap.code) != code);
        warnings.extend(other_gaps.map(|gap| format!("Besides, {}.", gap.cause)));
        return Ok(());
    }
    for table in removed_sources(database.session, database.catalog).await?.iter().take(MAX_LISTED_NAMES) {
        warnings.push(format!(
            "The publication also has {}, which this file lacks. If the file is out of date, this skips that table's events.",
            table.name
        ));
    }
    Ok(())
}

fn describe_slot_step(slot_name: &str, slot: Option<&SlotState>, step: SlotStep) -> String {
    let name = quoted(slot_name);
    match (step, slot) {
        (SlotStep::Replace, None) => format!("Create the slot {name} at the current end of the WAL."),
        (SlotStep::Replace, Some(state)) => format!(
            "Replace the slot {name} with one at the current end of the WAL, skipping {} of WAL.",
            format_bytes(state.unconfirmed_bytes)
        ),
        (SlotStep::ContinueFrom(lsn), _) => format!("Continue from {lsn}, the position of the slot {name}."),
        (SlotStep::Keep, _) => {
            format!("Continue from the checkpoint. The slot {name} stays, with the events that wait in it.")
        }
    }
}

/// Says what a method that reads no tables loses or repeats.
fn describe_loss(facts: &StartFacts, diagnosis: &Diagnosis) -> String {
    if !diagnosis.waiting_rows_are_unpublished && diagnosis.slot_step != SlotStep::Replace {
        return "Events that were published but not yet confirmed to the slot are published again. \
                --from-table avoids that."
            .into();
    }
    let sources = diagnosis.sources.iter().take(MAX_LISTED_NAMES);
    let names = Vec::from_iter(sources.map(|source| facts.tables[*source].name.to_string())).join(", ");
    format!("The rows in the gap are never published. --from-table would publish them. It concerns {names}.")
}

/// Runs the same search as the repair, and adds a step for each source that has rows to publish.
async fn count_rows(
    database: Database<'_>,
    method: &Method,
    diagnosis: &Diagnosis,
    stored: Option<&Checkpoint>,
    proposal: &mut Proposal,
) -> Result<(), Fault> {
    let end = Server::mark_wal_position(database.session).await?;
    let snapshot = SnapshotSession::open(database.session.connect_again().await?, None).await?;
    let missing =
        missing::find(Search { database, snapshot: &snapshot, end, method, diagnosis, stored }).await?;
    let tracked = database.catalog.tracked_sources();
    for MissingRows { source, rescue_condition, from_table } in &missing.sources {
        let name = &tracked[*source].name;
        let rescued = missing.waiting.count(*source, rescue_condition).await?;
        if rescued > 0 {
            proposal.steps.push(format!(
                "Rescue the rows of {name} that wait in the slot or in a backfill, and publish them first: {} at present.",
                counted(rescued, "row")
            ));
        }
        if let Some(rows) = diagnosis.unreadable_rows.get(source) {
            proposal.warnings.push(format!(
                "The slot has {} of {name} that this file cannot turn into events. Each is lost, unless --from-table finds it in the table.",
                counted(*rows, "row")
            ));
        }
        if let Some(TableRows { selection, id_column }) = from_table {
            let is_not_waiting = waiting_rows::comes_from_table(*source, selection.table, id_column);
            let condition = format!("{} AND {is_not_waiting}", selection.condition);
            let rows = counted(snapshot.count(selection.table, &condition).await?, "row");
            proposal.steps.push(format!(
                "Publish the rows of {name} that the topics lack, before any new ones: {rows} at present."
            ));
        }
    }
    proposal.warnings.extend(missing.warnings.into_iter().map(capitalized));
    Ok(())
}

/// Says what `--from-table` does for ordinary tables, and what it cannot bring back.
fn describe_limits(database: Database<'_>, method: &Method, diagnosis: &Diagnosis, proposal: &mut Proposal) {
    let Database { connector, catalog, .. } = database;
    let tables = diagnosis.ordinary_tables(database, method);
    for table in &tables.with_snapshot {
        proposal.steps.push(format!("Take a new snapshot of {}.", table.name));
    }
    for table in &tables.without_snapshot {
        let name = &table.name;
        proposal.warnings.push(format!(
            "{name} gets no new snapshot, so its changes in the gap are never published. \
             `outfall resync` can bring its topic up to date afterwards."
        ));
    }
    let outboxes =
        Vec::from_iter(diagnosis.sources.iter().filter_map(|source| connector.outboxes.get(*source)));
    let has_outboxes = !outboxes.is_empty();
    let mut warn = |text: &str| proposal.warnings.push(text.to_owned());
    if has_outboxes {
        warn("Where later events of a key are published already, its recovered rows follow them.");
    }
    if !tables.with_snapshot.is_empty() {
        warn(
            "A snapshot has no deletes, so consumers keep any row that was deleted in the gap. `outfall resync` publishes those deletes afterwards.",
        );
    }
    if has_outboxes {
        warn(
            "Unless its id is a UUID, a row whose payload has changed since it was published counts as missing. Leave it out with --where.",
        );
    }
    if diagnosis.sources.iter().any(|source| catalog.table(*source).is_none()) {
        warn("WAL messages in the gap have no table, and are never published.");
    }
    if has_outboxes {
        warn("A row of the gap that has been deleted from its table cannot be published this way.");
    }
    if outboxes.iter().any(|outbox| outbox.old_rows == OldRows::Leave) {
        warn("Rows that `backfill = false` left out count as missing too. Leave them out with --where.");
    }
    if outboxes.iter().any(|outbox| outbox.backfill_where.is_some()) {
        warn("Rows that `backfill_where` left out count as missing too. Leave them out with --where.");
    }
}

fn capitalized(mut text: String) -> String {
    if let Some(first) = text.get_mut(..1) {
        first.make_ascii_uppercase();
    }
    text
}
