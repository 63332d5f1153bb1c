//! Dead letters and replays.
//!
//! An event that cannot be published is stored in Postgres as a `bad` dead letter. Later events of the same
//! entity are stored as `held`, and all other events are still published.
//!
//! This file has the shared helpers and the main tests. `corrections` tests `retry --set`, `decisions` tests
//! that retries and discards survive crashes and repairs, and `outcomes` tests what a replay reports.

mod corrections;
mod decisions;
mod outcomes;

use std::collections::{HashMap, HashSet};

use crate::rig::*;

const ON_ERROR_DEAD_LETTER: &str = "on_error = 'dead-letter'";
/// An SQL value that makes a row a bad event, because metadata must be a JSON object.
const BAD_METADATA: &str = "'[1]'";

/// A connector that stores bad events as dead letters. It has run once, so its slot exists.
fn rig_with_dead_letters() -> Rig {
    let mut rig = Rig::new();
    rig.file.outbox = ON_ERROR_DEAD_LETTER.into();
    rig.catch_up();
    rig
}

impl Rig {
    /// Runs `outfall dead-letters ACTION FILE FLAGS...` until it exits.
    fn dead_letters(&self, action: &str, flags: &[&str]) -> Finished {
        Bridge::spawn(outfall().args(["dead-letters", action, &self.connector_path()]).args(flags)).finish()
    }

    /// The output of `dead-letters list`, as `id:state` strings such as `2:bad` and `4:held`.
    fn waiting_dead_letters(&self) -> Vec<String> {
        let listed = self.dead_letters("list", &["--json"]).succeeds().json();
        let describe = |dead_letter: &serde_json::Value| {
            let id = dead_letter["id"].as_str().unwrap();
            let state = dead_letter["state"].as_str().unwrap();
            format!("{id}:{state}")
        };
        listed.as_array().unwrap().iter().map(describe).collect()
    }

    /// The ids of the published events, in the order of their positions.
    fn published_ids(&self) -> Vec<String> {
        let mut records = self.records();
        records.sort_by_key(|record| record.header("position"));
        records.iter().map(|record| record.header("id").unwrap()).collect()
    }

    /// Inserts each row in its own transaction. A row is a key and an SQL expression for its metadata.
    fn insert_each(&self, rows: &[(&str, &str)]) {
        for (key, metadata) in rows {
            self.pg
                .execute(&format!("INSERT INTO outbox (aggregateid, metadata) VALUES ('{key}', {metadata})"));
        }
    }

    /// Inserts one row whose payload is about `bytes` random hex digits, so that it stays large when compressed.
    fn insert_incompressible(&self, key: &str, bytes: usize) {
        self.pg.execute(&format!(
            "INSERT INTO outbox (aggregateid, payload) SELECT '{key}', to_jsonb(string_agg(md5(random()::text), '')) FROM generate_series(1, {})",
            bytes / 32
        ));
    }
}

/// Inserts `commits` transactions of 100 rows, numbered from `first`. One row in a hundred is bad.
///
/// Half of the bad rows have invalid metadata. A few have 16 kB, which is too large for the broker. The rest
/// have 30 kB, which is too large for the producer.
fn insert_with_one_percent_bad(rig: &Rig, first: u32, commits: u32) {
    let keys = 80 * commits;
    let rows_per_broker_refusal = 400 * commits;
    rig.pg.execute(&format!(
        "DO $$ BEGIN FOR t IN 0..{commits} - 1 LOOP
            INSERT INTO outbox (aggregateid, metadata, payload)
            SELECT 'k' || hashint4(n) % {keys}, CASE WHEN n % 200 = 7 THEN '[1]'::jsonb END,
                   CASE WHEN n % {rows_per_broker_refusal} = 107 THEN (SELECT to_jsonb(string_agg(md5(n || '.' || m), '')) FROM generate_series(1, 500) m)
                        WHEN n % 200 = 107 THEN to_jsonb(repeat('x', 30000)) ELSE to_jsonb(n) END
            FROM generate_series({first} + t * 100, {first} + t * 100 + 99) n ORDER BY n;
            COMMIT;
        END LOOP; END $$"
    ));
}

