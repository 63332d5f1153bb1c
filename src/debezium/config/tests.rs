//! Tests that Debezium configs translate into the right connectors, or are refused with the right option.

use proptest::prelude::*;

use super::*;
use crate::config::defaults::DEFAULT_UNAVAILABLE_PLACEHOLDER;
use crate::config::{Connector, Environment, Loaded, WorkerDefaults, WorkerFlags, WorkerSettings};
use crate::kafka::Delivery;

const MINIMAL_CONFIG: &str = "connector.class=io.debezium.connector.postgresql.PostgresConnector
database.hostname=db
database.user=outfall
database.dbname=shop
topic.prefix=shop
plugin.name=pgoutput
key.converter=org.apache.kafka.connect.storage.StringConverter
value.converter=StringConverter
table.include.list=public.outbox
transforms=o
transforms.o.type=io.debezium.transforms.outbox.EventRouter
";

fn defaults() -> WorkerDefaults {
    let flags =
        WorkerFlags { values: vec![("brokers", Some("kafka:9092".into()))], ..WorkerFlags::default() };
    WorkerSettings::load(&flags, |_| None).unwrap().defaults().unwrap()
}

/// Calls `work` with the minimal config and the lines in `more`, in which `~` stands for the router's prefix.
pub fn with<T>(more: &str, work: impl FnOnce(&ConnectConfig, &Environment<'_>) -> T) -> T {
    let path = "shop.properties".as_ref();
    let defaults = defaults();
    let variable = |name: &str| match name {
        "SECRET" => Some("hunter2 '\\${x}".to_owned()),
        "LOGIN" => Some("me:hunter2".to_owned()),
        _ => None,
    };
    let config = parse(&(MINIMAL_CONFIG.to_owned() + &more.replace('~', "transforms.o.")), path).unwrap();
    work(&config, &Environment { variable: &variable, ..Environment::for_file(path, &defaults) })
}

pub fn loaded(more: &str) -> Loaded {
    with(more, |config, environment| load(config, "shop", environment))
}

pub fn connector(more: &str) -> Connector {
    let loaded = loaded(more);
    assert_eq!(loaded.problems, [], "{more}");
    loaded.connector.unwrap()
}

#[test]
fn debeziums_defaults_hold() {
    let connector = connector("");
    assert_eq!(connector.name, "shop");
    assert_eq!(connector.postgres.slot, "debezium");
    assert_eq!(connector.postgres.publication, "dbz_publication");
    assert_eq!(connector.kafka.delivery, Delivery::AtLeastOnce);
    assert!(connector.postgres.adopts_slot);
    assert_eq!(connector.translation_warnings, [""; 0]);
    assert_eq!(
        options::default_value("unavailable.value.placeholder"),
        Some(DEFAULT_UNAVAILABLE_PLACEHOLDER)
    );
    assert_eq!(connector.outboxes[0].topic.to_string(), "outbox.event.{aggregatetype}");
}

#[test]
fn the_spellings_of_older_releases_mean_the_same() {
    let old = "topic.prefix=\ndatabase.server.name=shop\ntable.include.list=\ntable.whitelist=public.outbox\nsnapshot.mode=never\n\
        ~debezium.op.invalid.behavior=fatal\n~table.fields.additional.error.on.missing=false\n~table.field.event.payload.id=k\n\
        value.converter=io.debezium.converters.ByteBufferConverter";
    let new = "snapshot.mode=NO_DATA\n~table.op.invalid.behavior=fatal\n~table.field.additional.missing=ignore\n~table.field.event.key=k\n\
        extended.headers.enabled=false\nvalue.converter=io.debezium.converters.BinaryDataConverter";
    let text = |more| with(more, |config, environment| translate(config, "", environment, false).text);
    assert_eq!(text(old), text(new));
    assert_eq!(connector(old).translation_warnings, [""; 0]);
}

#[test]
fn what_would_change_the_records_is_refused_by_name() {
    for (line, option) in [
        ("value.converter=io.confluent.connect.protobuf.ProtobufConverter", "value.converter"),
        ("value.converter=org.example.JsonConverter", "value.converter"),
        (
            "value.converter=JsonConverter\nvalue.converter.decimal.format=NUMERIC",
            "value.converter.decimal.format",
        ),
        ("transforms=o,f\ntransforms.f.type=io.debezium.transforms.Filter", "transforms.f.type"),
        ("~type=ExtractNewRecordState\n~add.fields=op:a,table:a", "transforms.o.add.fields"),
        ("snapshot.mode=always", "snapshot.mode"),
        ("column.mask.with.4.chars=public.outbox.payload", "column.mask.with.4.chars"),
        ("provide.transaction.metadata=true", "provide.transaction.metadata"),
        ("producer.override.partitioner.class=a.B", "producer.override.partitioner.class"),
        ("producer.override.acks=1", "producer.override.acks"),
        ("~route.topic.replacement=a.${other}", "transforms.o.route.topic.regex"),
        ("~route.topic.replacement=a b", "transforms.o.route.topic.replacement"),
        ("~table.fields.additional.placement=a:b:c:d", "transforms.o.table.fields.additional.placement"),
        ("table.include.list=public.(", "table.include.list"),
        ("database.password=${secrets:a/b:c}", "database.password"),
        ("database.password=${env:UNSET}", "database.password"),
        ("connector.class=io.debezium.connector.mysql.MySqlConnector", "connector.class"),
    ] {
        let loaded = loaded(line);
        assert_eq!(loaded.problem_options, [option], "{:?}", loaded.problems);
        assert!(loaded.problems[0].cause.contains(option), "{}", loaded.problems[0]);
    }
    assert_eq!(
        connector("provide.transaction.metadata=FALSE\nmax.batch.size=1").translation_warnings,
        [""; 0]
    );
    assert!(connector("slot.nmae=x").translation_warnings[0].contains("Did you mean \"slot.name\""));
}

#[test]
fn secrets_arrive_whole_and_stay_out_of_a_plan() {
    let jaas = "producer.override.security.protocol=SASL_SSL\nproducer.override.sasl.mechanism=PLAIN\nproducer.override.sasl.jaas.config=a.B required";
    for (written, expected) in [
        ("${env:SECRET}", "hunter2 '\\${x}"),
        ("a$${env:SECRET}", "a$hunter2 '\\${x}"),
        ("hunter2'${x} sslmode=disable", "hunter2'${x} sslmode=disable"),
    ] {
        let more =
            format!("database.password={written}\n{jaas} username=\"u\" password=\"hunter2 \\\\\" x\";");
        let connector = connector(&more);
        assert_eq!(connector.postgres.conninfo.password.unwrap().expose(), expected);
        assert_eq!(connector.kafka.properties["sasl.password"].initial(), "hunter2 \" x");
        let plan = with(&more, |config, environment| translate(config, "", environment, true).text);
        assert!(!format!("{plan} {:?}", connector.masked_options).contains("hunter2"), "{plan}");
    }
}

#[test]
fn a_heartbeat_table_is_not_captured_but_an_outbox_that_the_heartbeat_writes_to_is() {
    for (query, expected) in [
        ("INSERT INTO public.\"my_heartbeat\"(at) VALUES (now())", &["outbox"][..]),
        ("update my_heartbeat set at = now()", &["outbox"]),
        ("INSERT INTO public.outbox (type) VALUES ('heartbeat')", &["outbox", "my_heartbeat"]),
    ] {
        let more = format!(
            "table.include.list=public.outbox, public\\\\.my_heartbeat\nheartbeat.action.query={query}"
        );
        assert_eq!(
            Vec::from_iter(connector(&more).outboxes.iter().map(|outbox| &*outbox.target.table.text)),
            expected
        );
    }
}

#[test]
fn the_manual_gives_every_option_its_verdict_and_its_note() {
    let page = include_str!("../../../docs/debezium-options.md");
    for group in options::GROUPS {
        let verdict = match group.treatment {
            options::Treatment::Same => "| same |",
            options::Treatment::Refused => "| refused |",
            _ => "| different |",
        };
        for (name, _) in group.options() {
            assert!(
                page.lines().any(|line| line.contains(&format!("`{name}`")) && line.contains(verdict)),
                "{name}"
            );
        }
        // The note of a refused option is the fix in a fault, which the manual words as a description.
        if group.treatment != options::Treatment::Refused {
            assert!(page.contains(group.note), "{}", group.note);
        }
    }
}

proptest! {
    #![proptest_config(proptest::test_runner::Config { cases: 300, ..outfall_core::testing::seeded() })]

    #[test]
    fn no_value_escapes_its_setting(
        key in prop::sample::select(&[
            "name",
            "database.user",
            "database.password",
            "slot.name",
            "topic.prefix",
            "table.include.list",
            "transforms.o.route.by.field",
            "transforms.o.route.topic.replacement",
            "transforms.o.table.fields.additional.placement",
            "topic.creation.default.x",
        ][..]),
        value in "(\"|'|\\\\|\n|\\$|\\{|\\}|:header:|,|\\[\\[outbox\\]\\]|=|a|é|\\x7f|\\x00|\\$\\{env:SECRET\\}){1,8}",
    ) {
        let loaded = with("", |config, environment| {
            let mut config = config.clone();
            config.insert(key.into(), value);
            load(&config, "shop", environment)
        });
        prop_assert!(loaded.problems.iter().all(|fault| !fault.cause.contains("not TOML")), "{:?}", loaded.problems);
        prop_assert!(loaded.connector.is_none_or(|connector| connector.postgres.conninfo.database == "shop"));
    }
}
