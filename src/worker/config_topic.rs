//! The compacted topic through which workers share their connectors.
//!
//! One task follows it and writes to it. A write returns only once it has been read back, so a
//! worker's answers never lag behind its own changes. The topic is made at the first write.

use std::sync::Arc;
use std::time::{Duration, Instant};

use outfall_core::fault::{Class, Code, Fault};
use outfall_core::text::quoted;
use tokio::sync::{mpsc, oneshot, watch};

use super::shared_state::{self, SharedStates, Update};
use crate::kafka::{self, Consumer, Delivery, Failure, Isolation, Producer, Range, Scan, checkpoint_topic};

const MAX_WAITING_REQUESTS: usize = 256;
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// While the topic is absent, or cannot be read.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const READ_TIMEOUT: Duration = Duration::from_secs(10);
const BATCH_BYTES: usize = 512 * 1024;

#[derive(Clone, Default)]
struct View {
    /// `None`: not yet read.
    listings: Option<Arc<SharedStates>>,
    has_topic: bool,
    cluster_id: Option<String>,
    fault: Option<Fault>,
}

struct Request {
    records: Vec<(String, Option<Vec<u8>>)>,
    done: oneshot::Sender<Result<(), Fault>>,
}

pub struct ConfigTopic {
    view: watch::Receiver<View>,
    requests: mpsc::Sender<Request>,
}

pub struct Changes(Option<watch::Receiver<View>>);

impl Changes {
    pub async fn next(&mut self) {
        if let Some(view) = &mut self.0
            && view.changed().await.is_ok()
        {
            return;
        }
        std::future::pending().await
    }
}

impl ConfigTopic {
    pub fn open(cluster: &kafka::Settings, topic: &str) -> ConfigTopic {
        let settings = kafka::Settings {
            delivery: Delivery::AtLeastOnce,
            checkpoint_topic: topic.to_owned(),
            ..cluster.clone()
        };
        let ((view, viewer), (asker, requests)) =
            (watch::channel(View::default()), mpsc::channel(MAX_WAITING_REQUESTS));
        tokio::spawn(ConfigTopicWriter { settings, view, requests, in_hand: None }.work());
        ConfigTopic { view: viewer, requests: asker }
    }

    pub fn changes(board: Option<&ConfigTopic>) -> Changes {
        Changes(board.map(|board| board.view.clone()))
    }

    /// `None`: they have not been read yet.
    pub fn listings(&self) -> Option<Arc<SharedStates>> {
        self.view.borrow().listings.clone()
    }

    pub fn has_topic(&self) -> bool {
        self.view.borrow().has_topic
    }

    pub fn cluster_id(&self) -> Option<String> {
        self.view.borrow().cluster_id.clone()
    }

    pub fn fault(&self) -> Option<Fault> {
        self.view.borrow().fault.clone()
    }

    /// With no notes, it only reads what other workers have written by now.
    pub async fn write(&self, name: &str, notes: &[Update]) -> Result<(), Fault> {
        let (records, (done, outcome)) =
            (notes.iter().flat_map(|note| note.records(name)).collect(), oneshot::channel());
        let busy =
            |_| Fault::new(Code::KafkaUnavailable, "too many changes are waiting for Kafka", "Try again.");
        self.requests.try_send(Request { records, done }).map_err(busy)?;
        outcome.await.map_err(|_| Fault::internal("the task that shares the connectors"))?
    }
}

struct ConfigTopicWriter {
    settings: kafka::Settings,
    view: watch::Sender<View>,
    requests: mpsc::Receiver<Request>,
    in_hand: Option<Request>,
}

impl ConfigTopicWriter {
    async fn work(mut self) {
        while !self.requests.is_closed() {
            let fault = match self.follow().await {
                Ok(()) => continue,
                Err(Failure::Fault(fault)) => fault.without_file(
                    "A worker that has brokers needs Read, Write and Create on the topic of its connectors.",
                ),
                Err(_) => Fault::new(
                    Code::KafkaSetup,
                    "Kafka refuses the change",
                    "Give the topic of the connectors the broker's default limits.",
                ),
            };
            self.view.send_if_modified(|view| {
                let is_new = view.fault.as_ref().is_none_or(|known| known.code != fault.code);
                if is_new {
                    tracing::warn!(
                        code = fault.code.name(),
                        "the topic {} cannot be used: {fault}",
                        quoted(&self.settings.checkpoint_topic)
                    );
                }
                // A login that may not read the topic has paused nothing there, and its files must run.
                view.listings =
                    view.listings.take().or((fault.class == Class::NeedsPerson).then(Arc::default));
                view.fault = Some(fault.clone());
                is_new
            });
            let until = Instant::now() + RETRY_INTERVAL;
            while self.take_request(until).await {
                self.answer(Err(fault.clone()));
            }
        }
    }

