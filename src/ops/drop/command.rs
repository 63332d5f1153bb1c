//! `outfall drop`: arguments and output.

use crate::cli::consent::carry_out;
use crate::cli::files::load_one;
use crate::cli::output::{CommandError, Exit};
use crate::cli::shared_arguments::Changing;
use crate::config::WorkerSettings;

pub async fn drop(arguments: &Changing, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let connector = load_one(&arguments.path, settings).await?;
    let proposal = super::propose(&connector).await?;
    let describe = |_: &()| ("Done.".into(), Exit::Done);
    carry_out(arguments, &connector, proposal, super::act(&connector), describe).await
}
