//! Tables, columns and values, as both the stream and a snapshot deliver them.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A table's name exactly as the catalog has it. It displays as SQL, quoted where SQL needs that.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableName {
    pub schema: String,
    pub name: String,
}

impl TableName {
    /// Always quoted, so that a keyword is safe too.
    pub fn sql(&self) -> String {
        format!("{}.{}", Identifier::quote(&self.schema), Identifier::quote(&self.name))
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", Identifier::spell(&self.schema), Identifier::spell(&self.name))
    }
}

/// A name as a user typed it. In double quotes it must match exactly. Without them an exact match
/// wins, then SQL's lower-case reading, then the only name that differs in letter case alone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identifier {
    pub text: String,
    quoted: bool,
}

/// The words that cannot name a role, a schema or a table unless they are quoted.
const RESERVED_WORDS: &str = "all analyse analyze and any array as asc asymmetric authorization binary both case cast \
    check collate collation column concurrently constraint create cross current_catalog current_date current_role \
    current_schema current_time current_timestamp current_user default deferrable desc distinct do else end except \
    false fetch for foreign freeze from full grant group having ilike in initially inner intersect into is isnull join \
    lateral leading left like limit localtime localtimestamp natural not notnull null offset on only or order outer \
    overlaps placing primary references returning right select session_user similar some symmetric system_user table \
    tablesample then to trailing true union unique user using variadic verbose when where window with";

impl Identifier {
    /// Reads one name, in which a dot is an ordinary character.
    pub fn new(typed: &str) -> Identifier {
        match Self::take(typed) {
            Some((identifier, "")) if identifier.quoted => identifier,
            _ => Identifier { text: typed.trim().to_owned(), quoted: false },
        }
    }

    /// The name that the catalog has.
    pub fn exact(name: &str) -> Identifier {
        Identifier { text: name.to_owned(), quoted: true }
    }

    /// Reads `name`, `schema.name` or a longer path.
    pub fn path(typed: &str) -> Option<Vec<Identifier>> {
        let (first, mut rest) = Self::take(typed)?;
        let mut path = vec![first];
        while !rest.is_empty() {
            let (next, after) = Self::take(rest.strip_prefix('.')?)?;
            path.push(next);
            rest = after;
        }
        Some(path)
    }

    fn take(typed: &str) -> Option<(Identifier, &str)> {
        let typed = typed.trim_start();
        let (text, quoted, rest) = match typed.strip_prefix('"') {
            None => {
                let (text, rest) = typed.split_at(typed.find('.').unwrap_or(typed.len()));
                (text.trim_end().to_owned(), false, rest)
            }
            Some(mut rest) => {
                let mut text = String::new();
                loop {
                    let (part, after) = rest.split_once('"')?;
                    text.push_str(part);
                    let Some(more) = after.strip_prefix('"') else { break (text, true, after) };
                    text.push('"');
                    rest = more;
                }
            }
        };
        (!text.is_empty() && !text.contains('\0')).then(|| (Identifier { text, quoted }, rest.trim_start()))
    }

    /// Which of `names` this identifier means.
    pub fn find<'a>(&self, names: impl Iterator<Item = &'a str> + Clone) -> Option<usize> {
        let exact = names.clone().position(|name| name == self.text);
        if exact.is_some() || self.quoted {
            return exact;
        }
        let lower = self.text.to_lowercase();
        names.clone().position(|name| name == lower).or_else(|| {
            let mut alike = names.enumerate().filter(|(_, name)| name.to_lowercase() == lower);
            alike.next().filter(|_| alike.next().is_none()).map(|(index, _)| index)
        })
    }

    pub fn quote(name: &str) -> String {
        format!("\"{}\"", name.replace('"', "\"\""))
    }

    /// `name` as a person would type it: bare if that reads back the same.
    pub fn spell(name: &str) -> String {
        let bare = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
        let is_reserved = RESERVED_WORDS.split(' ').any(|word| word == name);
        if name.chars().all(bare) && name.starts_with(|c: char| !c.is_ascii_digit()) && !is_reserved {
            name.to_owned()
        } else {
            Self::quote(name)
        }
    }
}

impl fmt::Display for Identifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.quoted { f.write_str(&Self::quote(&self.text)) } else { f.write_str(&self.text) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub kind: ColumnKind,
    #[serde(default, skip_serializing_if = "ColumnType::is_unknown")]
    pub details: ColumnType,
}

