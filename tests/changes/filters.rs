//! Row filters, and changes that produce no record.

use outfall_core::capture::{BoundFilter, RowFilter, TableVersion, Treatment};
use outfall_core::event::{Column, ColumnType, TableShape, Value as Cell};
use postgres::SimpleQueryMessage;

use super::*;

const FULL: &str = "ALTER TABLE orders REPLICA IDENTITY FULL";
const NO_DRAFTS: &str = "[[table]]\ntable = 'orders'\nbackfill = true\nwhere = \"state <> 'draft'\"";

/// For each type: the literals of filters, and further values that only rows have. A `|` separates them.
const TYPES: [(&str, &str, &str); 10] = [
    ("bool", "true|FALSE", "NULL"),
    ("int8", "0|-1|1.5|-0.0|007|9007199254740993|9007199254740992|-9223372036854775807", "10"),
    (
        "numeric",
        "0|-0.00|0.10|0.1|-0.09|-0.1|10|9.99|100.0|0.30000000000000000000001|0.3",
        "'NaN'|'Infinity'|'-Infinity'|1e40",
    ),
    ("text", "''|'a'|'A'|'a '|'o''k'|'é'|'e\u{301}'|'\\'", "'NULL'"),
    ("varchar", "'a'|'a '|'b'", "''"),
    ("enum", "'on'|'off'", "NULL"),
    (
        "uuid",
        "'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'|'90eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'",
        "gen_random_uuid()",
    ),
    (
        "date",
        "'2024-02-29'|'2024-03-01'|'0001-01-01'|'1900-02-28'",
        "'infinity'|'-infinity'|'2024-02-28 BC'|'10000-01-01'",
    ),
    (
        "timestamp",
        "'2024-02-29'|'2024-02-29 00:00:00.5'|'2024-02-29T00:00:00.000005'|'2023-12-31 23:59:59'",
        "'infinity'|'3000-01-01 BC'",
    ),
    (
        "timestamptz",
        "'2024-03-01 01:30:00+02'|'2024-02-29 23:30:00Z'|'2024-02-29 20:00:00-03:30'|'2100-03-01 00:00:00+01'|'2100-02-28 23:00:00+00'",
        "'-infinity'|'3000-01-01 00:00:00+00 BC'|'200000-01-01 00:00:00+00'",
    ),
];

fn random_filter(random: &mut fastrand::Rng, depth: u32) -> String {
    let inner = |random: &mut fastrand::Rng| random_filter(random, depth - 1);
    match if depth == 0 { u8::MAX } else { random.u8(..6) } {
        0 => return format!("{} AND {}", inner(random), inner(random)),
        1 => return format!("{} or {}", inner(random), inner(random)),
        2 => return format!("NOT {}", inner(random)),
        3 => return format!("({})", inner(random)),
        _ => {}
    }
    let (base, literals, _) = random.choice(TYPES).unwrap();
    let literals = Vec::from_iter(literals.split('|'));
    let [first, second] = [(); 2].map(|()| random.choice(&literals).unwrap());
    let operators = if matches!(base, "text" | "varchar" | "enum") { 3 } else { 7 };
    let operator = ["=", "<>", "!=", "<", "<=", ">", ">="][random.usize(..operators)];
    let not = if random.bool() { "NOT" } else { "" };
    match random.u8(..8) {
        0 => format!("c_{base} IS {not} NULL"),
        1 => format!("\"c_{base}\" {not} IN ({first},{second})"),
        2 if base == "bool" => "c_bool".into(),
        3 if base == "bool" => format!("c_bool IS {not} {first}"),
        _ => format!("C_{base} {operator} {first}"),
    }
}

#[test]
fn a_filter_admits_the_rows_that_postgres_selects() {
    let mut random = fastrand::Rng::with_seed(22);
    let pg = Postgres::new(&[]);
    let mut client = pg.client();
    let columns = Vec::from_iter(TYPES.map(|(base, ..)| format!("c_{base} {base}"))).join(", ");
    let setup = format!(
        "SET TimeZone = UTC; CREATE TYPE enum AS ENUM ('on', 'off'); CREATE TABLE t ({columns}, id serial)"
    );
    client.batch_execute(&setup).unwrap();
    for _ in 0..100 {
        let values = TYPES.map(|(_, literals, more)| {
            random.choice(Vec::from_iter(literals.split('|').chain(more.split('|')).chain(["NULL"]))).unwrap()
        });
        client.batch_execute(&format!("INSERT INTO t VALUES ({})", values.join(", "))).unwrap();
    }
    let mut select = |sql: &str| {
        let messages = client.simple_query(sql).expect(sql).into_iter();
        Vec::from_iter(messages.filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some(row),
            _ => None,
        }))
    };
    let rows = select("SELECT * FROM t ORDER BY id");
    let column = |(base, ..): (&str, &str, &str)| {
        let details = ColumnType {
            base: base.into(),
            labels: vec!["on".into(), "off".into()],
            ..ColumnType::default()
        };
        Column::with_type(format!("c_{base}"), details)
    };
    let shape = TableShape {
        oid: 1,
        table: outfall_core::testing::table("t", 1).name,
        columns: TYPES.map(column).into(),
    };
    let version = TableVersion::of_shape(shape, &[], |_| Treatment::Publish);

    for _ in 0..3000 {
        let text = random_filter(&mut random, 4);
        let filter = BoundFilter::new(&RowFilter::parse(&text).expect(&text), &version).expect(&text);
        let admitted = rows.iter().filter(|row| {
            let cell = |index: usize| row.get(index).map_or(Cell::Null, |text| Cell::Text(text.as_bytes()));
            filter.admits(&Vec::from_iter((0..TYPES.len()).map(cell))).expect(&text)
        });
        let selected = select(&format!("SELECT id FROM t WHERE {text} ORDER BY id"));
        assert!(admitted.map(|row| row.get("id")).eq(selected.iter().map(|row| row.get(0))), "{text}");
    }
}

