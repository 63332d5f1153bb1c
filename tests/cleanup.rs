//! Clean-up deletes published rows, and no others.

use crate::rig::*;

fn cleaning(keep: &str) -> Rig {
    let mut rig = Rig::with(&["autovacuum = off"]);
    rig.file.outbox = format!("cleanup = {{ keep = '{keep}' }}");
    rig
}

fn ids(rig: &Rig) -> Vec<String> {
    rig.pg.column("SELECT id FROM outbox ORDER BY id")
}

/// Every row that is gone from the table is in Kafka at this moment.
#[track_caller]
fn assert_only_published_rows_are_gone(rig: &Rig) {
    let gone = rig.pg.column("SELECT id FROM ledger EXCEPT SELECT id FROM outbox");
    let mut published = std::collections::HashSet::new();
    // A commit shows to consumers a moment after it is durable, but no new one can be made meanwhile.
    wait_for("the deleted rows to show", || {
        published.extend(
            ["account", "order"]
                .iter()
                .flat_map(|kind| rig.kafka.visible_records(&rig.topic(kind)))
                .filter_map(|record| record.header("id")),
        );
        gone.iter().all(|id| published.contains(id))
    });
}

#[test]
fn long_transactions_asynchronous_commits_and_a_stopped_broker_lose_no_row() {
    let mut rig = cleaning("0s");
    rig.pg.execute("ALTER SYSTEM SET synchronous_commit = off");
    rig.pg.execute("ALTER SYSTEM SET wal_writer_delay = '2s'");
    rig.pg.execute("SELECT pg_reload_conf()");
    rig.file.kafka = "properties.'transaction.timeout.ms' = 5000".into();
    let (proxy, bridge) = (rig.proxy_kafka(), rig.start());
    let cleaned = || bridge.metric("outfall_cleaned_rows_total", "").unwrap();
    let (mut long, mut steady) = (rig.pg.client(), rig.pg.client());
    let mut write_until = |what: &str, condition: &dyn Fn() -> bool| {
        wait_for(what, || {
            steady.batch_execute("INSERT INTO outbox DEFAULT VALUES").unwrap();
            condition()
        });
    };
    for _ in 0..2 {
        let before = cleaned();
        write_until("rows to be cleaned", &|| cleaned() > before);
        long.batch_execute("BEGIN; SAVEPOINT s; INSERT INTO outbox (aggregateid) VALUES ('long'); RELEASE s")
            .unwrap();
        let commits = || bridge.metric("outfall_commits_total", "").unwrap();
        let before = commits();
        write_until("rounds to pass the open transaction", &|| commits() > before + 3.0);
        proxy.set(Weather::BlackHole);
        long.batch_execute("COMMIT").unwrap();
        write_until("the outage to end the run", &|| bridge.is_in_state("retrying"));
        assert_eq!(rig.pg.number("SELECT count(*) FROM outbox WHERE aggregateid = 'long'"), 1);
        assert_only_published_rows_are_gone(&rig);
        proxy.set(Weather::Clear);
        wait_for("the long transaction's row to go", || {
            rig.pg.number("SELECT count(*) FROM outbox WHERE aggregateid = 'long'") == 0
        });
    }
    wait_for("the table to be empty", || ids(&rig).is_empty());
    rig.assert_exactly_once();
}

#[test]
fn a_wraparound_of_transaction_ids_neither_stops_clean_up_nor_exposes_old_rows() {
    let mut rig = cleaning("0s");
    rig.file.outbox += "\nbackfill = false";
    rig.insert(3);
    let old_xid = rig.pg.number("SELECT max(xmin::text::int) FROM outbox");
    rig.pg.execute("VACUUM FREEZE");
    rig.pg.stop();
    let reset = rig
        .pg
        .tool("pg_resetwal")
        .args(["-x", "4294967096", "-u", "4294967000", "-D"])
        .arg(&rig.pg.folder)
        .output()
        .unwrap();
    assert!(reset.status.success(), "{}", String::from_utf8_lossy(&reset.stderr));
    let status_file = rig.pg.folder.join("pg_xact/0FFF");
    assert!(
        std::process::Command::new("cp")
            .arg("-p")
            .arg(rig.pg.folder.join("pg_xact/0000"))
            .arg(&status_file)
            .status()
            .unwrap()
            .success()
    );
    std::fs::write(status_file, vec![0; 256 * 1024]).unwrap();
    rig.pg.start();

    rig.catch_up();
    let burn = |count| {
        rig.pg.execute(&format!(
            "DO $$ BEGIN FOR n IN 1..{count} LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$"
        ))
    };
    rig.insert(2);
    // The horizon is from before the wraparound, and these rows from after it.
    let bridge = rig.spawn_with(&[("OUTFALL_FREEZE_AT", "before-clean-up")]);
    bridge.wait_until_frozen();
    burn(300);
    rig.insert(2);
    assert!(rig.pg.number("SELECT xmin::text::bigint FROM outbox WHERE id = 7") < 1000);
    bridge.signal(libc::SIGCONT);
    wait_for("a pass", || ids(&rig).len() < 7);
    assert_only_published_rows_are_gone(&rig);
    // The old rows' frozen ids come round again, and then look like published ones.
    burn(old_xid + 100);
    rig.insert(2);
    wait_for("the new rows to go", || ids(&rig).len() <= 3);
    assert_eq!(ids(&rig), ["1", "2", "3"]);
    assert_eq!(rig.findings(), Findings { missing: 3, ..Findings::default() });
}

