//! The actions that an operator performs on the connector between the soak test's faults.
//!
//! No action may disturb the main outbox, which the writers fill. The actions use two more outboxes, and
//! record which of their rows must be published. `side` is removed, added again and given gaps. `risky` gets
//! bad rows, replays and new partitions.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::Soak;
use crate::rig::*;

#[derive(Clone, Copy, Debug)]
pub enum Action {
    /// Deploys a file that lacks the extra outboxes, which must stop the connector, and then the right file.
    DeployOlderFile,
    AddOrRemoveSource,
    RecoverWithoutGap,
    RecoverFromTable,
    AcceptGap,
    AdoptSlot,
    /// Turns a bad event that stopped the connector into a dead letter, and then corrects it.
    SetAside,
    Retry,
    Discard,
    Replay,
    Repartition,
    /// Checks that published rows are still being deleted.
    CleanUp,
}

const ACTIONS: [Action; 12] = [
    Action::DeployOlderFile,
    Action::AddOrRemoveSource,
    Action::RecoverWithoutGap,
    Action::RecoverFromTable,
    Action::AcceptGap,
    Action::AdoptSlot,
    Action::SetAside,
    Action::Retry,
    Action::Discard,
    Action::Replay,
    Action::Repartition,
    Action::CleanUp,
];

/// Returns every action once, plus random actions until there are `count`, in random order.
pub fn draw_actions(random: &mut Rng, count: u64) -> Vec<Action> {
    let mut actions = ACTIONS.to_vec();
    actions.resize_with(actions.len().max(count as usize), || ACTIONS[random.usize(..ACTIONS.len())]);
    random.shuffle(&mut actions);
    actions
}

/// What the actions have done so far, and what must therefore be in Kafka at the end.
pub struct Operator {
    /// Whether the connector file currently includes the outbox `side`.
    has_side: bool,
    /// For each table and key, the ids that must be published, in order.
    expected: BTreeMap<(&'static str, String), Vec<String>>,
    /// For each replay id, how many records it must have.
    replays: BTreeMap<String, u64>,
    /// The partition count of the topic of `risky`.
    partitions: i32,
}

impl Operator {
    /// Creates the two extra outboxes, and adds them to the rig's connector file.
    pub fn new(rig: &mut Rig) -> Operator {
        rig.pg.execute(
            "CREATE TABLE side (id bigserial PRIMARY KEY, aggregateid text, payload text DEFAULT '', metadata jsonb);
             CREATE TABLE risky (LIKE side INCLUDING ALL); CREATE ROLE other_owner SUPERUSER",
        );
        let operator =
            Operator { has_side: true, expected: BTreeMap::new(), replays: BTreeMap::new(), partitions: 3 };
        rig.file.outbox = "cleanup = { keep = '5s' }".into();
        rig.file.extra_sections = outbox_sections(rig, &["risky", "side"]);
        operator
    }

    fn tables(&self) -> &'static [&'static str] {
        if self.has_side { &["risky", "side"] } else { &["risky"] }
    }

    /// Asserts that the topics of the extra outboxes have exactly the expected events and replays.
    pub fn check(&self, rig: &Rig) {
        let mut found = BTreeMap::<_, Vec<_>>::new();
        let mut replays = BTreeMap::new();
        for table in ["risky", "side"] {
            let mut records = rig.kafka.records(&rig.topic(table));
            records.sort_by_key(|record| record.header("position"));
            for record in records {
                let key = String::from_utf8(record.key.clone().unwrap()).unwrap();
                match record.header("replay-id") {
                    Some(id) => *replays.entry(id).or_default() += 1,
                    None => found.entry((table, key)).or_default().push(record.header("id").unwrap()),
                }
            }
        }
        assert_eq!(found, self.expected);
        assert_eq!(replays, self.replays);
    }
}

/// The connector file's `[[outbox]]` sections for these tables.
fn outbox_sections(rig: &Rig, tables: &[&str]) -> String {
    let section = |table: &&str| {
        let on_error = if *table == "risky" { "dead-letter" } else { "stop" };
        format!("[[outbox]]\ntable = '{table}'\ntopic = '{}'\non_error = '{on_error}'\n", rig.topic(table))
    };
    tables.iter().map(section).collect()
}

