//! Writes the records of `[heartbeat]`, for alerts that watch their topic.
//!
//! A heartbeat is no event: it has no position, and no checkpoint covers it. So it has a producer of its own, and trouble
//! with its topic never holds up the events. A heartbeat is written only while the publisher keeps up with its queue.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use outfall_core::capture::side_topic::HeartbeatEncoder;
use outfall_core::capture::{BadRow, Unwritten};
use outfall_core::event::Batch;
use tokio::time::MissedTickBehavior;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::status::SharedStatus;
use crate::config::Connector;
use crate::kafka::{Delivery, Failure, Producer, Settings};

/// The time between a failure and the next attempt.
const RETRY_DELAY: Duration = Duration::from_secs(10);

/// Writes heartbeats until the result is dropped. Returns `None` if the connector has none.
pub fn start(connector: &Arc<Connector>, status: &SharedStatus) -> Option<AbortOnDropHandle<()>> {
    connector.heartbeat.as_ref()?;
    Some(AbortOnDropHandle::new(tokio::spawn(
        keep_beating(connector.clone(), status.clone()).in_current_span(),
    )))
}

async fn keep_beating(connector: Arc<Connector>, status: SharedStatus) {
    let mut reported = None;
    while let Err(cause) = beat(&connector, &status).await {
        if reported.as_ref() != Some(&cause) {
            tracing::warn!("heartbeats are missing, and events are still being published: {cause}");
            reported = Some(cause);
        }
        tokio::time::sleep(RETRY_DELAY).await;
    }
}

/// Writes one heartbeat in each interval, until that fails.
async fn beat(connector: &Connector, status: &SharedStatus) -> Result<(), String> {
    let Some(heartbeat) = &connector.heartbeat else { return Ok(()) };
    let encoder =
        HeartbeatEncoder::new(&heartbeat.topic, connector.schema_ids()).map_err(|BadRow(why)| why)?;
    let settings = Settings { delivery: Delivery::AtLeastOnce, ..connector.kafka.clone() };
    let mut producer =
        Producer::connect(&settings, settings.batch_bytes()).await.map_err(|fault| fault.cause)?;
    let mut ticks = tokio::time::interval(heartbeat.interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        if !status.with(|status| status.state.is_publishing() && status.is_ready()) {
            continue;
        }
        let mut batch = Batch::default();
        encoder.write(jiff::Timestamp::now().as_millisecond(), &mut batch).map_err(|unwritten| {
            match unwritten {
                Unwritten::Bad(BadRow(why)) => why,
                Unwritten::Waiting(fault) => fault.cause,
            }
        })?;
        send(&mut producer, &batch).await.map_err(|failure| match failure {
            Failure::Event { why, .. } => why,
            failure => connector.fault_for(failure).cause,
        })?;
    }
}

async fn send(producer: &mut Producer, batch: &Batch) -> Result<(), Failure> {
    for event in batch.events() {
        producer.open_topic_of(event, &BTreeMap::new()).await?;
        producer.send(event).await?;
    }
    producer.commit().await
}
