//! Keeps one connector in its target state, and restarts it when that state or its config changes.

use std::sync::Arc;
use std::time::Duration;

use outfall_core::fault::{Code, Fault};
use tokio_util::sync::CancellationToken;

use super::config_topic::ConfigTopic;
use super::members::{Duty, Member, Worker};
use super::shared_state::{SharedState, TargetState, Update};
use super::supervisor::{self, FAILED_RETRY_INTERVAL};
use crate::config::Connector;
use crate::pipeline::State;
use crate::postgres::Session;
use crate::postgres::catalog::slot;

const ANNOUNCE_INTERVAL: Duration = Duration::from_millis(500);
/// How often a connector that is pausing checks whether its slot has been released.
const PAUSING_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// After this many checks, the connector shows as paused anyway, because another program may hold the slot.
const MAX_PAUSING_POLLS: u32 = 300;
/// How often a paused connector reads the state of its slot.
const PAUSED_POLL_INTERVAL: Duration = Duration::from_secs(10);
/// How often a resting connector shows that it is ready.
const REST_INTERVAL: Duration = Duration::from_secs(2);

/// The facts in which a change restarts the connector.
#[derive(PartialEq)]
struct RestartTriggers {
    should_run: bool,
    epoch: i64,
    has_config: bool,
    unreadable_parts: usize,
    /// The digest of the connector's file, if it has one and is still listed.
    file: Option<[u8; 32]>,
}

impl RestartTriggers {
    fn of(state: &SharedState, member: Option<&Member>) -> RestartTriggers {
        let from_file =
            member.filter(|member| member.is_from_file).and_then(|member| member.connector.as_ref());
        RestartTriggers {
            should_run: state.target_state == TargetState::Running,
            epoch: state.epoch,
            has_config: state.config.is_some(),
            unreadable_parts: state.unreadable.len(),
            file: from_file.map(|connector| connector.edition.digest),
        }
    }
}

/// Returns when the connector is deleted or its file is gone, or when `stop` is cancelled.
pub async fn reconcile(worker: Arc<Worker>, member: Member, stop: CancellationToken) {
    let mut changes = ConfigTopic::changes(worker.config_topic.as_ref());
    // Nothing starts until the config topic has been read. Otherwise this worker could take the slot of a paused
    // connector, and publish.
    while let Some(config_topic) = &worker.config_topic
        && config_topic.shared_states().is_none()
    {
        if let Some(fault) = config_topic.fault() {
            member.status.with(|status| status.fail(State::Retrying, fault));
        }
        tokio::select! {
            () = stop.cancelled() => return,
            () = changes.next() => {}
        }
    }
    let mut member_changes = worker.member_changes();
    while !stop.is_cancelled() {
        // A member that was removed and added again has another status, and gets a reconciler of its own.
        let listed = || worker.member(&member.name).filter(|listed| listed.duty.same_channel(&member.duty));
        let Some(mut member) = listed() else { return };
        let shared_state = worker.shared_state(&member.name);
        let is_deleted = !member.is_from_file && shared_state.config.is_none();
        if is_deleted {
            worker.remove_member(&member.name);
            return;
        }
        let loaded = load_connector(&worker, &mut member, &shared_state);
        let triggers = RestartTriggers::of(&shared_state, Some(&member));

        // Whichever of the two futures ends first cancels the other. They are joined, so that the connector has
        // stopped before the next round starts it again.
        let round = stop.child_token();
        let wait_for_change = async {
            while RestartTriggers::of(&worker.shared_state(&member.name), listed().as_ref()) == triggers {
                tokio::select! {
                    () = changes.next() => {}
                    _ = member_changes.changed() => {}
                    () = member.restart.notified() => break,
                    () = round.cancelled() => break,
                }
            }
            round.cancel();
        };
        let work = async {
            match loaded {
                Ok(connector) => {
                    while !round.is_cancelled() {
                        follow_duty(&worker, &member, connector.clone(), triggers.should_run, &round).await;
                    }
                }
                Err(fault) => {
                    tracing::error!(connector = member.name, code = fault.code.name(), "failed: {fault}");
                    member.status.with(|status| status.fail(State::Failed, fault));
                    let _ = tokio::time::timeout(FAILED_RETRY_INTERVAL, round.cancelled()).await;
                }
            }
            round.cancel();
        };
        tokio::join!(wait_for_change, work);
    }
}

/// Returns the connector to run. A config from the API is loaded again, and stored in the worker's list.
fn load_connector(
    worker: &Worker,
    member: &mut Member,
    shared_state: &SharedState,
) -> Result<Arc<Connector>, Fault> {
    if !shared_state.unreadable.is_empty() {
        return Err(Fault::new(
            Code::File,
            "a later release of Outfall has stored this connector's config or state",
            "Upgrade this worker.",
        ));
    }
    if !member.is_from_file
        && let Some(config) = &shared_state.config
    {
        // In a conflict, a file wins, and then the name that sorts first. Every worker thus picks the same winner.
        let has_priority = |other: &Member| other.is_from_file || other.name < member.name;
        let loaded = worker.load_api_config(&member.name, config, has_priority);
        member.connector = loaded.connector.filter(|_| loaded.problems.is_empty()).map(Arc::new);
        worker.set_connector(&member.name, member.connector.clone());
        if let Some(problem) = loaded.problems.into_iter().next() {
            return Err(problem);
        }
    }
    member.connector.clone().ok_or_else(|| Fault::internal("the reading of a config"))
}

