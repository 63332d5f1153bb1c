//! The settings that say how an ordinary table's changes become records.

use super::facts::EnvelopeField;
use crate::capture::cell::Format;
use crate::capture::metadata::Format as MetadataFormat;
use crate::capture::outbox::config::{OldRows, OptionalColumn};
use crate::capture::pattern::{Pattern, Rewrite, SourceTarget};
use crate::capture::template::Template;
use crate::capture::typed::Types;
use crate::event::{Identifier, Operation, TableName};

#[derive(Clone, Debug)]
pub struct TableConfig {
    pub target: SourceTarget,
    /// Its placeholders are `schema` and `table`.
    pub topic: Template,
    pub rewrite: Option<Rewrite>,
    /// All that apply count together. Without one, the key is the table's own.
    pub keys: Vec<KeyRule>,
    /// `None`: all of them.
    pub columns: Option<Vec<Pattern>>,
    pub except_columns: Vec<Pattern>,
    /// A column that is left out may still be part of the key.
    pub keeps_excluded_key: bool,
    /// A partitioned table is not to go out as one, unless somebody else's publication has it so.
    pub refuses_partitioned: bool,
    pub operations: Vec<Operation>,
    /// `None`: Debezium's envelope.
    pub flat: Option<FlatRows>,
    pub has_tombstones: bool,
    pub metadata: Option<OptionalColumn>,
    pub metadata_format: MetadataFormat,
    pub metadata_headers: Option<Vec<String>>,
    pub old_rows: OldRows,
    pub key_format: Format,
    pub value_format: Format,
    pub header_format: Format,
    pub types: Types,
    /// Stands for a large value that an update left as it was.
    pub placeholder: Vec<u8>,
    /// Starts the names of schemas.
    pub prefix: String,
    pub fixed_headers: Vec<(String, String)>,
    pub added_headers: Vec<(String, EnvelopeField)>,
    pub has_position: bool,
    pub default_timestamp: crate::capture::outbox::config::DefaultTimestamp,
}

#[derive(Clone, Debug)]
pub struct KeyRule {
    /// `None`: every table of the section.
    pub tables: Option<Pattern>,
    pub columns: Vec<Identifier>,
}

/// The value is the row alone.
#[derive(Clone, Debug)]
pub struct FlatRows {
    pub deletes: Deletes,
    pub added_fields: Vec<(String, EnvelopeField)>,
}

/// What a delete makes where the value is the row alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deletes {
    Tombstone,
    /// A null in the value's format, which in JSON has bytes.
    Null,
    /// The old row. Every row then has the field `__deleted`.
    Marked,
    Dropped,
}

impl TableConfig {
    /// The form of its topics. One that a rewrite does not match has another.
    pub fn topics(&self) -> &Template {
        self.rewrite.as_ref().map_or(&self.topic, |rewrite| &rewrite.to)
    }

    /// A character of a name that no topic can hold becomes an underscore, as in Debezium.
    pub fn topic_of(&self, table: &TableName) -> Result<String, &'static str> {
        let legal = |c: char| if c.is_ascii_alphanumeric() || "._-".contains(c) { c } else { '_' };
        let [schema, name] =
            [&table.schema, &table.name].map(|name| String::from_iter(name.chars().map(legal)));
        let mut topic = Vec::new();
        self.topic.render(&mut topic, |n| {
            Ok::<_, &str>(
                if self.topic.columns()[n].text.eq_ignore_ascii_case("schema") { &schema } else { &name }
                    .as_bytes(),
            )
        })?;
        let topic = self
            .rewrite
            .as_ref()
            .map(|rewrite| rewrite.apply(&topic))
            .transpose()?
            .flatten()
            .unwrap_or(topic);
        crate::capture::template::check_topic_name(&topic)
            .map(|()| String::from_utf8_lossy(&topic).into_owned())
    }

    pub fn key_of(&self, table: &TableName) -> Option<Vec<Identifier>> {
        let names = [format!("{}.{}", table.schema, table.name), table.name.clone()];
        let applies = |rule: &&KeyRule| {
            rule.tables.as_ref().is_none_or(|tables| names.iter().any(|name| tables.matches(name)))
        };
        let mut key = self.keys.iter().any(|rule| applies(&rule)).then(Vec::<Identifier>::new)?;
        for column in self.keys.iter().filter(applies).flat_map(|rule| &rule.columns) {
            if key.iter().all(|known| known.text != column.text) {
                key.push(column.clone());
            }
        }
        Some(key)
    }

    pub fn keeps(&self, table: &TableName, column: &str) -> bool {
        let is_among =
            |patterns: &[Pattern]| patterns.iter().any(|pattern| self.means(pattern, table, column));
        self.columns.as_deref().is_none_or(is_among) && !is_among(&self.except_columns)
    }

    /// A pattern is for a column's name, alone or behind its schema and table. A table that is renamed
    /// while it is captured still answers to the name that its section has for it.
    pub fn means(&self, pattern: &Pattern, table: &TableName, column: &str) -> bool {
        let names = [(&table.schema, &table.name), (&self.target.schema.text, &self.target.table.text)];
        pattern.matches(column)
            || names.iter().any(|(schema, name)| pattern.matches(&format!("{schema}.{name}.{column}")))
    }

    /// An entry of a named table's lists that is plainly one column's name, and is that of none. After a slip
    /// or a rename it would let through the very column that it is to keep in.
    pub fn unknown_column<'a>(
        &self,
        table: &TableName,
        columns: impl Iterator<Item = &'a str> + Clone,
    ) -> Option<&str> {
        let is_name = |text: &str| {
            text.replace("[.]", ".")
                .replace("\\.", ".")
                .chars()
                .all(|c| c.is_alphanumeric() || "_.".contains(c))
        };
        let entries = self.columns.iter().flatten().chain(&self.except_columns);
        let mut named = entries.filter(|it| self.target.selector.is_none() && is_name(it.text()));
        named.find(|it| !columns.clone().any(|column| self.means(it, table, column))).map(Pattern::text)
    }

    /// Whether that makes any record.
    pub fn publishes(&self, operation: Operation) -> bool {
        self.operations.contains(&operation)
            && match (operation, &self.flat) {
                (Operation::Delete, Some(flat)) => flat.deletes != Deletes::Dropped || self.has_tombstones,
                (Operation::Truncate, Some(_)) => false,
                _ => true,
            }
    }
}
