//! Finds out whether a connector has a gap, which sources have it, and what a repair must do with the slot.
//!
//! A repair touches only the sources that have the gap. It keeps the slot whenever the slot's WAL can be read.
//! If it must replace the slot, it first rescues the rows that can still be read from it.
//!
//! A "waiting row" is one that is still in the slot, or in an unfinished backfill.

use std::collections::{BTreeMap, BTreeSet};

use outfall_core::capture::OutboxEncoder;
use outfall_core::checkpoint::{BackfillPart, Checkpoint, Stage, TrackedTable};
use outfall_core::delivery::{self, StartFacts, StartPlan, source_checks};
use outfall_core::event::{DeadLetter, Lsn};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, quoted};

use super::method::Method;
use crate::backfill::{copy, work_table};
use crate::ops::inspection::Database;
use crate::ops::slot_backlog::{SlotBacklog, Stretch, skip_to};
use crate::pipeline::{self, Catalog};
use crate::postgres::catalog::slot;
use crate::postgres::catalog::table::Table;
use crate::postgres::{Server, Settings};

const SEE_STATUS: &str = "`outfall status` says what is wrong, if anything is.";

/// What a repair does with the slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotStep {
    /// Keep the slot, and continue from the checkpoint.
    Keep,
    /// Keep the slot, and continue from its position.
    ContinueFrom(Lsn),
    /// Create a new slot at the end of the WAL.
    Replace,
}

pub struct Diagnosis {
    /// Why the connector stops, if it does.
    pub fault: Option<Fault>,
    pub slot_step: SlotStep,
    /// The sources that the repair is for.
    pub sources: BTreeSet<usize>,
    /// Those of `sources` whose waiting rows the stream must skip. Either the gap lies somewhere among those
    /// rows, or some of them are already published, or the stream would stop at one of them.
    pub skipped_in_stream: BTreeSet<usize>,
    /// An unfinished backfill has lost rows or a source, so it cannot continue.
    pub has_lost_backfill: bool,
    /// The rows that wait in the slot are those beyond this checkpoint. `None` if the slot cannot be read.
    pub waiting_after: Option<Checkpoint>,
    /// It is certain that the connector has published none of the rows that wait in the slot.
    pub waiting_rows_are_unpublished: bool,
    /// For each source, how many of the rows in the slot cannot become events.
    pub unreadable_rows: BTreeMap<usize, u64>,
}

/// The ordinary tables that a repair is for.
#[derive(Default)]
pub struct OrdinaryTables<'a> {
    pub with_snapshot: Vec<&'a Table>,
    pub without_snapshot: Vec<&'a Table>,
}

