//! Dead letters and replays.
//!
//! A *dead letter* is an outbox event that is stored in the Postgres table `outfall.dead_letters` instead of
//! being published. It is either *bad*, which means that it cannot be published and has a cause, or *held*,
//! which means that it is valid but must wait for an earlier event. A dead letter *waits* until it is published
//! or an operator discards it. Its row then stays in the table as a record.
//!
//! A bad event becomes a dead letter if its source has `on_error = "dead-letter"`. Otherwise it stops the connector,
//! until an operator fixes the cause or runs `outfall recover --dead-letter`.
//!
//! A *replay* publishes outbox rows a second time. The rows are copied to `outfall.replays`, and the code that
//! publishes retried dead letters publishes them too.
//!
//! # The rule that keeps an entity's order
//!
//! An entity is one key on one topic. An event is published only if no earlier event of its entity is waiting.
//! For example, if event 7 for `alice` is too large, events 8 and 9 for `alice` are held, while events for `bob`
//! are published as usual.
//!
//! # Ordinary tables
//!
//! The dead letter of a `[[table]]` has only the row's key and the cause. It holds that key: the row's later changes are
//! dropped, and not stored. A retry reads the row again, and the record that publishes it also releases the key.
//!
//! # The order of writes
//!
//! 1. **Postgres.** The reader stores a batch's dead letters before it queues the batch.
//! 2. **Kafka.** The publisher commits the batch's events, with a checkpoint that is past those dead letters.
//! 3. **The slot.** Only then may Postgres free the WAL that held the events.
//!
//! So after a crash the tables can be ahead of the checkpoint, but never behind it. The next run undoes whatever
//! is ahead, except for an operator's decisions, and reads those events again. The checkpoint also counts the
//! writes to the tables, so a start notices if a failover has lost some of them.
//!
//! # How a retry, a discard or a replay takes effect
//!
//! A command never writes to Kafka. It changes rows, and emits a WAL message in the same transaction. That message is
//! the *signal*. When the reader meets the signal in its stream, it does a *sweep*: it goes through the waiting rows
//! in order, and publishes those that are due. A row is *due* if an operator has requested it, or if it is only held.
//! A due row still waits if an earlier event of its entity does. The published rows get new positions, which the
//! reader derives from the signal's position. So there is only ever one publisher, and a crash just means that the
//! next run meets the signal again.
//!
//! # Files
//!
//! In a run:
//! - `filter` encodes each outbox row, and decides whether it is published or becomes a dead letter. It does no I/O.
//! - `held_entities` remembers which entities have a waiting event.
//! - `table_filter` and `held_rows` do the same for ordinary tables.
//! - `publish` stores new dead letters, and does the sweep.
//! - `encoder_cache` builds the encoders for stored rows.
//!
//! For an operator:
//! - `arguments` and `command` are the arguments and the output of `outfall dead-letters`.
//! - `operations` lists, retries and discards dead letters, for that command and for the console.
//! - `json` shows a dead letter as JSON, for `--json` and for the console.
//! - `correction` checks an operator's new values, and applies them to a dead letter.
//! - `replay` plans and requests a replay. `replay_command` has the arguments and the output of `outfall replay`.
//! - `set_aside` is `outfall recover --dead-letter`, which makes the next run keep one event as a dead letter.
//!
//! `store/` has the SQL for runs and for operators.
//!
//! The type `DeadLetter` is in `outfall_core::event`, and the console's handlers are in `src/http/console/`. The events
//! that a *consumer* fails to process are a separate feature: see `src/inbox/`.

pub mod arguments;
pub mod command;
pub mod correction;
pub mod encoder_cache;
pub mod filter;
mod held_entities;
mod held_rows;
pub mod json;
pub mod operations;
pub mod publish;
mod replay;
pub mod replay_command;
pub mod set_aside;
pub mod store;
mod table_filter;
