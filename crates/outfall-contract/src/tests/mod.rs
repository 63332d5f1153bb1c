//! Tests of the crate's public interface. Most of them run one table of cases against all three formats.

mod comparison;
mod edits;
mod encoding;
mod history;
mod parsing;
mod readers;
mod references;
mod rename;
mod schemas;
