//! Tests that Debezium configs translate into the right connectors, or are refused with the right option.

use outfall_core::capture::{FlatDeletes, OldRows};
use outfall_core::event::TableName;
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

pub fn defaults() -> WorkerDefaults {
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
    let text = MINIMAL_CONFIG.to_owned() + &more.replace('~', "transforms.o.");
    let configs = Form::Properties.parse(&text, path, &Default::default()).unwrap();
    work(&configs[0], &Environment { variable: &variable, ..Environment::for_file(path, &defaults) })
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
        (
            "connector.plugin.version=3.7\n~type=ExtractNewRecordState\n~add.fields=op:a,table:a",
            "transforms.o.add.fields",
        ),
        ("snapshot.mode=custom", "snapshot.mode"),
        ("column.mask.with.4.chars=public.outbox.payload", "column.mask.with.4.chars"),
        ("column.truncate.to.4.chars=public.out.*", "column.truncate.to.4.chars"),
        ("transforms=\ncolumn.mask.whith.4.chars=a.b.c", "column.mask.whith.4.chars"),
        ("include.schema.comments=true", "include.schema.comments"),
        ("producer.override.partitioner.class=a.B", "producer.override.partitioner.class"),
        ("producer.override.acks=1", "producer.override.acks"),
        ("~route.topic.replacement=a.${other}", "transforms.o.route.topic.replacement"),
        ("~route.topic.replacement=a b", "transforms.o.route.topic.replacement"),
        ("~table.fields.additional.placement=a:b:c:d", "transforms.o.table.fields.additional.placement"),
        ("table.include.list=public.(", "table.include.list"),
        ("database.password=${secretsmanager:a/b:c}", "database.password"),
        ("~type=ExtractNewRecordState", "transforms.o.delete.tombstone.handling.mode"),
        (
            "~type=ExtractNewRecordState\n~drop.tombstones=false",
            "transforms.o.delete.tombstone.handling.mode",
        ),
        ("sanitize.field.names=true", "sanitize.field.names"),
        ("connector.plugin.version=2.0.1.Final\ncolumn.blacklist=a.b.c", "column.blacklist"),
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
    let unknown_to_java = connector("producer.override.auto.create.topics.enable=true");
    assert!(unknown_to_java.translation_warnings[0].contains("has no effect"));
    assert!(connector("slot.nmae=x").translation_warnings[0].contains("Did you mean \"slot.name\""));
}

#[test]
fn each_release_has_its_own_defaults_and_ignores_the_options_that_it_lacks() {
    let rewrite = "~delete.handling.mode=rewrite";
    let drop = "~delete.tombstone.handling.mode=drop";
    for (version, option, deletes, context_headers) in [
        ("1.9.7.Final", "", FlatDeletes::Dropped, 0),
        ("2.7.3.Final", "", FlatDeletes::Dropped, 0),
        ("3.1", "extended.headers.enabled=true", FlatDeletes::Dropped, 0),
        ("3.2", "", FlatDeletes::Null, 3),
        ("3.10", "", FlatDeletes::Null, 4),
        ("3.1", rewrite, FlatDeletes::Marked, 0),
        ("3.2", rewrite, FlatDeletes::Null, 3),
        ("2.4", &format!("{rewrite}\n{drop}"), FlatDeletes::Marked, 0),
        ("2.5", &format!("{rewrite}\n{drop}"), FlatDeletes::Dropped, 0),
        ("", drop, FlatDeletes::Dropped, 4),
        ("", "~delete.handling.mode=none", FlatDeletes::Null, 4),
    ] {
        let connector =
            connector(&format!("connector.plugin.version={version}\n~type=ExtractNewRecordState\n{option}"));
        let table = &connector.tables[0];
        let found = (table.flat.as_ref().unwrap().deletes, table.fixed_headers.len());
        assert_eq!(found, (deletes, context_headers), "{version} {option}");
    }
}

#[test]
fn a_stored_config_from_the_api_still_loads_without_a_release() {
    let loaded = with("~type=ExtractNewRecordState", |config, environment| {
        load(config, "shop", &Environment::for_api(environment.defaults))
    });
    assert_eq!(loaded.problems, []);
    assert!(loaded.connector.unwrap().translation_warnings[0].contains("--debezium-version"));
}

#[test]
fn the_compression_is_the_configs_or_else_the_workers_or_else_none() {
    for (line, of_worker, expected) in [
        ("", None, "none"),
        ("", Some("gzip"), "gzip"),
        ("producer.override.compression.type=zstd", Some("gzip"), "zstd"),
    ] {
        let defaults = WorkerDefaults { connect_compression: of_worker.map(String::from), ..defaults() };
        let loaded =
            with(line, |config, _| load(config, "shop", &Environment::for_file("".as_ref(), &defaults)));
        assert_eq!(loaded.connector.unwrap().kafka.properties["compression.type"].initial(), expected);
    }
}

