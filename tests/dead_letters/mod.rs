//! Bad events are kept in Postgres, their entities wait, and everything else flows.

mod corrections;
mod decisions;
mod outcomes;

use std::collections::HashMap;

use crate::rig::*;

const KEEP: &str = "on_error = 'dead-letter'";
const BAD_METADATA: &str = "'[1]'";

fn keeping() -> Rig {
    let mut rig = Rig::new();
    rig.file.outbox = KEEP.into();
    rig.catch_up();
    rig
}

impl Rig {
    fn letters(&self, action: &str, flags: &[&str]) -> Finished {
        Bridge::spawn(outfall().args(["dead-letters", action, &self.path()]).args(flags)).finish()
    }

    /// Each as `id:state`.
    fn waiting(&self) -> Vec<String> {
        let listed = self.letters("list", &["--json"]).succeeds().json();
        listed
            .as_array()
            .unwrap()
            .iter()
            .map(|letter| format!("{}:{}", letter["id"].as_str().unwrap(), letter["state"].as_str().unwrap()))
            .collect()
    }

    /// In the order of their positions.
    fn published_ids(&self) -> Vec<String> {
        let mut records = self.records();
        records.sort_by_key(|record| record.header("position"));
        records.iter().map(|record| record.header("id").unwrap()).collect()
    }

    /// One transaction for each: its key, and its metadata as SQL.
    fn emit(&self, rows: &[(&str, &str)]) {
        rows.iter().for_each(|(key, metadata)| {
            self.pg
                .execute(&format!("INSERT INTO outbox (aggregateid, metadata) VALUES ('{key}', {metadata})"))
        });
    }

    fn emit_incompressible(&self, key: &str, bytes: usize) {
        self.pg.execute(&format!(
            "INSERT INTO outbox (aggregateid, payload) SELECT '{key}', to_jsonb(string_agg(md5(random()::text), '')) FROM generate_series(1, {})",
            bytes / 32
        ));
    }
}

#[test]
fn one_bad_row_in_a_hundred_and_many_kills_leave_each_row_published_once_or_kept() {
    let mut rig = Rig::new();
    rig.file.outbox = format!("{KEEP}\nmetadata_format = 'json'");
    rig.file.kafka = "properties.'message.max.bytes' = 20000".into();
    rig.kafka.create_topic(&rig.topic("account"), 3, &[("max.message.bytes", "10000")]);
    rig.catch_up();
    // Of the bad rows, half have unreadable metadata, a few are too large for the broker, and the rest for the client.
    let commits: u32 = sized(10, 50);
    let write = |rig: &Rig, first: u32| {
        let (keys, rarity) = (80 * commits, 400 * commits);
        rig.pg.execute(&format!(
            "DO $$ BEGIN FOR t IN 0..{commits} - 1 LOOP
                INSERT INTO outbox (aggregateid, metadata, payload)
                SELECT 'k' || hashint4(n) % {keys}, CASE WHEN n % 200 = 7 THEN '[1]'::jsonb END,
                       CASE WHEN n % {rarity} = 107 THEN (SELECT to_jsonb(string_agg(md5(n || '.' || m), '')) FROM generate_series(1, 500) m)
                            WHEN n % 200 = 107 THEN to_jsonb(repeat('x', 30000)) ELSE to_jsonb(n) END
                FROM generate_series({first} + t * 100, {first} + t * 100 + 99) n ORDER BY n;
                COMMIT;
            END LOOP; END $$"
        ));
    };
    let steps = ["after-dead-letters:2", "before-commit", "after-marks", "after-commit", "after-batch:3"];
    for round in 0..20 {
        // A retry needs dead letters to choose.
        if round % 5 == 2 {
            rig.catch_up();
        }
        write(&rig, round * commits * 100);
        if round == 12 {
            rig.file.kafka = String::new();
            rig.kafka.set_topic_config(&rig.topic("account"), "max.message.bytes", "1000000");
        }
        if round % 5 == 2 || round == 13 || round == 14 {
            rig.letters("retry", &["--all"]).succeeds();
        }
        rig.crash_at(if round == 0 { "after-refusal" } else { steps[round as usize % 5] });
    }
    rig.letters("retry", &["--all"]).succeeds();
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
    let expected = rig.pg.column("SELECT id FROM (SELECT id, bool_or(metadata IS NOT NULL) OVER (PARTITION BY aggregateid ORDER BY id) AS waits FROM outbox) s WHERE waits ORDER BY id");
    let mut waiting: Vec<u64> = waiting.iter().map(|id| id.parse().unwrap()).collect();
    waiting.sort();
    assert_eq!(
        waiting.iter().map(u64::to_string).collect::<Vec<_>>(),
        expected,
        "just the bad rows and those behind them wait"
    );
    let published: std::collections::HashSet<_> = rig.published_ids().into_iter().collect();
    assert!(expected.iter().all(|id| !published.contains(id)));
}

