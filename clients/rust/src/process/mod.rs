//! The processor, which handles each event once and in order, with retries and dead letters.
//!
//! A record passes through these files in order:
//!
//! - `dispatcher` polls Kafka, asks the gate about the record, and adds it to the work queue.
//! - `work_queue` shares the `window` between the dispatcher and the workers.
//! - `window` decides which record may run next, and which offsets may be committed.
//! - `worker` calls the handler in a transaction, and decides what follows a failure.
//! - `inbox_store` calls the SQL functions that implement the inbox and the sequence guard.
//! - `dead_letters` writes to the dead-letter topic.
//! - `parked_report` tells the route map how many events a sandbox has parked.
//!
//! `processor` starts all of these. `options` and `error` hold the other public types.

mod dead_letters;
mod dispatcher;
mod error;
mod inbox_store;
mod options;
mod parked_report;
mod processor;
#[cfg(test)]
mod tests;
mod window;
mod work_queue;
mod worker;

pub use error::{BoxError, Stopped};
pub use options::{OnGap, Options};
pub use processor::{Processor, Stopper};
