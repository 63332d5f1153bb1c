//! What an operator does to the connector, between the soak's faults.
//!
//! The writers' outbox must come through untouched. The actions work on two more outboxes, whose every row
//! has a known fate: `side` comes and goes and gets gaps, and `risky` gets bad rows.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::Soak;
use crate::rig::*;

#[derive(Clone, Copy, Debug)]
pub enum Action {
    DeployOlderFile,
    AddOrRemoveSource,
    RecoverWithoutGap,
    RecoverFromTable,
    AcceptGap,
    AdoptSlot,
    SetAside,
    Retry,
    Discard,
    Replay,
    Repartition,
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

/// Every kind comes once before any is drawn.
pub fn draw(random: &mut Rng, count: u64) -> Vec<Action> {
    let mut actions = ACTIONS.to_vec();
    actions.resize_with(actions.len().max(count as usize), || ACTIONS[random.usize(..ACTIONS.len())]);
    random.shuffle(&mut actions);
    actions
}

pub struct Operator {
    has_side: bool,
    /// By topic and key, the ids that must be published, in order.
    expected: BTreeMap<(&'static str, String), Vec<String>>,
    /// How many records each replay must have.
    replays: BTreeMap<String, u64>,
    partitions: i32,
}

impl Operator {
    pub fn new(rig: &mut Rig) -> Operator {
        rig.pg.execute(
            "CREATE TABLE side (id bigserial PRIMARY KEY, aggregateid text, payload text DEFAULT '', metadata jsonb);
             CREATE TABLE risky (LIKE side INCLUDING ALL); CREATE ROLE keeper SUPERUSER",
        );
        let operator =
            Operator { has_side: true, expected: BTreeMap::new(), replays: BTreeMap::new(), partitions: 3 };
        rig.file.outbox = "cleanup = { keep = '5s' }".into();
        rig.file.tail = sections(rig, &["risky", "side"]);
        operator
    }

    fn tables(&self) -> &'static [&'static str] {
        if self.has_side { &["risky", "side"] } else { &["risky"] }
    }