#[test]
fn a_corrected_retry_releases_its_entity_in_order_and_no_other() {
    let rig = keeping();
    let bridge = rig.start();
    rig.emit(&[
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
    assert_eq!(rig.waiting(), ["2:bad", "4:held", "5:bad", "6:held"]);
    rig.command("status", &[]).succeeds().says(&["4 wait"]);
    rig.letters("show", &["--id", "2"]).succeeds().says(&[
        "its metadata column",
        "metadata: [1]",
        "payload: {}",
    ]);
    rig.letters("retry", &["--key", "a"]).exits(1).says(&["Still waiting: 3"]);
    rig.letters("retry", &["--id", "4"]).exits(1);
    rig.letters("retry", &["--key", "a", "--set", "metadata={}"])
        .exits(2)
        .says(&["one dead letter, and 3 match"]);
    rig.letters("retry", &["--id", "2", "--set", "metadata={"]).exits(2).says(&["is not JSON"]);
    rig.letters("retry", &["--id", "99"]).exits(1).says(&["no dead letter that waits matches"]);

    std::fs::write(rig.folder.join("payload"), "{\"fixed\": true}").unwrap();
    let payload = rig.folder.join("payload").to_str().unwrap().to_owned();
    rig.letters("retry", &["--id", "2", "--set", r#"metadata={"routing-key": "k7"}"#, "--payload", &payload])
        .succeeds()
        .says(&["Published 1 event"]);
    rig.emit(&[("a", "NULL")]);
    let records = rig.wait_for_records(7);
    assert_eq!(rig.published_ids(), ["1", "3", "7", "2", "4", "6", "8"]);
    assert_eq!(
        (records[3].text(), records[3].header("routing-key")),
        ("{\"fixed\": true}", Some("k7".into()))
    );
    assert_eq!(rig.waiting(), ["5:bad"]);
    let counts = &rig.command("verify", &["--json"]).exits(1).json()["counts"];
    assert_eq!(
        (&counts["verified"], &counts["corrected"], &counts["held"]),
        (&6.into(), &1.into(), &1.into())
    );
    rig.recover("--from-table").says(&["0 rows at present"]);
}

#[test]
fn a_request_that_the_stream_brings_before_queries_see_it_is_carried_out() {
    let rig = keeping();
    let bridge = rig.start();
    rig.emit(&[("a", BAD_METADATA), ("a", "NULL")]);
    wait_for("two dead letters", || bridge.metric("outfall_dead_letters", "") == Some(2.0));
    // A commit that waits for an absent standby is in the WAL, and hidden.
    let set_standby = |name: &str| {
        rig.pg.execute(&format!("ALTER SYSTEM SET synchronous_standby_names = '{name}'"));
        rig.pg.execute("SELECT pg_reload_conf()");
    };
    let count =
        |condition: &str| rig.pg.number(&format!("SELECT count(*) FROM pg_stat_activity WHERE {condition}"));
    set_standby("absent");
    wait_for("the new setting", || rig.pg.text("SHOW synchronous_standby_names") == "absent");
    // It holds once the checkpointer has read it.
    rig.pg.execute("CHECKPOINT");
    let (mut client, slot) = (rig.pg.client(), rig.slot());
    client.batch_execute("SET synchronous_commit = on").unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let sql = format!(
                "UPDATE outfall.dead_letters SET discarded_at = now() WHERE cause IS NOT NULL;
                 SELECT pg_logical_emit_message(true, 'outfall.signal', 'sweep {slot}')"
            );
            client.batch_execute(&sql).unwrap()
        });
        wait_for("the run to act on the signal", || {
            count("wait_event = 'SyncRep'") == 1
                && count(
                    "application_name ~ 'outfall' AND query ~ 'transactionid =|FROM outfall.replays WHERE slot = .1'",
                ) > 0
        });
        set_standby("");
    });
    assert_eq!(rig.wait_for_records(1)[0].header("id").unwrap(), "2");
}

