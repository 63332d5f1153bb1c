//! Backfill: publishing the rows that an outbox already had before its slot was created.

use crate::rig::*;

/// Returns a connector with backfill turned on, whose outbox already has `count` rows.
fn with_old_rows(count: usize) -> Rig {
    let mut rig = Rig::new();
    rig.file.outbox = "backfill = true".into();
    rig.insert(count);
    rig
}

#[test]
fn old_rows_are_published_once_through_ten_kills_while_writers_insert_and_delete() {
    let rig = with_old_rows(sized(200_000, 1_000_000));
    rig.ignore_deletes_until_there_is_a_slot();
    let writers = Writers::at_pace(&rig, 5, std::time::Duration::from_millis(50));
    rig.crash_at("after-backfill-copy");
    rig.crash_at("after-slot-copy");
    let crash_points = ["before-commit", "after-commit", "after-batch:5", "before-commit:2", "after-batch"];
    let mut remaining = Vec::new();
    for kill in 0..10 {
        // The backfill must publish these rows even though they have left the outbox.
        rig.pg.execute(&format!("DELETE FROM outbox WHERE id % 20 = {kill}"));
        rig.crash_at(crash_points[kill % crash_points.len()]);
        let status = rig.command("status", &["--json"]).json();
        remaining.push(status[0]["backfill_remaining"].as_u64().unwrap());
    }
    assert!(
        remaining[9] > 0 && remaining[9] < remaining[0],
        "every kill must fall inside the backfill: {remaining:?}"
    );
    drop(writers);
    rig.catch_up();
    rig.assert_exactly_once();
    assert_eq!(rig.pg.number("SELECT count(*) FROM outfall.backfill"), 0);
}

#[test]
fn old_rows_come_first_by_sequence_then_by_the_chosen_column_then_by_key() {
    // Returns the payloads in the order of publishing, and whether the run warned about that order.
    let backfill = |columns: &str, setting: &str| {
        let mut rig = Rig::new();
        rig.file.outbox = format!("backfill = true\n{setting}");
        rig.pg.execute(&format!(
            "DROP TABLE outbox; CREATE TABLE outbox (aggregatetype text DEFAULT 'account', aggregateid text DEFAULT 'k', payload text, {columns});
             INSERT INTO outbox VALUES (DEFAULT, DEFAULT, 'a', 10, 2, 3), (DEFAULT, DEFAULT, 'b', 9, 3, 1), (DEFAULT, DEFAULT, 'c', 11, 1, 2)"
        ));
        let log = rig.catch_up().stderr;
        let payloads: String = rig.records().iter().map(Record::text).collect();
        let has_warned = log.contains("may be published out of order");
        (payloads, has_warned)
    };
    assert_eq!(
        backfill("id int PRIMARY KEY, sequence int, at int", "backfill_order = 'at'"),
        ("cab".into(), false)
    );
    assert_eq!(
        backfill("id int PRIMARY KEY, other int, at int", "backfill_order = 'at'"),
        ("bca".into(), false)
    );
    assert_eq!(backfill("id int PRIMARY KEY, other int, at int", ""), ("bac".into(), false));
    // A random key says nothing about the order in which the rows were written.
    let (_, has_warned) = backfill("a int, b int, c int, id uuid PRIMARY KEY DEFAULT gen_random_uuid()", "");
    assert!(has_warned);
}

#[test]
fn a_snapshot_whose_connection_dies_is_taken_again() {
    let rig = with_old_rows(100);
    let bridge = rig.spawn_with(&[("OUTFALL_FREEZE_AT", "after-backfill-copy")]);
    bridge.wait_until_frozen();
    rig.pg.execute("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots");
    rig.insert(10);
    bridge.signal(libc::SIGCONT);
    rig.wait_for_exactly_once();
    wait_for("the working table to be emptied", || {
        rig.pg.number("SELECT count(*) FROM outfall.backfill") == 0
    });
}

#[test]
fn row_level_security_is_refused_instead_of_hiding_rows() {
    let mut rig = with_old_rows(10);
    rig.pg.execute(
        "CREATE ROLE app LOGIN REPLICATION; GRANT CREATE ON DATABASE postgres TO app; ALTER TABLE outbox OWNER TO app;
         ALTER TABLE outbox ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY; CREATE POLICY half ON outbox USING (id > 5)",
    );
    rig.file.url = rig.file.url.replace("postgres@", "app@");
    rig.stops_with("postgres-denied", &["row-level security", "ALTER ROLE app BYPASSRLS;"]);
    rig.pg.execute("ALTER ROLE app BYPASSRLS");
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn a_role_that_cannot_write_backfills_from_the_snapshot_but_only_at_least_once() {
    let mut rig = with_old_rows(5000);
    rig.pg.execute(&format!("CREATE ROLE app LOGIN REPLICATION; GRANT SELECT ON outbox TO app; CREATE PUBLICATION {} FOR TABLE outbox", rig.slot()));
    rig.file.url = rig.file.url.replace("postgres@", "app@");
    rig.stops_with(
        "postgres-denied",
        &["may not create the working table outfall.backfill", "--format postgres"],
    );

    // Without a working table, the backfill starts again after a crash, and so repeats rows.
    rig.file.kafka = AT_LEAST_ONCE.into();
    rig.crash_at("after-batch:2");
    rig.catch_up();
    rig.insert(5);
    rig.catch_up();
    let findings = rig.findings();
    assert!(findings.repeated > 0);
    assert_eq!(Findings { repeated: 0, repositioned: 0, ..findings }, Findings::default());
}

#[test]
fn a_working_table_that_lost_rows_is_a_gap() {
    for (recovery_flag, missing) in [("--from-table", 0), ("--accept-gap", 100)] {
        let rig = with_old_rows(100);
        rig.crash_at("after-final-checkpoint");
        rig.pg.execute("TRUNCATE outfall.backfill");
        rig.insert(3);
        rig.stops_with("backfill-lost", &["lacks row 1 "]);
        rig.wait_for_free_slot();
        rig.recover(recovery_flag);
        rig.catch_up();
        assert_eq!(rig.findings(), Findings { missing, ..Findings::default() });
    }
}

#[test]
fn rows_without_a_sequence_number_keep_their_place_among_numbered_ones() {
    let rig = with_old_rows(0);
    rig.pg.execute("ALTER TABLE outbox ADD sequence int; INSERT INTO outbox (sequence) VALUES (NULL), (1), (NULL), (NULL), (2), (NULL)");
    rig.catch_up();
    rig.assert_exactly_once();
}
