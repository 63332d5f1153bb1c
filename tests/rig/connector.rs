//! [`Rig`], the starting point of most tests: one connector, with its servers and its connector file.

use std::path::PathBuf;

use super::bridge::{Bridge, Finished, outfall, outfall_at};
use super::kafka::{Kafka, Record};
use super::machine::{free_port, new_folder, wait_for, write_private};
use super::postgres::Postgres;
use super::proxy::Proxy;

/// The outbox, and a trigger that copies each inserted row to `ledger`. The checker reads `ledger`, because rows
/// may be deleted from the outbox.
const TABLES: &str = "
    CREATE TABLE outbox (id bigserial PRIMARY KEY, aggregatetype text DEFAULT 'account', aggregateid text DEFAULT 'k',
                         type text DEFAULT 'Moved', payload jsonb DEFAULT '{}', metadata jsonb);
    CREATE TABLE ledger (id bigint, aggregatetype text, aggregateid text, payload text, routing_key text);
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO public.ledger SELECT id, aggregatetype, aggregateid, payload, metadata ->> 'routing-key' FROM new;
        RETURN NULL;
    END $$;
    CREATE TRIGGER note AFTER INSERT ON outbox REFERENCING NEW TABLE AS new EXECUTE FUNCTION note();";

/// A line for `rig.file.kafka` that turns Kafka transactions off.
pub const AT_LEAST_ONCE: &str = "delivery = 'at-least-once'";
/// Lines for `rig.file.kafka` that turn Kafka transactions off and store checkpoints in Postgres.
pub const CHECKPOINTS_IN_POSTGRES: &str = "delivery = 'at-least-once'\ncheckpoints = 'postgres'";

/// One connector with its servers. Dropping it stops its Postgres.
pub struct Rig {
    /// The connector's name, such as `rig104`. It is unique in the test process.
    pub name: String,
    /// Holds the connector file, and is the `HOME` of every command.
    pub folder: PathBuf,
    pub pg: Postgres,
    pub kafka: &'static Kafka,
    pub file: ConnectorFile,
    /// Environment variables that every command gets.
    pub variables: Vec<(&'static str, String)>,
    /// Another build of Outfall to run, in place of the one under test.
    pub binary: Option<String>,
}

/// The contents of the connector file. The rig writes them to disk before each command.
#[derive(Clone, Default)]
pub struct ConnectorFile {
    /// Whether the file sets `name`. A second connector on the same outbox needs that.
    pub has_name: bool,
    /// The Postgres URL.
    pub url: String,
    pub brokers: String,
    /// The outbox table. If this is empty, the file has no `[[outbox]]` section.
    pub table: String,
    /// Whether Outfall creates missing topics, with three partitions.
    pub create_topics: bool,
    /// Extra lines for `[postgres]`.
    pub postgres: String,
    /// Extra lines for `[kafka]`.
    pub kafka: String,
    /// Extra lines for `[[outbox]]`. If they start with `topic`, they replace the rig's topic template.
    pub outbox: String,
    /// Whole sections to append to the file.
    pub extra_sections: String,
}

impl Rig {
    /// Starts a new Postgres, and uses the shared Kafka broker. Outfall is not started.
    pub fn new() -> Rig {
        Rig::with(&[])
    }

    /// Like [`Rig::new`], with extra lines in `postgresql.conf`.
    pub fn with(settings: &[&str]) -> Rig {
        Rig::on(Postgres::new(settings), Kafka::shared())
    }

    /// Like [`Rig::new`], on the given servers.
    pub fn on(pg: Postgres, kafka: &'static Kafka) -> Rig {
        let folder = new_folder("rig");
        let name = folder.file_name().unwrap().to_str().unwrap().to_owned();
        pg.execute(TABLES);
        let file = ConnectorFile {
            url: pg.url(),
            brokers: kafka.brokers(),
            table: "public.outbox".into(),
            create_topics: true,
            ..ConnectorFile::default()
        };
        Rig { name, folder, pg, kafka, file, variables: Vec::new(), binary: None }
    }

    /// Runs the SQL that `outfall sql` prints.
    pub fn install_sql(&self) {
        self.pg.execute(&Bridge::spawn(outfall().arg("sql")).finish().succeeds().stdout);
    }

