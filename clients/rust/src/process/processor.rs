//! Starts a processor's dispatcher and workers, and waits for them to end.

use std::sync::Arc;

use futures_util::future::{Either, select};
use futures_util::stream::{FuturesUnordered, StreamExt as _};
use rdkafka::ClientConfig;
use tokio_postgres::{Client, Transaction};

use super::dead_letters::DeadLetterProducer;
use super::dispatcher::Dispatcher;
use super::error::{BoxError, Stopped};
use super::inbox_store::InboxStore;
use super::options::Options;
use super::parked_report::ParkedReporter;
use super::work_queue::WorkQueue;
use super::worker::WorkerContext;
use crate::event::Event;
use crate::gate::{Gate, Settings};
use crate::span::ConsumerTracer;
use crate::subscription::open_gate;

/// A consumer that handles each entity's events in order, and retries those that fail. An entity is one Kafka
/// key on one topic. [`Options`] enables the inbox, the sequence guard, parallel workers and dead letters.
///
/// All workers run concurrently on the task that awaits the processor. A handler that computes for long
/// should move that work to another task.
pub struct Processor {
    config: ClientConfig,
    topics: Vec<String>,
    options: Options,
    settings: Settings,
    work_queue: Arc<WorkQueue>,
}

/// A handle that stops a [`Processor`] from any task or thread.
#[derive(Clone)]
pub struct Stopper(Arc<WorkQueue>);

/// Tells the queue that the workers are gone when a run ends or is cancelled. The dispatcher's thread then commits
/// the finished work and leaves the group, without waiting for handlers that will never return.
struct WorkersGuard<'a>(&'a WorkQueue);

impl Processor {
    /// Creates a processor, which connects only when you run it. Pass the baseline's `config` in every
    /// version. The environment variables of [`Settings::from_env`] select the version.
    pub fn new(config: &ClientConfig, topics: &[&str], options: Options) -> Processor {
        Processor::with_settings(config, topics, options, Settings::from_env())
    }

    /// Like [`Processor::new`], but takes the version from `settings` and not from the environment.
    pub fn with_settings(
        config: &ClientConfig,
        topics: &[&str],
        options: Options,
        settings: Settings,
    ) -> Processor {
        let topics = topics.iter().map(|topic| topic.to_string()).collect();
        let work_queue = Arc::new(WorkQueue::new(&options));
        Processor { config: config.clone(), topics, options, settings, work_queue }
    }

    /// Returns a handle that stops this processor. Get it before you run the processor.
    pub fn stopper(&self) -> Stopper {
        Stopper(self.work_queue.clone())
    }

    /// Calls `handler` for each event, without a database. The inbox, the guard and dead letters must be off.
    ///
    /// An error or a panic in the handler counts as a failed attempt. Returns `Ok` after [`Stopper::stop`],
    /// or when this sandbox has ended.
    pub async fn run(self, handler: impl AsyncFn(&Event) -> Result<(), BoxError>) -> Result<(), Stopped> {
        if self.options.needs_database() {
            return Err(Stopped::new("the inbox, the guard and dead letters need a database. Use run_in."));
        }
        let (context, gate, config) = self.open().await?;
        self.run_workers(gate, config, || context.work(&handler)).await
    }

    /// Like [`Processor::run`], but handles each event in a database transaction.
    ///
    /// The processor commits the transaction if the handler returns `Ok`, and rolls it back otherwise. Each
    /// worker calls `connect` for its own connection, and again if that connection closes.
    ///
    /// The transaction already has the event's baggage and trace, so every outbox event that the handler writes
    /// carries them. Setting them is a query, so the handler cannot use `SET TRANSACTION ISOLATION LEVEL`. Set
    /// `default_transaction_isolation` in `connect` instead.
    pub async fn run_in(
        self,
        connect: impl AsyncFn() -> Result<Client, BoxError>,
        handler: impl AsyncFn(&Event, &Transaction<'_>) -> Result<(), BoxError>,
    ) -> Result<(), Stopped> {
        let (context, gate, config) = self.open().await?;
        context.check_database(connect().await).await?;
        self.run_workers(gate, config, || context.work_in(&connect, &handler)).await
    }

    async fn open(&self) -> Result<(WorkerContext, Gate, ClientConfig), Stopped> {
        self.options.validate(&self.topics).map_err(Stopped::new)?;
        let (gate, config) = open_gate(&self.config, self.settings.clone()).await.map_err(Stopped::new)?;
        let dead_letters = match self.options.dead_letter_topic.clone() {
            Some(topic) => {
                // The producer has no gate, so it keeps the application's own client id.
                let config = self.config.clone();
                let opening = tokio::task::spawn_blocking(move || DeadLetterProducer::open(&config, &topic));
                Some(opening.await.map_err(Stopped::new)??)
            }
            None => None,
        };
        let new_store = || InboxStore::new(gate.baseline_group(), gate.sandbox(), &self.options);
        let context = WorkerContext {
            options: self.options.clone(),
            service: gate.baseline_group().to_owned(),
            sandbox: gate.sandbox().map(str::to_owned),
            work_queue: self.work_queue.clone(),
            store: self.options.needs_database().then(new_store),
            dead_letters,
            reporter: ParkedReporter::new(&gate, &self.settings)?,
            tracer: ConsumerTracer::new(gate.group()),
        };
        Ok((context, gate, config))
    }

    /// Runs the workers on this task and the dispatcher on a blocking thread, until the dispatcher ends.
    async fn run_workers<F: Future<Output = ()>>(
        self,
        gate: Gate,
        config: ClientConfig,
        worker: impl Fn() -> F,
    ) -> Result<(), Stopped> {
        let Processor { topics, options, work_queue, .. } = self;
        let _workers_guard = WorkersGuard(&work_queue);
        let workers: FuturesUnordered<F> = std::iter::repeat_with(worker).take(options.workers).collect();
        let all_workers_ended = workers.count();
        let dispatcher_queue = work_queue.clone();
        let dispatcher = tokio::task::spawn_blocking(move || {
            Dispatcher::run(&config, &topics, gate, dispatcher_queue, options)
        });
        let joined = match select(dispatcher, all_workers_ended).await {
            Either::Left((joined, _)) => joined,
            Either::Right((_, dispatcher)) => dispatcher.await,
        };
        if let Some(failure) = work_queue.take_failure() {
            return Err(failure);
        }
        let dispatched = joined.map_err(Stopped::new)?;
        dispatched.map_err(|error| Stopped::with_source("Kafka cannot be read", error))
    }
}

impl Stopper {
    /// Asks the processor to stop, and returns at once. The processor waits up to 30 s for running handlers,
    /// commits its offsets and leaves the group.
    pub fn stop(&self) {
        self.0.stop();
    }
}

impl Drop for WorkersGuard<'_> {
    fn drop(&mut self) {
        self.0.mark_workers_gone();
    }
}