#[test]
fn a_row_that_leaves_the_filter_is_deleted_and_one_that_enters_it_is_inserted() {
    let sql = format!("{ORDERS}; INSERT INTO orders VALUES (1, 'new'), (2, 'draft'), (3, NULL)");
    let rig = capturing(&sql, NO_DRAFTS);
    rig.stops_with("table", &["`where` reads the column \"state\"", "REPLICA IDENTITY FULL"]);
    rig.pg.execute(FULL);
    rig.catch_up();
    rig.pg.execute(
        "INSERT INTO orders VALUES (4, 'draft'); UPDATE orders SET note = 'x' WHERE id IN (1, 4);
         UPDATE orders SET state = 'draft', id = 11 WHERE id = 1; UPDATE orders SET state = 'new', id = 12 WHERE id = 2;
         DELETE FROM orders WHERE id = 3",
    );
    rig.catch_up();
    assert_eq!(outline(&rig, "orders"), ["r1", "u1", "d1", "-1", "c12"]);
    // Postgres 14 has no column `prqual`.
    let row_filters = "SELECT count(to_jsonb(r) ->> 'prqual') FROM pg_publication_rel r";
    assert_eq!(rig.pg.number(row_filters), 0);

    rig.pg.execute("ALTER TABLE orders REPLICA IDENTITY DEFAULT; DELETE FROM orders WHERE id = 12");
    rig.pg.execute(FULL);
    rig.stops_with("bad-event", &["with the key (id = \"12\")", "does not have that column's old value"]);
}

#[test]
fn a_filter_applies_to_a_backlog_from_before_its_columns_had_their_names() {
    let mut rig = capturing(&format!("{ORDERS}; {FULL}"), NO_DRAFTS);
    rig.catch_up();
    rig.pg.execute("INSERT INTO orders VALUES (1, 'new'), (2, 'draft')");
    rig.pg.execute("ALTER TABLE orders RENAME state TO status; ALTER TABLE orders ADD hidden date, ADD region text DEFAULT 'eu'");
    rig.pg.execute("INSERT INTO orders VALUES (3, 'new', '', NULL), (4, 'new', '', '2030-01-01')");
    rig.stops_with("table", &["no column \"state\" of public.orders, which `where` names"]);
    let section = "[[table]]\ntable = 'orders'\non_migration = 'ignore'";
    rig.file.extra_sections = format!("{section}\nwhere = \"region = 'eu'\"");
    rig.stops_with("table", &["no column \"region\"", "added with a default"]);
    rig.file.extra_sections = format!("{section}\nwhere = \"status <> 'draft' AND hidden IS NULL\"");
    rig.catch_up();
    assert_eq!(outline(&rig, "orders"), ["c1", "c3"]);
}

#[test]
fn a_filter_on_a_column_that_postgres_compares_in_its_own_way_is_refused_at_the_start() {
    let sql = "CREATE EXTENSION citext; CREATE COLLATION own (locale = 'C'); CREATE TYPE pair AS (a int, b int);
        CREATE TABLE t (id int PRIMARY KEY, a citext, b text COLLATE own, c pair); ALTER TABLE t REPLICA IDENTITY FULL";
    let mut rig = capturing(sql, "");
    for (filter, why) in
        [("a = 'x'", "cannot compare"), ("b = 'x'", "custom collation"), ("c IS NULL", "composite")]
    {
        rig.file.extra_sections = format!("[[table]]\ntable = 't'\nwhere = \"{filter}\"");
        rig.command("check", &[]).exits(1).says(&["`where` cannot be evaluated on public.t", why]);
    }
}

#[test]
fn a_delete_in_a_new_partition_without_full_identity_is_not_lost() {
    let sql = format!("CREATE TABLE orders (id int PRIMARY KEY, state text) PARTITION BY RANGE (id); {FULL}");
    let rig = capturing(&sql, &format!("{NO_DRAFTS}\nremoved_partitions = 'keep'\non_migration = 'ignore'"));
    rig.catch_up();
    rig.pg.execute("CREATE TABLE part PARTITION OF orders DEFAULT; INSERT INTO orders VALUES (1, 'new'); DELETE FROM orders");
    rig.stops_with("table", &["REPLICA IDENTITY FULL"]);
    rig.pg.execute("ALTER TABLE part REPLICA IDENTITY FULL");
    rig.catch_up();
    assert_eq!(outline(&rig, "orders"), ["c1", "d1", "-1"]);
}

