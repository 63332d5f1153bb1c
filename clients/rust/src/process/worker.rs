//! Runs the tasks of the work queue, and decides what follows a failure.
//!
//! A task runs in steps. Each step is one transaction, and the task advances only after that transaction
//! commits. A failure uses up one of an event's attempts only if the handler was called. A database outage
//! therefore creates no dead letters.
//!
//! In a sandbox, a step that affects the parked events must also be reported before the task advances. If the report
//! fails, only the report is tried again.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt as _;
use opentelemetry::context::FutureExt as _;
use tokio_postgres::{Client, Transaction};

use super::dead_letters::{DeadLetterProducer, dead_letter_headers, sanitize_cause};
use super::error::{BoxError, Stopped};
use super::inbox_store::{InboxStore, Intent, Verdict};
use super::options::{OnGap, Options};
use super::parked_report::ParkedReporter;
use super::work_queue::{CommittedStep, HANDLER_GRACE_PERIOD, NextStep, Task, TaskKind, WorkQueue};
use crate::event::Event;
use crate::span::{ConsumerTracer, PANIC};
use crate::transaction::set_context_for_handler;

/// The SQLSTATE classes that a retry cannot fix, such as 28 (login refused) and 42 (missing object or
/// permission).
const PERMANENT_SQLSTATE_CLASSES: [&str; 9] = ["0A", "22", "23", "28", "3D", "3F", "42", "54", "P0"];
/// OpenTelemetry's `error.type` for an error whose type is not known, such as a boxed one.
const OTHER_ERROR: &str = "_OTHER";

/// The state that all workers of a processor share.
pub struct WorkerContext {
    pub options: Options,
    pub service: String,
    pub sandbox: Option<String>,
    pub work_queue: Arc<WorkQueue>,
    /// `None` if the inbox, the guard and dead letters are all off.
    pub store: Option<InboxStore>,
    pub dead_letters: Option<DeadLetterProducer>,
    /// `None` for a baseline.
    pub reporter: Option<ParkedReporter>,
    pub tracer: ConsumerTracer,
}

/// A successful step returns the id of its entity if that may have parked events that can run.
type StepResult = Result<Option<i64>, Failure>;

enum Failure {
    /// The handler failed, or its work could not be committed. This uses up an attempt.
    Handler(BoxError),
    /// The database or the dead-letter topic failed outside the handler.
    Other(BoxError),
}

/// What remains of a step after the inbox and the guard have decided.
struct Plan {
    calls_handler: bool,
    /// The entity whose parked events the task continues with.
    next_entity: Option<i64>,
}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Failure {
        Failure::Other(error.into())
    }
}

impl WorkerContext {
    /// Runs one worker without a database, until the queue is stopped.
    pub async fn work(&self, handler: &impl AsyncFn(&Event) -> Result<(), BoxError>) {
        while let Some(mut job) = self.work_queue.take().await {
            let event = &job.task.event;
            let attempt = async { handler(event).await.map_err(Failure::Handler) };
            let outcome = self.in_span(event, attempt).await.map(|()| None);
            let next = self.next_step(&mut job.task, outcome);
            self.work_queue.give_back(job, next);
        }
    }

