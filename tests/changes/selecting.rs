//! Which ordinary tables a connector file selects, which it excludes, and which it passes over.

use std::time::Duration;

use rdkafka::consumer::Consumer;

use super::*;

/// The `[postgres]` lines for Outfall's own publication, and for one that has every table from its creation on.
const PUBLICATIONS: [&str; 2] = ["", "publication = 'everything'"];

/// Returns a connector that selects every table except those in `except`, and the rig's own.
fn selecting(sql: &str, except: &str, publication: &str) -> Rig {
    let sql = format!("{ORDERS}; {sql}; CREATE PUBLICATION everything FOR ALL TABLES");
    let mut rig = capturing(&sql, &all_tables_except(except));
    rig.file.postgres = publication.into();
    rig
}

fn all_tables_except(except: &str) -> String {
    format!("[[table]]\ntables = '.*'\nexcept = ['.*(outbox|ledger)', '{except}']\nbackfill = true\n")
}

/// The `schema.table` of each topic that the connector has created.
fn topics(rig: &Rig) -> Vec<String> {
    let prefix = rig.topic("");
    let metadata =
        rig.kafka.consumer("read_committed").fetch_metadata(None, Duration::from_secs(30)).unwrap();
    let names = metadata.topics().iter().filter_map(|topic| topic.name().strip_prefix(&prefix));
    let mut tables = Vec::from_iter(names.map(str::to_owned));
    tables.sort();
    tables
}

#[test]
fn the_partitions_of_an_excluded_table_are_never_published() {
    for publication in PUBLICATIONS {
        let partition = |name: &str, id: i32| {
            format!(
                "CREATE TABLE {name} PARTITION OF cards FOR VALUES IN ({id}); INSERT INTO cards VALUES ({id}, 'x')"
            )
        };
        let sql = format!(
            "CREATE TABLE cards (id int PRIMARY KEY, pan text) PARTITION BY LIST (id); {}",
            partition("known", 1)
        );
        let rig = selecting(&sql, "public.cards", publication);
        rig.catch_up();
        for sql in [
            &partition("unseen", 2),
            &partition("dropped", 3),
            "ALTER TABLE cards DETACH PARTITION known; ALTER TABLE cards DETACH PARTITION unseen; DROP TABLE dropped",
            "UPDATE known SET pan = 'y'; UPDATE unseen SET pan = 'y'",
            "CREATE TABLE twin (id int PRIMARY KEY, pan text); INSERT INTO twin VALUES (1)",
        ] {
            rig.pg.execute(sql);
        }
        rig.command("policy", &["--format", "postgres"])
            .succeeds()
            .says(&["twin"])
            .never_says("known")
            .never_says("unseen");
        rig.catch_up().says(&["public.unseen is not captured, since `except` leaves out public.cards"]);
        rig.pg.execute("DROP TABLE cards; UPDATE known SET pan = 'z'; UPDATE unseen SET pan = 'z'");
        rig.catch_up();
        assert_eq!(topics(&rig), ["public.twin"]);
    }
}

#[test]
fn an_excluded_table_stays_out_under_a_new_name_until_a_section_names_it() {
    for publication in PUBLICATIONS {
        let mut rig = selecting("CREATE TABLE secrets (id int PRIMARY KEY)", "public.secrets", publication);
        let bridge = rig.start();
        rig.pg.execute("ALTER TABLE secrets RENAME TO archive; INSERT INTO archive VALUES (1); INSERT INTO orders VALUES (1)");
        wait_for("the later row", || bridge.published() == 1);
        bridge.terminate().succeeds();
        rig.catch_up().says(&["public.archive is not captured, since `except` leaves out public.secrets"]);
        assert_eq!(topics(&rig), ["public.orders"]);

        rig.pg.execute("INSERT INTO archive VALUES (2)");
        rig.file.extra_sections += "[[table]]\ntable = 'archive'\nbackfill = false";
        rig.catch_up();
        rig.pg.execute("INSERT INTO archive VALUES (3)");
        rig.catch_up();
        assert_eq!(outline(&rig, "archive"), ["c3"]);
    }
}

