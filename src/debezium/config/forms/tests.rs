//! Tests that every form of a config gives the same connector, and that a file that has none says what to do.

use outfall_core::fault::Fault;

use super::*;
use crate::config::{Environment, WorkerDefaults};
use crate::debezium::config::tests::defaults;
use crate::debezium::config::{load, translate};

const PROPERTIES: &str = "name=shop
connector.class=io.debezium.connector.postgresql.PostgresConnector
database.hostname=db
database.port=6432
database.user=outfall
database.password=0123
database.dbname=no
topic.prefix=shop
tombstones.on.delete=false
";

fn variables() -> Variables {
    let variables = [
        ("DB_PASS", "hunter2"),
        ("DEBEZIUM_SOURCE_COLUMN_MASK_WITH_4_CHARS", ".*[.]card"),
        ("DEBEZIUM_SOURCE_DATABASE_DBNAME", "shop"),
    ];
    variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

fn variable(name: &str) -> Option<String> {
    variables().remove(name)
}

fn parse(name: &str, text: &str) -> Result<Vec<ConnectConfig>, Fault> {
    Form::of(name.as_ref()).unwrap().parse(text, name.as_ref(), &variables())
}

fn parse_one(name: &str, text: &str) -> ConnectConfig {
    let [config] = parse(name, text).unwrap().try_into().unwrap();
    config
}

fn environment(defaults: &WorkerDefaults) -> Environment<'_> {
    Environment { variable: &variable, ..Environment::for_file("".as_ref(), defaults) }
}

fn problems(config: &ConnectConfig) -> Vec<String> {
    load(config, "shop", &environment(&defaults())).problems.iter().map(Fault::to_string).collect()
}

/// The options of [`PROPERTIES`] after the name and the class, as YAML.
fn yaml_options(indent: &str) -> String {
    PROPERTIES.lines().skip(2).map(|line| format!("{indent}{} # why\n", line.replace('=', ": "))).collect()
}

fn strimzi(name: &str, class: &str, more_spec: &str) -> String {
    format!(
        "kind: KafkaConnector\nmetadata:\n  name: {name}\n  labels: {{strimzi.io/cluster: main}}\n\
         spec:\n  class: {class}\n  tasksMax: 1\n{more_spec}  config:\n{}",
        yaml_options("    ")
    )
}

const CLASS: &str = crate::debezium::config::CONNECTOR_CLASS;

/// [`PROPERTIES`] for Debezium Server, without the name, and then the lines in `more`.
fn server(more: &str) -> ConnectConfig {
    let source =
        String::from_iter(PROPERTIES.lines().skip(1).map(|line| format!("debezium.source.{line}\n")));
    parse_one("application.properties", &format!("quarkus.x=${{\ndebezium.sink.type=kafka\n{source}{more}"))
}

#[test]
fn yaml_gives_the_same_options_as_properties() {
    let expected = parse_one("a.properties", PROPERTIES);
    let connector = strimzi("shop", CLASS, "");
    let indented = connector.replace('\n', "\n  ");
    for text in [
        format!("connector.class: {CLASS}\n{}", yaml_options("")),
        format!("name: shop\nconfig:\n  connector.class: {CLASS}\n{}", yaml_options("  ")),
        format!("base: &base\n{}config:\n  <<: *base\n  connector.class: {CLASS}\n", yaml_options("  ")),
        format!(
            "---\n# nothing\n---\nkind: Secret\n---\n{connector}---\n{}",
            strimzi("sink", "a.Sink", "") + "    topics: [a]"
        ),
        format!("kind: List\nitems:\n- {indented}"),
    ] {
        assert_eq!(parse_one("shop.YML", &text), expected, "{text}");
        assert!(Form::Yaml.is_config(Some(&text)), "{text}");
    }
    let two = format!("{connector}---\n{}", strimzi("bank", CLASS, ""));
    assert_eq!(parse("a.yaml", &two).unwrap()[1]["name"], "bank");
    let compose = format!("command: |\n  curl -d '{{\n  \"connector.class\": \"{CLASS}\",\n");
    assert!(!Form::Yaml.is_config(Some(&compose)));
    assert!(!Form::Yaml.is_config(Some(&format!("connectors:\n- name: a\n  class: {CLASS}"))));
}

#[test]
fn a_strimzi_connector_inherits_from_its_own_cluster_and_must_be_running() {
    let cluster = |name: &str, codec: &str| {
        format!(
            "kind: KafkaConnect\nmetadata: {{name: {name}}}\nspec:\n  config:\n    group.id: g\n    \
             value.converter.schemas.enable: false\n    \
             producer.compression.type: {codec}\n---\n"
        )
    };
    let text =
        cluster("other", "zstd") + &cluster("main", "gzip") + &strimzi("shop", CLASS, "  state: running\n");
    let file = translate(&parse_one("a.yaml", &text), "", &environment(&defaults()), true);
    assert_eq!(file.problems, []);
    for line in
        ["payload_format = \"json\"", "key_format = \"json-with-schema\"", "\"compression.type\" = \"gzip\""]
    {
        assert!(file.text.contains(line), "{line} {}", file.text);
    }
    for (line, field) in [("  state: stopped\n", "spec.state"), ("  pause: yes\n", "spec.pause")] {
        assert!(problems(&parse_one("a.yaml", &strimzi("shop", CLASS, line)))[0].contains(field));
    }
}

