//! What the API shows of a connector. It has one task, which stands for the run.

use std::collections::BTreeSet;

use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use serde_json::{Value, json};

use super::{Answer, ApiError, Shared, not_found, ok};
use crate::debezium::config::{self, ConnectConfig};
use crate::pipeline::{self, Status};
use crate::worker::{ConfigTopic, Member, SharedState, Wanted, Worker};

pub struct ConnectorView {
    pub name: String,
    pub config: ConnectConfig,
    pub listing: SharedState,
    /// `None`: this worker has yet to take it up.
    pub member: Option<Member>,
    worker_id: String,
}

impl ConnectorView {
    pub fn find(worker: &Worker, name: &str) -> Result<ConnectorView, ApiError> {
        require_started(worker)?;
        let (member, listing) = (worker.member(name), worker.listing(name));
        let config = match member
            .as_ref()
            .filter(|member| member.is_from_file)
            .and_then(|member| member.connector.as_ref())
        {
            Some(connector) => {
                let mut shown = connector.shown.clone();
                shown.entry("connector.class".into()).or_insert(config::CLASS.into());
                shown.extend([("name".into(), name.into()), ("outfall.file".into(), connector.file.clone())]);
                shown
            }
            None => listing.config.clone().ok_or_else(|| not_found("Connector", name))?,
        };
        Ok(ConnectorView { name: name.into(), config, listing, member, worker_id: worker.id.clone() })
    }

    pub fn is_from_file(&self) -> bool {
        self.member.as_ref().is_some_and(|member| member.is_from_file)
    }

    fn run(&self) -> Option<Status> {
        self.member.as_ref().map(|member| member.status.get())
    }

    pub fn has_failed(&self) -> bool {
        self.run().is_some_and(|status| status.state == pipeline::State::Failed)
    }

    /// It is stopped only once no worker publishes.
    pub fn is_stopped(&self) -> bool {
        self.listing.wanted == Wanted::Stopped
            && self
                .run()
                .is_some_and(|it| matches!(it.state, pipeline::State::Paused | pipeline::State::Failed))
    }

    pub fn has_task(&self, task: &str) -> bool {
        task == "0" && !self.is_stopped()
    }

    fn task_ids(&self) -> Vec<Value> {
        Vec::from_iter(self.has_task("0").then(|| json!({ "connector": self.name, "task": 0 })))
    }

    pub fn info(&self) -> Value {
        json!({ "name": self.name, "config": self.config, "tasks": self.task_ids(), "type": "source" })
    }

    pub fn status(&self) -> Value {
        use crate::pipeline::State::{Failed, Paused, Standby, Starting, Stopped};
        let (run, wanted) = (self.run(), self.listing.wanted);
        let own = run.as_ref().map_or(Starting, |status| status.state);
        let (connector, task) = match (own, wanted) {
            _ if self.is_stopped() => ("STOPPED", ""),
            (Paused, Wanted::Paused) => ("PAUSED", "PAUSED"),
            (Failed, _) => ("RUNNING", "FAILED"),
            (Starting | Paused | Stopped, Wanted::Running) => ("RUNNING", "UNASSIGNED"),
            _ => ("RUNNING", "RUNNING"),
        };
        let worker_id = self.listing.holder.as_ref().filter(|_| own == Standby).unwrap_or(&self.worker_id);
        let part = |state| json!({ "state": state, "worker_id": worker_id, "version": config::VERSION });
        let mut tasks = Vec::from_iter(self.has_task("0").then(|| part(task)));
        for task in &mut tasks {
            task["id"] = json!(0);
            run.iter()
                .flat_map(|status| &status.fault)
                .for_each(|fault| task["trace"] = json!(format!("{}: {fault}", fault.code.name())));
        }
        json!({ "name": self.name, "connector": part(connector), "tasks": tasks, "type": "source" })
    }
}

/// Until then, "there is no such connector" could be wrong.
fn require_started(worker: &Worker) -> Result<(), ApiError> {
    match worker.board.as_ref().filter(|board| board.listings().is_none()) {
        Some(board) => Err(board.fault().map_or(
            ApiError(StatusCode::SERVICE_UNAVAILABLE, "The worker is starting.".into()),
            ApiError::from,
        )),
        None => Ok(()),
    }
}

pub fn names(worker: &Worker) -> BTreeSet<String> {
    let listings = worker.board.as_ref().and_then(ConfigTopic::listings).unwrap_or_default();
    let shared =
        listings.iter().filter(|(_, listing)| listing.config.is_some()).map(|(name, _)| name.clone());
    worker
        .members()
        .into_iter()
        .filter(|member| member.is_from_file)
        .map(|member| member.name)
        .chain(shared)
        .collect()
}

pub async fn list(State(worker): Shared, Query(query): Query<Vec<(String, String)>>) -> Answer {
    require_started(&worker)?;
    let wanted = Vec::from_iter(query.iter().filter(|(key, _)| key == "expand").map(|(_, part)| &**part));
    if wanted.is_empty() {
        return ok(names(&worker));
    }
    let expand = |name: String| {
        let entry = ConnectorView::find(&worker, &name).ok()?;
        let parts = [("status", entry.status()), ("info", entry.info())]
            .into_iter()
            .filter(|(part, _)| wanted.contains(part));
        Some((name, Value::from_iter(parts)))
    };
    ok(Value::from_iter(names(&worker).into_iter().filter_map(expand)))
}

pub async fn info(State(worker): Shared, Path(name): Path<String>) -> Answer {
    ok(ConnectorView::find(&worker, &name)?.info())
}

pub async fn config(State(worker): Shared, Path(name): Path<String>) -> Answer {
    ok(ConnectorView::find(&worker, &name)?.config)
}

pub async fn status(State(worker): Shared, Path(name): Path<String>) -> Answer {
    ok(ConnectorView::find(&worker, &name)?.status())
}

pub async fn tasks(State(worker): Shared, Path(name): Path<String>) -> Answer {
    let entry = ConnectorView::find(&worker, &name)?;
    ok(Vec::from_iter(entry.task_ids().iter().map(|id| json!({ "id": id, "config": entry.config }))))
}

pub async fn task_status(State(worker): Shared, Path((name, task)): Path<(String, String)>) -> Answer {
    let entry = ConnectorView::find(&worker, &name)?;
    if entry.has_task(&task) {
        ok(&entry.status()["tasks"][0])
    } else {
        Err(not_found("Task", &format!("{name}-{task}")))
    }
}

pub async fn topics(State(worker): Shared, Path(name): Path<String>) -> Answer {
    let own = worker
        .member(&name)
        .map(|member| member.status.with(|status| status.topics.clone()))
        .unwrap_or_default();
    ok(json!({ &name: { "topics": &own | &worker.listing(&name).topics } }))
}