#[test]
fn a_discard_asks_first_works_while_stopped_and_leaves_a_record() {
    let rig = keeping();
    rig.emit(&[("a", BAD_METADATA), ("a", "NULL")]);
    rig.catch_up().says(&["id \"1\" of public.outbox is kept as a dead letter"]);
    rig.letters("discard", &["--yes"]).exits(2).says(&["Add --id"]);
    rig.letters("discard", &["--id", "1"]).exits(1).says(&["Discard 1 event", "Nothing was changed"]);
    rig.emit(&[("a", "NULL")]);
    rig.wait_for_free_slot();
    rig.letters("discard", &["--id", "1", "--yes"]).succeeds().says(&["once the connector gets to it"]);
    rig.catch_up();
    assert_eq!((rig.published_ids(), rig.waiting()), (vec!["2".to_owned(), "3".into()], vec![]));
    assert!(rig.pg.text("SELECT record FROM outfall.audit").contains("dead-letters discard"));
    assert_eq!(rig.command("verify", &["--json"]).exits(1).json()["ids"]["discarded"][0], "1");
}

#[test]
fn a_row_without_a_legal_topic_holds_its_key_on_every_topic_and_a_null_key_holds_nothing() {
    let rig = keeping();
    rig.pg.execute("INSERT INTO outbox (aggregatetype, aggregateid) VALUES ('acc ount', 'a'), ('account', 'a'), (NULL, NULL), ('account', NULL)");
    rig.catch_up();
    assert_eq!(rig.waiting(), ["1:bad", "2:held", "3:bad"]);
    rig.letters("retry", &["--id", "1", "--set", "aggregatetype=account"]).succeeds();
    rig.catch_up();
    assert_eq!(rig.published_ids(), ["4", "1", "2"]);
}

#[test]
fn what_the_broker_refuses_is_kept_whole_and_goes_out_once_the_limit_is_raised() {
    for mode in ["", AT_LEAST_ONCE, IN_POSTGRES] {
        let mut rig = Rig::new();
        (rig.file.outbox, rig.file.kafka) = (format!("{KEEP}\nbackfill = true"), mode.into());
        rig.emit_incompressible("old", 2_000_000);
        rig.catch_up();
        rig.emit_incompressible("new", 2_000_000);
        rig.emit(&[("old", "NULL"), ("new", "NULL"), ("other", "NULL")]);
        rig.catch_up();
        rig.letters("retry", &["--all"]).succeeds();
        rig.catch_up();
        assert_eq!(rig.waiting(), ["1:bad", "2:bad", "3:held", "4:held"], "{mode}");
        rig.letters("list", &[]).says(&["larger than the topic"]);
        rig.kafka.set_topic_config(&rig.topic("account"), "max.message.bytes", "4000000");
        rig.letters("retry", &["--all"]).succeeds();
        rig.catch_up();
        let findings = rig.findings();
        assert_eq!(
            findings,
            Findings { repeated: if mode.is_empty() { 0 } else { findings.repeated }, ..Findings::default() }
        );
        assert_eq!(
            rig.pg.number(
                "SELECT count(cells) + (SELECT count(*) FROM outfall.refusals) FROM outfall.dead_letters"
            ),
            0
        );
    }
}

