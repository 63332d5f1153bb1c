//! An excluded column is never published, whatever becomes of its name, its table or the connector file.

use super::*;

/// `ssn` is the last column, so after it is dropped, a new column takes its place in the stream.
const PEOPLE: &str = "CREATE TABLE people (id int PRIMARY KEY, name text, ssn text DEFAULT 'secret4111')";
const NAMED: &str = "[[table]]\ntable = 'people'\nexcept_columns = ['ssn']";
const BY_PATTERN: &str =
    "[[table]]\ntables = 'public[.]people.*'\nexcept_columns = ['public[.]people[.]ssn']";

#[test]
fn correcting_the_file_after_a_rename_or_a_drop_does_not_publish_the_backlog() {
    for (migration, corrected) in [("RENAME ssn TO tax_id", "['tax_id']"), ("DROP ssn", "[]")] {
        let mut rig = capturing(PEOPLE, NAMED);
        rig.catch_up();
        rig.pg.execute("INSERT INTO people VALUES (1, 'ann')");
        rig.pg.execute(&format!("ALTER TABLE people {migration}"));
        rig.pg.execute("INSERT INTO people VALUES (2, 'bob')");
        rig.file.extra_sections = NAMED.replace("['ssn']", corrected);
        rig.catch_up();
        assert_eq!(new_rows(&rig, "people"), [r#"{"id":1,"name":"ann"}"#, r#"{"id":2,"name":"bob"}"#]);
        assert_nothing_leaked(&rig, &["people"]);
    }
}

#[test]
fn an_exclusion_follows_its_column_until_the_file_reveals_it() {
    for sections in [NAMED, BY_PATTERN] {
        let mut rig = capturing(PEOPLE, sections);
        let bridge = rig.start();
        rig.pg.execute(
            "ALTER TABLE people RENAME ssn TO ssn_old; ALTER TABLE people ADD ssn text DEFAULT 'secret4111';
            INSERT INTO people VALUES (1, 'ann')",
        );
        wait_for("the row", || bridge.published() == 1);
        drop(bridge);
        // This column has the excluded name only between two readings of the catalog.
        rig.pg.execute(
            "ALTER TABLE people RENAME ssn TO second; ALTER TABLE people ADD ssn text DEFAULT 'secret4111'",
        );
        rig.pg.execute("INSERT INTO people VALUES (2, 'bob')");
        rig.pg.execute("ALTER TABLE people RENAME ssn TO third; INSERT INTO people VALUES (3, 'cy')");
        rig.pg.execute("ALTER TABLE people ALTER third DROP DEFAULT");
        rig.catch_up().never_says(MARKER);
        assert_eq!(new_rows(&rig, "people")[2], r#"{"id":3,"name":"cy"}"#);
        assert_nothing_leaked(&rig, &["people"]);

        rig.pg.execute("INSERT INTO people VALUES (4, 'di')");
        rig.file.extra_sections += "\nreveal_columns = ['ssn_old']";
        rig.catch_up();
        rig.pg.execute("INSERT INTO people VALUES (5, 'ed', 'open')");
        rig.catch_up();
        let rows = new_rows(&rig, "people");
        assert_eq!(
            rows[rows.len() - 2..],
            [r#"{"id":4,"name":"di"}"#, r#"{"id":5,"name":"ed","ssn_old":"open"}"#]
        );
    }
}

#[test]
fn a_column_that_may_be_the_excluded_one_is_withheld_and_then_resynced() {
    let rig = capturing(PEOPLE, NAMED);
    rig.catch_up();
    // The stream shows both rows as `(id, name, note)`.
    rig.pg.execute("ALTER TABLE people RENAME ssn TO note; INSERT INTO people VALUES (1, 'ann')");
    rig.pg
        .execute("ALTER TABLE people DROP note, ADD note text; INSERT INTO people VALUES (2, 'bob', 'open')");
    rig.catch_up();
    assert_nothing_leaked(&rig, &["people"]);
    assert_eq!(new_rows(&rig, "people")[..2], [r#"{"id":1,"name":"ann"}"#, r#"{"id":2,"name":"bob"}"#]);
    assert_folds_to_table(&rig, "people");
}

#[test]
fn an_exclusion_follows_its_table_through_a_rename_and_a_swap() {
    let rig = capturing(PEOPLE, BY_PATTERN);
    rig.catch_up();
    rig.pg.execute("ALTER TABLE people RENAME TO people2; ALTER TABLE people2 RENAME ssn TO tax_id");
    rig.pg.execute("INSERT INTO people2 VALUES (1, 'ann')");
    rig.catch_up();
    rig.pg.execute(
        "CREATE TABLE copy (LIKE people2 INCLUDING ALL); INSERT INTO copy SELECT 2, 'bob', tax_id FROM people2;
        DROP TABLE people2; ALTER TABLE copy RENAME TO people2",
    );
    rig.catch_up();
    assert!(new_rows(&rig, "people2").contains(&r#"{"id":2,"name":"bob"}"#.to_owned()));
    assert_nothing_leaked(&rig, &["people2"]);
}

#[test]
fn a_detached_partition_keeps_the_exclusions_of_its_parent() {
    let sql =
        format!("{PEOPLE} PARTITION BY LIST (id); CREATE TABLE part_1 PARTITION OF people FOR VALUES IN (1)");
    let sections = format!(
        "{NAMED}\nremoved_partitions = 'keep'\n[[table]]\ntables = 'public[.]part_.*'\nbackfill = true"
    );
    let rig = capturing(&sql, &sections);
    rig.catch_up();
    // The connector never sees the second table as a partition.
    rig.pg.execute(
        "CREATE TABLE part_2 PARTITION OF people FOR VALUES IN (2); INSERT INTO people VALUES (1, 'ann'), (2, 'bob');
        ALTER TABLE people DETACH PARTITION part_1; ALTER TABLE people DETACH PARTITION part_2",
    );
    rig.catch_up();
    rig.pg.execute("UPDATE part_1 SET name = 'cy'; UPDATE part_2 SET name = 'di'");
    rig.catch_up();
    assert_eq!(new_rows(&rig, "part_1").pop().unwrap(), r#"{"id":1,"name":"cy"}"#);
    assert_eq!(new_rows(&rig, "part_2").pop().unwrap(), r#"{"id":2,"name":"di"}"#);
    assert_nothing_leaked(&rig, &["people", "part_1", "part_2"]);
}

#[test]
fn a_listed_column_can_be_renamed_but_no_other_column_can_take_its_name() {
    let mut rig =
        capturing(PEOPLE, "[[table]]\ntable = 'people'\ncolumns = ['id', 'name']\non_migration = 'ignore'");
    rig.catch_up();
    rig.pg.execute("INSERT INTO people VALUES (1, 'ann'); ALTER TABLE people RENAME name TO full_name");
    rig.stops_with("table", &["public.people has no column \"name\""]);
    rig.file.extra_sections = rig.file.extra_sections.replace("'name'", "'full_name'");
    rig.catch_up();
    rig.pg.execute("ALTER TABLE people DROP full_name; ALTER TABLE people RENAME ssn TO full_name");
    rig.pg.execute("INSERT INTO people VALUES (2)");
    rig.catch_up();
    assert_eq!(new_rows(&rig, "people"), [r#"{"id":1,"name":"ann"}"#, r#"{"id":2}"#]);
}
