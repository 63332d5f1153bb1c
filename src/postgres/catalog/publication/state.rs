//! Reads a publication, and compares it with what a connector needs.

use std::collections::BTreeMap;

use outfall_core::checkpoint::Publication;
use outfall_core::event::{Identifier, Operation};
use outfall_core::fault::{Code, Fault};

use super::comment;
use crate::postgres::catalog::table::Table;
use crate::postgres::row::{literal, oid_array};
use crate::postgres::session::Session;
use crate::postgres::settings::Settings;

const DOING: &str = "read the publication";

/// The [`membership`] of a table that the publication does not send.
pub const NOT_LISTED: u32 = u32::MAX;

/// What a connector needs of one publication.
pub struct PublicationSpec<'a> {
    pub name: &'a str,
    pub tables: Vec<&'a Table>,
    /// The operations that the connector publishes for ordinary tables. Empty if this publication is only for
    /// outboxes, which need only inserts.
    pub operations: Vec<Operation>,
}

/// An existing publication, as read for one [`PublicationSpec`].
#[derive(Clone, Debug)]
pub struct PublicationState {
    pub publication: Publication,
    /// Whether Outfall created the publication for this connector's slot.
    pub is_ours: bool,
    /// The `xmin` of the publication's catalog row. It changes when the publication's options are altered.
    pub version: u32,
    /// Whether the publication's comment says that a connector has streamed with it.
    pub is_used: bool,
    pub(super) comment: String,
    /// Whether the publication has `publish_via_partition_root`.
    pub(super) is_via_root: bool,
    /// Which operations are published, in the order of [`Operation::NAMES`].
    publishes: [bool; 4],
    /// One entry for each of the spec's tables, in the same order.
    members: Vec<Member>,
}

#[derive(Clone, Debug)]
struct Member {
    /// See [`membership`].
    membership: u32,
    /// Whether the publication has a row filter or a column list for the table.
    is_filtered: bool,
    /// The numbers of the columns in that list.
    listed_columns: Option<Vec<u16>>,
}

/// Returns `None` if the publication does not exist.
pub async fn read(
    session: &Session,
    settings: &Settings,
    spec: &PublicationSpec<'_>,
) -> Result<Option<PublicationState>, Fault> {
    let name = literal(spec.name);
    let sql = format!(
        "SELECT oid, obj_description(oid, 'pg_publication'), pubinsert, pubupdate, pubdelete, pubtruncate, xmin, pubviaroot FROM pg_publication WHERE pubname = {name}"
    );
    let Some(row) = session.query(DOING, &sql).await?.pop() else { return Ok(None) };
    let comment = row.optional::<String>(1)?.unwrap_or_default();
    let oid = row.get(0)?;
    let members = read_members(session, oid, &spec.tables).await?;
    Ok(Some(PublicationState {
        publication: Publication { name: spec.name.to_owned(), oid },
        is_ours: comment.split(',').next() == Some(&comment::created(&settings.slot)),
        is_used: comment.starts_with(&comment::in_use(&settings.slot, oid)),
        comment,
        version: row.get(6)?,
        is_via_root: row.flag(7),
        publishes: [2, 3, 4, 5].map(|column| row.flag(column)),
        members,
    }))
}

/// Returns how the publication with this OID sends each of `tables`.
///
/// The query follows the rules of `pg_get_publication_tables`, which would itself wait for a lock on each partition. With
/// `publish_via_partition_root`, rows are sent under the name of the highest table that the publication covers. Without
/// it, they are sent under the name of the table that holds them.
async fn read_members(session: &Session, oid: u32, tables: &[&Table]) -> Result<Vec<Member>, Fault> {
    if tables.is_empty() {
        return Ok(Vec::new());
    }
    let schema_entry = match session.major_version {
        ..15 => "NULL::oid".to_owned(),
        _ => format!(
            "(SELECT oid FROM pg_publication_namespace WHERE pnpubid = {oid} AND pnnspid = c.relnamespace)"
        ),
    };
    // Postgres 14 lacks the columns `prqual` and `prattrs`. Reading them through JSON gives NULL there.
    let sql = format!(
        "WITH RECURSIVE line(root, oid) AS (SELECT t, t FROM unnest({}) t UNION SELECT root, inhparent FROM line \
           JOIN pg_class c ON c.oid = line.oid AND relispartition JOIN pg_inherits ON inhrelid = line.oid), \
         covers AS (SELECT root, c.oid = root AS is_own, relkind, pubviaroot, \
             least(r.oid, {schema_entry}, CASE WHEN puballtables THEN 0::oid END) AS entry, \
             coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NOT NULL AS is_filtered, \
             translate(to_jsonb(r) ->> 'prattrs', '[]\",', '') AS listed_columns \
           FROM line JOIN pg_class c USING (oid) JOIN pg_publication p ON p.oid = {oid} \
             LEFT JOIN pg_publication_rel r ON prpubid = {oid} AND prrelid = c.oid) \
         SELECT root, min(entry), bool_or(is_own AND is_filtered), min(listed_columns) FILTER (WHERE is_own) \
         FROM covers GROUP BY root, pubviaroot \
         HAVING count(entry) > 0 AND NOT bool_or(CASE WHEN pubviaroot THEN entry IS NOT NULL AND NOT is_own \
           ELSE is_own AND relkind = 'p' END)",
        oid_array(&Vec::from_iter(tables.iter().map(|table| table.oid)))
    );
    let mut listed = BTreeMap::<u32, Member>::new();
    for row in session.query(DOING, &sql).await? {
        let numbers = |text: String| text.split(' ').filter_map(|number| number.parse().ok()).collect();
        let listed_columns = row.optional(3)?.map(numbers);
        listed.insert(
            row.get(0)?,
            Member { membership: row.get(1)?, is_filtered: row.flag(2), listed_columns },
        );
    }
    let not_listed = Member { membership: NOT_LISTED, is_filtered: false, listed_columns: None };
    Ok(tables.iter().map(|table| listed.get(&table.oid).unwrap_or(&not_listed).clone()).collect())
}

