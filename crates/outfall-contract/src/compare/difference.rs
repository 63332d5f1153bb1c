//! Compares two schemas in both directions, and holds the findings.

use serde::Serialize;

use super::finding::{Direction, Finding, Verdict};
use super::level::Level;
use super::{compatibility, meaning};
use crate::schema::Schema;

#[derive(Debug, Default, Serialize)]
pub struct Difference {
    /// Why the new schema cannot read what the old one wrote.
    pub backward: Vec<Finding>,
    /// Why the old schema cannot read what the new one writes.
    pub forward: Vec<Finding>,
    /// The changes after which a reader gets a wrong value, and no error.
    pub silent: Vec<Finding>,
}

/// Compares a new schema with an earlier version.
///
/// `old_is_latest` says that no other version lies between the two. Only then does a removed field, together
/// with an added one, count as a rename.
pub fn compare(old: &Schema, new: &Schema, old_is_latest: bool) -> Difference {
    if old.format() != new.format() {
        let why = format!("changes its format from {} to {}", old.format().name(), new.format().name());
        let findings = vec![Finding::incompatible(why)];
        return Difference { backward: findings.clone(), forward: findings, silent: Vec::new() };
    }
    let old_texts = old.documents.iter().map(|document| &document.text);
    let new_texts = new.documents.iter().map(|document| &document.text);
    if old_texts.eq(new_texts) && old.message_path() == new.message_path() {
        return Difference::default();
    }
    Difference {
        backward: compatibility::check(&new.model, &old.model, Direction::BACKWARD),
        forward: compatibility::check(&old.model, &new.model, Direction::FORWARD),
        silent: meaning::changes(&old.model, &new.model, old_is_latest),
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
