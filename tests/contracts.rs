//! Contracts, on a real registry and under the eyes of other people's programs.

use serde_json::{Value, json};

use crate::rig::*;

const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/contracts");
const PAYLOAD: &str = r#"{"serial": 9007199254740993, "sum": {"amount": "-1234567890123456789012.05"}, "at": "2026-01-31T13:00:00.000001+01:00",
    "way": "CASH", "rates": [0.1, -2.5], "tags": {"é": "", "b": "2", "c": "3"}, "proof": "AP8="}"#;

/// With one contract on its usual topic, whose schema is the file `event.avsc`.
fn under_contract(more: &str) -> Rig {
    let mut rig = Rig::new();
    rig.kafka.create_topic(&rig.topic("account"), 1, &[]);
    rig.file.tail = format!(
        "[registry]\nurl = '{}'\n[[contract]]\ntopic = '{}'\nschema = 'event.avsc'\n{more}",
        Registry::shared().url(),
        rig.topic("account")
    );
    rig
}

fn avro(fields: Value) -> String {
    json!({ "type": "record", "name": "Event", "fields": fields }).to_string()
}

fn long(name: &str, more: Value) -> Value {
    let mut field = json!({ "name": name, "type": "long" });
    field.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
    field
}

fn contracts(rig: &Rig, words: &str) -> Finished {
    Bridge::spawn(rig.outfall().arg("contracts").args(words.split(' ')).arg(rig.path())).finish()
}

fn emit(rig: &Rig, kind: &str, payload: &str) {
    rig.pg.execute(&format!("INSERT INTO outbox (aggregatetype, payload) VALUES ('{kind}', '{payload}')"));
}

/// One topic for each format.
fn in_three_formats() -> Rig {
    let mut rig = Rig::new();
    rig.file.tail = format!("[registry]\nurl = '{}'\n", Registry::shared().url());
    for (format, more) in [
        ("avsc", ""),
        ("json", "type = 'Moved'"),
        ("proto", "message = 'Withdrawn'\nsubject = 'topic-record'"),
    ] {
        let topic = rig.topic(format);
        rig.kafka.create_topic(&topic, 1, &[]);
        rig.file.tail += &format!(
            "[[contract]]\ntopic = '{topic}'\nschema = '{SAMPLES}/withdrawn.{format}'\nreaders = '{SAMPLES}/readers'\n{more}\n"
        );
    }
    rig
}

#[test]
fn confluents_deserializers_read_equal_values_in_all_three_formats() {
    let (rig, registry) = (in_three_formats(), Registry::shared());
    rig.catch_up();
    ["avsc", "json", "proto"].iter().for_each(|format| emit(&rig, format, PAYLOAD));
    rig.catch_up();
    for (format, subject) in [("avsc", "value"), ("json", "Withdrawn"), ("proto", "bank.Withdrawn")] {
        let (topic, mut expected) = (rig.topic(format), serde_json::from_str::<Value>(PAYLOAD).unwrap());
        let entry = registry.try_get(&format!("/subjects/{topic}-{subject}/versions/1")).unwrap();
        assert_eq!(
            rig.kafka.records(&topic)[0].value.as_ref().unwrap()[1..5],
            (entry["id"].as_u64().unwrap() as u32).to_be_bytes()
        );
        if format != "json" {
            (expected["at"], expected["proof"]) = (json!("2026-01-31 12:00:00.000001+00:00"), json!("00ff"));
        }
        if format == "avsc" {
            expected["fee"] = Value::Null;
        }
        let mut reader = Bridge::spawn(peer("read.py").args([
            &rig.kafka.brokers(),
            &registry.url(),
            &topic,
            &format!("{SAMPLES}/withdrawn.{format}"),
        ]));
        wait_for("a value", || reader.stdout().ends_with('\n') || reader.has_exited());
        assert_eq!(serde_json::from_str::<Value>(&reader.stdout()).ok(), Some(expected), "{format}");
    }
    let shown = rig.command("tail", &["--from-beginning", "--until-end"]).succeeds().stdout;
    for words in ["9007199254740993", "-1234567890123456789012.05", "  schema="] {
        assert_eq!(shown.matches(words).count(), 3, "{shown}");
    }
    assert_eq!(rig.command("verify", &["--json"]).succeeds().json()["counts"]["verified"], 3);
    rig.pg.execute("UPDATE outbox SET payload = payload || '{\"serial\": 9007199254740992}'");
    assert_eq!(rig.command("verify", &["--json"]).exits(1).json()["counts"]["altered"], 3);
    contracts(&rig, "check").succeeds().says(&["version 1", "tried on 1 recent row"]);
}

