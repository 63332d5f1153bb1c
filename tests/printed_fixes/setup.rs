//! Faults of a connector file, a server's settings or a schema.

use super::*;

/// Takes the place of [`assert_recovered`] for a connector with the contract of [`contract_at`], which has no fields.
#[track_caller]
fn assert_publishes_an_empty_event(rig: &Rig) {
    rig.catch_up();
    rig.pg.execute("INSERT INTO outbox DEFAULT VALUES");
    rig.catch_up();
    assert_eq!(rig.records().len(), 1);
}

#[test]
fn source_missing() {
    let mut rig = Rig::new();
    rig.pg.execute("CREATE TABLE \"Old Orders\" (id int PRIMARY KEY)");
    rig.file.extra_sections = "[[table]]\ntable = '\"Old Orders\"'".into();
    let mut rig = rig.with_backlog();
    rig.file.extra_sections.clear();
    run_command(&message(&rig, "source-missing"), "outfall sources remove", "--yes");
    assert_recovered(&rig);
}

#[test]
fn name_clash() {
    let rig = Rig::new().with_backlog();
    let text = std::fs::read_to_string(rig.connector_path()).unwrap();
    let run = |text: &str| {
        Bridge::spawn(outfall().args(["run", &rig.write_file("renamed.toml", text), "--until-caught-up"]))
            .finish()
    };
    run(&text).exits(1).says(&["name-clash", "set `name` to the file's old name"]);
    run(&format!("name = '{}'\n{text}", rig.name)).succeeds();
    rig.assert_exactly_once();
}

#[test]
fn message_trust() {
    let mut rig = Rig::new();
    rig.file.extra_sections =
        format!("[[messages]]\nprefix = 'events'\ntopic = '{}'\ntrust = 'signed'", rig.topic("messages"));
    rig.pg.execute(&run_command(&message(&rig, "message-trust"), "outfall sql", "").stdout);
    rig.catch_up();
    assert_recovered(&rig);
}

#[test]
fn postgres_setup() {
    let mut rig = Rig::with(&["wal_level = replica"]);
    run_statement(&rig, &message(&rig, "postgres-setup"), "ALTER SYSTEM");
    rig.pg.stop();
    rig.pg.start();
    rig.catch_up();
    assert_recovered(&rig);
}

#[test]
fn postgres_denied() {
    let mut rig = Rig::new().with_backlog();
    rig.pg.execute("CREATE ROLE bridge LOGIN; GRANT SELECT ON outbox TO bridge");
    rig.file.url = rig.file.url.replace("postgres@", "bridge@");
    run_statement(&rig, &message(&rig, "postgres-denied"), "ALTER ROLE");
    assert_recovered(&rig);
}

#[test]
fn synchronous_standby() {
    let rig = Rig::with(&["synchronous_commit = local"]).with_backlog();
    let set_names = |names: &str| {
        rig.pg.execute(&format!("ALTER SYSTEM SET synchronous_standby_names = '{names}'"));
        rig.pg.execute("SELECT pg_reload_conf()");
        wait_for("the setting", || rig.pg.text("SHOW synchronous_standby_names") == names);
    };
    set_names("*");
    assert!(message(&rig, "synchronous-standby").contains("List the real standbys by name"));
    set_names("replica1");
    assert_recovered(&rig);
}

#[test]
fn kafka_setup() {
    let rig = Rig::new();
    rig.kafka.create_topic(&rig.checkpoint_topic(), 1, &[("cleanup.policy", "delete")]);
    rig.command("check", &[]).exits(1).says(&["kafka-setup", "Set its cleanup.policy to compact"]);
    rig.kafka.set_topic_config(&rig.checkpoint_topic(), "cleanup.policy", "compact");
    wait_for("the check to pass", || !rig.command("check", &[]).output().contains("kafka-setup"));
    rig.catch_up();
    assert_recovered(&rig);
}

#[test]
fn table() {
    let mut rig = Rig::new().with_backlog();
    rig.catch_up();
    rig.pg.execute("DROP TRIGGER note ON outbox; ALTER TABLE outbox RENAME payload TO body; INSERT INTO outbox DEFAULT VALUES");
    assert!(message(&rig, "table").contains("Set `payload` in its [[outbox]] section"));
    rig.file.outbox = "payload = 'body'".into();
    rig.catch_up();
    assert_eq!(rig.records().len(), 16);
}

#[test]
fn contract() {
    let mut rig = Rig::new();
    rig.file.extra_sections = contract_at(&rig, &Registry::shared().url()) + "register = false";
    run_command(&message(&rig, "contract"), "outfall contracts register", "");
    assert_publishes_an_empty_event(&rig);
}

#[test]
fn schema_refused() {
    let mut rig = Rig::new();
    rig.pg.execute("CREATE TABLE orders (id int PRIMARY KEY); INSERT INTO orders VALUES (1)");
    rig.file.extra_sections = format!(
        "[[table]]\ntable = 'orders'\nbackfill = true\npayload_format = 'avro'\n[registry]\nurl = '{}'\nregister = false",
        Registry::shared().url()
    );
    run_command(&message(&rig, "schema-refused"), "outfall contracts register", "");
    rig.catch_up();
    assert_eq!(rig.kafka.records(&rig.topic("public.orders")).len(), 1);
}

#[test]
fn file() {
    let mut rig = Rig::new().with_backlog();
    rig.file.outbox = "paylod = 'payload'".into();
    let refusal = rig.try_catch_up().exits(2).says(&["[file]"]).output();
    let suggestion = refusal.split_once("Did you mean ").unwrap().1.split(['`', '"']).nth(1).unwrap();
    rig.file.outbox = format!("{suggestion} = 'payload'");
    assert_recovered(&rig);
}

#[test]
fn registry() {
    let mut rig = Rig::new();
    let url = Registry::shared().url();
    rig.file.extra_sections = contract_at(&rig, &url.replace("/v6", "/v7"));
    assert!(message(&rig, "registry").contains("Change v7 to v6"));
    rig.file.extra_sections = contract_at(&rig, &url);
    assert_publishes_an_empty_event(&rig);
}

#[test]
fn protocol() {
    let mut rig = Rig::new().with_backlog();
    let direct = rig.file.url.clone();
    let proxy = rig.proxy_postgres();
    proxy.set_hook(|direction, bytes| {
        if matches!(direction, Api::Response(_)) && bytes.len() > 1 {
            bytes[0] = b'?';
        }
        Verdict::Pass
    });
    assert!(message(&rig, "protocol").contains("no proxy that alters the stream"));
    rig.file.url = direct;
    assert_recovered(&rig);
}