impl Column {
    pub fn new(name: &str, kind: ColumnKind) -> Column {
        Column { name: name.to_owned(), kind, details: ColumnType::default() }
    }

    pub fn of(name: String, details: ColumnType) -> Column {
        let kind = if details.is_array { ColumnKind::Other } else { ColumnKind::of_builtin(&details.base) };
        Column { name, kind, details }
    }
}

/// What a typed format needs to know of a column.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ColumnType {
    /// The name of the type below any domain and array, or `enum`. Empty: nothing is known of it.
    pub base: String,
    /// As in `atttypmod`.
    pub modifier: Option<i32>,
    pub is_array: bool,
    pub labels: Vec<String>,
    pub is_required: bool,
    /// SQL.
    pub default: Option<String>,
}

impl ColumnType {
    fn is_unknown(&self) -> bool {
        *self == ColumnType::default()
    }
}

/// What the raw format needs to know of a column. A domain counts as its base type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ColumnKind {
    Bytea,
    Json,
    Other,
}

impl ColumnKind {
    fn of_builtin(type_name: &str) -> ColumnKind {
        match type_name {
            "bytea" => ColumnKind::Bytea,
            "json" | "jsonb" => ColumnKind::Json,
            _ => ColumnKind::Other,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    Null,
    /// What Postgres prints for the value.
    Text(&'a [u8]),
    /// The column has a value that Postgres did not send. Never to be taken for NULL.
    Unsent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Insert,
    Update,
    Delete,
    Truncate,
}

impl Operation {
    /// As a publication names them.
    pub const NAMES: [(&str, Operation); 4] = [
        ("insert", Operation::Insert),
        ("update", Operation::Update),
        ("delete", Operation::Delete),
        ("truncate", Operation::Truncate),
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }
}

/// What the WAL keeps of a row that was updated or deleted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OldRow<'a> {
    pub values: Vec<Value<'a>>,
    /// Otherwise it has the replica identity, and NULL for every other column.
    pub is_whole: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RowChange<'a> {
    Insert(Vec<Value<'a>>),
    /// Where the replica identity is a key and stays as it was, there is as a rule no old row.
    Update(Option<OldRow<'a>>, Vec<Value<'a>>),
    Delete(OldRow<'a>),
    Truncate,
}

impl RowChange<'_> {
    pub fn operation(&self) -> Operation {
        match self {
            RowChange::Insert(_) => Operation::Insert,
            RowChange::Update(..) => Operation::Update,
            RowChange::Delete(_) => Operation::Delete,
            RowChange::Truncate => Operation::Truncate,
        }
    }

    /// The most events that it can make: a new key is a delete, a tombstone and an insert.
    pub fn max_events(&self) -> u64 {
        match self {
            RowChange::Insert(_) | RowChange::Truncate => 1,
            RowChange::Delete(_) => 2,
            RowChange::Update(..) => 3,
        }
    }

    /// Takes the values that an update left out from its old row, where that has them.
    pub fn complete(&mut self) {
        if let RowChange::Update(Some(old), new) = self {
            for (value, was) in new.iter_mut().zip(&old.values) {
                if let (Value::Unsent, Value::Text(_)) = (*value, was) {
                    *value = *was;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_follow_sql_quoting() {
        let cases: [(&str, Option<&[&str]>); 8] = [
            ("outbox", Some(&["outbox"])),
            (" app . Outbox ", Some(&["app", "Outbox"])),
            (r#""a.b"."it's ""x""""#, Some(&["a.b", r#"it's "x""#])),
            ("", None),
            ("a.", None),
            (r#""open"#, None),
            (r#""a"b"#, None),
            (r#""""#, None),
        ];
        for (typed, expected) in cases {
            let path = Identifier::path(typed);
            let texts: Option<Vec<&str>> =
                path.as_ref().map(|path| path.iter().map(|part| &*part.text).collect());
            assert_eq!(texts.as_deref(), expected, "{typed}");
        }
    }

    #[test]
    fn letter_case_is_forgiven_only_without_doubt() {
        let cases: [(&str, &[&str], Option<usize>); 5] = [
            ("Key", &["key", "Key"], Some(1)),
            ("KEY", &["Key", "key"], Some(1)),
            ("aggregateid", &["id", "aggregateId"], Some(1)),
            ("key", &["Key", "KEY"], None),
            ("\"key\"", &["Key"], None),
        ];
        for (typed, names, expected) in cases {
            assert_eq!(Identifier::new(typed).find(names.iter().copied()), expected, "{typed}");
        }
    }
}
