//! Compares what Postgres has with what the checkpoint says, and decides how a run starts.
//!
//! The slot is confirmed only up to a saved checkpoint, and a checkpoint is saved before its slot is
//! made. So in an unbroken history the slot exists and is at or below the checkpoint. Anything else
//! means that rows may be out of reach, and the answer is a fault and never a guess.

use std::collections::BTreeMap;
use std::ops::Range;

use super::ownership::{Claimant, check_owner};
use super::sources::{self, SourceFacts, check_tables};
use crate::checkpoint::{Checkpoint, Publication, SlotIdentity, Stage, TrackedTable};
use crate::event::Lsn;
use crate::fault::{Code, Fault};
use crate::text::quoted;

#[derive(Clone, Debug)]
pub struct StartFacts {
    pub source: SlotIdentity,
    /// The timelines that the server has left behind.
    pub history: Vec<Timeline>,
    /// Must be read after the checkpoint, or a stale value would look like a restore.
    pub wal_end: Lsn,
    pub slot: Option<Slot>,
    /// A slot without a checkpoint is meant to be taken over.
    pub adopts_slot: bool,
    pub publication: Option<Publication>,
    /// The OID of the ordinary tables' own publication, if there is one.
    pub table_publication: Option<u32>,
    /// The sources of the connector file, as the catalog has them now.
    pub tables: Vec<TrackedTable>,
    /// Those of them that only the tables' own publication sends.
    pub apart: Range<usize>,
    pub checkpoint: Option<Checkpoint>,
    /// The writes of dead letters that the database has. Must be read after the checkpoint.
    pub letter_writes: u64,
    /// The publication says that a slot has been read with it. Known only without a slot and a checkpoint.
    pub has_run_before: bool,
    pub claimant: Claimant,
    pub sources: SourceFacts,
    /// The ids that the checkpoint's topics have now, as far as they are known.
    pub topic_ids: BTreeMap<String, String>,
}

impl StartFacts {
    /// Whether the checkpoint counts on more writes of dead letters than the database has.
    pub fn has_lost_letters(&self) -> bool {
        self.checkpoint.as_ref().is_some_and(|stored| stored.letter_writes > Some(self.letter_writes))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeline {
    pub id: u32,
    pub end_lsn: Lsn,
}

#[derive(Clone, Debug)]
pub struct Slot {
    pub confirmed_lsn: Lsn,
    /// Why Postgres has given the slot up, if it has.
    pub invalidated: Option<String>,
}

/// A plan's checkpoint may differ from the stored one. It must then be saved before it is used.
#[derive(Debug, PartialEq, Eq)]
pub enum StartPlan {
    /// There is no slot, and nothing was ever published. The first checkpoint takes this revision.
    Fresh {
        revision: u32,
    },
    /// The slot is another program's. Save a checkpoint where it stands.
    Adopt,
    /// The file names sources (by index) or a publication that the checkpoint does not. Settle their old rows first.
    Extend {
        checkpoint: Checkpoint,
        added: Vec<usize>,
    },
    /// Publish the rest of the backfill, then stream.
    Backfill(Checkpoint),
    Stream(Checkpoint),
}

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
        // Only the slot that was copied for this checkpoint stands exactly at it.
        match checkpoint.stage {
            _ if slot.confirmed_lsn == checkpoint.lsn => checkpoint.stage = Stage::Final,
            Stage::Recovering => return Err(unfinished_recovery()),
            _ => return Err(no_checkpoint(facts)),
        }
    }
    follow_timeline(&mut checkpoint, facts)?;
    check_slot(&checkpoint, slot)?;
    sources::check_publication_name(&checkpoint, facts)?;
    check_tables(&checkpoint, facts.publication.as_ref(), &facts.tables)?;
    let is_open =
        checkpoint.table_publication.is_some_and(|opening| Some(opening.oid) == facts.table_publication);
    let known =
        facts.tables[facts.apart.clone()].iter().find(|table| table.find_in(&checkpoint.tables).is_some());
    if let Some(table) = known.filter(|_| checkpoint.table_publication.is_some() && !is_open) {
        let cause = format!(
            "the publication of {} was dropped or replaced, so Postgres cannot send the changes since",
            table.name
        );
        return Err(Fault::gap(Code::PublicationLost, cause));
    }
    independent_gaps(&checkpoint, facts).into_iter().next().map_or(Ok(()), Err)?;
    let added = sources::track(&mut checkpoint, facts);
    checkpoint.connector = Some(facts.claimant.name.clone());
    checkpoint.topic_ids.extend(facts.topic_ids.clone());
    checkpoint.source = facts.source.clone();
    if checkpoint != *stored {
        checkpoint.revision += 1;
    }
    Ok(match checkpoint.backfill.remaining() {
        _ if !added.is_empty() || !(is_open || facts.apart.is_empty()) => {
            StartPlan::Extend { checkpoint, added }
        }
        0 => StartPlan::Stream(checkpoint),
        _ => StartPlan::Backfill(checkpoint),
    })
}

