//! `outfall sources`: arguments and output.

use clap::{Args, Subcommand};

use super as sources;
use crate::cli::consent::carry_out;
use crate::cli::files::load_one;
use crate::cli::output::{CommandError, Exit};
use crate::cli::shared_arguments::Changing;
use crate::config::WorkerSettings;

pub async fn sources(command: Sources, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let may_leave = matches!(command, Sources::Remove(_));
    let (Sources::Remove(SourceNames { changing, table }) | Sources::Keep(SourceNames { changing, table })) =
        command;
    let connector = load_one(&changing.path, settings).await?;
    let request = sources::Request { tables: table, may_leave };
    let proposal = sources::propose(&connector, &request).await?;
    carry_out(&changing, &connector, proposal, sources::act(&connector, &request), |()| {
        ("Done.".into(), Exit::Done)
    })
    .await
}

#[derive(Subcommand)]
pub enum Sources {
    /// Allow a connector file without a source that the connector publishes
    Remove(SourceNames),
    /// Take back a `remove` that no worker has acted on yet
    Keep(SourceNames),
}

#[derive(Args)]
pub struct SourceNames {
    #[command(flatten)]
    pub changing: Changing,
    /// The source, as schema.table or messages.PREFIX. It can be given again
    #[arg(long, required = true)]
    pub table: Vec<String>,
}
