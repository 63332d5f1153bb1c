//! A worker's Prometheus metrics. `docs/operations.md` documents each of them.
//!
//! No counter or gauge is stored here. Each scrape reads the values from the connectors' [`Status`].

use std::fmt;

use outfall_core::event::RecordKind;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{
    DescriptorEncoder, EncodeMetric, MetricEncoder, NoLabelSet, prometheus_text,
};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use crate::pipeline::event_counts::DELAY_BOUNDS;
use crate::pipeline::{State, Status};
use crate::worker::Worker;

/// The metrics are in Prometheus's own text format, which every scraper reads, rather than in OpenMetrics.
pub const CONTENT_TYPE: &str = prometheus_text::CONTENT_TYPE;

struct Metric {
    /// A metric whose name ends in `_total` is a counter. Any other is a gauge.
    name: &'static str,
    help: &'static str,
    /// Returns the samples of one connector.
    read: fn(&Status) -> Vec<Sample>,
}

struct Sample {
    /// The names and values of the labels besides `connector`, which every sample has.
    labels: Vec<(&'static str, String)>,
    value: f64,
}

const METRICS: &[Metric] = &[
    Metric {
        name: "outfall_events_published_total",
        help: "Events committed to Kafka.",
        read: |status| single(status.events_published as f64),
    },
    Metric {
        name: "outfall_topic_events_total",
        help: "Events committed to Kafka, by topic and operation.",
        read: events_by_topic,
    },
    Metric {
        name: "outfall_published_bytes_total",
        help: "The size of the events committed to Kafka, before compression.",
        read: |status| single(status.bytes_published as f64),
    },
    Metric {
        name: "outfall_commits_total",
        help: "Checkpoints saved while publishing.",
        read: |status| single(status.commits as f64),
    },
    Metric {
        name: "outfall_unsigned_messages_total",
        help: "WAL messages that were skipped because outfall.emit_message had not signed them.",
        read: |status| single(status.unsigned_messages as f64),
    },
    Metric {
        name: "outfall_watch_failing",
        help: "1 while the connector cannot check its publication and its tables.",
        read: |status| single(status.watch_failure.is_some()),
    },
    Metric {
        name: "outfall_contract_outdated",
        help: "1 while a change to a contract's files is not in force.",
        read: |status| single(!status.contract_problems.is_empty()),
    },
    Metric {
        name: "outfall_faults_total",
        help: "Runs that ended with a fault.",
        read: |status| {
            status.fault_counts.iter().map(|(code, count)| labelled("code", code, *count as f64)).collect()
        },
    },
    Metric {
        name: "outfall_connector_state",
        help: "1 for the state that the connector is in.",
        read: |status| State::ALL.map(|state| labelled("state", state.name(), state == status.state)).into(),
    },
    Metric {
        name: "outfall_connector_fault",
        help: "1 while the connector has an unresolved fault.",
        read: |status| status.fault.iter().map(|fault| labelled("code", fault.code.name(), 1)).collect(),
    },
    Metric {
        name: "outfall_connector_ready",
        help: "1 while the connector is publishing or on standby, and is in contact with Postgres.",
        read: |status| single(status.is_ready()),
    },
    Metric {
        name: "outfall_lag_seconds",
        help: "How far publishing is behind Postgres. 0 when the connector has caught up.",
        read: |status| status.lag().map_or(Vec::new(), |lag| single(lag.as_secs_f64())),
    },
    Metric {
        name: "outfall_backfill_remaining_rows",
        help: "Existing rows that a backfill or snapshot has yet to publish.",
        read: |status| single(status.backfill_remaining as f64),
    },
    Metric {
        name: "outfall_table_stale",
        help: "1 for each table whose topic differs from it, because of a migration or an edit of the connector file, or because it has yet to join.",
        read: |status| {
            let tables =
                status.own_checkpoint().into_iter().flat_map(|checkpoint| checkpoint.descriptions.values());
            let stale = tables.filter(|table| table.stale.is_some());
            let names =
                stale.map(|table| table.name.to_string()).chain(status.waiting_tables.keys().cloned());
            std::collections::BTreeSet::from_iter(names)
                .iter()
                .map(|name| labelled("table", name, 1))
                .collect()
        },
    },
    Metric {
        name: "outfall_table_blocked",
        help: "1 for each table whose changes wait in the WAL, because the registry has given its schema no id.",
        read: |status| {
            let tables = status.own_checkpoint().into_iter().flat_map(crate::pipeline::blocked_tables::names);
            tables.map(|(_, name)| labelled("table", &name, 1)).collect()
        },
    },
    Metric {
        name: "outfall_table_resyncing",
        help: "1 for each table that has an unfinished snapshot or resync.",
        read: |status| {
            let snapshots = status.own_checkpoint().into_iter().flat_map(|checkpoint| &checkpoint.snapshots);
            snapshots.map(|snapshot| labelled("table", &snapshot.table.to_string(), 1)).collect()
        },
    },
    Metric {
        name: "outfall_dead_letters",
        help: "Dead letters stored in Postgres: bad events, plus the events held behind them.",
        read: |status| single(status.dead_letters as f64),
    },
    Metric {
        name: "outfall_cleaned_rows_total",
        help: "Published rows that clean-up has deleted.",
        read: |status| single(status.rows_cleaned as f64),
    },
    Metric {
        name: "outfall_cleanup_failing",
        help: "1 if the last clean-up pass failed.",
        read: |status| single(status.is_cleanup_failing),
    },
    Metric {
        name: "outfall_partition_skew",
        help: "Recent events in the busiest partition, divided by the mean per partition. 1 is even.",
        read: |status| status.skews.iter().map(|(topic, skew)| labelled("topic", topic, *skew)).collect(),
    },
    Metric {
        name: "outfall_slot_retained_bytes",
        help: "The WAL that Postgres keeps for the slot.",
        read: |status| status.slot.as_ref().map_or(Vec::new(), |slot| single(slot.retained_bytes as f64)),
    },
    Metric {
        name: "outfall_slot_safe_wal_bytes",
        help: "The WAL that may still be written before the slot is invalidated. +Inf without a limit.",
        read: safe_wal_bytes,
    },
];

fn events_by_topic(status: &Status) -> Vec<Sample> {
    let mut samples = Vec::new();
    for (topic, counts) in &status.event_counts.by_topic {
        for (operation, count) in RecordKind::NAMES.iter().zip(counts).filter(|(_, count)| **count > 0) {
            let labels = vec![("topic", topic.clone()), ("operation", operation.to_string())];
            samples.push(Sample { labels, value: *count as f64 });
        }
    }
    samples
}

/// Postgres reports null both when there is no limit and when the slot is already invalidated.
fn safe_wal_bytes(status: &Status) -> Vec<Sample> {
    let Some(slot_state) = &status.slot else { return Vec::new() };
    match slot_state.safe_wal_bytes {
        Some(bytes) => single(bytes as f64),
        None if slot_state.slot.invalidated.is_some() => single(0),
        None => single(f64::INFINITY),
    }
}

fn single(value: impl Into<f64>) -> Vec<Sample> {
    vec![Sample { labels: Vec::new(), value: value.into() }]
}

fn labelled(label: &'static str, label_value: &str, value: impl Into<f64>) -> Sample {
    Sample { labels: vec![(label, label_value.to_owned())], value: value.into() }
}

pub fn render(worker: &Worker) -> Result<String, fmt::Error> {
    let statuses = worker.members().into_iter().map(|member| (member.name, member.status.get())).collect();
    let worker_gauges = vec![
        (
            "outfall_file_problems",
            "Problems that keep changes to the worker's files from taking effect.",
            worker.file_problems.borrow().len(),
        ),
        (
            "outfall_fleet_workers",
            "The workers that this one shares its connectors with, including itself.",
            worker.worker_ids().len(),
        ),
    ];
    Scrape { statuses, worker_gauges }.into_text()
}

/// Each connector's name and its status at the time of one scrape.
#[derive(Debug)]
struct Scrape {
    statuses: Vec<(String, Status)>,
    /// The name, the help and the value of each gauge that is about the whole worker.
    worker_gauges: Vec<(&'static str, &'static str, usize)>,
}

impl Scrape {
    fn encode_delays(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let help = "The time from an event's commit in Postgres to its commit in Kafka.";
        let mut family =
            encoder.encode_descriptor("outfall_publish_delay_seconds", help, None, MetricType::Histogram)?;
        for (connector, Status { event_counts: counts, .. }) in &self.statuses {
            let buckets = Vec::from_iter(DELAY_BOUNDS.into_iter().zip(counts.by_delay));
            let count = counts.by_delay.iter().sum();
            family.encode_family(&[("connector", connector.clone())])?.encode_histogram::<NoLabelSet>(
                counts.delay_sum_seconds,
                count,
                &buckets,
                None,
            )?;
        }
        Ok(())
    }

