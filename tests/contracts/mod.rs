//! Contracts, tested against a real schema registry.
//!
//! Third-party programs in `tests/peers` check what Outfall writes: Confluent's deserializers, Apache's
//! compatibility checker for Avro, and the AsyncAPI parser.

mod changed_files;
mod manual_rename;
mod payloads;
mod rename;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use openssl::ssl::{SslAcceptor, SslFiletype, SslMethod, SslStream, SslVerifyMode};
use serde_json::{Value, json};

use crate::rig::*;

const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/contracts");
/// A payload that matches the sample schemas. Some of its numbers would lose digits as floating point.
const PAYLOAD: &str = r#"{"serial": 9007199254740993, "sum": {"amount": "-1234567890123456789012.05"}, "at": "2026-01-31T13:00:00.000001+01:00",
    "way": "CASH", "rates": [0.1, -2.5], "tags": {"é": "", "b": "2", "c": "3"}, "proof": "AP8="}"#;

/// Returns a connector with one contract on the topic `account`. The test must write its schema to
/// `event.avsc`. `settings` are further lines for the contract.
fn with_contract(settings: &str) -> Rig {
    let mut rig = Rig::new();
    rig.kafka.create_topic(&rig.topic("account"), 1, &[]);
    rig.file.extra_sections = format!(
        "[registry]\nurl = '{}'\n[[contract]]\ntopic = '{}'\nschema = 'event.avsc'\n{settings}",
        Registry::shared().url(),
        rig.topic("account")
    );
    rig
}

/// Returns the schema of an Avro record named `Event`.
fn avro(fields: Value) -> String {
    json!({ "type": "record", "name": "Event", "fields": fields }).to_string()
}

/// Returns a field of type `long` that has no default.
fn long_field(name: &str) -> Value {
    json!({ "name": name, "type": "long" })
}

fn long_field_with_default(name: &str, default: i64) -> Value {
    json!({ "name": name, "type": "long", "default": default })
}

/// Runs `outfall contracts WORDS` on the connector's file.
fn contracts(rig: &Rig, words: &str) -> Finished {
    Bridge::spawn(rig.outfall().arg("contracts").args(words.split(' ')).arg(rig.connector_path())).finish()
}

/// Writes a declaration into the folder `readers`.
fn declare_reader(rig: &Rig, service: &str, keys: &str) {
    std::fs::create_dir_all(rig.folder.join("readers")).unwrap();
    rig.write_file(&format!("readers/{service}.toml"), format!("service = '{service}'\n{keys}"));
}

fn emit(rig: &Rig, kind: &str, payload: &str) {
    rig.pg.execute(&format!("INSERT INTO outbox (aggregatetype, payload) VALUES ('{kind}', '{payload}')"));
}

/// Returns a connector with one topic and one contract each for Avro, JSON Schema and Protobuf.
fn in_three_formats() -> Rig {
    let mut rig = Rig::new();
    rig.file.extra_sections = format!("[registry]\nurl = '{}'\n", Registry::shared().url());
    for (format, settings) in [
        ("avsc", ""),
        ("json", "type = 'Moved'"),
        ("proto", "message = 'Withdrawn'\nsubject = 'topic-record'"),
    ] {
        let topic = rig.topic(format);
        rig.kafka.create_topic(&topic, 1, &[]);
        rig.file.extra_sections += &format!(
            "[[contract]]\ntopic = '{topic}'\nschema = '{SAMPLES}/withdrawn.{format}'\nreaders = '{SAMPLES}/readers'\n{settings}\n"
        );
    }
    rig
}

/// Starts a consumer that prints each value of the topic, as Confluent's deserializers read it.
/// `schema` is the path of the contract's schema.
fn spawn_reader(rig: &Rig, topic: &str, schema: &str) -> Bridge {
    let mut reader = peer("read.py");
    reader.args([&rig.kafka.brokers(), &Registry::shared().url(), topic, schema]);
    Bridge::spawn(&mut reader)
}