/// Fails if `method` does not apply to the connector's state.
pub async fn diagnose(
    database: Database<'_>,
    method: &Method,
    facts: &StartFacts,
) -> Result<Diagnosis, Fault> {
    let plan = delivery::resume(facts);
    check_method(database, method, facts, &plan).await?;
    check_file(database, method, facts).await?;
    let code = fault_code(&plan);
    let all_sources = BTreeSet::from_iter(0..facts.tables.len());
    let gaps = SourceGaps::find(database, facts);
    let is_per_source =
        matches!(code, Some(Code::PublicationLost | Code::PublicationChanged | Code::TopicReplaced));
    let are_unpublished =
        is_per_source || matches!(code, None | Some(Code::SlotAhead | Code::DeadLettersLost));
    let spares_other_sources = is_per_source && !gaps.anywhere.is_empty() && !facts.has_lost_dead_letters();
    let mut diagnosis = Diagnosis {
        fault: plan.err(),
        slot_step: slot_step(facts, code),
        sources: if spares_other_sources { gaps.anywhere } else { all_sources.clone() },
        skipped_in_stream: if are_unpublished { gaps.among_waiting_rows } else { all_sources.clone() },
        has_lost_backfill: has_lost_backfill(database, facts).await?,
        waiting_after: start_of_waiting_rows(database.catalog, facts, are_unpublished),
        waiting_rows_are_unpublished: are_unpublished,
        unreadable_rows: BTreeMap::new(),
    };
    if !matches!(method, Method::AdoptSlot)
        && let Some(start) = diagnosis.waiting_after.clone()
    {
        diagnosis.read_slot(database, &start).await?;
    }
    let is_healthy =
        diagnosis.fault.is_none() && diagnosis.slot_step == SlotStep::Keep && !diagnosis.has_lost_backfill;
    if is_healthy && matches!(method, Method::AcceptGap) {
        return Err(method.refusal("the connector has no gap", SEE_STATUS));
    }
    if diagnosis.slot_step == SlotStep::Replace {
        diagnosis.sources = all_sources.clone();
        diagnosis.skipped_in_stream = all_sources;
    } else if are_unpublished && let Some(stored) = &facts.checkpoint {
        // A source that is new in the connector file has no gap. The next start handles its existing rows.
        diagnosis.sources.retain(|source| facts.tables[*source].find_in(&stored.tables).is_some());
    }
    // The rows of all outboxes are numbered in one backfill, which `--from-table` replaces. So every source in
    // that backfill needs its remaining rows found again.
    if method.reads_tables()
        && let Some(stored) = &facts.checkpoint
    {
        diagnosis.sources.extend(stored.backfill.parts.iter().filter_map(|part| source_of(facts, part)));
    }
    diagnosis.skipped_in_stream.retain(|source| diagnosis.sources.contains(source));
    Ok(diagnosis)
}

impl Diagnosis {
    /// Whether the repair publishes rows before the stream. With any method, a slot that is replaced has its
    /// rows rescued.
    pub fn publishes_rows(&self, method: &Method) -> bool {
        method.reads_tables() || (self.slot_step == SlotStep::Replace && self.waiting_after.is_some())
    }

    /// Decides which ordinary tables get a new snapshot. A table without a key gets none, because a row that is
    /// published again would look like a new row. With `--where` no table gets one, because the condition is
    /// about an outbox's rows.
    pub fn ordinary_tables<'a>(&self, database: Database<'a>, method: &Method) -> OrdinaryTables<'a> {
        let Database { connector, catalog, .. } = database;
        let mut tables = OrdinaryTables::default();
        for (source, table) in (catalog.outbox_tables.len()..).zip(&catalog.ordinary_tables) {
            if !self.sources.contains(&source) {
                continue;
            }
            if matches!(method, Method::FromTable(None)) && copy::is_read_in_chunks(connector, source, table)
            {
                tables.with_snapshot.push(table);
            } else {
                tables.without_snapshot.push(table);
            }
        }
        tables
    }

    /// Reads a copy of the slot, because some problems show only in the stream.
    async fn read_slot(&mut self, database: Database<'_>, start: &Checkpoint) -> Result<(), Fault> {
        database.catalog.server.require_free_slots(1)?;
        let end = Server::mark_wal_position(database.session).await?;
        let note_bad_row = async |row: &DeadLetter, encoder: &OutboxEncoder| {
            let outbox = database.connector.outboxes.get(encoder.source_index());
            let would_stop_run = row.cause.is_some() && outbox.is_some_and(|outbox| !outbox.keeps_bad_rows);
            if would_stop_run {
                self.skipped_in_stream.insert(encoder.source_index());
            }
            Ok(())
        };
        let unread = SlotBacklog::rows(database, Stretch { after: start, end }, note_bad_row).await?;
        self.skipped_in_stream.extend(unread.rows_by_source.keys());
        self.unreadable_rows = unread.rows_by_source;
        if let Some(fault) = unread.fault {
            self.slot_step = SlotStep::Replace;
            self.fault.get_or_insert(fault);
        }
        Ok(())
    }
}

