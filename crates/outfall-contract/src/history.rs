//! The other versions of a contract's subject, for the rows that were written before the schema changed.
//!
//! Such rows come from a backlog, a backfill, a replay or a dead letter. If one has a field that was removed since,
//! it does not fit the present schema. It can still be published with its own version, provided that a consumer of
//! the present schema gets the right values from it.
//!
//! That is not so for a row from before a rename, which has only the old name. The row also fits the versions that
//! have both names, but it would have no value under the new name there. So every version that the row fits counts.
//! A removed field and an added one are no rename if some version between them has neither.

use outfall_core::json::escape_pointer_step;

use crate::compare::{Difference, Verdict, compare_across};
use crate::rename::{NamesUsed, Rename, parents_of};
use crate::schema::Schema;

/// One registered version of a subject.
#[derive(Debug)]
pub struct Version {
    pub number: u32,
    pub id: u32,
    pub schema: Schema,
}

#[derive(Debug, Default)]
pub struct History {
    /// The newest version comes first.
    versions: Vec<(Version, Reading)>,
}

/// What a consumer of the present schema makes of a version's records.
#[derive(Debug)]
enum Reading {
    /// The consumer gets no wrong value, except from a record that has a value under one of the old names.
    Sound {
        may_fail: bool,
        renames: Vec<Rename>,
    },
    WrongValue,
}

impl Reading {
    fn of(version: &Schema, difference: &Difference) -> Reading {
        if difference.silent.len() > difference.renamed_without_default.len() {
            return Reading::WrongValue;
        }
        let mut renames = Vec::new();
        for old in &difference.renamed_without_default {
            // The comparison names only one of the places at which a type is used.
            let parents = parents_of(version, &escape_pointer_step(old));
            let Some(parents) = parents.filter(|parents| !parents.is_empty()) else {
                return Reading::WrongValue;
            };
            renames.extend(parents.into_iter().map(|parent| Rename {
                parent,
                old: old.clone(),
                new: String::new(),
            }));
        }
        let may_fail = difference.backward.iter().any(|finding| finding.verdict != Verdict::Compatible);
        Reading::Sound { may_fail, renames }
    }
}

impl History {
    /// `versions` has the newest version first.
    pub fn new(present: &Schema, versions: Vec<Version>) -> History {
        let models = Vec::from_iter(versions.iter().map(|version| &version.schema.model));
        let mut readings = Vec::new();
        for (index, version) in versions.iter().enumerate() {
            let difference = compare_across(&version.schema, present, Some(&models[..index]));
            readings.push(Reading::of(&version.schema, &difference));
        }
        History { versions: versions.into_iter().zip(readings).collect() }
    }

    /// Lists the versions, with the newest first.
    pub fn versions(&self) -> impl Iterator<Item = &Version> {
        self.versions.iter().map(|(version, _)| version)
    }

    /// The newest version with which this payload can safely be published.
    pub fn version_for(&self, payload: &[u8]) -> Option<&Version> {
        let mut chosen = None;
        for (version, reading) in self.versions.iter().filter(|(version, _)| version.fits(payload)) {
            let Reading::Sound { may_fail, renames } = reading else { return None };
            if !renames.is_empty() && version.has_old_name(renames, payload) {
                return None;
            }
            if !may_fail {
                chosen = chosen.or(Some(version));
            }
        }
        chosen
    }
}

impl Version {
    pub fn fits(&self, payload: &[u8]) -> bool {
        self.schema.encode(payload, &mut Vec::new()).is_ok()
    }

    /// Whether the payload may have a value under the old name of any of these renames.
    fn has_old_name(&self, renames: &[Rename], payload: &[u8]) -> bool {
        let Ok(event) = serde_json::from_slice(payload) else { return true };
        let mut used = NamesUsed::default();
        for rename in renames {
            rename.add_names_used(&self.schema, &event, &mut used);
        }
        used.has_old
    }
}
