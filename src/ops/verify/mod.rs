//! `outfall verify`: compares the outboxes with the topics. The connector may be running meanwhile.
//!
//! - `command`: the arguments and the output.
//! - `verification`: reads the tables, the slot and the topics, in the order that makes the result exact.
//! - `fact_collector`: gathers what those reads show about each event id.
//! - `verdict`: judges one id from its facts.

pub mod command;
mod fact_collector;
mod verdict;
mod verification;
