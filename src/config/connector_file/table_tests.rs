//! Tests that the keys of a `[[table]]` section give the right records.
//!
//! These tests are here and not beside the encoder, because the encoder's crate cannot read a connector file.

use outfall_core::capture::{ChangeEncoder, ChangeOrigin, Routing, TableConfig, TableMismatch, TableVersion};
use outfall_core::event::{Batch, Column, ColumnType, OldRow, RowChange, TableShape, Value};
use outfall_core::fault::Fault;

use super::parse;
use crate::config::{Environment, Loaded, WorkerDefaults};

fn load(keys: &str) -> Loaded {
    let text = format!(
        "[postgres]\nurl = 'postgres://a@b/c'\n[kafka]\nbrokers = 'k:1'\n[[table]]\ntable = 't'\n{keys}"
    );
    let path = "shop.toml".as_ref();
    let defaults = WorkerDefaults::default();
    parse(&text, path, &Environment::for_file(path, &defaults))
}

fn table_config(keys: &str) -> TableConfig {
    let loaded = load(keys);
    assert_eq!(loaded.problems, []);
    loaded.connector.unwrap().tables.remove(0)
}

/// Builds the encoder for the table `t (id, a, b)`.
fn encoder(keys: &str) -> Result<ChangeEncoder, TableMismatch> {
    let column = |(name, base): (&str, &str)| {
        Column::with_type(name.into(), ColumnType { base: base.into(), ..ColumnType::default() })
    };
    encoder_for(keys, [("id", "int4"), ("a", "text"), ("b", "text")].map(column).into())
}

fn encoder_for(keys: &str, columns: Vec<Column>) -> Result<ChangeEncoder, TableMismatch> {
    let shape = TableShape { oid: 1, table: outfall_core::testing::table("t", 1).name, columns };
    let config = table_config(keys);
    let names = [shape.table.clone()];
    let version = TableVersion::of_shape(shape, &["id".into()], |column| config.treatment(&names, column));
    ChangeEncoder::new(0, &config, &Routing::default(), &version, "db")
}

/// `published` is how many of the change's records an earlier run has already published.
fn encode(encoder: &ChangeEncoder, change: &RowChange<'_>, published: u64) -> Result<Batch, Fault> {
    let mut batch = Batch::default();
    let origin = ChangeOrigin { published_positions: published, ..ChangeOrigin::default() };
    encoder.write_change(change, &origin, &mut batch).map(|()| batch)
}

fn text(bytes: Option<&[u8]>) -> String {
    String::from_utf8_lossy(bytes.unwrap_or(b"-")).into_owned()
}

/// Encodes a change of the table `t (id, a, b)`, and returns a line with each record's index, key and value.
fn records(keys: &str, change: &RowChange<'_>, published: u64) -> Vec<String> {
    encode(&encoder(keys).unwrap(), change, published)
        .unwrap()
        .events()
        .map(|event| format!("{} {} {}", event.position().index, text(event.key()), text(event.value())))
        .collect()
}

/// Returns the row with these values, which spaces separate.
fn row(values: &str) -> Vec<Value<'_>> {
    values.split(' ').map(|value| Value::Text(value.as_bytes())).collect()
}

fn update<'a>(old: &'a str, new: &'a str) -> RowChange<'a> {
    RowChange::Update(Some(OldRow { values: row(old), is_whole: true }), row(new))
}

