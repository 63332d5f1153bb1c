//! Decides how a run starts, by comparing the state of Postgres with the checkpoint.
//!
//! A run publishes the events that the checkpoint does not cover. That is exactly once only if Postgres can
//! still send all of those events, and if its LSNs still mean the commits that they meant before.
//!
//! Outfall itself maintains two invariants. A checkpoint is saved before its slot is created, and the slot is
//! confirmed only up to a saved checkpoint. So a run that crashes cannot leave a slot without a checkpoint, a
//! slot above its checkpoint, or a final checkpoint without its slot. Each of those states shows that something
//! else has interfered, and that events may be missing. The answer is then a fault, and never a guess.
//!
//! | Checkpoint | Slot | Result |
//! |---|---|---|
//! | None | None | A first start, unless the connector is known to have run before |
//! | None | Exists | `no-checkpoint`, unless the connector is configured to adopt the slot |
//! | Provisional | None | The first start was interrupted, and begins again |
//! | Recovering | None | `unfinished-recovery` |
//! | Provisional or recovering | At the checkpoint | The checkpoint becomes final, and the run continues |
//! | Final | At or below the checkpoint | The run continues |
//! | Final | Above the checkpoint | `slot-ahead` |
//! | Final | None | `slot-lost` |
//!
//! Before a run continues, the timeline, the publications, the sources, the topics and the dead letters must
//! also match the checkpoint. A restore that none of these reveal is caught later, by
//! [`Overlap`](super::Overlap).

use std::collections::BTreeMap;

use super::ownership::check_owner;
use super::source_checks;
use super::start_facts::{Slot, StartFacts};
use crate::checkpoint::{Checkpoint, Stage};
use crate::event::Lsn;
use crate::fault::{Code, Fault};
use crate::text::quoted;

/// How a run starts. If a plan's checkpoint differs from the stored one, it must be saved before it is used.
#[derive(Debug, PartialEq, Eq)]
pub enum StartPlan {
    /// There is no slot, and nothing has been published. The first checkpoint must have this revision, so
    /// that it ranks above that of an interrupted first start.
    Fresh { revision: u32 },
    /// The slot was created by another program. Save a checkpoint at the slot's position.
    Adopt,
    /// The connector file has sources or a table publication that the checkpoint does not. Add them, and deal
    /// with their old rows, before streaming.
    Extend {
        checkpoint: Checkpoint,
        /// The indexes of the new sources in [`StartFacts::tables`].
        added: Vec<usize>,
    },
    /// Publish the rest of the backfill, then stream.
    Backfill(Checkpoint),
    /// Stream from the checkpoint.
    Stream(Checkpoint),
}

/// Decides how a run starts, or returns the fault that prevents it from starting. A run may act on the plan
/// only if it read the checkpoint in `facts` after fencing.
pub fn resume(facts: &StartFacts) -> Result<StartPlan, Fault> {
    check_before_fencing(facts)?;
    let (stored, slot) = match (&facts.checkpoint, &facts.slot) {
        (Some(stored), Some(slot)) => (stored, slot),
        (None, Some(Slot { invalidated: None, .. })) if facts.adopts_slot && facts.publication.is_some() => {
            return Ok(StartPlan::Adopt);
        }
        (None, Some(_)) => return Err(no_checkpoint(facts)),
        (stored, None) => {
            return Ok(StartPlan::Fresh {
                revision: stored.as_ref().map_or(0, |stored| stored.revision + 1),
            });
        }
    };
    let mut checkpoint = stored.clone();
    if checkpoint.stage != Stage::Final {
        // A slot that was created for this checkpoint is exactly at it. Any other slot is unrelated.
        if slot.confirmed_lsn != checkpoint.lsn {
            return Err(match checkpoint.stage {
                Stage::Recovering => unfinished_recovery(),
                _ => no_checkpoint(facts),
            });
        }
        checkpoint.stage = Stage::Final;
    }
    follow_timeline(&mut checkpoint, facts)?;
    check_slot(&checkpoint, slot)?;
    checkpoint.lose_blocked_changes_before(slot.confirmed_lsn);
    source_checks::check_publication_name(&checkpoint, facts)?;
    source_checks::check_tables(&checkpoint, facts.publication.as_ref(), &facts.tables)?;
    check_table_publication(&checkpoint, facts)?;
    if let Some(gap) = independent_gaps(&checkpoint, facts).into_iter().next() {
        return Err(gap);
    }
    let needs_table_publication =
        !facts.table_publication_sources.is_empty() && !has_same_table_publication(&checkpoint, facts);
    let added = source_checks::update_tracked_sources(&mut checkpoint, facts);
    checkpoint.connector = Some(facts.claimant.name.clone());
    checkpoint.topic_ids.extend(facts.topic_ids.clone());
    checkpoint.source = facts.source.clone();
    if checkpoint != *stored {
        checkpoint.revision += 1;
    }
    if !added.is_empty() || needs_table_publication {
        Ok(StartPlan::Extend { checkpoint, added })
    } else if checkpoint.backfill.remaining() > 0 {
        Ok(StartPlan::Backfill(checkpoint))
    } else {
        Ok(StartPlan::Stream(checkpoint))
    }
}

