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
fn a_table_that_gets_its_old_name_back_does_not_replace_a_table_that_resembles_its_partitions() {
    let sql = "CREATE TABLE any_a (id int PRIMARY KEY, name text, ssn text) PARTITION BY LIST (id);
        CREATE TABLE part PARTITION OF any_a DEFAULT";
    let section = "[[table]]\ntables = 'public[.]any_.*'\nexcept_columns = ['ssn']
        backfill = true\nremoved_partitions = 'delete'";
    let rig = capturing(sql, section);
    rig.catch_up();
    for migration in [
        "CREATE TABLE any_twin (id int PRIMARY KEY, name text, ssn text)",
        "ALTER TABLE any_a RENAME TO any_b",
        "ALTER TABLE any_b RENAME TO any_a; ALTER TABLE any_a RENAME name TO title",
        "INSERT INTO any_a VALUES (1, 'ann')",
    ] {
        rig.pg.execute(migration);
        rig.catch_up();
    }
    assert_eq!(new_rows(&rig, "any_a").pop().unwrap(), r#"{"id":1,"title":"ann"}"#);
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

/// Replaces `people` with a copy.
const SWAP: &str = "CREATE TABLE copy (LIKE people INCLUDING ALL); INSERT INTO copy SELECT * FROM people;
    DROP TABLE people; ALTER TABLE copy RENAME TO people";

#[test]
fn no_swap_lets_a_renamed_column_through() {
    let rename = "ALTER TABLE people RENAME ssn TO tax_id";
    let insert = "INSERT INTO people VALUES (1, 'ann')";
    // What the connector sees, what happens while it is down, and the exclusion that it then starts with.
    for (seen, unseen, excluded) in [
        ("SELECT", format!("{insert}; {rename}; {SWAP}"), "tax_id"),
        ("SELECT", format!("{insert}; {rename}; ALTER TABLE people ADD ssn text; {SWAP}"), "ssn"),
        (rename, format!("{SWAP}; {insert}; {SWAP}"), "ssn"),
    ] {
        let mut rig = capturing(&format!("{PEOPLE}; CREATE PUBLICATION everything FOR ALL TABLES"), NAMED);
        rig.file.postgres = "table_publication = 'everything'".into();
        rig.catch_up();
        rig.pg.execute(seen);
        rig.catch_up();
        rig.pg.execute(&unseen);
        rig.file.extra_sections = NAMED.replace("ssn", excluded);
        rig.catch_up();
        assert_eq!(new_rows(&rig, "people").pop().unwrap(), r#"{"id":1,"name":"ann"}"#, "{unseen}");
        assert_nothing_leaked(&rig, &["people"]);
        assert_eq!(changes(&rig, "copy").len(), 0, "{unseen}");
    }
}

#[test]
fn protections_pass_between_the_levels_of_a_partitioned_table() {
    let sql = format!(
        "{PEOPLE} PARTITION BY LIST (id); CREATE TABLE middle PARTITION OF people FOR VALUES IN (1) PARTITION BY LIST (id);
        CREATE TABLE leaf PARTITION OF middle DEFAULT; INSERT INTO people VALUES (1, 'ann');
        CREATE TABLE history (id int PRIMARY KEY, name text, ssn text) PARTITION BY LIST (id);
        CREATE TABLE single (LIKE people INCLUDING ALL); INSERT INTO single VALUES (2, 'bob');
        CREATE TABLE hidden (LIKE people INCLUDING ALL); INSERT INTO hidden VALUES (3, 'secret4111')"
    );
    let sections =
        "[[table]]\ntables = 'public[.](people|middle|history|single|hidden)'\nexcept = 'public[.]hidden'
        except_columns = ['public[.](people|single)[.]ssn']\nbackfill = true\nremoved_partitions = 'keep'";
    let rig = capturing(&sql, sections);
    rig.catch_up();
    rig.pg.execute("ALTER TABLE people DETACH PARTITION middle; ALTER TABLE history ATTACH PARTITION single FOR VALUES IN (2)");
    rig.catch_up();
    assert_eq!(new_rows(&rig, "middle"), [r#"{"id":1,"name":"ann"}"#]);
    assert_eq!(new_rows(&rig, "history"), [r#"{"id":2,"name":"bob"}"#]);
    rig.pg.execute("ALTER TABLE history ATTACH PARTITION hidden FOR VALUES IN (3)");
    rig.stops_with("table", &["a table that `except` keeps out", "has been attached to public.history"]);
    assert_nothing_leaked(&rig, &["people", "middle", "history", "single"]);
}

#[test]
fn a_renamed_column_keeps_the_stricter_of_two_masks() {
    let masks = "mask = [{ columns = ['ssn'], replace = '*' }, { columns = ['.*_old'], truncate = 20 }]";
    let rig = capturing(PEOPLE, &format!("[[table]]\ntable = 'people'\n{masks}"));
    rig.catch_up();
    rig.pg.execute("ALTER TABLE people RENAME ssn TO ssn_old; INSERT INTO people VALUES (1, 'ann')");
    rig.catch_up();
    assert_eq!(new_rows(&rig, "people").pop().unwrap(), r#"{"id":1,"name":"ann","ssn_old":"*"}"#);
    assert_nothing_leaked(&rig, &["people"]);
}

#[test]
fn a_listed_or_filtering_column_can_be_replaced_by_expanding_and_contracting() {
    let sql = format!(
        "{PEOPLE}; ALTER TABLE people ADD hidden bool, REPLICA IDENTITY FULL;
        INSERT INTO people VALUES (1, 'ann', '', false), (2, '{MARKER}', '', true)"
    );
    let section = "[[table]]\ntable = 'people'\nbackfill = true\ncolumns = ['id', 'name']\nwhere = 'hidden IS NOT TRUE'";
    let rig = capturing(&sql, section);
    rig.catch_up();
    rig.pg.execute(
        "ALTER TABLE people ADD id2 bigint, ADD name2 text; UPDATE people SET id2 = id, name2 = name || '!'",
    );
    rig.catch_up();
    rig.pg.execute(
        "ALTER TABLE people ADD hidden2 bool; UPDATE people SET hidden2 = hidden;
        ALTER TABLE people DROP id, DROP name, DROP hidden, ADD PRIMARY KEY (id2); ALTER TABLE people RENAME id2 TO id;
        ALTER TABLE people RENAME name2 TO name; ALTER TABLE people RENAME hidden2 TO hidden;
        INSERT INTO people (id, name) VALUES (3, 'cy')",
    );
    rig.catch_up();
    let mut rows = new_rows(&rig, "people");
    rows.retain(|row| row != "null");
    assert_eq!(rows[rows.len() - 2..], [r#"{"id":1,"name":"ann!"}"#, r#"{"id":3,"name":"cy"}"#]);
    assert_nothing_leaked(&rig, &["people"]);
}

#[test]
fn a_published_column_stays_published_when_a_copy_returns_to_its_originals_first_name() {
    let section = "[[table]]\ntables = 'public[.]t_.*'\nformat = 'flat'\nexcept_columns = ['ssn']";
    let rig = capturing("CREATE TABLE t_a (id int PRIMARY KEY, n int, ssn text)", section);
    for sql in [
        "SELECT",
        "ALTER TABLE t_a RENAME TO t_b",
        "CREATE TABLE copy (LIKE t_b INCLUDING ALL); DROP TABLE t_b; ALTER TABLE copy RENAME TO t_b",
        &format!(
            "ALTER TABLE t_b RENAME n TO m; ALTER TABLE t_b RENAME TO t_a; INSERT INTO t_a VALUES (1, 2, '{MARKER}')"
        ),
    ] {
        rig.pg.execute(sql);
        rig.catch_up();
    }
    assert_eq!(json(&changes(&rig, "t_a").last().unwrap().value), serde_json::json!({"id": 1, "m": 2}));
}
