//! Tests that each option of a converter with a registry is translated, or refused by name.

use outfall_core::secret::Secret;

use super::super::tests::{connector, loaded, with};
use super::super::{load, translate};
use crate::config::{Environment, Loaded, WorkerDefaults};

/// In these configs, `%` stands for the prefix of the value converter's options.
const CONFLUENT: &str =
    "value.converter=io.confluent.connect.avro.AvroConverter\n%schema.registry.url=https://a:1/, https://b:2";
const JSON_SCHEMA: &str =
    "value.converter=io.confluent.connect.json.JsonSchemaConverter\n%schema.registry.url=http://a:1";
const APICURIO_2: &str = "value.converter=io.apicurio.registry.utils.converter.AvroConverter\n\
    %apicurio.registry.url=http://a:1/apis/registry/v2\n%apicurio.registry.auto-register=true";
const APICURIO_3: &str = "value.converter=io.apicurio.registry.utils.converter.AvroConverter\n\
    %apicurio.registry.url=http://a:1/apis/registry/v3/";
const USER_INFO: &str = "%basic.auth.credentials.source=USER_INFO\n%basic.auth.user.info=";
const TABLE: &str = "transforms=\n";

fn lines(converter: &str, more: &str) -> String {
    format!("{converter}\n{more}").replace("\n%", "\nvalue.converter.")
}

fn plan(lines: &str) -> String {
    with(lines, |config, environment| translate(config, "", environment, true).text)
}

#[test]
fn each_option_becomes_its_key() {
    let strategy = "io.confluent.kafka.serializers.subject.TopicRecordNameStrategy";
    let both = format!(
        "{TABLE}schema.name.adjustment.mode=avro_unicode\nfield.name.adjustment.mode=AVRO\n%scrub.invalid.names=true"
    );
    for (converter, more, expected) in [
        (CONFLUENT, "", "[registry]\nurl = [\"https://a:1\", \"https://b:2\"]\n\n"),
        (JSON_SCHEMA, "%decimal.format=base64", "payload_format = \"json-schema\""),
        (CONFLUENT, "%auto.register.schemas=false", "register = false"),
        (
            CONFLUENT,
            "%use.latest.version=true\n%enhanced.avro.schema.support=true",
            "payload_format = \"avro\"",
        ),
        (CONFLUENT, &format!("%value.subject.name.strategy={strategy}"), "\nsubject = \"topic-record\""),
        (CONFLUENT, &format!("%key.subject.name.strategy={strategy}"), "header_format = \"string\"\nfixed"),
        (CONFLUENT, "%connect.meta.data=false", "\nconnect_properties = false"),
        (
            CONFLUENT,
            "%schema.registry.ssl.truststore.location=/ca\n%schema.registry.ssl.truststore.type=PEM",
            "ca = \"/ca\"",
        ),
        (
            CONFLUENT,
            "%ssl.keystore.location=/me\n%ssl.keystore.type=pem",
            "certificate = \"/me\"\nkey = \"/me\"",
        ),
        (CONFLUENT, "%bearer.auth.token=${env:SECRET}", "token = \"${env:SECRET}\""),
        (CONFLUENT, &format!("{USER_INFO}${{env:LOGIN}}"), "login = \"${env:LOGIN}\""),
        (CONFLUENT, &format!("{USER_INFO}me:${{env:SECRET}}"), "login = \"me:${env:SECRET}\""),
        (CONFLUENT, "%schema.registry.url=http://a:1,", "url = [\"http://a:1\"]"),
        (CONFLUENT, "%schema.registry.ssl.protocol=TLSv1.3", "[registry]"),
        (CONFLUENT, "%bearer.auth.logical.cluster=c", "headers = { target-sr-cluster = "),
        (CONFLUENT, &both, "schema_names = \"avro-unicode\"\nfield_names = \"avro\""),
        (
            CONFLUENT,
            "transforms=\ntopic.prefix=\ndatabase.server.name=a-b",
            "schema_names = \"avro\"\nfield_names = \"avro\"",
        ),
        (
            "",
            "transforms=\nconnector.plugin.version=2.1\nsanitize.field.names=true",
            "field_names = \"avro\"",
        ),
        (
            APICURIO_2,
            "",
            "url = \"http://a:1/apis/ccompat\"\nids = \"apicurio-global\"\nid_place = \"header\"\n\n",
        ),
        (APICURIO_2, "%apicurio.registry.as-confluent=true", "id_place = \"header\""),
        (
            APICURIO_2,
            "%apicurio.registry.headers.enabled=false\n%apicurio.registry.find-latest=true",
            "id_place = \"long-prefix\"",
        ),
        (APICURIO_3, "", "ids = \"apicurio-content\"\nid_place = \"prefix\"\nregister = false"),
        (
            APICURIO_3,
            "%apicurio.registry.id-handler=io.apicurio.registry.serde.Legacy8ByteIdHandler",
            "\"long-prefix\"",
        ),
    ] {
        let lines = lines(converter, more);
        assert!(plan(&lines).contains(expected), "{more}: {}", plan(&lines));
        assert!(
            connector(&lines).translation_warnings.iter().all(|it| !it.contains("known option")),
            "{more}"
        );
    }
    let delegate = CONFLUENT
        .replace("converter=", "converter.delegate.converter.type=")
        .replace('%', "%delegate.converter.type.");
    assert!(plan(&lines("value.converter=BinaryDataConverter", &delegate)).contains("\"bytes-or-avro\""));
}

