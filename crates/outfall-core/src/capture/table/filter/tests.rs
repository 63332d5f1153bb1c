//! Tests of what a filter refuses. The server tests compare its answers with those of Postgres.

use proptest::prelude::*;

use super::*;
use crate::capture::{TableVersion, Treatment};
use crate::event::{Column, ColumnType, OldRow, TableShape, Value};

/// Each column of this table is named for its type, and `int4` is its key.
fn version() -> TableVersion {
    let column = |base: &str| {
        let details = ColumnType { base: base.into(), labels: vec!["on".into()], ..ColumnType::default() };
        Column::with_type(base.into(), details)
    };
    let types = "int4 text bool enum uuid date timestamp timestamptz bpchar float8";
    let table = crate::testing::table("t", 1).name;
    let shape = TableShape { oid: 1, table, columns: types.split(' ').map(column).collect() };
    TableVersion::of_shape(shape, &["int4".into()], |_| Treatment::Publish)
}

fn bound(text: &str, version: &TableVersion) -> Result<BoundFilter, FilterMismatch> {
    BoundFilter::new(&RowFilter::parse(text).unwrap(), version)
}

#[test]
fn a_filter_outside_the_supported_sql_is_refused_with_its_place() {
    for (text, expected) in [
        ("a = NULL", "must have a number, text in single quotes, TRUE or FALSE at character 5"),
        ("a = b", "at character 5"),
        ("a = 1e3", "at character 5"),
        ("a = 1.2.3", "at character 5"),
        ("a = E'x'", "at character 5"),
        ("é = 'x", "has a quote at character 5 that is never closed"),
        ("1 = a", "must have a column at character 1"),
        ("a LIKE 'x'", "must have AND, OR or its end at character 3"),
        ("a = 1 -- note", "at character 7"),
        ("lower(a) = 'x'", "at character 6"),
        ("a NOT BETWEEN 1 AND 2", "must have IN"),
        ("a IS DISTINCT FROM 1", "must have NULL, TRUE or FALSE"),
        ("a IN ()", "at character 7"),
        ("(a", "must have \")\""),
        ("a AND", "must have a column"),
        (&"(".repeat(4000), "is nested more than 32 levels deep"),
        (&"NOT ".repeat(2000), "is nested more than 32 levels deep"),
        (&"a OR ".repeat(2000), "is longer than 8192 bytes"),
    ] {
        let error = RowFilter::parse(text).unwrap_err();
        assert!(error.contains(expected), "{text}: {error}");
    }
}

#[test]
fn a_comparison_that_postgres_could_answer_differently_is_refused() {
    for text in [
        "text < 'a'",
        "text = 1",
        "text",
        "int4 = '1'",
        "int4 IS TRUE",
        "bool = 't'",
        "enum > 'on'",
        "enum IN ('on', 'of')",
        "uuid = 'a0eebc999c0b4ef8bb6d6bb9bd380a11'",
        "date = '2030-02-30'",
        "date = 'today'",
        "date = '2030-01-01 12:00:00'",
        "timestamp = '2030-01-01 12:00:00+02'",
        "timestamp = '2030-01-01 12:00:00.1234567'",
        "timestamptz = '2030-01-01 12:00:00'",
        "bpchar = 'a'",
        "float8 > 0.1",
    ] {
        assert!(matches!(bound(text, &version()), Err(FilterMismatch::Unsupported { .. })), "{text}");
    }
    assert!(bound("float8 IS NULL OR Bpchar IS NOT NULL", &version()).is_ok());
    assert!(matches!(bound("\"TEXT\" IS NULL", &version()), Err(FilterMismatch::Missing(_))));
}

#[test]
fn an_old_row_is_judged_only_by_values_that_the_wal_has() {
    let row = [Value::Text(b"1"), Value::Text(b"a")];
    let key_only = |is_whole| OldRow { values: vec![Value::Text(b"2"), Value::Null], is_whole };
    let by_key = bound("int4 = 1", &version()).unwrap();
    assert_eq!(by_key.admitted(None, &row), Ok(true));
    assert_eq!(by_key.admitted(Some(&key_only(false)), &row), Ok(false));

    let by_text = bound("text = 'a'", &version()).unwrap();
    assert!(by_text.admitted(None, &row).is_err());
    assert!(by_text.admitted(Some(&key_only(false)), &row).is_err());
    assert_eq!(by_text.admitted(Some(&key_only(true)), &row), Ok(false));
    assert!(by_text.admits(&[row[0], Value::Omitted]).is_err());

    let partitioned = bound("text = 'a'", &TableVersion { is_partitioned: true, ..version() }).unwrap();
    assert_eq!(partitioned.admitted(Some(&key_only(true)), &row), Ok(true));
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn no_filter_and_no_value_causes_a_panic(
        text in "(int4|date|timestamptz|é|\"|'| NOT | IN | OR |[-=<>(),.1 ]|'2030-01-01( 00:00:00Z)?'){0,8}",
        value in "[-+0-9:. TZé]{0,12}|2030-01-01 00:00:00[-+Zé0:]{0,4}",
    ) {
        for text in [&*text, "int4 > 1 OR timestamptz > '2030-01-01 00:00:00Z'", "date = '2030-01-01'"] {
            if let Ok(filter) = RowFilter::parse(text)
                && let Ok(filter) = BoundFilter::new(&filter, &version())
            {
                let _ = filter.admits(&[Value::Text(value.as_bytes()); 10]);
            }
        }
    }
}
