//! Publications, which decide the tables and operations that Postgres sends.
//!
//! Outfall creates a publication that does not exist. By default, it alters only a publication that it created.
//!
//! - `state` reads a publication, and compares it with what a connector needs.
//! - `manage` creates a publication, adds tables to it, marks it as used, and drops it.
//! - `comment` has the format of the comment by which Outfall recognizes its own publications.
//! - `lookup` answers other questions about publications, and about the connectors that use them.

mod comment;
mod lookup;
mod manage;
mod state;

pub use lookup::{is_anothers_by_root, name_of, names_roots, other_slots, other_tables, slot_user};
pub use manage::{WAIT_FOR_WRITERS, creation, drop, ensure, mark_used, plan};
pub(super) use state::operation_list;
pub use state::{NOT_LISTED, PublicationSpec, State, membership, needs_identity, read};