/// Whether the checkpoint records a publication for ordinary tables, and the catalog still has that same one.
fn has_same_table_publication(checkpoint: &Checkpoint, facts: &StartFacts) -> bool {
    checkpoint.table_publication.is_some_and(|recorded| Some(recorded.oid) == facts.table_publication)
}

/// Fails if the publication for ordinary tables was dropped or replaced while a tracked table depends on it.
fn check_table_publication(checkpoint: &Checkpoint, facts: &StartFacts) -> Result<(), Fault> {
    if checkpoint.table_publication.is_none() || has_same_table_publication(checkpoint, facts) {
        return Ok(());
    }
    let dependents = &facts.tables[facts.table_publication_sources.clone()];
    let Some(table) = dependents.iter().find(|table| table.find_in(&checkpoint.tables).is_some()) else {
        return Ok(());
    };
    let cause = format!(
        "the publication of {} was dropped or replaced, so Postgres cannot send the changes since then",
        table.name
    );
    Err(Fault::gap(Code::PublicationLost, cause))
}

/// Returns the gaps that a connector can have in addition to any other gap. A start reports only the first
/// one. So an altered publication, which may be harmless, comes last.
pub fn independent_gaps(checkpoint: &Checkpoint, facts: &StartFacts) -> Vec<Fault> {
    let lost_dead_letters = "dead letters that the connector had stored are gone (their tables were dropped, or a failover or a restore lost them)";
    let gaps = [
        check_topics(checkpoint, &facts.topic_ids).err(),
        facts.has_lost_dead_letters().then(|| Fault::gap(Code::DeadLettersLost, lost_dead_letters)),
        source_checks::check_publication_versions(checkpoint, &facts.sources.publication_versions).err(),
    ];
    gaps.into_iter().flatten().collect()
}

/// Runs the checks that are valid before fencing, when the checkpoint may still be uncommitted and so too
/// high.
///
/// These checks come first because the transactional id may belong to another environment, whose connector
/// must not be fenced.
pub fn check_before_fencing(facts: &StartFacts) -> Result<(), Fault> {
    if facts.has_run_before {
        let cause = format!(
            "the connector has run before, and both its checkpoint and its replication slot {} are gone",
            quoted(&facts.source.slot)
        );
        return Err(Fault::gap(Code::SlotLost, cause));
    }
    check_owner(facts)?;
    let Some(checkpoint) = &facts.checkpoint else { return Ok(()) };
    source_checks::check_connector_file(facts)?;
    match (&facts.slot, checkpoint.stage) {
        (Some(slot), Stage::Final) => check_slot(checkpoint, slot),
        (None, Stage::Final) => Err(Fault::gap(
            Code::SlotLost,
            format!(
                "the replication slot {} is gone, so rows committed after {} can no longer be read \
                 (it was dropped, or did not survive a failover, a restore or an upgrade)",
                quoted(&facts.source.slot),
                checkpoint.lsn
            ),
        )),
        (_, Stage::HandedBack) => Err(Fault::new(
            Code::HandedBack,
            format!(
                "`outfall migrate rollback` has handed the replication slot {} back to Debezium",
                quoted(&facts.source.slot)
            ),
            "Remove this connector's file from the workers, or run `outfall migrate cutover` again.",
        )),
        (None, Stage::Recovering) => Err(unfinished_recovery()),
        _ => Ok(()),
    }
}

/// Fails if the slot cannot deliver every commit that the checkpoint does not cover.
fn check_slot(checkpoint: &Checkpoint, slot: &Slot) -> Result<(), Fault> {
    let name = quoted(&checkpoint.source.slot);
    if let Some(reason) = &slot.invalidated {
        let cause = format!(
            "Postgres has invalidated the replication slot {name} ({reason}), so rows committed after {} can no longer be read",
            checkpoint.lsn
        );
        return Err(Fault::gap(Code::SlotInvalidated, cause));
    }
    if slot.confirmed_lsn > checkpoint.lsn {
        let cause = format!(
            "the replication slot {name} is at {}, past the checkpoint at {}, so the rows in between would be skipped \
             (it was advanced, created again, or read by another program)",
            slot.confirmed_lsn, checkpoint.lsn
        );
        return Err(Fault::gap(Code::SlotAhead, cause));
    }
    Ok(())
}

