//! Tests of the stored format, and of saves that are cut short or come late.

use std::sync::Arc;

use fastrand::Rng;

use super::*;
use crate::checkpoint::{Checkpoint, SkippedTables, TableSnapshot};
use crate::description::TableDescription;
use crate::event::Lsn;
use crate::fault::{Code, Fault};
use crate::testing;

/// One record of a topic. `None` deletes the key.
type Write = (String, Option<Vec<u8>>);

fn writes(save: Save) -> Vec<Write> {
    let parts = save.parts.into_iter().map(|(key, value)| (key, Some(value)));
    let obsolete = save.obsolete_heads.into_iter().chain(save.obsolete_parts);
    parts.chain([save.head]).chain(obsolete.map(|key| (key, None))).collect()
}

fn store(entries: &mut Entries, writes: &[Write]) {
    for (key, value) in writes {
        match value {
            Some(value) => entries.insert(key.clone(), value.clone()),
            None => entries.remove(key),
        };
    }
}

fn size(writes: &[Write]) -> usize {
    writes.iter().map(|(key, value)| key.len() + value.as_ref().map_or(0, Vec::len)).sum()
}

fn read(entries: &Entries) -> Result<Option<Checkpoint>, Fault> {
    StoredCheckpoints::current(entries)?.highest()
}

fn take_over(entries: &Entries, key: &str, random: u64) -> CheckpointWriter {
    let mut writer = CheckpointWriter::new(key.into(), 1000, random);
    writer.take_over(&StoredCheckpoints::current(entries).unwrap());
    writer
}

/// Returns the entries that a first save of `checkpoint` leaves.
fn saved(checkpoint: &mut Checkpoint) -> Entries {
    let mut entries = Entries::new();
    let save = take_over(&entries, CHECKPOINT_KEY, 1).save(checkpoint).unwrap();
    store(&mut entries, &writes(save));
    entries
}

fn description(name: &str) -> Arc<TableDescription> {
    let json = serde_json::json!({ "name": { "schema": "public", "name": name }, "readings": [] });
    Arc::new(serde_json::from_value(json).unwrap())
}

fn snapshot(oid: u32) -> TableSnapshot {
    let json = serde_json::json!({
        "oid": oid, "table": { "schema": "public", "name": format!("t{oid}") }, "key": ["id"], "key_types": "23",
        "after": [], "until": ["900"], "rows": 0, "expected_rows": 900,
    });
    serde_json::from_value(json).unwrap()
}

fn add_table(checkpoint: &mut Checkpoint, oid: u32) {
    let name = format!("注文{oid}");
    checkpoint.tables.push(testing::table(&name, oid));
    checkpoint.descriptions.insert(oid, description(&name));
    checkpoint.snapshots.push(snapshot(oid));
    checkpoint.partitions.insert(name.clone(), 3);
    checkpoint.topic_ids.insert(name, "q1-_AAAAAAAAAAAAAAAAAw".into());
}

fn with_tables(count: u32) -> Checkpoint {
    let mut checkpoint = testing::checkpoint(100);
    (0..count).for_each(|index| add_table(&mut checkpoint, 100 + index));
    checkpoint
}

fn edit_at_random(checkpoint: &mut Checkpoint, random: &mut Rng) {
    checkpoint.lsn.0 += 1;
    for _ in 0..random.usize(0..4) {
        let oid = random.u32(100..130);
        match random.u8(0..20) {
            0..6 => add_table(checkpoint, oid),
            6..8 => checkpoint.tables.retain(|table| table.oid != oid),
            8..10 => {
                checkpoint.tables.iter_mut().filter(|table| table.oid % 7 == oid % 7).for_each(|table| {
                    table.left ^= true;
                })
            }
            10..12 => drop(checkpoint.descriptions.remove(&oid)),
            12 => {
                drop(checkpoint.descriptions.insert(oid, description(&"é\n".repeat(random.usize(0..9000)))))
            }
            13..16 => {
                checkpoint.snapshots.retain(|snapshot| snapshot.oid != oid);
                checkpoint.snapshots.insert(0, TableSnapshot { rows: random.u64(..), ..snapshot(oid) });
            }
            16 => random.shuffle(&mut checkpoint.snapshots),
            17 => drop(checkpoint.partitions.pop_first()),
            18 => {
                let skipped = SkippedTables { known_above_oid: 1, oids: [oid].into() };
                checkpoint.skipped_tables = random.bool().then_some(skipped);
            }
            _ => *checkpoint = testing::checkpoint(checkpoint.lsn.0),
        }
    }
}