    pub fn slot(&self) -> String {
        format!("outfall_{}", self.name)
    }

    /// The topic to which the connector publishes events of this aggregate type.
    pub fn topic(&self, aggregate_type: &str) -> String {
        format!("{}.{aggregate_type}", self.name)
    }

    pub fn checkpoint_topic(&self) -> String {
        format!("outfall.checkpoints.{}", self.name)
    }

    /// Writes the connector file, and returns its path.
    pub fn connector_path(&self) -> String {
        let text = self.connector_toml();
        let path = self.folder.join(format!("{}.toml", self.name));
        // A running worker may be reading the file, so write it only if it has changed.
        if std::fs::read_to_string(&path).ok().as_ref() != Some(&text) {
            std::fs::write(&path, text).unwrap();
        }
        path.to_str().unwrap().to_owned()
    }

    fn connector_toml(&self) -> String {
        let ConnectorFile { url, brokers, table, postgres, kafka, outbox, extra_sections, .. } = &self.file;
        let create_topics = if self.file.create_topics { "create_topics = { partitions = 3 }" } else { "" };
        let topic = if outbox.starts_with("topic") {
            String::new()
        } else {
            format!("topic = '{}'", self.topic("{aggregatetype}"))
        };
        let outbox = if table.is_empty() {
            String::new()
        } else {
            format!("[[outbox]]\ntable = {table:?}\n{topic}\n{outbox}")
        };
        let name = if self.file.has_name { format!("name = {:?}\n", self.name) } else { String::new() };
        format!(
            "{name}[postgres]\nurl = {url:?}\n{postgres}\n[kafka]\nbrokers = {brokers:?}\n{create_topics}\n{kafka}\n{outbox}\n{extra_sections}\n"
        )
    }

    /// Sends the connector's Postgres connections through a proxy.
    pub fn proxy_postgres(&mut self) -> Proxy {
        let proxy = Proxy::plain(self.pg.port);
        self.file.url = self.file.url.replace(&self.pg.port.to_string(), &proxy.port().to_string());
        proxy
    }

    /// Sends the connector's Kafka connections through a proxy.
    pub fn proxy_kafka(&mut self) -> Proxy {
        let proxy = Proxy::kafka(&self.kafka.ports);
        self.file.brokers = proxy.addresses();
        proxy
    }

    /// An `outfall` command with the rig's environment variables and no arguments.
    pub fn outfall(&self) -> std::process::Command {
        let mut command = match &self.binary {
            Some(binary) => outfall_at(binary),
            None => outfall(),
        };
        command.envs(self.variables.iter().cloned()).env("HOME", &self.folder);
        command
    }

    /// Writes a file with mode 0600 into the rig's folder, and returns its path.
    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        write_private(&self.folder.join(name), content.as_ref())
    }

    /// Runs `outfall COMMAND FILE FLAGS...`, and waits for it to exit.
    pub fn command(&self, command: &str, flags: &[&str]) -> Finished {
        Bridge::spawn(self.outfall().arg(command).arg(self.connector_path()).args(flags)).finish()
    }

    /// Starts `outfall run` with an HTTP listener, and returns without waiting.
    pub fn spawn(&self) -> Bridge {
        self.spawn_with(&[])
    }

    /// Like [`Rig::spawn`], with extra environment variables.
    pub fn spawn_with(&self, variables: &[(&str, &str)]) -> Bridge {
        let listen = format!("127.0.0.1:{}", free_port());
        let mut bridge = Bridge::spawn(
            self.outfall()
                .args(["run", &self.connector_path(), "--listen", &listen])
                .envs(variables.iter().copied()),
        );
        bridge.listen = listen;
        bridge
    }

    /// Starts `outfall run`, and waits until the connector is streaming.
    pub fn start(&self) -> Bridge {
        let bridge = self.spawn();
        bridge.wait_for_state("streaming");
        bridge
    }

    /// Like [`Rig::catch_up`], but the run may fail.
    pub fn try_catch_up(&self) -> Finished {
        self.command("run", &["--until-caught-up", "--listen", "off"])
    }

    /// Runs Outfall until it has published everything that is committed, and asserts that it succeeds.
    #[track_caller]
    pub fn catch_up(&self) -> Finished {
        self.try_catch_up().succeeds()
    }

