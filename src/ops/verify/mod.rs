//! `outfall verify`: compares the outboxes and the ordinary tables with their topics. The connector may be running meanwhile.
//!
//! - `command`: the arguments and the output.
//! - `report`: verifies each chosen outbox and table, and gathers the results.
//! - `scope`: what all of those verifications share.
//! - `tables/`: verifies an ordinary table. The other files are about outboxes.
//! - `verification`: reads the outboxes, the slot and the topics, in the order that makes the result exact.
//! - `fact_collector`: gathers what those reads show about each event id.
//! - `verdict`: judges one id from its facts.

pub mod command;
mod fact_collector;
pub mod report;
mod scope;
mod tables;
mod verdict;
mod verification;
