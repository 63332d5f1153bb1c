//! A table that an outbox's pattern takes up has each of its events published once, or stops the connector.

use crate::rig::*;

fn matching(rig: &mut Rig, settings: &str) {
    rig.file.table.clear();
    rig.file.tail =
        format!("[[outbox]]\ntables = 'public\\.outbox.*'\ntopic = '{}'\n{settings}", rig.topic("account"));
}

const NEW_OUTBOX: &str = "CREATE TABLE outbox_new (LIKE outbox INCLUDING ALL); INSERT INTO outbox_new DEFAULT VALUES; \
                          INSERT INTO outbox_new DEFAULT VALUES; DELETE FROM outbox_new";

#[test]
fn a_new_outbox_that_matches_loses_no_deleted_row_where_its_schema_can_be_published() {
    for settings in ["", "backfill = true"] {
        let mut rig = Rig::new();
        matching(&mut rig, settings);
        rig.catch_up();
        rig.pg.execute("CREATE TABLE keyless (n int); INSERT INTO keyless VALUES (1); UPDATE keyless SET n = 2; DELETE FROM keyless");
        rig.pg.execute(NEW_OUTBOX);
        if rig.pg.major_version() < 15 {
            rig.stops_with("publication-lost", &["public.outbox_new"]);
            continue;
        }
        rig.catch_up();
        assert_eq!(rig.records().len(), 2);
    }
}

#[test]
fn a_table_that_a_wider_pattern_takes_up_has_its_earlier_rows_backfilled() {
    let mut rig = Rig::new();
    matching(&mut rig, "backfill = true\nexcept = '.*_new'");
    rig.catch_up();
    rig.pg.execute(
        "CREATE TABLE outbox_new (LIKE outbox INCLUDING ALL); INSERT INTO outbox_new DEFAULT VALUES",
    );
    rig.catch_up();
    matching(&mut rig, "backfill = true");
    rig.catch_up();
    assert_eq!(rig.records().len(), 1);
}

/// Only a superuser can publish a schema.
fn without_published_schema(settings: &str) -> Rig {
    let mut rig = Rig::new();
    rig.pg.execute("CREATE ROLE app LOGIN REPLICATION; ALTER DATABASE postgres OWNER TO app; ALTER TABLE outbox OWNER TO app");
    rig.file.url = rig.file.url.replace("postgres@", "app@");
    matching(&mut rig, settings);
    rig.catch_up();
    rig
}

fn published_ids(rig: &Rig) -> Vec<String> {
    let mut ids = Vec::from_iter(rig.records().iter().filter_map(|record| record.header("id")));
    ids.sort();
    ids
}

#[test]
fn a_new_outbox_with_deleted_rows_is_a_gap_where_its_schema_cannot_be_published() {
    let rig = without_published_schema("");
    rig.pg.execute(&format!("{NEW_OUTBOX}; ALTER TABLE outbox_new OWNER TO app"));
    rig.insert_and_delete(5);
    rig.stops_with("publication-lost", &["public.outbox_new", "rows were deleted"]);
    rig.recover("--accept-gap");
    rig.catch_up();
    rig.assert_exactly_once();
}

const CREATE: &str =
    "CREATE TABLE outbox_new (LIKE outbox INCLUDING ALL); ALTER TABLE outbox_new OWNER TO app";
const ADD: &str = "ALTER PUBLICATION SLOT ADD TABLE outbox_new";
const INSERT: &str = "INSERT INTO outbox_new DEFAULT VALUES";
const INSERT_AND_DELETE: &str =
    "INSERT INTO outbox_new (type) VALUES ('gone'); DELETE FROM outbox_new WHERE type = 'gone'";

#[test]
fn a_new_outbox_that_a_migration_adds_to_the_publication_loses_no_row() {
    let create_and_add = format!("{CREATE}; {ADD}");
    for (settings, transactions, is_gap) in [
        ("backfill = true", &[&*create_and_add, INSERT, INSERT_AND_DELETE][..], false),
        ("", &[CREATE, INSERT, ADD, INSERT], false),
        ("", &[CREATE, INSERT, ADD, INSERT_AND_DELETE], true),
    ] {
        let rig = without_published_schema(settings);
        transactions.iter().for_each(|sql| rig.pg.execute(&sql.replace("SLOT", &rig.slot())));
        if is_gap {
            rig.stops_with("publication-lost", &["public.outbox_new", "--from-table"]);
            rig.recover("--from-table");
        }
        rig.catch_up();
        assert_eq!(published_ids(&rig), ["1", "2"], "{transactions:?}");
    }
}

#[test]
fn a_deletion_that_the_statistics_have_forgotten_is_still_a_gap() {
    let rig = without_published_schema("");
    [CREATE, INSERT_AND_DELETE, INSERT].into_iter().for_each(|sql| rig.pg.execute(sql));
    wait_for("Postgres to count the rows", || {
        rig.pg.number("SELECT pg_stat_get_tuples_inserted('outbox_new'::regclass)") == 2
    });
    rig.pg.execute("SELECT pg_stat_reset()");
    rig.stops_with("publication-lost", &["public.outbox_new"]);
}

#[test]
fn a_detached_partition_that_matches_is_not_published_again() {
    let rig = without_published_schema("backfill = true");
    rig.pg.execute(
        "SET ROLE app; CREATE TABLE outbox_parts (id int PRIMARY KEY, aggregateid text, payload text) PARTITION BY RANGE (id);
         CREATE TABLE outbox_2026 PARTITION OF outbox_parts DEFAULT",
    );
    rig.catch_up();
    rig.pg.execute("INSERT INTO outbox_parts VALUES (1, 'k', '1')");
    rig.pg.execute("ALTER TABLE outbox_parts DETACH PARTITION outbox_2026");
    rig.catch_up();
    rig.pg.execute("INSERT INTO outbox_2026 VALUES (2, 'k', '2')");
    rig.catch_up();
    assert_eq!(published_ids(&rig), ["1", "2"]);
}

#[test]
fn a_matching_outbox_that_is_rotated_under_its_name_loses_and_repeats_nothing() {
    let mut rig = Rig::new();
    matching(&mut rig, "backfill = true");
    rig.catch_up();
    rig.insert(1);
    rig.pg.execute(
        "ALTER TABLE outbox RENAME TO outbox_old; CREATE TABLE outbox (LIKE outbox_old INCLUDING ALL)",
    );
    rig.insert(1);
    if rig.pg.major_version() < 15 {
        rig.recover("--from-table");
    }
    rig.catch_up();
    rig.insert(1);
    rig.catch_up();
    assert_eq!(published_ids(&rig), ["1", "2", "3"]);
}