/// Each run freezes at a random write, and a later run takes over. The frozen run may then finish its save, or make
/// another, in the middle of that later run.
#[test]
fn a_reader_gets_a_whole_checkpoint_after_any_write_through_crashes_and_late_writers() {
    for seed in 0..30 {
        let mut random = Rng::with_seed(seed);
        let mut entries = Entries::new();
        let mut offered = Vec::new();
        let mut late_writes: Vec<Write> = Vec::new();
        let mut durable_lsn = None;
        for run in 0..6 {
            let mut checkpoint = read(&entries).unwrap().unwrap_or_else(|| with_tables(random.u32(0..8)));
            let mut writer = take_over(&entries, &format!("checkpoint-{run}"), random.u64(..));
            let mut next_save = |random: &mut Rng, offered: &mut Vec<Checkpoint>| {
                edit_at_random(&mut checkpoint, random);
                offered.push(checkpoint.clone());
                let save = writer.save(&mut checkpoint).unwrap();
                assert_eq!(offered.last(), Some(&checkpoint));
                (writes(save), checkpoint.lsn)
            };
            let saves = random.usize(1..8);
            for number in 1..=saves {
                let (mut save, lsn) = next_save(&mut random, &mut offered);
                let unwritten =
                    if number == saves { save.split_off(random.usize(0..=save.len())) } else { vec![] };
                store(&mut entries, &save);
                if unwritten.is_empty() {
                    durable_lsn = Some(lsn);
                }
                let late_count = random.usize(0..=late_writes.len());
                store(&mut entries, &Vec::from_iter(late_writes.drain(..late_count)));

                let found = read(&entries).unwrap_or_else(|fault| panic!("seed {seed}: {fault}"));
                assert!(found.as_ref().map(|found| found.lsn) >= durable_lsn, "seed {seed}");
                assert!(found.is_none_or(|found| offered.contains(&found)), "seed {seed}");
                if number == saves && random.bool() {
                    late_writes.extend(unwritten);
                    late_writes.extend(next_save(&mut random, &mut offered).0);
                }
            }
        }
        let mut checkpoint = read(&entries).unwrap().unwrap_or_else(|| with_tables(1));
        let mut writer = take_over(&entries, CHECKPOINT_KEY, random.u64(..));
        store(&mut entries, &writes(writer.save(&mut checkpoint).unwrap()));
        assert_eq!(entries.len(), saved(&mut checkpoint).len(), "seed {seed}: other runs' keys are gone");
        store(&mut entries, &writes(writer.delete()));
        assert!(entries.is_empty(), "seed {seed}");
    }
}

#[test]
fn a_save_writes_only_what_has_changed_at_two_thousand_tables() {
    let mut checkpoint = with_tables(2000);
    let mut entries = Entries::new();
    let mut writer = CheckpointWriter::new(CHECKPOINT_KEY.into(), 1 << 20, 1);
    store(&mut entries, &writes(writer.save(&mut checkpoint).unwrap()));
    let edits: [fn(&mut Checkpoint); 7] = [
        |checkpoint| checkpoint.lsn.0 += 1,
        |checkpoint| checkpoint.snapshots[0].rows += 1,
        |checkpoint| drop(checkpoint.snapshots.remove(0)),
        |checkpoint| checkpoint.snapshots[..1500].rotate_right(1),
        |checkpoint| [3, 1900].into_iter().for_each(|index| checkpoint.tables[index].left = true),
        |checkpoint| drop(checkpoint.descriptions.insert(700, description("renamed"))),
        |checkpoint| add_table(checkpoint, 9000),
    ];
    for (index, edit) in edits.iter().enumerate() {
        edit(&mut checkpoint);
        let save = writes(writer.save(&mut checkpoint).unwrap());
        assert!(size(&save) < if index == 0 { 600 } else { 1200 }, "edit {index}: {}", size(&save));
        store(&mut entries, &save);
    }
    assert_eq!(read(&entries).unwrap(), Some(checkpoint));
}

