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

pub use lookup::{
    is_external_and_via_root, is_via_root, last_connector, name_of, other_slots, other_tables, row_filter,
};
pub use manage::{
    WAIT_FOR_WRITERS, create_sql, drop, ensure, mark_used, plan, prepare_for_partitioned, try_ensure,
};
pub(super) use state::operation_list;
pub use state::{NOT_LISTED, PublicationSpec, PublicationState, membership, needs_identity, read};
