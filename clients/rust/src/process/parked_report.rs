//! Tells the route map how many events a sandbox has parked.
//!
//! A parked event's offset is committed, so Kafka alone would show a sandbox that has handled all of its records.

use std::sync::{Arc, Mutex, PoisonError};

use tokio_postgres::Client;

use super::error::{BoxError, Stopped};
use crate::gate::{Gate, RouteMapClient, Settings};
use crate::transaction::text;

pub struct ParkedReporter {
    route_map: Arc<Mutex<RouteMapClient>>,
    /// The service's name in the inbox, which is the baseline's group.
    service: String,
    sandbox: String,
}

impl ParkedReporter {
    /// Returns `None` for a baseline, which reports nothing.
    pub fn new(gate: &Gate, settings: &Settings) -> Result<Option<ParkedReporter>, Stopped> {
        let Some(sandbox) = gate.sandbox() else { return Ok(None) };
        let route_map = RouteMapClient::new(settings, gate.baseline_group()).map_err(Stopped::new)?;
        Ok(route_map.map(|route_map| ParkedReporter {
            route_map: Arc::new(Mutex::new(route_map)),
            service: gate.baseline_group().to_owned(),
            sandbox: sandbox.to_owned(),
        }))
    }

    /// Counts the parked events, and sends the count with the database's time. Reports can arrive out of order,
    /// and that time tells the route map which is the latest.
    pub async fn report(&self, client: &Client) -> Result<(), BoxError> {
        let sql = "SELECT count(*), (extract(epoch FROM statement_timestamp()) * 1000000)::bigint \
            FROM outfall.parked WHERE service = $1 AND sandbox = $2 AND state <> 'discarded'";
        let row = client.query_typed_one(sql, &[text(&self.service), text(&self.sandbox)]).await?;
        let count: i64 = row.try_get(0)?;
        let as_of_us: i64 = row.try_get(1)?;

        let route_map = self.route_map.clone();
        let sandbox = self.sandbox.clone();
        let sending = tokio::task::spawn_blocking(move || {
            route_map.lock().unwrap_or_else(PoisonError::into_inner).report_parked(&sandbox, count, as_of_us)
        });
        let sent = sending.await?;
        sent.map_err(|error| format!("cannot report the parked events to the route map: {error}").into())
    }
}
