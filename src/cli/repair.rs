//! The commands that change a connector. Each shows its plan, and acts only with consent.

use std::io::{BufRead, IsTerminal, Read};

use serde::Serialize;
use serde_json::json;

use super::arguments::{Changing, Recover, Repartition, Replay, SourceNames, Sources};
use super::files::load_one;
use super::{Exit, Stop, print, print_json, tell};
use crate::config::WorkerSettings;
use crate::event::Fault;
use crate::event::text::{counted, quoted};
use crate::ops::recover::{self, Way};
use crate::ops::{self, Proposal, repartition, replay, sources};
use crate::run::Connector;

pub async fn recover(arguments: Recover, settings: &WorkerSettings) -> Result<Exit, Stop> {
    let way = match arguments {
        Recover { accept_gap: true, .. } => Way::AcceptGap,
        Recover { adopt_slot: true, .. } => Way::AdoptSlot,
        Recover { dead_letter: Some(position), .. } => Way::DeadLetter(position),
        _ => Way::FromTable(arguments.condition.clone()),
    };
    let connector = load_one(&arguments.changing.path, settings).await?;
    let describe = |outcome: &recover::Outcome| {
        let rows = if outcome.rows_to_publish > 0 {
            format!(", after publishing {}", counted(outcome.rows_to_publish, "row"))
        } else {
            String::new()
        };
        (
            format!(
                "Done. The connector goes on from {}{rows}. Start it, or wait up to 30 s for a running worker to try again.",
                outcome.lsn
            ),
            Exit::Done,
        )
    };
    carry_out(
        &arguments.changing,
        &connector,
        recover::propose(&connector, &way).await?,
        recover::act(&connector, &way),
        describe,
    )
    .await
}

pub async fn drop(arguments: &Changing, settings: &WorkerSettings) -> Result<Exit, Stop> {
    let connector = load_one(&arguments.path, settings).await?;
    carry_out(
        arguments,
        &connector,
        ops::drop::propose(&connector).await?,
        ops::drop::act(&connector),
        |()| ("Done.".into(), Exit::Done),
    )
    .await
}

pub async fn sources(command: Sources, settings: &WorkerSettings) -> Result<Exit, Stop> {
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

pub async fn replay(arguments: Replay, settings: &WorkerSettings) -> Result<Exit, Stop> {
    let Replay { changing, key, condition, to_topic, routing_key } = arguments;
    let (connector, request) = (
        load_one(&changing.path, settings).await?,
        replay::Request { key, condition, topic: to_topic, routing_key },
    );
    let describe = |outcome: &replay::Outcome| {
        let (id, failed) = (&outcome.replay_id, outcome.failures.iter().map(|(_, rows)| rows).sum::<u64>());
        let rows = counted(outcome.rows.saturating_sub(failed), "row");
        let text = match outcome.is_carried_out {
            true => format!("Published {rows} with the replay-id {id}."),
            false => {
                format!("Queued {rows} with the replay-id {id}. They go out once the connector gets to them.")
            }
        };
        let failures = outcome
            .failures
            .iter()
            .map(|(cause, rows)| format!("\n{} could not be published: {cause}.", counted(*rows, "row")));
        (text + &failures.collect::<String>(), if failed > 0 { Exit::Failed } else { Exit::Done })
    };
    carry_out(
        &changing,
        &connector,
        replay::propose(&connector, &request).await?,
        replay::act(&connector, &request),
        describe,
    )
    .await
}

pub async fn repartition(arguments: Repartition, settings: &WorkerSettings) -> Result<Exit, Stop> {
    let Repartition { changing, topic, timeout, ignore_group } = arguments;
    let (connector, request) = (
        load_one(&changing.path, settings).await?,
        repartition::Request { topic, timeout, ignored_groups: ignore_group },
    );
    let describe = |outcome: &repartition::Outcome| {
        (format!("Done. Keys are now spread over {} partitions.", outcome.new_partitions), Exit::Done)
    };
    carry_out(
        &changing,
        &connector,
        repartition::propose(&connector, &request).await?,
        repartition::act(&connector, &request),
        describe,
    )
    .await
}

pub async fn carry_out<T: Serialize>(
    arguments: &Changing,
    connector: &Connector,
    proposal: Proposal,
    act: impl Future<Output = Result<T, Fault>>,
    describe: impl Fn(&T) -> (String, Exit),
) -> Result<Exit, Stop> {
    let steps = proposal.steps.iter().zip(1..).map(|(step, number)| format!("  {number}. {step}\n"));
    let warnings = proposal.warnings.iter().map(|warning| format!("note: {warning}\n"));
    let heading = if proposal.steps.is_empty() { "Nothing to do for" } else { "Plan for" };
    let plan = format!("{heading} {}\n{}", connector.name, steps.chain(warnings).collect::<String>());
    if arguments.json {
        tell(&plan)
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
    tell(&format!("To go ahead, type {}: ", quoted(name)));
    let mut line = String::new();
    std::io::stdin().lock().take(1024).read_line(&mut line).is_ok() && line.trim() == name
}
