//! Records that single rows must be read afresh, or marks their whole table as stale if that is not possible.

use serde::{Deserialize, Serialize};

use super::descriptions::Descriptions;
use super::rereads::{Rereads, WantedKey};
use super::stored::{StaleRows, Staleness, TableDescription};
use crate::capture::{OnMigration, TableConfig, TableVersion, Treatment};
use crate::event::{Lsn, Value};

/// The values of one row's record key. None of them is protected, so they may be stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RowKey {
    /// The latest names of the key's columns.
    pub columns: Vec<String>,
    /// The text of each column. `None` is NULL.
    pub values: Vec<Option<String>>,
}

impl RowKey {
    /// Returns `None` if the records have no key, or if a column of the key is protected, dropped, not in `row` or not
    /// UTF-8.
    pub fn of(section: &TableConfig, version: &TableVersion, row: &[Value<'_>]) -> Option<RowKey> {
        let mut key = RowKey { columns: Vec::new(), values: Vec::new() };
        for index in section.key_indexes(version).ok()? {
            if version.treatments[index] != Treatment::Publish {
                return None;
            }
            key.columns.push(version.present_names[index].clone()?);
            key.values.push(match row.get(index)? {
                Value::Text(text) => Some(str::from_utf8(text).ok()?.to_owned()),
                Value::Null => None,
                Value::Unsent | Value::Omitted => return None,
            });
        }
        (!key.columns.is_empty()).then_some(key)
    }
}

/// Why a row must be read afresh.
#[derive(Clone, Copy)]
pub struct RereadCause<'a> {
    /// The commit that the decoder is reading.
    pub commit_lsn: Lsn,
    /// See [`Staleness::reason`].
    pub reason: &'a str,
    /// Whether the key gets a delete if the table, or its row filter, has no such row.
    pub may_be_extra: bool,
}

impl Descriptions {
    /// Asks the run to publish the row that has `key` as it is by then. Without a key, the whole table becomes stale.
    pub fn request_reread(
        &mut self,
        section: &TableConfig,
        oid: u32,
        key: Option<RowKey>,
        cause: RereadCause<'_>,
    ) {
        self.request(section, (oid, key), cause, false);
    }

    /// Like [`Descriptions::request_reread`], but nothing is published if several rows turn out to have `key`.
    pub fn request_reread_if_unique(
        &mut self,
        section: &TableConfig,
        oid: u32,
        key: Option<RowKey>,
        cause: RereadCause<'_>,
    ) {
        self.request(section, (oid, key), cause, true);
    }

    fn request(
        &mut self,
        section: &TableConfig,
        (oid, key): (u32, Option<RowKey>),
        cause: RereadCause<'_>,
        must_be_unique: bool,
    ) {
        let RereadCause { commit_lsn: since, reason, may_be_extra } = cause;
        let is_covered = |stale: &Staleness| {
            stale.rows == StaleRows::All
                && stale.since >= since
                && stale.is_from_database
                && (stale.has_extra_keys || !may_be_extra)
        };
        let is_needed = |table: &TableDescription| {
            table.dropped_at.is_none()
                && table.settings.is_some()
                && !table.stale.as_ref().is_some_and(is_covered)
        };
        let Some(table) = self.get_mut_if(oid, is_needed) else { return };
        table.review_rereads();
        let key = key.filter(|_| section.on_migration != OnMigration::Ignore);
        let columns = table.storable_key().map(<[u16]>::to_vec);
        let names = table.latest().zip(columns.as_ref()).map(|(latest, columns)| latest.names_of(columns));
        match (key, columns) {
            (Some(key), Some(columns)) if Some(&key.columns) == names.as_ref() => {
                let rereads = table.rereads.get_or_insert_with(|| Rereads::new(columns));
                reason.clone_into(&mut rereads.reason);
                rereads.add(WantedKey { values: key.values, since, may_be_extra, must_be_unique });
                if rereads.is_over_limit() {
                    table.give_up_rereads();
                }
            }
            _ => table
                .mark_stale(Staleness { has_extra_keys: may_be_extra, ..Staleness::of_rows(since, reason) }),
        }
    }

    /// Asks for the row of a dead letter, or for its delete. `key` has the values in the order of the table's columns. The
    /// caller keeps the keys within the limit. The error says why the row cannot be read.
    pub fn request_retry(
        &mut self,
        oid: u32,
        key: &[Option<Vec<u8>>],
        since: Lsn,
    ) -> Result<(), &'static str> {
        let is_published = |table: &TableDescription| table.dropped_at.is_none() && table.settings.is_some();
        let table = self.get_mut_if(oid, is_published);
        let table =
            table.ok_or("its table was dropped, or has left the connector. Discard this dead letter")?;
        let columns = table.storable_key().filter(|columns| columns.len() == key.len()).map(<[u16]>::to_vec);
        let columns = columns.ok_or(
            "its table's key has changed, or has become protected. Resync the table. Discard this dead letter if it \
             still waits then",
        )?;
        let value_of = |number: &u16| {
            let rank = columns.iter().filter(|other| *other < number).count();
            key[rank].clone().map(String::from_utf8).transpose().map_err(|_| "its key is not valid UTF-8")
        };
        let values = columns.iter().map(value_of).collect::<Result<_, _>>()?;
        let rereads = table.rereads.get_or_insert_with(|| Rereads::new(columns));
        "the rows of its dead letters could not be read".clone_into(&mut rereads.reason);
        rereads.add(WantedKey { values, since, may_be_extra: true, must_be_unique: false });
        Ok(())
    }
}

impl TableDescription {
    /// Returns the columns of the record key, unless one of them is protected.
    fn storable_key(&self) -> Option<&[u16]> {
        let key = &self.settings.as_ref()?.key;
        key.iter().all(|number| !self.protected.contains_key(number)).then_some(key)
    }

    /// Gives up the rereads if the table's key has changed, or has become protected.
    pub fn review_rereads(&mut self) {
        if self.dropped_at.is_some() || self.settings.is_none() {
            self.rereads = None;
        } else if self.rereads.as_ref().is_some_and(|it| self.storable_key() != Some(&it.columns)) {
            self.give_up_rereads();
        }
    }

    /// Replaces the rereads with a staleness of the whole table.
    pub fn give_up_rereads(&mut self) {
        let Some(Rereads { keys, reason, .. }) = self.rereads.take() else { return };
        let since = keys.iter().map(|key| key.since).max().unwrap_or_default();
        let has_extra_keys = keys.iter().any(|key| key.may_be_extra);
        self.mark_stale(Staleness { has_extra_keys, ..Staleness::of_rows(since, reason) });
    }

    /// Records that the keys which [`Rereads::oldest`] has returned are published.
    pub fn finish_rereads(&mut self, done: &[WantedKey]) {
        if let Some(rereads) = &mut self.rereads {
            rereads.remove(done);
        }
        self.rereads.take_if(|rereads| rereads.keys.is_empty());
    }

    /// Whether a commit at or below `lsn` has asked for a row that is not yet published.
    pub fn awaits_reread(&self, lsn: Lsn) -> bool {
        self.rereads.iter().flat_map(|rereads| &rereads.keys).any(|key| key.since <= lsn)
    }
}