#[test]
fn a_row_far_above_every_limit_is_kept_even_once_it_is_deleted() {
    let rig = keeping();
    rig.pg
        .execute("INSERT INTO outbox (payload) VALUES (to_jsonb(repeat('x', 40000000))); DELETE FROM outbox");
    rig.catch_up();
    assert_eq!(rig.pg.number("SELECT length(cells[5]) FROM outfall.dead_letters"), 40_000_002);
}

#[test]
fn under_stop_one_event_can_be_set_aside_without_a_new_file() {
    let rig = Rig::new();
    rig.catch_up();
    rig.emit(&[("a", BAD_METADATA), ("a", "NULL"), ("b", "NULL"), ("c", BAD_METADATA)]);
    let position = |stop: Finished| stop.stderr.split_once("--dead-letter ").unwrap().1[..55].to_owned();
    let first = position(rig.stops_with("bad-event", &["id \"1\""]));
    rig.command("recover", &["--dead-letter", &first, "--yes"]).succeeds();
    rig.stops_with("bad-event", &["id \"4\""]);
    assert_eq!(
        (rig.waiting(), rig.published_ids()),
        (vec!["1:bad".to_owned(), "2:held".into()], vec!["3".to_owned()])
    );
    rig.command("recover", &["--dead-letter", &first, "--yes"])
        .exits(1)
        .says(&["no event at that position is waiting"]);
}

#[test]
fn past_the_limit_the_connector_stops_and_loses_nothing() {
    let mut rig = keeping();
    rig.file.outbox += "\n[dead_letters]\nlimit = 3";
    rig.emit(&[("a", BAD_METADATA), ("a", "NULL"), ("a", "NULL"), ("a", "NULL"), ("b", "NULL")]);
    rig.stops_with("dead-letter-limit", &["3 events wait", "raise `limit`"]);
    assert_eq!(rig.waiting().len(), 3);
    rig.letters("discard", &["--id", "1", "--yes"]).succeeds();
    rig.catch_up();
    assert_eq!(rig.published_ids(), ["5", "2", "3", "4"]);
}

#[test]
fn an_outage_or_a_missing_topic_makes_no_dead_letter() {
    let mut rig = keeping();
    (rig.file.kafka, rig.file.create_topics) = ("properties.'transaction.timeout.ms' = 2000".into(), false);
    rig.insert(3);
    rig.stops_with("topic", &["does not exist"]);
    rig.kafka.create_topic(&rig.topic("account"), 3, &[]);
    let (proxy, bridge) = (rig.proxy_kafka(), rig.start());
    wait_for("the first events", || bridge.published() == 3);
    proxy.set(Weather::BlackHole);
    rig.insert(3);
    bridge.wait_for_state("retrying");
    proxy.set(Weather::Clear);
    rig.wait_for_exactly_once();
    assert_eq!(rig.pg.number("SELECT count(*) FROM outfall.dead_letters"), 0);
}

#[test]
fn a_frozen_instance_can_neither_take_back_nor_add_dead_letters() {
    for step in ["after-final-checkpoint", "after-dead-letters"] {
        let mut rig = Rig::with(&["wal_sender_timeout = 2s"]);
        rig.file.outbox = KEEP.into();
        rig.catch_up();
        rig.emit(&[("a", BAD_METADATA), ("a", "NULL")]);
        let frozen = rig.spawn_with(&[("OUTFALL_FREEZE_AT", step)]);
        frozen.wait_until_frozen();
        rig.emit(&[("a", "NULL"), ("b", BAD_METADATA)]);
        let healthy = rig.start();
        wait_for("the dead letters", || healthy.metric("outfall_dead_letters", "") == Some(4.0));
        rig.letters("discard", &["--id", "1", "--yes"]).succeeds();
        frozen.signal(libc::SIGCONT);
        frozen.wait_for_state("standby");
        drop((frozen, healthy));
        rig.catch_up();
        assert_eq!(
            (rig.waiting(), rig.published_ids()),
            (vec!["4:bad".to_owned()], vec!["2".to_owned(), "3".into()])
        );
    }
}