/// Returns the code of the fault that stops the connector. A slot that a start would adopt counts as one with
/// no checkpoint.
fn fault_code(plan: &Result<StartPlan, Fault>) -> Option<Code> {
    match plan {
        Err(fault) => Some(fault.code),
        Ok(StartPlan::Adopt) => Some(Code::NoCheckpoint),
        Ok(_) => None,
    }
}

async fn check_method(
    database: Database<'_>,
    method: &Method,
    facts: &StartFacts,
    plan: &Result<StartPlan, Fault>,
) -> Result<(), Fault> {
    let Database { connector, session, .. } = database;
    let refuse = |cause: &str, fix: &str| Err(method.refusal(cause, fix));
    let has_usable_slot = valid_slot_lsn(facts).is_some() && facts.publication.is_some();
    match method {
        Method::FromTable(_) if connector.outboxes.is_empty() && !connector.has_tables() => {
            refuse("WAL messages have no table to be read from", "Use --accept-gap.")
        }
        Method::FromTable(Some(_)) if connector.outboxes.is_empty() => {
            refuse("--where chooses among the rows of an outbox", "Leave it out.")
        }
        Method::AcceptGap if matches!(plan, Ok(StartPlan::Fresh { .. })) => {
            refuse("the connector has never run", "Start it with `outfall run`.")
        }
        Method::AdoptSlot if !has_usable_slot => {
            refuse("it needs a valid slot and its publication", "Use --from-table or --accept-gap.")
        }
        Method::AdoptSlot if !matches!(fault_code(plan), Some(Code::NoCheckpoint | Code::OtherDatabase)) => {
            refuse("the connector has a checkpoint for its slot", SEE_STATUS)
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

/// Refuses a connector file with which the repair would abandon a slot, or publish events without their headers.
async fn check_file(database: Database<'_>, method: &Method, facts: &StartFacts) -> Result<(), Fault> {
    let Database { connector, session, catalog } = database;
    catalog.check_columns(facts.checkpoint.as_ref())?;
    let old_slot = match &facts.checkpoint {
        None if facts.slot.is_none() => {
            return pipeline::check_not_renamed(connector, session, catalog).await;
        }
        Some(stored) if stored.source.slot != facts.source.slot => &stored.source.slot,
        _ => return Ok(()),
    };
    let settings = Settings { slot: old_slot.clone(), ..connector.postgres.clone() };
    if slot::read(session, &settings).await?.is_none() {
        return Ok(());
    }
    let cause = format!(
        "the checkpoint is for the slot {}, which still exists, and events may wait in it",
        quoted(old_slot)
    );
    let fix = format!(
        "Set `postgres.slot` back. Or let the connector catch up with it, run \
         SELECT pg_drop_replication_slot('{old_slot}'); and try again."
    );
    Err(method.refusal(&cause, &fix))
}

/// Returns the slot's position, or `None` if the slot is missing or invalidated.
fn valid_slot_lsn(facts: &StartFacts) -> Option<Lsn> {
    facts.slot.as_ref().filter(|slot| slot.invalidated.is_none()).map(|slot| slot.confirmed_lsn)
}

fn slot_step(facts: &StartFacts, code: Option<Code>) -> SlotStep {
    let (Some(slot_lsn), Some(publication)) = (valid_slot_lsn(facts), &facts.publication) else {
        return SlotStep::Replace;
    };
    let has_same_publication =
        facts.checkpoint.as_ref().is_some_and(|stored| stored.publication == *publication);
    match code {
        Some(Code::NoCheckpoint | Code::OtherDatabase) => SlotStep::ContinueFrom(slot_lsn),
        _ if !has_same_publication => SlotStep::Replace,
        Some(Code::SlotAhead) => SlotStep::ContinueFrom(slot_lsn),
        None
        | Some(
            Code::PublicationLost | Code::PublicationChanged | Code::TopicReplaced | Code::DeadLettersLost,
        ) => SlotStep::Keep,
        Some(_) => SlotStep::Replace,
    }
}

/// The sources that have a gap of their own, as opposed to a gap of the whole slot.
#[derive(Default)]
struct SourceGaps {
    anywhere: BTreeSet<usize>,
    /// Those whose gap may lie among the rows that wait, because a publication may not have sent them for a time.
    among_waiting_rows: BTreeSet<usize>,
}

impl SourceGaps {
    fn find(database: Database<'_>, facts: &StartFacts) -> SourceGaps {
        let Database { connector, catalog, .. } = database;
        let mut gaps = SourceGaps::default();
        let Some(stored) = &facts.checkpoint else { return gaps };
        let altered = source_checks::changed_publications(stored, &facts.sources.publication_versions);
        let replaced_topics = Vec::from_iter(delivery::replaced_topics(stored, &facts.topic_ids));
        let has_lost_table_publication =
            stored.table_publication.is_some() && catalog.table_publication_start(stored).is_none();
        for (index, (table, source)) in facts.tables.iter().zip(connector.sources()).enumerate() {
            let Some(known) = table.find_in(&stored.tables).map(|at| &stored.tables[at]) else { continue };
            let uses_table_publication = facts.table_publication_sources.contains(&index);
            let publication_oid =
                if uses_table_publication { facts.table_publication } else { Some(stored.publication.oid) };
            let was_out_of_publication = known.membership != table.membership
                || (uses_table_publication && has_lost_table_publication)
                || (catalog.table(index).is_some()
                    && publication_oid.is_some_and(|oid| altered.contains(&oid)));
            // A rewrite can send an event to any topic.
            let is_rewritten = source.outbox().is_some_and(|outbox| outbox.transforms.renames_topics());
            let has_lost_topic =
                replaced_topics.iter().any(|topic| is_rewritten || source.topics().matches(topic));
            if was_out_of_publication {
                gaps.among_waiting_rows.insert(index);
            }
            if was_out_of_publication || has_lost_topic || known.left || known.has_lost_rows {
                gaps.anywhere.insert(index);
            }
        }
        gaps
    }
}

/// Returns the value of [`Diagnosis::waiting_after`].
fn start_of_waiting_rows(catalog: &Catalog, facts: &StartFacts, are_unpublished: bool) -> Option<Checkpoint> {
    let slot_lsn = valid_slot_lsn(facts)?;
    let Some(stored) = facts.checkpoint.as_ref().filter(|_| are_unpublished) else {
        // No checkpoint can be trusted, so everything in the slot counts as waiting.
        let mut start = catalog.first_checkpoint(slot_lsn, facts.source.clone(), facts.publication.clone()?);
        start.table_publication = None;
        return Some(start);
    };
    let mut start = Checkpoint { stage: Stage::Final, ..stored.clone() };
    if slot_lsn > start.lsn {
        skip_to(&mut start, slot_lsn);
    }
    // The WAL that is read again may hold rows of a removed source, which were skipped the first time.
    let next_commit = start.first_uncovered_commit();
    for table in start.tables.iter_mut().filter(|table| table.left) {
        table.from = next_commit;
    }
    Some(start)
}

fn source_of(facts: &StartFacts, part: &BackfillPart) -> Option<usize> {
    TrackedTable::find(&facts.tables, part.table_oid, &part.table)
}

async fn has_lost_backfill(database: Database<'_>, facts: &StartFacts) -> Result<bool, Fault> {
    let Some(Checkpoint { backfill, .. }) = &facts.checkpoint else { return Ok(false) };
    if backfill.remaining() == 0 {
        return Ok(false);
    }
    if backfill.parts.iter().any(|part| source_of(facts, part).is_none()) {
        return Ok(true);
    }
    let slot = &database.connector.postgres.slot;
    Ok(work_table::count(database.session, slot, backfill.done).await? < backfill.remaining())
}
