//! Strimzi's and Debezium Server's files run as they are, and `outfall migrate plan` translates a file without any server.

use serde_json::{Value, json};

use crate::rig::*;

/// Formats each option as a line.
fn lines(config: &Value, line: impl Fn(&str, &str) -> String) -> String {
    let text_of = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    config.as_object().unwrap().iter().map(|(key, value)| line(key, &text_of(value)) + "\n").collect()
}

/// Returns the text as a Windows editor saves it.
fn from_windows(text: &str) -> String {
    format!("\u{feff}{}", text.replace('\n', "\r\n"))
}

pub fn strimzi_resource(name: &str, config: &Value) -> String {
    let class = config["connector.class"].as_str().unwrap();
    let options = lines(config, |key, value| format!("    {key}: {value}  # a comment"));
    format!("kind: KafkaConnector\nmetadata:\n  name: {name}\nspec:\n  class: {class}\n  config:\n{options}")
}

#[test]
fn a_strimzi_file_runs_with_its_secrets_from_a_folder() {
    let rig = Rig::new();
    let config = rig.debezium_config(json!({ "database.user": "${secrets:shop/database:user}" }));
    let text = format!("kind: KafkaTopic\n---\n{}", strimzi_resource(&rig.name, &config));
    let path = rig.write_file("kafka.yaml", from_windows(&text));
    let run = || rig.run_with_brokers(&["run", &path, "--until-caught-up", "--secrets-folder", "mounted"]);
    run().exits(2).says(&["\"database.user\"", "mounted/shop/database/user", "--secrets-folder"]);

    std::fs::create_dir_all(rig.folder.join("mounted/shop/database")).unwrap();
    rig.write_file("mounted/shop/database/user", "postgres");
    rig.insert(5);
    run().succeeds();
    rig.assert_exactly_once();
}

#[test]
fn debezium_servers_file_runs_with_its_variables_and_its_formats() {
    let mut rig = Rig::new();
    rig.variables.push(("DB_USER", "postgres".into()));
    rig.kafka.create_topic(&rig.topic("account"), 1, &[]);
    let config = rig.debezium_config(json!({ "database.user": "${DB_USER:nobody}" }));
    let properties = lines(&config, |key, value| {
        let start = if key.starts_with("transforms") { "debezium." } else { "debezium.source." };
        format!("{start}{key} = {}", value.replace("${routed", "$${routed"))
    });
    let sink = format!(
        "# Kafka\ndebezium.sink.type=kafka\ndebezium.sink.kafka.producer.bootstrap.servers={}\n\
         debezium.format.key=simplestring\ndebezium.format.schemas.enable=false\n",
        rig.file.brokers
    );
    let path = rig.write_file("application.properties", from_windows(&(sink + &properties)));
    rig.pg.execute("INSERT INTO outbox (id, aggregateid, payload) VALUES (7, 'k', '{\"a\": 1}')");
    Bridge::spawn(rig.outfall().args(["run", &path, "--until-caught-up"])).finish().succeeds();

    // The server takes no notice of `value.converter`. It writes values and headers as JSON.
    let [record] = &rig.kafka.records(&rig.topic("account"))[..] else { panic!("one record") };
    assert_eq!(record.key.as_deref(), Some(&b"k"[..]));
    assert_eq!(record.value.as_deref(), Some(&br#""{\"a\": 1}""#[..]));
    assert_eq!(record.header("__debezium.context.connectorName").unwrap(), "\"postgresql\"");
}

#[test]
fn the_plan_of_a_file_needs_no_server_and_runs_only_once_its_refusals_are_waived() {
    let mut rig = Rig::new();
    let config = rig.debezium_config(json!({
        "database.user": "${env:DB_USER}", "database.password": SECRET_MARKER, "converters": "own",
        "transforms": "outbox,own", "transforms.own.type": "org.example.Own",
    }));
    let other = rig.debezium_config(json!({ "slot.name": "other" }));
    rig.write_file(
        "all.yml",
        strimzi_resource(&rig.name, &config) + "---\n" + &strimzi_resource("other", &other),
    );
    // This has neither brokers nor the variable.
    let plan = |words: &str| {
        let mut command = rig.outfall();
        command.current_dir(&rig.folder).args(["migrate", "plan", "all.yml"]).args(words.split_whitespace());
        Bridge::spawn(&mut command).finish()
    };
    plan("").exits(2).says(&["\"other\"", "--connector"]);
    let chosen = format!("--connector {}", rig.name);
    let incomplete = plan(&format!("{chosen} --json --output incomplete.toml"));
    let incomplete = incomplete.exits(2).says(&["--waive converters", "--waive transforms.own.type"]).json();
    assert_eq!(incomplete["refused"], json!(["transforms.own.type", "converters"]));
    plan(&format!("{chosen} --waive slot.name")).exits(2).says(&["not a refused option"]);
    plan(&format!("{chosen} --waive converters --waive transforms.own.type --output complete.toml"))
        .succeeds()
        .says(&["\"converters\" is waived", "user='${env:DB_USER}'", "${env:OUTFALL_BROKERS}"]);

    rig.variables.push(("DB_USER", "postgres".into()));
    rig.insert(5);
    rig.run_with_brokers(&["run", "incomplete.toml", "--until-caught-up"]).exits(2).says(&["`refused`"]);
    assert_eq!(rig.slot_count(), 0);
    rig.run_with_brokers(&["run", "complete.toml", "--until-caught-up"]).succeeds();
    rig.assert_exactly_once();
}

#[test]
fn a_plan_takes_its_defaults_from_the_stated_release_and_guesses_none() {
    let rig = Rig::new();
    let config = rig.debezium_config(json!({
        "~type": "io.debezium.transforms.ExtractNewRecordState", "~route.topic.replacement": null,
        "topic.prefix": "${env:PREFIX}",
    }));
    rig.write_file("shop.json", config.to_string());
    let plan = |prefix: Option<&str>, words: &[&str]| {
        let mut command = rig.outfall();
        command.current_dir(&rig.folder).envs(prefix.map(|prefix| ("PREFIX", prefix)));
        Bridge::spawn(command.args(["migrate", "plan", "shop.json"]).args(words)).finish()
    };
    plan(Some("shop"), &[]).exits(2).says(&["between Debezium 3.1 and 3.2", "--debezium-version"]);
    plan(Some("shop"), &["--debezium-version", "2.7"]).succeeds().says(&["deletes = \"drop\""]);
    plan(Some("shop"), &["--debezium-version", "3.2.1.Final"]).succeeds().says(&["deletes = \"null\""]);
    plan(None, &["--debezium-version", "2.7"]).exits(2).says(&["\"topic.prefix\" needs a variable"]);
}
