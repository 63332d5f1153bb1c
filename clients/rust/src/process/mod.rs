//! The whole way of a record: the gate, a lane for its entity, the inbox, the guard, the handler, and retries.

mod crew;
mod dispatch;
mod letters;
mod options;
mod steps;
mod tables;
#[cfg(test)]
mod tests;
mod window;

use std::fmt;
use std::sync::Arc;

use crew::Crew;
use dispatch::Dispatcher;
use futures_util::future::{Either, select};
use futures_util::stream::{FuturesUnordered, StreamExt as _};
use letters::Letters;
pub use options::{OnGap, Options};
use rdkafka::ClientConfig;
use steps::Parts;
use tables::Tables;
use tokio_postgres::{Client, Transaction};

use crate::Event;
use crate::gate::{Gate, Settings};
use crate::subscription::open_gate;

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Its workers run concurrently on the task that awaits it, so a handler that computes at length should spawn.
pub struct Processor {
    config: ClientConfig,
    topics: Vec<String>,
    options: Options,
    settings: Settings,
    crew: Arc<Crew>,
}

/// Ends a processor's run, once the handlers that are running have returned.
#[derive(Clone)]
pub struct Stopper(Arc<Crew>);

/// Why a processor has stopped or did not start. The record that it names has not been committed.
pub struct Stopped {
    why: String,
    source: Option<BoxError>,
}

/// If the run is cancelled, its thread still commits what was done, and leaves the group.
struct Desertion<'a>(&'a Crew);

impl Processor {
    /// `config` is the baseline's, and the environment says which version this is.
    pub fn new(config: &ClientConfig, topics: &[&str], options: Options) -> Processor {
        Processor::with_settings(config, topics, options, Settings::from_env())
    }

    pub fn with_settings(
        config: &ClientConfig,
        topics: &[&str],
        options: Options,
        settings: Settings,
    ) -> Processor {
        let (topics, crew) =
            (topics.iter().map(|topic| topic.to_string()).collect(), Arc::new(Crew::new(&options)));
        Processor { config: config.clone(), topics, options, settings, crew }
    }

    pub fn stopper(&self) -> Stopper {
        Stopper(self.crew.clone())
    }

    /// Without a database. It returns after a stop, or at the end of its sandbox.
    pub async fn run(self, handler: impl AsyncFn(&Event) -> Result<(), BoxError>) -> Result<(), Stopped> {
        if self.options.needs_tables() {
            return Err(Stopped::new("the inbox, the guard and dead letters need a database. Use run_in."));
        }
        let (parts, gate, config) = self.open().await?;
        self.drive(gate, config, || parts.work(&handler)).await
    }

    /// As [`Processor::run`], with each event in a transaction. Each worker keeps one connection.
    pub async fn run_in(
        self,
        connect: impl AsyncFn() -> Result<Client, BoxError>,
        handler: impl AsyncFn(&Event, &Transaction<'_>) -> Result<(), BoxError>,
    ) -> Result<(), Stopped> {
        let (parts, gate, config) = self.open().await?;
        parts.check(connect().await).await?;
        self.drive(gate, config, || parts.work_in(&connect, &handler)).await
    }

    async fn open(&self) -> Result<(Parts, Gate, ClientConfig), Stopped> {
        self.options.check(&self.topics).map_err(Stopped::new)?;
        let (gate, config) = open_gate(&self.config, self.settings.clone()).await.map_err(Stopped::new)?;
        let (topic, theirs) = (self.options.dead_letter_topic.clone(), config.clone());
        let letters = tokio::task::spawn_blocking(move || {
            topic.map(|topic| Letters::open(&theirs, &topic)).transpose()
        });
        let parts = Parts {
            options: self.options.clone(),
            service: gate.baseline_group().to_owned(),
            sandbox: gate.sandbox().map(str::to_owned),
            crew: self.crew.clone(),
            tables: self
                .options
                .needs_tables()
                .then(|| Tables::new(gate.baseline_group(), gate.sandbox(), &self.options)),
            letters: letters.await.map_err(Stopped::new)??,
        };
        Ok((parts, gate, config))
    }

    async fn drive<F: Future<Output = ()>>(
        self,
        gate: Gate,
        config: ClientConfig,
        worker: impl Fn() -> F,
    ) -> Result<(), Stopped> {
        let Processor { topics, options, crew, .. } = self;
        let (_desertion, theirs) = (Desertion(&crew), crew.clone());
        let workers =
            std::iter::repeat_with(worker).take(options.workers).collect::<FuturesUnordered<_>>().count();
        let dispatcher =
            tokio::task::spawn_blocking(move || Dispatcher::run(&config, &topics, gate, theirs, options));
        let ended = match select(dispatcher, workers).await {
            Either::Left((ended, _)) => ended,
            Either::Right((_, dispatcher)) => dispatcher.await,
        };
        crew.outcome()?;
        ended
            .map_err(Stopped::new)?
            .map_err(|error| Stopped { why: "Kafka cannot be read".into(), source: Some(error) })
    }
}

impl Stopper {
    pub fn stop(&self) {
        self.0.stop();
    }
}

impl Drop for Desertion<'_> {
    fn drop(&mut self) {
        self.0.desert();
    }
}

impl Stopped {
    fn new(why: impl fmt::Display) -> Stopped {
        Stopped { why: why.to_string(), source: None }
    }
}

impl fmt::Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.why)
    }
}

/// Readable, since this is what a failed `main` prints.
impl fmt::Debug for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.why)?;
        self.source.iter().try_for_each(|source| write!(f, " ({source})"))
    }
}

impl std::error::Error for Stopped {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_ref().map(|source| &**source as _)
    }
}
