//! The commands that only look: `check`, `status`, `verify` and `tail`.

use futures_util::{StreamExt, stream};
use serde_json::json;

use super::arguments::{Reporting, Tail, Verify};
use super::files::{self, load_one};
use super::{Exit, Stop, exit_for, print, print_json};
use crate::config::{self, WorkerSettings};
use crate::event::Fault;
use crate::event::text::{counted, grouped, printable, quoted, size};
use crate::kafka::Record;
use crate::ops::ask::Worker;
use crate::ops::views;
use crate::ops::{check, status, tail, verify};

/// How many connectors are looked at at once.
const PARALLEL: usize = 4;

pub fn problem(heading: &str, fault: &Fault) -> String {
    format!("{heading} [{}]: {}\n  fix: {}\n", fault.code.name(), fault.cause, fault.fix)
}

pub async fn check(arguments: &Reporting, settings: &WorkerSettings) -> Result<Exit, Stop> {
    let reports: Vec<_> = stream::iter(config::load(&arguments.paths, &settings.defaults().map_err(Stop)?))
        .map(check::check)
        .buffered(PARALLEL)
        .collect()
        .await;
    let describe = |report: &check::Report| {
        let verdict = if report.problems.is_empty() {
            "ok".into()
        } else {
            counted(report.problems.len() as u64, "problem")
        };
        let problems = report.problems.iter().map(|fault| problem("problem", fault));
        let warnings = report.warnings.iter().map(|warning| format!("warning: {warning}\n"));
        let notes = report.notes.iter().map(|note| format!("note: {note}\n"));
        format!("{}: {verdict}\n{}", report.file, problems.chain(warnings).chain(notes).collect::<String>())
    };
    if arguments.json {
        print_json(&reports)
    } else {
        print(&reports.iter().map(describe).collect::<Vec<_>>().join("\n"))
    }?;
    Ok(reports.iter().map(|report| exit_for(&report.problems)).max().unwrap_or(Exit::Done))
}

pub async fn status(
    arguments: &Reporting,
    settings: &WorkerSettings,
    shows_config: bool,
) -> Result<Exit, Stop> {
    let (connectors, worker) = (
        Vec::from_iter(files::read(&arguments.paths, settings)?.into_iter().map(std::sync::Arc::new)),
        Worker::of(settings)?,
    );
    let (mut workers, mut configs) = Default::default();
    if let Some(worker) = worker
        && let Some(answer) = worker.ask::<Vec<_>>("/status").await
    {
        workers = answer;
        if shows_config {
            configs = worker.ask("/settings").await.unwrap_or_default();
        }
    }
    let mut reports: Vec<_> = stream::iter(&connectors)
        .map(|connector| status::status(connector, &workers))
        .buffered(PARALLEL)
        .collect()
        .await;
    for (report, connector) in reports.iter_mut().zip(&connectors).filter(|_| shows_config) {
        match status::effective_config(connector, &configs) {
            Ok(config) => report.effective_config = Some(config),
            Err(fault) => drop(report.fault.get_or_insert(fault)),
        }
    }
    if arguments.json {
        print_json(&reports)
    } else {
        print(&reports.iter().map(describe_status).collect::<Vec<_>>().join("\n"))
    }?;
    Ok(if reports.iter().any(|report| report.fault.is_some()) { Exit::Failed } else { Exit::Done })
}

