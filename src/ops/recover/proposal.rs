//! What a recovery would do and what it would cost, worked out without changing anything.

use std::sync::Arc;

use super::{Remedy, Way, choose, missing, tables_to_read};
use crate::event::text::{counted, quoted, size};
use crate::event::{Code, Fault};
use crate::ops::Proposal;
use crate::postgres::backfill::View;
use crate::postgres::{Replication, Session, slot};
use crate::run::{Connector, Survey};

pub async fn propose(connector: &Arc<Connector>, way: &Way) -> Result<Proposal, Fault> {
    let settings = &connector.postgres;
    let session = Session::connect(&settings.conninfo).await?;
    let (survey, (_, identity)) =
        (Survey::sound(&session, connector).await?, Replication::connect(&session).await?);
    let slot = slot::read(&session, settings).await?;
    let (facts, verdict) = survey.forecast(&session, connector, &identity, slot.as_ref()).await?;
    let is_running = slot.as_ref().is_some_and(|state| state.holder.is_some());
    let remedy = choose(connector, &session, way, &facts, &verdict).await?;
    let (mut steps, mut warnings, name) = (Vec::new(), Vec::new(), quoted(&settings.slot));
    if let Err(fault) = &verdict {
        warnings.push(format!("The connector stops because {}.", fault.cause));
        if fault.code == Code::OtherDatabase {
            warnings.push("If that other database still has its connector, this takes the checkpoint from it, and stops it.".into());
        }
    }
    if is_running {
        steps.push("Take the slot from the running instance. It carries on afterwards.".into());
    }
    if !survey.plan_publications(&session, settings).await?.is_empty() {
        steps.push("Put every table into its publication.".into());
    }
    let waiting = facts.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.backfill.remaining());
    steps.push(match (remedy, &slot) {
        (Remedy::NewSlot, None) => format!("Make the slot {name} at the present end of the WAL."),
        (Remedy::NewSlot, Some(state)) => {
            format!(
                "Replace the slot {name} with one at the present end of the WAL, passing over {} of WAL.",
                size(state.unconfirmed_bytes)
            )
        }
        (Remedy::MoveToSlot(lsn), _) => format!("Go on from {lsn}, where the slot {name} stands."),
        (Remedy::SetAside, _) => {
            "Keep that event as a dead letter when the connector comes to it, and go on.".into()
        }
        (Remedy::Retrack, _) => "Go on from the checkpoint, with the publication as it is now.".into(),
        (Remedy::SkipBackfill, _) => format!(
            "Give up the {} left of the backfill, and go on with the stream.",
            counted(waiting, "row")
        ),
    });
    if facts.checkpoint.is_none() {
        warnings.push("Each topic's pinned partition count is worked out from its newest records. Where they cannot be read, keys are spread over all its partitions.".into());
    }
    match way {
        Way::FromTable(condition) => {
            let view = View::open(session.sibling().await?, None).await?;
            let missing = missing::find(connector, &survey, &view, condition.as_deref()).await?;
            for selection in &missing.selections {
                let rows = counted(view.count(selection.table, &selection.condition).await?, "row");
                steps.push(format!(
                    "Publish the rows of {} that the topics lack, before any new ones: {rows} at present.",
                    selection.table.name
                ));
            }
            let (again, others) = tables_to_read(connector, &survey, condition.as_deref());
            steps.extend(again.iter().map(|table| format!("Take a new snapshot of {}.", table.name)));
            warnings.extend(others.iter().map(|table| {
                format!("{} gets no new snapshot, so its changes in the gap are never published.", table.name)
            }));
            warnings.extend(again.first().map(|_| {
                "A snapshot has no deletes, so consumers keep any row that was deleted in the gap.".into()
            }));
            warnings.extend(
                connector
                    .messages
                    .first()
                    .map(|_| "WAL messages in the gap have no table, and are never published.".into()),
            );
            warnings.push("A row that has been deleted from its table cannot be published this way.".into());
            if connector.outboxes.iter().any(|outbox| outbox.old_rows == crate::capture::OldRows::Leave) {
                warnings.push("Rows that `backfill = false` left out count as missing too. Leave them out with --where.".into());
            }
            warnings.extend(missing.warnings.into_iter().map(sentence));
        }
        _ if facts.checkpoint.is_none() && remedy != Remedy::NewSlot => {
            warnings.push("Events that were published but not yet confirmed to the slot are published again. --from-table avoids that.".into());
        }
        Way::AcceptGap => {
            warnings.push("The rows in the gap are never published. --from-table would publish them.".into())
        }
        Way::DeadLetter(_) => warnings
            .push("Later events of its entity are held behind it, until it is retried or discarded.".into()),
        Way::AdoptSlot => {}
    }
    Ok(Proposal { steps, warnings })
}

fn sentence(mut text: String) -> String {
    text.get_mut(..1).map(str::make_ascii_uppercase);
    text
}
