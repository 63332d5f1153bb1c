//! `outfall recover`: gets a stopped connector past a gap or a bad event. A *gap* is a range of committed events
//! that the slot cannot deliver any more, for example because it was dropped, or that Kafka has lost.
//!
//! - `command`: the arguments and the output.
//! - `method`: the four ways to recover, of which the user chooses one.
//! - `diagnosis`: finds which sources have a gap, and whether the slot can be kept.
//! - `proposal`: describes what the repair would do, and what it would lose.
//! - `repair`: carries it out.
//! - `next_checkpoint`: builds the checkpoint from which the connector continues.
//! - `missing`: finds the rows that the repair must publish. It compares three things inside Postgres: the
//!   outboxes, the topics (`digests`), and the rows that still wait (`waiting_rows`) in the slot or in a
//!   backfill (`unfinished_backfill`).

pub mod command;
mod diagnosis;
mod digests;
mod method;
mod missing;
mod next_checkpoint;
mod proposal;
mod repair;
mod unfinished_backfill;
mod waiting_rows;

pub use method::Method;
pub use next_checkpoint::carry_over;
