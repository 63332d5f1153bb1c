//! What a start has read from Postgres, Kafka and the connector file. The checks in this folder decide from
//! these facts alone.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::checkpoint::{Checkpoint, Publication, SlotIdentity, TrackedTable};
use crate::event::{Lsn, TableName};

/// Everything that [`resume`](super::resume()) needs to decide how a run starts.
#[derive(Clone, Debug)]
pub struct StartFacts {
    /// The database that the run is connected to, and the slot that the connector file names.
    pub source: SlotIdentity,
    /// The server's earlier timelines.
    pub past_timelines: Vec<Timeline>,
    /// The current end of the WAL. It must be read after the checkpoint, because a stale value would look
    /// like a restore.
    pub wal_end: Lsn,
    /// `None` if the slot does not exist.
    pub slot: Option<Slot>,
    /// The connector is configured to take over an existing slot for which it has no checkpoint.
    pub adopts_slot: bool,
    /// The publication that the connector file names. `None` if it does not exist.
    pub publication: Option<Publication>,
    /// The OID of the separate publication for ordinary tables, if there is one.
    pub table_publication: Option<u32>,
    /// The sources of the connector file, as the catalog has them now.
    pub tables: Vec<TrackedTable>,
    /// The indexes in `tables` of the sources that only `table_publication` sends.
    pub table_publication_sources: Range<usize>,
    pub checkpoint: Option<Checkpoint>,
    /// How many writes to the dead-letter tables the database has. It must be read after the checkpoint,
    /// because a stale value would look like lost dead letters.
    pub dead_letter_writes: u64,
    /// There is neither a slot nor a checkpoint, but the publication shows that a slot was once read with it.
    pub has_run_before: bool,
    pub claimant: Claimant,
    pub sources: SourceFacts,
    /// The current id of each of the checkpoint's topics, if it is known.
    pub topic_ids: BTreeMap<String, String>,
}

impl StartFacts {
    /// Whether the checkpoint depends on more dead-letter writes than the database has.
    pub fn has_lost_dead_letters(&self) -> bool {
        self.checkpoint
            .as_ref()
            .is_some_and(|stored| stored.dead_letter_writes > Some(self.dead_letter_writes))
    }
}

/// A timeline that the server has left, through a promotion or a point-in-time recovery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeline {
    pub id: u32,
    /// The LSN at which the next timeline forked off.
    pub end_lsn: Lsn,
}

/// The state of a replication slot.
#[derive(Clone, Debug)]
pub struct Slot {
    pub confirmed_lsn: Lsn,
    /// The reason why Postgres has invalidated the slot, if it has.
    pub invalidated: Option<String>,
}

/// The connector that wants to use the slot and the checkpoint.
#[derive(Clone, Debug, Default)]
pub struct Claimant {
    pub name: String,
    /// The connector file sets both the slot and the checkpoint's location explicitly. The connector may then
    /// use them even if they were last used under another connector name.
    pub may_be_renamed: bool,
    /// The name of the connector that last read the slot, as recorded in Postgres. It is looked up only if
    /// there is no checkpoint.
    pub last_slot_user: Option<String>,
}

/// What the catalog and the connector file say about the sources, apart from the list in
/// [`StartFacts::tables`].
#[derive(Clone, Debug, Default)]
pub struct SourceFacts {
    /// The tables that the checkpoint mentions, and that still exist and could be sources.
    pub existing_oids: BTreeSet<u32>,
    /// The ordinary tables of the checkpoint that a migration has dropped or renamed away, or that are now excluded
    /// through another table. They leave without anyone's consent.
    pub departed_oids: BTreeSet<u32>,
    /// Those of `departed_oids` whose entries are kept, because a table of the same name is expected to join.
    pub awaited_oids: BTreeSet<u32>,
    /// A source may be removed without `outfall sources remove`. This is so if the config came through the
    /// Connect API, because every worker then has the same config.
    pub may_be_removed: bool,
    /// The WAL message sources whose section does not set `trust`.
    pub without_trust: Vec<TableName>,
    /// See [`Checkpoint::publication_versions`].
    pub publication_versions: BTreeMap<u32, u32>,
    /// The current name of the checkpoint's publication, if that still exists.
    pub publication_name: Option<String>,
    /// An OID that every table created from now on will exceed. It is looked up only if the checkpoint has no
    /// [`Checkpoint::skipped_tables`] yet.
    pub newest_oid: Option<u32>,
}
