//! Clean-up deletes published rows, and no others.

use crate::rig::*;

/// Returns a connector that deletes each row `keep` after it was published.
fn with_cleanup(keep: &str) -> Rig {
    let mut rig = Rig::with(&["autovacuum = off"]);
    rig.file.outbox = format!("cleanup = {{ keep = '{keep}' }}");
    rig
}

fn outbox_ids(rig: &Rig) -> Vec<String> {
    rig.pg.column("SELECT id FROM outbox ORDER BY id")
}

/// Asserts that every row that has been deleted from the outbox is in Kafka.
#[track_caller]
fn assert_only_published_rows_are_gone(rig: &Rig) {
    let gone = rig.pg.column("SELECT id FROM ledger EXCEPT SELECT id FROM outbox");
    let mut published = std::collections::HashSet::new();
    // Consumers see a commit a moment after it is durable, so this has to wait.
    // The wait assumes that no further commit happens in the meantime.
    wait_for("the deleted rows to show", || {
        for kind in ["account", "order"] {
            let records = rig.kafka.visible_records(&rig.topic(kind));
            published.extend(records.iter().filter_map(|record| record.header("id")));
        }
        gone.iter().all(|id| published.contains(id))
    });
}

#[test]
fn long_transactions_asynchronous_commits_and_a_stopped_broker_lose_no_row() {
    let mut rig = with_cleanup("0s");
    rig.pg.execute("ALTER SYSTEM SET synchronous_commit = off");
    rig.pg.execute("ALTER SYSTEM SET wal_writer_delay = '2s'");
    rig.pg.execute("SELECT pg_reload_conf()");
    rig.file.kafka = "properties.'transaction.timeout.ms' = 5000".into();
    let proxy = rig.proxy_kafka();
    let bridge = rig.start();
    let cleaned = || bridge.metric("outfall_cleaned_rows_total", "").unwrap();
    let mut long_writer = rig.pg.client();
    let mut steady_writer = rig.pg.client();
    let mut write_until = |what: &str, condition: &dyn Fn() -> bool| {
        wait_for(what, || {
            steady_writer.batch_execute("INSERT INTO outbox DEFAULT VALUES").unwrap();
            condition()
        });
    };
    for _ in 0..2 {
        let before = cleaned();
        write_until("rows to be cleaned", &|| cleaned() > before);

        // This row stays uncommitted while later rows are published.
        long_writer
            .batch_execute("BEGIN; SAVEPOINT s; INSERT INTO outbox (aggregateid) VALUES ('long'); RELEASE s")
            .unwrap();
        let commits = || bridge.metric("outfall_commits_total", "").unwrap();
        let before = commits();
        write_until("rounds to pass the open transaction", &|| commits() > before + 3.0);

        // The row commits while Kafka is unreachable, so clean-up must keep it.
        proxy.set(NetworkCondition::BlackHole);
        long_writer.batch_execute("COMMIT").unwrap();
        write_until("the outage to end the run", &|| bridge.is_in_state("retrying"));
        assert_eq!(rig.pg.number("SELECT count(*) FROM outbox WHERE aggregateid = 'long'"), 1);
        assert_only_published_rows_are_gone(&rig);

        proxy.set(NetworkCondition::Normal);
        wait_for("the long transaction's row to go", || {
            rig.pg.number("SELECT count(*) FROM outbox WHERE aggregateid = 'long'") == 0
        });
    }
    wait_for("the table to be empty", || outbox_ids(&rig).is_empty());
    rig.assert_exactly_once();
}

/// Restarts Postgres with its next transaction id 200 below the wraparound.
fn restart_just_before_wraparound(pg: &mut Postgres) {
    pg.stop();
    run(pg.tool("pg_resetwal").args(["-x", "4294967096", "-u", "4294967000", "-D"]).arg(&pg.folder));
    // Postgres needs a zeroed commit status file for the new ids. Copying another gives it the right owner.
    let status_file = pg.folder.join("pg_xact/0FFF");
    run(command("cp").arg("-p").arg(pg.folder.join("pg_xact/0000")).arg(&status_file));
    std::fs::write(status_file, vec![0; 256 * 1024]).unwrap();
    pg.start();
}

fn use_up_transaction_ids(pg: &Postgres, count: i64) {
    pg.execute(&format!(
        "DO $$ BEGIN FOR n IN 1..{count} LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$"
    ));
}