#[test]
fn every_row_is_published_once_or_kept_as_a_dead_letter_through_many_crashes() {
    let mut rig = Rig::new();
    rig.file.outbox = format!("{ON_ERROR_DEAD_LETTER}\nmetadata_format = 'json'");
    rig.file.kafka = "properties.'message.max.bytes' = 20000".into();
    rig.kafka.create_topic(&rig.topic("account"), 3, &[("max.message.bytes", "10000")]);
    rig.catch_up();
    let commits: u32 = sized(10, 50);
    let steps = ["after-dead-letters:2", "before-commit", "after-marks", "after-commit", "after-batch:3"];
    for round in 0..20 {
        // This round's retry needs some dead letters to exist.
        if round % 5 == 2 {
            rig.catch_up();
        }
        insert_with_one_percent_bad(&rig, round * commits * 100, commits);
        // Raise both size limits, so that later retries publish the large rows.
        if round == 12 {
            rig.file.kafka = String::new();
            rig.kafka.set_topic_config(&rig.topic("account"), "max.message.bytes", "1000000");
        }
        if round % 5 == 2 || round == 13 || round == 14 {
            rig.dead_letters("retry", &["--all"]).succeeds();
        }
        rig.crash_at(if round == 0 { "after-refusal" } else { steps[round as usize % 5] });
    }
    rig.dead_letters("retry", &["--all"]).succeeds();
    rig.catch_up();

    let waiting =
        rig.pg.column("SELECT convert_from(id, 'UTF8') FROM outfall.dead_letters WHERE published_as IS NULL");
    assert_eq!(
        rig.pg.number(
            "SELECT count(*) FROM outfall.dead_letters WHERE published_as IS NULL AND cause ~ 'metadata'"
        ),
        i64::from(10 * commits)
    );
    assert!(
        rig.pg.number("SELECT count(*) FROM outfall.dead_letters WHERE published_as IS NOT NULL")
            > i64::from(10 * commits),
        "the retries must have published some"
    );
    assert_eq!(rig.findings(), Findings { missing: waiting.len(), ..Findings::default() });
    // From its first row with invalid metadata on, all of an entity's rows must still be waiting.
    let expected = rig.pg.column("SELECT id FROM (SELECT id, bool_or(metadata IS NOT NULL) OVER (PARTITION BY aggregateid ORDER BY id) AS waits FROM outbox) s WHERE waits ORDER BY id");
    let mut waiting: Vec<u64> = waiting.iter().map(|id| id.parse().unwrap()).collect();
    waiting.sort();
    assert_eq!(
        waiting.iter().map(u64::to_string).collect::<Vec<_>>(),
        expected,
        "only the bad rows and the rows held behind them must be waiting"
    );
    let published: HashSet<_> = rig.published_ids().into_iter().collect();
    assert!(expected.iter().all(|id| !published.contains(id)));
}

