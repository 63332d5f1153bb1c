//! `outfall status`: arguments and output.

use futures_util::{StreamExt, stream};
use outfall_core::text::{counted, format_bytes, printable, quoted, with_commas};

use super as status;
use crate::cli::files::{self, PARALLEL};
use crate::cli::output::{CommandError, Exit, print, print_json, problem};
use crate::cli::shared_arguments::Reporting;
use crate::config::WorkerSettings;
use crate::ops::worker_client::WorkerClient;

pub async fn status(
    arguments: &Reporting,
    settings: &WorkerSettings,
    shows_config: bool,
) -> Result<Exit, CommandError> {
    let (connectors, worker) = (
        Vec::from_iter(files::read(&arguments.paths, settings)?.into_iter().map(std::sync::Arc::new)),
        WorkerClient::from_settings(settings)?,
    );
    let (mut workers, mut configs) = Default::default();
    if let Some(worker) = worker
        && let Some(answer) = worker.get::<Vec<_>>("/status").await
    {
        workers = answer;
        if shows_config {
            configs = worker.get("/settings").await.unwrap_or_default();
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
        line("lag", format!("{} of WAL", format_bytes(slot.lag_bytes)));
        let room = slot.safe_wal_bytes.map_or(String::new(), |bytes| {
            format!(", with room for {} more", format_bytes(bytes.max(0) as u64))
        });
        line("retained WAL", format!("{}{room}", format_bytes(slot.retained_bytes)));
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
                with_commas(report.backfill_remaining)
            ),
        );
    }
    for status::SnapshotReport { table, rows_read, rows_remaining } in &report.snapshots {
        line(
            "snapshot",
            format!(
                "{table}: {} read, about {} to go",
                counted(*rows_read, "row"),
                with_commas(*rows_remaining)
            ),
        );
    }
    if report.dead_letters > 0 {
        line(
            "dead letters",
            format!("{} wait. See `outfall dead-letters list`.", with_commas(report.dead_letters)),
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