#[test]
fn a_masks_salt_stays_out_of_a_plan_and_of_the_api() {
    let more = "transforms=\ncolumn.mask.hash.v2.sha256.with.salt.hunter2=public.outbox.payload";
    let plan = with(more, |config, environment| translate(config, "", environment, true).text);
    assert!(plan.contains(r#"hash_v2 = "sha-256", salt = "${env:MASK_SALT_1}""#), "{plan}");
    let connector = connector(more);
    assert!(!format!("{plan} {:?} {:?}", connector.masked_options, connector.tables).contains("hunter2"));
}

#[test]
fn only_the_listed_tables_get_a_snapshot() {
    for tables in ["a.listed,a.other", "a[.].*"] {
        let more = format!(
            "transforms=\ntable.include.list={tables}\nsnapshot.include.collection.list=b.c,a.LIST.*"
        );
        let connector = connector(&more);
        for (name, expected) in [("listed", OldRows::PublishAtFirstStart), ("other", OldRows::Leave)] {
            let source =
                connector.table_source(&TableName { schema: "a".into(), name: name.into() }).unwrap();
            assert_eq!(connector.source(source).old_rows(), expected, "{tables} {name}");
        }
    }
}

#[test]
fn the_signal_table_is_not_captured() {
    let connector =
        connector("table.include.list=public.outbox,dbz.signal\nsignal.data.collection=dbz.signal");
    assert_eq!(connector.outboxes.len(), 1);
}

#[test]
fn a_signal_table_with_its_database_in_its_name_only_warns() {
    let connector = connector("transforms=\nsignal.data.collection=shop.dbz.signal");
    assert_eq!(connector.tables.len(), 1);
    assert!(connector.translation_warnings.iter().any(|warning| warning.contains("without the database")));
}

#[test]
fn a_snapshot_override_orders_an_outboxs_backfill() {
    let key = "snapshot.select.statement.overrides";
    for (end, order, warnings) in [
        ("", "ctid", 0),
        ("ORDER BY id", "id", 0),
        ("WHERE id > 5 order by outbox.made ASC, id;", "made", 1),
        ("ORDER BY id DESC", "ctid", 1),
    ] {
        let connector =
            connector(&format!("{key}=public.outbox\n{key}.public.outbox=SELECT * FROM outbox {end}"));
        let column = connector.outboxes[0].backfill_order.as_ref().unwrap();
        assert_eq!((&*column.text, connector.translation_warnings.len()), (order, warnings), "{end}");
    }
}

#[test]
fn a_waiver_takes_out_one_refused_option_but_never_one_that_hides_data() {
    let more = "transforms=own,o\ntransforms.own.type=a.Own\ntransforms.own.x=1\nconverters=c\n\
        column.mask.hash.SHA-256.with.salt.hunter2=.*\nproducer.override.acks=1";
    with(more, |config, environment| {
        let refusals = waivers::examine(config, "shop", environment).refusals;
        let found = Vec::from_iter(refusals.iter().map(|refusal| (&*refusal.name, refusal.can_be_waived)));
        let mask = "column.mask.hash.SHA-256";
        assert_eq!(
            found,
            [
                ("transforms.own.type", true),
                (mask, false),
                ("converters", true),
                ("producer.override.acks", true)
            ]
        );
        let mut config = config.clone();
        for (name, why) in [(mask, "cannot safely"), ("slot.name", "not a refused option")] {
            assert!(waivers::waive(&mut config, &[name.into()], &refusals).unwrap_err().cause.contains(why));
        }
        waivers::waive(&mut config, &["transforms.own.type".into()], &refusals).unwrap();
        assert_eq!(config["transforms"], "o");
        assert_eq!(waivers::examine(&config, "shop", environment).refusals.len(), 3);
    });
}

#[test]
fn a_missing_variable_refuses_a_plan_unless_the_file_keeps_the_reference() {
    for (key, value, is_refused) in [
        ("database.password", "${env:UNSET}", false),
        ("database.password", "a${env:UNSET}", true),
        ("database.port", "${env:UNSET}", true),
        ("table.exclude.list", "${env:UNSET}", true),
        ("snapshot.include.collection.list", "${env:UNSET}", true),
    ] {
        let refusals = with(&format!("{key}={value}"), |config, environment| {
            let environment =
                Environment { allows_missing_secrets: true, folder: Default::default(), ..*environment };
            waivers::examine(config, "shop", &environment).refusals
        });
        let found = Vec::from_iter(refusals.iter().map(|refusal| (&*refusal.key, refusal.can_be_waived)));
        assert_eq!(found, Vec::from_iter(is_refused.then_some((key, false))), "{key}={value}");
    }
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
