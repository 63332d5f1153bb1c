//! Decides whether this connector published a record for this table.
//!
//! The header [`header::WRITER`] proves it. An envelope that has a `position` and lacks that header comes from an
//! older Outfall. It counts as ours if its names match, and if nothing in the whole topic shows a second writer.
//! With `position = false`, a record has neither header and looks like Debezium's, so it is never proved to be ours.

use std::collections::HashMap;

use outfall_core::capture::derived::{Part, SchemaId};
use outfall_core::capture::{TableConfig, header};
use outfall_core::checkpoint::Checkpoint;
use outfall_core::event::{Lsn, Position, TableName};

use super::value::SourceBlock;
use crate::config::Connector;
use crate::kafka::Record;

/// Who published a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// This connector provably published it, for this table.
    Ours,
    /// It may be ours, but nothing proves that.
    Unproven,
    /// It belongs to another connector or to another table.
    Foreign,
}

/// What one record shows about its owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    Known(Owner),
    OursUnlessShared,
}

pub struct Authorship {
    /// The table's name, and the names that it was renamed from.
    names: Vec<TableName>,
    /// Our header for each of `names`.
    headers: Vec<String>,
    header_prefix: String,
    prefix: String,
    database: String,
    /// For each partition, the last position of a record that lacks the header. [`AFTER_HEADER`] replaces it as soon
    /// as a record has ours.
    last_positions: HashMap<i32, Position>,
    has_other_writer: bool,
    /// If this is set, a key with another schema is never ours. Its bytes do not name that schema, so a delete of it
    /// would go out with this id in its header, and consumers would misread it.
    pub key_id_in_header: Option<SchemaId>,
}

/// A connector that writes the header never stops doing so. So any position is too low after this one.
const AFTER_HEADER: Position =
    Position { generation: u16::MAX, commit_lsn: Lsn(u64::MAX), change_lsn: Lsn(u64::MAX), index: u64::MAX };

impl Authorship {
    /// Describes the records of the table that has this `oid` and is called `table` now.
    pub fn new(
        connector: &Connector,
        section: &TableConfig,
        checkpoint: &Checkpoint,
        oid: u32,
        table: &TableName,
    ) -> Authorship {
        // A description also has the names of the table's parents, and a new table may have taken a former name.
        let is_taken = |name: &TableName| {
            let mut others = checkpoint.descriptions.iter().filter(|(other, _)| **other != oid);
            others.any(|(_, other)| other.name == *name)
        };
        let known_names = checkpoint.descriptions.get(&oid).into_iter().flat_map(|known| known.names());
        let former_names = known_names.filter(|name| *name != table && !is_taken(name));
        let names = Vec::from_iter([table].into_iter().chain(former_names).cloned());
        let id = connector.id(&checkpoint.source);
        Authorship {
            headers: names.iter().map(|name| id.header(name)).collect(),
            names,
            header_prefix: id.header_prefix(),
            prefix: section.prefix.clone(),
            database: checkpoint.source.database.clone(),
            last_positions: HashMap::new(),
            has_other_writer: false,
            key_id_in_header: None,
        }
    }

    /// Judges a record. The records of each partition must come in order.
    pub(super) fn claim(
        &mut self,
        record: &Record,
        position: Option<Position>,
        source: Option<&SourceBlock<'_>>,
    ) -> Claim {
        let claim = self.claim_by_writer(record, position, source);
        let has_other_key_schema =
            self.key_id_in_header.zip(record.key.as_deref()).is_some_and(|(ours, key)| {
                ours.form
                    .read(Part::Key, key, |name| record.header(name))
                    .is_none_or(|(id, _)| id != ours.number)
            });
        if has_other_key_schema && claim != Claim::Known(Owner::Foreign) {
            Claim::Known(Owner::Unproven)
        } else {
            claim
        }
    }

    fn claim_by_writer(
        &mut self,
        record: &Record,
        position: Option<Position>,
        source: Option<&SourceBlock<'_>>,
    ) -> Claim {
        if let Some(writer) = record.header(header::WRITER) {
            if !writer.starts_with(self.header_prefix.as_bytes()) {
                self.has_other_writer = true;
                return Claim::Known(Owner::Foreign);
            }
            self.last_positions.insert(record.partition, AFTER_HEADER);
            let is_ours = self.headers.iter().any(|ours| ours.as_bytes() == writer);
            return Claim::Known(if is_ours { Owner::Ours } else { Owner::Foreign });
        }
        if let Some(position) = position {
            let previous = self.last_positions.insert(record.partition, position);
            self.has_other_writer |= previous.is_some_and(|previous| position < previous);
        }
        let Some(source) = source else { return Claim::Known(Owner::Unproven) };
        let is_our_database = source.name == self.prefix && source.db == self.database;
        self.has_other_writer |= position.is_some() && !is_our_database;
        if !self.names.iter().any(|name| source.names(name)) {
            Claim::Known(Owner::Foreign)
        } else if position.is_some() && is_our_database {
            Claim::OursUnlessShared
        } else {
            Claim::Known(Owner::Unproven)
        }
    }

    /// Settles a claim. Call this only after the whole topic has been read.
    pub(super) fn owner(&self, claim: Claim) -> Owner {
        match claim {
            Claim::Known(owner) => owner,
            Claim::OursUnlessShared if self.has_other_writer => Owner::Unproven,
            Claim::OursUnlessShared => Owner::Ours,
        }
    }
}
