//! The names of tables and columns, with SQL's rules for quoting and letter case.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A table's name exactly as the catalog has it. It is displayed as SQL, with quotes only if they are needed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableName {
    pub schema: String,
    pub name: String,
}

impl TableName {
    /// The name for use in a statement. Both parts are always quoted, so that keywords are safe too.
    pub fn sql(&self) -> String {
        format!("{}.{}", Identifier::quote(&self.schema), Identifier::quote(&self.name))
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", Identifier::quote_if_needed(&self.schema), Identifier::quote_if_needed(&self.name))
    }
}

/// A name as a user wrote it.
///
/// A name in double quotes must match exactly. For an unquoted name, an exact match is tried first, then the
/// name in lower case as SQL would read it, and then the only name that differs just in letter case.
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
    /// Parses one name. A dot is an ordinary character here.
    pub fn new(input: &str) -> Identifier {
        match Self::parse_first(input) {
            Some((identifier, "")) if identifier.quoted => identifier,
            _ => Identifier { text: input.trim().to_owned(), quoted: false },
        }
    }

    /// An identifier that matches only `name`, for names that come from the catalog.
    pub fn exact(name: &str) -> Identifier {
        Identifier { text: name.to_owned(), quoted: true }
    }

    /// Parses `name`, `schema.name` or a longer path. Returns `None` if the text is malformed.
    pub fn parse_path(input: &str) -> Option<Vec<Identifier>> {
        let (first, mut rest) = Self::parse_first(input)?;
        let mut path = vec![first];
        while !rest.is_empty() {
            let (next, after) = Self::parse_first(rest.strip_prefix('.')?)?;
            path.push(next);
            rest = after;
        }
        Some(path)
    }

    /// Parses the first name of a path, and returns it with the text that follows it.
    fn parse_first(input: &str) -> Option<(Identifier, &str)> {
        let input = input.trim_start();
        let (text, quoted, rest) = match input.strip_prefix('"') {
            None => {
                let (text, rest) = input.split_at(input.find('.').unwrap_or(input.len()));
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
        if text.is_empty() || text.contains('\0') {
            return None;
        }
        Some((Identifier { text, quoted }, rest.trim_start()))
    }

    /// Returns the index of the name that this identifier refers to.
    pub fn find<'a>(&self, names: impl Iterator<Item = &'a str> + Clone) -> Option<usize> {
        let exact = names.clone().position(|name| name == self.text);
        if exact.is_some() || self.quoted {
            return exact;
        }
        let lower = self.text.to_lowercase();
        if let Some(index) = names.clone().position(|name| name == lower) {
            return Some(index);
        }
        let mut similar = names.enumerate().filter(|(_, name)| name.to_lowercase() == lower);
        match (similar.next(), similar.next()) {
            (Some((index, _)), None) => Some(index),
            _ => None,
        }
    }

    /// Puts `name` in double quotes, for use in SQL.
    pub fn quote(name: &str) -> String {
        format!("\"{}\"", name.replace('"', "\"\""))
    }

    /// Returns `name` as a person would write it in SQL: without quotes, unless it needs them.
    pub fn quote_if_needed(name: &str) -> String {
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
        let is_reserved = RESERVED_WORDS.split(' ').any(|word| word == name);
        if name.chars().all(is_plain) && name.starts_with(|c: char| !c.is_ascii_digit()) && !is_reserved {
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
        for (input, expected) in cases {
            let path = Identifier::parse_path(input);
            let texts: Option<Vec<&str>> =
                path.as_ref().map(|path| path.iter().map(|part| &*part.text).collect());
            assert_eq!(texts.as_deref(), expected, "{input}");
        }
    }

    #[test]
    fn letter_case_is_ignored_only_if_the_match_is_unambiguous() {
        let cases: [(&str, &[&str], Option<usize>); 5] = [
            ("Key", &["key", "Key"], Some(1)),
            ("KEY", &["Key", "key"], Some(1)),
            ("aggregateid", &["id", "aggregateId"], Some(1)),
            ("key", &["Key", "KEY"], None),
            ("\"key\"", &["Key"], None),
        ];
        for (input, names, expected) in cases {
            assert_eq!(Identifier::new(input).find(names.iter().copied()), expected, "{input}");
        }
    }
}