#[test]
fn lifting_an_exclusion_applies_only_to_later_changes() {
    let mut rig = selecting("CREATE TABLE secret_1 (id int PRIMARY KEY)", "public.secret.*", PUBLICATIONS[1]);
    rig.catch_up();
    rig.pg.execute(
        "CREATE TABLE secret_2 (id int PRIMARY KEY); CREATE TABLE secret_3 (id int PRIMARY KEY);
         INSERT INTO secret_1 VALUES (1); INSERT INTO secret_2 VALUES (1); INSERT INTO secret_3 VALUES (1)",
    );
    rig.pg.execute("DROP TABLE secret_3");
    rig.file.extra_sections = all_tables_except("nothing").replace("true", "false");
    rig.catch_up();
    rig.pg.execute("INSERT INTO secret_1 VALUES (2); INSERT INTO secret_2 VALUES (2)");
    rig.catch_up();
    assert_eq!(topics(&rig), ["public.secret_1", "public.secret_2"]);
    assert_eq!([outline(&rig, "secret_1"), outline(&rig, "secret_2")], [["c2"], ["c2"]]);
}

#[test]
fn the_tables_of_an_extension_join_only_by_name() {
    for publication in PUBLICATIONS {
        // Like pg_repack, this extension has a schema in which it creates tables that hold whole rows.
        let sql =
            "CREATE SCHEMA repack; CREATE TABLE units (id int PRIMARY KEY); INSERT INTO units VALUES (1);
                   ALTER EXTENSION plpgsql ADD SCHEMA repack; ALTER EXTENSION plpgsql ADD TABLE units";
        let mut rig = selecting(sql, "nothing", publication);
        let log = |n| {
            format!("CREATE TABLE repack.log_{n} (id int PRIMARY KEY); INSERT INTO repack.log_{n} VALUES (1)")
        };
        let bridge = rig.start();
        rig.pg.execute(&format!("{}; INSERT INTO orders VALUES (1)", log(1)));
        wait_for("the later row", || bridge.published() == 1);
        bridge.terminate().succeeds();
        rig.pg.execute(&log(2));
        rig.pg.execute("DROP TABLE repack.log_2");
        rig.command("policy", &["--format", "postgres"]).succeeds().never_says("repack").never_says("units");
        rig.catch_up();
        assert_eq!(topics(&rig), ["public.orders"]);
        rig.file.extra_sections += "[[table]]\ntable = 'units'\nbackfill = true";
        rig.catch_up();
        assert_folds_to_table(&rig, "units");
    }
}

