//! Compares two schemas in both directions, and holds the findings.

use std::collections::HashSet;

use serde::Serialize;

use super::finding::{Direction, Finding, Verdict};
use super::level::Level;
use super::meaning::ComparedDefault;
use super::{compatibility, meaning};
use crate::model::Model;
use crate::schema::Schema;

#[derive(Debug, Default, Serialize)]
pub struct Difference {
    /// Why the new schema cannot read what the old one wrote.
    pub backward: Vec<Finding>,
    /// Why the old schema cannot read what the new one writes.
    pub forward: Vec<Finding>,
    /// The changes after which a reader gets a wrong value, and no error.
    pub silent: Vec<Finding>,
    /// [`report_changed_defaults`] decides which of these are silent changes.
    #[serde(skip)]
    defaults: Vec<ComparedDefault>,
    /// The old names of the renamed fields among the silent changes that mislead only about a value other than null.
    #[serde(skip)]
    pub(crate) renamed_without_default: Vec<String>,
}

/// Compares a new schema with an earlier version.
///
/// `old_is_latest` says that no other version lies between the two. Only then does a removed field, together
/// with an added one, count as a rename.
pub fn compare(old: &Schema, new: &Schema, old_is_latest: bool) -> Difference {
    compare_across(old, new, old_is_latest.then_some(&[]))
}

/// Like [`compare`], but also finds a rename that took several of the versions `between` the two.
pub(crate) fn compare_across(old: &Schema, new: &Schema, between: Option<&[&Model]>) -> Difference {
    if old.format() != new.format() {
        let why = format!("changes its format from {} to {}", old.format().name(), new.format().name());
        let findings = vec![Finding::incompatible(why)];
        return Difference { backward: findings.clone(), forward: findings, ..Difference::default() };
    }
    let changes = meaning::changes(&old.model, &new.model, between);
    let old_texts = old.documents.iter().map(|document| &document.text);
    let new_texts = new.documents.iter().map(|document| &document.text);
    if old_texts.eq(new_texts) && old.message_path() == new.message_path() {
        return Difference { defaults: changes.defaults, ..Difference::default() };
    }
    Difference {
        backward: compatibility::check(&new.model, &old.model, Direction::BACKWARD),
        forward: compatibility::check(&old.model, &new.model, Direction::FORWARD),
        silent: changes.findings,
        defaults: changes.defaults,
        renamed_without_default: changes.renamed_without_default,
    }
}

/// Adds the changed defaults to the silent changes. `differences` has the latest version first.
///
/// Only the newest version that has a default for a field counts. If an older one has another, that change has been
/// made already, and no new schema could agree with both.
pub fn report_changed_defaults<'a>(differences: impl IntoIterator<Item = &'a mut Difference>) {
    let mut settled_paths = HashSet::new();
    for difference in differences {
        let defaults = std::mem::take(&mut difference.defaults);
        let unsettled = defaults.iter().filter(|default| !settled_paths.contains(&default.path));
        difference.silent.extend(unsettled.filter_map(|default| default.change.clone()));
        settled_paths.extend(defaults.into_iter().map(|default| default.path));
    }
}

/// The strictest level, other than `NONE`, at which a new schema surely passes. `differences` has one entry for each
/// earlier version, with the latest version first.
pub fn strictest_level<'a>(differences: impl Iterator<Item = &'a Difference> + Clone) -> Option<Level> {
    let strictest_first =
        ["FULL_TRANSITIVE", "BACKWARD_TRANSITIVE", "FORWARD_TRANSITIVE", "FULL", "BACKWARD", "FORWARD"];
    strictest_first.into_iter().filter_map(Level::parse).find(|level| {
        let mut compared = differences.clone().take(if level.transitive { usize::MAX } else { 1 });
        compared.all(|difference| difference.verdict(*level) == Verdict::Compatible)
    })
}

impl Difference {
    /// The findings in the directions that the level requires.
    pub fn findings_at(&self, level: Level) -> impl Iterator<Item = &Finding> {
        let backward = if level.backward { self.backward.as_slice() } else { &[] };
        let forward = if level.forward { self.forward.as_slice() } else { &[] };
        backward.iter().chain(forward)
    }

    /// The verdict that a registry would give at this level. Silent changes do not affect it.
    pub fn verdict(&self, level: Level) -> Verdict {
        Verdict::worst(self.findings_at(level))
    }

    pub fn changes_meaning(&self) -> bool {
        !self.silent.is_empty()
    }
}
