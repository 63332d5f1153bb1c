//! Events without a table, for the `[[messages]]` sections of a connector file.
//!
//! An application calls `outfall.emit_message` (see `sql/010_messages.sql`), which writes the event to the WAL as a
//! logical decoding message. The message commits or rolls back with its transaction. It leaves no row, so there is
//! nothing to clean up, and nothing to backfill or recover from. Outfall treats the messages of one prefix as the
//! rows of an outbox named `messages.PREFIX`, and publishes them in the same way.
//!
//! Any role can write a WAL message, and the message does not record who wrote it. So `outfall.emit_message` signs
//! its messages with a key that only connectors may read, and a connector skips messages without a valid signature.
//! A section with `trust = "every-role"` turns that check off.
//!
//! - `content` turns a message's JSON into the columns of an outbox row.
//! - `signature` verifies a signature, and `keys` reads the signing keys from Postgres.
//! - `guard` decides during a run which messages to accept, and reports those that it skips.

pub mod content;
pub mod guard;
pub mod keys;
pub mod signature;
