//! Decides which of a table's columns are withheld or masked.
//!
//! The connector file protects columns by name, but names change. So a description remembers, by column number, each
//! name under which the file has protected a column. The column stays protected for as long as the file would protect
//! any of those names. For example, with `except_columns = ["ssn"]`, renaming `ssn` to `ssn_old` and adding a new
//! `ssn` leaves both withheld.
//!
//! A table's names work the same way. The section of each name that the table has had applies to it, and so do the
//! sections of the tables that it has been a partition of.

use std::collections::BTreeSet;

use super::definition::TableDefinition;
use super::stored::{AppliedSettings, Protection, Staleness, TableDescription};
use crate::capture::{Pattern, TableConfig, TableVersion, Treatment};
use crate::event::{Lsn, TableName};
use crate::fault::{Code, Fault};
use crate::text::{closest_match, quoted};

/// The `[[table]]` sections of a connector file.
pub trait Sections {
    /// Returns the section that names this table, or else the first one whose patterns match it.
    fn section_of(&self, table: &TableName) -> Option<&TableConfig>;
}

/// Everything in the connector file that applies to one table.
pub struct Rules<'a> {
    /// The section under which the table is published.
    pub own: &'a TableConfig,
    /// That section, and the sections of the table's other names.
    sections: Vec<&'a TableConfig>,
    /// Every name of the table, with the latest one first.
    pub(super) names: Vec<TableName>,
}

impl<'a> Rules<'a> {
    pub(super) fn new<'n>(
        file: &'a dyn Sections,
        own: &'a TableConfig,
        names: impl Iterator<Item = &'n TableName>,
    ) -> Rules<'a> {
        let names = Vec::from_iter(names.cloned());
        let mut sections = vec![own];
        for section in names.iter().skip(1).filter_map(|name| file.section_of(name)) {
            if !sections.iter().any(|known| std::ptr::eq(*known, section)) {
                sections.push(section);
            }
        }
        Rules { own, sections, names }
    }

    /// What the file does with a column of this name.
    pub(super) fn treatment(&self, column: &str) -> Treatment {
        Treatment::strictest(self.sections.iter().map(|section| section.treatment(&self.names, column)))
    }

    /// Whether the file names this column in order to protect it. Missing from `columns` does not count.
    pub(super) fn denies(&self, column: &str) -> bool {
        let mut patterns = self.sections.iter().flat_map(|section| section.denying_patterns());
        patterns.any(|pattern| pattern.matches_column(&self.names, column))
    }

    /// What the file does with a column that is now called `present_name`, or is dropped, and that has the stored
    /// `protection`.
    pub(super) fn treatment_of(
        &self,
        present_name: Option<&str>,
        protection: Option<&Protection>,
    ) -> Treatment {
        if let Some(name) = present_name
            && self.is_revealed(name)
        {
            return self.own.treatment(&self.names[..1], name);
        }
        let former_names = protection.iter().flat_map(|protection| &protection.names).map(String::as_str);
        Treatment::strictest(present_name.into_iter().chain(former_names).map(|name| self.treatment(name)))
    }

    /// Whether `reveal_columns` says to judge this column by its present name alone.
    fn is_revealed(&self, column: &str) -> bool {
        self.own.reveal_columns.iter().any(|pattern| pattern.matches_column(&self.names[..1], column))
    }

    /// Whether a column's name must be remembered, so that the column stays protected under another.
    pub(super) fn protects_for_good(&self, description: &TableDescription, number: u16, name: &str) -> bool {
        number <= description.last_original_column || self.denies(name)
    }

    /// Whether these rules may publish a column that the `earlier` settings protected.
    pub(super) fn is_looser_than(&self, earlier: &AppliedSettings) -> bool {
        let (allowed, denied) = self.pattern_texts();
        let allows_more = match (&earlier.allowed, &allowed) {
            (None, _) => false,
            (Some(_), None) => true,
            (Some(before), Some(now)) => now.iter().any(|entry| !before.contains(entry)),
        };
        allows_more || earlier.denied.iter().any(|entry| !denied.contains(entry))
    }

    /// Returns the entries of `columns`, and the patterns that withhold or mask a column.
    pub(super) fn pattern_texts(&self) -> (Option<Vec<String>>, Vec<String>) {
        let text = |pattern: &Pattern| pattern.text().to_owned();
        let allowed = self.own.columns.as_ref().map(|columns| columns.iter().map(text).collect());
        (allowed, self.sections.iter().flat_map(|section| section.denying_patterns()).map(text).collect())
    }
}

/// Describes the table's rows as a query sees them now. `description` is `None` for a table that the connector has not
/// begun to publish.
pub fn present_version(
    file: &dyn Sections,
    section: &TableConfig,
    definition: &TableDefinition,
    description: Option<&TableDescription>,
) -> TableVersion {
    let parents = definition.parents.iter().map(|parent| &parent.name);
    let stored_names = description.into_iter().flat_map(TableDescription::names);
    let rules = Rules::new(file, section, [&definition.name].into_iter().chain(parents).chain(stored_names));
    let mut treatments = Vec::new();
    let mut present_names = Vec::new();
    for attribute in definition.streamed_attributes() {
        let protection = description.and_then(|description| description.protected.get(&attribute.number));
        treatments.push(rules.treatment_of(Some(&attribute.column.name), protection));
        present_names.push(Some(attribute.column.name.clone()));
    }
    TableVersion {
        shape: definition.shape(),
        table_names: rules.names,
        treatments,
        present_names,
        default_key: definition.names_of(definition.default_record_key()),
        row_key: definition.names_of(definition.row_key()),
        context_column: definition.context_column.clone(),
        has_deferrable_key: definition.has_deferrable_key,
        is_partitioned: definition.is_partitioned,
        later_null_columns: Vec::new(),
        is_already_filtered: false,
    }
}