impl Soak {
    pub(super) fn act(&mut self, action: Action) {
        let key = format!("k{}", self.random.u64(..));
        if !self.operator.has_side && matches!(action, Action::RecoverFromTable | Action::SetAside) {
            self.toggle_side();
        }
        match action {
            Action::DeployOlderFile => self.deploy_older_file(&key),
            Action::AddOrRemoveSource => self.toggle_side(),
            Action::RecoverWithoutGap => {
                self.write("risky", &key, "NULL");
                self.run_until_done(&["recover"], &["--from-table", "--yes"], None);
            }
            Action::RecoverFromTable => {
                self.write("side", &key, "NULL");
                // The next row is not in the publication, so only the table has it.
                self.rig.pg.execute(&format!("ALTER PUBLICATION {} DROP TABLE side", self.rig.slot()));
                self.write("side", &key, "NULL");
                self.run_until_done(&["recover"], &["--from-table", "--yes"], None);
                self.write("side", &key, "NULL");
                self.deploy();
            }
            Action::AcceptGap => {
                // A changed publication counts as a gap, although this change loses no event.
                self.rig.pg.execute(&format!(
                    "ALTER PUBLICATION {0} OWNER TO other_owner; ALTER PUBLICATION {0} OWNER TO postgres",
                    self.rig.slot()
                ));
                self.run_until_done(&["recover"], &["--accept-gap", "--yes"], Some("has no gap"));
                self.deploy();
            }
            Action::AdoptSlot => self.adopt_slot(),
            Action::SetAside => self.set_aside(&key),
            Action::Retry | Action::Discard => {
                let id = self.write("risky", &key, "'[1]'");
                self.write("risky", &key, "NULL");
                self.retry_or_discard(action, "risky", &key, &id);
            }
            Action::Replay => self.replay(&key),
            Action::Repartition => {
                self.write("risky", &key, "NULL");
                self.catch_up();
                self.operator.partitions += 1;
                self.restore_kafka();
                self.rig.kafka.grow_topic(&self.rig.topic("risky"), self.operator.partitions);
                self.run_until_done(&["repartition"], &["--topic", &self.rig.topic("risky"), "--yes"], None);
                self.write("risky", &key, "NULL");
            }
            Action::CleanUp => {
                let newest =
                    self.rig.pg.number("INSERT INTO outbox (aggregateid) VALUES ('probe') RETURNING id");
                let sql = format!("SELECT count(*) FROM outbox WHERE id = {newest}");
                wait_for("a row to be cleaned up", || self.rig.pg.number(&sql) == 0);
            }
        }
    }

    /// Inserts a row, records that it must be published, and returns its id. `metadata` is an SQL expression.
    fn write(&mut self, table: &'static str, key: &str, metadata: &str) -> String {
        let id = self.rig.pg.text(&format!(
            "INSERT INTO {table} (aggregateid, metadata) VALUES ('{key}', {metadata}) RETURNING id"
        ));
        self.operator.expected.entry((table, key.into())).or_default().push(id.clone());
        id
    }

    /// Runs a command until it succeeds, at most ten times, because a fault can interrupt it.
    ///
    /// An interrupted attempt may already have done the work. So a failure also counts as success if its
    /// output contains `already_done`.
    fn run_until_done(&self, command: &[&str], flags: &[&str], already_done: Option<&str>) -> Finished {
        for attempt in 1.. {
            let outcome =
                Bridge::spawn(self.rig.outfall().args(command).arg(self.rig.connector_path()).args(flags))
                    .finish();
            if outcome.status.success() || already_done.is_some_and(|text| outcome.output().contains(text)) {
                return outcome;
            }
            println!("{}", outcome.output());
            assert!(attempt < 10, "{command:?} keeps failing");
        }
        unreachable!()
    }

    fn catch_up(&self) {
        self.run_until_done(&["run"], &["--until-caught-up", "--listen", "off"], None);
    }

    /// Kills and restarts each worker in turn, with the current file. This also restarts a failed connector.
    fn deploy(&mut self) {
        self.rig.file.extra_sections = outbox_sections(&self.rig, self.operator.tables());
        for bridge in &mut self.bridges {
            *bridge = self.rig.spawn();
        }
    }

