//! Describes the rows that the stream sends for an ordinary table, as they were when they were written.

use std::collections::HashMap;

use super::alignment::{self, Bounds, Candidates, has_type};
use super::definition::{Attribute, TableDefinition, default_record_key, precedes};
use super::migration::{has_same_form, keeps_labels};
use super::partitions;
use super::protection::Rules;
use super::stored::{Reading, Staleness, TableDescription};
use crate::capture::typed::money_modifier;
use crate::capture::{TableVersion, Treatment};
use crate::checkpoint::Transaction;
use crate::event::{Column, ColumnType, Lsn};
use crate::fault::Fault;
use crate::pgoutput::{Relation, RelationColumn};
use crate::text::quoted;

/// What is known about types apart from any table.
#[derive(Debug, Default)]
pub struct TypeNames {
    /// The name of each type, by OID. For a domain, this is the name of the type below it.
    pub by_oid: HashMap<u32, String>,
    /// The number of fractional digits of the database's currency. `None` until the catalog has been read.
    pub money_scale: Option<i32>,
}

/// A `Relation` message of an ordinary table. It holds for the table's rows until the next one arrives.
#[derive(Clone, Debug)]
pub struct StreamedRelation {
    pub relation: Relation,
    /// The transaction in which the message came.
    pub xid: u32,
    /// A reading that is at least as new as the message. `None` if the table had been dropped by then.
    pub later_reading: Option<Reading>,
}

impl StreamedRelation {
    /// Whether the message has exactly the name and the columns of `definition`.
    pub fn is_exactly(relation: &Relation, definition: &TableDefinition) -> bool {
        relation.name == definition.name && alignment::is_exactly(&relation.columns, definition)
    }
}

pub struct StreamedVersion {
    pub version: TableVersion,
    /// The commits from this LSN on need a new version, because more is known about them.
    pub valid_until: Lsn,
    /// The columns that are withheld only because it is unclear which column they are, by index. If the record's key
    /// has one of them, the change is skipped. The resync that follows publishes its row.
    pub doubtful: Vec<usize>,
}

/// Describes the rows that `transaction` has written under `streamed`. It records in `description` what the message
/// reveals, such as a name that no reading has seen.
pub(super) fn describe(
    description: &mut TableDescription,
    rules: &Rules<'_>,
    streamed: &StreamedRelation,
    transaction: &Transaction,
    type_names: &TypeNames,
) -> StreamedVersion {
    let commit_lsn = transaction.commit_lsn;
    let before = description.reading_before(commit_lsn).cloned();
    // If the stream has passed the later reading without a new message, that reading describes the rows exactly.
    let after = match (&before, &streamed.later_reading) {
        (Some(before), Some(later)) if before.read_at >= later.read_at => Some(before.clone()),
        (_, Some(later)) => Some(later.clone()),
        // The table has been dropped, but it may have been read as the message has it.
        (_, None) => {
            let fits = |reading: &&Reading| {
                reading.read_at > commit_lsn
                    && StreamedRelation::is_exactly(&streamed.relation, &reading.definition)
            };
            description.readings.iter().find(fits).cloned()
        }
    };
    let bounds = Bounds {
        before: before.as_ref().map(|reading| &*reading.definition),
        after: after.as_ref().map(|reading| &*reading.definition),
    };
    let relation = &streamed.relation;
    let candidates = alignment::align(&relation.columns, bounds, streamed.xid);
    let latest = description.readings.last().map(|reading| reading.definition.clone());
    let judge = Judge { rules, bounds, latest: latest.as_deref(), commit_lsn };

    for (column, candidates) in relation.columns.iter().zip(&candidates) {
        judge.learn_name(description, column, candidates);
    }
    let mut version = TableVersion::without_columns(relation.oid, relation.name.clone());
    version.table_names.clone_from(&rules.names);
    let mut doubtful = Vec::new();
    for (index, (column, candidates)) in relation.columns.iter().zip(&candidates).enumerate() {
        let (treatment, is_doubtful) = judge.treatment(description, column, candidates);
        if is_doubtful {
            doubtful.push(index);
        }
        let number = candidates.likely.first().copied();
        let present = number.and_then(|number| latest.as_ref()?.attribute(number));
        version.treatments.push(treatment);
        version.present_names.push(present.map(|attribute| attribute.column.name.clone()));
        version.shape.columns.push(column_as_written(
            relation,
            column,
            number,
            bounds,
            streamed.xid,
            type_names,
        ));
    }
    set_keys(&mut version, relation, &candidates, bounds, streamed.xid);
    if let Some(latest) = &latest {
        version.is_partitioned = latest.is_partitioned;
        version.later_null_columns = later_null_columns(latest, &candidates);
    }
    if let Some(after) = &after {
        record_differences(description, &version, &candidates, &doubtful, after);
    }

    let later_readings = description.readings.iter().map(|reading| reading.read_at);
    let changes = later_readings.chain(description.withheld_until.values().copied());
    let valid_until = changes.filter(|lsn| *lsn > commit_lsn).min().unwrap_or(Lsn(u64::MAX));
    StreamedVersion { version, valid_until, doubtful }
}

