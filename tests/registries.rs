//! Where schema registries differ: contexts, references, deleted versions, and what their serializers leave out.
//!
//! Confluent's registry and Karapace are played by [`RegistryStandIn`]. Apicurio, Confluent's Python deserializers
//! and the libraries in which Confluent loads JSON Schemas are real.

use serde_json::{Value, json};

use crate::rig::*;

const MONEY: &str = r#"{"type": "record", "name": "Money", "fields": [{"name": "cents", "type": "long"}]}"#;
const PAYMENT: &str =
    r#"{"type": "record", "name": "Payment", "fields": [{"name": "sum", "type": "Money"}]}"#;
const DRAFT_7: &str = "http://json-schema.org/draft-07/schema#";
const DRAFT_2020: &str = "https://json-schema.org/draft/2020-12/schema";

/// Gives the connector a registry, and one contract on the topic `account`. `settings` are further lines for it.
fn set_contract(rig: &mut Rig, url: &str, schema: &str, settings: &str) {
    let topic = rig.topic("account");
    rig.file.extra_sections = format!(
        "[registry]\nurl = '{url}'\n[[contract]]\ntopic = '{topic}'\nschema = '{schema}'\n{settings}\n"
    );
}

fn with_contract(url: &str, schema: &str, settings: &str) -> Rig {
    let mut rig = Rig::new();
    rig.kafka.create_topic(&rig.topic("account"), 1, &[]);
    set_contract(&mut rig, url, schema, settings);
    rig
}

fn subject(rig: &Rig) -> String {
    format!("{}-value", rig.topic("account"))
}

fn write_schema(rig: &Rig, path: &str, text: impl ToString) {
    std::fs::create_dir_all(rig.folder.join(path).parent().unwrap()).unwrap();
    rig.write_file(path, text.to_string());
}

fn contracts(rig: &Rig, words: &str) -> Finished {
    Bridge::spawn(rig.outfall().arg("contracts").args(words.split(' ')).arg(rig.connector_path())).finish()
}

/// Publishes one event, and returns the schema id in its record.
fn publish(rig: &Rig, payload: &str) -> u32 {
    rig.catch_up();
    rig.pg.execute(&format!("INSERT INTO outbox (aggregatetype, payload) VALUES ('account', '{payload}')"));
    rig.catch_up();
    let value = rig.records().pop().unwrap().value.unwrap();
    u32::from_be_bytes(value[1..5].try_into().unwrap())
}

fn tail(rig: &Rig) -> Finished {
    rig.command("tail", &["--from-beginning", "--until-end"]).succeeds()
}

fn assert_verifies(rig: &Rig, count: usize) {
    assert_eq!(rig.command("verify", &["--json"]).succeeds().json()["counts"]["verified"], count);
}