    pub fn check(&self, rig: &Rig) {
        let (mut found, mut replays) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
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
        assert_eq!((&found, &replays), (&self.expected, &self.replays));
    }
}

fn sections(rig: &Rig, tables: &[&str]) -> String {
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
                self.insist(&["recover"], &["--from-table", "--yes"], "");
            }
            Action::RecoverFromTable => {
                self.write("side", &key, "NULL");
                self.rig.pg.execute(&format!("ALTER PUBLICATION {} DROP TABLE side", self.rig.slot()));
                self.write("side", &key, "NULL");
                self.insist(&["recover"], &["--from-table", "--yes"], "");
                self.write("side", &key, "NULL");
                self.deploy();
            }
            Action::AcceptGap => {
                self.rig.pg.execute(&format!(
                    "ALTER PUBLICATION {0} OWNER TO keeper; ALTER PUBLICATION {0} OWNER TO postgres",
                    self.rig.slot()
                ));
                self.insist(&["recover"], &["--accept-gap", "--yes"], "has no gap");
                self.deploy();
            }
            Action::AdoptSlot => self.adopt_slot(),
            Action::SetAside => self.set_aside(&key),
            Action::Retry | Action::Discard => {
                let id = self.write("risky", &key, "'[1]'");
                self.write("risky", &key, "NULL");
                self.decide(action, ("risky", &key), &id);
            }
            Action::Replay => self.replay(&key),
            Action::Repartition => {
                self.write("risky", &key, "NULL");
                self.catch_up();
                self.operator.partitions += 1;
                self.restart_broker();
                wait_for("every replica to be in sync", || self.rig.kafka.is_in_sync());
                self.rig.kafka.grow_topic(&self.rig.topic("risky"), self.operator.partitions);
                self.insist(&["repartition"], &["--topic", &self.rig.topic("risky"), "--yes"], "");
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

    /// Returns the row's id. `metadata` is SQL.
    fn write(&mut self, table: &'static str, key: &str, metadata: &str) -> String {
        let id = self.rig.pg.text(&format!(
            "INSERT INTO {table} (aggregateid, metadata) VALUES ('{key}', {metadata}) RETURNING id"
        ));
        self.operator.expected.entry((table, key.into())).or_default().push(id.clone());
        id
    }

    /// Repeats a command that a fault has cut off, until it succeeds or says that nothing is left to do.
    fn insist(&self, command: &[&str], flags: &[&str], when_done: &str) -> Finished {
        for attempt in 1.. {
            let outcome =
                Bridge::spawn(self.rig.outfall().args(command).arg(self.rig.path()).args(flags)).finish();
            if outcome.status.success() || (!when_done.is_empty() && outcome.output().contains(when_done)) {
                return outcome;
            }
            println!("{}", outcome.output());
            assert!(attempt < 10, "{command:?} keeps failing");
        }
        unreachable!()
    }

    fn catch_up(&self) {
        self.insist(&["run"], &["--until-caught-up", "--listen", "off"], "");
    }

    /// Restarts the instances with the present file, one after the other. Those that had stopped for a person start afresh.
    fn deploy(&mut self) {
        self.rig.file.tail = sections(&self.rig, self.operator.tables());
        for at in 0..2 {
            self.bridges[at] = self.rig.spawn();
        }
    }

    fn deploy_older_file(&mut self, key: &str) {
        self.write("risky", key, "NULL");
        self.rig.file.tail.clear();
        self.bridges = [self.rig.spawn(), self.rig.spawn()];
        self.write("risky", key, "NULL");
        self.bridges.iter().for_each(|bridge| bridge.wait_for_log("source-missing"));
        self.deploy();
    }

    /// The rows that are written while the source is out are published when it comes back.
    fn toggle_side(&mut self) {
        self.operator.has_side = !self.operator.has_side;
        if self.operator.has_side {
            self.write("side", "absent", "NULL");
            self.rig.file.tail = sections(&self.rig, self.operator.tables());
            self.insist(&["recover"], &["--from-table", "--yes"], "");
            self.deploy();
        } else {
            self.catch_up();
            self.insist(&["sources", "remove"], &["--table", "side", "--yes"], "");
            self.deploy();
            self.catch_up();
        }
    }

    /// Adopting repeats what the slot was not told of, so the connector first comes to a clean stop.
    fn adopt_slot(&mut self) {
        self.restart_broker();
        wait_for("every replica to be in sync", || self.rig.kafka.is_in_sync());
        self.bridges.iter().for_each(|bridge| bridge.signal(libc::SIGKILL));
        wait_for("the slot to stand at the checkpoint", || {
            self.catch_up();
            self.rig.wait_for_free_slot();
            let status = self.insist(&["status"], &["--json"], "").json();
            status["checkpoint_lsn"] == status["slot"]["confirmed_lsn"]
        });
        self.rig.kafka.delete_topic(&self.rig.checkpoint_topic());
        self.insist(&["recover"], &["--adopt-slot", "--yes"], "has a checkpoint");
        self.deploy();
    }

    fn set_aside(&mut self, key: &str) {
        let id = self.write("side", key, "'[1]'");
        self.write("side", key, "NULL");
        let mut position = None;
        wait_for("the connector to stop at the bad row", || {
            let logs = self.bridges.iter().map(Bridge::log).collect::<String>();
            position =
                logs.split_once("--dead-letter ").and_then(|(_, rest)| rest.get(..55).map(str::to_owned));
            position.is_some()
        });
        self.insist(
            &["recover"],
            &["--dead-letter", &position.unwrap(), "--yes"],
            "no event at that position",
        );
        self.deploy();
        self.decide(Action::Retry, ("side", key), &id);
    }

    /// Decides as soon as the dead letter shows, and kills the instance right after.
    fn decide(&mut self, action: Action, (table, key): (&'static str, &str), id: &str) {
        let sql = format!("SELECT count(*) FROM outfall.dead_letters WHERE id = '{id}'");
        wait_for("the dead letter", || self.rig.pg.number(&sql) > 0);
        if let Action::Discard = action {
            self.insist(&["dead-letters", "discard"], &["--id", id, "--yes"], "no dead letter");
            self.operator.expected.get_mut(&(table, key.into())).unwrap().retain(|known| known != id);
        } else {
            self.insist(&["dead-letters", "retry"], &["--id", id, "--set", "metadata={}"], "no dead letter");
        }
        self.deploy();
    }

    fn replay(&mut self, key: &str) {
        (0..3).for_each(|_| drop(self.write("risky", key, "NULL")));
        self.catch_up();
        // A command that a fault cuts off may still have queued its replay, so the audit says which there are.
        self.insist(&["replay"], &["--key", key, "--yes"], "");
        let sql = format!(
            "SELECT record::json #>> '{{details,replay,id}}' FROM outfall.audit WHERE record::json #>> '{{details,key}}' = '{key}'"
        );
        self.operator.replays.extend(self.rig.pg.column(&sql).into_iter().map(|id| (id, 3)));
    }
}
