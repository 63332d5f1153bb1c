//! Describes a connector in Kafka Connect's terms.
//!
//! Connect divides a connector's work into tasks. Here a connector has one task, with the id 0, which stands for
//! its run. A stopped connector has no task.

use std::collections::BTreeSet;

use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::config::Connector;
use crate::debezium::config::{self, ConnectConfig};
use crate::http::api::{ApiError, not_found};
use crate::ops::status::WorkerReport;
use crate::pipeline::State;
use crate::worker::{ConfigTopic, Member, SharedState, TargetState, Worker};

pub struct ConnectorView {
    pub name: String,
    pub config: ConnectConfig,
    /// `None` if this worker has not started the connector yet, or if only other workers have its file.
    pub member: Option<Member>,
    /// What the connector is doing, on whichever worker.
    report: Option<WorkerReport>,
    shared_state: SharedState,
    worker_id: String,
}

impl ConnectorView {
    pub fn find(worker: &Worker, name: &str) -> Result<ConnectorView, ApiError> {
        require_started(worker)?;
        let member = worker.member(name);
        let shared_state = worker.shared_state(name);
        let report = worker.report(name);
        let config = match (&member, &shared_state.config) {
            (Some(Member { is_from_file: true, connector, .. }), _) => {
                config_of_file(name, connector.as_deref())
            }
            (_, Some(config)) => config.clone(),
            (None, None) if report.is_some() => config_of_file(name, None),
            (_, None) => return Err(not_found("Connector", name)),
        };
        Ok(ConnectorView {
            name: name.into(),
            config,
            member,
            report,
            shared_state,
            worker_id: worker.id.clone(),
        })
    }

    pub fn is_from_file(&self) -> bool {
        self.shared_state.config.is_none() || self.member.as_ref().is_some_and(|member| member.is_from_file)
    }

    fn state(&self) -> State {
        self.report.as_ref().map_or(State::Starting, |report| report.state)
    }

    pub fn has_failed(&self) -> bool {
        self.state() == State::Failed
    }

    /// A connector that was asked to stop counts as stopped only once no worker is publishing for it.
    pub fn is_stopped(&self) -> bool {
        self.shared_state.target_state == TargetState::Stopped
            && matches!(self.state(), State::Paused | State::Failed)
    }

    /// Returns a 404 error unless the connector has a task with this id.
    pub fn require_task(&self, task_id: &str) -> Result<(), ApiError> {
        if task_id == "0" && !self.is_stopped() {
            Ok(())
        } else {
            Err(not_found("Task", &format!("{}-{task_id}", self.name)))
        }
    }

    pub fn task_ids(&self) -> Vec<Value> {
        if self.is_stopped() { Vec::new() } else { vec![json!({ "connector": self.name, "task": 0 })] }
    }

    /// The reply to `GET /connectors/{name}`.
    pub fn info(&self) -> Value {
        json!({ "name": self.name, "config": self.config, "tasks": self.task_ids(), "type": "source" })
    }

    /// The reply to `GET /connectors/{name}/status`.
    pub fn status(&self) -> Value {
        let (connector_state, task_state) = match (self.state(), self.shared_state.target_state) {
            _ if self.is_stopped() => ("STOPPED", None),
            (State::Paused, TargetState::Paused) => ("PAUSED", Some("PAUSED")),
            (State::Failed, _) => ("RUNNING", Some("FAILED")),
            (State::Starting | State::Paused | State::Stopped, TargetState::Running) => {
                ("RUNNING", Some("UNASSIGNED"))
            }
            _ => ("RUNNING", Some("RUNNING")),
        };
        // A worker that is in no fleet makes no reports, and is known only as the slot's holder.
        let worker_id = match &self.shared_state.holder {
            Some(holder) if self.state() == State::Standby => holder,
            _ => self.report.as_ref().map_or(&self.worker_id, |report| &report.worker),
        };
        let describe = |state| json!({ "state": state, "worker_id": worker_id, "version": config::VERSION });
        let mut tasks = Vec::new();
        if let Some(task_state) = task_state {
            let mut task = describe(task_state);
            task["id"] = json!(0);
            if let Some(fault) = self.report.as_ref().and_then(|report| report.fault.as_ref()) {
                task["trace"] = json!(format!("{}: {fault}", fault.code.name()));
            }
            tasks.push(task);
        }
        json!({ "name": self.name, "connector": describe(connector_state), "tasks": tasks, "type": "source" })
    }
}

/// The config that the API shows for a connector which comes from a file. Without `connector`, only other workers have it.
fn config_of_file(name: &str, connector: Option<&Connector>) -> ConnectConfig {
    let mut config = connector.map(|connector| connector.masked_options.clone()).unwrap_or_default();
    config.entry("connector.class".into()).or_insert(config::CONNECTOR_CLASS.into());
    config.insert("name".into(), name.into());
    config.extend(connector.map(|connector| ("outfall.file".into(), connector.file.clone())));
    config
}

/// Returns an error until the worker has read the config topic. Before then, it could wrongly report that a
/// connector does not exist.
pub fn require_started(worker: &Worker) -> Result<(), ApiError> {
    let Some(config_topic) = &worker.config_topic else { return Ok(()) };
    if config_topic.shared_states().is_some() {
        return Ok(());
    }
    Err(match config_topic.fault() {
        Some(fault) => ApiError::from(fault),
        None => ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "The worker is starting."),
    })
}

/// The names of the connectors in the workers' files and in the config topic.
pub fn connector_names(worker: &Worker) -> BTreeSet<String> {
    let shared_states = worker.config_topic.as_ref().and_then(ConfigTopic::shared_states).unwrap_or_default();
    let from_api =
        shared_states.iter().filter(|(_, state)| state.config.is_some()).map(|(name, _)| name.clone());
    let is_from_file = |name: &String| worker.member(name).is_none_or(|member| member.is_from_file);
    let from_files = worker.connector_names().into_iter().filter(is_from_file);
    from_files.chain(from_api).collect()
}
