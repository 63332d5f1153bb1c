//! The [`Producer`] type, and how it connects.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use outfall_core::fault::Fault;
use rdkafka::error::RDKafkaErrorCode as Kafka;

use super::blame::UnacknowledgedEvents;
use super::first_request::{PartitionQueue, RequestLimits};
use super::send_window::SendWindow;
use crate::kafka::effective_settings::{self, EffectiveSettings};
use crate::kafka::ffi::{RawProducer, Topic};
use crate::kafka::login;
use crate::kafka::settings::Settings;
use crate::kafka::shared::Shared;
use crate::kafka::topic_ids::TopicIds;
use crate::kafka::topic_limits::TopicLimits;

pub struct Producer {
    pub(super) client: Shared<RawProducer>,
    pub(super) settings: Settings,
    /// The client's `batch.size`. It is below the configured one after a broker has refused a batch.
    pub(super) batch_bytes: usize,
    pub(super) topics: HashMap<Vec<u8>, OpenTopic>,
    pub(super) in_transaction: bool,
    pub(super) has_undelivered_record: bool,
    pub(super) window: SendWindow,
    pub(super) request_limits: RequestLimits,
    pub(super) unacknowledged: UnacknowledgedEvents,
    /// The number of the next flush, counting from 1.
    pub(super) flush_number: u64,
    pub(super) flushed_at: Instant,
}

pub(super) struct OpenTopic {
    pub handle: Topic,
    /// One entry for each partition in use. The topic itself may have more partitions.
    pub partitions: Vec<PartitionQueue>,
    /// False for a reserved topic, such as the checkpoint topic.
    pub accepts_events: bool,
    /// `None` until an event brings its own timestamp, since only such events need the limits.
    pub cached_limits: Option<CachedLimits>,
}

#[derive(Clone, Copy)]
pub(super) struct CachedLimits {
    pub read_at: Instant,
    /// `None` if the topic's config cannot be read.
    pub limits: Option<TopicLimits>,
}

impl Producer {
    /// Connects without writing anything, and without fencing another producer.
    pub async fn connect(settings: &Settings, batch_bytes: usize) -> Result<Producer, Fault> {
        let client: Shared<RawProducer> =
            login::connect(settings, || settings.producer_config(batch_bytes)).await?;
        let now = Instant::now();
        Ok(Producer {
            request_limits: request_limits(&client, batch_bytes),
            client,
            settings: settings.clone(),
            batch_bytes,
            topics: HashMap::default(),
            in_transaction: false,
            has_undelivered_record: false,
            window: SendWindow::new(now, settings.transaction_timeout()),
            unacknowledged: UnacknowledgedEvents::default(),
            flush_number: 1,
            flushed_at: now,
        })
    }

    /// When the latest flush ended. [`Producer::send`] may flush, and so may take seconds.
    pub fn flushed_at(&self) -> Instant {
        self.flushed_at
    }

    /// The number of partitions that have had a record from this producer.
    pub fn used_partitions(&self) -> usize {
        self.window.partitions()
    }

    pub fn effective_settings(&self) -> EffectiveSettings {
        effective_settings::read(&self.client, &self.settings)
    }

    pub fn topic_ids(&self) -> TopicIds {
        TopicIds(self.client.clone())
    }

    /// The fault for a failed call. `action` completes the sentence "could not ...".
    pub(super) fn fault(&self, action: &str, code: Kafka, detail: &str) -> Fault {
        self.client.context().fault(action, code, detail)
    }
}

/// A setting that cannot be read counts as zero, which is safe because it only causes more flushes.
fn request_limits(client: &Shared<RawProducer>, batch_bytes: usize) -> RequestLimits {
    let number = |name| client.client_ref().setting(name)?.parse::<f64>().ok();
    RequestLimits {
        records: number("batch.num.messages").unwrap_or(0.0) as usize,
        bytes: batch_bytes,
        linger: Duration::from_millis(number("linger.ms").unwrap_or(0.0) as u64),
    }
}
