//! Whether a connector has a gap, which sources have it, and what a way out must do about the slot.
//!
//! A repair touches only the sources that have the gap. It keeps the slot wherever the WAL in it can be
//! read, and where it cannot keep the slot, it first rescues the rows that can still be read.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use outfall_core::capture::OutboxEncoder;
use outfall_core::checkpoint::{BackfillPart, Checkpoint, Stage, TrackedTable};
use outfall_core::delivery::{self, StartFacts, StartPlan, source_checks};
use outfall_core::event::{DeadLetter, Lsn};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, quoted};

use super::Method;
use crate::backfill::work_table;
use crate::config::Connector;
use crate::ops::pending::SlotBacklog;
use crate::pipeline::{self, Catalog};
use crate::postgres::catalog::slot;
use crate::postgres::{Server, Session, Settings};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotStep {
    /// Go on from the checkpoint.
    Keep,
    /// Go on from where the slot stands.
    GoOnFrom(Lsn),
    Replace,
}

pub struct Diagnosis {
    /// Why the connector stops, if it does.
    pub fault: Option<Fault>,
    pub slot_step: SlotStep,
    /// The sources that the repair is for.
    pub sources: BTreeSet<usize>,
    /// Those of them whose waiting rows the stream must not bring: the gap lies somewhere among those rows,
    /// or some are published already, or the stream would stop at one.
    pub leave_stream: BTreeSet<usize>,
    pub skips_backfill: bool,
    /// The rows that wait in the slot are those beyond this. `None`: the slot cannot be read.
    pub waiting_after: Option<Checkpoint>,
    /// The connector has published none of those rows.
    pub are_unpublished: bool,
    /// By source, how many of them cannot become events.
    pub unreadable: BTreeMap<usize, u64>,
}

pub async fn diagnose(
    connector: &Arc<Connector>,
    session: &Session,
    survey: &Catalog,
    way: &Method,
    facts: &StartFacts,
) -> Result<Diagnosis, Fault> {
    let verdict = delivery::resume(facts);
    check_way(connector, session, way, facts, &verdict).await?;
    check_file(connector, session, survey, way, facts).await?;
    let code = code_of(&verdict);
    let all = BTreeSet::from_iter(0..facts.tables.len());
    let (with_gap, among_waiting) = sources_with_gap(connector, survey, facts);
    let is_narrow =
        matches!(code, Some(Code::PublicationLost | Code::PublicationChanged | Code::TopicReplaced));
    let are_unpublished = is_narrow || matches!(code, None | Some(Code::SlotAhead | Code::DeadLettersLost));
    let mut diagnosis = Diagnosis {
        fault: verdict.err(),
        slot_step: slot_step(facts, code),
        sources: if is_narrow && !with_gap.is_empty() && !facts.has_lost_dead_letters() {
            with_gap
        } else {
            all.clone()
        },
        leave_stream: if are_unpublished { among_waiting } else { all.clone() },
        skips_backfill: has_lost_backfill(connector, session, facts).await?,
        waiting_after: start_of_waiting_rows(survey, facts, are_unpublished),
        are_unpublished,
        unreadable: BTreeMap::new(),
    };
    if let Some(start) = diagnosis.waiting_after.clone().filter(|_| !matches!(way, Method::AdoptSlot)) {
        diagnosis.read_slot(connector, (session, survey), &start).await?;
    }
    let is_sound =
        diagnosis.fault.is_none() && diagnosis.slot_step == SlotStep::Keep && !diagnosis.skips_backfill;
    if is_sound && matches!(way, Method::AcceptGap) {
        return Err(
            way.refusal("the connector has no gap", "`outfall status` says what is wrong, if anything is.")
        );
    }
    if diagnosis.slot_step == SlotStep::Replace {
        (diagnosis.sources, diagnosis.leave_stream) = (all.clone(), all);
    } else if let Some(stored) = facts.checkpoint.as_ref().filter(|_| are_unpublished) {
        // A source that is new in the file has no gap. The next start settles its old rows.
        diagnosis.sources.retain(|source| facts.tables[*source].find_in(&stored.tables).is_some());
    }
    // The rows of all outboxes are numbered in one backfill, so what is left of it is found anew for each.
    if matches!(way, Method::FromTable(_))
        && let Some(stored) = &facts.checkpoint
    {
        let source_of = |part: &BackfillPart| TrackedTable::find(&facts.tables, part.table_oid, &part.table);
        diagnosis.sources.extend(stored.backfill.parts.iter().filter_map(source_of));
    }
    diagnosis.leave_stream.retain(|source| diagnosis.sources.contains(source));
    Ok(diagnosis)
}

