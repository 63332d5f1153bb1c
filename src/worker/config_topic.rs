//! The compacted topic through which workers share their connectors.
//!
//! One background task reads the topic and writes to it. A write returns only after the task has read it back,
//! so a worker's API always shows the worker's own changes. The first write creates the topic.

use std::sync::Arc;
use std::time::{Duration, Instant};

use outfall_core::fault::{Class, Code, Fault};
use outfall_core::text::quoted;
use tokio::sync::{mpsc, oneshot, watch};

use super::fleet::announcement::{self, Announcements};
use super::shared_state::{self, SharedStates, StoredRecord, Update};
use crate::kafka::{self, Consumer, Delivery, Failure, Isolation, Producer, Range, Scan, checkpoint_topic};

const MAX_WAITING_REQUESTS: usize = 256;
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How often the task tries again while the topic does not exist or cannot be read.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long a read that has not reached the end of the topic waits for its next record.
const READ_TIMEOUT: Duration = Duration::from_secs(10);
const BATCH_BYTES: usize = 512 * 1024;
const PERMISSIONS: &str =
    "A worker that has brokers needs Read, Write and Create on the topic of its connectors.";

/// What the background task last learned from Kafka.
#[derive(Clone, Default)]
struct View {
    /// `None` until the topic has been read.
    states: Option<Arc<SharedStates>>,
    /// These change often, so a change wakes no subscriber.
    announcements: Arc<Announcements>,
    has_topic: bool,
    cluster_id: Option<String>,
    fault: Option<Fault>,
}

/// What the topic's records add up to.
#[derive(Default)]
struct Contents {
    states: SharedStates,
    announcements: Announcements,
}

struct Request {
    /// The records to write. With none, the request only reads the topic to its end.
    records: Vec<StoredRecord>,
    reply: oneshot::Sender<Result<(), Fault>>,
}

/// A handle to the background task, which ends when the handle is dropped.
pub struct ConfigTopic {
    view: watch::Receiver<View>,
    requests: mpsc::Sender<Request>,
}

/// A subscription to changes of the config topic.
pub struct Changes(Option<watch::Receiver<View>>);

impl Changes {
    /// Waits for the next change. Without a config topic, this waits forever.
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
    /// Starts the background task, and returns without waiting for Kafka.
    pub fn open(cluster: &kafka::Settings, topic: &str) -> ConfigTopic {
        // Like a checkpoint topic, this topic is compacted and has one partition. So the code for checkpoint topics
        // creates and writes it.
        let settings = kafka::Settings {
            delivery: Delivery::AtLeastOnce,
            checkpoint_topic: topic.to_owned(),
            ..cluster.clone()
        };
        let (view_sender, view_receiver) = watch::channel(View::default());
        let (request_sender, request_receiver) = mpsc::channel(MAX_WAITING_REQUESTS);
        let task =
            TopicTask { settings, view: view_sender, requests: request_receiver, current_request: None };
        tokio::spawn(task.run());
        ConfigTopic { view: view_receiver, requests: request_sender }
    }

    pub fn changes(config_topic: Option<&ConfigTopic>) -> Changes {
        Changes(config_topic.map(|config_topic| config_topic.view.clone()))
    }

    /// The shared state of each connector, or `None` if the topic has not been read yet.
    pub fn shared_states(&self) -> Option<Arc<SharedStates>> {
        self.view.borrow().states.clone()
    }

    pub(super) fn announcements(&self) -> Arc<Announcements> {
        self.view.borrow().announcements.clone()
    }

    /// Whether the topic is known to exist.
    pub fn has_topic(&self) -> bool {
        self.view.borrow().has_topic
    }

    pub fn cluster_id(&self) -> Option<String> {
        self.view.borrow().cluster_id.clone()
    }

    /// Why the topic cannot be used at the moment, if it cannot.
    pub fn fault(&self) -> Option<Fault> {
        self.view.borrow().fault.clone()
    }

