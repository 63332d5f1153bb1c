//! Runs random migrations and writes, with backlogs and kills. After each round, every topic must fold to its table, and
//! the marker in the protected columns must be in no record, log or stored value.
//! `scripts/soak migrations` runs this at full size. `table.rs` makes up the statements.

mod table;

use fastrand::Rng;
use table::{Table, Waits};

use super::*;

/// A connector is replaced after this many migrations, so that its topics stay short enough to read in every round.
const MIGRATIONS_PER_CONNECTOR: usize = 200;
const CRASH_POINTS: [&str; 5] =
    ["after-chunk", "after-batch", "after-events", "after-commit", "after-confirm"];

/// With a `registry`, the tables that match a pattern are Avro.
fn sections(registry: Option<&Proxy>) -> String {
    let format = if registry.is_some() { AVRO } else { "" };
    let registry = registry.map_or(String::new(), |proxy| registry_at(proxy.port()));
    let common = "backfill = true\nremoved_partitions = 'delete'\nexcept_columns = ['ssn']
        mask = [{ columns = ['email'], hash = 'pepper' }]";
    format!(
        "[[table]]\ntable = 'named'\n{common}\n[[table]]\ntables = 'public[.]flat_.*'\nformat = 'flat'\n{common}\n{format}
        [[table]]\ntables = 'public[.]any_.*'\n{common}\n{format}\n{registry}"
    )
}

fn number_from_environment(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap())
}

#[test]
fn topics_equal_their_tables_and_nothing_leaks_through_random_migrations() {
    fuzz(|| None);
}

/// The registry is often down, so the Avro tables are blocked and catch up across migrations.
#[test]
fn avro_topics_equal_their_tables_through_random_migrations_and_outages() {
    fuzz(|| Some(Proxy::plain(Registry::shared().port)));
}

fn fuzz(registry: impl Fn() -> Option<Proxy>) {
    let seed = number_from_environment("SOAK_SEED").unwrap_or(1);
    let total = number_from_environment("SOAK_MIGRATIONS").unwrap_or(60) as usize;
    for (index, done) in (0..total).step_by(MIGRATIONS_PER_CONNECTOR).enumerate() {
        // A failure is repeated by a run with this seed, as far as the timing of the kills allows.
        let seed = seed + index as u64;
        println!("Seed {seed}: {done} of {total} migrations are done");
        Fuzzer::new(seed, registry()).run(MIGRATIONS_PER_CONNECTOR.min(total - done));
    }
}

struct Fuzzer {
    rig: Rig,
    registry: Option<Proxy>,
    random: Rng,
    tables: Vec<Table>,
    /// Every name that a table has had, and so every topic that may exist.
    names: Vec<String>,
    bridge: Option<Bridge>,
    /// Every statement so far, for the report of a failure.
    statements: Vec<String>,
}

impl Fuzzer {
    fn new(seed: u64, registry: Option<Proxy>) -> Fuzzer {
        let rig = capturing("SELECT", &sections(registry.as_ref()));
        let tables = vec![
            Table::new("named", false),
            Table::new("flat_0", false),
            Table::new("any_0", false),
            Table::new("any_parts", true),
        ];
        for table in &tables {
            rig.pg.execute(&table.create());
        }
        let names = tables.iter().map(|table| table.name.clone()).collect();
        Fuzzer {
            rig,
            registry,
            random: Rng::with_seed(seed),
            tables,
            names,
            bridge: None,
            statements: Vec::new(),
        }
    }

    fn run(mut self, migrations: usize) {
        self.check();
        for _ in 0..migrations {
            self.disturb_connector();
            let index = self.random.usize(..self.tables.len());
            self.write(index);
            let (sql, waits) = self.tables[index].migrate(&mut self.random);
            if waits == Waits::Before {
                self.catch_up();
            }
            self.execute(sql);
            if !self.names.contains(&self.tables[index].name) {
                self.names.push(self.tables[index].name.clone());
            }
            self.write(index);
            if self.random.u8(..8) == 0 {
                self.check();
            }
        }
        self.check();
    }

