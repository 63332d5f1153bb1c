//! Hashed, truncated and replaced columns.

use super::*;

/// Every value that must not be published has this in it.
const MARKER: &str = "s3cret";
const SALT: &str = "pepper-and-salt";
const MASKS: &str = "mask = [{ columns = ['email'], hash = '${env:SALT}' }, { columns = ['zip'], truncate = 2 }, \
    { columns = ['name'], replace = '***' }]";
const COLUMNS: &str = "email text NOT NULL, zip text, name text";

fn masking(sql: &str, sections: &str) -> Rig {
    let mut rig = capturing(&format!("CREATE EXTENSION pgcrypto; {sql}"), sections);
    rig.variables.push(("SALT", SALT.into()));
    rig
}

fn hash(rig: &Rig, text: &str) -> String {
    rig.pg.text(&format!("SELECT encode(hmac('{text}', '{SALT}', 'sha256'), 'hex')"))
}

#[track_caller]
fn assert_no_leak(rig: &Rig, tables: &[&str]) {
    let topics = tables.iter().map(|table| rig.topic(&format!("public.{table}")));
    for record in topics.chain([rig.checkpoint_topic()]).flat_map(|topic| rig.kafka.records(&topic)) {
        let headers = record.headers.iter().map(|(_, value)| value);
        for bytes in record.key.iter().chain(&record.value).chain(headers) {
            let text = String::from_utf8_lossy(bytes);
            assert!(!text.contains(MARKER) && !text.contains(SALT), "{text}");
        }
    }
}

#[test]
fn a_masked_column_stays_masked_in_snapshots_and_changes_after_a_rename() {
    let sql = format!(
        "CREATE TABLE users (id int PRIMARY KEY, {COLUMNS}); ALTER TABLE users REPLICA IDENTITY FULL;
         INSERT INTO users VALUES (1, 'a@s3cret', 'é1s3cret', NULL)"
    );
    let rig = masking(&sql, &format!("[[table]]\ntables = 'public.users'\nbackfill = true\n{MASKS}"));
    rig.catch_up();
    rig.pg.execute(
        "UPDATE users SET name = 's3cret'; ALTER TABLE users RENAME email TO contact;
         INSERT INTO users VALUES (2, 'b@s3cret', NULL, 's3cret'); DELETE FROM users WHERE id = 1",
    );
    rig.catch_up().never_says(MARKER).never_says(SALT);
    let envelopes = Vec::from_iter(changes(&rig, "users").iter().map(|record| json(&record.value)));
    let first = serde_json::json!({ "id": 1, "email": hash(&rig, "a@s3cret"), "zip": "é1", "name": null });
    assert_eq!(envelopes[0]["after"], first);
    assert_eq!(envelopes[1]["before"], first);
    assert_eq!(envelopes[1]["after"]["name"], "***");
    assert_eq!(envelopes[2]["after"]["contact"], hash(&rig, "b@s3cret"));
    assert_no_leak(&rig, &["users"]);
    rig.command("check", &[]).succeeds().says(&["the mask for \"email\" matches no column"]);
}

/// A table whose key is hashed cannot be read in chunks, because the checkpoint would hold that key.
#[test]
fn the_work_table_holds_only_admitted_rows_with_their_masks_applied() {
    let sql = format!(
        "CREATE TABLE users ({COLUMNS}, tier text, PRIMARY KEY (email)); ALTER TABLE users REPLICA IDENTITY FULL;
         INSERT INTO users SELECT n || '@s3cret', n % 100 || ' s3cret', 's3cret', 's3cret' || n % 2
         FROM generate_series(1, 60000) n"
    );
    let section = format!(
        "[[table]]\ntable = 'users'\nbackfill = true\nexcept_columns = 'tier'\nwhere = \"tier = 's3cret1'\"\n{MASKS}"
    );
    let mut rig = masking(&sql, &section);
    rig.stops_with("table", &["\"email\" of public.users is masked", "excluded_key"]);
    let section = format!("{section}\nexcluded_key = 'keep'");
    rig.file.extra_sections = section.clone();
    rig.crash_at("after-final-checkpoint");
    assert_eq!(rig.pg.text("SELECT count(*) || ' ' || max(number) FROM outfall.backfill"), "30000 30000");
    assert_eq!(rig.pg.number("SELECT count(*) FROM outfall.backfill WHERE cells::text ~ 's3cret'"), 0);

    rig.file.extra_sections = section.replace("truncate = 2", "truncate = 1");
    rig.stops_with("table", &["`mask`, `where` or `transforms` has changed"]);
    rig.file.extra_sections = section;
    rig.pg.execute("UPDATE users SET email = 'new@s3cret' WHERE email = '1@s3cret'");
    rig.catch_up();
    let records = changes(&rig, "users");
    assert_eq!(records.len(), 30003);
    let old_hash = hash(&rig, "1@s3cret");
    let old_key = format!("{{\"email\":\"{old_hash}\"}}");
    assert_eq!(
        json(&records[0].value)["after"],
        serde_json::json!({ "email": old_hash, "zip": "1 ", "name": "***" })
    );
    assert_eq!(records[0].key.as_deref(), Some(old_key.as_bytes()));
    assert_eq!(records[30000].key, records[0].key);
    assert_eq!(records[30002].header("__debezium.oldkey"), Some(old_key));
    assert_no_leak(&rig, &["users"]);
}