/// Returns the columns of `latest` that were added after every column of a message, and that are NULL in older rows.
fn later_null_columns(latest: &TableDefinition, candidates: &[Candidates]) -> Vec<Column> {
    let last_streamed = candidates.last().and_then(|column| column.likely.iter().max());
    let is_later_and_null = |attribute: &&Attribute| {
        let details = &attribute.column.details;
        let may_have_value = attribute.has_stored_default || details.default.is_some() || details.is_required;
        last_streamed.is_some_and(|last| attribute.number > *last) && !may_have_value
    };
    latest.streamed_attributes().filter(is_later_and_null).map(|attribute| attribute.column.clone()).collect()
}

/// Decides the treatment of the columns of one message.
struct Judge<'a> {
    rules: &'a Rules<'a>,
    bounds: Bounds<'a>,
    latest: Option<&'a TableDefinition>,
    commit_lsn: Lsn,
}

impl Judge<'_> {
    /// What the connector file does with the name that the column has in the message.
    fn treatment_by_name(&self, description: &TableDescription, name: &str, likely: &[u16]) -> Treatment {
        // After a rename, `columns` lists the new name. The old one was published, and need not be listed any more.
        let was_published = |number: &u16| {
            let old = self.bounds.before.and_then(|before| before.attribute(*number));
            old.is_some_and(|old| old.column.name == name)
                && !description.protected.contains_key(number)
                && self.latest.is_some_and(|latest| latest.attribute(*number).is_some())
        };
        if !likely.is_empty() && likely.iter().all(was_published) && !self.rules.denies(name) {
            return Treatment::Publish;
        }
        self.rules.treatment(name)
    }

    /// Protects a column that had a protected name only between two readings.
    fn learn_name(
        &self,
        description: &mut TableDescription,
        column: &RelationColumn,
        candidates: &Candidates,
    ) {
        let treatment = self.treatment_by_name(description, &column.name, &candidates.likely);
        if treatment == Treatment::Publish {
            return;
        }
        for number in &candidates.likely {
            if !self.rules.protects_for_good(description, *number, &column.name) {
                continue;
            }
            let is_new = !description.protected.contains_key(number);
            let protection = description.protected.entry(*number).or_default();
            protection.names.insert(column.name.clone());
            protection.is_masked = treatment != Treatment::Withhold && (is_new || protection.is_masked);
        }
    }

    /// Returns the column's treatment, and whether it is withheld only because its number is unclear.
    fn treatment(
        &self,
        description: &TableDescription,
        column: &RelationColumn,
        candidates: &Candidates,
    ) -> (Treatment, bool) {
        let by_name = self.treatment_by_name(description, &column.name, &candidates.likely);
        let with_name = |number: &u16| {
            Treatment::strictest([by_name.clone(), self.treatment_by_number(description, *number)])
        };
        let mut treatments = candidates.possible.iter().map(with_name);
        let Some(first) = treatments.next() else { return (by_name, false) };
        if treatments.all(|other| other == first) { (first, false) } else { (Treatment::Withhold, true) }
    }

    fn treatment_by_number(&self, description: &TableDescription, number: u16) -> Treatment {
        let Bounds { before, after } = self.bounds;
        let is_generated =
            after.or(before).and_then(|side| side.attribute(number)).is_some_and(|a| a.is_generated);
        let is_lifted_later =
            description.withheld_until.get(&number).is_some_and(|until| self.commit_lsn < *until);
        if is_generated || is_lifted_later {
            return Treatment::Withhold;
        }
        let present_name = self.latest.and_then(|latest| latest.attribute(number)).map(|a| &*a.column.name);
        // The file may have excluded a dropped column when the change was written, and then have been tidied up.
        let is_unknown = description.has_unknown_past && before.is_none() && present_name.is_none();
        if is_unknown && after.is_some_and(|after| after.dropped_columns.iter().any(|c| c.number == number)) {
            return Treatment::Withhold;
        }
        // The description of a table that is dropped, or that has left, does not follow edits of the file. So whatever an
        // earlier file protected, or may have protected, stays withheld.
        let protection = description.protected.get(&number);
        let is_unread = self.latest.is_none_or(|latest| number > latest.last_number());
        let was_file_stricter = description.settings.as_ref().is_some_and(|it| self.rules.is_looser_than(it));
        match (self.rules.treatment_of(present_name, protection), protection) {
            _ if is_unread && was_file_stricter => Treatment::Withhold,
            (Treatment::Publish, Some(_)) => Treatment::Withhold,
            (Treatment::Mask(_), Some(protection)) if !protection.is_masked => Treatment::Withhold,
            (treatment, _) => treatment,
        }
    }
}