/// Returns the OID of the catalog row that puts the spec's table number `index` into the publication. That row lists
/// the table, its parent or its schema. The result is zero in a publication FOR ALL TABLES, and [`NOT_LISTED`] if the
/// table is not published or there is no publication.
pub fn membership(state: Option<&PublicationState>, index: usize) -> u32 {
    state.map_or(NOT_LISTED, |state| state.members[index].membership)
}

impl PublicationState {
    pub fn publishes(&self, operation: Operation) -> bool {
        self.publishes[operation as usize]
    }

    /// Whether the connector's settings allow Outfall to alter the publication.
    pub fn is_managed(&self, settings: &Settings) -> bool {
        settings.manages_publication.unwrap_or(self.is_ours)
    }

    pub(super) fn lists_every_table(&self) -> bool {
        self.members.iter().all(|member| member.membership != NOT_LISTED)
    }

    /// Returns a fault for each way in which the publication would leave out changes that the connector needs.
    pub fn problems(&self, spec: &PublicationSpec<'_>) -> Vec<Fault> {
        let name = Identifier::quote_if_needed(&self.publication.name);
        let afterwards = format!(
            "If the connector has run like this, then run `outfall recover {} --from-table`.",
            Fault::FILE
        );
        let mut problems = Vec::new();
        let is_missing = |operation| self.needs(spec, operation) && !self.publishes(operation);
        if let Some((missing, _)) = Operation::NAMES.iter().find(|(_, operation)| is_missing(*operation)) {
            let operations =
                operation_list(|operation| self.needs(spec, operation) || self.publishes(operation));
            let alter = format!("ALTER PUBLICATION {name} SET (publish = '{operations}'); {afterwards}");
            let fix = if spec.operations.is_empty() {
                format!("Run {alter}")
            } else {
                format!(
                    "Name a new one in `postgres.table_publication`, or narrow `operations`. Or, if every table in it has a replica identity, run {alter}"
                )
            };
            let cause = format!("the publication {name} does not publish {missing}s");
            problems.push(Fault::new(Code::Publication, cause, fix));
        }
        problems
    }

    /// Returns the spec's tables that have a row filter or a column list, each with the numbers of the columns in its list.
    pub fn filtered_tables<'a>(
        &'a self,
        spec: &'a PublicationSpec<'_>,
    ) -> impl Iterator<Item = (&'a Table, Option<&'a [u16]>)> {
        let filtered = spec.tables.iter().zip(&self.members).filter(|(_, member)| member.is_filtered);
        filtered.map(|(table, member)| (*table, member.listed_columns.as_deref()))
    }

    /// Whether the publication must have `operation` in order to serve `spec`.
    fn needs(&self, spec: &PublicationSpec<'_>, operation: Operation) -> bool {
        if spec.operations.is_empty() {
            return operation == Operation::Insert;
        }
        // `outfall.set_baggage` writes its context to the WAL only if some publication has more than inserts.
        // Truncates satisfy that, and need no replica identity.
        let has_only_inserts = self.publishes[1..] == [false; 3] && !needs_identity(&spec.operations);
        spec.operations.contains(&operation) || (operation == Operation::Truncate && has_only_inserts)
    }
}

/// Whether a table needs a replica identity before these operations can be published.
pub fn needs_identity(operations: &[Operation]) -> bool {
    operations.iter().any(|operation| matches!(operation, Operation::Update | Operation::Delete))
}

/// Writes the value of a publication's `publish` option, such as `insert, delete`.
pub fn operation_list(is_included: impl Fn(Operation) -> bool) -> String {
    let included = Operation::NAMES.iter().filter(|(_, operation)| is_included(*operation));
    included.map(|(name, _)| *name).collect::<Vec<_>>().join(", ")
}
