//! Events that no contract covers, and `outfall contracts validate`.

use serde_json::json;

use super::{avro, contracts, long_field, with_contract};
use crate::rig::*;

#[test]
fn an_event_without_a_contract_does_not_reach_an_encoded_topic_unless_its_type_is_listed() {
    let mut rig = with_contract("type = 'Moved'");
    rig.write_file("event.avsc", avro(json!([long_field("n")])));
    rig.catch_up();
    let rows =
        "('other', 'Movd', '1'), ('account', 'Movd', NULL), ('account', 'Movd', '3'), ('account', NULL, '4')";
    rig.pg.execute(&format!("INSERT INTO outbox (aggregatetype, type, payload) VALUES {rows}"));
    let misspelled = "no contract for the type \"Movd\" (there is one for \"Moved\")";
    rig.stops_with("bad-event", &["id \"3\"", misspelled, "`unchecked_types`"]);
    contracts(&rig, "check").exits(1).says(&["no contract covers 2 recent rows"]);

    rig.file.extra_sections += "\nunchecked_types = ['Movd']";
    rig.stops_with("bad-event", &["id \"4\"", "an event without a type"]);
    rig.file.extra_sections = rig.file.extra_sections.replace("['Movd']", "['*']");
    rig.catch_up();
    contracts(&rig, "check").succeeds();
    let values = Vec::from_iter(rig.records().into_iter().map(|record| record.value));
    assert_eq!(values, [None, Some(b"3".to_vec()), Some(b"4".to_vec())]);
}

#[test]
fn validate_checks_payloads_with_no_server_and_no_secret() {
    let folder = new_folder("validate");
    let contract = |name: &str| {
        format!("[[contract]]\ntopic = 'outbox.event.a'\ntype = '{name}'\nschema = '{name}.avsc'\n")
    };
    let file = "[postgres]\nurl = 'postgres://u:${env:UNSET}@127.0.0.1:1/shop'\n[kafka]\nbrokers = '127.0.0.1:1'\n\
                [[outbox]]\ntable = 'public.outbox'\n[registry]\nurl = 'http://127.0.0.1:1'\n";
    let utf16 = Vec::from_iter("\u{feff}{\"n\": 1}\r\n".encode_utf16().flat_map(u16::to_le_bytes));
    for (name, content) in [
        ("shop.toml", format!("{file}{}{}", contract("Moved"), contract("Paid")).into_bytes()),
        ("Moved.avsc", avro(json!([long_field("n")])).into()),
        ("Paid.avsc", avro(json!([])).replace("Event", "Paid").into()),
        ("good", "\u{feff} {\r\n  \"n\": 1\r\n}\r\n\r\n{\"n\": \"2\"}".into()),
        ("utf16", utf16),
        ("bad", format!("{{\"n\": 1}}\n\n{{\"n\": \"{SECRET_MARKER}\"}}\n{{}}\n{{\"n\": ").into()),
        ("empty", b" \n".to_vec()),
    ] {
        std::fs::write(folder.join(name), content).unwrap();
    }
    let validate = |words: &str| {
        let mut command = outfall();
        command.args(["contracts", "validate", "shop.toml"]).args(words.split(' ')).current_dir(&folder);
        Bridge::spawn(command.stdin(std::fs::File::open(folder.join("good")).unwrap())).finish()
    };
    validate("--type Moved").succeeds().says(&["2 payloads, ok"]);
    validate("--type Moved good utf16").succeeds().says(&["3 payloads, ok"]);
    validate("--type Moved bad good").exits(1).says(&[
        "bad, line 3: \"/n\" must be a whole number",
        "bad, line 4: \"/n\" is missing",
        "bad, line 5: the payload is not JSON",
        "6 payloads, 3 invalid",
    ]);
    assert_eq!(validate("--type Paid --json").exits(1).json()["failures"][1]["path"], "/n");
    validate("--type Movd").exits(1).says(&["there is one for \"Moved\""]);
    validate("--topic elsewhere").exits(1).says(&["\"elsewhere\" has no contract"]);
    validate("good").exits(2).says(&["Choose one with --type"]);
    validate("--type Moved empty").exits(2).says(&["empty holds no payload"]);
    validate("--type Moved absent").exits(2).says(&["absent cannot be read"]);
}
