//! `outfall status`: arguments and output.

use futures_util::{StreamExt, stream};
use outfall_core::text::{counted, format_bytes, printable, quoted, with_commas};

use super::report::{
    EffectiveConfig, Report, SlotReport, SnapshotReport, TopicReport, WorkerConfigs, WorkerReport,
};
use crate::cli::files::{self, MAX_CONCURRENT_CONNECTORS};
use crate::cli::output::{CommandError, Exit, format_fault, print, print_json};
use crate::cli::shared_arguments::ReportArguments;
use crate::config::WorkerSettings;
use crate::ops::worker_client::WorkerClient;

pub async fn status(
    arguments: &ReportArguments,
    settings: &WorkerSettings,
    shows_config: bool,
) -> Result<Exit, CommandError> {
    let (usable, file_problems) = files::read_usable(&arguments.paths, settings)?;
    let (connectors, contract_problems): (Vec<_>, Vec<_>) = usable.into_iter().unzip();
    let mut worker_reports = Vec::new();
    let mut worker_configs = WorkerConfigs::new();
    if let Some(worker) = WorkerClient::from_settings(settings)?
        && let Some(answer) = worker.get("/status").await
    {
        worker_reports = answer;
        if shows_config {
            worker_configs = worker.get("/settings").await.unwrap_or_default();
        }
    }
    let mut reports: Vec<_> = stream::iter(&connectors)
        .map(|connector| super::status(connector, &worker_reports))
        .buffered(MAX_CONCURRENT_CONNECTORS)
        .collect()
        .await;
    for (report, problem) in reports.iter_mut().zip(contract_problems) {
        report.fault = report.fault.take().or(problem);
    }
    if shows_config {
        for (report, connector) in reports.iter_mut().zip(&connectors) {
            match super::effective_config(connector, &worker_configs) {
                Ok(config) => report.effective_config = Some(config),
                Err(fault) => {
                    report.fault.get_or_insert(fault);
                }
            }
        }
    }
    if arguments.json {
        print_json(&reports)?;
    } else {
        print(&Vec::from_iter(reports.iter().map(describe)).join("\n"))?;
    }
    if !file_problems.is_empty() {
        return Err(CommandError(file_problems));
    }
    let needs_attention = |report: &Report| report.fault.is_some() || !report.blocked_tables.is_empty();
    Ok(if reports.iter().any(needs_attention) { Exit::Failed } else { Exit::Done })
}

fn line(label: &str, value: &str) -> String {
    format!("  {label:<13}{value}\n")
}

fn describe(report: &Report) -> String {
    let mut text = format!("{}: {}\n", report.connector, report.state);
    text.extend(report.slot.as_ref().map(describe_slot));
    text += &describe_progress(report);
    if report.dead_letters > 0 {
        let count = with_commas(report.dead_letters);
        text += &line("dead letters", &format!("{count} waiting. See `outfall dead-letters list`."));
    }
    if let Some(cause) = report.worker.as_ref().and_then(|worker| worker.watch_failure.as_ref()) {
        text += &line("warning", &format!("the worker cannot check the publication: {cause}"));
    }
    for problem in report.worker.iter().flat_map(|worker| &worker.contract_problems) {
        text += &line("warning", &format!("a changed contract is not in force: {problem}"));
    }
    for problem in report.worker.iter().flat_map(|worker| &worker.file_problems) {
        text += &line("warning", &format!("the worker's changed file is not in force: {problem}"));
    }
    for replay in &report.replays {
        for (rows, state) in [(replay.rows_to_go, "to go"), (replay.rows_failed, "could not be published")] {
            if rows > 0 {
                text += &line("replay", &format!("{}: {} {state}", replay.replay_id, counted(rows, "row")));
            }
        }
    }
    text.extend(report.topics.iter().map(describe_topic));
    text.extend(report.worker.as_ref().map(describe_worker));
    if let Some(EffectiveConfig { source, settings }) = &report.effective_config {
        text += &line("kafka client", &format!("as read back from {source}"));
        for (name, value) in settings {
            text += &format!("    {name} = {}\n", printable(value.as_bytes()));
        }
    }
    text.extend(report.fault.as_ref().map(|fault| format_fault("problem", fault)));
    text
}