/// Brings `description.protected` in line with its readings and with the connector file. A protection that the file
/// has lifted stays in force for the commits below `now`. Returns a notice for each column that only a former name
/// protects.
pub(super) fn update(description: &mut TableDescription, rules: &Rules<'_>, now: Lsn) -> Vec<String> {
    let Some(latest) = description.readings.last().map(|reading| reading.definition.clone()) else {
        return Vec::new();
    };
    let before = description.protected.clone();
    // An exclusion that was just added to the file also covers a column that had its name earlier in the backlog.
    for attribute in description.readings.iter().flat_map(|reading| &reading.definition.attributes) {
        let name = &attribute.column.name;
        if rules.denies(name) {
            description.protected.entry(attribute.number).or_default().names.insert(name.clone());
        }
    }
    for attribute in &latest.attributes {
        let name = &attribute.column.name;
        if rules.treatment(name) != Treatment::Publish {
            let remembered =
                rules.protects_for_good(description, attribute.number, name).then(|| name.clone());
            description.protected.entry(attribute.number).or_default().names.extend(remembered);
        }
    }
    let is_looser = description.settings.as_ref().is_some_and(|earlier| rules.is_looser_than(earlier));

    let mut notices = Vec::new();
    for (number, mut protection) in std::mem::take(&mut description.protected) {
        let present_name = latest.attribute(number).map(|attribute| &*attribute.column.name);
        let treatment = rules.treatment_of(present_name, Some(&protection));
        let is_lifted = match (&treatment, before.get(&number)) {
            (Treatment::Withhold, _) | (_, None) => false,
            // The file is as strict as before, so a migration has given the column a listed name.
            _ if protection.names.is_empty() && !is_looser => false,
            (Treatment::Mask(_), Some(earlier)) => !earlier.is_masked,
            (Treatment::Publish, Some(_)) => true,
        };
        if is_lifted {
            description.withheld_until.insert(number, now);
            if let Some(name) = present_name {
                let reason = format!("the connector file has begun to publish its column {}", quoted(name));
                description
                    .mark_stale(Staleness { is_from_database: false, ..Staleness::of_rows(now, reason) });
            }
        }
        if treatment == Treatment::Publish {
            continue;
        }
        if let Some(name) = present_name
            && rules.treatment(name) == Treatment::Publish
        {
            notices.push(followed_rename_notice(&description.name, name, &protection.names));
        }
        protection.is_masked = treatment != Treatment::Withhold;
        description.protected.insert(number, protection);
    }
    notices
}

fn followed_rename_notice(table: &TableName, name: &str, former_names: &BTreeSet<String>) -> String {
    let former = Vec::from_iter(former_names.iter().map(quoted)).join(" or ");
    format!(
        "the column {} of {table} is protected, because it is or may be the column that was called {former}. \
        To publish it, add it to `reveal_columns`.",
        quoted(name)
    )
}

/// Fails if a section that names its table lists a column that the table is not known to have had. After a typo, such
/// an entry would let Outfall publish the column that it was meant to protect.
///
/// An entry of `columns` also fails once its column has been renamed, because that column would drop out of the records.
pub(super) fn check_named_columns(description: &TableDescription, rules: &Rules<'_>) -> Result<(), Fault> {
    let section = rules.own;
    let Some(latest) = description.latest().filter(|_| section.target.selector.is_none()) else {
        return Ok(());
    };
    let present = latest.attributes.iter().map(|attribute| &*attribute.column.name);
    let protected = description.protected.values().flat_map(|protection| &protection.names);
    let is_unknown = |pattern: &Pattern, former: &[&String]| {
        let matches = |column: &str| pattern.matches_column(&rules.names, column);
        pattern.is_plain_name() && !present.clone().any(matches) && !former.iter().any(|name| matches(name))
    };
    let retired = Vec::from_iter(&description.retired_fields);
    let protected = Vec::from_iter(protected);
    let unknown_listed = section.columns.iter().flatten().find(|pattern| is_unknown(pattern, &retired));
    let unknown =
        unknown_listed.or_else(|| section.denying_patterns().find(|pattern| is_unknown(pattern, &protected)));
    let Some(entry) = unknown.map(Pattern::text) else { return Ok(()) };

    let near = closest_match(entry.rsplit('.').next().unwrap_or(entry), present.clone());
    let hint = near.map_or(String::new(), |near| format!("Did you mean {}? ", quoted(near)));
    let cause = format!("{} has no column {}, which its [[table]] section names", latest.name, quoted(entry));
    Err(Fault::new(Code::Table, cause, format!("{hint}Correct the section.")))
}
