//! Where the published changes of an ordinary table begin. Earlier ones are in its copy, or were left out on purpose.

use std::sync::Arc;

use outfall_core::checkpoint::{TrackedTable, Transaction};
use outfall_core::event::Lsn;

use crate::postgres::Visibility;

#[derive(Clone)]
pub struct ChangesStart {
    /// No commit below this LSN is published.
    from: Lsn,
    /// The transactions that the table's copy has seen. All of them committed below the LSN.
    copied: Option<(Lsn, Arc<Visibility>)>,
}

impl ChangesStart {
    pub fn at(from: Lsn) -> ChangesStart {
        ChangesStart { from, copied: None }
    }

    pub fn of(table: &TrackedTable) -> ChangesStart {
        let copied =
            table.copied.as_ref().and_then(|copy| Some((copy.until, Arc::new(copy.snapshot.parse().ok()?))));
        ChangesStart { from: table.from, copied }
    }

    pub fn lower_to(&mut self, lsn: Lsn) {
        self.from = self.from.min(lsn);
    }

    /// Whether the changes of `transaction` are published.
    pub fn includes(&self, transaction: &Transaction) -> bool {
        let is_copied = |(until, visibility): &(Lsn, Arc<Visibility>)| {
            transaction.commit_lsn < *until && visibility.sees(transaction.xid)
        };
        transaction.commit_lsn >= self.from && !self.copied.as_ref().is_some_and(is_copied)
    }
}