/// The gaps that a connector can have together with any other gap. A start reports only the first, so the altered
/// publication, which may be harmless, comes last.
pub fn independent_gaps(checkpoint: &Checkpoint, facts: &StartFacts) -> Vec<Fault> {
    let cause = "dead letters that the connector had stored are gone (their tables were dropped, or a failover or a restore lost them)";
    let gaps = [
        check_topics(checkpoint, &facts.topic_ids).err(),
        facts.has_lost_letters().then(|| Fault::gap(Code::DeadLettersLost, cause)),
        sources::check_versions(checkpoint, &facts.sources.publication_versions).err(),
    ];
    gaps.into_iter().flatten().collect()
}

/// The faults that can be told from a checkpoint that may still be uncommitted, and so too high.
/// They are raised before fencing, because the transactional id may be another environment's.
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
    sources::check_file(facts)?;
    match (&facts.slot, checkpoint.stage) {
        (Some(slot), Stage::Final) => check_slot(checkpoint, slot),
        (None, Stage::Final) => Err(Fault::gap(
            Code::SlotLost,
            format!(
                "the replication slot {} is gone, so rows committed after {} are no longer in reach \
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
            "Take this connector's file away from the workers, or run `outfall migrate cutover` again.",
        )),
        (None, Stage::Recovering) => Err(unfinished_recovery()),
        _ => Ok(()),
    }
}

fn check_slot(checkpoint: &Checkpoint, slot: &Slot) -> Result<(), Fault> {
    let name = quoted(&checkpoint.source.slot);
    if let Some(reason) = &slot.invalidated {
        let cause = format!(
            "Postgres has invalidated the replication slot {name} ({reason}), so rows committed after {} are no longer in reach",
            checkpoint.lsn
        );
        return Err(Fault::gap(Code::SlotInvalidated, cause));
    }
    if slot.confirmed_lsn > checkpoint.lsn {
        let cause = format!(
            "the replication slot {name} stands at {}, past the checkpoint at {}, so the rows in between would be skipped \
             (it was advanced, made again, or read by another program)",
            slot.confirmed_lsn, checkpoint.lsn
        );
        return Err(Fault::gap(Code::SlotAhead, cause));
    }
    Ok(())
}

