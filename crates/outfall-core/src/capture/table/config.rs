//! The settings that say how an ordinary table's changes become records.

use sha2::{Digest, Sha256};

use super::envelope_field::EnvelopeField;
use super::filter::RowFilter;
use super::flat::{FlatDeletes, FlatRows};
use super::mask::Mask;
use super::version::{TableVersion, Treatment};
use crate::capture::derived::SchemaSettings;
use crate::capture::format::Format;
use crate::capture::metadata::MetadataFormat;
use crate::capture::pattern::{Pattern, SourceTarget};
use crate::capture::settings::{DefaultTimestamp, OldRows, OptionalColumn};
use crate::capture::template::{Template, check_topic_name};
use crate::capture::transform::Chain;
use crate::capture::typed::Types;
use crate::event::{Identifier, Operation, TableName};

/// The settings of one `[[table]]` section.
#[derive(Clone, Debug)]
pub struct TableConfig {
    pub target: SourceTarget,
    /// The placeholders of this template are `schema` and `table`.
    pub topic: Template,
    /// The steps of `topic_rewrite` and `transforms`.
    pub transforms: Chain,
    /// The key consists of the columns of every rule that applies. If none applies, it is the table's own
    /// key.
    pub keys: Vec<KeyRule>,
    /// The columns to include in the value. `None` includes all of them.
    pub columns: Option<Vec<Pattern>>,
    pub except_columns: Vec<Pattern>,
    /// The columns that are published with a mask. If several patterns match a column, the first one counts.
    pub masks: Vec<(Pattern, Mask)>,
    /// The columns that are judged by their present name alone, even if they were protected under an earlier one.
    pub reveal_columns: Vec<Pattern>,
    /// If set, only the rows for which this is true are published.
    pub filter: Option<RowFilter>,
    /// A column that is excluded from the value may still be part of the key, and so may the hash of a hashed column.
    pub keeps_excluded_key: bool,
    /// A partitioned table must not be published to a single topic, unless a publication that Outfall did not
    /// create already publishes it through its root.
    pub refuses_partitioned: bool,
    /// A table that does not exist yet, or cannot be published yet, does not stop the connector.
    pub waits_until_ready: bool,
    /// The publication may have a row filter or a column list for the table.
    pub accepts_publication_filter: bool,
    pub operations: Vec<Operation>,
    /// If set, the value is the row alone. Otherwise it is Debezium's envelope.
    pub flat: Option<FlatRows>,
    /// Each delete is followed by a tombstone.
    pub has_tombstones: bool,
    /// An update has no record if the row's published values are all as before.
    pub skips_unchanged: bool,
    /// If the column is not `required`, the file does not name one. Only the column of `outfall.track_context` is then
    /// read.
    pub metadata: Option<OptionalColumn>,
    pub metadata_format: MetadataFormat,
    /// The metadata members that may become headers. `None` allows all of them.
    pub metadata_headers: Option<Vec<String>>,
    pub old_rows: OldRows,
    /// An SQL condition. Only the old rows that meet it are published.
    pub backfill_where: Option<String>,
    /// The table's rows are Debezium's signals, and are not published.
    pub has_signals: bool,
    /// A row that cannot be published becomes a dead letter, and does not stop the connector.
    pub keeps_bad_rows: bool,
    pub on_migration: OnMigration,
    pub removed_partitions: RemovedPartitions,
    /// A resync deletes a key that a row of the table now has under another schema.
    pub deletes_reencoded_keys: bool,
    pub key_format: Format,
    pub value_format: Format,
    pub header_format: Format,
    pub schemas: SchemaSettings,
    pub types: Types,
    /// The text that stands for a TOASTed value that an update did not change, and that Postgres did not
    /// send.
    pub placeholder: Vec<u8>,
    /// The start of each schema name, and the value of `source.name`.
    pub prefix: String,
    /// The name and the value of each header that is the same on every record.
    pub fixed_headers: Vec<(String, String)>,
    /// The name of each header that holds an envelope field, with that field.
    pub added_headers: Vec<(String, EnvelopeField)>,
    /// Records have the headers `id`, `position` and `commit-time`.
    pub has_position: bool,
    pub default_timestamp: DefaultTimestamp,
    /// The envelope's `transaction` says where a change stands in its transaction.
    pub has_transaction_block: bool,
}

/// What happens when a migration changes rows without writing them to the WAL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnMigration {
    Resync,
    /// The table is only shown as stale.
    Ignore,
}

/// What becomes of the rows of a partition that is truncated, detached or dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RemovedPartitions {
    /// The user has not chosen. The connector stops at the first removal.
    Undecided,
    Delete,
    Keep,
}

/// Chooses the key columns for some tables.
#[derive(Clone, Debug)]
pub struct KeyRule {
    /// The tables to which the rule applies. `None` means every table of the section.
    pub tables: Option<Pattern>,
    pub columns: Vec<Identifier>,
}

impl TableConfig {
    /// The template that describes the section's topics. See [`Chain::topic_template`].
    pub fn topic_template(&self) -> &Template {
        self.transforms.topic_template(&self.topic)
    }

    /// Whether the topic's consumers must expect tombstones. A resync sends one in place of a marked flat row.
    pub fn may_send_tombstones(&self) -> bool {
        let deletes = self.flat.as_ref().map(|flat| flat.deletes);
        let is_null_a_tombstone = !matches!(self.value_format, Format::Json { .. });
        self.has_tombstones
            || matches!(deletes, Some(FlatDeletes::Tombstone | FlatDeletes::Marked))
            || (deletes == Some(FlatDeletes::Null) && is_null_a_tombstone)
    }