    /// Runs Outfall until it kills itself at a crash point. `src/pipeline/crash.rs` explains `step`.
    #[track_caller]
    pub fn crash_at(&self, step: &str) {
        self.spawn_with(&[("OUTFALL_CRASH_AT", step)]).finish().was_killed();
    }

    /// Runs Outfall, and asserts that it stops with the fault `code` and prints each of `words`.
    #[track_caller]
    pub fn stops_with(&self, code: &str, words: &[&str]) -> Finished {
        self.try_catch_up().exits(1).says(&[&format!("code=\"{code}\"")]).says(words)
    }

    /// Runs `outfall recover` with a mode such as `--from-table`, and asserts that it succeeds.
    #[track_caller]
    pub fn recover(&self, mode: &str) -> Finished {
        self.command("recover", &[mode, "--yes"]).succeeds()
    }

    /// Inserts `count` outbox rows in one transaction, spread over the keys `k0` to `k6`.
    pub fn insert(&self, count: usize) {
        self.pg.execute(&format!(
            "INSERT INTO outbox (aggregateid, payload) SELECT 'k' || n % 7, jsonb_build_object('n', n, 'r', random()) FROM generate_series(1, {count}) n"
        ));
    }

    /// Publishes ten rows, and leaves five more waiting in the slot.
    pub fn with_backlog(self) -> Rig {
        self.catch_up();
        self.insert(10);
        self.catch_up();
        self.insert(5);
        self.wait_for_free_slot();
        self
    }

    /// Like [`Rig::insert`], but then deletes the rows, so that only the WAL has them.
    pub fn insert_and_delete(&self, count: usize) {
        let newest = self.pg.number("SELECT coalesce(max(id), 0) FROM ledger");
        self.insert(count);
        self.pg.execute(&format!("DELETE FROM outbox WHERE id > {newest}"));
    }

    /// Runs `outfall sources remove`, which allows the connector to run without this table.
    #[track_caller]
    pub fn remove_source(&self, table: &str) -> Finished {
        Bridge::spawn(self.outfall().args([
            "sources",
            "remove",
            &self.connector_path(),
            "--table",
            table,
            "--yes",
        ]))
        .finish()
        .succeeds()
    }

    /// The committed records of the `account` topic, ordered by partition and then by offset.
    pub fn records(&self) -> Vec<Record> {
        self.kafka.records(&self.topic("account"))
    }

    /// Waits until consumers can see at least `count` records in the `account` topic, and returns them ordered by
    /// their `position` header.
    pub fn wait_for_records(&self, count: usize) -> Vec<Record> {
        let mut records = Vec::new();
        wait_for(&format!("{count} records"), || {
            records = self.kafka.visible_records(&self.topic("account"));
            records.len() >= count
        });
        records.sort_by_key(|record| record.header("position"));
        records
    }

    /// Makes Postgres ignore deletes from the outbox until the connector has its slot.
    ///
    /// A row that is deleted before the slot exists can never be published, but the checker would expect it.
    pub fn ignore_deletes_until_there_is_a_slot(&self) {
        self.pg.execute(
            "CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                 RETURN CASE WHEN EXISTS (SELECT FROM pg_replication_slots WHERE slot_name !~ '_new$') THEN OLD END;
             END $$;
             CREATE TRIGGER hold BEFORE DELETE ON outbox FOR EACH ROW EXECUTE FUNCTION hold()",
        );
    }

    pub fn slot_count(&self) -> i64 {
        self.pg.number("SELECT count(*) FROM pg_replication_slots")
    }

    /// Evaluates a column or SQL expression on the connector's row of `pg_replication_slots`. Returns the empty
    /// string if the value is null or there is no slot.
    pub fn slot_column(&self, expression: &str) -> String {
        self.pg.text(&format!("SELECT coalesce((SELECT ({expression})::text FROM pg_replication_slots WHERE slot_name = '{}'), '')", self.slot()))
    }

    pub fn wait_for_free_slot(&self) {
        wait_for("the slot to be free", || self.slot_column("active") != "true");
    }

    pub fn drop_slot(&self) {
        self.wait_for_free_slot();
        self.pg.execute(&format!("SELECT pg_drop_replication_slot('{}')", self.slot()));
    }
}