#[test]
fn confluents_deserializers_read_equal_values_in_all_three_formats() {
    let rig = in_three_formats();
    let registry = Registry::shared();
    rig.catch_up();
    for format in ["avsc", "json", "proto"] {
        emit(&rig, format, PAYLOAD);
    }
    rig.catch_up();
    for (format, subject) in [("avsc", "value"), ("json", "Withdrawn"), ("proto", "bank.Withdrawn")] {
        let topic = rig.topic(format);
        let entry = registry.try_get(&format!("/subjects/{topic}-{subject}/versions/1")).unwrap();
        let schema_id = entry["id"].as_u64().unwrap() as u32;
        // A value starts with a magic byte and the four bytes of its schema's id.
        let value = rig.kafka.records(&topic).remove(0).value.unwrap();
        assert_eq!(value[1..5], schema_id.to_be_bytes());

        let mut expected: Value = serde_json::from_str(PAYLOAD).unwrap();
        if format != "json" {
            // The binary formats have types for timestamps and bytes, which the reader prints in its own way.
            expected["at"] = json!("2026-01-31 12:00:00.000001+00:00");
            expected["proof"] = json!("00ff");
        }
        if format == "avsc" {
            expected["fee"] = Value::Null;
        }
        let mut reader = spawn_reader(&rig, &topic, &format!("{SAMPLES}/withdrawn.{format}"));
        wait_for("a value", || reader.stdout().ends_with('\n') || reader.has_exited());
        assert_eq!(serde_json::from_str::<Value>(&reader.stdout()).ok(), Some(expected), "{format}");
    }

    // Outfall's own commands decode all three formats too.
    let shown = rig.command("tail", &["--from-beginning", "--until-end"]).succeeds().stdout;
    for words in ["9007199254740993", "-1234567890123456789012.05", "  schema="] {
        assert_eq!(shown.matches(words).count(), 3, "{shown}");
    }
    assert_eq!(rig.command("verify", &["--json"]).succeeds().json()["counts"]["verified"], 3);
    // As floating point, the new number would equal the published one.
    rig.pg.execute("UPDATE outbox SET payload = payload || '{\"serial\": 9007199254740992}'");
    assert_eq!(rig.command("verify", &["--json"]).exits(1).json()["counts"]["altered"], 3);
    contracts(&rig, "check").succeeds().says(&["version 1", "tried on 1 recent row"]);
}

#[test]
fn the_asyncapi_parser_accepts_the_document() {
    let mut rig = in_three_formats();
    // The command needs no database, so it must not even resolve this URL.
    rig.file.url = "postgres://u:${env:UNSET}@db/shop".into();
    let printed = contracts(&rig, "asyncapi").succeeds();
    let parse =
        |text: &str| Bridge::spawn(peer("asyncapi.js").arg(rig.write_file("asyncapi.json", text))).finish();
    let topics = ["avsc", "json", "proto", "{aggregatetype}"].map(|kind| rig.topic(kind));
    parse(&printed.stdout).succeeds().says(&topics.each_ref().map(|topic| &**topic));
    // The parser does reject an invalid document.
    parse(&printed.stdout.replace("\"send\"", "\"shout\"")).exits(1);
    let document = printed.json();
    let message = format!("/channels/{}/messages/event", topics[0]);
    let in_message = |path: &str| document.pointer(&format!("{message}{path}")).unwrap().clone();
    assert_eq!(
        in_message("/x-readers"),
        json!([{ "service": "ledger", "owner": "accounting", "reads": ["/serial", "/sum/amount"] }])
    );
    assert_eq!(in_message("/payload/schema/fields/1/type/name"), "Money");
    contracts(&rig, "readers --field sum")
        .succeeds()
        .says(&["\"ledger\" (owner \"accounting\")", "3 readers"]);
    assert_eq!(contracts(&rig, "readers --field /way --json").succeeds().json(), json!([]));
}

