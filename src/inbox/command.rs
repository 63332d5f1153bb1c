//! Runs the subcommands of `outfall inbox`.

use std::ops::ControlFlow;
use std::time::Duration;

use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, quoted};
use serde_json::{Value, json};

use super::arguments::{ConsumerArguments, InboxCommand, Selection};
use super::output;
use super::store::{Detail, EventFilter, Gap, InboxAdmin, ParkedEvent, Resolution};
use crate::cli::consent::is_confirmed;
use crate::cli::output::{CommandError, Exit, print, print_json, print_stderr};
use crate::postgres::Conninfo;

const PERMISSIONS: &str =
    "`outfall policy FILE --format postgres --consumer GROUP --operator` prints all the permissions.";

pub async fn run(command: InboxCommand) -> Result<Exit, CommandError> {
    let outcome = match command {
        InboxCommand::List(selection) => print_events(&selection, Detail::Summary).await,
        InboxCommand::Show(selection) => print_events(&selection, Detail::Full).await,
        InboxCommand::Retry(selection) => retry(&selection).await,
        InboxCommand::Discard { selection, yes } => discard(&selection, yes).await,
        InboxCommand::Skip { selection, sequence, yes } => skip(&selection, sequence, yes).await,
        InboxCommand::Prune { consumer, keep } => prune(&consumer, keep).await,
        InboxCommand::Forget { consumer, sandbox, yes } => forget(&consumer, &sandbox, yes).await,
    };
    outcome.map_err(|CommandError(faults)| {
        CommandError(faults.into_iter().map(|fault| fault.without_file(PERMISSIONS)).collect())
    })
}