#[test]
fn a_run_that_resumes_inside_a_key_change_encodes_only_the_remaining_records() {
    let old = OldRow { values: vec![Value::Text(b"1"), Value::Null, Value::Null], is_whole: false };
    let change = RowChange::Update(Some(old), vec![Value::Text(b"2"), Value::Null, Value::Unsent]);
    let all = [
        r#"0 {"id":1} {"id":1,"a":null,"b":null,"__deleted":"true"}"#,
        r#"1 {"id":1} -"#,
        r#"2 {"id":2} {"id":2,"a":null,"b":"?","__deleted":"false"}"#,
    ];
    for published in 0..4 {
        let keys = "format = 'flat'\ndeletes = 'mark'\ntombstones = true\nunavailable = '?'";
        assert_eq!(records(keys, &change, published), all[published as usize..]);
    }
    assert_eq!(records("format = 'flat'\noperations = 'update, delete'", &change, 0), [r#"0 {"id":1} -"#]);
}

#[test]
fn each_format_separates_its_fields_whatever_they_contain() {
    let change = RowChange::Insert(vec![Value::Text(b"1"), Value::Text(b"{"), Value::Null]);
    for (keys, expected) in [
        (
            "key_format = 'string'\npayload_format = 'string'\nadd_fields = { o = 'op' }",
            "0 Struct{id=1} Struct{id=1,a={,o=c}",
        ),
        ("key_format = 'raw'\ncolumns = ['id', 'public.t.B']", r#"0 1 {"id":1,"b":null}"#),
        ("key = 'a, id'\nkey_format = 'raw'\nexcept_columns = 'b'", r#"0 {"a":"{","id":1} {"id":1,"a":"{"}"#),
        (
            "key = [{ tables = 't', columns = 'a' }, { tables = 'u', columns = 'b' }, { tables = '.*', columns = 'id, a' }]\ncolumns = ['id', 'a']",
            r#"0 {"a":"{","id":1} {"id":1,"a":"{"}"#,
        ),
        ("key = false\nexcept_columns = '.*'\nadd_fields = { t = 'table' }", r#"0 - {"t":"t"}"#),
    ] {
        assert_eq!(records(&format!("format = 'flat'\n{keys}"), &change, 0), [expected]);
    }
}

#[test]
fn a_value_that_looks_like_the_start_of_a_struct_keeps_the_comma_after_it() {
    let change = RowChange::Insert(vec![Value::Text(b"1"), Value::Text(b"Struct{"), Value::Text(b"x")]);
    let records = records("format = 'flat'\npayload_format = 'string'", &change, 0);
    assert_eq!(records, [r#"0 {"id":1} Struct{id=1,a=Struct{,b=x}"#]);
}

#[test]
fn an_update_across_the_filter_shows_only_the_admitted_row_at_fixed_positions() {
    let keys = "where = \"a = 'in'\"\nmetadata = 'b'";
    for (change, expected) in [
        (update("1 in x", "1 in y"), "0"),
        (update("1 in x", "2 in y"), "012"),
        (update("1 in x", "1 out hidden"), "01"),
        (update("1 in x", "777 out hidden"), "01"),
        (update("1 out hidden", "1 in y"), "2"),
        (update("777 out hidden", "1 in y"), "2"),
        (update("1 out hidden", "777 out hidden"), ""),
    ] {
        for published in 0..3 {
            let batch = encode(&encoder(keys).unwrap(), &change, published).unwrap();
            let indexes = String::from_iter(batch.events().map(|event| event.position().index.to_string()));
            assert_eq!(
                indexes,
                expected.trim_start_matches(|c: char| c.to_digit(10) < Some(published as u32))
            );
            for event in batch.events() {
                let headers =
                    event.headers().filter(|(name, _)| *name != b"commit-time").map(|(_, value)| value);
                let all = String::from_iter(headers.chain([event.key(), event.value()]).map(text));
                assert!(!all.contains("hidden") && !all.contains("777"), "{all}");
            }
        }
    }
}

#[test]
fn a_masked_column_is_a_plain_string_in_the_schema() {
    let details = ColumnType {
        base: "enum".into(),
        labels: vec!["hidden".into()],
        is_required: true,
        default: Some("'hidden'::mood".into()),
        ..ColumnType::default()
    };
    let keys = "key = false\nformat = 'flat'\npayload_format = 'json-with-schema'\nmask = { columns = 'a', truncate = 1 }";
    let encoder = encoder_for(keys, vec![Column::with_type("a".into(), details)]).unwrap();
    let batch = encode(&encoder, &RowChange::Insert(row("hidden")), 0).unwrap();
    let value: serde_json::Value =
        serde_json::from_slice(batch.last_event().unwrap().value().unwrap()).unwrap();
    assert_eq!(
        value["schema"]["fields"],
        serde_json::json!([{ "type": "string", "optional": false, "field": "a" }])
    );
    assert_eq!(value["payload"]["a"], "h");
}

#[test]
fn a_masked_column_is_in_a_key_only_as_a_hash_and_by_choice() {
    let hashed = "mask = { columns = 'id', hash = 's' }";
    assert!(matches!(encoder(hashed), Err(TableMismatch::HashedKey(_))));
    for mask in ["truncate = 9", "replace = ''"] {
        let keys = format!("excluded_key = 'keep'\nmask = {{ columns = 'id', {mask} }}");
        assert!(matches!(encoder(&keys), Err(TableMismatch::CollidingKey(_))));
    }
    let also_excluded = encoder(&format!("{hashed}\nexcluded_key = 'keep'\ncolumns = 'a'"));
    assert!(matches!(also_excluded, Err(TableMismatch::ExcludedKeyBesideMasks(_))));
    let as_metadata = encoder("metadata = 'a'\nmask = { columns = 'a', hash = 's' }");
    assert!(matches!(as_metadata, Err(TableMismatch::MaskedMetadata(_))));

    let keys =
        format!("{hashed}\nexcluded_key = 'keep'\nkey_format = 'raw'\nformat = 'flat'\ncolumns = 'id'");
    let record = records(&keys, &RowChange::Insert(row("1 a b")), 0).remove(0);
    let hash = &record[2..66];
    assert_eq!(record, format!(r#"0 {hash} {{"id":"{hash}"}}"#));
}

#[test]
fn a_value_that_is_too_large_is_needed_only_if_a_record_or_the_filter_depends_on_it() {
    let change = RowChange::Insert(vec![Value::Text(b"1"), Value::Omitted, Value::Null]);
    for (keys, is_needed) in [
        ("mask = { columns = 'a', replace = '*' }", false),
        ("mask = { columns = 'a', truncate = 1 }", true),
        ("mask = { columns = 'a', hash = 's' }", true),
        ("where = 'id = 2'", false),
        ("except_columns = 'a'\nwhere = 'a IS NOT NULL'", false),
        ("except_columns = 'a'\nwhere = \"a = ''\"", true),
    ] {
        let encoder = encoder(keys).unwrap();
        assert_eq!(encoder.needs_omitted_value(&change), is_needed, "{keys}");
        assert_eq!(encode(&encoder, &change, 0).is_err(), is_needed, "{keys}");
    }
}

#[test]
fn a_fault_names_the_key_without_its_protected_columns_and_blames_metadata_only_for_metadata() {
    let keys = "key = 'id, a'\nexcept_columns = 'a'\nexcluded_key = 'keep'\nmetadata = 'b'";
    let fault =
        |values| encode(&encoder(keys).unwrap(), &RowChange::Insert(values), 0).unwrap_err().to_string();
    let of_metadata = fault(row("7 private [1]"));
    assert!(of_metadata.contains(r#"with the key (id = "7", a = <hidden>)"#), "{of_metadata}");
    assert!(of_metadata.contains("metadata = false"));
    let of_key = fault(vec![Value::Omitted, Value::Text(b"private"), Value::Text(b"[1]")]);
    assert!(!of_key.contains("metadata") && !of_key.contains("private"), "{of_key}");
}

#[test]
fn a_bad_mask_or_filter_is_a_problem_in_the_file() {
    for (keys, expected) in [
        ("mask = { columns = 'a', hash = ' ' }", "text that is not empty"),
        ("mask = { columns = 'a' }", "exactly one of"),
        ("mask = { columns = 'a', hash = 's', truncate = 1 }", "exactly one of"),
        ("mask = { columns = 'a', truncate = 0 }", "a whole number"),
        ("mask = { columns = 'a, b', truncate = 1 }", "several names"),
        ("mask = { columns = [], truncate = 1 }", "is empty"),
        ("mask = { truncate = 1 }", "is missing"),
        ("mask = ['a']", "a table of keys"),
        ("where = 'a ='", "at character 4"),
    ] {
        let loaded = load(keys);
        assert!(loaded.problems.iter().any(|problem| problem.cause.contains(expected)), "{keys}");
    }
}

#[test]
fn the_content_digest_changes_with_every_mask_and_filter() {
    let all = [
        "",
        "mask = { columns = 'a', hash = 's' }",
        "mask = { columns = 'a', hash = 't' }",
        "mask = { columns = 'b', hash = 't' }",
        "mask = { columns = 'b', truncate = 1 }",
        "mask = { columns = 'b', replace = '1' }",
        "where = 'id = 1'",
        "where = 'id > 1'",
        "where = 'NOT id = 1'",
    ];
    let digest = |keys| table_config(keys).content_digest();
    assert_eq!(std::collections::BTreeSet::from(all.map(digest)).len(), all.len());
    assert_eq!(digest(""), "");
    assert_eq!(digest("where = 'not (ID=1)'"), digest("where = 'NOT id = 1'"));
}
