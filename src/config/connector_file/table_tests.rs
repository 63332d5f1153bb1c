//! Tests that the keys of a `[[table]]` section give the right records.
//!
//! These tests are here and not beside the encoder, because the encoder's crate cannot read a connector file.

use outfall_core::capture::{ChangeEncoder, ChangeOrigin, Routing, TableConfig, TableVersion};
use outfall_core::event::{Batch, Column, ColumnType, OldRow, RowChange, TableShape, Value};

use super::parse;
use crate::config::{Environment, WorkerDefaults};

fn table_config(keys: &str) -> TableConfig {
    let text = format!(
        "[postgres]\nurl = 'postgres://a@b/c'\n[kafka]\nbrokers = 'k:1'\n[[table]]\ntable = 't'\n{keys}"
    );
    let path = "shop.toml".as_ref();
    let defaults = WorkerDefaults::default();
    let loaded = parse(&text, path, &Environment::for_file(path, &defaults));
    assert_eq!(loaded.problems, []);
    loaded.connector.unwrap().tables.remove(0)
}

/// Encodes a change of the table `t (id, a, b)`, and returns a line with each record's index, key and value.
///
/// `published` is how many of the change's records an earlier run has already published.
fn records(keys: &str, change: &RowChange<'_>, published: u64) -> Vec<String> {
    let column = |(name, base): (&str, &str)| {
        Column::with_type(name.into(), ColumnType { base: base.into(), ..ColumnType::default() })
    };
    let shape = TableShape {
        oid: 1,
        table: outfall_core::testing::table("t", 1).name,
        columns: [("id", "int4"), ("a", "text"), ("b", "text")].map(column).into(),
    };
    let config = table_config(keys);
    let names = [shape.table.clone()];
    let version = TableVersion::of_shape(shape, &["id".into()], |column| config.treatment(&names, column));
    let encoder = ChangeEncoder::new(0, &config, &Routing::default(), &version, "db").unwrap();
    let mut batch = Batch::default();
    encoder
        .write_change(
            change,
            &ChangeOrigin { published_positions: published, ..ChangeOrigin::default() },
            &mut batch,
        )
        .unwrap();
    let text = |bytes: Option<&[u8]>| String::from_utf8_lossy(bytes.unwrap_or(b"-")).into_owned();
    batch
        .events()
        .map(|event| format!("{} {} {}", event.position().index, text(event.key()), text(event.value())))
        .collect()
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
