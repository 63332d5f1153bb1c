//! What a recovery would do and what it would cost, worked out without changing anything.

use std::sync::Arc;

use outfall_core::capture::OldRows;
use outfall_core::checkpoint::{Checkpoint, TrackedTable};
use outfall_core::delivery::{self, StartFacts};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, format_bytes, quoted};

use super::diagnosis::{Diagnosis, SlotStep, diagnose};
use super::missing::{self, MissingRows};
use super::{Method, departed_sources, tables_to_read, waiting_rows};
use crate::backfill::work_table::{Selection, SnapshotSession};
use crate::config::Connector;
use crate::dead_letters::set_aside;
use crate::ops::Proposal;
use crate::ops::repair_session::Purpose;
use crate::pipeline::Catalog;
use crate::postgres::catalog::slot;
use crate::postgres::{Replication, Server, Session};

pub async fn propose(connector: &Arc<Connector>, way: &Method) -> Result<Proposal, Fault> {
    let settings = &connector.postgres;
    let session = Session::connect(&settings.conninfo).await?;
    let survey = Purpose::Recover.survey(&session, connector).await?;
    let (_, identity) = Replication::connect(&session).await?;
    let slot = slot::read(&session, settings).await?;
    let (facts, _) = survey.forecast(&session, connector, &identity, slot.as_ref()).await?;
    Purpose::Recover.check(&facts)?;
    let mut plan = Proposal::default();
    if slot.as_ref().is_some_and(|state| state.holder.is_some()) {
        plan.steps.push("Take the slot from the running instance. It carries on afterwards.".into());
    }
    if let Method::DeadLetter(position) = way {
        set_aside::check(connector, (&session, &survey), &facts, *position).await?;
        plan.steps.push("Keep that event as a dead letter when the connector comes to it, and go on.".into());
        plan.warnings
            .push("Later events of its entity are held behind it, until it is retried or discarded.".into());
        return Ok(plan);
    }

    let diagnosis = diagnose(connector, &session, &survey, way, &facts).await?;
    if let Some(fault) = &diagnosis.fault {
        plan.warnings.push(format!("The connector stops because {}.", fault.cause));
        if fault.code == Code::OtherDatabase {
            plan.warnings.push("If that other database still has its connector, this takes the checkpoint from it, and stops it.".into());
        }
    }
    plan.warnings.extend(further_costs(&session, &survey, &facts, &diagnosis).await?);
    if !survey.plan_publications(&session, settings).await?.is_empty() {
        plan.steps.push("Put every table into its publication.".into());
    }
    let name = quoted(&settings.slot);
    plan.steps.push(match (diagnosis.slot_step, &slot) {
        (SlotStep::Replace, None) => format!("Make the slot {name} at the present end of the WAL."),
        (SlotStep::Replace, Some(state)) => format!(
            "Replace the slot {name} with one at the present end of the WAL, passing over {} of WAL.",
            format_bytes(state.unconfirmed_bytes)
        ),
        (SlotStep::GoOnFrom(lsn), _) => format!("Go on from {lsn}, where the slot {name} stands."),
        (SlotStep::Keep, _) => {
            format!("Go on from the checkpoint. The slot {name} stays, with the events that wait in it.")
        }
    });
    if diagnosis.skips_backfill && !matches!(way, Method::FromTable(_)) {
        let waiting = facts.checkpoint.as_ref().map_or(0, |stored| stored.backfill.remaining());
        plan.steps.push(format!(
            "Give up the {} left of the backfill, and go on with the stream.",
            counted(waiting, "row")
        ));
    }
    if facts.checkpoint.is_none() {
        plan.warnings.push("Each topic's pinned partition count is worked out from its newest records. Where they cannot be read, keys are spread over all its partitions.".into());
    }
    if way.publishes_rows(&diagnosis) {
        count_rows(connector, (&session, &survey), (way, &diagnosis), facts.checkpoint.as_ref(), &mut plan)
            .await?;
    }
    match way {
        Method::FromTable(_) => describe_limits(connector, &survey, way, &diagnosis, &mut plan),
        _ if !diagnosis.are_unpublished && diagnosis.slot_step != SlotStep::Replace => {
            plan.warnings.push("Events that were published but not yet confirmed to the slot are published again. --from-table avoids that.".into());
        }
        _ => {
            let names =
                diagnosis.sources.iter().take(30).map(|source| facts.tables[*source].name.to_string());
            let names = Vec::from_iter(names).join(", ");
            plan.warnings.push(format!("The rows in the gap are never published. --from-table would publish them. It concerns {names}."));
        }
    }
    Ok(plan)
}