fn describe_status(report: &status::Report) -> String {
    let mut text = format!("{}: {}\n", report.connector, report.state);
    let mut line = |name: &str, value: String| text += &format!("  {name:<13}{value}\n");
    if let Some(slot) = &report.slot {
        let holder = slot.holder_pid.map_or("not in use".into(), |pid| format!("held by PID {pid}"));
        line("slot", format!("{} at {}, {holder}", slot.name, slot.confirmed_lsn));
        line("lag", format!("{} of WAL", size(slot.lag_bytes)));
        let room = slot
            .safe_wal_bytes
            .map_or(String::new(), |bytes| format!(", with room for {} more", size(bytes.max(0) as u64)));
        line("retained WAL", format!("{}{room}", size(slot.retained_bytes)));
    }
    if let Some(lsn) = report.checkpoint_lsn {
        line(
            "checkpoint",
            format!(
                "{lsn}{}",
                report
                    .last_event_at
                    .as_ref()
                    .map_or(String::new(), |at| format!(", last event committed at {at}"))
            ),
        );
    }
    if report.backfill_remaining > 0 {
        line(
            "backfill",
            format!(
                "{} published, {} to go",
                counted(report.backfill_done, "row"),
                grouped(report.backfill_remaining)
            ),
        );
    }
    for status::SnapshotReport { table, rows_read, rows_remaining } in &report.snapshots {
        line(
            "snapshot",
            format!("{table}: {} read, about {} to go", counted(*rows_read, "row"), grouped(*rows_remaining)),
        );
    }
    if report.dead_letters > 0 {
        line(
            "dead letters",
            format!("{} wait. See `outfall dead-letters list`.", grouped(report.dead_letters)),
        );
    }
    if let Some(cause) = report.worker.as_ref().and_then(|worker| worker.watch_failure.as_ref()) {
        line("warning", format!("the worker cannot check the publication: {cause}"));
    }
    for replay in &report.replays {
        for (rows, state) in [(replay.rows_to_go, "to go"), (replay.rows_failed, "could not be published")] {
            if rows > 0 {
                line("replay", format!("{}: {} {state}", replay.replay_id, counted(rows, "row")));
            }
        }
    }
    for status::TopicReport { topic, partitions, partitions_in_use, skew } in &report.topics {
        let unused = if *partitions > *partitions_in_use as usize {
            ". `outfall repartition` would use them all."
        } else {
            ""
        };
        let skew = skew.map_or(String::new(), |skew| format!(", skew {skew:.2}"));
        line(
            "topic",
            format!(
                "{}: {partitions_in_use} of {partitions} partitions in use{skew}{unused}",
                printable(topic.as_bytes())
            ),
        );
    }
    for hot in report.worker.iter().flat_map(|worker| &worker.hot_keys) {
        line(
            "hot key",
            format!(
                "{} on {}: {:.0}% of recent events",
                quoted(&hot.key),
                printable(hot.topic.as_bytes()),
                hot.share * 100.0
            ),
        );
    }
    if let Some(worker) = &report.worker {
        let lag = worker.lag_seconds.map_or(String::new(), |lag| format!(", {lag:.1} s behind"));
        let published = counted(worker.events_published, "event");
        line(
            "worker",
            format!(
                "{}, {published} published, {:.0} a second{lag}",
                worker.state.name(),
                worker.events_per_second
            ),
        );
    }
    if let Some(status::EffectiveConfig { source, settings }) = &report.effective_config {
        line("kafka client", format!("as read back from {source}"));
        text.extend(
            settings.iter().map(|(name, value)| format!("    {name} = {}\n", printable(value.as_bytes()))),
        );
    }
    text + &report.fault.iter().map(|fault| problem("problem", fault)).collect::<String>()
}

pub async fn verify(arguments: &Verify, settings: &WorkerSettings) -> Result<Exit, Stop> {
    let connector = load_one(&arguments.path, settings).await?;
    let report = verify::verify(&connector, arguments.condition.as_deref(), arguments.max_ids).await?;
    let mut text =
        format!("{}: {}\n", report.connector, if report.passed { "passed" } else { "did not pass" });
    for (verdict, count) in report
        .counts
        .iter()
        .rev()
        .filter(|(verdict, count)| **count > 0 || **verdict == verify::Verdict::Verified)
    {
        let (name, ids) = (
            json!(verdict).as_str().unwrap_or_default().replace('_', " "),
            report.ids.get(verdict).map_or(&[][..], Vec::as_slice),
        );
        text += &format!(
            "{name}: {}\n{}",
            grouped(*count),
            ids.iter().map(|id| format!("  {id}\n")).collect::<String>()
        );
        if !verdict.passes() && *count > ids.len() as u64 {
            text +=
                &format!("  and {} more; raise --max-ids to see them\n", grouped(count - ids.len() as u64));
        }
    }
    text.extend(report.notes.iter().map(|note| format!("note: {note}\n")));
    if arguments.json { print_json(&report) } else { print(&text) }?;
    Ok(if report.passed { Exit::Done } else { Exit::Failed })
}

pub async fn tail(arguments: Tail, settings: &WorkerSettings) -> Result<Exit, Stop> {
    let Tail { path, key, routing_key, from_beginning, until_end, json } = arguments;
    let (connector, mut written) = (load_one(&path, settings).await?, Ok(true));
    let show = |record: &Record, schema_id| {
        written = print(&if json {
            format!("{}\n", views::record(record, schema_id, usize::MAX))
        } else {
            describe_record(record, schema_id)
        });
        matches!(written, Ok(true))
    };
    let look_back = if from_beginning { i64::MAX } else { 0 };
    let heed = |fault: Option<Fault>| fault.into_iter().for_each(|fault| tracing::warn!("{fault}"));
    tail::tail(&connector, &tail::Request { key, routing_key, look_back, until_end }, show, heed).await?;
    written.map(|_| Exit::Done)
}

fn describe_record(record: &Record, schema_id: Option<u32>) -> String {
    let show = |bytes: &Option<Vec<u8>>| bytes.as_deref().map_or("(null)".into(), printable);
    let headers: String = record
        .headers
        .iter()
        .map(|(name, value)| format!("  {}: {}\n", printable(name), show(value)))
        .collect();
    let Record { topic, partition, offset, key, value, .. } = record;
    let time = views::time_of(record).unwrap_or_default();
    let schema = schema_id.map_or(String::new(), |id| format!("  schema={id}"));
    format!(
        "{} [{partition}] @{offset}  {time}  key={}{schema}\n{headers}  {}\n",
        printable(topic.as_bytes()),
        show(key),
        show(value)
    )
}