#[test]
fn an_option_that_would_give_other_bytes_is_refused_by_name() {
    let other_key = CONFLUENT.replace("value.", "key.").replace('%', "key.converter.").replace("a:1", "c:3");
    // The last line of each has the option at fault.
    for (converter, more) in [
        (CONFLUENT, "%schema.registry.url="),
        (CONFLUENT, "%schema.registry.url=me:pw@a:1"),
        (CONFLUENT, &format!("{USER_INFO}${{env:SECRET}}")),
        (APICURIO_2, "%apicurio.registry.url=http://a:1/apis/registry/v2,http://b:1/apis/registry/v2"),
        (APICURIO_2, "%apicurio.auth.password=pw\n%apicurio.auth.username="),
        (CONFLUENT, "%schema.registry.url=mock://test"),
        (CONFLUENT, &format!("{other_key}\n%schema.registry.url=https://a:1")),
        (CONFLUENT, "%auto.register.schemas=false\n%use.latest.version=true"),
        (CONFLUENT, "%auto.register.schemas=false\n%use.schema.id=7"),
        (CONFLUENT, "%value.subject.name.strategy=org.example.Mine"),
        (
            CONFLUENT,
            "%value.schema.id.serializer=io.confluent.kafka.serializers.schema.id.HeaderSchemaIdSerializer",
        ),
        (CONFLUENT, "%context.name.strategy=org.example.Mine"),
        (CONFLUENT, "%scrub.invalid.names=true"),
        (CONFLUENT, "%rule.executors._default_.param.secret=x"),
        (CONFLUENT, "%basic.auth.credentials.source=SASL_INHERIT"),
        (CONFLUENT, "%basic.auth.credentials.source=USER_INFO\n%basic.auth.user.info=me"),
        (CONFLUENT, "%bearer.auth.credentials.source=OAUTHBEARER"),
        (CONFLUENT, "%schema.registry.ssl.truststore.location=/trust.jks"),
        (CONFLUENT, "header.converter=io.confluent.connect.avro.AvroConverter"),
        (JSON_SCHEMA, "%decimal.format=NUMERIC"),
        (JSON_SCHEMA, "%object.additional.properties=false"),
        (APICURIO_2, "%apicurio.registry.url=http://a:1/api"),
        (
            APICURIO_2,
            "%apicurio.registry.artifact-resolver-strategy=io.apicurio.registry.serde.avro.strategy.RecordIdStrategy",
        ),
        (APICURIO_2, "%apicurio.registry.artifact.group-id=shop"),
        (APICURIO_2, "%apicurio.registry.avro.encoding=JSON"),
        (APICURIO_2, "%apicurio.registry.headers.value.globalId.name=id"),
        (APICURIO_2, "%apicurio.auth.client.id=me"),
        (APICURIO_3, "%apicurio.registry.find-latest=true"),
    ] {
        let lines = lines(converter, more);
        let (option, _) = lines.lines().last().unwrap().split_once('=').unwrap();
        let loaded = loaded(&lines);
        assert_eq!(loaded.problem_options, [option], "{:?}", loaded.problems);
    }
    for (more, warning) in [
        ("%auto.registre.schemas=false", "not a known option"),
        ("%basic.auth.userinfo=me:pw", "not a known option"),
        ("%ssl.trustore.location=/ca", "not a known option"),
        ("%basic.auth.user.info=me:pw", "is not USER_INFO"),
    ] {
        let warnings = connector(&lines(CONFLUENT, more)).translation_warnings;
        assert!(warnings[0].contains(warning), "{warnings:?}");
    }
}

