//! The Prometheus metrics of one instance of the route map. `docs/sandboxes.md` lists them.

use std::fmt;

use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;

pub struct Metrics {
    pub snapshots: Counter,
    pub failed_requests: Counter,
    pub failed_background_tasks: Counter,
    pub abandoned_records: Counter,
    registry: Registry,
}

impl Metrics {
    pub fn new() -> Metrics {
        let mut registry = Registry::with_prefix("outfall_routes");
        // The library appends `_total` to each name, and a full stop to each help text.
        let mut counter = |name: &str, help: &str| {
            let counter: Counter = Counter::default();
            registry.register(name, help, counter.clone());
            counter
        };
        Metrics {
            snapshots: counter("snapshots", "Snapshots that gates have asked for"),
            failed_requests: counter("failed_requests", "Requests that failed because of Postgres or Kafka"),
            failed_background_tasks: counter(
                "failed_chores",
                "Failed steps of a release, an expiry or the Signadot mirror",
            ),
            abandoned_records: counter("abandoned_records", "Records that released sandboxes left unhandled"),
            registry,
        }
    }

    pub fn render(&self) -> Result<String, fmt::Error> {
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.registry)?;
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_counters_have_their_documented_names() {
        let metrics = Metrics::new();
        metrics.snapshots.inc();
        metrics.failed_background_tasks.inc_by(2);
        metrics.abandoned_records.inc_by(3);
        let text = metrics.render().unwrap();
        let samples: Vec<_> = text.lines().filter(|line| !line.starts_with('#')).collect();
        assert_eq!(
            samples,
            [
                "outfall_routes_snapshots_total 1",
                "outfall_routes_failed_requests_total 0",
                "outfall_routes_failed_chores_total 2",
                "outfall_routes_abandoned_records_total 3",
            ]
        );
        assert!(text.contains("# TYPE outfall_routes_snapshots_total counter\n"), "{text}");
    }
}
