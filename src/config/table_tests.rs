use outfall_core::capture::{ChangeEncoder, ChangeOrigin};
use outfall_core::capture::{Routing, TableConfig};
use outfall_core::event::{Batch, RowChange, Value};
use outfall_core::event::{Column, ColumnType, OldRow, TableShape};

use super::connector_file;
use super::substitute::Environment;
use super::worker::Defaults;

fn settings(keys: &str) -> TableConfig {
    let text = format!(
        "[postgres]\nurl = 'postgres://a@b/c'\n[kafka]\nbrokers = 'k:1'\n[[table]]\ntable = 't'\n{keys}"
    );
    let (path, defaults) = ("shop.toml".as_ref(), Defaults::default());
    let loaded = connector_file::parse(&text, path, &Environment::of_file(path, &defaults));
    assert_eq!(loaded.problems, []);
    loaded.connector.unwrap().tables.remove(0)
}

/// Each record's index, key and value.
fn record(keys: &str, change: &RowChange<'_>, published: u64) -> Vec<String> {
    let column = |(name, base): (&str, &str)| {
        Column::of(name.into(), ColumnType { base: base.into(), ..ColumnType::default() })
    };
    let shape = TableShape {
        oid: 1,
        table: outfall_core::testing::table("t", 1).name,
        columns: [("id", "int4"), ("a", "text"), ("b", "text")].map(column).into(),
    };
    let (recorder, mut batch) = (
        ChangeEncoder::new(0, &settings(keys), &Routing::default(), &shape, &["id".into()], "db").unwrap(),
        Batch::default(),
    );
    recorder.record(change, &ChangeOrigin { published, ..ChangeOrigin::default() }, &mut batch).unwrap();
    let text = |bytes: Option<&[u8]>| String::from_utf8_lossy(bytes.unwrap_or(b"-")).into_owned();
    batch
        .events()
        .map(|event| format!("{} {} {}", event.position().index, text(event.key()), text(event.value())))
        .collect()
}

#[test]
fn a_run_that_starts_inside_a_change_of_key_makes_only_its_remaining_records() {
    let old = OldRow { values: vec![Value::Text(b"1"), Value::Null, Value::Null], is_whole: false };
    let change = RowChange::Update(Some(old), vec![Value::Text(b"2"), Value::Null, Value::Unsent]);
    let all = [
        r#"0 {"id":1} {"id":1,"a":null,"b":null,"__deleted":"true"}"#,
        r#"1 {"id":1} -"#,
        r#"2 {"id":2} {"id":2,"a":null,"b":"?","__deleted":"false"}"#,
    ];
    for published in 0..4 {
        assert_eq!(
            record(
                "format = 'flat'\ndeletes = 'mark'\ntombstones = true\nunavailable = '?'",
                &change,
                published
            ),
            all[published as usize..]
        );
    }
    assert_eq!(record("format = 'flat'\noperations = 'update, delete'", &change, 0), [r#"0 {"id":1} -"#]);
}

#[test]
fn each_format_sets_its_members_apart_whatever_they_hold() {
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
        assert_eq!(record(&format!("format = 'flat'\n{keys}"), &change, 0), [expected]);
    }
}
