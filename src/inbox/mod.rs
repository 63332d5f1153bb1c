//! `outfall inbox`: an operator's commands for the tables in a consumer's database.
//!
//! The consumer kits write these tables, so that they process each event once and in order. The *inbox* stores
//! the ids of processed events. An event that cannot be processed yet is *parked*, for example because its
//! handler failed, or because an earlier sequence number is missing (a *gap*). `docs/consumers.md` has the details.
//!
//! These commands talk only to Postgres. A running consumer notices their changes by itself.
//!
//! | File | Job |
//! |---|---|
//! | `arguments` | The subcommands and their flags |
//! | `command` | What each subcommand does |
//! | `output` | A parked event as text and as JSON |
//! | `store` | The SQL |

pub mod arguments;
pub mod command;
mod output;
mod store;