#[test]
fn dead_letters_that_were_lost_are_a_gap() {
    let rig = keeping();
    rig.emit(&[("a", BAD_METADATA), ("b", "NULL")]);
    rig.catch_up();
    rig.pg.execute("DROP SCHEMA outfall CASCADE");
    rig.stops_with("dead-letters-lost", &["--from-table"]);
    rig.recover("--from-table");
    rig.catch_up();
    assert_eq!((rig.waiting(), rig.published_ids()), (vec!["1:bad".to_owned()], vec!["2".to_owned()]));
    rig.wait_for_free_slot();
    rig.command("drop", &["--yes"]).succeeds().says(&["Delete 1 dead letter"]);
    assert_eq!(rig.waiting(), Vec::<String>::new());
}

#[test]
fn a_signal_from_a_stranger_changes_nothing() {
    let rig = Rig::new();
    rig.catch_up();
    let sweep = format!("SELECT pg_logical_emit_message(true, 'outfall.signal', 'sweep {}')", rig.slot());
    rig.pg.execute(&format!("{sweep}; INSERT INTO outbox DEFAULT VALUES; {sweep}; {sweep}; INSERT INTO outbox DEFAULT VALUES; {sweep}"));
    rig.crash_at("after-commit");
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_replay_goes_out_once_through_crashes_with_its_ids_and_new_positions() {
    let rig = Rig::with(&["autovacuum = off"]);
    rig.catch_up();
    let thousands = sized(15, 70);
    let (rows, newest) = (thousands * 1000, thousands * 1000 + 1);
    rig.pg.execute(&format!("INSERT INTO outbox (aggregateid, payload) SELECT 'k' || n % 7, to_jsonb(repeat('x', 1000) || n) FROM generate_series(1, {rows}) n"));
    rig.command("replay", &["--where", "true"])
        .exits(1)
        .says(&[&format!("{thousands},000 rows"), "Nothing was changed"]);
    let id = rig.command("replay", &["--where", "true", "--yes", "--json"]).succeeds().json()["outcome"]["replay_id"].clone();
    rig.insert(1);
    for step in ["after-marks:3", "after-commit", "before-commit", "after-commit", "after-marks"] {
        rig.crash_at(step);
        rig.command(
            "replay",
            &["--where", &format!("id = {newest}"), "--to-topic", &rig.topic("other"), "--yes"],
        )
        .succeeds();
    }
    rig.catch_up();
    let (records, mut copies, mut last) = (rig.records(), HashMap::<_, Vec<_>>::new(), HashMap::new());
    for record in &records {
        copies
            .entry(record.header("id").unwrap())
            .or_default()
            .push((record.header("replay-id"), &record.value));
        assert!(last.insert(record.partition, record.header("position")) < Some(record.header("position")));
    }
    assert_eq!((records.len(), rig.kafka.records(&rig.topic("other")).len()), (rows + newest, 5));
    copies.remove(&newest.to_string());
    assert!(copies.values().all(|copies| matches!(&copies[..], [(None, first), (Some(replay), second)] if first == second && *replay == id)));
    assert_eq!(rig.pg.number("SELECT count(*) FROM outfall.replays"), 0);
    rig.command("verify", &[]).succeeds();
    let read = rig
        .pg
        .number("SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'replays'");
    // Each command and each start sends a signal, and a signal passes once over the rows that are already out.
    assert!(read < 40 * rows as i64, "{read} rows were read, so some page reads them all");
}

#[test]
fn an_entity_can_be_replayed_to_another_topic_under_a_routing_key() {
    let mut rig = keeping();
    rig.emit(&[
        ("it''s", r#"'{"tenant": "t", "baggage": "sd-routing-key=old,a=b"}'"#),
        ("b", "NULL"),
        ("it''s", "NULL"),
        ("it''s", BAD_METADATA),
    ]);
    rig.catch_up();
    rig.file.create_topics = false;
    let (topic, _bridge) = (rig.topic("test"), rig.start());
    let replay =
        || rig.command("replay", &["--key", "it's", "--to-topic", &topic, "--routing-key", "k7", "--yes"]);
    replay().exits(1).says(&["does not exist"]);
    rig.kafka.create_topic(&topic, 2, &[("max.message.bytes", "10000")]);
    replay().succeeds().says(&["Published 2 rows"]);
    let shown = |record: &Record| {
        ["id", "routing-key", "baggage", "tenant"]
            .map(|name| record.header(name).unwrap_or_default())
            .join(" ")
    };
    assert_eq!(
        rig.kafka.records(&topic).iter().map(shown).collect::<Vec<_>>(),
        ["1 k7 routing-key=k7,a=b t", "3 k7 routing-key=k7 "]
    );

    rig.emit_incompressible("large", 300_000);
    rig.command("replay", &["--key", "large", "--to-topic", &topic, "--yes"])
        .exits(1)
        .says(&["1 row could not be published", "larger than the topic"]);
    rig.command("replay", &["--key", "nobody", "--yes"]).succeeds().says(&["No row matches"]);
    assert_eq!(rig.records().len(), 4);
}

#[test]
fn a_retry_or_a_replay_to_an_unusable_topic_stops_nothing() {
    let mut rig = keeping();
    rig.emit(&[("a", BAD_METADATA)]);
    rig.insert(2000);
    rig.catch_up();
    // Kafka takes this name for the same as the outbox's own topic, and will not create it.
    rig.command(
        "replay",
        &["--where", "true", "--to-topic", &rig.topic("account").replace('.', "_"), "--yes"],
    )
    .succeeds();
    rig.catch_up();
    rig.file.create_topics = false;
    let _bridge = rig.start();
    rig.letters("retry", &["--id", "1", "--set", "metadata={}", "--set", "aggregatetype=typo"]).exits(1);
    rig.letters("list", &[]).says(&["typo\" does not exist"]);
    rig.letters("retry", &["--id", "1", "--set", "aggregatetype=account"]).succeeds();
    rig.wait_for_exactly_once();
    assert_eq!(
        rig.pg.number("SELECT count(*) FROM outfall.replays WHERE NOT requested AND cause ~ 'InvalidTopic'"),
        2000
    );
}

#[test]
fn a_recovery_keeps_a_sound_event_ahead_of_a_later_dead_letter() {
    let rig = keeping();
    rig.pg.execute("INSERT INTO outbox (metadata) VALUES (NULL), ('[1]')");
    rig.crash_at("after-dead-letters");
    rig.drop_slot();
    rig.recover("--from-table");
    rig.catch_up();
    assert_eq!((rig.published_ids(), rig.waiting()), (vec!["1".to_owned()], vec!["2:bad".to_owned()]));
}

#[test]
fn a_hold_outlasts_a_change_of_topic() {
    let mut rig = Rig::new();
    rig.file.outbox = format!("topic = '{}'\n{KEEP}", rig.topic("old"));
    rig.catch_up();
    rig.emit(&[("a", BAD_METADATA)]);
    rig.catch_up();
    rig.file.outbox = KEEP.into();
    rig.emit(&[("a", "NULL")]);
    rig.catch_up();
    rig.letters("retry", &["--id", "1", "--set", "metadata={}"]).succeeds();
    rig.catch_up();
    assert_eq!(rig.published_ids(), ["1", "2"]);
}

#[test]
fn a_replay_leaves_out_rows_that_become_dead_letters_and_is_no_delivery() {
    let mut rig = Rig::new();
    rig.file.outbox = format!("{KEEP}\nbackfill = false");
    rig.emit(&[("old", "NULL")]);
    rig.catch_up();
    rig.emit(&[("a", BAD_METADATA), ("a", "NULL")]);
    rig.command("replay", &["--where", "true", "--yes"]).succeeds();
    rig.catch_up();
    assert_eq!(rig.published_ids(), ["1"]);
    rig.command("recover", &["--from-table"]).says(&["1 row at present"]);
}