#[test]
fn a_file_without_a_usable_config_says_what_to_do_and_quotes_no_secret() {
    let mut bomb = "a0: &a0 [hunter2, hunter2]\n".to_owned();
    for level in 1..40 {
        bomb += &format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1);
    }
    let long_aliases = format!("a: &a {}\nb: [{}]", "x".repeat(500_000), "*a, ".repeat(90));
    for (name, text, expected) in [
        ("a.yaml", "a: 1\npassword: \"hunter2", "at line 2"),
        ("a.yaml", "password: hunter2\npassword: hunter2", "set no key twice"),
        ("a.yaml", &bomb, "200,000 values"),
        ("a.yaml", &long_aliases, "8 MiB"),
        ("a.yaml", &"[".repeat(100_000), "64 levels"),
        ("a.yaml", "{{- if .Values.on }}\nkind: KafkaConnector\n{{- end }}", "helm template"),
        ("a.yaml", "kind: Template\nobjects: []", "oc process"),
        ("a.yaml", "", "has no KafkaConnector"),
        (
            "a.yaml",
            "kind: KafkaConnector\nspec: {config: {a.with.salt.hunter2: [hunter2]}}",
            "a list or an object for \"a\"",
        ),
        ("main.tf", "", "/connectors/NAME/config"),
        ("a.properties", "debezium.source.a=${debezium.source.a}", "refers to itself"),
        ("a.properties", "debezium.source.a=${hunter2", "without a }"),
    ] {
        let fault = parse(name, text).unwrap_err().to_string();
        assert!(fault.contains(expected) && !fault.contains("hunter2"), "{expected}: {fault}");
    }
}

#[test]
fn the_servers_expressions_profiles_and_variables_apply() {
    for (lines, key, expected) in [
        ("debezium.source.a=${DB_PASS}", "a", "${env:DB_PASS}"),
        ("debezium.source.a=${db.pass:x}", "a", "${env:DB_PASS}"),
        ("debezium.source.a=${UNSET}", "a", "${env:UNSET}"),
        ("debezium.source.a=<${UNSET:${ALSO_UNSET:h:1}}>", "a", "<h:1>"),
        ("debezium.source.a=${b}.${b}\nb=${UNSET:}x", "a", "x.x"),
        ("debezium.source.a=${file::/run/secret}", "a", "${file:/run/secret}"),
        ("debezium.transforms.o.to=$${routedByValue}.\\\\${x}", "transforms.o.to", "${routedByValue}.${x}"),
        ("%prod.debezium.source.a=p\ndebezium.source.a=x\n%dev.debezium.source.a=d", "a", "p"),
        ("", "column.mask.with.4.chars", "${env:DEBEZIUM_SOURCE_COLUMN_MASK_WITH_4_CHARS}"),
        ("", "database.dbname", "${env:DEBEZIUM_SOURCE_DATABASE_DBNAME}"),
        ("debezium.source.a=$$1.$2$", "a", "$1.$2$"),
        ("", "name", "shop"),
        ("debezium.format.schemas.enable=false", "header.converter.schemas.enable", "false"),
        ("debezium.format.x=all\ndebezium.format.key.x=key", "key.converter.x", "key"),
        ("debezium.format.value=avro", "value.converter", "io.confluent.connect.avro.AvroConverter"),
    ] {
        assert_eq!(server(lines)[key], expected, "{lines}");
    }
}

#[test]
fn a_problem_in_the_servers_file_has_the_name_that_the_file_uses() {
    let usual = "debezium.source.offset.storage.file.filename=offsets.dat\ndebezium.source.plugin.name=pgoutput\n\
        debezium.sink.kafka.producer.key.serializer=org.apache.kafka.common.serialization.StringSerializer";
    let connector = load(&server(usual), "shop", &environment(&defaults())).connector.unwrap();
    assert_eq!(connector.translation_warnings, [""; 0]);
    for line in [
        "debezium.sink.type=redis",
        "debezium.format.value=cloudevents",
        "debezium.source.database.user=${UNSET}",
        "debezium.source.table.include.list=(",
        "debezium.sink.kafka.producer.acks=0",
        "debezium.sink.kafka.producer.value.serializer=a.Own",
    ] {
        let found = problems(&server(line));
        let name = line.split_once('=').unwrap().0;
        assert!(found.len() == 1 && found[0].contains(&format!("\"{name}\"")), "{line}: {found:?}");
    }
}
