//! The types and keys of a table's columns.
//!
//! The stream gives only each column's name and type OID, as they were when the row was written. Everything else
//! comes from the catalog, which shows the table as it is today. The two differ if the table was altered in between.

use outfall_core::capture::typed::money_modifier;
use outfall_core::event::{Column, ColumnType};
use outfall_core::fault::Fault;
use outfall_core::pgoutput::{Relation, RelationColumn};
use tokio_postgres::types::Type;

use crate::postgres::error::Error;
use crate::postgres::row::Row;
use crate::postgres::session::Session;

const DOING: &str = "read the catalog";

/// A column as the catalog describes it.
#[derive(Clone, Debug)]
pub struct Attribute {
    pub column: Column,
    pub is_generated: bool,
    /// The column's position in the primary key, counted from 1.
    pub primary_key_position: Option<u32>,
    /// The column's position in the index of REPLICA IDENTITY USING INDEX.
    pub identity_position: Option<u32>,
    /// The column's position in the first unique index, by name, that has no expression or predicate.
    unique_index_position: Option<u32>,
    /// The declared type, before domains and arrays are resolved.
    type_oid: u32,
    type_modifier: i32,
    collation: u32,
    /// The database's [`Session::money_scale`].
    money_scale: i32,
}

/// Reads the table's columns, in order. The result is empty if the table does not exist.
pub async fn read(session: &Session, table_oid: u32) -> Result<Vec<Attribute>, Fault> {
    let sql = format!(
        "WITH RECURSIVE typed(attnum, type, modifier, is_array, depth) AS ( \
           SELECT attnum, atttypid, atttypmod, false, 0 FROM pg_attribute WHERE attrelid = {table_oid} AND attnum > 0 AND NOT attisdropped \
           UNION ALL SELECT attnum, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END, \
             CASE modifier WHEN -1 THEN typtypmod ELSE modifier END, is_array OR typtype <> 'd', depth + 1 \
           FROM typed JOIN pg_type t ON t.oid = type WHERE typtype = 'd' OR (typoutput = 'array_out'::regproc AND NOT is_array \
             AND (SELECT typdelim FROM pg_type WHERE oid = t.typelem) = ',')) \
         SELECT DISTINCT ON (attnum) attname, \
           CASE WHEN typtype = 'e' THEN 'enum' WHEN typnamespace = 'pg_catalog'::regnamespace \
             OR (typtype = 'b' AND typname IN ('hstore', 'ltree')) THEN typname ELSE '' END, \
           nullif(modifier, -1), is_array, (SELECT json_agg(enumlabel ORDER BY enumsortorder) FROM pg_enum WHERE enumtypid = t.oid), attnotnull, \
           (SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = attrelid AND adnum = attnum), attgenerated <> '', \
           (SELECT array_position(conkey, attnum) FROM pg_constraint WHERE conrelid = attrelid AND contype = 'p'), atttypid, atttypmod, \
           (SELECT array_position(indkey[0:indnkeyatts - 1], attnum) FROM pg_index WHERE indrelid = attrelid AND indisreplident), \
           (SELECT array_position(indkey[0:indnkeyatts - 1], attnum) FROM pg_index JOIN pg_class i ON i.oid = indexrelid WHERE indrelid = attrelid \
             AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL ORDER BY i.relname LIMIT 1), attcollation \
         FROM typed JOIN pg_attribute USING (attnum) JOIN pg_type t ON t.oid = type WHERE attrelid = {table_oid} ORDER BY attnum, depth DESC"
    );
    session.query(DOING, &sql).await?.iter().map(|row| parse_attribute(row, session.money_scale)).collect()
}

fn parse_attribute(row: &Row, money_scale: i32) -> Result<Attribute, Fault> {
    let labels = match row.optional::<String>(4)? {
        Some(json) => serde_json::from_str(&json)
            .map_err(|_| Error::Protocol("an enum's labels in another form").fault(DOING))?,
        None => Vec::new(),
    };
    let base: String = row.get(1)?;
    let details = ColumnType {
        modifier: money_modifier(&base, money_scale).or(row.optional(2)?),
        base,
        is_array: row.flag(3),
        labels,
        is_required: row.flag(5),
        default: row.optional(6)?,
    };
    Ok(Attribute {
        column: Column::with_type(row.get(0)?, details),
        is_generated: row.flag(7),
        primary_key_position: row.optional(8)?,
        type_oid: row.get(9)?,
        type_modifier: row.get(10)?,
        identity_position: row.optional(11)?,
        unique_index_position: row.optional(12)?,
        collation: row.get(13)?,
        money_scale,
    })
}

/// Returns the names of an index's columns, in the index's order. `position` gives a column's position in the index.
fn index_columns(catalog: &[Attribute], position: fn(&Attribute) -> Option<u32>) -> Vec<String> {
    let mut columns: Vec<(u32, String)> = catalog
        .iter()
        .filter_map(|attribute| Some((position(attribute)?, attribute.column.name.clone())))
        .collect();
    columns.sort();
    columns.into_iter().map(|(_, name)| name).collect()
}

pub fn primary_key(catalog: &[Attribute]) -> Vec<String> {
    index_columns(catalog, |attribute| attribute.primary_key_position)
}