/// In each case, the crash leaves the slot behind a checkpoint whose last change produced no record.
#[test]
fn a_crash_after_a_change_without_a_record_is_not_taken_for_a_restore() {
    let filtered = "where = 'id < 100'";
    for (before, after, change) in [
        ("operations = ['update']", "operations = ['update']", "UPDATE orders SET id = 100"),
        ("operations = ['update']", "", "UPDATE orders SET id = 100"),
        (filtered, filtered, "INSERT INTO orders VALUES (100)"),
        (filtered, "", "INSERT INTO orders VALUES (100)"),
    ] {
        let section = "[[table]]\ntable = 'orders'\nbackfill = false";
        let mut rig =
            capturing(&format!("{ORDERS}; INSERT INTO orders VALUES (1)"), &format!("{section}\n{before}"));
        rig.catch_up();
        rig.pg.execute("UPDATE orders SET state = 'paid'");
        rig.pg.execute(change);
        let change_lsn = rig.pg.text("SELECT pg_current_wal_lsn()");
        wait_for("a checkpoint that covers the change", || {
            rig.crash_at("after-commit");
            let checkpoints = rig.kafka.records(&rig.checkpoint_topic());
            checkpoints.iter().any(|record| json(&record.value)["last_silent_transaction"].is_object())
        });
        assert_eq!(rig.slot_column(&format!("confirmed_flush_lsn < '{change_lsn}'")), "true");
        rig.file.extra_sections = format!("{section}\n{after}");
        rig.catch_up();
        assert_eq!(outline(&rig, "orders"), ["u1"]);
    }
}

#[test]
fn a_users_filtered_publication_is_accepted_on_request_and_snapshots_follow_it() {
    let mut rig = Rig::on(Postgres::of_version(NEWEST_POSTGRES), Kafka::shared());
    rig.pg.execute(
        "CREATE TABLE people (id int PRIMARY KEY, ssn text DEFAULT 'secret4111', name text);
        INSERT INTO people (id, name) VALUES (1, 'secret4111'), (11, 'ann');
        CREATE PUBLICATION own FOR TABLE people (id, name) WHERE (id > 10)",
    );
    rig.file.table.clear();
    rig.file.postgres = "table_publication = 'own'".into();
    rig.file.extra_sections = "[[table]]\ntable = 'people'\nbackfill = true".into();
    rig.stops_with(
        "publication",
        &["has a row filter or a column list", "filtered_publication = \"accept\""],
    );
    rig.file.extra_sections += "\nfiltered_publication = 'accept'";
    rig.stops_with("publication", &["does not send the column \"ssn\" of public.people"]);
    rig.file.extra_sections += "\ncolumns = ['id', 'name']";
    rig.catch_up();
    rig.pg.execute("INSERT INTO people (id, name) VALUES (2, 'secret4111'), (12, 'bob'); UPDATE people SET id = 3 WHERE id = 11");
    rig.catch_up();
    assert_eq!(outline(&rig, "people"), ["r11", "c12", "d11", "-11"]);
    assert_eq!(new_rows(&rig, "people")[1], r#"{"id":12,"name":"bob"}"#);

    rig.pg.execute("ALTER TABLE people ADD note text DEFAULT 'secret4111'");
    rig.command("resync", &["--table", "people", "--no-wait", "--yes"]).succeeds();
    rig.catch_up();
    assert_eq!(new_rows(&rig, "people")[4..], [r#"{"id":12,"name":"bob"}"#]);
    assert_nothing_leaked(&rig, &["people"]);
    rig.command("verify", &[]).succeeds();
}

#[test]
fn skipping_unchanged_updates_loses_no_row_of_a_snapshot() {
    let sql = "CREATE TABLE users (id int PRIMARY KEY, name text, seen int); ALTER TABLE users REPLICA IDENTITY FULL;
               INSERT INTO users SELECT n, 'a', 0 FROM generate_series(1, 30000) n";
    let section =
        "[[table]]\ntable = 'users'\nbackfill = true\nexcept_columns = 'seen'\nunchanged_updates = 'skip'";
    let rig = capturing(sql, section);
    let bridge = rig.start();
    wait_for("the snapshot's rows", || {
        rig.pg.execute("UPDATE users SET seen = seen + 1 WHERE id % 50 = 0");
        bridge.published() >= 30000
    });
    bridge.terminate().succeeds();
    rig.pg.execute("UPDATE users SET name = 'b' WHERE id = 1");
    rig.catch_up();
    let records = changes(&rig, "users");
    assert_eq!(records.iter().filter(|record| json(&record.value)["op"] == "u").count(), 1);
    assert_eq!(records.len(), 30001);
}
