//! Clean-up: deletes an outbox's rows at a fixed time after they were published. It needs no timestamp and no flag in
//! the outbox, because it uses `xmin`, the id of the transaction that wrote each row.
//!
//! # Why an unpublished row is never deleted
//!
//! 1. **A row is deleted only after the stream has passed its commit.** Each round first reads a *horizon*: a
//!    transaction id below which every transaction has ended. It then takes a WAL position. Once the checkpoint and
//!    the slot have passed that position, each row with an `xmin` below the horizon has been through the stream.
//! 2. **The stream must have included the table.** Before a round records its horizon, it checks again that the
//!    publication and the tables are as the checkpoint knows them.
//! 3. **Rows that the connector was told to skip are listed by id.** An outbox that was not backfilled, for example,
//!    has a *floor*: rows from the transactions below it may be unpublished. Nothing is deleted until their list is
//!    complete, and a listed row is never deleted.
//! 4. **Rows that a migration may have brought in are listed too,** such as those of an attached partition.
//! 5. **The row of a dead letter stays** for as long as the dead letter is waiting.
//!
//! # Files
//!
//! - `task` runs the rounds (rules 1, 2 and 5).
//! - `horizons` records in Postgres when each horizon was published.
//! - `spared` lists the rows below the floor (rule 3), and `migrated_rows` those of rule 4.
//! - `filter_change` raises the floor when `where` changes.
//! - `delete` deletes the rows, a few pages at a time.
//! - `sql` has what these share, including the comparison of transaction ids.

mod delete;
mod filter_change;
mod horizons;
mod migrated_rows;
mod spared;
pub mod sql;
pub mod task;

pub use filter_change::spare_filtered_rows;