/// Checks that the server's WAL still includes everything that was published, and follows a promotion.
fn follow_timeline(checkpoint: &mut Checkpoint, facts: &StartFacts) -> Result<(), Fault> {
    if checkpoint.source.timeline != facts.source.timeline {
        follow_promotion(checkpoint, facts)?;
    }
    if reaches_past(checkpoint, facts.wal_end) {
        let cause = format!(
            "the server's WAL ends at {}, before the checkpoint at {}, so the database was restored from an older copy",
            facts.wal_end, checkpoint.lsn
        );
        return Err(Fault::gap(Code::Restored, cause));
    }
    Ok(())
}

/// Carries the checkpoint over to the server's new timeline. Fails unless that timeline has every event that
/// was published.
fn follow_promotion(checkpoint: &mut Checkpoint, facts: &StartFacts) -> Result<(), Fault> {
    let old = checkpoint.source.timeline;
    let Some(old_timeline) = facts.past_timelines.iter().find(|timeline| timeline.id == old) else {
        let cause = format!(
            "the checkpoint is on timeline {old}, which is not in the history of this server's timeline {}",
            facts.source.timeline
        );
        return Err(Fault::gap(Code::Restored, cause));
    };
    let fork = old_timeline.end_lsn;
    if !reaches_past(checkpoint, fork) {
        return Ok(());
    }
    let has_events_past_fork = match checkpoint.last_transaction {
        Some(last) => last.commit_lsn >= fork,
        None => checkpoint.backfill.done > 0,
    };
    if has_events_past_fork || checkpoint.backfill.remaining() > 0 {
        let cause = format!(
            "the server left timeline {old} at {fork}, before the checkpoint at {}, so Kafka holds events \
             that this database never had (a restore, or the promotion of a Postgres replica that was behind)",
            checkpoint.lsn
        );
        return Err(Fault::gap(Code::Restored, cause));
    }
    // Only progress without events lies past the fork, so nothing was lost. But those LSNs belong to other
    // commits on the new timeline, so the checkpoint must stop covering them.
    checkpoint.lsn = fork;
    checkpoint.blocked_tables.retain(|_, from| from.commit_lsn < fork);
    Ok(())
}

/// Whether the checkpoint covers any WAL at or above `lsn`. With a cursor, it covers part of the commit at
/// its own LSN.
fn reaches_past(checkpoint: &Checkpoint, lsn: Lsn) -> bool {
    lsn < checkpoint.lsn || (lsn == checkpoint.lsn && checkpoint.cursor.is_some())
}

/// The checkpoint's topics that have a different id in `ids`, because they were deleted and created again.
pub fn replaced_topics<'a>(
    checkpoint: &'a Checkpoint,
    ids: &'a BTreeMap<String, String>,
) -> impl Iterator<Item = &'a String> {
    checkpoint
        .topic_ids
        .iter()
        .filter(|(topic, recorded_id)| ids.get(*topic).is_some_and(|id| id != *recorded_id))
        .map(|(topic, _)| topic)
}

/// Fails if one of the checkpoint's topics was deleted and created again.
pub fn check_topics(checkpoint: &Checkpoint, ids: &BTreeMap<String, String>) -> Result<(), Fault> {
    let Some(topic) = replaced_topics(checkpoint, ids).next() else { return Ok(()) };
    let cause = format!(
        "the topic {} was deleted and created again, so the events that it held are gone",
        quoted(topic)
    );
    Err(Fault::gap(Code::TopicReplaced, cause))
}

fn no_checkpoint(facts: &StartFacts) -> Fault {
    let file = Fault::FILE;
    Fault::new(
        Code::NoCheckpoint,
        format!(
            "the replication slot {} exists, but this connector has no checkpoint for it \
             (the slot is another program's or another connector's, or the checkpoint was deleted)",
            quoted(&facts.source.slot)
        ),
        format!(
            "If the slot is not this connector's, set another `postgres.slot`. If it is, run `outfall recover {file} --adopt-slot` \
             to continue from the slot's position, or `outfall recover {file} --from-table` to publish just what the topics lack."
        ),
    )
}

fn unfinished_recovery() -> Fault {
    Fault::gap(
        Code::UnfinishedRecovery,
        "an `outfall recover` was interrupted before it had created the new slot",
    )
}

#[cfg(test)]
mod tests;
