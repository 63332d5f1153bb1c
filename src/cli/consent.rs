//! Shows the plan of a command that changes something, and carries it out only with consent.

use std::io::{BufRead, IsTerminal, Read};

use outfall_core::fault::Fault;
use outfall_core::text::quoted;
use serde::Serialize;
use serde_json::json;

use super::output::{CommandError, Exit, print, print_json, print_stderr};
use super::shared_arguments::Changing;
use crate::config::Connector;
use crate::ops::Proposal;

pub async fn carry_out<T: Serialize>(
    arguments: &Changing,
    connector: &Connector,
    proposal: Proposal,
    act: impl Future<Output = Result<T, Fault>>,
    describe: impl Fn(&T) -> (String, Exit),
) -> Result<Exit, CommandError> {
    let steps = proposal.steps.iter().zip(1..).map(|(step, number)| format!("  {number}. {step}\n"));
    let warnings = proposal.warnings.iter().map(|warning| format!("note: {warning}\n"));
    let heading = if proposal.steps.is_empty() { "Nothing to do for" } else { "Plan for" };
    let plan = format!("{heading} {}\n{}", connector.name, steps.chain(warnings).collect::<String>());
    if arguments.json {
        print_stderr(&plan)
    } else {
        print(&plan).map(|_| ())?
    }
    let mut outcome = None;
    if !proposal.steps.is_empty() && (arguments.yes || is_confirmed(&connector.name)) {
        outcome = Some(act.await?);
    }
    let is_done = outcome.is_some() || proposal.steps.is_empty();
    match &outcome {
        _ if arguments.json => print_json(
            &json!({ "connector": connector.name, "plan": proposal, "done": is_done, "outcome": outcome }),
        )?,
        Some(outcome) => print(&(describe(outcome).0 + "\n"))?,
        None => is_done || print("Nothing was changed. Add --yes to carry this out.\n")?,
    };
    Ok(outcome.map_or(if is_done { Exit::Done } else { Exit::Failed }, |outcome| describe(&outcome).1))
}

pub fn is_confirmed(name: &str) -> bool {
    if !std::io::stdin().is_terminal() {
        return false;
    }
    print_stderr(&format!("To go ahead, type {}: ", quoted(name)));
    let mut line = String::new();
    let read = tokio::task::block_in_place(|| std::io::stdin().lock().take(1024).read_line(&mut line));
    read.is_ok() && line.trim() == name
}