    fn into_text(self) -> Result<String, fmt::Error> {
        let mut registry = Registry::default();
        registry.register_collector(Box::new(self));
        let mut text = String::new();
        prometheus_text::encode(&mut text, &registry)?;
        Ok(text)
    }
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (name, help, value) in &self.worker_gauges {
            ConstGauge::new(*value as i64).encode(encoder.encode_descriptor(
                name,
                help,
                None,
                MetricType::Gauge,
            )?)?;
        }
        let mut build =
            encoder.encode_descriptor("outfall_build_info", "Always 1.", None, MetricType::Gauge)?;
        ConstGauge::new(1i64).encode(build.encode_family(&[("version", env!("CARGO_PKG_VERSION"))])?)?;
        self.encode_delays(&mut encoder)?;
        for metric in METRICS {
            // The library appends `_total` to a counter's name itself.
            let (name, kind) = match metric.name.strip_suffix("_total") {
                Some(name) => (name, MetricType::Counter),
                None => (metric.name, MetricType::Gauge),
            };
            let mut family = encoder.encode_descriptor(name, metric.help, None, kind)?;
            for (connector, status) in &self.statuses {
                for sample in (metric.read)(status) {
                    let mut labels = vec![("connector", connector.clone())];
                    labels.extend(sample.labels);
                    encode_value(family.encode_family(&labels)?, kind, sample.value)?;
                }
            }
        }
        Ok(())
    }
}