/// Returns the column with the type's form, the default and the NOT NULL that it had in the transaction `xid`.
fn column_as_written(
    relation: &Relation,
    streamed: &RelationColumn,
    number: Option<u16>,
    bounds: Bounds<'_>,
    xid: u32,
    type_names: &TypeNames,
) -> Column {
    let same_column = |side: Option<&'_ TableDefinition>| -> Option<Attribute> {
        side?.attribute(number?).filter(|attribute| has_type(attribute, streamed)).cloned()
    };
    let mut details = match (same_column(bounds.before), same_column(bounds.after)) {
        // A new label does not alter the column, so the transaction ids cannot show when it was added.
        (Some(old), Some(new)) if precedes(xid, new.xid) => {
            let is_extended = keeps_labels(&old.column.details, &new.column.details);
            let labels = if is_extended { new.column.details.labels } else { old.column.details.labels };
            ColumnType { labels, ..old.column.details }
        }
        (_, Some(attribute)) | (Some(attribute), None) => attribute.column.details,
        (None, None) => streamed_column(streamed, type_names, bounds.before.or(bounds.after)).details,
    };
    // The columns of a replica identity are NOT NULL, unless the identity is the whole row.
    details.is_required |= streamed.is_in_identity && !relation.has_full_identity;
    Column::with_type(streamed.name.clone(), details)
}

/// Describes a column of the stream whose number is unknown. The description comes from the column of `definition`
/// with the same name and type, or else from any of its columns with that type, or else from the type's name.
pub fn streamed_column(
    streamed: &RelationColumn,
    type_names: &TypeNames,
    definition: Option<&TableDefinition>,
) -> Column {
    let attributes = definition.iter().flat_map(|definition| &definition.attributes);
    let mut same_type = attributes.filter(|attribute| has_type(attribute, streamed));
    if let Some(attribute) = same_type.clone().find(|attribute| attribute.column.name == streamed.name) {
        return attribute.column.clone();
    }
    let details = match same_type.next() {
        Some(other) => ColumnType { is_required: false, default: None, ..other.column.details.clone() },
        None => {
            let type_name = type_names.by_oid.get(&streamed.type_oid).map_or("", String::as_str);
            // An array type's name is `_` and the element's name. An array of `box` is not treated as an array,
            // because it is the only one whose elements are not separated by commas.
            let element = type_name.strip_prefix('_').filter(|element| *element != "box");
            let base = element.unwrap_or(type_name);
            let currency = type_names.money_scale.and_then(|scale| money_modifier(base, scale));
            ColumnType {
                base: base.into(),
                is_array: element.is_some(),
                modifier: currency.or((streamed.modifier >= 0).then_some(streamed.modifier)),
                ..ColumnType::default()
            }
        }
    };
    Column::with_type(streamed.name.clone(), details)
}