#[test]
fn a_matching_table_that_cannot_be_published_is_passed_over_by_name() {
    for publication in PUBLICATIONS {
        let mut rig = selecting("SELECT", "nothing", publication);
        rig.file.extra_sections += "except_columns = ['ssn']\nremoved_partitions = 'keep'";
        let bridge = rig.start();
        rig.pg.execute(
            "CREATE TABLE derived (n int, id int GENERATED ALWAYS AS (n + 1) STORED PRIMARY KEY); INSERT INTO derived VALUES (1);
             CREATE TABLE people (ssn int PRIMARY KEY, n int NOT NULL); INSERT INTO people VALUES (1, 1);
             CREATE TABLE parts (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE UNLOGGED TABLE part PARTITION OF parts DEFAULT;
             INSERT INTO orders VALUES (1)",
        );
        wait_for("the later row", || bridge.published() == 1);
        bridge.terminate().succeeds();
        rig.catch_up().says(&[
            "public.derived is not captured",
            "public.people is not captured, since the column \"ssn\"",
            "public.parts is not captured, since public.part is unlogged",
        ]);
        assert_eq!(topics(&rig), ["public.orders"]);

        rig.pg.execute("ALTER TABLE people DROP CONSTRAINT people_pkey, ADD PRIMARY KEY (n)");
        rig.catch_up();
        assert!(outline(&rig, "people").contains(&"r1".into()));
        // A table that is published does not drop out.
        rig.pg.execute("ALTER TABLE people DROP CONSTRAINT people_pkey, ADD PRIMARY KEY (ssn)");
        rig.stops_with("table", &["\"ssn\" of public.people"]);
    }
}

#[test]
fn tables_share_a_topic_only_on_purpose() {
    let mut rig = selecting(
        "CREATE TABLE 顧客 (id int PRIMARY KEY); INSERT INTO 顧客 VALUES (1)",
        "nothing",
        PUBLICATIONS[1],
    );
    rig.catch_up();
    rig.pg.execute("CREATE TABLE 注文 (id int PRIMARY KEY); INSERT INTO 注文 VALUES (2)");
    rig.catch_up().says(&["注文\" is not captured", "has the same topic as public.\"顧客\""]);
    assert_eq!(outline(&rig, "__"), ["r1"]);
    rig.file.extra_sections += "[[table]]\ntable = '注文'\nbackfill = true\n";
    rig.stops_with("topic", &["has the same topic as", "a `topic` of its own"]);
    let shared = format!("topic = '{}'\n", rig.topic("public.shared"));
    rig.pg.execute("CREATE TABLE 商品 (id int PRIMARY KEY); INSERT INTO 商品 VALUES (3)");
    rig.file.extra_sections += &format!("{shared}[[table]]\ntable = '商品'\nbackfill = true\n{shared}");
    rig.catch_up();
    assert!(outline(&rig, "shared").ends_with(&["r2".into(), "r3".into()]));
}

#[test]
fn a_snapshot_and_the_stream_agree_on_published_generated_columns() {
    let mut rig = Rig::on(Postgres::of_version(NEWEST_POSTGRES), Kafka::shared());
    rig.pg.execute(
        "CREATE TABLE sums (id int PRIMARY KEY, twice int GENERATED ALWAYS AS (id * 2) STORED); INSERT INTO sums VALUES (1);
         CREATE PUBLICATION own FOR TABLE sums WITH (publish_generated_columns = stored)",
    );
    rig.file.postgres = "table_publication = 'own'".into();
    rig.file.extra_sections = "[[table]]\ntable = 'sums'\nbackfill = true".into();
    rig.catch_up();
    rig.pg.execute("INSERT INTO sums VALUES (2)");
    rig.catch_up();
    let rows =
        Vec::from_iter(changes(&rig, "sums").iter().map(|record| json(&record.value)["after"].to_string()));
    assert_eq!(rows, [r#"{"id":1}"#, r#"{"id":2}"#]);
}

#[test]
fn a_unique_index_that_allows_nulls_is_not_a_key() {
    let rig = capturing(
        "CREATE TABLE users (email text UNIQUE, n int); ALTER TABLE users REPLICA IDENTITY FULL; INSERT INTO users VALUES (NULL, 1)",
        "[[table]]\ntable = 'users'\nbackfill = true",
    );
    rig.catch_up();
    rig.pg.execute("INSERT INTO users VALUES (NULL, 2)");
    rig.catch_up();
    assert_eq!(outline(&rig, "users"), ["r", "c"]);
    assert_folds_to_table(&rig, "users");
}

#[test]
fn check_fails_where_a_start_would_refuse_a_description() {
    let mut rig = capturing(
        &format!("{ORDERS}; CREATE TABLE parts (id int PRIMARY KEY) PARTITION BY LIST (id)"),
        "[[table]]\ntable = 'orders'\nexcept_columns = ['nots']",
    );
    rig.command("check", &[]).exits(1).says(&["nots"]);
    rig.file.extra_sections = rig.file.extra_sections.replace("nots", "note");
    rig.catch_up();
    // The checkpoint knows the column by its former name.
    rig.pg.execute("ALTER TABLE orders RENAME note TO remark");
    rig.command("check", &[]).succeeds();
    rig.file.extra_sections += "\n[[table]]\ntable = 'parts'";
    rig.command("check", &[]).exits(1).says(&["removed_partitions"]);
}