#[test]
fn the_asyncapi_parser_accepts_the_document() {
    let mut rig = in_three_formats();
    rig.file.url = "postgres://u:${env:UNSET}@db/shop".into();
    let printed = contracts(&rig, "asyncapi").succeeds();
    let parse =
        |text: &str| Bridge::spawn(peer("asyncapi.js").arg(rig.write("asyncapi.json", text))).finish();
    let topics = ["avsc", "json", "proto", "{aggregatetype}"].map(|kind| rig.topic(kind));
    parse(&printed.stdout).succeeds().says(&topics.each_ref().map(|topic| &**topic));
    parse(&printed.stdout.replace("\"send\"", "\"shout\"")).exits(1);
    let (document, message) = (printed.json(), format!("/channels/{}/messages/event", topics[0]));
    let at = |path: &str| document.pointer(&format!("{message}{path}")).unwrap().clone();
    assert_eq!(
        at("/x-readers"),
        json!([{ "service": "ledger", "owner": "accounting", "reads": ["/serial", "/sum/amount"] }])
    );
    assert_eq!(at("/payload/schema/fields/1/type/name"), "Money");
    contracts(&rig, "readers --field sum")
        .succeeds()
        .says(&["\"ledger\" (owner \"accounting\")", "3 readers"]);
    assert_eq!(contracts(&rig, "readers --field /way --json").succeeds().json(), json!([]));
}

#[test]
fn each_level_has_a_change_that_the_registry_accepts_and_one_that_it_refuses() {
    let (mut rig, registry) = (under_contract(""), Registry::shared());
    let (tail, zero) = (rig.file.tail.clone(), || json!({ "default": 0 }));
    let of =
        |kind: &str, more: &[Value]| avro(json!([&[json!({ "name": "a", "type": kind })], more].concat()));
    let (plain, with_b, needs_b) =
        (of("long", &[]), of("long", &[long("b", zero())]), of("long", &[long("b", Value::Null)]));
    // What goes in, one after another, and then what does not.
    for (level, accepted, refused) in [
        ("NONE", vec![plain.clone(), of("string", &[])], None),
        (
            "BACKWARD",
            vec![of("int", &[]), plain.clone(), with_b.clone(), needs_b.clone()],
            Some(of("int", &[long("b", zero())])),
        ),
        (
            "FORWARD",
            vec![needs_b.clone(), with_b.clone(), plain.clone(), of("int", &[])],
            Some(of("double", &[])),
        ),
        ("FULL", vec![plain.clone(), with_b.clone(), needs_b.clone()], Some(of("int", &[long("b", zero())]))),
        ("BACKWARD_TRANSITIVE", vec![plain.clone(), with_b.clone()], Some(needs_b.clone())),
        ("FORWARD_TRANSITIVE", vec![needs_b.clone(), with_b.clone()], Some(plain.clone())),
        ("FULL_TRANSITIVE", vec![plain.clone(), with_b.clone()], Some(needs_b.clone())),
    ] {
        let subject = format!("{}-{level}", rig.name);
        rig.file.tail =
            format!("{tail}subject_name = '{subject}'\ncompatibility = '{}'", level.to_lowercase());
        for schema in &accepted {
            rig.write("event.avsc", schema);
            contracts(&rig, "register").succeeds();
        }
        if let Some(schema) = refused {
            rig.write("event.avsc", schema);
            for command in ["check --rows 0", "register"] {
                contracts(&rig, command).exits(1).says(&[&format!("the registry finds it not {level}")]);
            }
        }
        assert_eq!(registry.versions(&subject), accepted.len(), "{level}");
    }
}