#[test]
fn a_corrected_retry_releases_its_entity_in_order_and_no_other() {
    let rig = rig_with_dead_letters();
    let bridge = rig.start();
    rig.insert_each(&[
        ("a", "NULL"),
        ("a", BAD_METADATA),
        ("b", "NULL"),
        ("a", "NULL"),
        ("c", BAD_METADATA),
        ("a", "NULL"),
        ("b", "NULL"),
    ]);
    wait_for("four dead letters", || {
        bridge.metric("outfall_dead_letters", "") == Some(4.0) && bridge.published() == 3
    });
    assert_eq!(rig.waiting_dead_letters(), ["2:bad", "4:held", "5:bad", "6:held"]);
    rig.command("status", &[]).succeeds().says(&["4 wait"]);
    rig.dead_letters("show", &["--id", "2"]).succeeds().says(&[
        "its metadata column",
        "metadata: [1]",
        "payload: {}",
    ]);

    // None of these retries publishes anything: the event is still bad or held, or the arguments are wrong.
    rig.dead_letters("retry", &["--key", "a"]).exits(1).says(&["Still waiting: 3"]);
    rig.dead_letters("retry", &["--id", "4"]).exits(1);
    rig.dead_letters("retry", &["--key", "a", "--set", "metadata={}"])
        .exits(2)
        .says(&["one dead letter, and 3 match"]);
    rig.dead_letters("retry", &["--id", "2", "--set", "metadata={"]).exits(2).says(&["is not JSON"]);
    rig.dead_letters("retry", &["--id", "99"]).exits(1).says(&["no dead letter that is waiting matches"]);

    // Correcting event 2 also releases events 4 and 6 of entity `a`, but not event 5 of entity `c`.
    std::fs::write(rig.folder.join("payload"), "{\"fixed\": true}").unwrap();
    let payload = rig.folder.join("payload").to_str().unwrap().to_owned();
    rig.dead_letters(
        "retry",
        &["--id", "2", "--set", r#"metadata={"routing-key": "k7"}"#, "--payload", &payload],
    )
    .succeeds()
    .says(&["Published 3 events"]);
    rig.insert_each(&[("a", "NULL")]);
    let records = rig.wait_for_records(7);
    assert_eq!(rig.published_ids(), ["1", "3", "7", "2", "4", "6", "8"]);
    assert_eq!(records[3].text(), "{\"fixed\": true}");
    assert_eq!(records[3].header("routing-key"), Some("k7".into()));
    assert_eq!(rig.waiting_dead_letters(), ["5:bad"]);
    let counts = &rig.command("verify", &["--json"]).exits(1).json()["counts"];
    assert_eq!(counts["verified"], 6);
    assert_eq!(counts["corrected"], 1);
    assert_eq!(counts["held"], 1);
    rig.recover("--from-table").says(&["0 rows at present"]);
}

#[test]
fn a_discard_takes_effect_when_its_signal_arrives_before_its_commit_is_visible() {
    let rig = rig_with_dead_letters();
    let bridge = rig.start();
    rig.insert_each(&[("a", BAD_METADATA), ("a", "NULL")]);
    wait_for("two dead letters", || bridge.metric("outfall_dead_letters", "") == Some(2.0));
    // A commit that waits for a missing synchronous replica is in the WAL, but queries do not see it yet.
    let set_synchronous_replica = |name: &str| {
        rig.pg.execute(&format!("ALTER SYSTEM SET synchronous_standby_names = '{name}'"));
        rig.pg.execute("SELECT pg_reload_conf()");
    };
    let count_sessions =
        |condition: &str| rig.pg.number(&format!("SELECT count(*) FROM pg_stat_activity WHERE {condition}"));
    set_synchronous_replica("absent");
    wait_for("the new setting", || rig.pg.text("SHOW synchronous_standby_names") == "absent");
    // The setting takes effect only once the checkpointer process has reloaded it.
    rig.pg.execute("CHECKPOINT");
    let mut client = rig.pg.client();
    let slot = rig.slot();
    client.batch_execute("SET synchronous_commit = on").unwrap();
    std::thread::scope(|scope| {
        // This does what `dead-letters discard` does, and then blocks in its commit.
        scope.spawn(|| {
            let sql = format!(
                "UPDATE outfall.dead_letters SET discarded_at = now() WHERE cause IS NOT NULL;
                 SELECT pg_logical_emit_message(true, 'outfall.signal', 'sweep {slot}')"
            );
            client.batch_execute(&sql).unwrap()
        });
        // The run is either waiting for the commit to become visible, or has wrongly finished without it.
        wait_for("the run to act on the signal", || {
            count_sessions("wait_event = 'SyncRep'") == 1
                && count_sessions(
                    "application_name ~ 'outfall' AND query ~ 'transactionid =|FROM outfall.replays WHERE slot = .1'",
                ) > 0
        });
        set_synchronous_replica("");
    });
    assert_eq!(rig.wait_for_records(1)[0].header("id").unwrap(), "2");
}

#[test]
fn a_held_event_is_discarded_only_on_request_and_the_audit_says_who_and_why() {
    let mut rig = rig_with_dead_letters();
    rig.variables.push(("USER", "operator".into()));
    rig.insert_each(&[("a", BAD_METADATA), ("a", "NULL"), ("b", BAD_METADATA), ("b", "NULL")]);
    let _bridge = rig.start();
    wait_for("the dead letters", || rig.waiting_dead_letters().len() == 4);
    rig.dead_letters("list", &["--bad"]).says(&["2 dead letters"]).never_says("held");
    rig.dead_letters("discard", &["--id", "2", "--yes"]).exits(1).says(&["are valid", "--include-held"]);
    rig.dead_letters("discard", &["--key", "b", "--include-held", "--yes"])
        .succeeds()
        .says(&["Discard 1 held event", "Discarded 2 events"]);
    let discard_all =
        ["dead-letters", "discard", &rig.connector_path(), "--all", "--yes", "--reason", "it's a test"];
    Bridge::spawn(rig.outfall().args(discard_all))
        .finish()
        .succeeds()
        .says(&["Discarded 1 event. Published 1 held event."]);
    assert_eq!(rig.published_ids(), ["2"]);
    let audit = |path| {
        rig.pg.column(&format!(
            "SELECT coalesce(record::json #>> '{{{path}}}', '') FROM outfall.audit ORDER BY number"
        ))
    };
    assert_eq!(audit("reason"), ["", "it's a test"]);
    assert_eq!(audit("details,choice"), [r#"{"key":"b"}"#, "all"]);
    assert_eq!(audit("actor,user")[1], "operator");
}

#[test]
fn a_discard_needs_confirmation_works_without_a_running_worker_and_is_audited() {
    let rig = rig_with_dead_letters();
    rig.insert_each(&[("a", BAD_METADATA), ("a", "NULL")]);
    rig.catch_up().says(&["id \"1\" of public.outbox is kept as a dead letter"]);
    rig.dead_letters("discard", &["--yes"]).exits(2).says(&["Add --id"]);
    rig.dead_letters("discard", &["--id", "1"])
        .exits(1)
        .says(&["Discard 1 bad event", "Nothing was changed"]);
    rig.insert_each(&[("a", "NULL")]);
    rig.wait_for_free_slot();
    rig.dead_letters("discard", &["--id", "1", "--yes"])
        .succeeds()
        .says(&["any held events when it reaches the request"]);
    rig.catch_up();
    assert_eq!(rig.published_ids(), ["2", "3"]);
    assert_eq!(rig.waiting_dead_letters(), Vec::<String>::new());
    assert!(rig.pg.text("SELECT record FROM outfall.audit").contains("dead-letters discard"));
    assert_eq!(rig.command("verify", &["--json"]).exits(1).json()["ids"]["discarded"][0], "1");
}

#[test]
fn a_row_with_an_invalid_topic_holds_its_key_on_every_topic_and_a_null_key_holds_nothing() {
    let rig = rig_with_dead_letters();
    rig.pg.execute("INSERT INTO outbox (aggregatetype, aggregateid) VALUES ('acc ount', 'a'), ('account', 'a'), (NULL, NULL), ('account', NULL)");
    rig.catch_up();
    assert_eq!(rig.waiting_dead_letters(), ["1:bad", "2:held", "3:bad"]);
    rig.dead_letters("retry", &["--id", "1", "--set", "aggregatetype=account"]).succeeds();
    rig.catch_up();
    assert_eq!(rig.published_ids(), ["4", "1", "2"]);
}

#[test]
fn an_event_too_large_for_the_broker_is_kept_and_published_once_the_limit_is_raised() {
    for mode in ["", AT_LEAST_ONCE, CHECKPOINTS_IN_POSTGRES] {
        let mut rig = Rig::new();
        rig.file.outbox = format!("{ON_ERROR_DEAD_LETTER}\nbackfill = true");
        rig.file.kafka = mode.into();
        // One large row comes from the backfill, and one from the stream.
        rig.insert_incompressible("old", 2_000_000);
        rig.catch_up();
        rig.insert_incompressible("new", 2_000_000);
        rig.insert_each(&[("old", "NULL"), ("new", "NULL"), ("other", "NULL")]);
        rig.catch_up();
        rig.dead_letters("retry", &["--all"]).succeeds();
        rig.catch_up();
        assert_eq!(rig.waiting_dead_letters(), ["1:bad", "2:bad", "3:held", "4:held"], "{mode}");
        rig.dead_letters("list", &[]).says(&["larger than the topic"]);
        rig.kafka.set_topic_config(&rig.topic("account"), "max.message.bytes", "4000000");
        rig.dead_letters("retry", &["--all"]).succeeds();
        rig.catch_up();
        let findings = rig.findings();
        let is_exactly_once = mode.is_empty();
        let allowed_repeats = if is_exactly_once { 0 } else { findings.repeated };
        assert_eq!(findings, Findings { repeated: allowed_repeats, ..Findings::default() });
        // Once the events are published, neither their contents nor the broker's refusals are still stored.
        assert_eq!(
            rig.pg.number(
                "SELECT count(cells) + (SELECT count(*) FROM outfall.refusals) FROM outfall.dead_letters"
            ),
            0
        );
    }
}

#[test]
fn a_40_mb_row_is_kept_in_full_even_after_it_is_deleted_from_the_outbox() {
    let rig = rig_with_dead_letters();
    rig.pg
        .execute("INSERT INTO outbox (payload) VALUES (to_jsonb(repeat('x', 40000000))); DELETE FROM outbox");
    rig.catch_up();
    // The fifth cell is the payload. The two extra bytes are its JSON quotes.
    assert_eq!(rig.pg.number("SELECT length(cells[5]) FROM outfall.dead_letters"), 40_000_002);
}

#[test]
fn with_on_error_stop_recover_turns_one_event_into_a_dead_letter() {
    let rig = Rig::new();
    rig.catch_up();
    rig.insert_each(&[("a", BAD_METADATA), ("a", "NULL"), ("b", "NULL"), ("c", BAD_METADATA)]);
    // The fault suggests a command that names the bad event by its position, which has 55 characters.
    let log = rig.stops_with("bad-event", &["id \"1\""]).stderr;
    let position = &log.split_once("--dead-letter ").unwrap().1[..55];
    rig.command("recover", &["--dead-letter", position, "--yes"]).succeeds();
    rig.stops_with("bad-event", &["id \"4\""]);
    assert_eq!(rig.waiting_dead_letters(), ["1:bad", "2:held"]);
    assert_eq!(rig.published_ids(), ["3"]);
    rig.command("recover", &["--dead-letter", position, "--yes"])
        .exits(1)
        .says(&["no event at that position is waiting"]);
}

#[test]
fn at_the_dead_letter_limit_the_connector_stops_and_loses_nothing() {
    let mut rig = rig_with_dead_letters();
    rig.file.outbox += "\n[dead_letters]\nlimit = 3";
    rig.insert_each(&[("a", BAD_METADATA), ("a", "NULL"), ("a", "NULL"), ("a", "NULL"), ("b", "NULL")]);
    rig.stops_with("dead-letter-limit", &["3 events wait", "raise `limit`"]);
    assert_eq!(rig.waiting_dead_letters().len(), 3);
    rig.dead_letters("discard", &["--id", "1", "--yes"]).succeeds();
    rig.catch_up();
    assert_eq!(rig.published_ids(), ["5", "2", "3", "4"]);
}

#[test]
fn an_outage_or_a_missing_topic_creates_no_dead_letter() {
    let mut rig = rig_with_dead_letters();
    rig.file.kafka = "properties.'transaction.timeout.ms' = 2000".into();
    rig.file.create_topics = false;
    rig.insert(3);
    rig.stops_with("topic", &["does not exist"]);
    rig.kafka.create_topic(&rig.topic("account"), 3, &[]);
    let proxy = rig.proxy_kafka();
    let bridge = rig.start();
    wait_for("the first events", || bridge.published() == 3);
    proxy.set(NetworkCondition::BlackHole);
    rig.insert(3);
    bridge.wait_for_state("retrying");
    proxy.set(NetworkCondition::Normal);
    rig.wait_for_exactly_once();
    assert_eq!(rig.pg.number("SELECT count(*) FROM outfall.dead_letters"), 0);
}

#[test]
fn a_frozen_worker_that_was_replaced_can_neither_remove_nor_add_dead_letters() {
    for step in ["after-final-checkpoint", "after-dead-letters"] {
        let mut rig = Rig::with(&["wal_sender_timeout = 2s"]);
        rig.file.outbox = ON_ERROR_DEAD_LETTER.into();
        rig.catch_up();
        rig.insert_each(&[("a", BAD_METADATA), ("a", "NULL")]);
        let frozen = rig.spawn_with(&[("OUTFALL_FREEZE_AT", step)]);
        frozen.wait_until_frozen();
        rig.insert_each(&[("a", "NULL"), ("b", BAD_METADATA)]);
        let healthy = rig.start();
        wait_for("the dead letters", || healthy.metric("outfall_dead_letters", "") == Some(4.0));
        rig.dead_letters("discard", &["--id", "1", "--yes"]).succeeds();
        frozen.signal(libc::SIGCONT);
        frozen.wait_for_state("standby");
        drop((frozen, healthy));
        rig.catch_up();
        assert_eq!(rig.waiting_dead_letters(), ["4:bad"]);
        assert_eq!(rig.published_ids(), ["2", "3"]);
    }
}

#[test]
fn lost_dead_letters_stop_the_connector_and_can_be_recovered_from_the_table() {
    let rig = rig_with_dead_letters();
    rig.insert_each(&[("a", BAD_METADATA), ("b", "NULL")]);
    rig.catch_up();
    rig.pg.execute("DROP SCHEMA outfall CASCADE");
    rig.stops_with("dead-letters-lost", &["--from-table"]);
    rig.recover("--from-table");
    rig.catch_up();
    assert_eq!(rig.waiting_dead_letters(), ["1:bad"]);
    assert_eq!(rig.published_ids(), ["2"]);

    // Dropping the connector deletes its dead letters too.
    rig.wait_for_free_slot();
    rig.command("drop", &["--yes"]).succeeds().says(&["Delete 1 dead letter"]);
    assert_eq!(rig.waiting_dead_letters(), Vec::<String>::new());
}

#[test]
fn a_signal_that_no_command_sent_changes_nothing() {
    let rig = Rig::new();
    rig.catch_up();
    let sweep = format!("SELECT pg_logical_emit_message(true, 'outfall.signal', 'sweep {}')", rig.slot());
    rig.pg.execute(&format!("{sweep}; INSERT INTO outbox DEFAULT VALUES; {sweep}; {sweep}; INSERT INTO outbox DEFAULT VALUES; {sweep}"));
    rig.crash_at("after-commit");
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_replay_is_published_once_through_crashes_with_the_same_ids_and_new_positions() {
    let rig = Rig::with(&["autovacuum = off"]);
    rig.catch_up();
    let thousands = sized(15, 70);
    let rows = thousands * 1000;
    // The id of one more row, which is inserted after the large replay is queued.
    let newest = rows + 1;
    rig.pg.execute(&format!("INSERT INTO outbox (aggregateid, payload) SELECT 'k' || n % 7, to_jsonb(repeat('x', 1000) || n) FROM generate_series(1, {rows}) n"));
    rig.command("replay", &["--where", "true"])
        .exits(1)
        .says(&[&format!("{thousands},000 rows"), "Nothing was changed"]);
    let queued = rig.command("replay", &["--where", "true", "--yes", "--json"]).succeeds().json();
    let replay_id = &queued["outcome"]["replay_id"];
    rig.insert(1);
    // After each of the five crashes, queue a replay of one row to another topic.
    for step in ["after-marks:3", "after-commit", "before-commit", "after-commit", "after-marks"] {
        rig.crash_at(step);
        rig.command(
            "replay",
            &["--where", &format!("id = {newest}"), "--to-topic", &rig.topic("other"), "--yes"],
        )
        .succeeds();
    }
    rig.catch_up();

    let records = rig.records();
    let mut copies_by_id = HashMap::<_, Vec<_>>::new();
    let mut last_positions = HashMap::new();
    for record in &records {
        let copies = copies_by_id.entry(record.header("id").unwrap()).or_default();
        copies.push((record.header("replay-id"), &record.value));
        let previous_position = last_positions.insert(record.partition, record.header("position"));
        assert!(previous_position < Some(record.header("position")));
    }
    assert_eq!(records.len(), rows + newest);
    assert_eq!(rig.kafka.records(&rig.topic("other")).len(), 5);
    copies_by_id.remove(&newest.to_string());
    for (id, copies) in &copies_by_id {
        let [(None, original), (Some(header), replayed)] = &copies[..] else {
            panic!("event {id} must appear once as the original, and then once as a replay");
        };
        assert_eq!(original, replayed);
        assert_eq!(header, replay_id);
    }
    assert_eq!(rig.pg.number("SELECT count(*) FROM outfall.replays"), 0);
    rig.command("verify", &[]).succeeds();
    let rows_read = rig
        .pg
        .number("SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'replays'");
    // Each command and each start sends a signal, and each signal scans the published rows once. A query
    // that scanned the whole table for every page of the replay would read far more.
    assert!(rows_read < 40 * rows as i64, "{rows_read} rows were read, so some page scans the whole table");
}

#[test]
fn an_entity_can_be_replayed_to_another_topic_under_a_routing_key() {
    let mut rig = rig_with_dead_letters();
    rig.insert_each(&[
        ("it''s", r#"'{"tenant": "t", "baggage": "sd-routing-key=old,a=b"}'"#),
        ("b", "NULL"),
        ("it''s", "NULL"),
        ("it''s", BAD_METADATA),
    ]);
    rig.catch_up();
    rig.file.create_topics = false;
    let topic = rig.topic("test");
    let _bridge = rig.start();
    let replay =
        || rig.command("replay", &["--key", "it's", "--to-topic", &topic, "--routing-key", "k7", "--yes"]);
    replay().exits(1).says(&["does not exist"]);
    rig.kafka.create_topic(&topic, 2, &[("max.message.bytes", "10000")]);
    replay().succeeds().says(&["Published 2 rows"]);
    let joined_headers = |record: &Record| {
        ["id", "routing-key", "baggage", "tenant"]
            .map(|name| record.header(name).unwrap_or_default())
            .join(" ")
    };
    assert_eq!(
        rig.kafka.records(&topic).iter().map(joined_headers).collect::<Vec<_>>(),
        ["1 k7 routing-key=k7,a=b t", "3 k7 routing-key=k7 "]
    );

    // A row that the target topic refuses fails the command. A key without rows does not.
    rig.insert_incompressible("large", 300_000);
    rig.command("replay", &["--key", "large", "--to-topic", &topic, "--yes"])
        .exits(1)
        .says(&["1 row could not be published", "larger than the topic"]);
    rig.command("replay", &["--key", "nobody", "--yes"]).succeeds().says(&["No row matches"]);
    assert_eq!(rig.records().len(), 4);
}

#[test]
fn a_retry_or_a_replay_to_an_unusable_topic_does_not_stop_the_connector() {
    let mut rig = rig_with_dead_letters();
    rig.insert_each(&[("a", BAD_METADATA)]);
    rig.insert(2000);
    rig.catch_up();
    // Kafka refuses to create this topic, because `a_b` collides with the outbox's existing topic `a.b`.
    rig.command(
        "replay",
        &["--where", "true", "--to-topic", &rig.topic("account").replace('.', "_"), "--yes"],
    )
    .succeeds();
    rig.catch_up();
    rig.file.create_topics = false;
    let _bridge = rig.start();
    rig.dead_letters("retry", &["--id", "1", "--set", "metadata={}", "--set", "aggregatetype=typo"]).exits(1);
    rig.dead_letters("list", &[]).says(&["typo\" does not exist"]);
    rig.dead_letters("retry", &["--id", "1", "--set", "aggregatetype=account"]).succeeds();
    rig.wait_for_exactly_once();
    assert_eq!(
        rig.pg.number("SELECT count(*) FROM outfall.replays WHERE NOT requested AND cause ~ 'InvalidTopic'"),
        2000
    );
}

#[test]
fn a_recovery_keeps_a_valid_event_ahead_of_a_later_dead_letter() {
    let rig = rig_with_dead_letters();
    rig.pg.execute("INSERT INTO outbox (metadata) VALUES (NULL), ('[1]')");
    rig.crash_at("after-dead-letters");
    rig.drop_slot();
    rig.recover("--from-table");
    rig.catch_up();
    assert_eq!(rig.published_ids(), ["1"]);
    assert_eq!(rig.waiting_dead_letters(), ["2:bad"]);
}

#[test]
fn an_entity_stays_held_after_its_topic_is_changed() {
    let mut rig = Rig::new();
    rig.file.outbox = format!("topic = '{}'\n{ON_ERROR_DEAD_LETTER}", rig.topic("old"));
    rig.catch_up();
    rig.insert_each(&[("a", BAD_METADATA)]);
    rig.catch_up();
    rig.file.outbox = ON_ERROR_DEAD_LETTER.into();
    rig.insert_each(&[("a", "NULL")]);
    rig.catch_up();
    rig.dead_letters("retry", &["--id", "1", "--set", "metadata={}"]).succeeds();
    rig.catch_up();
    assert_eq!(rig.published_ids(), ["1", "2"]);
}

#[test]
fn a_replay_skips_rows_that_become_dead_letters_and_does_not_count_as_delivery() {
    let mut rig = Rig::new();
    rig.file.outbox = format!("{ON_ERROR_DEAD_LETTER}\nbackfill = false");
    rig.insert_each(&[("old", "NULL")]);
    rig.catch_up();
    rig.insert_each(&[("a", BAD_METADATA), ("a", "NULL")]);
    rig.command("replay", &["--where", "true", "--yes"]).succeeds();
    rig.catch_up();
    assert_eq!(rig.published_ids(), ["1"]);
    // The old row was only replayed, so a recovery would still publish it.
    rig.command("recover", &["--from-table"]).says(&["1 row at present"]);
}