/// Returns the columns that identify a row, and that every update and delete carries: those of the replica
/// identity's index, or else the primary key.
pub fn row_key(catalog: &[Attribute]) -> Vec<String> {
    let identity = index_columns(catalog, |attribute| attribute.identity_position);
    if identity.is_empty() { primary_key(catalog) } else { identity }
}

/// Returns the types and collations of the [`row_key`], as text. If the text changes, rows may sort differently.
/// Checkpoints store this text, so its form must not change.
pub fn row_key_types(catalog: &[Attribute]) -> String {
    let key = row_key(catalog);
    let types: Vec<String> = catalog
        .iter()
        .filter(|attribute| key.contains(&attribute.column.name))
        .map(|attribute| {
            format!("{}/{}/{}", attribute.type_oid, attribute.type_modifier, attribute.collation)
        })
        .collect();
    types.join(" ")
}

/// Returns the key that Debezium would choose: the primary key, or else a unique index.
pub fn declared_key(catalog: &[Attribute]) -> Vec<String> {
    let primary = primary_key(catalog);
    if primary.is_empty() {
        index_columns(catalog, |attribute| {
            attribute.unique_index_position.filter(|_| !attribute.is_generated)
        })
    } else {
        primary
    }
}

/// Returns the [`row_key`] of the table as the stream describes it in `relation`, which may be older than `catalog`.
/// Returns `None` if the key cannot be determined, and an empty list if the table had no key.
pub fn streamed_row_key(relation: &Relation, catalog: &[Attribute]) -> Option<Vec<String>> {
    let current_key = row_key(catalog);
    // The stream marks the key's columns, except under REPLICA IDENTITY FULL. It does not give their order.
    if !relation.has_full_identity {
        let mut marked: Vec<String> = relation
            .columns
            .iter()
            .filter(|column| column.is_in_identity)
            .map(|column| column.name.clone())
            .collect();
        marked.sort_by_key(|name| current_key.iter().position(|known| known == name).unwrap_or(usize::MAX));
        // The table may have a key even if no column is marked, since a deferrable key is not a replica identity.
        if !marked.is_empty() {
            return Some(marked);
        }
    }
    let streamed_key: Option<Vec<String>> = current_key
        .iter()
        .map(|name| streamed_column(relation, catalog, name).map(|column| column.name.clone()))
        .collect();
    match streamed_key {
        None if !relation.has_full_identity => Some(Vec::new()),
        key => key,
    }
}

/// Finds the column of `relation` that the catalog calls `name`. If none has that name, it may have been renamed:
/// the column at the same position is taken, if it has the same type and the catalog does not know its name.
fn streamed_column<'a>(
    relation: &'a Relation,
    catalog: &[Attribute],
    name: &str,
) -> Option<&'a RelationColumn> {
    if let Some(column) = relation.columns.iter().find(|column| column.name == name) {
        return Some(column);
    }
    // The stream leaves generated columns out.
    let mut current = catalog.iter().filter(|attribute| !attribute.is_generated);
    let (position, attribute) =
        current.clone().enumerate().find(|(_, attribute)| attribute.column.name == name)?;
    let candidate = relation.columns.get(position)?;
    let is_name_gone = current.all(|attribute| attribute.column.name != candidate.name);
    (is_name_gone && candidate.type_oid == attribute.type_oid).then_some(candidate)
}

/// Returns the default Kafka key of an ordinary table. That is its [`declared_key`], unless it has none or deletes
/// would not carry it. Then it is the [`row_key`].
pub fn default_record_key<'a>(declared: &'a [String], row_key: &'a [String]) -> &'a [String] {
    let is_carried = !declared.is_empty() && declared.iter().all(|name| row_key.contains(name));
    if is_carried || row_key.is_empty() { declared } else { row_key }
}

/// Describes a column of the stream. The description comes from the catalog if that has a column of the same name
/// and type, and otherwise from the type's OID alone.
///
/// If the column's type is a domain, `domain` is the name of the built-in type that the stream gave for it.
pub fn describe(streamed: &RelationColumn, domain: Option<&str>, catalog: &[Attribute]) -> Column {
    let is_same = |attribute: &&Attribute| {
        attribute.column.name == streamed.name
            && attribute.type_oid == streamed.type_oid
            && attribute.type_modifier == streamed.modifier
    };
    if let Some(attribute) = catalog.iter().find(is_same) {
        return attribute.column.clone();
    }
    let builtin = Type::from_oid(streamed.type_oid);
    let type_name = builtin.as_ref().map(Type::name).or(domain).unwrap_or_default();
    // An array type's name is `_` and the element's name. An array of `box` is not treated as an array, because it is
    // the only one whose elements are not separated by commas.
    let element = type_name.strip_prefix('_').filter(|element| *element != "box");
    let base = element.unwrap_or(type_name);
    let currency = catalog.first().and_then(|attribute| money_modifier(base, attribute.money_scale));
    let details = ColumnType {
        base: base.into(),
        is_array: element.is_some(),
        modifier: currency.or((streamed.modifier >= 0).then_some(streamed.modifier)),
        ..ColumnType::default()
    };
    Column::with_type(streamed.name.clone(), details)
}
