//! Keeps track of the tables that are blocked, or that are catching up after a block. See
//! [`outfall_core::checkpoint::BlockedFrom`].

use foldhash::HashMap;
use outfall_core::capture::ChangeEncoder;
use outfall_core::capture::derived::DerivedSchema;
use outfall_core::checkpoint::{BlockedFrom, Checkpoint};
use outfall_core::event::{Batch, Lsn, Mark, Position, TableName};
use outfall_core::fault::{Code, Fault, Reason};

use crate::config::Connector;

#[derive(Default)]
pub struct Blocks {
    tables: HashMap<u32, Block>,
    /// The names under which the waiting changes were written, each with the OID of its table. Another table that takes
    /// such a name has the same topic, and must wait too.
    names: HashMap<TableName, u32>,
    /// If this is not set, a schema without an id is a fault. Only a run can block a table.
    is_enabled: bool,
    /// The tables that have become blocked. The reader reports and removes them.
    pub new: Vec<Blockage>,
}

struct Block {
    from: BlockedFrom,
    is_catching_up: bool,
}

/// Why a table is blocked, and what it waits for.
#[derive(Clone, Debug)]
pub struct Blockage {
    pub oid: u32,
    pub table: TableName,
    pub schemas: Vec<DerivedSchema>,
    /// The OID of a blocked table that had this one's name.
    pub predecessor: Option<u32>,
    pub fault: Fault,
}

impl Blocks {
    /// A run begins by trying to catch up every table that its checkpoint has as blocked.
    pub fn of_run(checkpoint: &Checkpoint) -> Blocks {
        let catching_up =
            |(oid, from): (&u32, &BlockedFrom)| (*oid, Block { from: *from, is_catching_up: true });
        Blocks {
            tables: checkpoint.blocked_tables.iter().map(catching_up).collect(),
            names: HashMap::default(),
            is_enabled: true,
            new: Vec::new(),
        }
    }

    /// Returns whether the table is blocked, so that this change is passed over. `name` is its name in the change.
    pub fn passes_over(&mut self, oid: u32, name: &TableName) -> bool {
        let is_blocked = self.tables.get(&oid).is_some_and(|block| !block.is_catching_up);
        if is_blocked && self.names.get(name) != Some(&oid) {
            self.names.insert(name.clone(), oid);
        }
        is_blocked
    }

    /// Whether the table is blocked or catching up. None of its rows may then be read and published, because an older
    /// change would follow.
    pub fn is_behind(&self, oid: u32) -> bool {
        self.tables.contains_key(&oid)
    }

    /// Whether a block has kept an earlier run from publishing the table's record at `position`.
    pub fn has_held_back(&self, oid: u32, position: Position) -> bool {
        self.tables.get(&oid).is_some_and(|block| block.from <= BlockedFrom::at(position))
    }

    /// Returns `lsn`, or a lower one from which a table's changes are still to be published.
    pub fn oldest_needed(&self, lsn: Lsn) -> Lsn {
        self.tables.values().map(|block| block.from.commit_lsn).fold(lsn, Lsn::min)
    }

    /// Gives `encoder` the ids of its schemas. If one is not to be had, this blocks the table from `position` on, and
    /// returns false.
    pub fn admit(
        &mut self,
        connector: &Connector,
        encoder: &ChangeEncoder,
        position: Position,
        batch: &mut Batch,
    ) -> Result<bool, Fault> {
        let oid = encoder.table_oid();
        let table = encoder.table();
        let predecessor = if self.names.is_empty() { None } else { self.names.get(table).copied() };
        let fault = match predecessor {
            Some(_) => Fault::new(
                Code::SchemaRefused,
                "it has taken the name of a blocked table, whose changes must come first",
                "Let that table catch up.",
            ),
            None => match connector.give_schema_ids(encoder) {
                Ok(()) => return Ok(true),
                Err(fault) if !self.is_enabled || fault.reason == Reason::RegistryReplaced => {
                    return Err(fault);
                }
                Err(fault) => fault,
            },
        };
        self.names.insert(table.clone(), oid);
        let from = BlockedFrom::at(position);
        self.tables.insert(oid, Block { from, is_catching_up: false });
        batch.push_mark(Mark::Blocked { table_oid: oid, from });
        let schemas = encoder.schemas().cloned().collect();
        self.new.push(Blockage { oid, table: table.clone(), schemas, predecessor, fault });
        Ok(false)
    }

    /// Call this when the stream has reached the checkpoint that the run started from.
    pub fn end_catch_up(&mut self) {
        if !self.tables.is_empty() {
            self.tables.retain(|_, block| !block.is_catching_up);
        }
    }

    /// Gives up the table's blocked changes. Returns whether it had any.
    pub fn skip(&mut self, oid: u32, batch: &mut Batch) -> bool {
        let was_blocked = self.tables.remove(&oid).is_some();
        if was_blocked {
            self.names.retain(|_, owner| *owner != oid);
            batch.push_mark(Mark::Unblocked { table_oid: oid });
        }
        was_blocked
    }
}
