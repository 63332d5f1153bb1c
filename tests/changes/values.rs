//! Values that Debezium's forms would change, and values that are very large.

use serde_json::json as value;

use super::*;

/// The `after` field of each of the table's records that has a value.
fn rows_after(rig: &Rig, table: &str) -> Vec<Value> {
    let envelopes = changes(rig, table).into_iter().filter(|record| record.value.is_some());
    envelopes.map(|record| json(&record.value)["after"].clone()).collect()
}

#[test]
fn money_has_the_amount_that_the_databases_currency_gives_it() {
    let mut rig = capturing("", "[[table]]\ntable = 'prices'\nbackfill = true\n[types]\ndecimals = 'string'");
    rig.pg.install_locale("ja_JP");
    let database = rig.pg.text("SELECT current_database()");
    rig.pg.execute(&format!(
        "ALTER DATABASE {database} SET lc_monetary = 'ja_JP.UTF-8'; SET lc_monetary = 'ja_JP.UTF-8'; CREATE DOMAIN fee AS money;
         CREATE TABLE prices (id int PRIMARY KEY, price money DEFAULT 1500, fees fee[] DEFAULT '{{-7,1234567}}');
         INSERT INTO prices VALUES (1)"
    ));
    rig.catch_up();
    rig.pg.execute("INSERT INTO prices VALUES (2)");
    rig.catch_up();
    let row = |id| value!({ "id": id, "price": "1500", "fees": ["-7", "1234567"] });
    assert_eq!(rows_after(&rig, "prices"), [row(1), row(2)]);
}

#[test]
fn an_odd_value_is_published_exactly_or_stops_a_format_whose_schema_cannot_express_it() {
    let sql = "CREATE TABLE odd (id int PRIMARY KEY, bits varbit, amount numeric(9, 2), grid int[], term interval, at timetz)";
    let section = "[[table]]\ntable = 'odd'\nbackfill = false";
    let mut rig = capturing(sql, &format!("{section}\npayload_format = 'json-with-schema'"));
    rig.catch_up();
    rig.pg.execute(
        "INSERT INTO odd VALUES (1, '0010', 'NaN', '[0:1]={1,2}', '1 month', '12:00+02'),
                                (2, '10', 0.01, '{{1},{2}}', '1 second', '10:00+00')",
    );
    rig.stops_with("bad-event", &["\"amount\" holds a value that its schema cannot express", "\"json\""]);
    rig.file.extra_sections = section.into();
    rig.catch_up();
    let text = |text| value!({ "text": text });
    assert_eq!(
        rows_after(&rig, "odd"),
        [
            value!({ "id": 1, "bits": "0010", "amount": text("NaN"), "grid": text("[0:1]={1,2}"), "term": text("1 mon"), "at": "12:00:00+02:00" }),
            value!({ "id": 2, "bits": "10", "amount": "AQ==", "grid": [[1], [2]], "term": 1_000_000, "at": "10:00:00Z" }),
        ]
    );
}

#[test]
fn a_huge_value_stops_the_connector_only_if_the_record_needs_it() {
    let huge = "repeat('x', 40000000)";
    // `scans` has no key, so its old row goes through the work table.
    let sql = format!(
        "CREATE TABLE files (body text, id int PRIMARY KEY, name text); ALTER TABLE files REPLICA IDENTITY FULL;
         CREATE TABLE scans (body text, id int); ALTER TABLE scans REPLICA IDENTITY FULL;
         INSERT INTO files VALUES ({huge}, 1, 'old'); INSERT INTO scans VALUES ({huge}, 1)"
    );
    let rig = capturing(
        &sql,
        "[[table]]\ntables = 'public[.](files|scans)'\nbackfill = true\nexcept_columns = ['body']",
    );
    rig.catch_up();
    rig.pg.execute(&format!(
        "INSERT INTO files VALUES ({huge}, 2, 'new'); UPDATE files SET name = 'renamed' WHERE id = 2;
         DELETE FROM files WHERE id = 1"
    ));
    rig.catch_up();
    let row = |id, name| value!({ "id": id, "name": name });
    assert_eq!(rows_after(&rig, "files"), [row(1, "old"), row(2, "new"), row(2, "renamed"), Value::Null]);
    assert_eq!(rows_after(&rig, "scans"), [value!({ "id": 1 })]);

    rig.pg.execute(&format!("UPDATE files SET name = {huge}"));
    rig.stops_with("bad-event", &["public.files", "larger than Outfall reads", "message.max.bytes"]);
    assert_eq!(outline(&rig, "files"), ["r1", "c2", "u2", "d1", "-1"]);
}

#[test]
fn a_large_array_takes_memory_in_proportion_to_its_text() {
    let sql = "CREATE TABLE lists (id int PRIMARY KEY, numbers int[])";
    let mut rig = capturing(sql, "[[table]]\ntable = 'lists'\nbackfill = false");
    rig.file.kafka = "properties = { 'message.max.bytes' = 20000000 }".into();
    rig.kafka.create_topic(&rig.topic("public.lists"), 1, &[("max.message.bytes", "20000000")]);
    let bridge = rig.start();
    let idle_mb = bridge.peak_memory_mb();
    // The text has 8 MB. A typed value for each element would take over 200 MB.
    rig.pg.execute("INSERT INTO lists VALUES (1, array_fill(7, ARRAY[4000000]))");
    wait_for("the row to be published", || bridge.published() == 1);
    let growth_mb = bridge.peak_memory_mb() - idle_mb;
    assert!(growth_mb < 100.0, "{growth_mb} MB");
}