/// Writes a whole number without a fraction, as `1` rather than `1.0`.
fn encode_value(encoder: MetricEncoder, kind: MetricType, value: f64) -> fmt::Result {
    match kind {
        MetricType::Counter => ConstCounter::new(value as u64).encode(encoder),
        _ if value.fract() == 0.0 => ConstGauge::new(value as i64).encode(encoder),
        _ => ConstGauge::new(value).encode(encoder),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pipeline::SharedStatus;

    #[test]
    fn names_are_as_documented_and_label_values_are_escaped() {
        let mut status = SharedStatus::default().get();
        status.events_published = 7;
        status.dead_letters = 2;
        status.skews = vec![("a\"b".into(), 1.5), ("endless".into(), f64::INFINITY)];
        let text = Scrape { statuses: vec![("c\\\n\"".into(), status)], worker_gauges: Vec::new() }
            .into_text()
            .unwrap();
        for expected in [
            "# TYPE outfall_events_published_total counter",
            r#"outfall_events_published_total{connector="c\\\n\""} 7"#,
            "# TYPE outfall_faults_total counter",
            "# TYPE outfall_dead_letters gauge",
            r#"outfall_dead_letters{connector="c\\\n\""} 2"#,
            r#"outfall_partition_skew{connector="c\\\n\"",topic="a\"b"} 1.5"#,
            r#"outfall_partition_skew{connector="c\\\n\"",topic="endless"} +Inf"#,
        ] {
            assert!(text.lines().any(|line| line == expected), "{expected} is not in\n{text}");
        }
    }
}
