//! One run of one connector: from the first connection to a stop or a fault.
//!
//! A run is a reader task and a publisher, joined by a queue that is bounded in bytes, with a watch
//! beside them. Whichever fails first ends all three. Nothing is mended in place: the next run starts
//! from the beginning, so there is one way to recover, and every test goes through it.

mod backfill;
mod crash;
mod decoder;
mod first;
mod publisher;
mod queue;
mod reader;
mod start;
mod status;
mod store;
mod survey;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

pub use backfill::selection;
pub use crash::step;
pub use first::check_old_rows;
pub use status::{SharedStatus, State, Status};
pub use store::{Durable, Store, peek};
pub use survey::Survey;

use crate::capture::{BadRow, Outbox, Routing};
use crate::event::{Code, Fault, Lsn, Position};
use crate::kafka::{self, Failure};
use crate::postgres;

/// How long a stop waits for Postgres to take the last position.
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(2);

/// A connector file, read and checked.
#[derive(Clone, Debug)]
pub struct Connector {
    pub name: String,
    /// Where it came from, for messages.
    pub file: String,
    pub postgres: postgres::Settings,
    pub kafka: kafka::Settings,
    pub checkpoints: CheckpointPlace,
    pub outboxes: Vec<Outbox>,
    pub routing: Routing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CheckpointPlace {
    Kafka,
    Postgres,
}

impl Connector {
    /// A larger row is not read into memory. As text, bytea takes twice its size.
    fn max_row_bytes(&self) -> usize {
        (2 * self.kafka.max_event_bytes() + (1 << 20)).max(32 << 20)
    }

    /// The fault that `failure` amounts to, if it is taken as final.
    pub fn explain(&self, failure: Failure) -> Fault {
        match failure {
            Failure::Fault(fault) => fault,
            Failure::Event { outbox, id, position, why, fix } => {
                let Outbox { schema, table, .. } = &self.outboxes[outbox];
                BadRow(why).fault(&format!("{schema}.{table}"), id.as_deref(), position, fix)
            }
            Failure::Batch { .. } => Fault::new(
                Code::KafkaUnavailable,
                "Kafka refused a batch as too large",
                "Lower \"batch.size\" in [kafka.properties].",
            ),
        }
    }
}

/// A connector's runs, one after another, and what each leaves to the next.
pub struct Runner {
    connector: Arc<Connector>,
    status: SharedStatus,
    stop: CancellationToken,
    until_caught_up: bool,
    /// Falls when a topic takes less.
    batch_bytes: usize,
    /// The event that the last run could not get past. The next one commits what lies before it.
    barrier: Option<Position>,
    /// Doubles while Postgres keeps falling silent, since decoding one huge transaction can do that.
    patience: u32,
}

/// How a run ends well.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Stopped,
    CaughtUp,
}

impl Runner {
    pub fn new(
        connector: Arc<Connector>,
        status: SharedStatus,
        stop: CancellationToken,
        until_caught_up: bool,
    ) -> Runner {
        let batch_bytes = connector.kafka.batch_bytes();
        Runner { connector, status, stop, until_caught_up, batch_bytes, barrier: None, patience: 1 }
    }

    pub async fn run(&mut self) -> Result<End, Fault> {
        loop {
            let fault = match self.attempt().await {
                Ok(end) => return Ok(end),
                Err(Failure::Batch { retry_bytes }) => {
                    tracing::warn!(
                        "Kafka refused a batch. Going on with batches of at most {retry_bytes} bytes."
                    );
                    self.batch_bytes = retry_bytes;
                    continue;
                }
                Err(failure) => self.connector.explain(failure),
            };
            if fault.position.is_none()
                || std::mem::replace(&mut self.barrier, fault.position) == fault.position
            {
                return Err(fault.for_file(&self.connector.file));
            }
        }
    }

    async fn attempt(&mut self) -> Result<End, Failure> {
        let started = tokio::select! {
            started = start::start(self) => started?,
            () = self.stop.cancelled() => return Ok(End::Stopped),
        };
        let Some(start::Started { mut stream, reporter, store, durable, tables, slot_lsn, goal, dialer }) =
            started
        else {
            return Ok(End::CaughtUp);
        };
        stream.silence_limit *= self.patience;
        let (connector, checkpoint, (queue, receiver)) =
            (self.connector.clone(), durable.as_ref().clone(), queue::channel());
        let decoder = decoder::Decoder::new(connector.clone(), tables, &checkpoint, slot_lsn);
        let watch = watch::Watch::new(self, dialer.clone(), &checkpoint);
        let reader = reader::Reader { connector, checkpoint, decoder, queue, stop: self.stop.clone() };
        let reader = AbortOnDropHandle::new(tokio::spawn(reader.run(stream, dialer).in_current_span()));
        let mut publisher = publisher::Publisher::new(self, store, durable, goal, &reporter);
        let outcome = tokio::select! {
            biased;
            outcome = publisher.run(receiver) => outcome,
            fault = reporter.failure() => Err(fault.into()),
            fault = watch.run() => Err(fault.into()),
        };
        let has_confirmed = publisher.has_confirmed();
        self.barrier = publisher.barrier();
        drop(publisher);
        if outcome.is_ok() {
            reporter.close();
            let _ = tokio::time::timeout(GOODBYE_TIMEOUT, reader).await;
        }
        if matches!(outcome, Ok(End::CaughtUp)) {
            watch.conclude().await?;
        }
        self.patience = match &outcome {
            _ if has_confirmed => 1,
            Err(Failure::Fault(fault)) if postgres::Stream::is_silence(fault) => (self.patience * 2).min(64),
            _ => self.patience,
        };
        outcome
    }

    /// With `--until-caught-up`, the position to reach.
    async fn goal(&self, session: &postgres::Session) -> Result<Option<Lsn>, Fault> {
        Ok(if self.until_caught_up { Some(postgres::Server::mark_now(session).await?) } else { None })
    }
}