/// Does what the fleet wants, until that changes or `round` is cancelled.
async fn follow_duty(
    worker: &Worker,
    member: &Member,
    connector: Arc<Connector>,
    should_run: bool,
    round: &CancellationToken,
) {
    let mut duties = member.duty.subscribe();
    let duty = *duties.borrow_and_update();
    let turn = round.child_token();
    let wait_for_change = async {
        turn.run_until_cancelled(duties.changed()).await;
        turn.cancel();
    };
    let work = async {
        match duty {
            Duty::Try if should_run => run(worker, member, connector, &turn).await,
            Duty::Try => drop(turn.run_until_cancelled(stay_paused(member, &connector)).await),
            Duty::Rest => drop(turn.run_until_cancelled(rest(member)).await),
            Duty::Undecided => turn.cancelled().await,
        }
        turn.cancel();
    };
    tokio::join!(wait_for_change, work);
}

/// Shows the connector as on standby, without any connection.
async fn rest(member: &Member) {
    loop {
        member.status.with(|status| {
            if member.duty() == Duty::Rest {
                status.enter(State::Standby);
                status.slot = None;
            }
        });
        tokio::time::sleep(REST_INTERVAL).await;
    }
}

async fn run(worker: &Worker, member: &Member, connector: Arc<Connector>, stop: &CancellationToken) {
    member.status.with(|status| {
        status.fault = None;
        status.enter(State::Starting)
    });
    let until_caught_up = false;
    tokio::select! {
        _ = supervisor::supervise(connector, member.status.clone(), stop.clone(), until_caught_up) => {}
        () = announce(worker, member) => {}
    }
}

/// Tells the other workers when this one starts to publish, and which topics it has used. Never returns.
async fn announce(worker: &Worker, member: &Member) {
    let Some(config_topic) = &worker.config_topic else { return std::future::pending().await };
    let mut is_announced = false;
    loop {
        tokio::time::sleep(ANNOUNCE_INTERVAL).await;
        // A write would create the topic, and an announcement alone is no reason to create it.
        if !config_topic.has_topic() {
            continue;
        }
        let (is_publishing, used_topics) =
            member.status.with(|status| (status.state.is_publishing(), std::mem::take(&mut status.topics)));
        let shared_topics = worker.shared_state(&member.name).topics;
        let mut updates = Vec::new();
        if is_publishing && !is_announced {
            updates.push(Update::Holder(worker.id.clone()));
        }
        if !used_topics.is_subset(&shared_topics) {
            updates.push(Update::Topics(&shared_topics | &used_topics));
        }
        let is_written = updates.is_empty() || config_topic.write(&member.name, &updates).await.is_ok();
        is_announced = is_publishing && (is_written || is_announced);
        if !is_written {
            // Put the topics back for the next attempt.
            member.status.with(|status| status.topics.extend(used_topics));
        }
    }
}

/// Shows the connector as paused once no worker holds its slot. It keeps reading the slot's state, because the
/// slot of a paused connector retains more and more WAL.
async fn stay_paused(member: &Member, connector: &Connector) {
    let mut has_had_slot = member.status.with(|status| status.slot.is_some());
    for polls in 0.. {
        let read_slot = async {
            let session = Session::connect(&connector.postgres.conninfo).await?;
            slot::read(&session, &connector.postgres).await
        };
        let answer = read_slot.await.ok();
        let is_known = answer.is_some();
        let slot = answer.flatten();
        has_had_slot |= slot.is_some();
        let loss = match &slot {
            Some(state) => state.slot.invalidated.clone(),
            None => has_had_slot.then(|| "it has been dropped".to_owned()),
        };
        let is_released = slot.as_ref().is_none_or(|state| state.holder.is_none());
        let is_paused = member.status.with(|status| {
            if (is_released || polls >= MAX_PAUSING_POLLS) && status.state != State::Paused {
                tracing::info!(connector = member.name, "paused. Its slot holds WAL until it is resumed.");
                status.enter(State::Paused);
            }
            if is_known && status.state == State::Paused {
                let fault = loss.map(|why| lost_slot_fault(connector, &why));
                if let Some(fault) = fault.as_ref().filter(|_| status.fault.is_none()) {
                    tracing::error!(connector = member.name, code = fault.code.name(), "{fault}");
                }
                status.fault = fault;
            }
            status.slot = slot;
            status.state == State::Paused
        });
        tokio::time::sleep(if is_paused { PAUSED_POLL_INTERVAL } else { PAUSING_POLL_INTERVAL }).await;
    }
}

fn lost_slot_fault(connector: &Connector, why: &str) -> Fault {
    connector.explain(Fault::new(
        Code::SlotLost,
        format!("the replication slot was lost while the connector was paused, because {why}"),
        format!("{} Then resume the connector.", Fault::GAP_FIX),
    ))
}
