//! What a worker does with a task. Each step is one transaction, and a task moves on only once that commits.
//!
//! A failure counts against an event only if its handler was reached, so an outage makes no dead letters.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt as _;
use opentelemetry::context::FutureExt as _;
use tokio_postgres::{Client, Transaction};

use super::crew::{Crew, GRACE, Kind, Task};
use super::letters::{Letters, cause_of, headers_for};
use super::tables::{Admission, Due, Tables};
use super::{BoxError, OnGap, Options, Stopped};
use crate::{Event, baggage};

/// Classes of SQLSTATE that no retry mends.
const LASTING: [&str; 9] = ["0A", "22", "23", "28", "3D", "3F", "42", "54", "P0"];

/// What the workers share.
pub struct Parts {
    pub options: Options,
    pub service: String,
    pub sandbox: Option<String>,
    pub crew: Arc<Crew>,
    pub tables: Option<Tables>,
    pub letters: Option<Letters>,
}

/// A step's outcome: the entity, if it may have parked events that can run.
type Outcome = Result<Option<i64>, Failure>;

enum Failure {
    /// In the handler, or in the commit of its work.
    Handler(BoxError),
    Other(BoxError),
}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Failure {
        Failure::Other(error.into())
    }
}

impl Parts {
    /// One worker, without a database.
    pub async fn work(&self, handler: &impl AsyncFn(&Event) -> Result<(), BoxError>) {
        while let Some(mut job) = self.crew.take().await {
            let outcome = call(&job.task.event, handler(&job.task.event)).await.map(|()| None);
            let pause = self.conclude(&mut job.task, outcome);
            self.crew.give_back(job, pause);
        }
    }

