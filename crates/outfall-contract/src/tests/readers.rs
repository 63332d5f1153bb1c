//! Tests that a schema must keep what its readers have declared.

use serde_json::{Value, json};

use super::schemas::avro_record;
use crate::readers::Reader;

#[test]
fn a_reader_is_protected_at_and_below_each_path_that_it_reads() {
    let order = |fields: Value| {
        let line = json!({ "type": "record", "name": "L", "fields": fields });
        avro_record(json!([{ "name": "lines", "type": { "type": "array", "items": line } }]))
    };
    let old = order(json!([{ "name": "sku", "type": "string" }, { "name": "count", "type": "int" }]));
    let new = order(json!([{ "name": "count", "type": "long" }, { "name": "note", "type": "string" }]));
    for (path, expected) in [
        ("/lines/*/note", ""),
        ("/lines/*/sku", "\"/lines/*/sku\", which this schema removes"),
        ("/lines/*/count", "\"/lines/*/count\", which this schema changes from int to long"),
        ("", "\"/lines/*/sku\", which this schema removes"),
        ("/line", "\"/line\", which is not in this schema, though it has \"lines\""),
    ] {
        let reader = Reader {
            service: "s".into(),
            owner: None,
            reads: vec![path.into()],
            optional: Vec::new(),
            file: String::new(),
        };
        assert_eq!(reader.broken_fields(Some(&old), &new).concat(), expected);
    }
}
