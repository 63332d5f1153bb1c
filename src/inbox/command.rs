//! `outfall inbox`.

use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, printable, quoted};
use serde_json::{Value, json};

use super::arguments::{Consumer, Inbox, Picked};
use super::store::{Choice, InboxAdmin, Parked};
use crate::cli::consent::is_confirmed;
use crate::cli::output::{CommandError, Exit, print, print_json, print_stderr};
use crate::postgres::Conninfo;

const RIGHTS: &str =
    "`outfall policy FILE --format postgres --consumer GROUP --operator` prints every right.";

pub async fn run(command: Inbox) -> Result<Exit, CommandError> {
    let outcome = match command {
        Inbox::List(picked) => list(&picked, false).await,
        Inbox::Show(picked) => list(&picked, true).await,
        Inbox::Retry(picked) => resolve(&picked, None).await,
        Inbox::Discard { picked, yes } => resolve(&picked, Some(yes)).await,
        Inbox::Skip { picked, sequence, yes } => skip(&picked, sequence, yes).await,
        Inbox::Prune { consumer, keep } => prune(&consumer, keep).await,
        Inbox::Forget { consumer, sandbox, yes } => forget(&consumer, &sandbox, yes).await,
    };
    outcome.map_err(|CommandError(faults)| {
        CommandError(faults.into_iter().map(|fault| fault.without_file(RIGHTS)).collect())
    })
}

async fn open(consumer: &Consumer, sandbox: Option<&str>) -> Result<InboxAdmin, Fault> {
    let conninfo =
        Conninfo::parse(consumer.database.trim(), |name| std::env::var(name).ok()).map_err(|why| {
            Fault::new(
                Code::File,
                format!("--database {why}"),
                "Write it like postgres://user@host/database.",
            )
        })?;
    let desk = InboxAdmin::open(&conninfo, &consumer.service.service, sandbox).await?;
    desk.doubt().await?.inspect(|doubt| print_stderr(&format!("note: {doubt}\n")));
    Ok(desk)
}

fn choose(picked: &Picked, is_required: bool) -> Result<Choice, Fault> {
    if is_required && !picked.all && picked.key.is_none() && picked.id.is_none() {
        return Err(Fault::new(Code::File, "no event is chosen", "Add --id, --key or --all."));
    }
    Ok(Choice {
        topic: picked.topic.clone(),
        key: picked.key.clone().map(Vec::from),
        id: picked.id.clone().map(Vec::from),
    })
}

/// Until `each` returns false.
async fn visit(
    desk: &InboxAdmin,
    choice: &Choice,
    is_whole: bool,
    mut each: impl FnMut(Parked) -> Result<bool, CommandError>,
) -> Result<(), CommandError> {
    let mut after = 0;
    loop {
        let page = desk.page(choice, after, is_whole).await?;
        let Some(last) = page.last() else { return Ok(()) };
        after = last.number;
        for parked in page {
            if !each(parked)? {
                return Ok(());
            }
        }
    }
}

async fn list(picked: &Picked, is_whole: bool) -> Result<Exit, CommandError> {
    let (choice, is_json, mut count) = (choose(picked, is_whole)?, picked.consumer.json, 0);
    let show = |parked| {
        count += 1;
        let separator = if count == 1 { "[" } else { "," };
        print(&if is_json {
            format!("{separator}\n{}", as_json(&parked, is_whole))
        } else {
            describe(&parked, is_whole)
        })
    };
    visit(&open(&picked.consumer, picked.sandbox.as_deref()).await?, &choice, is_whole, show).await?;
    if is_json {
        print(if count == 0 { "[]\n" } else { "\n]\n" })?;
    } else {
        print_stderr(&format!("{}\n", counted(count, "event")));
    }
    Ok(if count == 0 && is_whole { Exit::Failed } else { Exit::Done })
}

/// With `discards`, which says whether that is confirmed, it gives the events up. Otherwise they run again.
async fn resolve(picked: &Picked, discards: Option<bool>) -> Result<Exit, CommandError> {
    let (choice, consumer, mut numbers) = (choose(picked, true)?, &picked.consumer, Vec::new());
    let desk = open(consumer, picked.sandbox.as_deref()).await?;
    let note = |parked: Parked| {
        numbers.extend(matches!(&*parked.state, "dead" | "aside").then_some(parked.number));
        Ok(true)
    };
    visit(&desk, &choice, false, note).await?;
    if numbers.is_empty() {
        return Err(nothing("no such event is dead or aside"));
    }
    let plan = format!("gives up {}, which will never be handled", counted(numbers.len() as u64, "event"));
    if discards.is_some_and(|yes| !is_wanted(consumer, &plan, yes)) {
        return Ok(Exit::Failed);
    }
    let mut count = 0;
    for number in numbers {
        count += u64::from(desk.resolve(number, discards.is_none()).await?);
    }
    let (events, next) = (counted(count, "event"), "A running consumer goes on within a few seconds.");
    let done = if discards.is_some() { "Discarded" } else { "Asked for a retry of" };
    conclude(consumer, json!({ "events": count }), &format!("{done} {events}. {next}"))
}

