//! `outfall contracts rename`, which takes a field to a new name in steps that give no reader a wrong value.
//!
//! The command stores nothing. Each time, it works out the step from the schema, the readers' declarations, the
//! outbox and the topic.
//!
//! | File | Job |
//! |---|---|
//! | `field` | Finds the field's definition and every contract that uses it, and tries edits of its file. |
//! | `evidence` | Counts the rows and the records that still have the old name. |
//! | `steps` | Decides which step is next, and what blocks it. |
//! | `command` | Writes the next schema, and prints the outcome. |

pub mod command;
mod evidence;
mod field;
mod steps;