    /// Writes updates for the connector `name`, and then reads the topic to its end. With no updates, this only
    /// catches up with what other workers have written.
    pub async fn write(&self, name: &str, updates: &[Update]) -> Result<(), Fault> {
        self.write_records(updates.iter().flat_map(|update| update.records(name)).collect()).await
    }

    pub(super) async fn write_records(&self, records: Vec<StoredRecord>) -> Result<(), Fault> {
        let (reply, outcome) = oneshot::channel();
        if self.requests.try_send(Request { records, reply }).is_err() {
            return Err(Fault::new(
                Code::KafkaUnavailable,
                "too many changes are waiting for Kafka",
                "Try again.",
            ));
        }
        outcome.await.map_err(|_| Fault::internal("the task that shares the connectors"))?
    }
}

/// The background task that reads and writes the topic.
struct TopicTask {
    settings: kafka::Settings,
    view: watch::Sender<View>,
    requests: mpsc::Receiver<Request>,
    /// The request that has been taken from the queue, and not yet answered.
    current_request: Option<Request>,
}

impl TopicTask {
    async fn run(mut self) {
        while !self.requests.is_closed() {
            let fault = match self.follow().await {
                Ok(()) => continue,
                Err(Failure::Fault(fault)) => fault.without_file(PERMISSIONS),
                Err(_) => Fault::new(
                    Code::KafkaSetup,
                    "Kafka refuses the change",
                    "Give the topic of the connectors the broker's default limits.",
                ),
            };
            self.publish_fault(&fault);
            let retry_at = Instant::now() + RETRY_INTERVAL;
            while self.take_request(retry_at).await {
                self.answer(Err(fault.clone()));
            }
        }
    }

    /// Connects, reads the whole topic, and then serves requests and follows the topic until there is a fault or
    /// the handle is dropped.
    async fn follow(&mut self) -> Result<(), Failure> {
        let topic = self.settings.checkpoint_topic.clone();
        let metadata_client = Consumer::connect(&self.settings, Isolation::Uncommitted).await?;
        let cluster_id = metadata_client.cluster_id().await?;
        self.view.send_modify(|view| view.cluster_id = cluster_id);
        while metadata_client.partition_count(&topic).await?.is_none() {
            // Keep the last known states. If the topic was deleted, that must neither stop the running connectors
            // nor start the paused ones.
            let last_known = self.view.borrow().states.clone().unwrap_or_default();
            self.publish_states(&last_known, false);
            match &self.current_request {
                Some(request) if !request.records.is_empty() => {
                    let producer = Producer::connect(&self.settings, BATCH_BYTES).await?;
                    checkpoint_topic::create(&producer, &self.settings).await?;
                }
                Some(_) => self.answer(Ok(())),
                None if self.requests.is_closed() => return Ok(()),
                None => {
                    self.take_request(Instant::now() + RETRY_INTERVAL).await;
                }
            }
        }
        warn_if_records_expire(&self.settings).await;

        let range = metadata_client.range(&topic, 0).await?;
        let mut idle_producer = None;
        let reader = Consumer::connect(&self.settings, Isolation::Uncommitted).await?;
        let mut scan = reader.scan(vec![Range { end: i64::MAX, ..range.clone() }]).await?;
        let mut contents = Contents::default();
        read_records(&mut scan, range.end, &mut contents).await?;
        self.publish(&contents);
        while !self.requests.is_closed() {
            let mut required_end = 0;
            if self.take_request(Instant::now() + POLL_INTERVAL).await {
                self.write_current_request(&mut idle_producer).await?;
                required_end = metadata_client.range(&topic, 0).await?.end;
            }
            if read_records(&mut scan, required_end, &mut contents).await? {
                self.publish(&contents);
            }
            self.answer(Ok(()));
        }
        Ok(())
    }