#[test]
fn a_long_run_keeps_its_chain_near_the_end_of_the_topic_at_a_small_cost() {
    let mut checkpoint = with_tables(100);
    let mut writer = CheckpointWriter::new(CHECKPOINT_KEY.into(), 1 << 20, 1);
    let mut topic = Vec::new();
    for number in 1..=3000 {
        checkpoint.lsn.0 += 1;
        checkpoint.snapshots[0].rows += number % 2;
        topic.extend(writes(writer.save(&mut checkpoint).unwrap()));
        if number % 271 != 0 {
            continue;
        }
        let tail = |records: usize| {
            let mut entries = Entries::new();
            store(&mut entries, &topic[topic.len() - records..]);
            entries
        };
        let search = |entries: &Entries| StoredCheckpoints::current(entries).unwrap().search(None);
        let since_head = topic.iter().rev().position(|(key, _)| key == CHECKPOINT_KEY).unwrap();
        let Search::Continue { records } = search(&tail(since_head + 1)) else { panic!("parts are missing") };
        assert!(records < 500, "{records}");
        assert_eq!(search(&tail(records as usize)), Search::Done);
        assert_eq!(read(&tail(records as usize)).unwrap().as_ref(), Some(&checkpoint));
    }
    assert!(size(&topic) / 3000 < 1100, "{}", size(&topic) / 3000);
    let mut compacted = Entries::new();
    store(&mut compacted, &topic);
    assert!(compacted.len() < 100, "{}", compacted.len());
}

#[test]
fn a_missing_or_altered_part_is_a_fault_even_beside_an_older_checkpoint() {
    let mut whole = saved(&mut with_tables(10));
    whole.insert("checkpoint-late".into(), testing::checkpoint(50).encode());
    let part_keys = Vec::from_iter(whole.keys().filter(|key| is_part_key(key)));
    assert!(part_keys.len() > 3);
    for key in part_keys {
        let mut entries = whole.clone();
        entries.get_mut(key).unwrap()[0] ^= 1;
        assert!(read(&entries).unwrap_err().cause.contains("altered"));
        entries.remove(key);
        let fault = read(&entries).unwrap_err();
        assert_eq!(fault.code, Code::UnreadableCheckpoint);
        assert!(fault.cause.contains(key), "{fault}");
    }
    assert!(Checkpoint::decode(&whole[CHECKPOINT_KEY]).is_err(), "a head alone is not a checkpoint");
}

#[test]
fn a_description_larger_than_a_message_is_cut_between_characters() {
    let mut checkpoint = with_tables(1);
    checkpoint.descriptions.insert(100, description(&"顧客".repeat(20_000)));
    let entries = saved(&mut checkpoint);
    assert!(
        entries.iter().all(|(key, value)| key.len() + value.len() < 900 && str::from_utf8(value).is_ok())
    );
    assert_eq!(read(&entries).unwrap(), Some(checkpoint));
}

#[test]
fn versions_one_and_two_are_heads_without_a_chain() {
    for sample in [
        include_str!("../../../../../tests/formats/checkpoint-v1.json"),
        include_str!("../../../../../tests/formats/checkpoint-v2.json"),
    ] {
        let entries = Entries::from([(CHECKPOINT_KEY.into(), sample.into())]);
        let mut checkpoint = Checkpoint::decode(sample.as_bytes()).unwrap();
        assert_eq!(StoredCheckpoints::current(&entries).unwrap().search(Some(Lsn(u64::MAX))), Search::Done);
        assert_eq!(read(&entries).unwrap().as_ref(), Some(&checkpoint));
        assert_eq!(read(&saved(&mut checkpoint)).unwrap(), Some(checkpoint));
    }
}

#[test]
fn the_sample_of_version_three_reads_whole() {
    let sample = include_str!("../../../../../tests/formats/checkpoint-v3.json");
    let sample: std::collections::BTreeMap<String, String> = serde_json::from_str(sample).unwrap();
    let entries = sample.into_iter().map(|(key, value)| (key, value.into_bytes())).collect();
    let mut checkpoint = read(&entries).unwrap().unwrap();
    assert_eq!(checkpoint.lsn, Lsn(0x179_FF48));
    assert_eq!(Vec::from_iter(checkpoint.tables.iter().map(|table| table.oid)), [16409, 16416]);
    assert_eq!(Vec::from_iter(checkpoint.partitions.keys()), ["shop.public.customers", "shop.public.orders"]);
    assert_eq!(checkpoint.topic_ids["shop.public.orders"], "igo6DVIrSoykPkGV9KV3sA");
    let customers = &checkpoint.descriptions[&16409];
    let names = customers.readings.iter().map(|reading| &reading.definition.attributes[1].column.name);
    assert_eq!(Vec::from_iter(names), ["ssn", "tax"]);
    assert!(customers.protected[&2].names.contains("ssn"));
    assert_eq!(read(&saved(&mut checkpoint)).unwrap(), Some(checkpoint));
}
