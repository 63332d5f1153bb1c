//! The arguments of `outfall dead-letters`. The comments are the help text.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use outfall_core::event::Position;

use crate::cli::shared_arguments::Changing;

#[derive(Subcommand)]
pub enum DeadLetters {
    /// List the events that wait, with their causes
    List {
        /// A connector file
        path: PathBuf,
        #[command(flatten)]
        which: Which,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show them with their whole rows
    Show {
        /// A connector file
        path: PathBuf,
        #[command(flatten)]
        which: Which,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Try them again, and then the events that they hold
    Retry {
        /// A connector file
        path: PathBuf,
        #[command(flatten)]
        which: Which,
        /// Publish this file's bytes as the payload; - is standard input
        #[arg(long, value_name = "FILE")]
        payload: Option<PathBuf>,
        /// Correct another column. May be given more than once
        #[arg(long, value_name = "COLUMN=VALUE")]
        set: Vec<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Give them up, and publish the events that they hold
    Discard {
        #[command(flatten)]
        changing: Changing,
        #[command(flatten)]
        which: Which,
    },
}

#[derive(Args)]
#[group(multiple = false)]
pub struct Which {
    /// The event with this id
    #[arg(long)]
    pub id: Option<String>,
    /// The events with this key
    #[arg(long, value_name = "K")]
    pub key: Option<String>,
    /// The event at this position
    #[arg(long)]
    pub position: Option<Position>,
    /// All of them
    #[arg(long)]
    pub all: bool,
}