/// What the repair also accepts, beyond the fault that the connector stops with.
async fn further_costs(
    session: &Session,
    survey: &Catalog,
    facts: &StartFacts,
    diagnosis: &Diagnosis,
) -> Result<Vec<String>, Fault> {
    if let Some(stored) = &facts.checkpoint {
        let code = diagnosis.fault.as_ref().map(|fault| fault.code);
        let gaps = delivery::independent_gaps(stored, facts).into_iter().filter(|gap| Some(gap.code) != code);
        return Ok(gaps.map(|gap| format!("Besides, {}.", gap.cause)).collect());
    }
    let others = departed_sources(session, survey).await?;
    let warn = |TrackedTable { name, .. }: &TrackedTable| {
        format!(
            "The publication also has {name}, which this file lacks. If the file is out of date, this passes over that table's events."
        )
    };
    Ok(others.iter().take(30).map(warn).collect())
}

async fn count_rows(
    connector: &Arc<Connector>,
    (session, survey): (&Session, &Catalog),
    (way, diagnosis): (&Method, &Diagnosis),
    stored: Option<&Checkpoint>,
    plan: &mut Proposal,
) -> Result<(), Fault> {
    let end = Server::mark_wal_position(session).await?;
    let view = SnapshotSession::open(session.connect_again().await?, None).await?;
    let missing = missing::find(connector, (session, survey), (&view, end), (way, diagnosis), stored).await?;
    let tracked = survey.tracked();
    for MissingRows { source, rescue, from_table } in &missing.sources {
        let name = &tracked[*source].name;
        if let rows @ 1.. = missing.waiting.count(*source, rescue).await? {
            plan.steps.push(format!("Rescue the rows of {name} that wait in the slot or in a backfill, and publish them first: {} at present.", counted(rows, "row")));
        }
        if let Some(rows) = diagnosis.unreadable.get(source) {
            plan.warnings.push(format!(
                "The slot has {} of {name} that this file cannot make events of. Each is lost, unless --from-table finds it in the table.",
                counted(*rows, "row")
            ));
        }
        if let Some((Selection { table, condition, .. }, id)) = from_table {
            let condition = format!("{condition} AND {}", waiting_rows::comes_from_table(*source, table, id));
            let rows = counted(view.count(table, &condition).await?, "row");
            plan.steps.push(format!(
                "Publish the rows of {name} that the topics lack, before any new ones: {rows} at present."
            ));
        }
    }
    plan.warnings.extend(missing.warnings.into_iter().map(sentence));
    Ok(())
}

/// What `--from-table` does for ordinary tables, and what it cannot bring back.
fn describe_limits(
    connector: &Connector,
    survey: &Catalog,
    way: &Method,
    diagnosis: &Diagnosis,
    plan: &mut Proposal,
) {
    let (again, others) = tables_to_read(connector, survey, way, diagnosis);
    plan.steps.extend(again.iter().map(|table| format!("Take a new snapshot of {}.", table.name)));
    for table in others {
        plan.warnings.push(format!(
            "{} gets no new snapshot, so its changes in the gap are never published.",
            table.name
        ));
    }
    let outboxes =
        Vec::from_iter(diagnosis.sources.iter().filter_map(|source| connector.outboxes.get(*source)));
    let has_messages = diagnosis.sources.iter().any(|source| survey.table(*source).is_none());
    let limits = [
        (
            !outboxes.is_empty(),
            "Where later events of a key are published already, its recovered rows follow them.",
        ),
        (
            !again.is_empty(),
            "A snapshot has no deletes, so consumers keep any row that was deleted in the gap.",
        ),
        (
            !outboxes.is_empty(),
            "Unless its id is a UUID, a row whose payload has changed since it was published counts as missing. Leave it out with --where.",
        ),
        (has_messages, "WAL messages in the gap have no table, and are never published."),
        (
            !outboxes.is_empty(),
            "A row of the gap that has been deleted from its table cannot be published this way.",
        ),
        (
            outboxes.iter().any(|outbox| outbox.old_rows == OldRows::Leave),
            "Rows that `backfill = false` left out count as missing too. Leave them out with --where.",
        ),
    ];
    plan.warnings.extend(limits.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.to_owned()));
}

fn sentence(mut text: String) -> String {
    text.get_mut(..1).map(str::make_ascii_uppercase);
    text
}
