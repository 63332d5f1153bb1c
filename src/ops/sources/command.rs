//! `outfall sources`: arguments and output.

use clap::{Args, Subcommand};

use super::Request;
use crate::cli::consent::carry_out;
use crate::cli::files::read_and_resolve;
use crate::cli::output::{CommandError, Exit};
use crate::cli::shared_arguments::ChangeArguments;
use crate::config::WorkerSettings;

pub async fn sources(command: Sources, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let may_leave = matches!(command, Sources::Remove(_));
    let (Sources::Remove(SourceNames { changing, table }) | Sources::Keep(SourceNames { changing, table })) =
        command;
    let connector = read_and_resolve(&changing.path, settings).await?;
    let request = Request { tables: table, may_leave };
    let proposal = super::propose(&connector, &request).await?;
    let describe = |_: &()| ("Done.".into(), Exit::Done);
    carry_out(&changing, &connector, proposal, super::act(&connector, &request), describe).await
}

#[derive(Subcommand)]
pub enum Sources {
    /// Allow a source to be removed from the connector file, which stops its events
    Remove(SourceNames),
    /// Undo a `remove` that no worker has acted on yet
    Keep(SourceNames),
}

#[derive(Args)]
pub struct SourceNames {
    #[command(flatten)]
    pub changing: ChangeArguments,
    /// The source, as schema.table or messages.PREFIX. May be given more than once
    #[arg(long, required = true)]
    pub table: Vec<String>,
}