fn describe_slot(slot: &SlotReport) -> String {
    let holder = slot.holder_pid.map_or("not in use".into(), |pid| format!("held by PID {pid}"));
    let mut retained = format_bytes(slot.retained_bytes);
    if let Some(bytes) = slot.safe_wal_bytes {
        retained += &format!(", with room for {} more", format_bytes(bytes.max(0) as u64));
    }
    line("slot", &format!("{} at {}, {holder}", slot.name, slot.confirmed_lsn))
        + &line("lag", &format!("{} of WAL", format_bytes(slot.lag_bytes)))
        + &line("retained WAL", &retained)
}

/// Describes the checkpoint, and any backfill or snapshot that is unfinished.
fn describe_progress(report: &Report) -> String {
    let mut text = String::new();
    if let Some(lsn) = report.checkpoint_lsn {
        let value = match &report.last_event_at {
            Some(time) => format!("{lsn}, last event committed at {time}"),
            None => lsn.to_string(),
        };
        text += &line("checkpoint", &value);
    }
    if report.backfill_remaining > 0 {
        let done = counted(report.backfill_done, "row");
        text +=
            &line("backfill", &format!("{done} published, {} to go", with_commas(report.backfill_remaining)));
    }
    for SnapshotReport { table, is_resync, progress, .. } in &report.snapshots {
        text += &line(if *is_resync { "resync" } else { "snapshot" }, &format!("{table}: {progress}"));
    }
    if let Some(worker) = &report.worker {
        if worker.backfill_remaining > 0 {
            text += &line(
                "old rows",
                &format!("{} to go{}", with_commas(worker.backfill_remaining), worker.backfill_pace),
            );
        }
        text.extend(worker.waits.iter().map(|wait| line("warning", &printable(wait.as_bytes()))));
    }
    text.extend(report.stale_tables.iter().map(|table| line("stale", &table.explain())));
    for blocked in &report.blocked_tables {
        let table = printable(blocked.table.as_bytes());
        let unexplained = || {
            format!("the changes of {table} wait in the WAL for a schema's id. The worker's log says why.")
        };
        text += &line("blocked", &blocked.fault.as_ref().map_or_else(unexplained, ToString::to_string));
    }
    for table in &report.waiting_tables {
        let table = printable(table.as_bytes());
        text +=
            &line("waiting", &format!("{table} is not published yet. `outfall check` says if it needs you."));
    }
    text
}

fn describe_topic(report: &TopicReport) -> String {
    let TopicReport { topic, partitions, partitions_in_use, skew } = report;
    let name = printable(topic.as_bytes());
    let mut value = format!("{name}: {partitions_in_use} of {partitions} partitions in use");
    if let Some(skew) = skew {
        value += &format!(", skew {skew:.2}");
    }
    if *partitions > *partitions_in_use as usize {
        value += ". `outfall repartition` would use them all.";
    }
    line("topic", &value)
}

fn describe_worker(worker: &WorkerReport) -> String {
    let mut text = String::new();
    for hot in &worker.hot_keys {
        let topic = printable(hot.topic.as_bytes());
        let percent = hot.share * 100.0;
        text += &line("hot key", &format!("{} on {topic}: {percent:.0}% of recent events", quoted(&hot.key)));
    }
    let published = counted(worker.events_published, "event");
    let mut value =
        format!("{}, {published} published, {:.0} a second", worker.state.name(), worker.events_per_second);
    if let Some(lag) = worker.lag_seconds {
        value += &format!(", {lag:.1} s behind");
    }
    if !worker.worker.is_empty() {
        value += &format!(", on {}", printable(worker.worker.as_bytes()));
    }
    text + &line("worker", &value)
}
