//! Compares two versions of a schema, to find what the change breaks and who must deploy first.
//!
//! - `difference` runs the comparison and holds its result.
//! - `compatibility` checks that one version can read what the other writes, as a registry does. `bounds` helps
//!   it with JSON Schema's limits.
//! - `meaning` finds changes that a registry accepts, but that make a reader silently get a wrong value.
//! - `finding` describes one problem, and `level` says which directions must be compatible.
//! - `deployment_order` turns the result into advice.

mod bounds;
mod compatibility;
mod deployment_order;
mod difference;
mod finding;
mod level;
mod meaning;

pub use deployment_order::DeploymentOrder;
pub(crate) use difference::compare_across;
pub use difference::{Difference, compare, report_changed_defaults, strictest_level};
pub use finding::{Finding, Verdict};
pub use level::Level;
