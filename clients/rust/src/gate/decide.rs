//! Decides whether this version owns a record, using only cached snapshots.

use super::cache::SnapshotCache;
use super::client::RouteMapClient;
use super::settings::{Settings, SetupError};
use crate::snapshot::Owner;

/// What this version of the consumer must do with a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    /// This version owns the record. Handle it.
    Process,
    /// Another version owns the record. Commit its offset without handling it.
    Skip,
    /// The owner is not known yet. Do not handle or commit this record, or any later record of its partition.
    /// Ask again later.
    Wait,
}

/// Tells a poll loop which records belong to this version of the consumer.
///
/// Create the consumer with [`Gate::group`] as its `group.id`, with [`Gate::client_id`] as its `client.id`, and with
/// `isolation.level=read_committed`. Call [`Gate::decide`] for each record, and leave the group once
/// [`Gate::has_ended`] is true. `GatedConsumer` and `Processor` do all of this for you.
pub struct Gate {
    baseline_group: String,
    group: String,
    sandbox: Option<String>,
    /// What the gate adds to the consumer's client id. It is empty if no route map is configured.
    client_id_suffix: String,
    /// `None` if no route map is configured, in which case every record passes.
    snapshots: Option<SnapshotCache>,
}

impl Gate {
    /// Opens the gate for the version that `settings` names. `group` is the baseline's consumer group.
    ///
    /// In a sandbox, this blocks until the route map confirms the sandbox, for up to [`Settings::start_timeout`].
    /// It fails at once if the baseline's group has a member without a gate.
    pub fn open(settings: &Settings, group: &str) -> Result<Gate, SetupError> {
        let mut gate = Gate {
            baseline_group: group.to_owned(),
            group: group.to_owned(),
            sandbox: None,
            client_id_suffix: String::new(),
            snapshots: None,
        };
        let Some(mut client) = RouteMapClient::new(settings, group)? else {
            return Ok(gate);
        };
        gate.client_id_suffix = format!("-outfall-gate[{}]", client.service());
        if let Some(name) = &settings.sandbox {
            let sandbox = client.resolve(name, group, settings.start_timeout)?;
            if sandbox.group == group {
                return Err(SetupError(
                    "group.id is the sandbox's own group. Set it to the baseline's group.".into(),
                ));
            }
            gate.group = sandbox.group;
            gate.sandbox = Some(sandbox.id);
        }
        gate.snapshots = Some(SnapshotCache::start(client, gate.sandbox.clone())?);
        Ok(gate)
    }

    /// The baseline's consumer group, which is also the service name that the inbox uses.
    pub fn baseline_group(&self) -> &str {
        &self.baseline_group
    }

    /// The consumer group that this version must use.
    pub fn group(&self) -> &str {
        &self.group
    }

    /// Returns the `client.id` that the consumer must use, given the one that it would use without a gate.
    ///
    /// With a route map, `rdkafka` becomes `rdkafka-outfall-gate[SERVICE]`. The route map refuses a claim while
    /// any member of the baseline's group lacks that suffix. Without a route map, the id stays as it is.
    pub fn client_id(&self, own: &str) -> String {
        let suffix = &self.client_id_suffix;
        if own.ends_with(suffix) { own.to_owned() } else { format!("{own}{suffix}") }
    }

    /// The sandbox's id, or `None` for the baseline.
    pub fn sandbox(&self) -> Option<&str> {
        self.sandbox.as_deref()
    }

    /// Whether this is a sandbox that has been released and drained. Its consumer must then leave its group.
    pub fn has_ended(&self) -> bool {
        self.snapshots.as_ref().is_some_and(SnapshotCache::has_sandbox_ended)
    }

    /// Requests a snapshot of the topic in the background. Call this when you subscribe, because the request
    /// also tells the route map that the service reads the topic.
    pub fn watch(&self, topic: &str) {
        if let Some(snapshots) = &self.snapshots {
            snapshots.request(topic);
        }
    }

    /// Decides what to do with a record. `key` is its routing key, and not its Kafka key.
    ///
    /// This never waits for the network. If the cached snapshot does not reach the record, it requests a newer
    /// one and returns [`Decision::Wait`].
    pub fn decide(&self, topic: &str, partition: i32, offset: i64, key: Option<&str>) -> Decision {
        if key.is_none() {
            return self.decision_for(Owner::Baseline);
        }
        let Some(snapshots) = &self.snapshots else {
            return self.decision_for(Owner::Baseline);
        };
        let decision = snapshots
            .with_routes(topic, |routes| self.decision_for(routes.owner(topic, partition, offset, key)))
            .unwrap_or(Decision::Wait);
        if decision == Decision::Wait {
            snapshots.request(topic);
        }
        decision
    }

    fn decision_for(&self, owner: Owner<'_>) -> Decision {
        match owner {
            Owner::NotYetKnown => Decision::Wait,
            Owner::Baseline if self.sandbox.is_none() => Decision::Process,
            Owner::Sandbox(claim) if self.sandbox.as_ref() == Some(&claim.sandbox) => Decision::Process,
            Owner::Baseline | Owner::Sandbox(_) => Decision::Skip,
        }
    }

    /// Like [`Gate::decide`], but waits up to 100 ms for a newer snapshot before it returns
    /// [`Decision::Wait`].
    pub async fn decide_patiently(
        &self,
        topic: &str,
        partition: i32,
        offset: i64,
        key: Option<&str>,
    ) -> Decision {
        match self.decide(topic, partition, offset, key) {
            Decision::Wait => self.settle(topic, partition, offset).await,
            decision => return decision,
        }
        self.decide(topic, partition, offset, key)
    }

    /// Whether the gate can decide on the record at this offset, whatever its routing key. If not, this
    /// requests a newer snapshot. Use it to find out when to resume a paused partition.
    pub fn is_sealed(&self, topic: &str, partition: i32, offset: i64) -> bool {
        self.decide(topic, partition, offset, Some("")) != Decision::Wait
    }

    /// Waits up to 100 ms for a requested snapshot to seal the offset. Returns at once if the route map was
    /// slow or down at the last request.
    pub async fn settle(&self, topic: &str, partition: i32, offset: i64) {
        if let Some(snapshots) = &self.snapshots {
            snapshots.wait_for_seal(topic, partition, offset).await;
        }
    }
}