async fn skip(picked: &Picked, sequence: Option<i64>, yes: bool) -> Result<Exit, CommandError> {
    let (choice, consumer, mut gaps) = (choose(picked, true)?, &picked.consumer, Vec::new());
    let desk = open(consumer, picked.sandbox.as_deref()).await?;
    if let (Some(number), Some(topic), Some(key)) = (sequence, &choice.topic, &choice.key) {
        gaps.push((topic.clone(), key.clone(), (number, number)));
    } else {
        let note = |Parked { topic, key, gap, .. }| {
            gaps.extend(key.zip(gap).map(|(key, gap)| (topic, key, gap)));
            Ok(true)
        };
        visit(&desk, &choice, false, note).await?;
    }
    let count = counted(gaps.len() as u64, "gap");
    let plan = match &gaps[..] {
        [] => return Err(nothing("no such entity has a gap")),
        [(_, key, (first, last))] => {
            format!("goes on without the numbers {first} to {last} of {}", quoted(key))
        }
        _ => format!("goes on without the numbers of {count}"),
    };
    if !is_wanted(consumer, &plan, yes) {
        return Ok(Exit::Failed);
    }
    for (topic, key, gap) in &gaps {
        desk.skip(topic, key, *gap).await?;
    }
    conclude(consumer, json!({ "gaps": gaps.len() }), &format!("Skipped {count}."))
}

async fn prune(consumer: &Consumer, keep: std::time::Duration) -> Result<Exit, CommandError> {
    let count = open(consumer, None).await?.prune(keep).await?;
    conclude(consumer, json!({ "ids": count }), &format!("Forgot {}.", counted(count, "id")))
}

async fn forget(consumer: &Consumer, sandbox: &str, yes: bool) -> Result<Exit, CommandError> {
    let desk = open(consumer, Some(sandbox)).await?;
    if !is_wanted(
        consumer,
        &format!("deletes the ids, numbers and parked events of the sandbox {}", quoted(sandbox)),
        yes,
    ) {
        return Ok(Exit::Failed);
    }
    let count = desk.forget().await?;
    conclude(consumer, json!({ "rows": count }), &format!("Deleted {}.", counted(count, "row")))
}

fn nothing(cause: &str) -> CommandError {
    Fault::new(Code::NotFound, cause, "`outfall inbox list` shows what there is.").into()
}

/// `plan` completes "This ...".
fn is_wanted(consumer: &Consumer, plan: &str, yes: bool) -> bool {
    print_stderr(&format!("This {plan}.\n"));
    let is_wanted = yes || is_confirmed(&consumer.service.service);
    if !is_wanted {
        print_stderr("Nothing was done. Add --yes to act.\n");
    }
    is_wanted
}

fn conclude(consumer: &Consumer, figures: Value, text: &str) -> Result<Exit, CommandError> {
    if consumer.json { print_json(&figures) } else { print(&format!("{text}\n")) }.map(|_| Exit::Done)
}

fn describe(parked: &Parked, is_whole: bool) -> String {
    let show = |bytes: &Option<Vec<u8>>| bytes.as_deref().map_or("(null)".into(), printable);
    let Parked { state, topic, partition, offset, since, .. } = parked;
    let (key, id) = (show(&parked.key), show(&parked.id));
    let mut lines = vec![format!(
        "{state}  {} [{partition}] @{offset}  key={key}  id={id}  since {since}",
        printable(topic.as_bytes())
    )];
    lines.extend(parked.cause.as_ref().map(|cause| printable(cause.as_bytes())));
    lines.extend(parked.gap.map(|(first, last)| format!("it waits for the numbers {first} to {last}")));
    lines.extend((state == "ready").then(|| "it runs once a consumer gets to it".into()));
    lines.extend(
        (parked.waiting > 0).then(|| format!("it holds {}", counted(parked.waiting as u64, "later event"))),
    );
    lines.extend(
        parked.headers.as_chunks().0.iter().map(|[name, value]| format!("{}: {}", show(name), show(value))),
    );
    lines.extend(is_whole.then(|| show(&parked.value)));
    lines.join("\n  ") + "\n"
}

fn as_json(parked: &Parked, is_whole: bool) -> Value {
    let Parked {
        state, topic, partition, offset, key, id, cause, since, gap, waiting, value, headers, ..
    } = parked;
    let bytes_as_json = |bytes: &Option<Vec<u8>>| crate::ops::views::bytes(bytes.as_deref(), usize::MAX);
    let mut entry = json!({
        "state": state, "topic": topic, "partition": partition, "offset": offset, "key": bytes_as_json(key),
        "id": bytes_as_json(id), "cause": cause, "since": since, "gap": gap, "waiting": waiting,
    });
    if is_whole {
        entry["headers"] =
            headers.chunks(2).map(|pair| Value::from_iter(pair.iter().map(bytes_as_json))).collect();
        entry["value"] = bytes_as_json(value);
    }
    entry
}