impl Diagnosis {
    /// Some gaps show only in the stream.
    async fn read_slot(
        &mut self,
        connector: &Arc<Connector>,
        (session, survey): (&Session, &Catalog),
        start: &Checkpoint,
    ) -> Result<(), Fault> {
        survey.server.require_free_slots(1)?;
        let end = Server::mark_wal_position(session).await?;
        let note_bad_row = async |row: &DeadLetter, binding: &OutboxEncoder| {
            if row.cause.is_some()
                && connector.outboxes.get(binding.source_index()).is_some_and(|it| !it.keeps_bad_rows)
            {
                self.leave_stream.insert(binding.source_index());
            }
            Ok(())
        };
        let remainder = SlotBacklog::rows(connector, (session, survey), start, end, note_bad_row).await?;
        self.leave_stream.extend(remainder.unreadable.keys());
        self.unreadable = remainder.unreadable;
        if let Some(obstacle) = remainder.obstacle {
            self.slot_step = SlotStep::Replace;
            self.fault.get_or_insert(obstacle);
        }
        Ok(())
    }
}

fn code_of(verdict: &Result<StartPlan, Fault>) -> Option<Code> {
    match verdict {
        Err(fault) => Some(fault.code),
        Ok(StartPlan::Adopt) => Some(Code::NoCheckpoint),
        Ok(_) => None,
    }
}

async fn check_way(
    connector: &Connector,
    session: &Session,
    way: &Method,
    facts: &StartFacts,
    verdict: &Result<StartPlan, Fault>,
) -> Result<(), Fault> {
    let refuse = |cause: &str, fix: &str| Err(way.refusal(cause, fix));
    let has_usable_slot =
        facts.slot.as_ref().is_some_and(|slot| slot.invalidated.is_none()) && facts.publication.is_some();
    match way {
        Method::FromTable(_) if connector.outboxes.is_empty() && !connector.has_tables() => {
            refuse("WAL messages have no table to be read from", "Use --accept-gap.")
        }
        Method::FromTable(Some(_)) if connector.outboxes.is_empty() => {
            refuse("--where chooses among the rows of an outbox", "Leave it out.")
        }
        Method::AcceptGap if matches!(verdict, Ok(StartPlan::Fresh { .. })) => {
            refuse("the connector has never run", "Start it with `outfall run`.")
        }
        Method::AdoptSlot if !has_usable_slot => {
            refuse("it needs a valid slot and its publication", "Use --from-table or --accept-gap.")
        }
        Method::AdoptSlot if !matches!(code_of(verdict), Some(Code::NoCheckpoint | Code::OtherDatabase)) => {
            refuse(
                "the connector has a checkpoint for its slot",
                "`outfall status` says what is wrong, if anything is.",
            )
        }
        Method::AdoptSlot => match work_table::count(session, &connector.postgres.slot, 0).await? {
            0 => Ok(()),
            rows => refuse(
                &format!("outfall.backfill holds {} of an unfinished backfill", counted(rows, "row")),
                "Use --from-table to publish them, or --accept-gap.",
            ),
        },
        _ => Ok(()),
    }
}

/// Refuses a file with which the repair would leave a slot behind, or publish events without their headers.
async fn check_file(
    connector: &Connector,
    session: &Session,
    survey: &Catalog,
    way: &Method,
    facts: &StartFacts,
) -> Result<(), Fault> {
    survey.check_columns(facts.checkpoint.as_ref())?;
    let old_slot = match &facts.checkpoint {
        None if facts.slot.is_none() => return pipeline::check_not_renamed(connector, session, survey).await,
        Some(stored) if stored.source.slot != facts.source.slot => &stored.source.slot,
        _ => return Ok(()),
    };
    let settings = Settings { slot: old_slot.clone(), ..connector.postgres.clone() };
    if slot::read(session, &settings).await?.is_none() {
        return Ok(());
    }
    Err(way.refusal(
        &format!("the checkpoint is for the slot {}, which still exists, and events may wait in it", quoted(old_slot)),
        &format!("Set `postgres.slot` back. Or let the connector catch up with it, run SELECT pg_drop_replication_slot('{old_slot}'); and try again."),
    ))
}