#[test]
fn a_registrys_secret_arrives_whole_and_is_shown_nowhere() {
    for (converter, more) in [
        (CONFLUENT, "%schema.registry.url=https://me:hunter2%3A%24@a:1"),
        (
            CONFLUENT,
            "%basic.auth.credentials.source=USER_INFO\n%schema.registry.basic.auth.user.info=me:hunter2:$",
        ),
        (CONFLUENT, "%bearer.auth.credentials.source=STATIC_TOKEN\n%bearer.auth.token=hunter2:$"),
        (CONFLUENT, "%request.header.Authorization=hunter2:$"),
        (APICURIO_2, "%apicurio.auth.username=me\n%apicurio.auth.password=hunter2:$"),
        (APICURIO_3, "%apicurio.registry.request.headers.X-Key=hunter2:$"),
    ] {
        let lines = lines(converter, more);
        let connector = connector(&lines);
        assert!(connector.registry.unwrap().mentions("hunter2:$"), "{more}");
        let shown =
            format!("{} {:?} {:?}", plan(&lines), connector.masked_options, connector.translation_warnings);
        assert!(!shown.contains("hunter2"), "{shown}");
    }
}

fn load_under_worker(worker: &str, config_lines: &str) -> Loaded {
    let options = worker.lines().map(|line| line.split_once('=').unwrap());
    let converter_options =
        options.map(|(key, value)| (key.to_owned(), Secret::new(value.to_owned()))).collect();
    with(config_lines, |config, environment| {
        let defaults = WorkerDefaults { converter_options, ..environment.defaults.clone() };
        load(config, "shop", &Environment::for_file("shop.properties".as_ref(), &defaults))
    })
}

#[test]
fn a_refusal_says_what_the_workers_properties_have_to_do_with_it() {
    let worker = lines(JSON_SCHEMA, "%decimal.format=NUMERIC");
    let inherited = load_under_worker(&worker, "value.converter=").problems;
    assert!(inherited[0].cause.contains("(as in --connect-properties)"), "{inherited:?}");
    let named = load_under_worker(&worker, JSON_SCHEMA.lines().next().unwrap()).problems;
    assert!(named[0].fix.contains("inherits none"), "{named:?}");
}

#[test]
fn an_inherited_converter_has_only_the_workers_options() {
    let worker = lines(CONFLUENT, "%bearer.auth.token=hunter2");
    let loaded =
        load_under_worker(&worker, "value.converter=\nvalue.converter.schema.registry.url=https://elsewhere");
    let connector = loaded.connector.unwrap();
    assert_eq!(connector.registry.unwrap().urls, ["https://a:1", "https://b:2"]);
    assert!(connector.translation_warnings[0].contains("have no effect"));
    assert!(!format!("{:?}", connector.masked_options).contains("hunter2"));
}
