//! Describes a sandbox, and the result of its release, for a terminal.

use std::collections::BTreeSet;

use outfall_core::text::{counted, printable, quoted, shell_word};
use serde_json::json;

use crate::cli::output::Exit;
use crate::sandboxes::abandoned::AbandonedRecord;
use crate::sandboxes::ledger::{Sandbox, State};
use crate::sandboxes::lifecycle::SandboxStatus;
use crate::sandboxes::members::HOW_TO_ADD_GATES;

pub fn describe_sandbox(sandbox: &Sandbox) -> String {
    let join = |names: &BTreeSet<String>| Vec::from_iter(names.iter().map(String::as_str)).join(", ");
    let time = sandbox.until.and_then(|seconds| jiff::Timestamp::from_second(seconds).ok());
    let period = match (sandbox.state, time) {
        (State::Closing | State::Released, Some(time)) => format!("since {time}"),
        (_, Some(time)) => format!("until {time}"),
        (_, None) => "for as long as Signadot has it".into(),
    };
    let state = json!(sandbox.state);
    let lines = [
        format!("{} of {}: {} {period}", sandbox.name, sandbox.service, state.as_str().unwrap_or_default()),
        format!("  sandbox  {}", sandbox.id),
        format!("  group    {}", sandbox.group),
        format!("  keys     {}", join(&sandbox.keys)),
        format!("  topics   {}", join(&sandbox.topics)),
    ];
    lines.map(|line| printable_line(&line)).concat()
}

/// A release has succeeded if the group is deleted, and the sandbox alone has handled all of its records.
pub fn exit_of_release(SandboxStatus { sandbox, abandoned }: &SandboxStatus) -> Exit {
    let has_handled_all = abandoned.total() == 0 && sandbox.parked_count() == 0;
    let was_alone = sandbox.findings.ungated_members.is_empty();
    if sandbox.state == State::Released && has_handled_all && was_alone { Exit::Done } else { Exit::Failed }
}

pub fn describe_release(SandboxStatus { sandbox, abandoned }: &SandboxStatus) -> String {
    let id = quoted(&sandbox.id);
    let group = quoted(&sandbox.group);
    let mut text = match sandbox.state {
        State::Released => format!("The sandbox {id} is released, and its group is deleted.\n"),
        State::Closing => format!(
            "The claims of {id} have ended, but the group {group} is still there. It is deleted once its consumers have stopped.\n"
        ),
        _ => {
            return format!(
                "The claims of {id} have ended, but the route map has not been able to finish its drain. It keeps trying, and its log says why.\n"
            );
        }
    };
    if abandoned.count > 0 {
        text += &format!(
            "The sandbox abandoned {}, which no other version will handle:\n",
            counted(abandoned.count, "record")
        );
    }
    for AbandonedRecord { topic, partition, offset, key, id } in &abandoned.listed {
        let id = id.as_deref().unwrap_or("(none)");
        text += &printable_line(&format!("  {topic} [{partition}] @{}  key={key}  id={id}", offset.0));
    }
    if abandoned.count > abandoned.listed.len() as u64 {
        text += "  and more\n";
    }
    if abandoned.expired_offsets > 0 {
        text += &format!(
            "Kafka deleted {} before the sandbox had read them. The sandbox may have owned any of those records.\n",
            counted(abandoned.expired_offsets, "offset")
        );
    }
    text + &describe_findings(sandbox)
}

fn describe_findings(sandbox: &Sandbox) -> String {
    let mut text = String::new();
    if sandbox.parked_count() > 0 {
        text += &printable_line(&format!(
            "The sandbox left {} unhandled in its database, as a dead letter or waiting. To see why, set OUTFALL_DATABASE to its URL and run: \
             outfall inbox list --service {} --sandbox {}",
            counted(sandbox.parked_count(), "event"),
            shell_word(sandbox.baseline_group()),
            shell_word(&sandbox.id)
        ));
    }
    if !sandbox.findings.ungated_members.is_empty() {
        text += &printable_line(&format!(
            "The baseline may have handled the sandbox's records too, because the group {} had members without a gate: {}. {}",
            quoted(sandbox.baseline_group()),
            sandbox.findings.ungated_members.join(", "),
            HOW_TO_ADD_GATES
        ));
    }
    text
}

/// Escapes text that came from the route map, and ends it with a newline.
pub fn printable_line(line: &str) -> String {
    printable(line.as_bytes()) + "\n"
}
