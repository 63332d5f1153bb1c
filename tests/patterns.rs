//! Outboxes that are chosen by a `tables` pattern. When a new table matches, either each of its events is
//! published once, or the connector stops.

use crate::rig::*;

/// Replaces the rig's outbox with a pattern that matches every table whose name starts with `outbox`.
fn use_pattern(rig: &mut Rig, settings: &str) {
    rig.file.table.clear();
    rig.file.extra_sections =
        format!("[[outbox]]\ntables = 'public\\.outbox.*'\ntopic = '{}'\n{settings}", rig.topic("account"));
}

/// Creates a matching table with two events that remain only in the WAL.
const NEW_OUTBOX: &str = "CREATE TABLE outbox_new (LIKE outbox INCLUDING ALL); INSERT INTO outbox_new DEFAULT VALUES; \
                          INSERT INTO outbox_new DEFAULT VALUES; DELETE FROM outbox_new";

#[test]
fn a_new_outbox_that_matches_loses_no_deleted_row_where_its_schema_can_be_published() {
    for settings in ["", "backfill = true"] {
        let mut rig = Rig::new();
        use_pattern(&mut rig, settings);
        rig.catch_up();
        // Publishing the whole schema must not break updates and deletes on a table without a replica identity.
        rig.pg.execute("CREATE TABLE keyless (n int); INSERT INTO keyless VALUES (1); UPDATE keyless SET n = 2; DELETE FROM keyless");
        rig.pg.execute(NEW_OUTBOX);
        // Before version 15, Postgres cannot publish a schema, so the deleted rows are a gap.
        if rig.pg.major_version() < 15 {
            rig.stops_with("publication-lost", &["public.outbox_new"]);
            continue;
        }
        rig.catch_up();
        assert_eq!(rig.records().len(), 2);
    }
}

#[test]
fn a_table_that_matches_a_widened_pattern_has_its_earlier_rows_backfilled() {
    let mut rig = Rig::new();
    use_pattern(&mut rig, "backfill = true\nexcept = '.*_new'");
    rig.catch_up();
    rig.pg.execute(
        "CREATE TABLE outbox_new (LIKE outbox INCLUDING ALL); INSERT INTO outbox_new DEFAULT VALUES",
    );
    rig.catch_up();
    use_pattern(&mut rig, "backfill = true");
    rig.catch_up();
    assert_eq!(rig.records().len(), 1);
}

/// Returns a connector that has run once, and whose publication lists its tables one by one. Its role is not a
/// superuser, and only a superuser can publish a whole schema.
fn without_published_schema(settings: &str) -> Rig {
    let mut rig = Rig::new();
    rig.pg.execute("CREATE ROLE app LOGIN REPLICATION; ALTER DATABASE postgres OWNER TO app; ALTER TABLE outbox OWNER TO app");
    rig.file.url = rig.file.url.replace("postgres@", "app@");
    use_pattern(&mut rig, settings);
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
/// The test replaces `SLOT` with the slot's name, which is also the publication's name.
const ADD_TO_PUBLICATION: &str = "ALTER PUBLICATION SLOT ADD TABLE outbox_new";
const INSERT: &str = "INSERT INTO outbox_new DEFAULT VALUES";
const INSERT_AND_DELETE: &str =
    "INSERT INTO outbox_new (type) VALUES ('gone'); DELETE FROM outbox_new WHERE type = 'gone'";

#[test]
fn a_new_outbox_that_a_migration_adds_to_the_publication_loses_no_row() {
    let create_and_add = format!("{CREATE}; {ADD_TO_PUBLICATION}");
    for (settings, transactions, is_gap) in [
        ("backfill = true", &[&*create_and_add, INSERT, INSERT_AND_DELETE][..], false),
        ("", &[CREATE, INSERT, ADD_TO_PUBLICATION, INSERT], false),
        ("", &[CREATE, INSERT, ADD_TO_PUBLICATION, INSERT_AND_DELETE], true),
    ] {
        let rig = without_published_schema(settings);
        for sql in transactions {
            rig.pg.execute(&sql.replace("SLOT", &rig.slot()));
        }
        if is_gap {
            rig.stops_with("publication-lost", &["public.outbox_new", "--from-table"]);
            rig.recover("--from-table");
        }
        rig.catch_up();
        assert_eq!(published_ids(&rig), ["1", "2"], "{transactions:?}");
    }
}

#[test]
fn a_deleted_row_is_still_a_gap_after_the_statistics_are_reset() {
    let rig = without_published_schema("");
    for sql in [CREATE, INSERT_AND_DELETE, INSERT] {
        rig.pg.execute(sql);
    }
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
    use_pattern(&mut rig, "backfill = true");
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
