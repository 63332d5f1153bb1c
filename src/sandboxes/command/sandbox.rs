//! Runs the subcommands of `outfall sandbox`.

use outfall_core::fault::{Code, Fault};
use outfall_core::text::{quoted, shell_word};
use serde::Serialize;
use serde_json::json;

use super::arguments::{NameArguments, SandboxArguments, SandboxCommand, ServiceArgument};
use super::client::RouteMapClient;
use super::output::{describe_release, describe_sandbox, exit_of_release, printable_line};
use super::{exec, test};
use crate::cli::consent;
use crate::cli::output::{CommandError, Exit, print, print_json, print_stderr};
use crate::config::WorkerSettings;
use crate::sandboxes::explain::RecordLocation;
use crate::sandboxes::ledger::State;

pub async fn run(arguments: SandboxArguments, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let Some(url_list) = arguments.routes.filter(|urls| !urls.trim().is_empty()) else {
        return Err(Fault::new(
            Code::File,
            "no route map is named",
            "Give --routes, or set OUTFALL_ROUTES_URL.",
        )
        .into());
    };
    let client = RouteMapClient::new(url_list, settings)?;
    let is_json = arguments.json;
    match arguments.command {
        SandboxCommand::Create(create) => {
            let sandbox = client.create(&create).await?;
            let variables = client
                .consumer_variables(&sandbox)
                .map(|(name, value)| format!(" {name}={}", shell_word(value)));
            let text =
                format!("{}Start its consumer with:\n {}\n", describe_sandbox(&sandbox), variables.concat());
            print_result(is_json, &sandbox, &text)
        }
        SandboxCommand::Release { sandbox: NameArguments { name, of }, drain } => {
            let sandbox = client.release(&of.service, &name, drain.seconds).await?;
            let status = client.wait_for(&sandbox, State::Released, drain.seconds).await?;
            print_result(is_json, &status, &describe_release(&status))?;
            Ok(exit_of_release(&status))
        }
        SandboxCommand::Exec { create, drain, command } => {
            exec::run(&client, &create, drain.seconds, &command, is_json).await
        }
        SandboxCommand::Test(arguments) => test::run(&client, &arguments, is_json).await,
        SandboxCommand::List { service, all } => {
            let sandboxes = client.list(service.as_deref().map(str::trim), all).await?;
            let text: String = if sandboxes.is_empty() {
                "No sandboxes.\n".into()
            } else {
                sandboxes.iter().map(describe_sandbox).collect()
            };
            print_result(is_json, &sandboxes, &text)
        }
        SandboxCommand::Explain { service: ServiceArgument { service }, topic, partition, offset } => {
            let location = RecordLocation { topic: topic.trim().to_owned(), partition, offset };
            let explanation = client.explain(&service, &location).await?;
            let text = printable_line(&format!("{}: {}.", explanation.owner, explanation.reason));
            print_result(is_json, &explanation, &text)
        }
        SandboxCommand::Reset { service: ServiceArgument { service }, yes } => {
            print_stderr(&format!(
                "This deletes every seal and claim of {}. The records that its sandboxes owned will belong to the baseline.\n",
                quoted(&service)
            ));
            if !yes && !consent::is_confirmed(&service) {
                print_stderr("Nothing was done. Add --yes to act.\n");
                return Ok(Exit::Failed);
            }
            client.reset(&service).await?;
            let result = json!({ "service": service, "done": true });
            print_result(is_json, &result, "Done. Now restart the service's consumers.\n")
        }
    }
}

fn print_result(is_json: bool, value: &impl Serialize, text: &str) -> Result<Exit, CommandError> {
    if is_json {
        print_json(value)?;
    } else {
        print(text)?;
    }
    Ok(Exit::Done)
}
