//! The start protocol, which every run follows before it reads the stream.
//!
//! 1. **Take the slot.** It is the only lock between workers. Nothing is written to Kafka without it, so a
//!    standby worker cannot fence the worker that is publishing.
//! 2. **Check whose checkpoint is stored.** If it belongs to another database, stop without fencing.
//! 3. **Fence the previous producer.** This settles its open transaction.
//! 4. **Load the checkpoint.** After the fencing, no earlier run can change it.
//! 5. **Compare the checkpoint with Postgres:** the slot, the timeline and the publication.
//!
//! The order of these steps is what makes a start safe. If a start has to change something first, such as
//! creating the slot or adding a source, it does so and then begins again. So there is only one way into streaming.
//!
//! - `protocol` is the loop around the steps, and `standby` waits while another worker has the slot.
//! - `turns` limits how many connectors start at a time.
//! - `take_slot` has the five steps.
//! - `first_start` creates the slot, or adopts one that another program created. `renamed_file` first checks
//!   that the connector is really new.
//! - `add_sources` adds the sources that the checkpoint lacks. `new_tables` decides where their rows come from.
//!   `joins` gets ordinary tables ready for that, and `old_rows` plans their snapshots.
//! - `every_start` plans the backfills that each start repeats.
//! - `history` makes a new checkpoint continue what the connector published earlier.

mod add_sources;
mod every_start;
mod first_start;
pub mod history;
pub mod joins;
mod new_tables;
pub mod old_rows;
mod protocol;
pub mod renamed_file;
mod standby;
mod take_slot;
mod turns;

pub use add_sources::needs_temporary_slot;
pub use new_tables::plan as plan_new_sources;
pub use protocol::{StartOutcome, start};
pub use take_slot::Started;