#[test]
fn a_role_without_the_work_table_masks_and_filters_the_rows_that_it_publishes_directly() {
    let sql = format!(
        "CREATE TABLE users ({COLUMNS}); ALTER TABLE users REPLICA IDENTITY FULL;
         INSERT INTO users VALUES ('a@s3cret', '12s3cret', 's3cret'), ('b@s3cret', NULL, NULL)"
    );
    let section =
        format!("[[table]]\ntable = 'users'\nbackfill = true\nwhere = \"name = 's3cret'\"\n{MASKS}");
    let mut rig = masking(&sql, &section);
    rig.pg.execute(&format!(
        "CREATE ROLE app LOGIN REPLICATION; GRANT SELECT ON users TO app;
         CREATE PUBLICATION {0} FOR TABLE users; CREATE PUBLICATION \"{0}.tables\" FOR TABLE users",
        rig.slot()
    ));
    rig.file.url = rig.file.url.replace("postgres@", "app@");
    rig.file.kafka = AT_LEAST_ONCE.into();
    rig.catch_up().says(&["straight from the snapshot"]);
    let rows =
        Vec::from_iter(changes(&rig, "users").iter().map(|record| json(&record.value)["after"].clone()));
    assert_eq!(rows, [serde_json::json!({ "email": hash(&rig, "a@s3cret"), "zip": "12", "name": "***" })]);
    assert_no_leak(&rig, &["users"]);
}

#[test]
fn a_snapshot_continues_with_the_hash_of_a_key_that_has_become_masked() {
    let sql = format!("CREATE TABLE users ({COLUMNS}, PRIMARY KEY (email)); INSERT INTO users VALUES ('a')");
    let mut rig = masking(&sql, "[[table]]\ntable = 'users'\nbackfill = true");
    rig.crash_at("after-final-checkpoint");
    rig.file.extra_sections += &format!("\nexcluded_key = 'keep'\n{MASKS}");
    rig.catch_up();
    assert_eq!(outline(&rig, "users"), [format!("r\"{}\"", hash(&rig, "a"))]);
}

#[test]
fn a_record_that_kafka_refuses_is_named_by_its_key_unless_that_is_protected() {
    let sql = "CREATE TABLE users (email text PRIMARY KEY, note text)";
    let mut rig = masking(sql, "[[table]]\ntable = 'users'\nkey_format = 'json-with-schema'");
    rig.kafka.create_topic(&rig.topic("public.users"), 1, &[("max.message.bytes", "20000")]);
    rig.catch_up();
    rig.pg.execute(
        "INSERT INTO users SELECT 's3cret', string_agg(md5(n::text), '') FROM generate_series(1, 3000) n",
    );
    rig.stops_with("bad-event", &["in the row with the key", "email", "s3cret"]).never_says("struct");
    rig.file.extra_sections += "\nexcept_columns = 'email'\nexcluded_key = 'keep'";
    rig.stops_with("bad-event", &["a change of public.users, at position"]).never_says(MARKER);
}

#[test]
fn verify_notices_a_new_debezium_mask_and_a_rename_keeps_the_stricter_one() {
    let sql = "CREATE TABLE users (id int PRIMARY KEY, ssn text); INSERT INTO users VALUES (1, 'clear')";
    let section = "[[table]]\ntables = 'public.users'\nbackfill = true\non_migration = 'ignore'";
    let mut rig = capturing(sql, section);
    rig.catch_up();
    rig.file.extra_sections +=
        "\ndebezium_mask = [{ columns = ['note'], truncate = 200 }, { columns = ['ssn'], asterisks = 2 }]";
    rig.catch_up();
    rig.command("verify", &[]).exits(1);
    rig.pg.execute("ALTER TABLE users RENAME ssn TO note; INSERT INTO users VALUES (2, 's3cret')");
    rig.catch_up();
    assert_eq!(json(&changes(&rig, "users").last().unwrap().value)["after"]["note"], "**");
    assert_no_leak(&rig, &["users"]);
}

#[test]
fn a_backfills_copy_gets_debeziums_masks_once_and_keeps_its_key() {
    let sql = "CREATE TABLE users (id text PRIMARY KEY, email text); ALTER TABLE users REPLICA IDENTITY FULL;
               INSERT INTO users VALUES ('s3cret', 'e')";
    let section = "[[table]]\ntable = 'users'\nbackfill = true\nkey = 'email'\n\
        debezium_mask = [{ columns = ['id', 'email'], hash_v2 = 'MD5', salt = '${env:SALT}' }]";
    let rig = masking(sql, section);
    rig.catch_up();
    let record = &changes(&rig, "users")[0];
    assert_eq!(json(&record.key)["email"], "e");
    assert_eq!(json(&record.value)["after"]["email"], rig.pg.text(&format!("SELECT md5('{SALT}e')")));
    assert_no_leak(&rig, &["users"]);
}