    /// Whether a registry keeps the schema of the keys or of the values.
    pub fn needs_registry(&self) -> bool {
        self.key_format.language().or(self.value_format.language()).is_some()
    }

    pub fn topic_of(&self, table: &TableName) -> Result<String, &'static str> {
        let topic = self.transforms.topic_of(&self.topic_before_transforms(table)?)?;
        check_topic_name(topic.as_bytes())?;
        Ok(topic)
    }

    /// As in Debezium, an underscore replaces each character of the schema's or the table's name that is illegal in a topic.
    pub(super) fn topic_before_transforms(&self, table: &TableName) -> Result<String, &'static str> {
        let legal = |c: char| if c.is_ascii_alphanumeric() || "._-".contains(c) { c } else { '_' };
        let schema = String::from_iter(table.schema.chars().map(legal));
        let name = String::from_iter(table.name.chars().map(legal));
        let mut topic = Vec::new();
        self.topic.render(&mut topic, |placeholder| {
            let is_schema = self.topic.columns()[placeholder].text.eq_ignore_ascii_case("schema");
            Ok::<_, &str>(if is_schema { schema.as_bytes() } else { name.as_bytes() })
        })?;
        Ok(String::from_utf8_lossy(&topic).into_owned())
    }

    /// Returns what the topic would be if every name stayed distinct. It serves only to compare two tables.
    pub fn exact_topic_of(&self, table: &TableName) -> String {
        let escape = |c: char| {
            if c.is_ascii_alphanumeric() || "._-".contains(c) {
                c.to_string()
            } else {
                format!("_{:x}", c as u32)
            }
        };
        let escaped = |name: &str| String::from_iter(name.chars().map(escape));
        let table = TableName { schema: escaped(&table.schema), name: escaped(&table.name) };
        self.topic_of(&table).unwrap_or_else(|_| table.to_string())
    }

    /// Returns the key columns that the rules give `table`, or `None` if no rule applies to it.
    pub fn key_of(&self, table: &TableName) -> Option<Vec<Identifier>> {
        let names = [format!("{}.{}", table.schema, table.name), table.name.clone()];
        let applies = |rule: &&KeyRule| {
            rule.tables.as_ref().is_none_or(|tables| names.iter().any(|name| tables.matches(name)))
        };
        let rules = Vec::from_iter(self.keys.iter().filter(applies));
        if rules.is_empty() {
            return None;
        }
        let mut key = Vec::<Identifier>::new();
        for column in rules.iter().flat_map(|rule| &rule.columns) {
            if key.iter().all(|earlier| earlier.text != column.text) {
                key.push(column.clone());
            }
        }
        Some(key)
    }

    /// Returns the indexes of the record key's columns in `version`, or the name of one that it lacks.
    pub fn key_indexes(&self, version: &TableVersion) -> Result<Vec<usize>, Identifier> {
        match self.key_of(&version.shape.table) {
            Some(key) => key.into_iter().map(|name| version.find(&name).ok_or(name)).collect(),
            None => {
                let index_of = |name: &String| version.index_of(name).ok_or_else(|| Identifier::exact(name));
                version.default_key.iter().map(index_of).collect()
            }
        }
    }

    /// What this section does with a column of this name, in a table that has had the names `tables`.
    pub fn treatment(&self, tables: &[TableName], column: &str) -> Treatment {
        let matches_any =
            |patterns: &[Pattern]| patterns.iter().any(|pattern| pattern.matches_column(tables, column));
        if !self.columns.as_deref().is_none_or(matches_any) || matches_any(&self.except_columns) {
            return Treatment::Withhold;
        }
        match self.masks.iter().find(|(pattern, _)| pattern.matches_column(tables, column)) {
            Some((_, mask)) => Treatment::Mask(mask.clone()),
            None => Treatment::Publish,
        }
    }

    /// The patterns that name a column in order to withhold or mask it.
    pub fn denying_patterns(&self) -> impl Iterator<Item = &Pattern> {
        self.except_columns.iter().chain(self.masks.iter().map(|(pattern, _)| pattern))
    }

    /// Whether the section's row filter reads this column.
    pub fn filters_by(&self, column: &str) -> bool {
        self.filter.as_ref().is_some_and(|filter| filter.reads(column))
    }

    /// A text that changes whenever the section's masks, row filter or transforms do, and that reveals no salt. It is
    /// empty if the section has none of them.
    pub fn content_digest(&self) -> String {
        if self.masks.is_empty() && self.filter.is_none() && !self.transforms.changes_records() {
            return String::new();
        }
        let masks =
            self.masks.iter().flat_map(|(pattern, mask)| [pattern.text().to_owned(), mask.fingerprint()]);
        let mut digest = Sha256::new();
        for part in
            masks.chain(self.filter.iter().map(RowFilter::fingerprint)).chain(self.transforms.fingerprints())
        {
            // A connector file cannot hold a NUL, so that separates the parts.
            digest.update(part + "\0");
        }
        hex::encode(&digest.finalize()[..16])
    }

    /// Whether a migration that leaves a topic stale starts a resync.
    pub fn resyncs_by_itself(&self) -> bool {
        !matches!(self.old_rows, OldRows::Leave | OldRows::PublishOnly)
            && self.backfill_where.is_none()
            && self.on_migration == OnMigration::Resync
    }

    /// Whether this operation produces any record.
    pub fn publishes(&self, operation: Operation) -> bool {
        self.operations.contains(&operation)
            && self.old_rows != OldRows::PublishOnly
            && !self.has_signals
            && match (operation, &self.flat) {
                (Operation::Delete, Some(flat)) => {
                    flat.deletes != FlatDeletes::Dropped || self.has_tombstones
                }
                (Operation::Truncate, Some(_)) => false,
                _ => true,
            }
    }
}
