//! `outfall drop`: arguments and output.

use crate::cli::consent::carry_out;
use crate::cli::files::read_and_resolve;
use crate::cli::output::{CommandError, Exit};
use crate::cli::shared_arguments::ChangeArguments;
use crate::config::WorkerSettings;

pub async fn drop(arguments: &ChangeArguments, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let connector = read_and_resolve(&arguments.path, settings).await?;
    let proposal = super::propose(&connector).await?;
    let describe = |_: &()| ("Done.".into(), Exit::Done);
    carry_out(arguments, &connector, proposal, super::act(&connector), describe).await
}