#[test]
fn each_level_has_a_change_that_the_registry_accepts_and_one_that_it_refuses() {
    let mut rig = with_contract("");
    let registry = Registry::shared();
    let tail = rig.file.extra_sections.clone();
    // Every schema has the field `a`. Some also have the field `b`, with or without a default.
    let field_a = |kind: &str| json!({ "name": "a", "type": kind });
    let only_long = avro(json!([field_a("long")]));
    let only_int = avro(json!([field_a("int")]));
    let only_double = avro(json!([field_a("double")]));
    let only_string = avro(json!([field_a("string")]));
    let optional_b = avro(json!([field_a("long"), long_field_with_default("b", 0)]));
    let required_b = avro(json!([field_a("long"), long_field("b")]));
    let int_and_optional_b = avro(json!([field_a("int"), long_field_with_default("b", 0)]));
    // Each case is a level, the schemas that it accepts one after another, and a schema that it then refuses.
    for (level, accepted, refused) in [
        ("NONE", vec![&only_long, &only_string], None),
        ("BACKWARD", vec![&only_int, &only_long, &optional_b, &required_b], Some(&int_and_optional_b)),
        ("FORWARD", vec![&required_b, &optional_b, &only_long, &only_int], Some(&only_double)),
        ("FULL", vec![&only_long, &optional_b, &required_b], Some(&int_and_optional_b)),
        ("BACKWARD_TRANSITIVE", vec![&only_long, &optional_b], Some(&required_b)),
        ("FORWARD_TRANSITIVE", vec![&required_b, &optional_b], Some(&only_long)),
        ("FULL_TRANSITIVE", vec![&only_long, &optional_b], Some(&required_b)),
    ] {
        let subject = format!("{}-{level}", rig.name);
        rig.file.extra_sections =
            format!("{tail}subject_name = '{subject}'\ncompatibility = '{}'", level.to_lowercase());
        for schema in &accepted {
            rig.write_file("event.avsc", schema);
            contracts(&rig, "register").succeeds();
        }
        if let Some(schema) = refused {
            rig.write_file("event.avsc", schema);
            for command in ["check --rows 0", "register"] {
                contracts(&rig, command).exits(1).says(&[&format!("the registry finds it not {level}")]);
            }
        }
        assert_eq!(registry.version_count(&subject), accepted.len(), "{level}");
    }
}

