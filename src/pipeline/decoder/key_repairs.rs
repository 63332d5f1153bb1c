//! Finds the changes whose records would leave a key wrong in the topic, and decides how each is put right.

use outfall_core::capture::{ChangeEncoder, OnMigration, TableConfig, TableVersion};
use outfall_core::description::{Descriptions, RereadCause, RowKey, TableDescription};
use outfall_core::event::{Lsn, Operation, RowChange, Value};

use super::duplicates::{Duplicates, Remainder};

const UNSENT_VALUE: &str = "a row got a new key, and Postgres did not send one of its large values";
const SHARED_KEY: &str = "two rows may have had the same key during a transaction";

/// When a table's record key is unique.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Uniqueness {
    Always,
    AtCommit,
    /// No constraint says so. Many rows may have one key for good, and a consumer then needs the delete of each.
    Unknown,
}

impl Uniqueness {
    /// Returns `Always` also where duplicates need no attention: without a key, or if the topic cannot fold anyway.
    pub fn of(section: &TableConfig, version: &TableVersion, table: Option<&TableDescription>) -> Uniqueness {
        let key = section.key_indexes(version).unwrap_or_default();
        let operations = [Operation::Insert, Operation::Update, Operation::Delete];
        if key.is_empty() || !operations.into_iter().all(|operation| section.publishes(operation)) {
            return Uniqueness::Always;
        }
        let is_in_key = |name: &String| version.index_of(name).is_some_and(|index| key.contains(&index));
        if !version.default_key.is_empty() && version.default_key.iter().all(is_in_key) {
            return if version.has_deferrable_key { Uniqueness::AtCommit } else { Uniqueness::Always };
        }
        // A constraint counts only if every reading has it, since this change may be as old as the first of them.
        let is_present_in_key =
            |name: &String| key.iter().any(|it| version.present_names[*it].as_ref() == Some(name));
        let mut uniqueness = None;
        for reading in table.iter().flat_map(|table| &table.readings) {
            let definition = &reading.definition;
            let keys = definition.other_keys.iter();
            let within =
                keys.filter(|other| definition.names_of(&other.columns).iter().all(is_present_in_key));
            match within.map(|other| other.is_strict).max() {
                None => return Uniqueness::Unknown,
                Some(true) => uniqueness = uniqueness.or(Some(Uniqueness::Always)),
                Some(false) => uniqueness = Some(Uniqueness::AtCommit),
            }
        }
        uniqueness.unwrap_or(Uniqueness::Unknown)
    }
}

/// What one change needs besides its ordinary records.
#[derive(Default)]
pub struct KeyRepairs {
    /// Whether the change's delete must be left out, because another row has its key.
    pub skips_delete: bool,
    rereads: Vec<(Option<RowKey>, Doubt)>,
}

/// Why a key is read afresh.
enum Doubt {
    UnsentValue,
    SharedKey,
}

impl KeyRepairs {
    /// Call this for each change of the transaction, in order. Call [`RowChange::fill_unsent_values`] first.
    pub fn find(
        section: &TableConfig,
        (version, encoder, uniqueness): (&TableVersion, &ChangeEncoder, Uniqueness),
        change: &RowChange<'_>,
        duplicates: &mut Duplicates,
    ) -> KeyRepairs {
        let mut repairs = KeyRepairs::default();
        let has_placeholder = encoder.inserts_placeholder(change.row());
        if !has_placeholder && uniqueness == Uniqueness::Always {
            return repairs;
        }
        let effect = encoder.key_effect(change);
        if let Some(row) = effect.arriving.filter(|_| has_placeholder) {
            repairs.rereads.push((RowKey::of(section, version, row), Doubt::UnsentValue));
        }
        if uniqueness == Uniqueness::Always {
            return repairs;
        }
        let oid = version.shape.oid;
        if let Some(old) = effect.leaving {
            let whole_row = old.is_whole.then_some(&old.values[..]);
            let row = duplicates.identify(oid, encoder.key_values(&old.values), whole_row);
            // A unique constraint lets any number of rows have NULL.
            let has_null = encoder.key_values(&old.values).any(|value| value == Value::Null);
            let may_skip = uniqueness == Uniqueness::AtCommit
                && !has_null
                && section.on_migration != OnMigration::Ignore;
            match duplicates.leave(row) {
                Remainder::NoRow => {}
                Remainder::PublishedRow if may_skip => repairs.skips_delete = true,
                _ => repairs.rereads.push((RowKey::of(section, version, &old.values), Doubt::SharedKey)),
            }
        }
        if let Some(row) = effect.arriving {
            duplicates.arrive(duplicates.identify(oid, encoder.key_values(row), Some(row)));
        }
        if let Some(row) = effect.staying {
            duplicates.stay(duplicates.identify(oid, encoder.key_values(row), Some(row)));
        }
        repairs
    }

    /// The stream publishes a delete whenever the topic's row leaves its key, so these rereads need no deletes.
    pub fn request(self, descriptions: &mut Descriptions, section: &TableConfig, oid: u32, commit_lsn: Lsn) {
        let cause = |reason| RereadCause { commit_lsn, reason, may_be_extra: false };
        for (key, doubt) in self.rereads {
            match doubt {
                Doubt::UnsentValue => descriptions.request_reread(section, oid, key, cause(UNSENT_VALUE)),
                Doubt::SharedKey => {
                    descriptions.request_reread_if_unique(section, oid, key, cause(SHARED_KEY))
                }
            }
        }
    }
}
