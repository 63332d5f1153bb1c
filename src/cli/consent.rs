//! Shows the plan of a command that changes something, and carries it out only once the user confirms.

use std::io::{BufRead, IsTerminal, Read};

use outfall_core::fault::Fault;
use outfall_core::text::quoted;
use serde::Serialize;
use serde_json::json;

use super::output::{CommandError, Exit, print, print_json, print_stderr};
use super::shared_arguments::ChangeArguments;
use crate::config::Connector;
use crate::ops::Proposal;
use crate::ops::audit::Attribution;

const MAX_ANSWER_BYTES: u64 = 1024;

/// Prints the plan, and awaits `act` if the user passed `--yes` or confirms. A plan without steps succeeds
/// without running `act`.
///
/// `describe` turns the outcome of `act` into the text to print and the command's exit.
pub async fn carry_out<T: Serialize>(
    arguments: &ChangeArguments,
    connector: &Connector,
    proposal: Proposal,
    act: impl Future<Output = Result<T, Fault>>,
    describe: impl Fn(&T) -> (String, Exit),
) -> Result<Exit, CommandError> {
    let plan = format_plan(&connector.name, &proposal);
    if arguments.json {
        print_stderr(&plan);
    } else {
        print(&plan)?;
    }

    let has_steps = !proposal.steps.is_empty();
    let mut outcome = None;
    if has_steps && (arguments.yes || is_confirmed(&connector.name)) {
        outcome = Some(Attribution::with_reason(arguments.reason.clone()).scope(Box::pin(act)).await?);
    }
    let is_done = outcome.is_some() || !has_steps;
    let (text, exit) = match &outcome {
        Some(outcome) => {
            let (text, exit) = describe(outcome);
            (text + "\n", exit)
        }
        None if has_steps => ("Nothing was changed. Add --yes to carry this out.\n".into(), Exit::Failed),
        None => (String::new(), Exit::Done),
    };
    if arguments.json {
        print_json(
            &json!({ "connector": connector.name, "plan": proposal, "done": is_done, "outcome": outcome }),
        )?;
    } else {
        print(&text)?;
    }
    Ok(exit)
}

fn format_plan(connector_name: &str, proposal: &Proposal) -> String {
    let heading = if proposal.steps.is_empty() { "Nothing to do for" } else { "Plan for" };
    let mut plan = format!("{heading} {connector_name}\n");
    for (step, number) in proposal.steps.iter().zip(1..) {
        plan += &format!("  {number}. {step}\n");
    }
    for warning in &proposal.warnings {
        plan += &format!("note: {warning}\n");
    }
    plan
}

/// Asks the user to type `name`, and returns whether they did. Without a terminal, the answer is no.
pub fn is_confirmed(name: &str) -> bool {
    if !std::io::stdin().is_terminal() {
        return false;
    }
    print_stderr(&format!("To go ahead, type {}: ", quoted(name)));
    let mut answer = String::new();
    let read =
        tokio::task::block_in_place(|| std::io::stdin().lock().take(MAX_ANSWER_BYTES).read_line(&mut answer));
    let is_confirmed = read.is_ok() && answer.trim() == name;
    if !is_confirmed {
        print_stderr(&format!("The answer was not {}.\n", quoted(name)));
    }
    is_confirmed
}
