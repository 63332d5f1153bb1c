//! Columns' types. The stream gives a type's OID as it was, and the catalog gives the rest as it is now.

use outfall_core::event::{Column, ColumnType};
use outfall_core::fault::Fault;
use outfall_core::pgoutput::{Relation, RelationColumn};
use tokio_postgres::types::Type;

use crate::postgres::error::Error;
use crate::postgres::row::Row;
use crate::postgres::session::Session;

const DOING: &str = "read the catalog";

#[derive(Clone, Debug)]
pub struct Attribute {
    pub column: Column,
    pub is_generated: bool,
    /// From 1.
    pub place_in_key: Option<u32>,
    /// The same, in the index that is the replica identity, where one was chosen.
    pub place_in_identity: Option<u32>,
    /// The same, in the first unique index of plain columns.
    place_in_unique: Option<u32>,
    declared: (u32, i32),
    collation: u32,
}

/// Empty if the table is gone.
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
    let read = |row: &Row| {
        let labels = row.optional::<String>(4)?.map(|text| serde_json::from_str(&text)).transpose();
        let details = ColumnType {
            base: row.get(1)?,
            modifier: row.optional(2)?,
            is_array: row.flag(3),
            labels: labels
                .map_err(|_| Error::Protocol("an enum's labels in another form").fault(DOING))?
                .unwrap_or_default(),
            is_required: row.flag(5),
            default: row.optional(6)?,
        };
        let (column, declared) = (Column::of(row.get(0)?, details), (row.get(9)?, row.get(10)?));
        Ok(Attribute {
            column,
            is_generated: row.flag(7),
            place_in_key: row.optional(8)?,
            place_in_identity: row.optional(11)?,
            place_in_unique: row.optional(12)?,
            declared,
            collation: row.get(13)?,
        })
    };
    session.query(DOING, &sql).await?.iter().map(read).collect()
}

/// The columns that have a place, in its order.
pub fn in_order(catalog: &[Attribute], place: fn(&Attribute) -> Option<u32>) -> Vec<String> {
    let mut placed =
        Vec::from_iter(catalog.iter().filter_map(|it| Some((place(it)?, it.column.name.clone()))));
    placed.sort();
    placed.into_iter().map(|(_, name)| name).collect()
}

/// The columns that tell a table's rows apart, and that every update and delete carries.
pub fn row_key(catalog: &[Attribute]) -> Vec<String> {
    let identity = in_order(catalog, |it| it.place_in_identity);
    if identity.is_empty() { in_order(catalog, |it| it.place_in_key) } else { identity }
}

/// All that decides how the values of that key are ordered, as text to compare.
pub fn row_key_types(catalog: &[Attribute]) -> String {
    let key = row_key(catalog);
    let types = catalog.iter().filter(|it| key.contains(&it.column.name));
    Vec::from_iter(types.map(|it| format!("{}/{}/{}", it.declared.0, it.declared.1, it.collation))).join(" ")
}

/// The primary key, or else a unique index, as Debezium chooses.
pub fn declared_key(catalog: &[Attribute]) -> Vec<String> {
    let primary = in_order(catalog, |it| it.place_in_key);
    if primary.is_empty() {
        in_order(catalog, |it| it.place_in_unique.filter(|_| !it.is_generated))
    } else {
        primary
    }
}

/// [`row_key`] for the table as the stream has it, which may be older than `catalog`. `None`: it cannot be told.
pub fn row_key_then(relation: &Relation, catalog: &[Attribute]) -> Option<Vec<String>> {
    let now = row_key(catalog);
    if !relation.is_identified_whole {
        let mut then =
            Vec::from_iter(relation.columns.iter().filter(|it| it.identifies).map(|it| it.name.clone()));
        then.sort_by_key(|name| now.iter().position(|known| known == name).unwrap_or(usize::MAX));
        // A deferrable key is no replica identity, and still a key.
        if !then.is_empty() {
            return Some(then);
        }
    }
    let streamed = Vec::from_iter(catalog.iter().filter(|it| !it.is_generated));
    let old_name = |name: &String| {
        let renamed = || {
            let at = streamed.iter().position(|it| it.column.name == *name)?;
            let is_gone = |then: &&RelationColumn| streamed.iter().all(|it| it.column.name != then.name);
            relation.columns.get(at).filter(is_gone).filter(|then| then.type_oid == streamed[at].declared.0)
        };
        relation.columns.iter().find(|then| then.name == *name).or_else(renamed).map(|then| then.name.clone())
    };
    now.iter().map(old_name).collect::<Option<_>>().or_else(|| (!relation.is_identified_whole).then(Vec::new))
}

/// What an ordinary table's records are keyed by: its [`declared_key`], unless deletes would not carry that.
pub fn own_key<'a>(declared: &'a [String], row_key: &'a [String]) -> &'a [String] {
    let is_carried = !declared.is_empty() && declared.iter().all(|name| row_key.contains(name));
    if is_carried || row_key.is_empty() { declared } else { row_key }
}

/// A column of the stream. `domain` is the built-in type below its own, where the stream has named one.
pub fn describe(declared: &RelationColumn, domain: Option<&str>, catalog: &[Attribute]) -> Column {
    let is_same = |it: &&Attribute| {
        it.column.name == declared.name && it.declared == (declared.type_oid, declared.modifier)
    };
    if let Some(attribute) = catalog.iter().find(is_same) {
        return attribute.column.clone();
    }
    let builtin = Type::from_oid(declared.type_oid);
    let name = builtin.as_ref().map(Type::name).or(domain).unwrap_or_default();
    // An array's name is its element's behind an underscore. Boxes alone are not set apart by commas.
    let (base, is_array) = name
        .strip_prefix('_')
        .filter(|element| *element != "box")
        .map_or((name, false), |element| (element, true));
    let modifier = Some(declared.modifier).filter(|modifier| *modifier >= 0);
    Column::of(
        declared.name.clone(),
        ColumnType { base: base.into(), is_array, modifier, ..ColumnType::default() },
    )
}
