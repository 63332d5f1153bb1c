//! Tests how a run starts from each state of the slot and the checkpoint.

use super::*;
use crate::checkpoint::{Cursor, TrackedTable, Transaction};
use crate::delivery::start_facts::{Claimant, SourceFacts, Timeline};
use crate::testing::{checkpoint, table};

/// The facts of a healthy connector, changed by `edit`. The last events are at 80, the slot at 90, and
/// the checkpoint at 100.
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
        table_publication_sources: 0..0,
        dead_letter_writes: 0,
        source: stored.source.clone(),
        past_timelines: Vec::new(),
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
    facts.past_timelines = vec![Timeline { id: 1, end_lsn: Lsn(fork) }];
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
        ("slot-lost", |f| {
            f.checkpoint = None;
            f.slot = None;
            f.has_run_before = true;
        }),
        ("name-clash", |f| f.claimant.name = "other".into()),
        ("stream 100 r1", |f| {
            f.claimant = Claimant { name: "other".into(), may_be_renamed: true, last_slot_user: None }
        }),
        ("source-missing", |f| {
            f.tables = Vec::new();
            f.sources.existing_oids = [20].into();
        }),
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
        ("name-clash", |f| {
            f.checkpoint = None;
            f.claimant.last_slot_user = Some("other".into());
        }),
        ("publication-lost", |f| f.sources.publication_name = Some("renamed".into())),
        ("fresh r0", |f| {
            f.checkpoint = None;
            f.slot = None;
        }),
        ("fresh r1", |f| {
            stored(f).stage = Stage::Provisional;
            f.slot = None;
        }),
        ("no-checkpoint", |f| stored(f).stage = Stage::Provisional),
        ("stream 90 r1", |f| {
            stored(f).stage = Stage::Provisional;
            stored(f).lsn = Lsn(90);
        }),
        ("unfinished-recovery", |f| {
            stored(f).stage = Stage::Recovering;
            f.slot = None;
        }),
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
    let Ok(StartPlan::Stream(checkpoint)) = resume(&facts(|f| stored(f).tables.push(table("second", 21))))
    else {
        panic!()
    };
    assert_eq!(checkpoint.tables.iter().map(|table| table.left).collect::<Vec<_>>(), [false, true]);
}

#[test]
fn an_ordinary_table_that_is_gone_is_forgotten_once_nothing_needs_its_entry() {
    type Edit = fn(&mut StartFacts);
    let cases: &[(&[u32], Edit)] = &[
        (&[20], |_| {}),
        (&[20], |f| f.sources.existing_oids = [21].into()),
        (&[20, 21], |f| f.sources.awaited_oids = [21].into()),
        (&[20, 21], |f| stored(f).tables[1].from = Lsn(101)),
    ];
    for (number, (expected, edit)) in cases.iter().enumerate() {
        let plan = resume(&facts(|f| {
            stored(f).tables.push(TrackedTable { is_ordinary: true, ..table("orders", 21) });
            f.tables.push(TrackedTable { is_ordinary: true, ..table("orders", 22) });
            f.sources.departed_oids = [21].into();
            edit(f);
        }));
        let Ok(StartPlan::Extend { checkpoint, added }) = plan else { panic!("case {number}: {plan:?}") };
        assert_eq!(added, [1], "case {number}");
        assert_eq!(
            Vec::from_iter(checkpoint.tables.iter().map(|table| table.oid)),
            *expected,
            "case {number}"
        );
        assert!(checkpoint.tables.iter().all(|table| !table.left), "case {number}");
    }
}
