//! Keeps the worker in the consumer group, and reads the group's members and assignment from its coordinator.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outfall_core::fault::{Class, Fault};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::state::{Fleet, JoinState, Roster};
use crate::kafka::{Consumer, GroupMember, Isolation, Membership};

const DESCRIBE_INTERVAL: Duration = Duration::from_millis(500);
/// How often a checkpoint topic that does not exist yet is looked up.
const LOOKUP_INTERVAL: Duration = Duration::from_secs(2);
/// How long a new worker counts as joining. After that it tries all of its connectors until it has joined.
const JOIN_PATIENCE: Duration = Duration::from_secs(5);
/// How long the last assignment counts while the group gives none, as in a rebalance or an outage of its coordinator.
const ROSTER_LIFETIME: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// The pause after a refusal, such as that of a missing permission. The brokers log each one.
const REFUSED_RETRY_INTERVAL: Duration = Duration::from_secs(60);

/// Runs until `stop` is cancelled, and then leaves the group.
pub async fn follow(fleet: &Fleet, stop: &CancellationToken) {
    let assigned_at = watch::Sender::new(Instant::now());
    let attend = async {
        let mut logged_code = None;
        while let Err(fault) = attend(fleet, &assigned_at, stop).await {
            let is_refused = fault.class == Class::NeedsPerson;
            if is_refused {
                fleet.join_state.send_replace(JoinState::Alone);
            }
            if is_refused && logged_code.replace(fault.code) != Some(fault.code) {
                tracing::info!(
                    "connectors are not spread over workers, and each worker tries them all: {fault}"
                );
            }
            let pause = if is_refused { REFUSED_RETRY_INTERVAL } else { RETRY_INTERVAL };
            if tokio::time::timeout(pause, stop.cancelled()).await.is_ok() {
                return;
            }
        }
    };
    tokio::select! {
        () = attend => {}
        () = expire_standing(fleet, &assigned_at) => {}
    }
}

async fn expire_standing(fleet: &Fleet, assigned_at: &watch::Sender<Instant>) {
    loop {
        tokio::time::sleep(DESCRIBE_INTERVAL).await;
        let age = assigned_at.borrow().elapsed();
        let join_state = fleet.join_state.borrow().clone();
        match join_state {
            JoinState::Joining if age >= JOIN_PATIENCE => {}
            JoinState::Member(_) if age >= ROSTER_LIFETIME => {
                tracing::warn!(
                    "the workers' group does not answer, so this worker tries all of its connectors"
                );
            }
            _ => continue,
        }
        fleet.join_state.send_replace(JoinState::Alone);
    }
}

/// Takes part in the group until a fault, or until `stop` is cancelled.
async fn attend(
    fleet: &Fleet,
    assigned_at: &watch::Sender<Instant>,
    stop: &CancellationToken,
) -> Result<(), Fault> {
    let connect = async {
        let observer = Consumer::connect(&fleet.cluster, Isolation::Uncommitted).await?;
        Ok::<_, Fault>((observer, Membership::connect(&fleet.cluster, &fleet.group, &fleet.instance).await?))
    };
    let Some(clients) = stop.run_until_cancelled(connect).await else { return Ok(()) };
    let (observer, mut membership) = clients?;
    let topics = watch::Sender::new(BTreeSet::new());
    let take_part = async {
        loop {
            let wanted = topics.borrow().clone();
            membership.subscribe(&wanted).await?;
            membership.poll().await?;
        }
    };
    let outcome: Option<Result<Infallible, Fault>> = stop
        .run_until_cancelled(async {
            tokio::select! {
                outcome = take_part => outcome,
                outcome = find_topics(fleet, &observer, &topics) => outcome,
                outcome = read_roster(fleet, assigned_at) => outcome,
            }
        })
        .await;
    outcome.transpose()?;
    let _ = membership.leave().await;
    Ok(())
}

/// Keeps `topics` equal to those of the offered topics that exist.
async fn find_topics(
    fleet: &Fleet,
    observer: &Consumer,
    topics: &watch::Sender<BTreeSet<String>>,
) -> Result<Infallible, Fault> {
    let mut offers = fleet.offered_topics.subscribe();
    loop {
        let offered = offers.borrow_and_update().clone();
        let known = topics.borrow().clone();
        // A topic that the worker's login may not see has no owner, like one that does not exist.
        let exists = async |topic: &String| {
            known.contains(topic) || matches!(observer.partition_count(topic).await, Ok(Some(_)))
        };
        let mut existing = BTreeSet::new();
        for topic in offered {
            if exists(&topic).await {
                existing.insert(topic);
            }
        }
        // Only a client with a topic can be a member.
        if existing.is_empty() && exists(&fleet.group).await {
            existing.insert(fleet.group.clone());
        }
        topics.send_replace(existing);
        let _ = tokio::time::timeout(LOOKUP_INTERVAL, offers.changed()).await;
    }
}

async fn read_roster(fleet: &Fleet, assigned_at: &watch::Sender<Instant>) -> Result<Infallible, Fault> {
    let mut working_client = None;
    loop {
        let describe = async {
            let client = match working_client.take() {
                Some(client) => client,
                None => Consumer::connect(&fleet.cluster, Isolation::Uncommitted).await?,
            };
            Ok::<_, Fault>((client.group_members(&fleet.group).await?, client))
        };
        match describe.await {
            Ok((members, client)) => {
                update_roster(fleet, &members, assigned_at);
                working_client = Some(client);
            }
            Err(fault) if fault.class == Class::NeedsPerson => return Err(fault),
            Err(fault) => tracing::debug!("{fault}"),
        }
        tokio::time::sleep(DESCRIBE_INTERVAL).await;
    }
}

fn update_roster(fleet: &Fleet, members: &[GroupMember], assigned_at: &watch::Sender<Instant>) {
    let mut roster = Roster::default();
    for member in members {
        roster.members.insert(member.client_id.clone());
        roster
            .owners
            .extend(member.partitions.iter().map(|(topic, _)| (topic.clone(), member.client_id.clone())));
    }
    if !roster.members.contains(&fleet.instance) {
        return;
    }
    // During a rebalance, the coordinator shows the members without their partitions.
    if roster.owners.is_empty() {
        let Some(earlier) = fleet.roster() else { return };
        roster.owners.clone_from(&earlier.owners);
    } else {
        assigned_at.send_replace(Instant::now());
    }
    fleet.join_state.send_replace(JoinState::Member(Arc::new(roster)));
}
