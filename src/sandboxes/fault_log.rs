//! Reports the faults of a background task that keeps retrying, without flooding the log.

use std::time::{Duration, Instant};

use outfall_core::fault::Fault;

use super::route_map::{PERMISSIONS, RouteMap};

const LOG_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct FaultLog {
    last_logged_at: Option<Instant>,
}

impl FaultLog {
    /// Counts the fault in the metrics. Also logs it, unless another was logged within [`LOG_INTERVAL`].
    pub fn report(&mut self, map: &RouteMap, fault: Fault) {
        map.metrics.failed_background_tasks.inc();
        if self.last_logged_at.is_none_or(|time| time.elapsed() >= LOG_INTERVAL) {
            let fault = fault.without_file(PERMISSIONS);
            tracing::warn!(code = fault.code.name(), "retrying: {fault}");
            self.last_logged_at = Some(Instant::now());
        }
    }
}
