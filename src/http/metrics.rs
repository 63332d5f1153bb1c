//! Prometheus's text format. Every figure is read from a [`Status`] at the scrape, so a metrics
//! library would only hold a second copy of them.

use std::fmt::Write;

use crate::pipeline::{State, Status};
use crate::worker::Member;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Each sample has further labels, or none, and a value.
type Samples = Vec<(String, f64)>;

struct Metric {
    /// One that ends in `_total` is a counter.
    name: &'static str,
    help: &'static str,
    read: fn(&Status) -> Samples,
}

const METRICS: &[Metric] = &[
    Metric {
        name: "outfall_events_published_total",
        help: "Events committed to Kafka.",
        read: |status| one(Some(status.events_published as f64)),
    },
    Metric {
        name: "outfall_published_bytes_total",
        help: "Their size before compression.",
        read: |status| one(Some(status.bytes_published as f64)),
    },
    Metric {
        name: "outfall_commits_total",
        help: "Checkpoints saved while publishing.",
        read: |status| one(Some(status.commits as f64)),
    },
    Metric {
        name: "outfall_unsigned_messages_total",
        help: "WAL messages that were passed over, since outfall.emit_message had not signed them.",
        read: |status| one(Some(status.unsigned_messages as f64)),
    },
    Metric {
        name: "outfall_watch_failing",
        help: "1 while the connector cannot check its publication and its tables.",
        read: |status| one(Some(f64::from(status.watch_failure.is_some()))),
    },
    Metric {
        name: "outfall_faults_total",
        help: "Runs that a fault ended.",
        read: |status| {
            status.fault_counts.iter().map(|(code, count)| (label("code", code), *count as f64)).collect()
        },
    },
    Metric {
        name: "outfall_connector_state",
        help: "1 for the state that the connector is in.",
        read: |status| {
            State::ALL.map(|state| (label("state", state.name()), f64::from(state == status.state))).into()
        },
    },
    Metric {
        name: "outfall_connector_fault",
        help: "1 for the fault that the connector has not yet got past.",
        read: |status| status.fault.iter().map(|fault| (label("code", fault.code.name()), 1.0)).collect(),
    },
    Metric {
        name: "outfall_connector_ready",
        help: "1 while it publishes or stands by, and hears from Postgres.",
        read: |status| one(Some(status.is_ready().into())),
    },
    Metric {
        name: "outfall_lag_seconds",
        help: "How long ago the last moment was up to which all is published.",
        read: |status| one(status.lag().map(|lag| lag.as_secs_f64())),
    },
    Metric {
        name: "outfall_backfill_remaining_rows",
        help: "Old rows that are still to be published.",
        read: |status| one(Some(status.backfill_remaining as f64)),
    },
    Metric {
        name: "outfall_dead_letters",
        help: "Events that wait in Postgres, bad and held.",
        read: |status| one(Some(status.dead_letters as f64)),
    },
    Metric {
        name: "outfall_cleaned_rows_total",
        help: "Published rows that clean-up has deleted.",
        read: |status| one(Some(status.rows_cleaned as f64)),
    },
    Metric {
        name: "outfall_cleanup_failing",
        help: "1 if the last round of clean-up failed.",
        read: |status| one(Some(status.is_cleanup_failing.into())),
    },
    Metric {
        name: "outfall_partition_skew",
        help: "The busiest partition's recent events over the mean. 1 is even.",
        read: |status| status.skews.iter().map(|(topic, skew)| (label("topic", topic), *skew)).collect(),
    },
    Metric {
        name: "outfall_slot_retained_bytes",
        help: "The WAL that Postgres keeps for the slot.",
        read: |status| one(status.slot.as_ref().map(|slot| slot.retained_bytes as f64)),
    },
    Metric {
        name: "outfall_slot_safe_wal_bytes",
        help: "The WAL that may still be written before the slot is invalidated. +Inf without a limit.",
        read: |status| {
            let no_figure = |is_lost| if is_lost { 0.0 } else { f64::INFINITY };
            one(status.slot.as_ref().map(|state| {
                state.safe_wal_bytes.map_or(no_figure(state.slot.invalidated.is_some()), |bytes| bytes as f64)
            }))
        },
    },
];

pub fn render(members: &[Member]) -> String {
    let statuses: Vec<_> =
        members.iter().map(|member| (label("connector", &member.name), member.status.get())).collect();
    let mut text = String::new();
    for Metric { name, help, read } in METRICS {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        for (connector, status) in &statuses {
            for (labels, value) in read(status) {
                let comma = if labels.is_empty() { "" } else { "," };
                let value = if value == f64::INFINITY { "+Inf".into() } else { value.to_string() };
                let _ = writeln!(text, "{name}{{{connector}{comma}{labels}}} {value}");
            }
        }
    }
    text
}

fn one(value: Option<f64>) -> Samples {
    value.map(|value| (String::new(), value)).into_iter().collect()
}

fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}