/// Carries the checkpoint over a promotion, provided that the new timeline has all that was published.
fn follow_timeline(checkpoint: &mut Checkpoint, facts: &StartFacts) -> Result<(), Fault> {
    let (old, new) = (checkpoint.source.timeline, facts.source.timeline);
    if old != new {
        let Some(fork) =
            facts.history.iter().find(|timeline| timeline.id == old).map(|timeline| timeline.end_lsn)
        else {
            let cause = format!(
                "the checkpoint is on timeline {old}, which is not in the past of this server's timeline {new}"
            );
            return Err(Fault::gap(Code::Restored, cause));
        };
        // Idle progress may have run past the fork. That lost nothing, but the same LSNs now name
        // other commits, so the checkpoint must step back.
        if reaches_past(checkpoint, fork) {
            let has_unshared_events = match checkpoint.last_transaction {
                Some(last) => last.commit_lsn >= fork,
                None => checkpoint.backfill.done > 0,
            };
            if has_unshared_events || checkpoint.backfill.remaining() > 0 {
                let cause = format!(
                    "the server left timeline {old} at {fork}, before the checkpoint at {}, so Kafka holds events \
                     that this database never had (a restore, or the promotion of a standby that was behind)",
                    checkpoint.lsn
                );
                return Err(Fault::gap(Code::Restored, cause));
            }
            checkpoint.lsn = fork;
        }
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

/// Whether the checkpoint covers WAL at or above `lsn`. A cursor lies inside the commit at its LSN.
fn reaches_past(checkpoint: &Checkpoint, lsn: Lsn) -> bool {
    lsn < checkpoint.lsn || (lsn == checkpoint.lsn && checkpoint.cursor.is_some())
}

/// The checkpoint's topics that have another id in `ids`.
pub fn replaced_topics<'a>(
    checkpoint: &'a Checkpoint,
    ids: &'a BTreeMap<String, String>,
) -> impl Iterator<Item = &'a String> {
    let is_replaced = |(topic, known): &(&String, &String)| ids.get(*topic).is_some_and(|id| id != *known);
    checkpoint.topic_ids.iter().filter(is_replaced).map(|(topic, _)| topic)
}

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
             to go on from the slot's position, or `outfall recover {file} --from-table` to publish just what the topics lack."
        ),
    )
}

