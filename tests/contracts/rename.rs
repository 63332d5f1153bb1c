//! The cases of `outfall contracts rename` that the manual's example does not meet.

use serde_json::json;

use super::{avro, contracts, declare_reader, emit, long_field, long_field_with_default, with_contract};
use crate::rig::*;

fn rename(rig: &Rig, words: &str) -> Finished {
    let mut command = rig.outfall();
    command.args(["contracts", "rename", &rig.connector_path()]).args(words.split(' '));
    Bridge::spawn(&mut command).finish()
}

fn read(rig: &Rig, name: &str) -> String {
    std::fs::read_to_string(rig.folder.join(name)).unwrap()
}

#[test]
fn a_field_of_a_shared_type_is_renamed_for_every_contract_and_place() {
    let mut rig = with_contract("type = 'Moved'\nreaders = 'readers'");
    rig.file.extra_sections += &format!(
        "\n[[contract]]\ntopic = '{}'\ntype = 'Paid'\nschema = 'paid.avsc'\nreaders = 'readers'",
        rig.topic("account")
    );
    // The type's name is its subject, which must be unique because the tests share one registry.
    let money = format!("Money{}", rig.name);
    let file = format!("{money}.avsc");
    let definition = avro(json!([long_field("importe")])).replace("Event", &money) + "\r\n";
    rig.write_file(&file, &definition);
    let lines = json!({ "name": "lines", "type": { "type": "array", "items": money } });
    rig.write_file(
        "event.avsc",
        avro(json!([long_field("importe"), { "name": "sum", "type": money }, lines])),
    );
    rig.write_file(
        "paid.avsc",
        avro(json!([long_field("importe"), { "name": "fee", "type": money }])).replace("Event", "Paid"),
    );
    declare_reader(&rig, "billing", "type = 'Moved'\nreads = ['/lines']");
    declare_reader(&rig, "fees", "type = 'Paid'\nreads = ['/fee/importe']");
    // The first steps need no database.
    rig.file.url = "postgres://u:${env:UNSET}@db/shop".into();

    rename(&rig, "importe cantidad").exits(2).says(&["each have a field", "--type"]);
    rename(&rig, "/sum/imprte cantidad").exits(1).says(&["has the field \"/sum/imprte\""]);
    rename(&rig, "/sum/importe /fee/cantidad").exits(2).says(&["within the same record"]);
    rename(&rig, "/sum/importe 1x").exits(1).says(&["has an illegal name"]);
    rename(&rig, "/sum/importe cantidad --dry-run")
        .succeeds()
        .says(&["Nothing blocks it", "\"/fee/importe\""]);
    assert_eq!(read(&rig, &file), definition);

    let written = rename(&rig, "/sum/importe cantidad --json").succeeds().json();
    assert_eq!(written["step"], "add-new");
    assert!(read(&rig, &file).contains("cantidad") && read(&rig, &file).ends_with("}\r\n"));
    assert!(!read(&rig, "event.avsc").contains("cantidad"));
    rename(&rig, "/sum/importe cantidad").exits(1).says(&[
        "is not registered yet",
        "\"billing\" depends on \"/lines/*/importe\"",
        "\"fees\" depends on \"/fee/importe\"",
    ]);
}

#[test]
fn a_rename_does_not_go_on_while_a_reader_could_get_a_default() {
    let rig = with_contract("readers = 'readers'");
    std::fs::create_dir(rig.folder.join("readers")).unwrap();
    let old = json!({ "name": "importe", "type": ["null", "long"], "default": null });
    rig.write_file("event.avsc", avro(json!([old, long_field_with_default("cantidad", 0)])));
    rename(&rig, "importe cantidad").exits(1).says(&["step 1 of 6", "has a default value"]);

    rig.write_file("event.avsc", avro(json!([old])));
    rename(&rig, "importe cantidad").succeeds();
    rig.catch_up();
    rename(&rig, "importe cantidad").exits(1).says(&["step 2 of 6", "no reader is declared"]);

    declare_reader(&rig, "hasty", "reads = ['/cantidad']");
    emit(&rig, "account", r#"{"importe": 1}"#);
    emit(&rig, "account", r#"{"importe": 2, "cantidad": 3}"#);
    emit(&rig, "account", r#"{"importe": 4, "cantidad": 4}"#);
    rig.catch_up();
    let too_early = "\"hasty\" reads only \"/cantidad\"";
    rename(&rig, "importe cantidad").exits(1).says(&[
        "is in 3 of 3 recent rows",
        "differ in 1 of 3",
        too_early,
    ]);
    // Without the rows, the topic still shows that the producer writes the old name.
    rename(&rig, "importe cantidad --rows 0").exits(1).says(&["step 4 of 6", "the newest record"]);

    emit(&rig, "account", r#"{"cantidad": 5}"#);
    rig.catch_up();
    rig.kafka.set_topic_config(&rig.topic("account"), "retention.ms", "-1");
    wait_for("the topic to keep its records for ever", || {
        let words = ["step 5 of 6", "holds 1 record with only", too_early];
        rename(&rig, "importe cantidad --rows 1").exits(1).says(&words).stdout.contains("can safely stay")
    });
    rig.kafka.delete_records(&rig.topic("account"), 0, 1);
    rename(&rig, "importe cantidad --rows 1").succeeds().says(&["step 6 of 6"]);
    rig.catch_up();
    contracts(&rig, "check").succeeds();
}

#[test]
fn a_field_with_a_default_keeps_both_null_and_its_default_through_a_rename() {
    let rig = with_contract("compatibility = 'FULL_TRANSITIVE'\nreaders = 'readers'");
    rig.write_file(
        "event.avsc",
        avro(json!([{ "name": "moneda", "type": ["string", "null"], "default": "EUR" }])),
    );
    declare_reader(&rig, "billing", "reads = ['/moneda']");
    rig.catch_up();
    rename(&rig, "moneda cur").succeeds().says(&["step 1 of 6"]);
    rig.catch_up();
    declare_reader(&rig, "billing", "optional = ['/moneda', '/cur']");
    rename(&rig, "moneda cur").succeeds().says(&["step 3 of 6"]);
    emit(&rig, "account", r#"{"cur": null}"#);
    emit(&rig, "account", "{}");
    rig.catch_up();
    rename(&rig, "moneda cur").exits(1).says(&["step 5 of 6", "no record needs"]);
    declare_reader(&rig, "billing", "reads = ['/cur']");
    rename(&rig, "moneda cur").succeeds().says(&["step 6 of 6"]);
    emit(&rig, "account", r#"{"cur": null}"#);
    emit(&rig, "account", "{}");
    rig.catch_up();
    // Null is the first branch of both unions until step 6, and then the second branch of the one that is left.
    let bodies = rig.wait_for_records(4).into_iter().map(|record| record.value.unwrap()[5..].to_vec());
    assert_eq!(Vec::from_iter(bodies), [&b"\0\0"[..], b"\0\x02\x06EUR", b"\x02", b"\0\x06EUR"]);
}