#[test]
fn rows_stay_for_their_time_which_runs_on_over_restarts() {
    let rig = cleaning("1h");
    rig.catch_up();
    rig.insert(3);
    rig.catch_up();
    rig.pg.execute("UPDATE outfall.horizons SET published_at = published_at - '59 min'::interval");
    rig.insert(2);
    rig.catch_up();
    assert_eq!(ids(&rig).len(), 5);
    rig.pg.execute("UPDATE outfall.horizons SET published_at = published_at - '2 min'::interval");
    rig.catch_up();
    assert_eq!(ids(&rig), ["4", "5"]);
}

#[test]
fn rows_that_were_left_out_or_lie_in_a_gap_or_wait_as_dead_letters_are_spared() {
    let mut rig = cleaning("0s");
    rig.file.outbox += "\nbackfill = false\non_error = 'dead-letter'";
    rig.insert(2);
    rig.catch_up();
    rig.pg.execute("INSERT INTO outbox (aggregateid, metadata) VALUES ('a', NULL), ('a', '[]'), ('a', NULL)");
    rig.catch_up();
    rig.pg.execute("UPDATE outbox SET type = 'Touched'");
    rig.catch_up();
    assert_eq!(ids(&rig), ["1", "2", "4", "5"]);
    rig.insert(1);
    rig.drop_slot();
    rig.recover("--accept-gap");
    // The table has seen updates, so clean-up keeps every row that is there when it next looks.
    rig.catch_up();
    rig.insert(1);
    rig.catch_up();
    assert_eq!(ids(&rig), ["1", "2", "4", "5", "6"]);
}

#[test]
fn nothing_goes_during_a_backfill_or_while_the_publication_holds_rows_back() {
    let mut rig = cleaning("0s");
    rig.file.outbox += "\nbackfill = true";
    rig.insert(200_000);
    rig.crash_at("after-commit:4");
    assert_eq!(rig.pg.number("SELECT count(*) FROM outbox"), 200_000);
    let bridge = rig.start();
    wait_for("the table to be empty", || rig.pg.number("SELECT count(*) FROM outbox") == 0);
    rig.pg.execute(&format!(
        "ALTER PUBLICATION {} DROP TABLE outbox; INSERT INTO outbox DEFAULT VALUES",
        rig.slot()
    ));
    bridge.wait_for_state("failed");
    assert_eq!(ids(&rig), ["200001"]);
}

#[test]
fn a_partitioned_outbox_is_cleaned_and_a_missing_right_does_not_stop_publishing() {
    let mut rig = cleaning("0s");
    rig.pg.execute(&format!(
        "ALTER TABLE outbox RENAME TO model; CREATE TABLE outbox (LIKE model INCLUDING DEFAULTS) PARTITION BY HASH (id);
         CREATE TABLE a PARTITION OF outbox FOR VALUES WITH (MODULUS 2, REMAINDER 0); CREATE TABLE b PARTITION OF outbox FOR VALUES WITH (MODULUS 2, REMAINDER 1);
         CREATE PUBLICATION {} FOR TABLE outbox WITH (publish = 'insert', publish_via_partition_root);
         CREATE ROLE app LOGIN REPLICATION; GRANT SELECT ON outbox TO app; GRANT CREATE ON DATABASE postgres TO app",
        rig.slot()
    ));
    (rig.file.url, rig.file.kafka) = (rig.file.url.replace("postgres@", "app@"), IN_POSTGRES.into());
    rig.command("check", &[]).exits(1).says(&["GRANT DELETE ON public.outbox TO app;"]);
    let bridge = rig.start();
    rig.insert(20_000);
    wait_for("clean-up to fail", || {
        bridge.published() == 20_000 && bridge.metric("outfall_cleanup_failing", "") == Some(1.0)
    });
    rig.pg.execute("GRANT DELETE ON outbox TO app");
    wait_for("the table to be empty", || {
        ids(&rig).is_empty() && bridge.metric("outfall_cleanup_failing", "") == Some(0.0)
    });
}