    /// Runs one worker with its own connection, until the queue is stopped.
    pub async fn work_in(
        &self,
        connect: &impl AsyncFn() -> Result<Client, BoxError>,
        handler: &impl AsyncFn(&Event, &Transaction<'_>) -> Result<(), BoxError>,
    ) {
        let mut connection: Option<Client> = None;
        while let Some(mut job) = self.work_queue.take().await {
            let client = match connection.take().filter(|client| !client.is_closed()) {
                Some(client) => Ok(client),
                None => connect().await,
            };
            let outcome = match client {
                Ok(client) => self.step(connection.insert(client), &mut job.task, handler).await,
                Err(error) => Err(Failure::Other(error)),
            };
            let next = self.next_step(&mut job.task, outcome);
            self.work_queue.give_back(job, next);
        }
    }

    /// Checks the connection, and tests the kit's SQL functions with a sweep of no partitions.
    pub async fn check_database(&self, client: Result<Client, BoxError>) -> Result<(), Stopped> {
        let sweep = async {
            let mut client = client?;
            if let Some(store) = &self.store {
                store.sweep(&client.transaction().await?, &[], &[]).await?;
            }
            Ok(())
        };
        sweep.await.map_err(|error: BoxError| database_error(&error))
    }

    /// Updates the task with the result of a step, and decides when it runs again.
    fn next_step(&self, task: &mut Task, result: StepResult) -> NextStep {
        let retry = match result {
            Ok(None) => return NextStep::Finish,
            Ok(Some(entity)) => {
                task.kind = TaskKind::Take(entity);
                task.failures = 0;
                task.outages = 0;
                return NextStep::RunAfter(Duration::ZERO);
            }
            Err(Failure::Handler(error)) => self.on_handler_failure(task, error),
            Err(Failure::Other(error)) => self.on_outage(task, error),
        };
        match retry {
            Ok(pause) => NextStep::RunAfter(pause),
            Err(stopped) => {
                self.work_queue.fail(stopped);
                // The task stays unfinished, so that its offset is not committed.
                NextStep::RunAfter(HANDLER_GRACE_PERIOD)
            }
        }
    }

    /// Counts a failed attempt. Returns the pause before the next step, or the error that stops the processor.
    fn on_handler_failure(&self, task: &mut Task, error: BoxError) -> Result<Duration, Stopped> {
        task.failures += 1;
        task.cause = sanitize_cause(&describe_with_sources(&error));
        tracing::warn!("attempt {} of {} at {:?} failed", task.failures, self.options.attempts, task.event);
        if task.failures < self.options.attempts {
            return Ok(self.options.pause_after(task.failures));
        }
        if self.dead_letters.is_some() {
            // The next step stores the event as a dead letter.
            return Ok(Duration::ZERO);
        }
        let message = format!(
            "the handler has given up on {:?}. Fix the handler, or set a dead-letter topic.",
            task.event
        );
        Err(Stopped::with_source(message, error))
    }

    /// Returns the pause after a failure outside the handler, or the error that stops the processor.
    fn on_outage(&self, task: &mut Task, error: BoxError) -> Result<Duration, Stopped> {
        let error = match error.downcast::<Stopped>() {
            Ok(stopped) => return Err(*stopped),
            Err(error) => error,
        };
        if has_sqlstate_class(&error, &PERMANENT_SQLSTATE_CLASSES) {
            return Err(database_error(&error));
        }
        task.outages += 1;
        self.work_queue.restart_gap_timers();
        tracing::warn!("retrying after: {}", summary(&error));
        // The pause doubles from 100 ms up to 5 s.
        Ok(Duration::from_millis((50 << task.outages.min(10)).min(5000)))
    }

    /// Runs the task's next step, or only its report if the step has already committed.
    async fn step(
        &self,
        client: &mut Client,
        task: &mut Task,
        handler: &impl AsyncFn(&Event, &Transaction<'_>) -> Result<(), BoxError>,
    ) -> StepResult {
        let committed = match task.unreported.take() {
            Some(committed) => committed,
            None => self.run_transaction(client, task, handler).await?,
        };
        if committed.affects_parked
            && let Some(reporter) = &self.reporter
            && let Err(error) = reporter.report(client).await
        {
            task.unreported = Some(committed);
            return Err(Failure::Other(error));
        }
        Ok(committed.next_entity)
    }

    /// Runs and commits the transaction of the task's next step.
    async fn run_transaction(
        &self,
        client: &mut Client,
        task: &mut Task,
        handler: &impl AsyncFn(&Event, &Transaction<'_>) -> Result<(), BoxError>,
    ) -> Result<CommittedStep, Failure> {
        let transaction = client.transaction().await?;
        let plan = match &self.store {
            Some(store) => self.plan(store, &transaction, task).await?,
            None => Plan { calls_handler: true, next_entity: None },
        };
        if plan.calls_handler {
            self.in_span(&task.event, handle_and_commit(&task.event, transaction, handler)).await?;
        } else {
            transaction.commit().await?;
        }
        let affects_parked = match task.kind {
            TaskKind::Sweep | TaskKind::Pass => false,
            TaskKind::Handle => !plan.calls_handler,
            TaskKind::Take(_) => true,
        };
        Ok(CommittedStep { next_entity: plan.next_entity, affects_parked })
    }

    /// Awaits one attempt at an event, in a consumer span and with the event's baggage. A panic counts as a failure
    /// of the handler.
    async fn in_span(
        &self,
        event: &Event,
        attempt: impl Future<Output = Result<(), Failure>>,
    ) -> Result<(), Failure> {
        let span = self.tracer.start_for(event);
        match AssertUnwindSafe(attempt.with_context(span.context())).catch_unwind().await {
            Ok(outcome) => outcome.inspect_err(|_| span.fail(OTHER_ERROR)),
            Err(panic) => {
                span.fail(PANIC);
                Err(Failure::Handler(panic_to_error(&*panic)))
            }
        }
    }

    /// Runs the kit's own SQL for a step, and returns what remains to be done.
    async fn plan(
        &self,
        store: &InboxStore,
        transaction: &Transaction<'_>,
        task: &mut Task,
    ) -> Result<Plan, Failure> {
        match task.kind {
            TaskKind::Sweep => self.sweep(store, transaction).await?,
            _ if task.failures >= self.options.attempts => {
                self.store_dead_letter(store, transaction, task).await?
            }
            TaskKind::Handle => return admit(store, transaction, Intent::Handle, &task.event).await,
            TaskKind::Pass => return admit(store, transaction, Intent::Pass, &task.event).await,
            TaskKind::Take(entity) => {
                if let Some((parked_number, event)) = store.take(transaction, entity).await? {
                    // A different event gets a full set of attempts.
                    if task.parked_number != Some(parked_number) {
                        task.failures = 0;
                    }
                    task.parked_number = Some(parked_number);
                    task.event = event;
                    return Ok(Plan { calls_handler: true, next_entity: Some(entity) });
                }
            }
        }
        Ok(Plan { calls_handler: false, next_entity: None })
    }

    /// Parks the task's event as a dead letter, and sends it to the dead-letter topic before the transaction commits.
    async fn store_dead_letter(
        &self,
        store: &InboxStore,
        transaction: &Transaction<'_>,
        task: &Task,
    ) -> Result<(), Failure> {
        let (entity, parked_number) = match task.kind {
            TaskKind::Take(entity) => (Some(entity), task.parked_number),
            _ => {
                let admission = store.admit(transaction, Intent::Park, &task.event).await?;
                (admission.entity, admission.parked_number)
            }
        };
        if let Some(dead_letters) = &self.dead_letters
            && store.bury(transaction, entity, parked_number, &task.cause).await?
        {
            let headers = dead_letter_headers(
                &task.event,
                &self.service,
                self.sandbox.as_deref(),
                task.failures,
                &task.cause,
            );
            dead_letters.send(&task.event, headers).await.map_err(Failure::Other)?;
            tracing::error!("{:?} is a dead letter. See `{}`.", task.event, self.list_command());
        }
        Ok(())
    }

    /// Returns the command that lists this version's parked events.
    fn list_command(&self) -> String {
        let command = format!("outfall inbox list --service {}", self.service);
        match &self.sandbox {
            Some(sandbox) => format!("{command} --sandbox {sandbox}"),
            None => command,
        }
    }

    /// Queues a task for each entity that is ready to run, and reports the gaps that have timed out.
    async fn sweep(&self, store: &InboxStore, transaction: &Transaction<'_>) -> Result<(), Failure> {
        let assigned = self.work_queue.assigned_partitions();
        let settled = self.work_queue.partitions_read_for(self.options.gap_timeout);
        for due in store.sweep(transaction, &assigned, &settled).await? {
            match due.gap_message {
                None => {
                    let (topic, _) = &due.partition_id;
                    let lane = (topic.clone(), due.name);
                    self.work_queue.add_if_lane_idle(due.partition_id, lane, TaskKind::Take(due.entity));
                }
                Some(message) if self.options.on_gap == OnGap::Fail => {
                    return Err(Failure::Other(Stopped::new(message).into()));
                }
                Some(message) => tracing::warn!("{message}"),
            }
        }
        Ok(())
    }
}

/// Passes a record from Kafka through the inbox and the guard.
async fn admit(
    store: &InboxStore,
    transaction: &Transaction<'_>,
    intent: Intent,
    event: &Event,
) -> Result<Plan, Failure> {
    let admission = store.admit(transaction, intent, event).await?;
    if admission.verdict == Verdict::Aside {
        tracing::warn!(
            "{event:?} was set aside, because its sequence number is late or invalid. See `outfall inbox list`."
        );
    }
    let next_entity = if admission.verdict == Verdict::Ready { admission.entity } else { None };
    Ok(Plan { calls_handler: admission.verdict == Verdict::Handle, next_entity })
}

/// Gives the transaction the current context, calls the handler, and commits its work.
async fn handle_and_commit(
    event: &Event,
    transaction: Transaction<'_>,
    handler: &impl AsyncFn(&Event, &Transaction<'_>) -> Result<(), BoxError>,
) -> Result<(), Failure> {
    set_context_for_handler(&transaction).await?;
    handler(event, &transaction).await.map_err(Failure::Handler)?;
    let commit = async {
        // If the handler ignored an SQL error, Postgres would answer COMMIT with a silent rollback. Any
        // other statement fails in such a transaction.
        transaction.batch_execute("SELECT").await?;
        transaction.commit().await
    };
    commit.await.map_err(|error| Failure::Handler(error.into()))
}

fn panic_to_error(panic: &(dyn std::any::Any + Send)) -> BoxError {
    let text = panic.downcast_ref::<String>().map(|text| &**text).or(panic.downcast_ref::<&str>().copied());
    format!("the handler panicked: {}", text.unwrap_or_default()).into()
}

/// Joins the messages of the error and its first few sources.
fn describe_with_sources(error: &BoxError) -> String {
    let chain = std::iter::successors(Some(&**error as &dyn std::error::Error), |error| error.source());
    chain.take(8).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// Returns the error's first line. The later lines hold Postgres's detail, which can quote a row.
fn summary(error: &BoxError) -> String {
    describe_with_sources(error).lines().next().unwrap_or_default().trim_end_matches('.').to_owned()
}

fn has_sqlstate_class(error: &BoxError, classes: &[&str]) -> bool {
    let state = error.downcast_ref::<tokio_postgres::Error>().and_then(|error| error.code());
    state.is_some_and(|state| classes.iter().any(|class| state.code().starts_with(class)))
}

/// Describes a permanent database failure, with a fix if a schema, an object or a permission is missing.
fn database_error(error: &BoxError) -> Stopped {
    let fix = if has_sqlstate_class(error, &["3F", "42"]) {
        " Apply what `outfall policy --consumer GROUP --format postgres` prints."
    } else {
        ""
    };
    Stopped::new(format!("the database cannot be used: {}.{fix}", summary(error)))
}
