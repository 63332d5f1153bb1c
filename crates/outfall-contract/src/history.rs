//! The other versions of a contract's subject, for the rows that were written before the schema changed.
//!
//! Such rows come from a backlog, a backfill, a replay or a dead letter. If one has a field that was removed since,
//! it does not fit the present schema. It can still be published with its own version, provided that a consumer of
//! the present schema gets the right values from it.
//!
//! That is not so for a row from before a rename, which has only the old name. The row also fits the versions that
//! have both names, but it would have no value under the new name there. So every version that the row fits counts.

use crate::compare::{Verdict, compare};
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reading {
    Right,
    MayFail,
    WrongValue,
}

impl History {
    /// `versions` has the newest version first.
    pub fn new(present: &Schema, versions: Vec<Version>) -> History {
        let with_reading = |version: Version| {
            // The two are compared as neighbours, so that a rename in several steps shows as a rename.
            let difference = compare(&version.schema, present, true);
            let reading = if difference.changes_meaning() {
                Reading::WrongValue
            } else if difference.backward.iter().all(|finding| finding.verdict == Verdict::Compatible) {
                Reading::Right
            } else {
                Reading::MayFail
            };
            (version, reading)
        };
        History { versions: versions.into_iter().map(with_reading).collect() }
    }

    /// The newest version with which this payload can safely be published.
    pub fn version_for(&self, payload: &[u8]) -> Option<&Version> {
        let mut chosen = None;
        for (version, reading) in self.versions.iter().filter(|(version, _)| version.fits(payload)) {
            match reading {
                Reading::WrongValue => return None,
                Reading::Right => chosen = chosen.or(Some(version)),
                Reading::MayFail => {}
            }
        }
        chosen
    }
}

impl Version {
    pub fn fits(&self, payload: &[u8]) -> bool {
        self.schema.encode(payload, &mut Vec::new()).is_ok()
    }
}