/// `list` and `show`. Events are printed as they are read, so that a long list needs little memory.
async fn print_events(selection: &Selection, detail: Detail) -> Result<Exit, CommandError> {
    let filter = match detail {
        Detail::Summary => filter_of(selection),
        Detail::Full => explicit_filter_of(selection)?,
    };
    let inbox = open(&selection.consumer, selection.sandbox.as_deref()).await?;
    let is_json = selection.consumer.json;
    let mut count = 0;
    for_each_event(&inbox, &filter, detail, |event| {
        count += 1;
        let text = if is_json {
            let separator = if count == 1 { "[" } else { "," };
            format!("{separator}\n{}", output::as_json(&event, detail))
        } else {
            output::as_text(&event, detail)
        };
        let has_reader = print(&text)?;
        Ok(if has_reader { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
    })
    .await?;
    if is_json {
        print(if count == 0 { "[]\n" } else { "\n]\n" })?;
    } else {
        print_stderr(&format!("{}\n", counted(count, "event")));
    }
    Ok(if count == 0 && detail == Detail::Full { Exit::Failed } else { Exit::Done })
}

async fn retry(selection: &Selection) -> Result<Exit, CommandError> {
    let filter = explicit_filter_of(selection)?;
    let inbox = open(&selection.consumer, selection.sandbox.as_deref()).await?;
    let numbers = find_dead_or_aside(&inbox, &filter).await?;
    resolve_all(&selection.consumer, &inbox, &numbers, Resolution::Retry).await
}

async fn discard(selection: &Selection, yes: bool) -> Result<Exit, CommandError> {
    let filter = explicit_filter_of(selection)?;
    let inbox = open(&selection.consumer, selection.sandbox.as_deref()).await?;
    let numbers = find_dead_or_aside(&inbox, &filter).await?;
    let plan =
        format!("This discards {}, which will never be handled.", counted(numbers.len() as u64, "event"));
    if !confirm(&selection.consumer, &plan, yes) {
        return Ok(Exit::Failed);
    }
    resolve_all(&selection.consumer, &inbox, &numbers, Resolution::Discard).await
}

/// The [`ParkedEvent::number`] of each selected event that can be retried or discarded. Fails if there is none.
async fn find_dead_or_aside(inbox: &InboxAdmin, filter: &EventFilter) -> Result<Vec<i64>, CommandError> {
    let mut numbers = Vec::new();
    for_each_event(inbox, filter, Detail::Summary, |event| {
        if matches!(&*event.state, "dead" | "aside") {
            numbers.push(event.number);
        }
        Ok(ControlFlow::Continue(()))
    })
    .await?;
    if numbers.is_empty() {
        return Err(not_found("no such event is dead or set aside"));
    }
    Ok(numbers)
}

async fn resolve_all(
    consumer: &ConsumerArguments,
    inbox: &InboxAdmin,
    numbers: &[i64],
    resolution: Resolution,
) -> Result<Exit, CommandError> {
    let mut count = 0;
    for &number in numbers {
        if inbox.resolve(number, resolution).await? {
            count += 1;
        }
    }
    let action = match resolution {
        Resolution::Retry => "Asked for a retry of",
        Resolution::Discard => "Discarded",
    };
    let text =
        format!("{action} {}. A running consumer continues within a few seconds.", counted(count, "event"));
    print_result(consumer, json!({ "events": count }), &text)
}

/// A gap, with the topic and key of its entity.
struct EntityGap {
    topic: String,
    key: Vec<u8>,
    gap: Gap,
}

async fn skip(selection: &Selection, sequence: Option<i64>, yes: bool) -> Result<Exit, CommandError> {
    let filter = explicit_filter_of(selection)?;
    let inbox = open(&selection.consumer, selection.sandbox.as_deref()).await?;
    let mut gaps = Vec::new();
    if let (Some(number), Some(topic), Some(key)) = (sequence, &filter.topic, &filter.key) {
        gaps.push(EntityGap {
            topic: topic.clone(),
            key: key.clone(),
            gap: Gap { first: number, last: number },
        });
    } else {
        for_each_event(&inbox, &filter, Detail::Summary, |event| {
            if let ParkedEvent { topic, key: Some(key), gap: Some(gap), .. } = event {
                gaps.push(EntityGap { topic, key, gap });
            }
            Ok(ControlFlow::Continue(()))
        })
        .await?;
    }
    let count = counted(gaps.len() as u64, "gap");
    let plan = match &gaps[..] {
        [] => return Err(not_found("no such entity has a gap")),
        [EntityGap { key, gap, .. }] => {
            format!("This skips the numbers {} to {} of {}.", gap.first, gap.last, quoted(key))
        }
        _ => format!("This skips the missing numbers of {count}."),
    };
    if !confirm(&selection.consumer, &plan, yes) {
        return Ok(Exit::Failed);
    }
    for EntityGap { topic, key, gap } in &gaps {
        inbox.skip(topic, key, *gap).await?;
    }
    print_result(&selection.consumer, json!({ "gaps": gaps.len() }), &format!("Skipped {count}."))
}

async fn prune(consumer: &ConsumerArguments, keep: Duration) -> Result<Exit, CommandError> {
    let count = open(consumer, None).await?.prune(keep).await?;
    print_result(consumer, json!({ "ids": count }), &format!("Deleted {}.", counted(count, "id")))
}

async fn forget(consumer: &ConsumerArguments, sandbox: &str, yes: bool) -> Result<Exit, CommandError> {
    let inbox = open(consumer, Some(sandbox)).await?;
    let plan = format!(
        "This deletes the ids, sequence numbers and parked events of the sandbox {}.",
        quoted(inbox.sandbox_id())
    );
    if !confirm(consumer, &plan, yes) {
        return Ok(Exit::Failed);
    }
    let count = inbox.forget().await?;
    print_result(consumer, json!({ "rows": count }), &format!("Deleted {}.", counted(count, "row")))
}

/// Connects to the consumer's database, and warns if it does not know the service or the sandbox.
async fn open(consumer: &ConsumerArguments, sandbox: Option<&str>) -> Result<InboxAdmin, Fault> {
    let conninfo =
        Conninfo::parse(consumer.database.trim(), |name| std::env::var(name).ok()).map_err(|why| {
            Fault::new(
                Code::File,
                format!("--database {why}"),
                "Write it like postgres://user@host/database.",
            )
        })?;
    let inbox = InboxAdmin::open(&conninfo, &consumer.service, sandbox).await?;
    if let Some(name) = sandbox.filter(|name| *name != inbox.sandbox_id()) {
        print_stderr(&format!(
            "note: the latest sandbox named {} with rows here is {}\n",
            quoted(name),
            quoted(inbox.sandbox_id())
        ));
    }
    if let Some(warning) = inbox.unknown_name_warning().await? {
        print_stderr(&format!("note: {warning}\n"));
    }
    Ok(inbox)
}

fn filter_of(selection: &Selection) -> EventFilter {
    EventFilter {
        topic: selection.topic.clone(),
        key: selection.key.clone().map(Vec::from),
        id: selection.id.clone().map(Vec::from),
    }
}

/// Like [`filter_of`], but the user must pass `--all` to select every event.
fn explicit_filter_of(selection: &Selection) -> Result<EventFilter, Fault> {
    if !selection.all && selection.key.is_none() && selection.id.is_none() {
        return Err(Fault::new(Code::File, "no event is selected", "Add --id, --key or --all."));
    }
    Ok(filter_of(selection))
}

/// Calls `visit` for each matching event, in the order in which they were parked.
async fn for_each_event(
    inbox: &InboxAdmin,
    filter: &EventFilter,
    detail: Detail,
    mut visit: impl FnMut(ParkedEvent) -> Result<ControlFlow<()>, CommandError>,
) -> Result<(), CommandError> {
    let mut after = 0;
    loop {
        let page = inbox.page(filter, after, detail).await?;
        let Some(last) = page.last() else { return Ok(()) };
        after = last.number;
        for event in page {
            if visit(event)?.is_break() {
                return Ok(());
            }
        }
    }
}

fn not_found(cause: &str) -> CommandError {
    Fault::new(Code::NotFound, cause, "`outfall inbox list` shows the parked events.").into()
}

/// Prints the plan, and returns whether the user passed `--yes` or confirms it.
fn confirm(consumer: &ConsumerArguments, plan: &str, yes: bool) -> bool {
    print_stderr(&format!("{plan}\n"));
    if yes || is_confirmed(&consumer.service) {
        return true;
    }
    print_stderr("Nothing was done. Add --yes to act.\n");
    false
}

fn print_result(consumer: &ConsumerArguments, json: Value, text: &str) -> Result<Exit, CommandError> {
    if consumer.json {
        print_json(&json)?;
    } else {
        print(&format!("{text}\n"))?;
    }
    Ok(Exit::Done)
}
