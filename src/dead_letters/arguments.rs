//! The arguments of `outfall dead-letters`. The doc comments are the help text.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use outfall_core::event::Position;

use crate::cli::shared_arguments::{ChangeArguments, reason};

#[derive(Subcommand)]
pub enum DeadLetters {
    /// List the waiting dead letters and their causes
    List {
        /// A connector file
        path: PathBuf,
        #[command(flatten)]
        selector: Selector,
        /// Leave out the valid events that are held behind a bad one
        #[arg(long)]
        bad: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show the selected dead letters with their whole rows
    Show {
        /// A connector file
        path: PathBuf,
        #[command(flatten)]
        selector: Selector,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Try again to publish the selected dead letters, and then the events held behind them
    Retry {
        /// A connector file
        path: PathBuf,
        #[command(flatten)]
        selector: Selector,
        /// Replace the payload with this file's bytes. Use - for standard input
        #[arg(long, value_name = "FILE")]
        payload: Option<PathBuf>,
        /// Replace a column's value. Can be given more than once
        #[arg(long, value_name = "COLUMN=VALUE")]
        set: Vec<String>,
        /// Why you retry, for the audit record
        #[arg(long, value_name = "TEXT", value_parser = reason)]
        reason: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Discard the selected bad events, and publish the events held behind them
    Discard {
        #[command(flatten)]
        changing: ChangeArguments,
        #[command(flatten)]
        selector: Selector,
        /// Also discard the selected events that are valid, and only held behind a bad one
        #[arg(long)]
        include_held: bool,
    },
}

#[derive(Args)]
#[group(multiple = false)]
pub struct Selector {
    /// Select the event with this id, or the table's row with this key
    #[arg(long)]
    pub id: Option<String>,
    /// Select the events with this key
    #[arg(long, value_name = "K")]
    pub key: Option<String>,
    /// Select the event at this position
    #[arg(long)]
    pub position: Option<Position>,
    /// Select every waiting dead letter
    #[arg(long)]
    pub all: bool,
}