    /// Sometimes kills the connector, or starts one that may crash at a random step.
    fn disturb_connector(&mut self) {
        if self.registry.is_some() && self.random.u8(..3) == 0 {
            let is_up = self.random.bool();
            self.set_registry(is_up);
        }
        match self.random.u8(..8) {
            0 => self.kill(),
            1 => {
                self.kill();
                let bridge = self.rig.spawn();
                wait_for("a stream", || is_publishing(&bridge));
                self.bridge = Some(bridge);
            }
            2 => {
                self.kill();
                let step = format!("{}:{}", CRASH_POINTS[self.random.usize(..5)], self.random.u8(1..4));
                let mut bridge = self.rig.spawn_with(&[("OUTFALL_CRASH_AT", &step)]);
                wait_for("a crash or a stream", || bridge.has_exited() || is_publishing(&bridge));
                self.bridge = Some(bridge);
            }
            _ => {}
        }
    }

    fn set_registry(&mut self, is_up: bool) {
        if let Some(proxy) = &self.registry {
            self.statements.push(format!("-- the registry is {}", if is_up { "up" } else { "down" }));
            proxy.set(if is_up { NetworkCondition::Normal } else { NetworkCondition::Refuse });
        }
    }

    fn kill(&mut self) {
        if let Some(bridge) = self.bridge.take() {
            assert!(!bridge.log().contains(MARKER));
        }
    }

    fn write(&mut self, table: usize) {
        for _ in 0..self.random.u8(..3) {
            let sql = self.tables[table].write(&mut self.random);
            self.execute(sql);
        }
    }

    fn execute(&mut self, sql: String) {
        self.statements.push(sql.clone());
        self.rig.pg.execute(&sql);
    }

    fn catch_up(&mut self) {
        self.kill();
        self.set_registry(true);
        let log = self.rig.catch_up().never_says(MARKER).output();
        self.statements.push(format!("/* caught up\n{log}*/"));
    }

    fn check(&mut self) {
        self.catch_up();
        for table in &mut self.tables {
            table.is_settled = true;
            let columns = table.published_columns();
            let line =
                |row: &Value| String::from_iter(columns.iter().map(|name| format!("{name}={} ", row[name])));
            let stored = self.rig.pg.column(&format!("SELECT to_jsonb(t) FROM {} t", table.name));
            let mut stored =
                Vec::from_iter(stored.iter().map(|row| line(&serde_json::from_str(row).unwrap())));
            let mut folded = Vec::from_iter(fold(&self.rig, &table.name).iter().map(line));
            stored.sort();
            folded.sort();
            assert_eq!(folded, stored, "the topic of {}\n{}", table.name, explain(&self.rig, &table.name));
        }
        assert_nothing_leaked(&self.rig, &Vec::from_iter(self.names.iter().map(String::as_str)));
        let own_tables = "SELECT query_to_xml('TABLE ' || oid::regclass, true, true, '') FROM pg_class
            WHERE relkind = 'r' AND relnamespace::regnamespace::text = 'outfall'";
        assert!(!self.rig.pg.column(own_tables).concat().contains(MARKER));
    }
}

impl Drop for Fuzzer {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("--- the statements\n{}", self.statements.join(";\n"));
        }
    }
}

/// A connector keeps backfilling for as long as a table with an unfinished snapshot is blocked.
fn is_publishing(bridge: &Bridge) -> bool {
    bridge.is_in_state("streaming") || bridge.log().contains("is blocked")
}

/// The connector's status and the table's records, for the report of a failure.
fn explain(rig: &Rig, table: &str) -> String {
    let shorten = |record: &Record| String::from_iter(json(&record.value).to_string().chars().take(300));
    let records = Vec::from_iter(changes(rig, table).iter().map(shorten));
    format!("{}{}", rig.command("status", &[]).output(), records.join("\n"))
}

/// Applies the table's records in order. Each record replaces its row, except for the values that it marks as unchanged.
fn fold(rig: &Rig, table: &str) -> Vec<Value> {
    let mut rows = BTreeMap::<Vec<u8>, Value>::new();
    for record in changes(rig, table) {
        let value = json(&record.value);
        let Some(key) = record.key else {
            assert_eq!(value["op"], "t");
            rows.clear();
            continue;
        };
        let mut row = if table.starts_with("flat") { value } else { value["after"].clone() };
        let earlier = rows.remove(&key).unwrap_or_default();
        let Some(fields) = row.as_object_mut() else { continue };
        for (name, value) in fields.iter_mut().filter(|(_, value)| *value == UNAVAILABLE) {
            *value = earlier[name].clone();
        }
        rows.insert(key, row);
    }
    rows.into_values().collect()
}