    /// One worker, with its connection.
    pub async fn work_in(
        &self,
        connect: &impl AsyncFn() -> Result<Client, BoxError>,
        handler: &impl AsyncFn(&Event, &Transaction<'_>) -> Result<(), BoxError>,
    ) {
        let mut kept: Option<Client> = None;
        while let Some(mut job) = self.crew.take().await {
            let client = match kept.take().filter(|client| !client.is_closed()) {
                Some(client) => Ok(client),
                None => connect().await,
            };
            let outcome = match client {
                Ok(client) => self.step(kept.insert(client), &mut job.task, handler).await,
                Err(error) => Err(Failure::Other(error)),
            };
            let pause = self.conclude(&mut job.task, outcome);
            self.crew.give_back(job, pause);
        }
    }

    /// Whether the database can be used.
    pub async fn check(&self, client: Result<Client, BoxError>) -> Result<(), Stopped> {
        let sweep = async {
            let mut client = client?;
            if let Some(tables) = &self.tables {
                tables.sweep(&client.transaction().await?, &[], &[]).await?;
            }
            Ok(())
        };
        sweep.await.map_err(|error: BoxError| refusal(&error))
    }

    /// Returns the pause before the task's next step, or `None` at its end.
    fn conclude(&self, task: &mut Task, outcome: Outcome) -> Option<Duration> {
        let failure = match outcome {
            Ok(entity) => {
                (task.kind, task.failures, task.outages) = (Kind::Take(entity?), 0, 0);
                return Some(Duration::ZERO);
            }
            Err(Failure::Handler(error)) => {
                (task.failures, task.cause) = (task.failures + 1, cause_of(&describe(&error)));
                tracing::warn!(
                    "attempt {} of {} at {:?} failed",
                    task.failures,
                    self.options.attempts,
                    task.event
                );
                if task.failures < self.options.attempts {
                    return Some(self.options.pause_after(task.failures));
                } else if self.letters.is_some() {
                    return Some(Duration::ZERO);
                }
                let why = format!(
                    "the handler has given up on {:?}. Mend it, or set a dead-letter topic.",
                    task.event
                );
                Stopped { why, source: Some(error) }
            }
            Err(Failure::Other(error)) => match error.downcast::<Stopped>() {
                Ok(stopped) => *stopped,
                Err(error) if is_in(&error, &LASTING) => refusal(&error),
                Err(error) => {
                    task.outages += 1;
                    self.crew.disturb();
                    tracing::warn!("retrying after: {}", summary(&error));
                    return Some(Duration::from_millis((50 << task.outages.min(10)).min(5000)));
                }
            },
        };
        self.crew.fail(failure);
        Some(GRACE)
    }

    async fn step(
        &self,
        client: &mut Client,
        task: &mut Task,
        handler: &impl AsyncFn(&Event, &Transaction<'_>) -> Result<(), BoxError>,
    ) -> Outcome {
        let transaction = client.transaction().await?;
        let (is_handled, entity) = match &self.tables {
            Some(tables) => self.decide(tables, &transaction, task).await?,
            None => (true, None),
        };
        if !is_handled {
            transaction.commit().await?;
            return Ok(entity);
        }
        call(&task.event, handler(&task.event, &transaction)).await?;
        let commit = async {
            // If the handler has swallowed an error, Postgres would answer COMMIT with a rollback, and no error.
            transaction.batch_execute("SELECT").await?;
            transaction.commit().await
        };
        commit.await.map(|()| entity).map_err(|error| Failure::Handler(error.into()))
    }

    /// Whether to handle the task's event, and the entity to go on with.
    async fn decide(
        &self,
        tables: &Tables,
        transaction: &Transaction<'_>,
        task: &mut Task,
    ) -> Result<(bool, Option<i64>), Failure> {
        match task.kind {
            Kind::Sweep => self.sweep(tables, transaction).await?,
            _ if task.failures >= self.options.attempts => self.bury(tables, transaction, task).await?,
            Kind::Handle | Kind::Pass => {
                let intent = if task.kind == Kind::Pass { "pass" } else { "handle" };
                let Admission { verdict, entity, .. } =
                    tables.admit(transaction, intent, &task.event).await?;
                if verdict == "aside" {
                    tracing::warn!(
                        "{:?} is kept aside, since its number is wrong. See `outfall inbox list`.",
                        task.event
                    );
                }
                return Ok((verdict == "handle", entity.filter(|_| verdict == "ready")));
            }
            Kind::Take(entity) => {
                if let Some((number, event)) = tables.take(transaction, entity).await? {
                    task.failures = if task.number == Some(number) { task.failures } else { 0 };
                    (task.number, task.event) = (Some(number), event);
                    return Ok((true, Some(entity)));
                }
            }
        }
        Ok((false, None))
    }

    async fn bury(&self, tables: &Tables, transaction: &Transaction<'_>, task: &Task) -> Result<(), Failure> {
        let parked = match task.kind {
            Kind::Take(entity) => {
                Admission { entity: Some(entity), number: task.number, ..Admission::default() }
            }
            _ => tables.admit(transaction, "park", &task.event).await?,
        };
        if let Some(letters) = &self.letters
            && tables.bury(transaction, &parked, &task.cause).await?
        {
            let headers =
                headers_for(&task.event, &self.service, self.sandbox.as_deref(), task.failures, &task.cause);
            letters.send(&task.event, headers).await.map_err(Failure::Other)?;
            tracing::error!(
                "{:?} is a dead letter, and holds its entity. See `outfall inbox list`.",
                task.event
            );
        }
        Ok(())
    }

    async fn sweep(&self, tables: &Tables, transaction: &Transaction<'_>) -> Result<(), Failure> {
        let [places, settled] = [Duration::ZERO, self.options.gap_timeout].map(|age| self.crew.places(age));
        for Due { entity, place, name, complaint } in tables.sweep(transaction, &places, &settled).await? {
            match complaint {
                None => self.crew.add_chore(place.clone(), (place.0, name), Kind::Take(entity)),
                Some(why) if self.options.on_gap == OnGap::Fail => {
                    return Err(Failure::Other(Stopped::new(why).into()));
                }
                Some(why) => tracing::warn!("{why}"),
            }
        }
        Ok(())
    }
}

/// With the event's baggage active. A panic is a failure like any other.
async fn call(event: &Event, work: impl Future<Output = Result<(), BoxError>>) -> Result<(), Failure> {
    let members = event.members();
    let context =
        if members.0.is_empty() { opentelemetry::Context::current() } else { baggage::context_of(&members) };
    let outcome = AssertUnwindSafe(work.with_context(context)).catch_unwind().await;
    let panicked = |panic: Box<dyn std::any::Any + Send>| {
        let text =
            panic.downcast_ref::<String>().map(|text| &**text).or(panic.downcast_ref::<&str>().copied());
        Err(format!("the handler panicked: {}", text.unwrap_or_default()).into())
    };
    outcome.unwrap_or_else(panicked).map_err(Failure::Handler)
}

/// With its sources.
fn describe(error: &BoxError) -> String {
    let chain = std::iter::successors(Some(&**error as &dyn std::error::Error), |error| error.source());
    chain.take(8).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// Without the server's detail, which may quote a row.
fn summary(error: &BoxError) -> String {
    describe(error).lines().next().unwrap_or_default().trim_end_matches('.').to_owned()
}

fn is_in(error: &BoxError, classes: &[&str]) -> bool {
    let state = error.downcast_ref::<tokio_postgres::Error>().and_then(|error| error.code());
    state.is_some_and(|state| classes.iter().any(|class| state.code().starts_with(class)))
}

fn refusal(error: &BoxError) -> Stopped {
    let fix = if is_in(error, &["3F", "42"]) {
        " Apply what `outfall policy --consumer GROUP --format postgres` prints."
    } else {
        ""
    };
    Stopped::new(format!("the database cannot be used: {}.{fix}", summary(error)))
}
