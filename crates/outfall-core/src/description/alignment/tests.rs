//! Tests how a change's columns are matched with the columns of a table's description.

use super::*;
use crate::description::DroppedColumn;
use crate::event::{Column, ColumnKind};

/// A table as a list of columns by number. Each is a name, or `None` once dropped, with the transaction that last
/// changed it.
type Columns = Vec<(Option<String>, u32)>;

fn definition(columns: &Columns) -> TableDefinition {
    let mut table: TableDefinition = serde_json::from_str(
        r#"{"oid": 1, "name": {"schema": "public", "name": "t"}, "attributes": [], "storage": []}"#,
    )
    .unwrap();
    for (number, (name, xid)) in (1..).zip(columns.iter().cloned()) {
        let Some(name) = name else {
            table.dropped_columns.push(DroppedColumn { number, xid });
            continue;
        };
        table.attributes.push(Attribute {
            number,
            column: Column::new(&name, ColumnKind::Other),
            type_oid: 25,
            type_modifier: -1,
            collation: 0,
            type_fields: Vec::new(),
            is_generated: false,
            xid,
            has_stored_default: false,
            was_altered_after_table: false,
        });
    }
    table
}

/// Parses a text such as `id@1 -@7`, in which `-` is a dropped column and the number is a transaction id.
fn parse(text: &str) -> TableDefinition {
    let column = |word: &str| {
        let (name, xid) = word.split_once('@').unwrap();
        ((name != "-").then(|| name.to_owned()), xid.parse().unwrap())
    };
    definition(&text.split(' ').map(column).collect())
}

fn message<'a>(names: impl Iterator<Item = &'a str>) -> Vec<RelationColumn> {
    let column =
        |name: &str| RelationColumn { name: name.into(), type_oid: 25, modifier: -1, is_in_identity: false };
    names.map(column).collect()
}

#[test]
fn a_column_has_several_candidates_only_if_the_readings_allow_them() {
    // The reading before, the message of the transaction 5, the reading after, and then each column's possible and
    // likely numbers.
    let cases = [
        ("id@1 ssn@1", "id tax", "id@1 tax@4 note@6", "[1]/[1] [2]/[2]"),
        ("a@1 b@1", "b a", "a@8 b@8", "[1]/[1] [2]/[2]"),
        ("id@1 ssn@1 name@1", "id name note", "id@1 -@4 name@1 note@4", "[1]/[1] [3]/[3] [4]/[4]"),
        ("id@1 ssn@1", "id note", "id@1 -@4 note@4", "[1]/[1] [2, 3]/[3]"),
        ("id@1 ssn@1", "id ssn", "id@1 -@6 note@6", "[1]/[1] [2, 3]/[2]"),
        // A long transaction made this migration, so the ids mislead. The name then decides what is likely.
        ("id@1 ssn@1", "id ssn", "id@1 -@3 note@3", "[1]/[1] [2, 3]/[2]"),
        // A publication's column list has left `ssn` out.
        ("id@1 ssn@1 name@1", "id name", "id@1 ssn@1 name@1", "[1]/[1] [3]/[3]"),
    ];
    for (before, names, after, expected) in cases {
        let bounds = Bounds { before: Some(&parse(before)), after: Some(&parse(after)) };
        let found = align(&message(names.split(' ')), bounds, 5);
        let found = found.iter().map(|column| format!("{:?}/{:?}", column.possible, column.likely));
        assert_eq!(Vec::from_iter(found).join(" "), expected, "{names} between {before} and {after}");
    }
}

/// Adds, drops or renames a random column. Few names are in use, so columns often take each other's.
fn migrate(columns: &mut Columns, xid: u32, random: &mut fastrand::Rng) {
    let name = Some(format!("c{}", random.u8(..7)));
    let is_name_free = columns.iter().all(|(used, _)| *used != name);
    let index = random.usize(..columns.len());
    match random.u8(..3) {
        0 if is_name_free => columns.push((name, xid)),
        1 if is_name_free && columns[index].0.is_some() => columns[index] = (name, xid),
        2 if columns[index].0.is_some() => columns[index] = (None, xid),
        _ => {}
    }
}

#[test]
fn the_true_number_is_always_possible_whatever_the_order_of_the_transaction_ids() {
    let mut random = fastrand::Rng::with_seed(7);
    for case in 0..5000 {
        let mut columns = Columns::from_iter((0..4).map(|n| (Some(format!("c{n}")), 1)));
        let mut xids = Vec::from_iter(2..30);
        random.shuffle(&mut xids);
        let mut stages = Vec::new();
        for _ in 0..3 {
            for _ in 0..random.u8(..8) {
                migrate(&mut columns, xids.pop().unwrap(), &mut random);
            }
            stages.push(definition(&columns));
        }
        let written = &stages[1].attributes;
        let bounds = Bounds { before: Some(&stages[0]), after: Some(&stages[2]) };
        let found = align(&message(written.iter().map(|a| &*a.column.name)), bounds, xids[0]);
        for (attribute, candidates) in written.iter().zip(found) {
            assert!(candidates.possible.contains(&attribute.number), "case {case}");
            assert!(
                candidates.likely.iter().all(|number| candidates.possible.contains(number)),
                "case {case}"
            );
        }
    }
}