#[test]
fn a_schema_that_the_registry_refuses_only_at_registration_stops_the_connector() {
    let mut rig = under_contract("");
    rig.file.tail = rig.file.tail.replace("event.avsc", "event.proto");
    let write = |rig: &Rig, more: &str| {
        rig.write(
            "event.proto",
            format!("syntax = 'proto3'; message Event {{ int64 a = 1; {more} }}").replace('\'', "\""),
        )
    };
    write(&rig, "");
    rig.catch_up();
    // No dry run is possible at a level that is yet to be set. Apicurio, unlike Protobuf, takes a new field for a break.
    write(&rig, "int64 b = 2;");
    rig.file.tail += "compatibility = 'FORWARD'";
    emit(&rig, "account", r#"{"a": 1}"#);
    rig.stops_with("contract", &["status 409", "breaks the subject's compatibility level"]);
    assert_eq!(
        (rig.records().len(), Registry::shared().versions(&format!("{}-value", rig.topic("account")))),
        (0, 1)
    );
}

#[test]
fn diff_agrees_with_apaches_checker_on_random_changes() {
    let (folder, mut accepted) = (new_folder("diff"), std::collections::BTreeMap::<String, usize>::new());
    let histories = Bridge::spawn(peer("changes.py").args(["20261225", "2000"])).finish().succeeds().stdout;
    for (number, line) in histories.lines().enumerate() {
        let case: Value = serde_json::from_str(line).unwrap();
        let write = |at: usize| {
            let path = folder.join(format!("{at}.avsc"));
            std::fs::write(&path, case["schemas"][at].as_str().unwrap()).map(|()| path).unwrap()
        };
        let paths = [0, 1, 2].map(write);
        let [oldest, old, new] = paths
            .each_ref()
            .map(|path| outfall::contracts::schema_files::load_schema(path, None).expect(line));
        for (name, expected) in case["verdicts"].as_object().unwrap() {
            let level = outfall_contract::Level::parse(name).unwrap();
            let olds = [&old, &oldest].into_iter().take(1 + usize::from(level.transitive));
            let verdict = json!(
                olds.map(|old| outfall_contract::compare::compare(old, &new, true).verdict(level)).max()
            );
            assert_eq!(
                verdict,
                if *expected == true { "compatible" } else { "incompatible" },
                "{name}: {line}"
            );
            *accepted.entry(name.clone()).or_default() += usize::from(*expected == true);
            if number < 15 {
                let printed = Bridge::spawn(
                    outfall().args(["contracts", "diff", "--json", "--level", name]).args(&paths),
                )
                .finish();
                assert_eq!(printed.json()["verdict"], verdict);
                assert_eq!(
                    printed.status.success(),
                    *expected == true && printed.json()["changes_meaning"] == false
                );
            }
        }
    }
    println!("Of 2000, each level accepts: {accepted:?}");
    assert!(
        accepted.len() == 7
            && accepted.iter().all(|(name, count)| name == "NONE" || (200..1800).contains(count))
    );
}

#[test]
fn a_rename_takes_three_checked_steps_and_no_consumer_fails() {
    let (rig, registry) =
        (under_contract("compatibility = 'FULL_TRANSITIVE'\nreaders = 'readers'"), Registry::shared());
    let optional = |name: &str| long(name, json!({ "default": 0, "x-unit": "cents" }));
    let [first, both, last] = [
        json!([optional("importe")]),
        json!([optional("importe"), optional("cantidad")]),
        json!([optional("cantidad")]),
    ]
    .map(avro);
    std::fs::create_dir(rig.folder.join("readers")).unwrap();
    let declare = |service: &str, field: &str| {
        rig.write(&format!("readers/{service}.toml"), format!("service = '{service}'\nreads = ['/{field}']"))
    };
    let deploy = |schema: &str, payload: &str| {
        rig.write("event.avsc", schema);
        contracts(&rig, "check --rows 1").succeeds();
        rig.catch_up();
        emit(&rig, "account", payload);
        rig.catch_up();
    };
    let refused = |schema: &str, words: &[&str]| {
        rig.write("event.avsc", schema);
        for command in ["check", "register"] {
            contracts(&rig, command).exits(1).says(words);
        }
    };
    let consume = |schema: &str, field: &str| {
        let built_with = rig.write(&format!("{field}.avsc"), schema);
        Bridge::spawn(peer("read.py").args([
            &rig.kafka.brokers(),
            &registry.url(),
            &rig.topic("account"),
            &built_with,
            field,
        ]))
    };
    declare("billing", "importe");
    deploy(&first, r#"{"importe": 1}"#);
    let [mut old, mut new] = [consume(&first, "importe"), consume(&last, "cantidad")];

    refused(&last, &["\"billing\" reads \"/importe\", which this schema removes", "looks like a rename"]);
    rig.stops_with("contract", &["\"billing\" reads \"/importe\""]);
    contracts(&rig, "readers --field imprte").exits(1).says(&["has the field \"/imprte\""]);
    refused(
        &first.replace("long", "double"),
        &["\"billing\" reads \"/importe\", which this schema changes from long to double"],
    );
    refused(&first.replace("cents", "euros"), &["x-unit from \"cents\" to \"euros\"", "Add a new field"]);
    declare("reports", "cantidad");
    refused(&first, &["\"reports\" reads \"/cantidad\", which is not in this schema"]);

    deploy(&both, r#"{"importe": 2, "cantidad": 2}"#);
    refused(&last, &["\"billing\" reads \"/importe\", which this schema removes"]);
    declare("billing", "cantidad");
    contracts(&rig, "check")
        .exits(1)
        .says(&["fails 2 of 2 recent rows", "\"/importe\" is not in the schema"]);
    deploy(&both, r#"{"cantidad": 3}"#);
    deploy(&last, r#"{"cantidad": 4}"#);

    wait_for("both consumers to read all", || {
        [&mut old, &mut new].into_iter().all(|it| it.stdout().lines().count() == 4 || it.has_exited())
    });
    assert_eq!([old.stdout(), new.stdout()], ["1\n2\n0\n0\n", "0\n2\n3\n4\n"]);
    assert!(!old.has_exited() && !new.has_exited());
    assert_eq!(registry.versions(&format!("{}-value", rig.topic("account"))), 3);
    assert_eq!(rig.command("verify", &["--json"]).succeeds().json()["counts"]["verified"], 4);
}

#[test]
fn a_breach_is_a_bad_event_an_outage_is_none_and_two_versions_run_side_by_side() {
    let (mut rig, proxy) = (under_contract("type = 'Moved'"), Proxy::plain(Registry::shared().port));
    rig.file.tail = rig.file.tail.replace(&Registry::shared().url(), &Registry::url_at(proxy.port()));
    rig.file.tail += &format!(
        "\n[[contract]]\ntopic = '{}'\ntype = 'MovedV2'\nschema = 'second.avsc'",
        rig.topic("account")
    );
    rig.write("event.avsc", avro(json!([long("euros", Value::Null)])));
    rig.write("second.avsc", avro(json!([long("cents", Value::Null)])).replace("Event", "EventV2"));
    rig.catch_up();
    let rows = format!(
        r#"('a', 'Moved', '{{"euros": 1}}'), ('a', 'MovedV2', '{{"cents": 2}}'), ('a', 'Other', '3'), ('a', 'Moved', NULL), ('b', 'Moved', '{{"euros": "{MARKER}"}}')"#
    );
    rig.pg.execute(&format!("INSERT INTO outbox (aggregateid, type, payload) VALUES {rows}"));
    rig.stops_with("bad-event", &["id \"5\"", "\"/euros\" must be a whole number of 64 bits"]);

    rig.file.outbox = "on_error = 'dead-letter'".into();
    proxy.retarget(free_port());
    let bridge = rig.spawn();
    bridge.wait_for_log("registry-unavailable");
    assert!(bridge.is_in_state("retrying"));
    proxy.retarget(Registry::shared().port);
    bridge.wait_for_log("kept as a dead letter");
    proxy.retarget(free_port());
    proxy.reset();
    // A new run, with no registry.
    rig.pg.execute("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots");
    rig.pg.execute(r#"INSERT INTO outbox (payload) VALUES ('{"euros": 3}')"#);
    let bodies = Vec::from_iter(
        rig.wait_for_records(5)
            .into_iter()
            .map(|record| record.value.map(|value| (value.len(), *value.last().unwrap()))),
    );
    assert_eq!(bodies, [Some((6, 2)), Some((6, 4)), Some((1, b'3')), None, Some((6, 6))]);
    assert_eq!(rig.pg.column("SELECT encode(id, 'escape') FROM outfall.dead_letters"), ["5"]);
    rig.command("tail", &["--from-beginning", "--until-end"]).succeeds().says(&["showing values as bytes"]);
}

#[test]
fn old_rows_retries_replays_and_recovery_all_keep_to_the_contract() {
    let mut rig = under_contract("subject = 'record'");
    rig.file.outbox = "backfill = true\non_error = 'dead-letter'".into();
    let name = rig.name.clone();
    let write = |fields| rig.write("event.avsc", avro(fields).replace("Event", &name));
    write(json!([long("n", Value::Null)]));
    emit(&rig, "account", r#"{"n": 1}"#);
    emit(&rig, "account", r#"{"n": "two"}"#);
    let _bridge = rig.start();
    wait_for("a dead letter", || rig.pg.number("SELECT count(*) FROM outfall.dead_letters") == 1);
    let mut retry = rig.outfall();
    retry.args([
        "dead-letters",
        "retry",
        &rig.path(),
        "--id",
        "2",
        "--payload",
        &rig.write("payload", r#"{"n": 2}"#),
    ]);
    Bridge::spawn(&mut retry).finish().succeeds();
    emit(&rig, "other", r#"{"n": 3}"#);
    rig.command("replay", &["--where", "id = 3", "--to-topic", &rig.topic("account"), "--yes"]).succeeds();
    drop(_bridge);
    rig.drop_slot();
    write(json!([long("n", Value::Null), long("m", json!({ "default": 5 }))]));
    emit(&rig, "account", r#"{"n": 4}"#);
    rig.recover("--from-table");
    rig.catch_up();
    let bodies = Vec::from_iter(rig.records().into_iter().map(|record| record.value.unwrap()[5..].to_vec()));
    assert_eq!(bodies, [&[2][..], &[4], &[6], &[8, 10]]);
    assert_eq!(Registry::shared().versions(&name), 2);
}

#[test]
fn look_up_only_publishes_nothing_until_the_schema_is_registered() {
    let mut rig = under_contract("");
    rig.file.tail = rig.file.tail.replace("[[contract]]", "register = false\n[[contract]]");
    rig.write("event.avsc", format!("\u{feff}{}\r\n", avro(json!([long("cents", Value::Null)]))));
    rig.stops_with("contract", &["outfall contracts register"]);
    rig.command("check", &[]).exits(1).says(&["outfall contracts register"]);
    assert_eq!(rig.slot_count(), 0);
    let url = std::mem::replace(&mut rig.file.url, "postgres://u:${env:UNSET}@db/shop".into());
    contracts(&rig, "register").succeeds().says(&["version 1", "enforces no compatibility level"]);
    rig.file.url = url;
    rig.catch_up();
    rig.file.tail = rig.file.tail.replace("/apis/ccompat/v6", "/elsewhere");
    rig.stops_with("registry", &["no schema registry"]);
}

#[test]
fn json_schema_needs_no_registry_and_reads_nothing_outside_its_folder() {
    let mut rig = Rig::new();
    rig.file.tail = format!("[[contract]]\ntopic = '{}'\nschema = 'event.json'", rig.topic("account"));
    std::os::unix::fs::symlink(format!("{SAMPLES}/money.json"), rig.folder.join("link.json")).unwrap();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}/money.json", listener.local_addr().unwrap());
    for schema in [
        json!({ "$ref": address }),
        json!({ "$schema": address }),
        json!({ "$ref": "link.json" }),
        json!({ "$ref": format!("file://{SAMPLES}/money.json") }),
    ] {
        rig.write("event.json", schema.to_string());
        rig.try_catch_up().exits(2).says(&["event.json\" cannot be used"]);
    }
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
    rig.write("event.json", r#"{"required": ["n"]}"#);
    rig.catch_up();
    rig.insert(3);
    rig.catch_up();
    rig.assert_exactly_once();
    emit(&rig, "account", &format!("{}{}", "[".repeat(65), "]".repeat(65)));
    rig.stops_with("bad-event", &["nests deeper than 64"]);
}

/// Apicurio's logins need Keycloak, so a front of our own stands before it.
#[test]
fn the_registry_is_given_a_password_a_token_or_a_certificate() {
    use std::io::{BufRead, BufReader, Read, Write};

    use openssl::ssl::{SslAcceptor, SslFiletype, SslMethod, SslVerifyMode};
    let (mut rig, authority) = (under_contract(""), Certificate::authority("Registry CA"));
    let [server, client] = [("registry", &["127.0.0.1"][..]), ("outfall", &[])]
        .map(|(name, others)| authority.issue(name, others));
    let mut acceptor = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls()).unwrap();
    acceptor.set_certificate_chain_file(rig.write("server.pem", &server.pem)).unwrap();
    acceptor.set_private_key_file(rig.write("server.key", server.key_pem(None)), SslFiletype::PEM).unwrap();
    acceptor.set_ca_file(rig.write("ca.pem", &authority.pem)).unwrap();
    acceptor.set_verify(SslVerifyMode::PEER);
    let (acceptor, listener) = (acceptor.build(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let url = Registry::url_at(listener.local_addr().unwrap().port()).replace("http", "https");
    std::thread::spawn(move || {
        for mut stream in
            listener.incoming().filter_map(|socket| acceptor.accept(socket.ok()?).ok()).map(BufReader::new)
        {
            let head = Vec::from_iter(
                stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()),
            );
            let mut body = vec![
                0;
                head.iter()
                    .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok())
                    .unwrap_or(0)
            ];
            stream.read_exact(&mut body).unwrap();
            let logins = [
                format!(
                    "authorization: Basic {}",
                    openssl::base64::encode_block(format!("ann:{MARKER}").as_bytes())
                ),
                format!("authorization: Bearer {MARKER}"),
            ];
            let mut reply = b"HTTP/1.1 401 No\r\nconnection: close\r\ncontent-length: 0\r\n\r\n".to_vec();
            if stream.get_ref().ssl().peer_certificate().is_some()
                || logins.iter().any(|login| head.contains(login))
            {
                let mut registry =
                    std::net::TcpStream::connect(("127.0.0.1", Registry::shared().port)).unwrap();
                let head = Vec::from_iter(head.into_iter().filter(|line| !line.starts_with("authorization")));
                registry
                    .write_all(
                        &[format!("{}\r\nconnection: close\r\n\r\n", head.join("\r\n")).into(), body]
                            .concat(),
                    )
                    .unwrap();
                reply.clear();
                registry.read_to_end(&mut reply).unwrap();
            }
            let _ = (stream.get_mut().write_all(&reply), stream.get_mut().shutdown());
        }
    });
    rig.write("event.avsc", avro(json!([])));
    rig.write("client.pem", &client.pem);
    rig.write("client.key", client.key_pem(Some(MARKER)));
    rig.write("secret", format!("{MARKER}\n"));
    let tail = rig.file.tail.replace(&Registry::shared().url(), &url);
    for (login, refusal) in [
        ("ca = 'ca.pem'\nuser = 'ann'\npassword = '${file:secret}'", None),
        ("ca = 'ca.pem'\ntoken = '${file:secret}'", None),
        (
            "ca = 'ca.pem'\ncertificate = 'client.pem'\nkey = 'client.key'\nkey_password = '${file:secret}'",
            None,
        ),
        ("ca = 'ca.pem'\ntoken = 'x${file:secret}'", Some("denies it with status 401")),
        ("token = '${file:secret}'", Some("set `ca`")),
    ] {
        rig.file.tail = tail.replace("[[contract]]", &format!("{login}\n[[contract]]"));
        contracts(&rig, "register").exits(refusal.is_some().into()).says(&[refusal.unwrap_or("version 1")]);
    }
}

/// The three take minutes to build, so `scripts/examples` runs this.
#[test]
#[ignore = "scripts/examples builds what it needs"]
fn the_kits_examples_read_past_what_they_do_not_know() {
    let (mut rig, registry, root) = (in_three_formats(), Registry::shared(), env!("CARGO_MANIFEST_DIR"));
    // Rust's deserializer cannot follow references.
    rig.write("whole.avsc", avro(json!([long("other", Value::Null), long("serial", Value::Null)])));
    rig.file.tail += &format!("[[contract]]\ntopic = '{}'\nschema = 'whole.avsc'", rig.topic("whole"));
    rig.catch_up();
    emit(&rig, "avsc", PAYLOAD);
    emit(&rig, "whole", r#"{"other": 1, "serial": 9007199254740993}"#);
    rig.catch_up();
    let (mut python, mut java) = (command(&format!("{root}/target/peers/bin/python")), command("java"));
    python.arg(format!("{root}/clients/python/examples/tolerant.py"));
    let built = format!("{root}/clients/java/examples/tolerant/target");
    java.args(["-cp", &format!("{built}/classes:{built}/dependency/*"), "Tolerant"]);
    let native = registry.url().replace("ccompat/v6", "registry/v2");
    let rust = command(&format!("{root}/target/debug/tolerant"));
    for (number, (mut example, url, kind)) in
        [(python, registry.url(), "avsc"), (java, native, "avsc"), (rust, registry.url(), "whole")]
            .into_iter()
            .enumerate()
    {
        let mut reader = Bridge::spawn(example.args([
            &rig.kafka.brokers(),
            &format!("{}-{number}", rig.name),
            &rig.topic(kind),
            &url,
        ]));
        wait_for("a line", || reader.stdout().ends_with('\n') || reader.has_exited());
        assert_eq!(reader.stdout(), "serial 9007199254740993\n");
    }
}