    /// Writes the request's records, if it has any. The first write connects the producer, and later ones reuse it.
    async fn write_current_request(&self, idle_producer: &mut Option<Producer>) -> Result<(), Failure> {
        let Some(request) = self.current_request.as_ref().filter(|request| !request.records.is_empty())
        else {
            return Ok(());
        };
        let mut producer = match idle_producer.take() {
            Some(producer) => producer,
            None => Producer::connect(&self.settings, BATCH_BYTES).await?,
        };
        checkpoint_topic::send(&mut producer, &self.settings, &request.records).await?;
        producer.commit().await?;
        *idle_producer = Some(producer);
        Ok(())
    }

    /// Waits until `deadline` for a request, unless there is a current one. Returns whether there is one now.
    /// A request whose caller has stopped waiting is dropped.
    async fn take_request(&mut self, deadline: Instant) -> bool {
        if self.current_request.is_none() {
            let request = tokio::time::timeout_at(deadline.into(), self.requests.recv()).await;
            self.current_request = request.ok().flatten().filter(|request| !request.reply.is_closed());
        }
        self.current_request.is_some()
    }

    /// Answers the current request, if there is one.
    fn answer(&mut self, outcome: Result<(), Fault>) {
        if let Some(request) = self.current_request.take() {
            let _ = request.reply.send(outcome);
        }
    }

    fn publish(&self, contents: &Contents) {
        self.view.send_if_modified(|view| {
            view.announcements = Arc::new(contents.announcements.clone());
            false
        });
        self.publish_states(&contents.states, true);
    }

    /// Updates the view and clears its fault. Subscribers are woken only if that changes something.
    fn publish_states(&self, states: &SharedStates, has_topic: bool) {
        self.view.send_if_modified(|view| {
            let has_changed =
                view.states.as_deref() != Some(states) || view.has_topic != has_topic || view.fault.is_some();
            if has_changed {
                view.states = Some(Arc::new(states.clone()));
                view.has_topic = has_topic;
                view.fault = None;
            }
            has_changed
        });
    }

    /// Stores a fault in the view. It is logged, and subscribers are woken, only if its code is new.
    fn publish_fault(&self, fault: &Fault) {
        self.view.send_if_modified(|view| {
            let is_new = view.fault.as_ref().is_none_or(|previous| previous.code != fault.code);
            if is_new {
                let topic = quoted(&self.settings.checkpoint_topic);
                tracing::warn!(code = fault.code.name(), "the topic {topic} cannot be used: {fault}");
            }
            // A worker that may not read the topic must still run its files, so the topic counts as empty. Its
            // credentials cannot have been used to pause a connector there.
            if view.states.is_none() && fault.class == Class::NeedsPerson {
                view.states = Some(Arc::default());
            }
            view.fault = Some(fault.clone());
            is_new
        });
    }
}

async fn warn_if_records_expire(settings: &kafka::Settings) {
    if let Some(policy) = checkpoint_topic::expiring_policy(settings).await {
        let cause = format!(
            "the topic {} has cleanup.policy {}, so a connector can expire",
            quoted(&settings.checkpoint_topic),
            quoted(&policy)
        );
        tracing::warn!("{}", Fault::new(Code::KafkaSetup, cause, "Set its cleanup.policy to compact."));
    }
}

/// Applies the records that have arrived, and waits for all those before `required_end`. Returns whether there
/// were any.
async fn read_records(scan: &mut Scan, required_end: i64, contents: &mut Contents) -> Result<bool, Fault> {
    let mut last_record_at = Instant::now();
    let mut has_read = false;
    loop {
        let is_behind = scan.remaining().first().is_some_and(|remaining| remaining.start < required_end);
        match scan.poll(if is_behind { POLL_INTERVAL } else { Duration::ZERO }).await? {
            Some(record) => {
                let key = record.key.unwrap_or_default();
                let value = record.value.as_deref();
                if !announcement::apply(&mut contents.announcements, &key, value) {
                    shared_state::apply(&mut contents.states, record.offset, &key, value);
                }
                last_record_at = Instant::now();
                has_read = true;
            }
            None if !is_behind => return Ok(has_read),
            None if last_record_at.elapsed() >= READ_TIMEOUT => {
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