    /// Returns whether there is one in hand. One whose asker has given up is not carried out.
    async fn take_request(&mut self, until: Instant) -> bool {
        if self.in_hand.is_none() {
            let request = tokio::time::timeout_at(until.into(), self.requests.recv()).await;
            self.in_hand = request.ok().flatten().filter(|request| !request.done.is_closed());
        }
        self.in_hand.is_some()
    }

    fn answer(&mut self, outcome: Result<(), Fault>) {
        self.in_hand.take().map(|request| request.done.send(outcome));
    }

    fn show(&self, listings: &SharedStates, has_topic: bool) {
        self.view.send_if_modified(|view| {
            let is_new = view.listings.as_deref() != Some(listings)
                || view.has_topic != has_topic
                || view.fault.is_some();
            if is_new {
                *view = View {
                    listings: Some(Arc::new(listings.clone())),
                    has_topic,
                    cluster_id: view.cluster_id.take(),
                    fault: None,
                };
            }
            is_new
        });
    }

    async fn follow(&mut self) -> Result<(), Failure> {
        let (topic, mut listings) = (self.settings.checkpoint_topic.clone(), SharedStates::new());
        let measurer = Consumer::connect(&self.settings, Isolation::Uncommitted).await?;
        let cluster_id = measurer.cluster_id().await?;
        self.view.send_modify(|view| view.cluster_id = cluster_id);
        while measurer.partition_count(&topic).await?.is_none() {
            // A topic that has vanished must not stop the connectors, nor start the paused ones.
            let known = self.view.borrow().listings.clone().unwrap_or_default();
            self.show(&known, false);
            match &self.in_hand {
                Some(request) if !request.records.is_empty() => {
                    checkpoint_topic::create(
                        &Producer::connect(&self.settings, BATCH_BYTES).await?,
                        &self.settings,
                    )
                    .await?
                }
                Some(_) => self.answer(Ok(())),
                None if self.requests.is_closed() => return Ok(()),
                None => drop(self.take_request(Instant::now() + RETRY_INTERVAL).await),
            }
        }
        if let Some(policy) = checkpoint_topic::expiring_policy(&self.settings).await {
            let cause = format!(
                "the topic {} has cleanup.policy {}, so a connector can expire",
                quoted(&topic),
                quoted(&policy)
            );
            tracing::warn!("{}", Fault::new(Code::KafkaSetup, cause, "Set its cleanup.policy to compact."));
        }
        let (whole, mut producer) = (measurer.range(&topic, 0).await?, None);
        let reader = Consumer::connect(&self.settings, Isolation::Uncommitted).await?;
        let mut scan = reader.scan(vec![Range { end: i64::MAX, ..whole.clone() }]).await?;
        read(&mut scan, whole.end, &mut listings).await?;
        self.show(&listings, true);
        while !self.requests.is_closed() {
            let mut end = 0;
            if self.take_request(Instant::now() + POLL_INTERVAL).await {
                if let Some(Request { records, .. }) =
                    self.in_hand.as_ref().filter(|request| !request.records.is_empty())
                {
                    let mut writer = match producer.take() {
                        Some(writer) => writer,
                        None => Producer::connect(&self.settings, BATCH_BYTES).await?,
                    };
                    checkpoint_topic::send(&mut writer, &self.settings, records).await?;
                    writer.commit().await?;
                    producer = Some(writer);
                }
                end = measurer.range(&topic, 0).await?.end;
            }
            if read(&mut scan, end, &mut listings).await? {
                self.show(&listings, true);
            }
            self.answer(Ok(()));
        }
        Ok(())
    }
}

/// Reads what has arrived, and at least up to `end`. Returns whether there was anything.
async fn read(scan: &mut Scan, end: i64, listings: &mut SharedStates) -> Result<bool, Fault> {
    let (mut heard_at, mut has_read) = (Instant::now(), false);
    loop {
        let is_behind = scan.remaining().first().is_some_and(|rest| rest.start < end);
        match scan.poll(if is_behind { POLL_INTERVAL } else { Duration::ZERO }).await? {
            Some(record) => {
                shared_state::apply(
                    listings,
                    record.offset,
                    &record.key.unwrap_or_default(),
                    record.value.as_deref(),
                );
                (heard_at, has_read) = (Instant::now(), true);
            }
            None if !is_behind => return Ok(has_read),
            None if heard_at.elapsed() >= READ_TIMEOUT => {
                return Err(Fault::new(
                    Code::KafkaUnavailable,
                    "could not read the topic of the connectors to its end",
                    "Check the brokers.",
                ));
            }
            None => {}
        }
    }
}