/// The topic's first values, as Confluent's Python deserializer reads them. `schema` only gives the format.
fn read_with_confluent(rig: &Rig, url: &str, schema: &str, count: usize) -> Vec<Value> {
    let mut reader =
        Bridge::spawn(peer("read.py").args([&rig.kafka.brokers(), url, &rig.topic("account"), schema]));
    wait_for("the values", || reader.stdout().matches('\n').count() >= count || reader.has_exited());
    assert!(!reader.has_exited(), "{}", reader.log());
    reader.stdout().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The body of a request to register a schema. Each reference is a name and a subject, of which it takes version 1.
fn body(format: &str, text: impl ToString, references: &[(&str, &str)]) -> Value {
    let to_json = |(name, subject): &(&str, &str)| json!({ "name": name, "subject": subject, "version": 1 });
    let references: Vec<_> = references.iter().map(to_json).collect();
    json!({ "schema": text.to_string(), "schemaType": format, "references": references })
}

/// An Avro record with one field of the type `long`. All such records are encoded alike, so a reader that has the
/// wrong one gets no error.
fn record_with(field: &str) -> String {
    MONEY.replace("cents", field)
}

/// A JSON Schema of an object whose one property refers to another file.
fn object_with(property: &str, reference: &str) -> Value {
    json!({ "$schema": DRAFT_7, "type": "object", "properties": { property: { "$ref": reference } } })
}

#[test]
fn a_schema_that_only_another_context_has_is_checked_and_registered_here() {
    let registry = RegistryStandIn::start(Product::Confluent);
    let mut rig = with_contract(&registry.url, "event.avsc", "");
    let staging = format!(":.staging:{}", subject(&rig));
    // The id 1 means one schema in staging, and another in the default context.
    assert_eq!(registry.register("other", body("AVRO", record_with("euros"), &[])), Ok(1));
    assert_eq!(registry.register(&staging, body("AVRO", MONEY, &[])), Ok(1));
    write_schema(&rig, "event.avsc", MONEY);

    let sections = rig.file.extra_sections.clone();
    rig.file.extra_sections = sections.replace("[[contract]]", "register = false\n[[contract]]");
    rig.stops_with("contract", &["is not in the subject"]);
    rig.file.extra_sections = sections;
    assert_eq!(publish(&rig, r#"{"cents": 5}"#), 2);
    assert_eq!(read_with_confluent(&rig, &registry.url, "event.avsc", 1), [json!({ "cents": 5 })]);

    // Staging takes a change that the default context refuses. Its version 2 is then also a number in use here.
    let changed = MONEY.replace("long", "int");
    registry.register(&staging, body("AVRO", &changed, &[])).unwrap();
    write_schema(&rig, "event.avsc", &changed);
    registry.register(&subject(&rig), body("AVRO", MONEY.replace(": ", ":"), &[])).unwrap();
    registry.refuse_changes();
    contracts(&rig, "check --rows 0").exits(1).says(&["the registry finds it not BACKWARD"]);
    rig.stops_with("contract", &["the registry finds it not BACKWARD"]);
}

#[test]
fn a_schema_is_registered_although_another_context_lacks_its_import() {
    let registry = RegistryStandIn::start(Product::Confluent);
    let rig = with_contract(&registry.url, "event.avsc", "");
    registry.register(":.staging:other", body("AVRO", record_with("euros"), &[])).unwrap();
    registry.register("Money", body("AVRO", MONEY, &[])).unwrap();
    write_schema(&rig, "Money.avsc", MONEY);
    write_schema(&rig, "event.avsc", PAYMENT);
    contracts(&rig, "register").succeeds();
    assert_eq!(registry.subjects(), [":.staging:other", "Money", &subject(&rig)]);
}

#[test]
fn a_context_in_the_subject_or_the_url_holds_the_schema_its_imports_and_its_ids() {
    for is_in_url in [false, true] {
        let registry = RegistryStandIn::start(Product::Confluent);
        let mut rig = with_contract(&registry.url, "event.avsc", "");
        let context_url = format!("{}/contexts/.prod", registry.url);
        let own_subject = format!(":.prod:{}", subject(&rig));
        if is_in_url {
            set_contract(&mut rig, &context_url, "event.avsc", "");
        } else {
            set_contract(&mut rig, &registry.url, "event.avsc", &format!("subject_name = '{own_subject}'"));
        }
        // The default context has other schemas under the import's name, and under both ids.
        registry.register("Money", body("AVRO", record_with("euros"), &[])).unwrap();
        registry.register("other", body("AVRO", record_with("pounds"), &[])).unwrap();
        write_schema(&rig, "Money.avsc", MONEY);
        write_schema(&rig, "event.avsc", PAYMENT);

        assert_eq!(publish(&rig, r#"{"sum": {"cents": 5}}"#), 2);
        assert_eq!(registry.subjects(), ["Money", "other", ":.prod:Money", &own_subject]);
        // A consumer that is not told the context finds it by the topic's subject.
        let url = if is_in_url { &context_url } else { &registry.url };
        assert_eq!(read_with_confluent(&rig, url, "event.avsc", 1), [json!({ "sum": { "cents": 5 } })]);
        tail(&rig).says(&[r#"{"sum":{"cents":5}}"#]);
        assert_verifies(&rig, 1);

        // The record is still read in its context after the contract has moved to another subject there.
        rig.file.extra_sections = rig.file.extra_sections.replace(&own_subject, ":.prod:moved");
        if is_in_url {
            rig.file.extra_sections += "subject_name = 'moved'";
        }
        tail(&rig).says(&[r#"{"sum":{"cents":5}}"#]);
    }
}

#[test]
fn one_id_means_a_different_schema_on_each_topic_whose_subject_is_in_another_context() {
    let registry = RegistryStandIn::start(Product::Confluent);
    let mut rig = with_contract(&registry.url, "cents.avsc", "subject_name = ':.eu:payments'");
    rig.file.extra_sections += &format!(
        "[[contract]]\ntopic = '{}'\nschema = 'pence.avsc'\nsubject_name = ':.uk:payments'",
        rig.topic("other")
    );
    write_schema(&rig, "cents.avsc", MONEY);
    write_schema(&rig, "pence.avsc", record_with("pence"));
    assert_eq!(publish(&rig, r#"{"cents": 1}"#), 1);
    rig.pg.execute(r#"INSERT INTO outbox (aggregatetype, payload) VALUES ('other', '{"pence": 2}')"#);
    rig.catch_up();
    let shown = tail(&rig).says(&[r#"{"cents":1}"#, r#"{"pence":2}"#]).stdout;
    assert_eq!(shown.matches("schema=1").count(), 2);
    assert_verifies(&rig, 2);
}

#[test]
fn another_clients_reference_without_a_context_is_read_in_its_parents_context() {
    let registry = RegistryStandIn::start(Product::Confluent);
    let rig = with_contract(&registry.url, "event.avsc", "subject_name = ':.prod:payments'");
    registry.register("Money", body("AVRO", record_with("euros"), &[])).unwrap();
    registry.register(":.prod:Money", body("AVRO", MONEY, &[])).unwrap();
    let id = registry.register(":.prod:payments", body("AVRO", PAYMENT, &[("Money", "Money")])).unwrap();
    write_schema(&rig, "Money.avsc", MONEY);
    write_schema(&rig, "event.avsc", PAYMENT);
    assert_eq!(publish(&rig, r#"{"sum": {"cents": 5}}"#), id);
    tail(&rig).says(&[r#"{"sum":{"cents":5}}"#]);
}

#[test]
fn a_registry_without_contexts_takes_a_reference_as_it_is_written() {
    let registry = Registry::shared();
    let mut rig = with_contract(&registry.url(), "event.avsc", "");
    let import = format!("Money{}", rig.name);
    let parent = format!(":.prod:{}", rig.name);
    set_contract(&mut rig, &registry.url(), "event.avsc", &format!("subject_name = '{parent}'"));
    registry.register(&import, &body("AVRO", MONEY, &[]));
    registry.register(&parent, &body("AVRO", PAYMENT, &[("Money", &import)]));
    // The comparison with that version finds a renamed field only if it has read the import.
    write_schema(&rig, "event.avsc", PAYMENT.replace("\"Money\"", &record_with("euros")));
    rig.file.extra_sections += "compatibility = 'FULL'";
    contracts(&rig, "check --rows 0").exits(1).says(&["/sum/cents"]);
}

#[test]
fn a_subject_that_is_an_alias_is_registered_and_found() {
    let registry = RegistryStandIn::start(Product::Confluent);
    let rig = with_contract(&registry.url, "event.avsc", "");
    registry.set_alias(&subject(&rig), ":.shared:payments");
    registry.register("other", body("AVRO", record_with("euros"), &[])).unwrap();
    write_schema(&rig, "event.avsc", MONEY);
    assert_eq!(publish(&rig, r#"{"cents": 5}"#), 1);
    assert_eq!(registry.subjects(), ["other", ":.shared:payments"]);
    tail(&rig).says(&[r#"{"cents":5}"#]);
}

/// Writes a JSON Schema whose references lead into a subfolder, on within it, and out again. `id_of` gives the
/// `$id` of each file, if it has one. Returns a payload that reaches every file.
fn write_chain(rig: &Rig, draft: &str, id_of: impl Fn(&str) -> Option<String>) -> &'static str {
    for (path, mut schema) in [
        ("event.json", object_with("address", "./common/address.json")),
        ("common/address.json", object_with("country", "country.json")),
        ("common/country.json", object_with("code", "../codes/code.json")),
        ("codes/code.json", object_with("letters", "letters.json")),
        ("codes/letters.json", json!({ "type": "string" })),
    ] {
        schema["$schema"] = json!(draft);
        if let Some(id) = id_of(path) {
            schema["$id"] = json!(id);
        }
        write_schema(rig, path, schema);
    }
    r#"{"address": {"country": {"code": {"letters": "ES"}}}}"#
}

#[test]
fn confluents_loaders_follow_json_references_through_subfolders() {
    for draft in [DRAFT_7, DRAFT_2020] {
        // The files have no `$id`, or only the root has one, or all have.
        for files_with_id in ["none", "event.json", ".json"] {
            let registry = RegistryStandIn::start(Product::Confluent);
            let rig = with_contract(&registry.url, "event.json", "");
            let id_of =
                |path: &str| path.ends_with(files_with_id).then(|| format!("{}/ids/{path}", registry.url));
            let payload = write_chain(&rig, draft, id_of);
            publish(&rig, payload);
            assert_eq!(registry.subjects().len(), 5);
            let values = read_with_confluent(&rig, &registry.url, "event.json", 1);
            assert_eq!(values, [serde_json::from_str::<Value>(payload).unwrap()], "{draft} {files_with_id}");
            tail(&rig).says(&["schema=5"]);
        }
    }
}

#[test]
fn apicurio_takes_json_references_through_subfolders_too() {
    let url = Registry::shared().url();
    let rig = with_contract(&url, "event.json", "");
    let payload = write_chain(&rig, DRAFT_7, |_| None);
    publish(&rig, payload);
    assert_eq!(Registry::shared().version_count(&subject(&rig)), 1);
    assert_eq!(
        read_with_confluent(&rig, &url, "event.json", 1),
        [serde_json::from_str::<Value>(payload).unwrap()]
    );
    tail(&rig).says(&["schema="]);
}

#[test]
fn a_schema_that_is_registered_with_its_references_as_spelled_keeps_its_id() {
    let registry = RegistryStandIn::start(Product::Confluent);
    let mut rig = with_contract(&registry.url, "event.json", "");
    rig.file.extra_sections =
        rig.file.extra_sections.replace("[[contract]]", "register = false\n[[contract]]");
    let country = json!({ "type": "string" });
    let address = object_with("country", "country.json");
    let mut event = object_with("address", "common/address.json");
    registry.register("common/country.json", body("JSON", &country, &[])).unwrap();
    registry
        .register("common/address.json", body("JSON", &address, &[("country.json", "common/country.json")]))
        .unwrap();
    let register = |event: &Value| {
        registry
            .register(&subject(&rig), body("JSON", event, &[("common/address.json", "common/address.json")]))
    };
    // Only the loader for the newer drafts finds a file under the name with which a subfolder refers to it.
    assert!(register(&event).unwrap_err().contains("no reference is named common/country.json"));
    event["$schema"] = json!(DRAFT_2020);
    let id = register(&event).unwrap();

    write_schema(&rig, "common/country.json", country);
    write_schema(&rig, "common/address.json", address);
    write_schema(&rig, "event.json", event);
    assert_eq!(publish(&rig, r#"{"address": {"country": "ES"}}"#), id);
    contracts(&rig, "register").succeeds().says(&["version 1"]).never_says("cannot tell");
    assert_eq!(registry.subjects().len(), 3);
    tail(&rig).says(&[&format!("schema={id}")]);
}

#[test]
fn a_reference_that_means_two_files_is_refused_before_anything_is_registered() {
    let registry = RegistryStandIn::start(Product::Confluent);
    let rig = with_contract(&registry.url, "event.json", "compatibility = 'FULL'");
    write_schema(
        &rig,
        "event.json",
        json!({ "allOf": [{ "$ref": "common/address.json" }, { "$ref": "code.json" }] }),
    );
    write_schema(&rig, "code.json", json!({ "type": "object" }));
    write_schema(&rig, "common/address.json", object_with("code", "code.json"));
    write_schema(&rig, "common/code.json", json!({ "type": "string" }));
    for command in ["check --rows 0", "register"] {
        contracts(&rig, command)
            .exits(1)
            .says(&[r#""code.json" means both "common/code.json" and "code.json""#]);
    }
    assert!(!registry.was_changed());
}

#[test]
fn records_whose_import_is_soft_deleted_are_verified_and_recovered() {
    let registry = RegistryStandIn::start(Product::Confluent);
    let rig = with_contract(&registry.url, "event.avsc", "");
    // A request that ignores deleted versions would get this one instead.
    registry.register(":.staging:Money", body("AVRO", record_with("euros"), &[])).unwrap();
    write_schema(&rig, "Money.avsc", MONEY);
    write_schema(&rig, "event.avsc", PAYMENT);
    publish(&rig, r#"{"sum": {"cents": 5}}"#);
    registry.soft_delete(&subject(&rig));
    registry.soft_delete("Money");
    assert_verifies(&rig, 1);
    registry.delete_permanently(":.staging:Money");
    assert_verifies(&rig, 1);

    // The contract now has one file, and only the first record needs the import.
    write_schema(&rig, "event.avsc", PAYMENT.replace("\"Money\"", MONEY));
    rig.drop_slot();
    rig.pg.execute(r#"INSERT INTO outbox (payload) VALUES ('{"sum": {"cents": 6}}')"#);
    rig.recover("--from-table");
    rig.catch_up();
    assert_eq!(rig.records().len(), 2);
    assert_verifies(&rig, 2);

    registry.delete_permanently("Money");
    rig.command("verify", &[])
        .exits(1)
        .says(&["a schema still imports it as \"Money\"", "Restore that version"]);
}

/// A schema as Confluent's Protobuf converter writes it. It also imports a file with the same name as a known one.
const PRICED: &str = r#"syntax = "proto3";
import "confluent/meta.proto";
import "confluent/type/decimal.proto";
import "google/type/money.proto";
import "money.proto";
message Priced {
  google.type.Money price = 1;
  confluent.type.Decimal rate = 2 [(confluent.field_meta) = {
    params: [{ value: "8", key: "precision" }, { value: "2", key: "scale" }]
  }];
  Tip tip = 3;
}"#;
const TIP: &str = r#"syntax = "proto3"; message Tip { int32 cents = 1; }"#;
const PRICED_PAYLOAD: &str =
    r#"{"price": {"currency_code": "EUR", "units": 9}, "rate": {"scale": 2}, "tip": {"cents": 3}}"#;

#[test]
fn a_protobuf_schema_imports_the_known_types_without_references() {
    let registry = RegistryStandIn::start(Product::Confluent);
    let rig = with_contract(&registry.url, "event.proto", "");
    // Confluent's serializer has registered the schema.
    registry.register("money.proto", body("PROTOBUF", TIP, &[])).unwrap();
    let id = registry
        .register(&subject(&rig), body("PROTOBUF", PRICED, &[("money.proto", "money.proto")]))
        .unwrap();
    write_schema(&rig, "money.proto", TIP);
    write_schema(&rig, "event.proto", PRICED);
    assert_eq!(publish(&rig, PRICED_PAYLOAD), id);
    tail(&rig).says(&[r#""currency_code":"EUR""#, r#""scale":2"#, r#""cents":3"#]);
    assert_verifies(&rig, 1);
    write_schema(&rig, "event.proto", PRICED.replace("price =", "fee ="));
    contracts(&rig, "check --rows 0").exits(1).says(&["against version 1"]);

    // A schema's own copy of a known file comes first, and is registered like any other import.
    let own_copy = "syntax = \"proto3\"; package google.type; \
        message Money { string currency_code = 1; int64 units = 2; int32 nanos = 3; string note = 4; }";
    write_schema(&rig, "google/type/money.proto", own_copy);
    write_schema(&rig, "event.proto", PRICED);
    publish(&rig, r#"{"price": {"note": "own"}}"#);
    assert!(registry.subjects().contains(&"google/type/money.proto".into()));
    tail(&rig).says(&[r#""note":"own""#]);
}

#[test]
fn apicurio_knows_those_protobuf_types_too() {
    let rig = with_contract(&Registry::shared().url(), "event.proto", "");
    write_schema(
        &rig,
        "event.proto",
        PRICED.replace("import \"money.proto\";", "").replace("Tip tip = 3;", ""),
    );
    publish(&rig, r#"{"price": {"currency_code": "EUR"}, "rate": {"scale": 2}}"#);
    tail(&rig).says(&[r#""currency_code":"EUR""#, r#""scale":2"#]);
}

#[test]
fn the_known_protobuf_types_are_encoded_as_their_makers_packages_encode_them() {
    let path = new_folder("known").join("sample.proto");
    let samples = run(&mut peer("known_types.py"));
    assert!(samples.lines().count() > 90);
    for line in samples.lines() {
        let sample: Value = serde_json::from_str(line).unwrap();
        let kind = sample["type"].as_str().unwrap();
        let text = format!("syntax = \"proto3\"; import {}; message M {{ {kind} v = 1; }}", sample["file"]);
        std::fs::write(&path, text).unwrap();
        let schema = outfall::testing::load_schema(&path, None).expect(line);
        let mut encoded = Vec::new();
        schema.encode(json!({ "v": sample["value"] }).to_string().as_bytes(), &mut encoded).expect(line);
        assert_eq!(hex::encode(encoded), sample["hex"], "{line}");
    }
}

#[test]
fn a_schema_that_is_only_bytes_is_written_without_a_length() {
    let registry = RegistryStandIn::start(Product::Confluent);
    let rig = with_contract(&registry.url, "event.avsc", "");
    write_schema(&rig, "event.avsc", r#""bytes""#);
    publish(&rig, r#""AP8=""#);
    assert_eq!(rig.records()[0].value.as_ref().unwrap()[5..], [0x00, 0xff]);
    assert_eq!(read_with_confluent(&rig, &registry.url, "event.avsc", 1), ["00ff"]);
    tail(&rig).says(&["AP8="]);
    assert_verifies(&rig, 1);
}

#[test]
fn karapaces_refusal_of_json_references_is_reported_before_anything_is_registered() {
    let registry = RegistryStandIn::start(Product::Karapace);
    let rig = with_contract(&registry.url, "event.json", "compatibility = 'BACKWARD_TRANSITIVE'");
    let words = ["refers to \"money.json\"", "references are not supported", "Put it all in one file"];
    let money = json!({ "type": "integer" });
    write_schema(&rig, "money.json", &money);
    write_schema(&rig, "event.json", object_with("sum", "money.json"));
    for command in ["check --rows 0", "register"] {
        contracts(&rig, command).exits(1).says(&words);
    }
    rig.stops_with("contract", &words);
    assert!(!registry.was_changed());
    // The same holds if the registry has the imported file already.
    registry.register("money.json", body("JSON", &money, &[])).unwrap();
    contracts(&rig, "check --rows 0").exits(1).says(&words);

    // The advice works.
    let mut whole = object_with("sum", "#/definitions/money");
    whole["definitions"] = json!({ "money": money });
    write_schema(&rig, "event.json", whole);
    publish(&rig, r#"{"sum": 5}"#);
    // Once the subject exists, Karapace refuses the lookup too.
    write_schema(&rig, "event.json", object_with("sum", "money.json"));
    contracts(&rig, "check --rows 0").exits(1).says(&words);
}

#[test]
fn karapace_takes_references_in_the_other_formats() {
    let registry = RegistryStandIn::start(Product::Karapace);
    let rig = with_contract(&registry.url, "event.proto", "");
    write_schema(&rig, "money.proto", TIP);
    write_schema(&rig, "event.proto", PRICED);
    contracts(&rig, "register").succeeds();
    assert_eq!(registry.subjects(), ["money.proto", &subject(&rig)]);
}