fn slot_step(facts: &StartFacts, code: Option<Code>) -> SlotStep {
    let Some(slot) =
        facts.slot.as_ref().filter(|slot| slot.invalidated.is_none() && facts.publication.is_some())
    else {
        return SlotStep::Replace;
    };
    let has_same_publication =
        facts.checkpoint.as_ref().map(|stored| &stored.publication) == facts.publication.as_ref();
    match code {
        Some(Code::NoCheckpoint | Code::OtherDatabase) => SlotStep::GoOnFrom(slot.confirmed_lsn),
        _ if !has_same_publication => SlotStep::Replace,
        Some(Code::SlotAhead) => SlotStep::GoOnFrom(slot.confirmed_lsn),
        None
        | Some(
            Code::PublicationLost | Code::PublicationChanged | Code::TopicReplaced | Code::DeadLettersLost,
        ) => SlotStep::Keep,
        Some(_) => SlotStep::Replace,
    }
}

/// The sources that have a gap of their own, and those of them whose gap may lie among the rows that wait.
fn sources_with_gap(
    connector: &Connector,
    survey: &Catalog,
    facts: &StartFacts,
) -> (BTreeSet<usize>, BTreeSet<usize>) {
    let (mut with_gap, mut among_waiting) = (BTreeSet::new(), BTreeSet::new());
    let Some(stored) = &facts.checkpoint else { return (with_gap, among_waiting) };
    let changed = source_checks::changed_publications(stored, &facts.sources.publication_versions);
    let replaced = Vec::from_iter(delivery::replaced_topics(stored, &facts.topic_ids));
    for (source, (table, feed)) in facts.tables.iter().zip(connector.sources()).enumerate() {
        let Some(known) = table.find_in(&stored.tables).map(|at| &stored.tables[at]) else { continue };
        let is_apart = facts.table_publication_sources.contains(&source);
        let publication = if is_apart { facts.table_publication } else { Some(stored.publication.oid) };
        let was_unpublished = known.membership != table.membership
            || (is_apart && stored.table_publication.is_some() && survey.tables_from(stored).is_none())
            || (survey.table(source).is_some() && publication.is_some_and(|oid| changed.contains(&oid)));
        let is_rewritten = feed.outbox().is_some_and(|outbox| outbox.rewrite.is_some());
        let has_lost_topic = replaced.iter().any(|topic| is_rewritten || feed.topics().matches(topic));
        if was_unpublished {
            among_waiting.insert(source);
        }
        if was_unpublished || has_lost_topic || known.left || known.has_lost_rows {
            with_gap.insert(source);
        }
    }
    (with_gap, among_waiting)
}

fn start_of_waiting_rows(survey: &Catalog, facts: &StartFacts, are_unpublished: bool) -> Option<Checkpoint> {
    let slot_lsn = facts.slot.as_ref().filter(|slot| slot.invalidated.is_none())?.confirmed_lsn;
    let Some(stored) = facts.checkpoint.as_ref().filter(|_| are_unpublished) else {
        let mut start = survey.first_checkpoint(slot_lsn, facts.source.clone(), facts.publication.clone()?);
        start.table_publication = None;
        return Some(start);
    };
    let mut start = Checkpoint { stage: Stage::Final, ..stored.clone() };
    if slot_lsn > start.lsn {
        (start.lsn, start.cursor, start.last_transaction) = (slot_lsn, None, None);
    }
    // The stretch that is read again may hold rows of a source that was passed over the first time.
    let next_commit = start.first_uncovered_commit();
    start.tables.iter_mut().filter(|table| table.left).for_each(|table| table.from = next_commit);
    Some(start)
}

async fn has_lost_backfill(
    connector: &Connector,
    session: &Session,
    facts: &StartFacts,
) -> Result<bool, Fault> {
    let Some(waiting) =
        facts.checkpoint.as_ref().map(|stored| &stored.backfill).filter(|it| it.remaining() > 0)
    else {
        return Ok(false);
    };
    let has_source =
        |part: &BackfillPart| TrackedTable::find(&facts.tables, part.table_oid, &part.table).is_some();
    Ok(!waiting.parts.iter().all(has_source)
        || work_table::count(session, &connector.postgres.slot, waiting.done).await? < waiting.remaining())
}