#[test]
fn a_wraparound_of_transaction_ids_neither_stops_clean_up_nor_deletes_old_rows() {
    let mut rig = with_cleanup("0s");
    // These three rows are never published, so they must never be deleted.
    rig.file.outbox += "\nbackfill = false";
    rig.insert(3);
    let old_xid = rig.pg.number("SELECT max(xmin::text::int) FROM outbox");
    rig.pg.execute("VACUUM FREEZE");
    restart_just_before_wraparound(&mut rig.pg);

    rig.catch_up();
    rig.insert(2);
    // Clean-up takes its horizon before the wraparound. Rows 6 and 7 are inserted after the wraparound.
    let bridge = rig.spawn_with(&[("OUTFALL_FREEZE_AT", "before-clean-up")]);
    bridge.wait_until_frozen();
    use_up_transaction_ids(&rig.pg, 300);
    rig.insert(2);
    assert!(rig.pg.number("SELECT xmin::text::bigint FROM outbox WHERE id = 7") < 1000);
    bridge.signal(libc::SIGCONT);
    wait_for("a pass", || outbox_ids(&rig).len() < 7);
    assert_only_published_rows_are_gone(&rig);

    // Postgres reuses the transaction ids of the frozen old rows, which then look like published rows.
    use_up_transaction_ids(&rig.pg, old_xid + 100);
    rig.insert(2);
    wait_for("the new rows to go", || outbox_ids(&rig).len() <= 3);
    assert_eq!(outbox_ids(&rig), ["1", "2", "3"]);
    assert_eq!(rig.findings(), Findings { missing: 3, ..Findings::default() });
}

#[test]
fn rows_are_kept_for_the_configured_time_across_restarts() {
    let rig = with_cleanup("1h");
    rig.catch_up();
    rig.insert(3);
    rig.catch_up();
    // Pretend that the first three rows were published 59 minutes ago.
    rig.pg.execute("UPDATE outfall.horizons SET published_at = published_at - '59 min'::interval");
    rig.insert(2);
    rig.catch_up();
    assert_eq!(outbox_ids(&rig).len(), 5);

    // Two minutes later, only those three are more than an hour old.
    rig.pg.execute("UPDATE outfall.horizons SET published_at = published_at - '2 min'::interval");
    rig.catch_up();
    assert_eq!(outbox_ids(&rig), ["4", "5"]);
}

#[test]
fn rows_that_were_not_backfilled_or_are_in_a_gap_or_are_dead_letters_are_kept() {
    let mut rig = with_cleanup("0s");
    rig.file.outbox += "\nbackfill = false\non_error = 'dead-letter'";
    rig.insert(2);
    rig.catch_up();
    // Row 3 is published, row 4 is a bad event, and row 5 is held behind it.
    rig.pg.execute("INSERT INTO outbox (aggregateid, metadata) VALUES ('a', NULL), ('a', '[]'), ('a', NULL)");
    rig.catch_up();
    rig.pg.execute("UPDATE outbox SET type = 'Touched'");
    rig.catch_up();
    assert_eq!(outbox_ids(&rig), ["1", "2", "4", "5"]);

    // Row 6 is lost with the slot.
    rig.insert(1);
    rig.drop_slot();
    rig.recover("--accept-gap");
    // The table has been updated, so clean-up keeps every row that exists at its next pass.
    // This run gets that pass done before row 7 is inserted.
    rig.catch_up();
    rig.insert(1);
    rig.catch_up();
    assert_eq!(outbox_ids(&rig), ["1", "2", "4", "5", "6"]);
}

#[test]
fn nothing_is_deleted_during_a_backfill_or_while_the_outbox_is_out_of_the_publication() {
    let mut rig = with_cleanup("0s");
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
    assert_eq!(outbox_ids(&rig), ["200001"]);
}

#[test]
fn a_partitioned_outbox_is_cleaned_and_a_missing_permission_does_not_stop_publishing() {
    let mut rig = with_cleanup("0s");
    rig.pg.execute(&format!(
        "ALTER TABLE outbox RENAME TO model; CREATE TABLE outbox (LIKE model INCLUDING DEFAULTS) PARTITION BY HASH (id);
         CREATE TABLE a PARTITION OF outbox FOR VALUES WITH (MODULUS 2, REMAINDER 0); CREATE TABLE b PARTITION OF outbox FOR VALUES WITH (MODULUS 2, REMAINDER 1);
         CREATE PUBLICATION {} FOR TABLE outbox WITH (publish = 'insert', publish_via_partition_root);
         CREATE ROLE app LOGIN REPLICATION; GRANT SELECT ON outbox TO app; GRANT CREATE ON DATABASE postgres TO app",
        rig.slot()
    ));
    rig.file.url = rig.file.url.replace("postgres@", "app@");
    rig.file.kafka = CHECKPOINTS_IN_POSTGRES.into();
    rig.command("check", &[]).exits(1).says(&["GRANT DELETE ON public.outbox TO app;"]);
    let bridge = rig.start();
    rig.insert(20_000);
    wait_for("clean-up to fail", || {
        bridge.published() == 20_000 && bridge.metric("outfall_cleanup_failing", "") == Some(1.0)
    });
    rig.pg.execute("GRANT DELETE ON outbox TO app");
    wait_for("the table to be empty", || {
        outbox_ids(&rig).is_empty() && bridge.metric("outfall_cleanup_failing", "") == Some(0.0)
    });
}
