//! Whether a connector has a gap, and which remedy a way out comes down to.
//!
//! `--accept-gap` can throw events away, so it acts only on a gap that has been seen. Some gaps show
//! only in the stream or in the working table, and those are looked at too.

use std::sync::Arc;

use super::Way;
use crate::delivery::{Facts, Plan};
use crate::event::text::counted;
use crate::event::{Class, Code, Fault, Lsn};
use crate::ops::pending::Pending;
use crate::postgres::{Session, backfill};
use crate::run::Connector;

/// The old slot is kept wherever it still holds rows that a new one would not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    NewSlot,
    MoveToSlot(Lsn),
    /// Go on from the checkpoint, with the publication and the dead letters as they are now.
    Retrack,
    SkipBackfill,
    SetAside,
}

pub async fn choose(
    connector: &Arc<Connector>,
    session: &Session,
    way: &Way,
    facts: &Facts,
    verdict: &Result<Plan, Fault>,
) -> Result<Remedy, Fault> {
    let refuse = |cause: &str, fix: &str| {
        Err(Fault::new(Code::PostgresSetup, format!("`{}` does not apply: {cause}", way.command()), fix))
    };
    let code = verdict
        .as_ref()
        .err()
        .map(|fault| fault.code)
        .or((*verdict == Ok(Plan::Adopt)).then_some(Code::NoCheckpoint));
    let usable_slot =
        facts.slot.as_ref().filter(|slot| slot.invalidated.is_none() && facts.publication.is_some());
    let same_publication =
        facts.checkpoint.as_ref().map(|checkpoint| &checkpoint.publication) == facts.publication.as_ref();
    match (way, usable_slot, code) {
        (Way::FromTable(_), ..) if connector.outboxes.is_empty() && !connector.has_tables() => {
            refuse("WAL messages have no table to be read from", "Use --accept-gap.")
        }
        (Way::FromTable(Some(_)), ..) if connector.outboxes.is_empty() => {
            refuse("--where chooses among the rows of an outbox", "Leave it out.")
        }
        (Way::DeadLetter(_), ..) if connector.sections().next().is_none() => refuse(
            "the changes of a [[table]] are never dead letters",
            "Mend what the connector's message names.",
        ),
        (Way::FromTable(_), ..) => Ok(Remedy::NewSlot),
        (Way::AdoptSlot, Some(slot), Some(Code::NoCheckpoint | Code::OtherDatabase)) => {
            match backfill::count(session, &connector.postgres.slot, 0).await? {
                0 => Ok(Remedy::MoveToSlot(slot.confirmed_lsn)),
                rows => refuse(
                    &format!("outfall.backfill holds {} of an unfinished backfill", counted(rows, "row")),
                    "Use --from-table to publish them, or --accept-gap.",
                ),
            }
        }
        (Way::AdoptSlot, Some(_), _) => refuse(
            "the connector has a checkpoint for its slot",
            "`outfall status` says what is wrong, if anything is.",
        ),
        (Way::AdoptSlot, None, _) => {
            refuse("it needs a valid slot and its publication", "Use --from-table or --accept-gap.")
        }
        (Way::DeadLetter(position), ..) => match (verdict, &facts.checkpoint) {
            (Err(fault), _) => Err(fault.clone()),
            (_, Some(checkpoint))
                if position.generation == checkpoint.generation && *position > checkpoint.boundary() =>
            {
                Ok(Remedy::SetAside)
            }
            _ => refuse(
                "no event at that position is waiting to be published",
                "Take the position from the message of the connector's latest stop.",
            ),
        },
        (Way::AcceptGap, Some(slot), Some(Code::NoCheckpoint)) => Ok(Remedy::MoveToSlot(slot.confirmed_lsn)),
        (Way::AcceptGap, Some(slot), Some(Code::SlotAhead)) if same_publication => {
            Ok(Remedy::MoveToSlot(slot.confirmed_lsn))
        }
        (Way::AcceptGap, Some(_), Some(Code::PublicationLost | Code::DeadLettersLost))
            if same_publication =>
        {
            Ok(Remedy::Retrack)
        }
        (Way::AcceptGap, ..) => match verdict {
            Err(_) => Ok(Remedy::NewSlot),
            Ok(Plan::Fresh { .. } | Plan::Adopt) => {
                refuse("the connector has never run", "Start it with `outfall run`.")
            }
            Ok(Plan::Stream(checkpoint) | Plan::Backfill(checkpoint) | Plan::Extend { checkpoint, .. }) => {
                let (waiting, has_left) = (&checkpoint.backfill, |oid| {
                    checkpoint.tables.iter().any(|table| table.oid == oid && table.left)
                });
                if waiting.parts.iter().any(|part| has_left(part.table_oid))
                    || (waiting.remaining() > 0
                        && backfill::count(session, &connector.postgres.slot, waiting.done).await?
                            < waiting.remaining())
                {
                    return Ok(Remedy::SkipBackfill);
                }
                match Pending::open(connector, session)
                    .await?
                    .read(connector, session, checkpoint, |_, _| Ok(()))
                    .await
                {
                    Ok(()) => refuse(
                        "the connector has no gap",
                        "`outfall status` says what is wrong, if anything is.",
                    ),
                    Err(fault)
                        if fault.class == Class::NeedsPerson
                            && !matches!(fault.code, Code::PostgresSetup | Code::PostgresDenied) =>
                    {
                        Ok(Remedy::NewSlot)
                    }
                    Err(fault) => Err(fault),
                }
            }
        },
    }
}
