//! Every committed row is published once and in order, even if the process crashes.

use std::collections::HashMap;
use std::io::Write;
use std::time::Duration;

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::rig::*;

/// The crash points of a first start, in order. Each run gets a little further than the one before it.
const FIRST_START_STEPS: [&str; 13] = [
    "after-publication",
    "after-temporary-slot",
    "before-fencing",
    "after-fencing",
    "after-backfill-copy",
    "before-commit",
    "after-provisional-checkpoint",
    "after-slot-copy",
    "after-taking-slot",
    "after-fencing",
    "before-commit",
    "after-final-checkpoint",
    "after-batch",
];

/// The crash points of a later start and of streaming. `NAME:2` crashes the second time that NAME is reached.
const RUNNING_STEPS: [&str; 9] = [
    "after-taking-slot",
    "before-fencing",
    "after-fencing",
    "after-final-checkpoint",
    "after-batch:2",
    "after-events:2",
    "before-commit:2",
    "after-commit:2",
    "after-confirm:3",
];

#[test]
fn racing_writers_are_published_once_and_in_commit_order_through_many_kills() {
    let rig = Rig::new();
    rig.catch_up();
    let writers = Writers::racing(&rig);
    let mut random = fastrand::Rng::with_seed(3);
    for kill in 0..24 {
        let bridge = rig.spawn();
        // Every sixth run may be killed before it has published anything.
        if kill % 6 != 0 {
            wait_for("some events", || bridge.published() > 0);
        }
        writers.wait_for_more(random.u64(1..400));
        // Dropping a bridge kills it.
        drop(bridge);
    }
    drop(writers);
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_crash_at_each_step_of_the_protocol_loses_and_repeats_nothing() {
    let mut rig = Rig::new();
    rig.file.outbox = "backfill = true".into();
    rig.ignore_deletes_until_there_is_a_slot();
    let writers = Writers::start(&rig);
    writers.wait_for_more(500);
    for step in FIRST_START_STEPS {
        rig.crash_at(step);
    }
    rig.catch_up();
    for step in RUNNING_STEPS {
        rig.crash_at(step);
    }
    drop(writers);
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn without_transactions_crashes_cause_repeats_that_keep_their_original_position() {
    for mode in [AT_LEAST_ONCE, CHECKPOINTS_IN_POSTGRES] {
        let mut rig = Rig::new();
        rig.file.kafka = mode.into();
        rig.catch_up();
        let writers = Writers::racing(&rig);
        for step in RUNNING_STEPS {
            rig.crash_at(step);
        }
        drop(writers);
        rig.catch_up();
        let findings = rig.findings();
        assert!(findings.repeated > 0, "the same crashes must show without transactions");
        assert_eq!(Findings { repeated: 0, ..findings }, Findings::default());
    }
}

#[test]
fn the_checker_finds_each_kind_of_fault() {
    let rig = Rig::new();
    rig.catch_up();
    rig.insert(21);
    rig.catch_up();
    // The checker compares the topic with the ledger, so each change to the ledger looks like a fault.
    rig.pg.execute(
        "INSERT INTO ledger VALUES (100, 'account', 'k0', '{}', NULL); DELETE FROM ledger WHERE id = 1;
         UPDATE ledger SET payload = payload || ' ' WHERE id = 2; UPDATE ledger SET routing_key = 'r' WHERE id = 3",
    );
    assert_eq!(rig.findings(), Findings { missing: 1, unknown: 1, altered: 2, ..Findings::default() });
    // The checker expects the ids of one key to increase.
    rig.pg.execute("INSERT INTO outbox (id) VALUES (300), (200)");
    rig.catch_up();
    assert_eq!(rig.findings().reordered, 1);
}

#[test]
fn a_clean_stop_repeats_nothing_in_any_mode_and_leaves_one_checkpoint() {
    for mode in ["", AT_LEAST_ONCE, CHECKPOINTS_IN_POSTGRES] {
        let mut rig = Rig::new();
        rig.file.kafka = mode.into();
        rig.catch_up();
        let writers = Writers::start(&rig);
        for _ in 0..3 {
            let bridge = rig.start();
            wait_for("some events", || bridge.published() > 100);
            bridge.terminate().succeeds().says(&["stopped, after publishing"]).never_says("WARN");
        }
        drop(writers);
        rig.catch_up();
        rig.assert_exactly_once();
        // Keep the last value of each key, as compaction would. A tombstone has no value.
        let records = rig.kafka.records(&rig.checkpoint_topic());
        let compacted: HashMap<_, _> = records.into_iter().map(|record| (record.key, record.value)).collect();
        assert_eq!(compacted.values().flatten().count(), usize::from(mode != CHECKPOINTS_IN_POSTGRES));
        let tables = rig.pg.number("SELECT count(*) FROM pg_tables WHERE schemaname = 'outfall'");
        assert_eq!(tables, i64::from(mode == CHECKPOINTS_IN_POSTGRES), "only that mode writes to Postgres");
    }
}

#[test]
fn a_connector_continues_from_its_checkpoint_after_the_delivery_mode_changes() {
    let mut rig = Rig::new();
    for mode in ["", AT_LEAST_ONCE, AT_LEAST_ONCE, "", AT_LEAST_ONCE] {
        rig.file.kafka = mode.into();
        rig.catch_up();
        rig.insert(10);
    }
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_copy_too_large_for_one_kafka_transaction_resumes_in_its_middle() {
    let rig = Rig::new();
    rig.catch_up();
    let mut client = rig.pg.client();
    let mut copy = client.copy_in("COPY outbox (aggregateid, payload) FROM STDIN").unwrap();
    let filler = "0".repeat(4000);
    for n in 0..30_000 {
        writeln!(copy, "k{}\t\"{filler}{n}\"", n % 7).unwrap();
    }
    copy.finish().unwrap();
    let commit_end = rig.pg.text("SELECT pg_current_wal_lsn()");
    rig.crash_at("after-confirm:2");
    let published = rig.records().len();
    assert!(published > 0 && published < 30_000, "{published} records");
    // The slot must not pass the Postgres transaction until all of it is published.
    assert_eq!(rig.slot_column(&format!("confirmed_flush_lsn < '{commit_end}'")), "true");
    let bridge = rig.start();
    wait_for("the rest", || bridge.published() as usize >= 30_000 - published);
    rig.assert_exactly_once();
}

#[test]
fn a_commit_that_starts_where_the_checkpoint_ends_is_not_skipped() {
    let rig = Rig::new();
    rig.catch_up();
    let mut late = rig.pg.client();
    for _ in 0..25 {
        // This transaction's commit record will directly follow the last WAL record that the
        // checkpoint covers.
        late.batch_execute("BEGIN; INSERT INTO outbox (aggregateid) VALUES ('late')").unwrap();
        rig.insert(1);
        rig.catch_up();
        late.batch_execute("COMMIT").unwrap();
    }
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_transaction_that_began_first_and_commits_last_is_published_last() {
    let rig = Rig::new();
    rig.catch_up();
    let mut slow = rig.pg.client();
    slow.batch_execute("BEGIN; INSERT INTO outbox (payload) VALUES ('\"slow\"')").unwrap();
    rig.pg.execute("INSERT INTO outbox (payload) VALUES ('\"quick\"')");
    rig.catch_up();
    slow.batch_execute("COMMIT").unwrap();
    rig.catch_up();
    assert_eq!(rig.records().iter().map(Record::text).collect::<Vec<_>>(), ["\"quick\"", "\"slow\""]);
}

#[test]
fn only_committed_rows_are_published_despite_savepoints_spills_two_phase_commits_and_wal_messages() {
    let rig = Rig::with(&["logical_decoding_work_mem = 64kB", "max_prepared_transactions = 2"]);
    rig.catch_up();
    let insert = |count| {
        format!(
            "INSERT INTO outbox (payload) SELECT to_jsonb(repeat('x', 300)) FROM generate_series(1, {count})"
        )
    };
    // This transaction exceeds logical_decoding_work_mem, so Postgres spills it to disk.
    rig.pg.execute(&format!(
        "BEGIN; {}; SAVEPOINT s; {}; ROLLBACK TO s; {}; COMMIT",
        insert(500),
        insert(500),
        insert(5)
    ));
    rig.pg.execute(&format!("BEGIN; {}; SELECT pg_logical_emit_message(n % 2 = 0, 'other', 'x') FROM generate_series(1, 3) n; {}; COMMIT", insert(1), insert(1)));
    for name in ["kept", "undone"] {
        rig.pg.execute(&format!("BEGIN; {}; PREPARE TRANSACTION '{name}'", insert(10)));
    }
    rig.crash_at("after-commit");
    rig.catch_up();
    assert_eq!(rig.records().len(), 507, "a prepared transaction is not yet committed");
    rig.pg.execute("COMMIT PREPARED 'kept'");
    rig.pg.execute("ROLLBACK PREPARED 'undone'");
    rig.catch_up();
    assert_eq!(rig.records().len(), 517);
    rig.assert_exactly_once();
}

#[test]
fn a_quiet_outbox_holds_back_no_wal_and_restarts_cleanly() {
    for mode in ["", CHECKPOINTS_IN_POSTGRES] {
        let mut rig = Rig::new();
        rig.file.kafka = mode.into();
        let bridge = rig.start();
        rig.pg.execute("CREATE DATABASE other");
        // Write WAL that has no event in it, both in another database and in another table.
        let other_url = format!("postgres://postgres@127.0.0.1:{}/other", rig.pg.port);
        let mut other = postgres::Client::connect(&other_url, postgres::NoTls).unwrap();
        other
            .batch_execute("CREATE TABLE noise AS SELECT repeat('x', 1000) FROM generate_series(1, 20000)")
            .unwrap();
        rig.pg.execute(
            "CREATE TABLE busy AS SELECT n FROM generate_series(1, 200000) n; UPDATE busy SET n = n + 1",
        );
        let end = rig.pg.text("SELECT pg_current_wal_lsn()");
        // Saving a checkpoint in Postgres itself writes WAL, so idle progress is saved only every 16 MiB.
        let allowed_lag = if mode == CHECKPOINTS_IN_POSTGRES { 16 << 20 } else { 0 };
        wait_for("the slot to follow", || {
            rig.slot_column(&format!("'{end}' - confirmed_flush_lsn <= {allowed_lag}")) == "true"
        });
        drop(bridge);
        rig.insert(3);
        rig.catch_up();
        rig.assert_exactly_once();
    }
}

#[test]
fn catching_up_includes_asynchronous_commits_and_confirms_them() {
    let rig = Rig::with(&["wal_writer_delay = 1s"]);
    rig.catch_up();
    rig.pg.execute("SET synchronous_commit = off; INSERT INTO outbox DEFAULT VALUES");
    let end = rig.pg.text("SELECT pg_current_wal_insert_lsn()");
    rig.catch_up();
    assert_eq!(rig.slot_column(&format!("confirmed_flush_lsn >= '{end}'")), "true");
    rig.assert_exactly_once();
}

#[test]
fn the_checkpoint_topic_is_compacted_and_has_small_segments() {
    let rig = Rig::new();
    rig.catch_up();
    let topic = rig.checkpoint_topic();
    let settings = ["cleanup.policy", "segment.bytes", "segment.ms", "delete.retention.ms"]
        .map(|key| rig.kafka.topic_config(&topic, key));
    assert_eq!(rig.kafka.partition_count(&topic), 1);
    assert_eq!(settings, ["compact", "16777216", "3600000", "3600000"]);
}

#[test]
fn the_checkpoint_is_found_behind_many_aborted_ones() {
    let rig = Rig::new();
    rig.catch_up();
    rig.insert(5);
    rig.catch_up();

    // Leave 2000 copies of an old checkpoint in an open transaction with the connector's transactional id.
    // The next run aborts that transaction when it fences this producer.
    let topic = rig.checkpoint_topic();
    let timeout = Duration::from_secs(30);
    let stale = rig.kafka.records(&topic).remove(0).value.unwrap();
    let producer: BaseProducer =
        rig.kafka.config().set("transactional.id", format!("outfall.{}", rig.name)).create().unwrap();
    producer.init_transactions(timeout).unwrap();
    producer.begin_transaction().unwrap();
    for _ in 0..2000 {
        producer.send(BaseRecord::to(&topic).key("checkpoint").payload(&stale)).unwrap();
    }
    producer.flush(timeout).unwrap();
    rig.insert(5);
    rig.catch_up();
    rig.assert_exactly_once();
}