    fn deploy_older_file(&mut self, key: &str) {
        self.write("risky", key, "NULL");
        self.rig.file.extra_sections.clear();
        self.bridges = [self.rig.spawn(), self.rig.spawn()];
        self.write("risky", key, "NULL");
        for bridge in &self.bridges {
            bridge.wait_for_log("source-missing");
        }
        self.deploy();
    }

    /// Removes the outbox `side`, or adds it again. A row that was written while it was removed must be published.
    fn toggle_side(&mut self) {
        self.operator.has_side = !self.operator.has_side;
        if self.operator.has_side {
            self.write("side", "absent", "NULL");
            self.rig.file.extra_sections = outbox_sections(&self.rig, self.operator.tables());
            self.run_until_done(&["recover"], &["--from-table", "--yes"], None);
            self.deploy();
        } else {
            self.catch_up();
            self.run_until_done(&["sources", "remove"], &["--table", "side", "--yes"], None);
            self.deploy();
            self.catch_up();
        }
    }

    /// Deletes the checkpoint, and continues from the slot's position.
    ///
    /// That would repeat any event that was published but not confirmed to the slot. So this first brings
    /// the slot up to the checkpoint.
    fn adopt_slot(&mut self) {
        self.restore_kafka();
        for bridge in &self.bridges {
            bridge.signal(libc::SIGKILL);
        }
        wait_for("the slot to reach the checkpoint", || {
            self.catch_up();
            self.rig.wait_for_free_slot();
            let status = self.run_until_done(&["status"], &["--json"], None).json();
            status["checkpoint_lsn"] == status["slot"]["confirmed_lsn"]
        });
        self.rig.kafka.delete_topic(&self.rig.checkpoint_topic());
        self.run_until_done(&["recover"], &["--adopt-slot", "--yes"], Some("has a checkpoint"));
        self.deploy();
    }

    fn set_aside(&mut self, key: &str) {
        let id = self.write("side", key, "'[1]'");
        self.write("side", key, "NULL");
        let mut position = None;
        wait_for("the connector to stop at the bad row", || {
            let logs = self.bridges.iter().map(Bridge::log).collect::<String>();
            // The fault suggests a command that names the event by its position, which has 55 characters.
            position =
                logs.split_once("--dead-letter ").and_then(|(_, rest)| rest.get(..55).map(str::to_owned));
            position.is_some()
        });
        self.run_until_done(
            &["recover"],
            &["--dead-letter", &position.unwrap(), "--yes"],
            Some("no event at that position"),
        );
        self.deploy();
        self.retry_or_discard(Action::Retry, "side", key, &id);
    }

    /// Retries or discards a dead letter as soon as it is stored, and kills the workers right afterwards.
    fn retry_or_discard(&mut self, action: Action, table: &'static str, key: &str, id: &str) {
        let sql = format!("SELECT count(*) FROM outfall.dead_letters WHERE id = '{id}'");
        wait_for("the dead letter", || self.rig.pg.number(&sql) > 0);
        if let Action::Discard = action {
            self.run_until_done(&["dead-letters", "discard"], &["--id", id, "--yes"], Some("no dead letter"));
            self.operator.expected.get_mut(&(table, key.into())).unwrap().retain(|known| known != id);
        } else {
            self.run_until_done(
                &["dead-letters", "retry"],
                &["--id", id, "--set", "metadata={}"],
                Some("no dead letter"),
            );
        }
        self.deploy();
    }

    fn replay(&mut self, key: &str) {
        for _ in 0..3 {
            self.write("risky", key, "NULL");
        }
        self.catch_up();
        // An interrupted attempt may still have queued a replay, so the ids are read from the audit table.
        self.run_until_done(&["replay"], &["--key", key, "--yes"], None);
        let sql = format!(
            "SELECT record::json #>> '{{details,replay,id}}' FROM outfall.audit WHERE record::json #>> '{{details,key}}' = '{key}'"
        );
        self.operator.replays.extend(self.rig.pg.column(&sql).into_iter().map(|id| (id, 3)));
    }
}