fn unfinished_recovery() -> Fault {
    Fault::gap(
        Code::UnfinishedRecovery,
        "an `outfall recover` was interrupted before it had made the new slot",
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::{Cursor, Transaction};
    use crate::testing::{checkpoint, table};

    /// A healthy connector: slot at 90, checkpoint at 100, last events at 80.
    fn facts(edit: impl FnOnce(&mut StartFacts)) -> StartFacts {
        let mut stored = checkpoint(100);
        stored.connector = Some(String::new());
        stored.last_transaction = Some(Transaction { commit_lsn: Lsn(80), xid: 1, commit_time_us: 1 });
        let mut facts = StartFacts {
            has_run_before: false,
            claimant: Claimant::default(),
            sources: SourceFacts::default(),
            topic_ids: BTreeMap::new(),
            adopts_slot: false,
            table_publication: None,
            apart: 0..0,
            letter_writes: 0,
            source: stored.source.clone(),
            history: Vec::new(),
            wal_end: Lsn(500),
            slot: Some(Slot { confirmed_lsn: Lsn(90), invalidated: None }),
            publication: Some(stored.publication.clone()),
            tables: stored.tables.clone(),
            checkpoint: Some(stored),
        };
        edit(&mut facts);
        facts
    }

    fn stored(facts: &mut StartFacts) -> &mut Checkpoint {
        facts.checkpoint.as_mut().unwrap()
    }

    fn slot_at(facts: &mut StartFacts, lsn: u64) {
        facts.slot.as_mut().unwrap().confirmed_lsn = Lsn(lsn);
    }

    fn promote(facts: &mut StartFacts, fork: u64, slot: u64) {
        facts.source.timeline = 2;
        facts.history = vec![Timeline { id: 1, end_lsn: Lsn(fork) }];
        slot_at(facts, slot);
    }

    fn outcome(edit: impl FnOnce(&mut StartFacts)) -> String {
        match resume(&facts(edit)) {
            Ok(StartPlan::Fresh { revision }) => format!("fresh r{revision}"),
            Ok(StartPlan::Extend { added, .. }) => format!("extend {added:?}"),
            Ok(StartPlan::Adopt) => "adopt".into(),
            Ok(StartPlan::Backfill(_)) => "backfill".into(),
            Ok(StartPlan::Stream(checkpoint)) => {
                format!("stream {} r{}", checkpoint.lsn.0, checkpoint.revision)
            }
            Err(fault) => fault.code.name().into(),
        }
    }

    #[test]
    fn each_state_of_slot_and_checkpoint_has_one_answer() {
        type Edit = fn(&mut StartFacts);
        let cases: &[(&str, Edit)] = &[
            ("stream 100 r0", |_| {}),
            ("stream 100 r0", |f| slot_at(f, 100)),
            ("slot-ahead", |f| slot_at(f, 101)),
            ("slot-lost", |f| f.slot = None),
            ("slot-lost", |f| (f.checkpoint, f.slot, f.has_run_before) = (None, None, true)),
            ("name-clash", |f| f.claimant.name = "other".into()),
            ("stream 100 r1", |f| {
                f.claimant = Claimant { name: "other".into(), may_be_renamed: true, slot_user: None }
            }),
            ("source-missing", |f| (f.tables, f.sources.existing_oids) = (Vec::new(), [20].into())),
            ("topic-replaced", |f| {
                stored(f).topic_ids.insert("t".into(), "a".into());
                f.topic_ids.insert("t".into(), "b".into());
            }),
            ("publication-changed", |f| {
                stored(f).publication_versions.insert(9, 1);
                f.sources.publication_versions.insert(9, 2);
            }),
            ("slot-invalidated", |f| f.slot.as_mut().unwrap().invalidated = Some("wal_removed".into())),
            ("no-checkpoint", |f| f.checkpoint = None),
            ("name-clash", |f| (f.checkpoint, f.claimant.slot_user) = (None, Some("other".into()))),
            ("publication-lost", |f| f.sources.publication_name = Some("renamed".into())),
            ("fresh r0", |f| (f.checkpoint, f.slot) = (None, None)),
            ("fresh r1", |f| (stored(f).stage, f.slot) = (Stage::Provisional, None)),
            ("no-checkpoint", |f| stored(f).stage = Stage::Provisional),
            ("stream 90 r1", |f| (stored(f).stage, stored(f).lsn) = (Stage::Provisional, Lsn(90))),
            ("unfinished-recovery", |f| (stored(f).stage, f.slot) = (Stage::Recovering, None)),
            ("unfinished-recovery", |f| stored(f).stage = Stage::Recovering),
            ("other-database", |f| f.source.system_id = "7002".into()),
            ("other-database", |f| f.source.database_oid = 6),
            ("other-database", |f| f.source.slot = "another".into()),
            ("stream 100 r1", |f| f.source.database = "renamed".into()),
            ("restored", |f| f.wal_end = Lsn(99)),
            ("restored", |f| f.source.timeline = 2),
            ("stream 100 r1", |f| promote(f, 100, 90)),
            ("stream 85 r1", |f| promote(f, 85, 85)),
            ("slot-ahead", |f| promote(f, 85, 86)),
            ("restored", |f| promote(f, 80, 70)),
            ("restored", |f| {
                stored(f).cursor = Some(Cursor { change_lsn: Lsn(95), index: 0 });
                stored(f).last_transaction =
                    Some(Transaction { commit_lsn: Lsn(100), xid: 2, commit_time_us: 2 });
                promote(f, 100, 90);
            }),
            ("publication-lost", |f| f.publication = None),
            ("publication-lost", |f| f.publication.as_mut().unwrap().oid += 1),
            ("publication-lost", |f| f.tables[0].membership += 1),
            ("publication-lost", |f| stored(f).tables[0].left = true),
            ("stream 100 r1", |f| f.tables[0].name.name = "renamed".into()),
            ("extend [1]", |f| f.tables.push(table("second", 21))),
        ];
        for (number, (expected, edit)) in cases.iter().enumerate() {
            assert_eq!(outcome(edit), *expected, "case {number}");
        }
    }

    #[test]
    fn an_outbox_that_leaves_the_file_is_remembered() {
        let Ok(StartPlan::Stream(checkpoint)) =
            resume(&facts(|f| stored(f).tables.push(table("second", 21))))
        else {
            panic!()
        };
        assert_eq!(checkpoint.tables.iter().map(|table| table.left).collect::<Vec<_>>(), [false, true]);
    }
}