/// Gives `version` the keys that the table had in the transaction `xid`.
fn set_keys(
    version: &mut TableVersion,
    relation: &Relation,
    candidates: &[Candidates],
    bounds: Bounds<'_>,
    xid: u32,
) {
    let index_of = |number: &u16| candidates.iter().position(|column| column.likely.first() == Some(number));
    let indexes_of = |numbers: &[u16]| numbers.iter().map(index_of).collect::<Option<Vec<usize>>>();
    // The stream marks the key's columns, except under REPLICA IDENTITY FULL. It does not give their order.
    let is_marked = |index: &usize| relation.columns[*index].is_in_identity && !relation.has_full_identity;
    let marked = Vec::from_iter((0..relation.columns.len()).filter(is_marked));

    let mut sides = [bounds.after, bounds.before];
    if bounds.after.is_some_and(|after| !precedes(after.key_xid, xid)) {
        sides.reverse();
    }
    let fitting = sides.into_iter().flatten().find_map(|definition| {
        let row_key = indexes_of(definition.row_key())?;
        let declared = indexes_of(definition.declared_key())?;
        // A table can have a key of which no column is marked, since a deferrable key is not a replica identity.
        let is_the_marked_key = row_key.len() == marked.len() && row_key.iter().all(is_marked);
        (marked.is_empty() || is_the_marked_key).then_some((definition, row_key, declared))
    });
    let (row_key, declared) = match fitting {
        Some((definition, row_key, declared)) => {
            version.has_deferrable_key = definition.has_deferrable_key;
            (row_key, declared)
        }
        None => (marked, Vec::new()),
    };
    let names =
        |indexes: &[usize]| indexes.iter().map(|index| relation.columns[*index].name.clone()).collect();
    version.default_key = names(default_record_key(&declared, &row_key));
    version.row_key = names(&row_key);
    version.context_column = bounds.after.or(bounds.before).and_then(|side| side.context_column.clone());
}

/// Marks the table as stale if records of `version` will differ from the table as `after` has it. This finds the
/// migrations that were undone before any reading saw them.
fn record_differences(
    description: &mut TableDescription,
    version: &TableVersion,
    candidates: &[Candidates],
    doubtful: &[usize],
    after: &Reading,
) {
    let definition = &*after.definition;
    let since = after.read_at;
    if version.shape.table != definition.name {
        description.mark_stale(Staleness::of_rows_and_keys(since, "it was renamed"));
    }
    if version.default_key != definition.names_of(definition.default_record_key()) {
        description.mark_stale(Staleness::of_rows_and_keys(since, "its key was changed"));
    }
    for (index, column) in version.shape.columns.iter().enumerate() {
        let name = quoted(&column.name);
        let has_extra_keys = version.default_key.contains(&column.name);
        let present = candidates[index].likely.first().and_then(|number| definition.attribute(*number));
        let reason = match present {
            _ if doubtful.contains(&index) => {
                if candidates[index].possible.iter().all(|number| definition.attribute(*number).is_none()) {
                    continue;
                }
                format!("it was unclear whether its column {name} is a protected one, so that was withheld")
            }
            // The column was withheld under a name that `columns` does not list.
            Some(present) if present.column.name != column.name && is_published(description, present) => {
                format!("its column {name} was renamed")
            }
            _ if version.treatments[index] == Treatment::Withhold => continue,
            Some(present) if present.column.name != column.name => format!("its column {name} was renamed"),
            Some(present) if !has_same_form(&column.details, &present.column.details) => {
                format!("its column {name} has another type")
            }
            Some(_) => continue,
            None if definition.attribute_named(&column.name).is_some() => {
                format!("its column {name} has the name of a dropped column")
            }
            None => {
                description.retired_fields.insert(column.name.clone());
                continue;
            }
        };
        description.mark_stale(Staleness { has_extra_keys, ..Staleness::of_rows(since, reason) });
    }
    let is_missing =
        |attribute: &&Attribute| !candidates.iter().any(|c| c.likely.contains(&attribute.number));
    let mut added =
        definition.streamed_attributes().filter(|attribute| attribute.has_stored_default).filter(is_missing);
    if let Some(attribute) = added.find(|attribute| !description.protected.contains_key(&attribute.number)) {
        let reason =
            format!("its column {} was added with a value in each row", quoted(&attribute.column.name));
        description.mark_stale(Staleness::of_rows(since, reason));
    }
}

fn is_published(description: &TableDescription, attribute: &Attribute) -> bool {
    !attribute.is_generated && !description.protected.contains_key(&attribute.number)
}

/// Handles a partition whose rows the stream sends under the name of the partitioned table. It may have been created and
/// removed again between two readings.
pub(super) fn record_partition(
    description: &mut TableDescription,
    rules: &Rules<'_>,
    partition_oid: u32,
    later_reading: &Reading,
) -> Result<(), Fault> {
    let has_partition = |reading: &Reading| reading.definition.storage.iter().any(|s| s.oid == partition_oid);
    if has_partition(later_reading) || description.partitions.former.contains(&partition_oid) {
        return Ok(());
    }
    partitions::remember_former(description, partition_oid);
    partitions::record_removal(description, rules.own, later_reading.read_at)
}