#[test]
fn a_schema_that_the_registry_refuses_only_at_registration_stops_the_connector() {
    let mut rig = with_contract("");
    rig.file.extra_sections = rig.file.extra_sections.replace("event.avsc", "event.proto");
    let write_schema = |rig: &Rig, more_fields: &str| {
        rig.write_file(
            "event.proto",
            format!("syntax = 'proto3'; message Event {{ int64 a = 1; {more_fields} }}").replace('\'', "\""),
        )
    };
    write_schema(&rig, "");
    rig.catch_up();
    // The registry cannot test a schema against a level that the subject does not have yet, so only the
    // registration fails. Apicurio treats a new field as incompatible, although Protobuf allows it.
    write_schema(&rig, "int64 b = 2;");
    rig.file.extra_sections += "compatibility = 'FORWARD'";
    emit(&rig, "account", r#"{"a": 1}"#);
    rig.stops_with("contract", &["status 409", "breaks the subject's compatibility level"]);
    assert_eq!(rig.records().len(), 0);
    assert_eq!(Registry::shared().version_count(&format!("{}-value", rig.topic("account"))), 1);
}

#[test]
fn diff_agrees_with_apaches_checker_on_random_changes() {
    let folder = new_folder("diff");
    let mut accepted = BTreeMap::<String, usize>::new();
    // Each line has three versions of a schema, and Apache's verdict on the newest one at each level.
    let histories = Bridge::spawn(peer("changes.py").args(["20261225", "2000"])).finish().succeeds().stdout;
    for (number, line) in histories.lines().enumerate() {
        let case: Value = serde_json::from_str(line).unwrap();
        let paths = [0, 1, 2].map(|version| {
            let path = folder.join(format!("{version}.avsc"));
            std::fs::write(&path, case["schemas"][version].as_str().unwrap()).unwrap();
            path
        });
        let [oldest, old, new] =
            paths.each_ref().map(|path| outfall::testing::load_schema(path, None).expect(line));
        for (name, expected) in case["verdicts"].as_object().unwrap() {
            let is_compatible = *expected == true;
            let level = outfall_contract::Level::parse(name).unwrap();
            let earlier = if level.transitive { vec![&old, &oldest] } else { vec![&old] };
            let verdicts = earlier
                .into_iter()
                .map(|old| outfall_contract::compare::compare(old, &new, true).verdict(level));
            let worst_verdict = json!(verdicts.max());
            assert_eq!(
                worst_verdict,
                if is_compatible { "compatible" } else { "incompatible" },
                "{name}: {line}"
            );
            *accepted.entry(name.clone()).or_default() += usize::from(is_compatible);
            // Starting a process is slow, so only the first cases also go through the command.
            if number < 15 {
                let mut diff = outfall();
                diff.args(["contracts", "diff", "--json", "--level", name]).args(&paths);
                let printed = Bridge::spawn(&mut diff).finish();
                let report = printed.json();
                assert_eq!(report["verdict"], worst_verdict);
                assert_eq!(printed.status.success(), is_compatible && report["changes_meaning"] == false);
            }
        }
    }
    println!("Of 2000, each level accepts: {accepted:?}");
    // The comparison means something only if each level both accepts and refuses many of the changes.
    assert_eq!(accepted.len(), 7);
    assert!(accepted.iter().all(|(name, count)| name == "NONE" || (200..1800).contains(count)));
}

#[test]
fn a_change_that_would_break_or_mislead_a_declared_reader_is_refused() {
    let rig = with_contract("compatibility = 'FULL_TRANSITIVE'\nreaders = 'readers'");
    let with_unit = |name: &str| json!({ "name": name, "type": "long", "default": 0, "x-unit": "cents" });
    let first = avro(json!([with_unit("importe")]));
    let assert_refused = |schema: &str, words: &[&str]| {
        rig.write_file("event.avsc", schema);
        for command in ["check", "register"] {
            contracts(&rig, command).exits(1).says(words);
        }
    };
    declare_reader(&rig, "billing", "reads = ['/importe']");
    rig.write_file("event.avsc", &first);
    rig.catch_up();

    assert_refused(
        &avro(json!([with_unit("cantidad")])),
        &[
            "\"billing\" reads \"/importe\", which this schema removes",
            "looks like a rename",
            "contracts rename",
        ],
    );
    rig.stops_with("contract", &["\"billing\" reads \"/importe\""]);
    contracts(&rig, "readers --field imprte").exits(1).says(&["has the field \"/imprte\""]);
    assert_refused(
        &first.replace("long", "double"),
        &["\"billing\" reads \"/importe\", which this schema changes from long to double"],
    );
    assert_refused(
        &first.replace("cents", "euros"),
        &["x-unit from \"cents\" to \"euros\"", "Add a new field"],
    );
    declare_reader(&rig, "reports", "reads = ['/cantidad']");
    assert_refused(&first, &["\"reports\" reads \"/cantidad\", which is not in this schema"]);
    assert_eq!(Registry::shared().version_count(&format!("{}-value", rig.topic("account"))), 1);
}

#[test]
fn a_refusal_names_the_level_that_the_change_would_pass() {
    let mut rig = with_contract("compatibility = 'FULL_TRANSITIVE'");
    rig.file.extra_sections = rig.file.extra_sections.replace("event.avsc", "event.json");
    let schema = |properties: Value| {
        let draft = "http://json-schema.org/draft-07/schema#";
        json!({ "$schema": draft, "type": "object", "properties": properties }).to_string()
    };
    let first = schema(json!({ "a": { "type": "integer" } }));
    let old = rig.write_file("old.json", &first);
    rig.write_file("event.json", &first);
    contracts(&rig, "register").succeeds();
    let new = rig
        .write_file("event.json", schema(json!({ "a": { "type": "integer" }, "b": { "type": "string" } })));
    contracts(&rig, "register")
        .exits(1)
        .says(&["`compatibility = \"FORWARD_TRANSITIVE\"`"])
        .never_says("Add a new field");
    Bridge::spawn(outfall().args(["contracts", "diff", &old, &new]))
        .finish()
        .exits(1)
        .says(&["passes is FORWARD_TRANSITIVE"]);
    rig.file.extra_sections = rig.file.extra_sections.replace("FULL_", "FORWARD_");
    contracts(&rig, "register").succeeds().says(&["version 2"]);
}

#[test]
fn a_violation_is_a_bad_event_a_registry_outage_is_not_and_two_versions_share_a_topic() {
    let mut rig = with_contract("type = 'Moved'\nunchecked_types = ['Other']");
    let proxy = Proxy::plain(Registry::shared().port);
    rig.file.extra_sections =
        rig.file.extra_sections.replace(&Registry::shared().url(), &Registry::url_at(proxy.port()));
    rig.file.extra_sections += &format!(
        "\n[[contract]]\ntopic = '{}'\ntype = 'MovedV2'\nschema = 'second.avsc'",
        rig.topic("account")
    );
    rig.write_file("event.avsc", avro(json!([long_field("euros")])));
    rig.write_file("second.avsc", avro(json!([long_field("cents")])).replace("Event", "EventV2"));
    rig.catch_up();
    // The rows are: one for each contract, one of a type without a contract, a tombstone, and a violation.
    let rows = format!(
        r#"('a', 'Moved', '{{"euros": 1}}'), ('a', 'MovedV2', '{{"cents": 2}}'), ('a', 'Other', '3'), ('a', 'Moved', NULL), ('b', 'Moved', '{{"euros": "{SECRET_MARKER}"}}')"#
    );
    rig.pg.execute(&format!("INSERT INTO outbox (aggregateid, type, payload) VALUES {rows}"));
    rig.stops_with("bad-event", &["id \"5\"", "\"/euros\" must be a whole number of 64 bits"]);

    // While the registry is unreachable, the connector retries. Only the violation becomes a dead letter.
    rig.file.outbox = "on_error = 'dead-letter'".into();
    proxy.retarget(free_port());
    let bridge = rig.spawn();
    bridge.wait_for_log("registry-unavailable");
    assert!(bridge.is_in_state("retrying"));
    proxy.retarget(Registry::shared().port);
    bridge.wait_for_log("kept as a dead letter");

    // A later run of the same worker does not need the registry.
    proxy.retarget(free_port());
    proxy.reset();
    rig.pg.execute("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots");
    rig.pg.execute(r#"INSERT INTO outbox (payload) VALUES ('{"euros": 3}')"#);
    // After the header of five bytes, Avro writes a small number n as the single byte 2n.
    let length_and_last_byte = |value: Vec<u8>| (value.len(), *value.last().unwrap());
    let values: Vec<_> =
        rig.wait_for_records(5).into_iter().map(|record| record.value.map(length_and_last_byte)).collect();
    assert_eq!(values, [Some((6, 2)), Some((6, 4)), Some((1, b'3')), None, Some((6, 6))]);
    assert_eq!(rig.pg.column("SELECT encode(id, 'escape') FROM outfall.dead_letters"), ["5"]);
    rig.command("tail", &["--from-beginning", "--until-end"]).succeeds().says(&["showing values as bytes"]);
}

#[test]
fn backfills_retries_replays_and_recoveries_all_follow_the_contract() {
    let mut rig = with_contract("subject = 'record'");
    rig.file.outbox = "backfill = true\non_error = 'dead-letter'".into();
    // The subject is the record's name, which must be unique because the tests share one registry.
    let name = rig.name.clone();
    let write_schema = |fields| rig.write_file("event.avsc", avro(fields).replace("Event", &name));
    write_schema(json!([long_field("n")]));
    emit(&rig, "account", r#"{"n": 1}"#);
    emit(&rig, "account", r#"{"n": "two"}"#);
    let bridge = rig.start();
    wait_for("a dead letter", || rig.pg.number("SELECT count(*) FROM outfall.dead_letters") == 1);
    let mut retry = rig.outfall();
    retry.args(["dead-letters", "retry", &rig.connector_path(), "--id", "2"]);
    retry.args(["--payload", &rig.write_file("payload", r#"{"n": 2}"#)]);
    Bridge::spawn(&mut retry).finish().succeeds();
    emit(&rig, "other", r#"{"n": 3}"#);
    rig.command("replay", &["--where", "id = 3", "--to-topic", &rig.topic("account"), "--yes"]).succeeds();

    drop(bridge);
    rig.drop_slot();
    write_schema(json!([long_field("n"), long_field_with_default("m", 5)]));
    emit(&rig, "account", r#"{"n": 4}"#);
    rig.recover("--from-table");
    rig.catch_up();
    // After the header of five bytes, Avro writes a small number n as the single byte 2n.
    let bodies: Vec<_> =
        rig.records().into_iter().map(|record| record.value.unwrap()[5..].to_vec()).collect();
    assert_eq!(bodies, [&[2][..], &[4], &[6], &[8, 10]]);
    assert_eq!(Registry::shared().version_count(&name), 2);
}

#[test]
fn with_register_off_nothing_is_published_until_the_schema_is_registered() {
    let mut rig = with_contract("");
    rig.file.extra_sections =
        rig.file.extra_sections.replace("[[contract]]", "register = false\n[[contract]]");
    // The file has a byte order mark and a Windows line ending.
    rig.write_file("event.avsc", format!("\u{feff}{}\r\n", avro(json!([long_field("cents")]))));
    rig.stops_with("contract", &["outfall contracts register"]);
    rig.command("check", &[]).exits(1).says(&["outfall contracts register"]);
    assert_eq!(rig.slot_count(), 0);

    // Registering needs no database, so it works with a URL that cannot be resolved.
    let url = std::mem::replace(&mut rig.file.url, "postgres://u:${env:UNSET}@db/shop".into());
    contracts(&rig, "register").succeeds().says(&["version 1", "enforces no compatibility level"]);
    rig.file.url = url;
    rig.catch_up();
    rig.file.extra_sections = rig.file.extra_sections.replace("/apis/ccompat/v6", "/elsewhere");
    rig.stops_with("registry", &["no schema registry", "ends in /apis/ccompat/v7"]);
    rig.file.extra_sections = rig.file.extra_sections.replace("/elsewhere", "/apis/ccompat/v7");
    contracts(&rig, "register").exits(1).says(&["Change v7 to v6"]);
}

#[test]
fn json_schema_needs_no_registry_and_reads_nothing_outside_its_folder() {
    let mut rig = Rig::new();
    rig.file.extra_sections =
        format!("[[contract]]\ntopic = '{}'\nschema = 'event.json'", rig.topic("account"));
    std::os::unix::fs::symlink(format!("{SAMPLES}/money.json"), rig.folder.join("link.json")).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}/money.json", listener.local_addr().unwrap());
    // Each of these schemas refers to something outside the connector's folder.
    for schema in [
        json!({ "$ref": address }),
        json!({ "$schema": address }),
        json!({ "$ref": "link.json" }),
        json!({ "$ref": format!("file://{SAMPLES}/money.json") }),
    ] {
        rig.write_file("event.json", schema.to_string());
        rig.try_catch_up().exits(2).says(&["event.json\" cannot be used"]);
    }
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err(), "a schema was fetched over HTTP");

    rig.write_file("event.json", r#"{"required": ["n"]}"#);
    rig.catch_up();
    rig.insert(3);
    rig.catch_up();
    rig.assert_exactly_once();
    emit(&rig, "account", &format!("{}{}", "[".repeat(65), "]".repeat(65)));
    rig.stops_with("bad-event", &["nests deeper than 64"]);
}

/// Starts a TLS proxy that demands a login in front of the registry, and returns its URL.
/// The registry's own authentication would need a Keycloak server.
fn start_login_proxy(rig: &Rig, authority: &Certificate) -> String {
    let server = authority.issue("registry", &["127.0.0.1"]);
    let mut acceptor = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls()).unwrap();
    acceptor.set_certificate_chain_file(rig.write_file("server.pem", &server.pem)).unwrap();
    acceptor
        .set_private_key_file(rig.write_file("server.key", server.key_pem(None)), SslFiletype::PEM)
        .unwrap();
    acceptor.set_ca_file(rig.write_file("ca.pem", &authority.pem)).unwrap();
    acceptor.set_verify(SslVerifyMode::PEER);
    let acceptor = acceptor.build();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = Registry::url_at(listener.local_addr().unwrap().port()).replace("http", "https");
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            if let Ok(stream) = acceptor.accept(socket) {
                answer_one_request(BufReader::new(stream));
            }
        }
    });
    url
}

/// Forwards a request that has a client certificate, ann's password or the token. Any other gets a 401.
fn answer_one_request(mut stream: BufReader<SslStream<TcpStream>>) {
    let head: Vec<_> =
        stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let content_length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; content_length.unwrap_or(0)];
    stream.read_exact(&mut body).unwrap();

    let user_and_password = openssl::base64::encode_block(format!("ann:{SECRET_MARKER}").as_bytes());
    let has_password = head.contains(&format!("authorization: Basic {user_and_password}"));
    let has_token = head.contains(&format!("authorization: Bearer {SECRET_MARKER}"));
    let has_certificate = stream.get_ref().ssl().peer_certificate().is_some();
    let reply = if has_certificate || has_password || has_token {
        forward_to_registry(head, body)
    } else {
        b"HTTP/1.1 401 No\r\nconnection: close\r\ncontent-length: 0\r\n\r\n".to_vec()
    };
    // The client may have closed the connection already.
    let _ = stream.get_mut().write_all(&reply);
    let _ = stream.get_mut().shutdown();
}

/// Sends the request to the registry without its credentials, and returns the whole reply.
fn forward_to_registry(mut head: Vec<String>, body: Vec<u8>) -> Vec<u8> {
    head.retain(|line| !line.starts_with("authorization"));
    let mut request = format!("{}\r\nconnection: close\r\n\r\n", head.join("\r\n")).into_bytes();
    request.extend(body);
    let mut registry = TcpStream::connect(("127.0.0.1", Registry::shared().port)).unwrap();
    registry.write_all(&request).unwrap();
    let mut reply = Vec::new();
    registry.read_to_end(&mut reply).unwrap();
    reply
}

#[test]
fn outfall_logs_in_to_the_registry_with_a_password_a_token_or_a_certificate() {
    let mut rig = with_contract("");
    let authority = Certificate::authority("Registry CA");
    let client = authority.issue("outfall", &[]);
    let url = start_login_proxy(&rig, &authority);
    rig.write_file("event.avsc", avro(json!([])));
    rig.write_file("client.pem", &client.pem);
    rig.write_file("client.key", client.key_pem(Some(SECRET_MARKER)));
    rig.write_file("secret", format!("{SECRET_MARKER}\n"));
    let tail = rig.file.extra_sections.replace(&Registry::shared().url(), &url);
    for (login, refusal) in [
        ("ca = 'ca.pem'\nuser = 'ann'\npassword = '${file:secret}'", None),
        ("ca = 'ca.pem'\nlogin = 'ann:${file:secret}'", None),
        ("ca = 'ca.pem'\ntoken = '${file:secret}'", None),
        (
            "ca = 'ca.pem'\ncertificate = 'client.pem'\nkey = 'client.key'\nkey_password = '${file:secret}'",
            None,
        ),
        ("ca = 'ca.pem'\ntoken = 'x${file:secret}'", Some("denies it with status 401")),
        ("token = '${file:secret}'", Some("set `ca`")),
    ] {
        rig.file.extra_sections = tail.replace("[[contract]]", &format!("{login}\n[[contract]]"));
        let register = contracts(&rig, "register");
        match refusal {
            None => register.succeeds().says(&["version 1"]),
            Some(words) => register.exits(1).says(&[words]),
        };
    }
}

/// The three examples take minutes to build, so only `scripts/examples` runs this test.
#[test]
#[ignore = "scripts/examples builds what it needs"]
fn the_kits_examples_ignore_fields_that_they_do_not_know() {
    let mut rig = in_three_formats();
    let registry = Registry::shared();
    let root = env!("CARGO_MANIFEST_DIR");
    // The Rust example's deserializer cannot follow schema references, so it gets a schema without any.
    rig.write_file("whole.avsc", avro(json!([long_field("other"), long_field("serial")])));
    rig.file.extra_sections +=
        &format!("[[contract]]\ntopic = '{}'\nschema = 'whole.avsc'", rig.topic("whole"));
    rig.catch_up();
    emit(&rig, "avsc", PAYLOAD);
    emit(&rig, "whole", r#"{"other": 1, "serial": 9007199254740993}"#);
    rig.catch_up();

    let mut python = command(&format!("{root}/target/peers/bin/python"));
    python.arg(format!("{root}/clients/python/examples/tolerant.py"));
    let built = format!("{root}/clients/java/examples/tolerant/target");
    let mut java = command("java");
    java.args(["-cp", &format!("{built}/classes:{built}/dependency/*"), "Tolerant"]);
    let apicurio_url = registry.url().replace("ccompat/v6", "registry/v2");
    let rust = command(&format!("{root}/target/debug/tolerant"));
    let examples =
        [(python, registry.url(), "avsc"), (java, apicurio_url, "avsc"), (rust, registry.url(), "whole")];
    for (number, (mut example, url, kind)) in examples.into_iter().enumerate() {
        let group = format!("{}-{number}", rig.name);
        let mut reader = Bridge::spawn(example.args([&rig.kafka.brokers(), &group, &rig.topic(kind), &url]));
        wait_for("a line", || reader.stdout().ends_with('\n') || reader.has_exited());
        assert_eq!(reader.stdout(), "serial 9007199254740993\n");
    }
}
