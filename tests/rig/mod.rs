//! Real servers on loopback, the real binary, and a checker. Each test gets a Postgres of its own.
//! One Kafka broker serves them all, under names of their own.

pub mod aws;
mod bank;
mod bridge;
mod browser;
mod certificates;
mod checker;
mod connect;
mod kafka;
mod machine;
mod postgres;
mod proxy;
mod registry;
mod routes;
mod secure;
mod writers;

use std::path::PathBuf;

pub use bank::{BOOKS, Bank};
pub use bridge::{Bridge, Finished, MARKER, outfall};
pub use browser::Browser;
pub use certificates::Certificate;
pub use checker::Findings;
pub use connect::{Connect, Hired, JSON_CONVERTER, Rest, STRING_CONVERTER, is_streaming};
pub use kafka::{Kafka, Record, java_partition};
pub use machine::{command, free_port, new_folder, run, servers, wait_for, wait_within};
pub use postgres::{NEWEST_POSTGRES, OLDEST_POSTGRES, Postgres};
pub use proxy::{Api, Proxy, Verdict, Weather};
pub use registry::{Registry, peer};
pub use routes::{Driver, Kit, RouteMap, python};
pub use secure::{Acl, Secure, password_of};
pub use writers::Writers;

/// `ledger` keeps every committed row, whatever is deleted from the outbox.
const TABLES: &str = "
    CREATE TABLE outbox (id bigserial PRIMARY KEY, aggregatetype text DEFAULT 'account', aggregateid text DEFAULT 'k',
                         type text DEFAULT 'Moved', payload jsonb DEFAULT '{}', metadata jsonb);
    CREATE TABLE ledger (id bigint, aggregatetype text, aggregateid text, payload text, routing_key text);
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO public.ledger SELECT id, aggregatetype, aggregateid, payload, metadata ->> 'routing-key' FROM new;
        RETURN NULL;
    END $$;
    CREATE TRIGGER note AFTER INSERT ON outbox REFERENCING NEW TABLE AS new EXECUTE FUNCTION note();";

pub const AT_LEAST_ONCE: &str = "delivery = 'at-least-once'";
pub const IN_POSTGRES: &str = "delivery = 'at-least-once'\ncheckpoints = 'postgres'";

/// The size of a test's input: `quick` in the suite, and `full` under `scripts/soak sizes`.
pub fn sized<T>(quick: T, full: T) -> T {
    if std::env::var_os("SOAK_SIZES").is_some() { full } else { quick }
}

/// One connector with its servers.
pub struct Rig {
    pub name: String,
    pub folder: PathBuf,
    pub pg: Postgres,
    pub kafka: &'static Kafka,
    pub file: File,
    /// For every command.
    pub variables: Vec<(&'static str, String)>,
    /// Another build of Outfall to run, in place of the one under test.
    pub binary: Option<String>,
}

/// The connector file. It is written anew for each command.
#[derive(Clone, Default)]
pub struct File {
    pub url: String,
    pub brokers: String,
    /// Empty: the file has no outbox.
    pub table: String,
    pub create_topics: bool,
    /// More lines for each section.
    pub postgres: String,
    pub kafka: String,
    pub outbox: String,
    /// Further sections.
    pub tail: String,
}

impl Rig {
    pub fn new() -> Rig {
        Rig::with(&[])
    }

    /// With these lines in `postgresql.conf`.
    pub fn with(settings: &[&str]) -> Rig {
        Rig::on(Postgres::new(settings), Kafka::shared())
    }

    pub fn on(pg: Postgres, kafka: &'static Kafka) -> Rig {
        let folder = new_folder("rig");
        let name = folder.file_name().unwrap().to_str().unwrap().to_owned();
        pg.execute(TABLES);
        let file = File {
            url: pg.url(),
            brokers: kafka.brokers(),
            table: "public.outbox".into(),
            create_topics: true,
            ..File::default()
        };
        Rig { name, folder, pg, kafka, file, variables: Vec::new(), binary: None }
    }

    /// Applies what `outfall sql` prints.
    pub fn install_sql(&self) {
        self.pg.execute(&Bridge::spawn(outfall().arg("sql")).finish().succeeds().stdout);
    }

    pub fn slot(&self) -> String {
        format!("outfall_{}", self.name)
    }

    pub fn topic(&self, kind: &str) -> String {
        format!("{}.{kind}", self.name)
    }

    pub fn checkpoint_topic(&self) -> String {
        format!("outfall.checkpoints.{}", self.name)
    }

    /// Writes the connector file, and returns its path.
    pub fn path(&self) -> String {
        let File { url, brokers, table, postgres, kafka, outbox, tail, .. } = &self.file;
        let create = if self.file.create_topics { "create_topics = { partitions = 3 }" } else { "" };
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
        let text = format!(
            "[postgres]\nurl = {url:?}\n{postgres}\n[kafka]\nbrokers = {brokers:?}\n{create}\n{kafka}\n{outbox}\n{tail}\n"
        );
        let path = self.folder.join(format!("{}.toml", self.name));
        if std::fs::read_to_string(&path).ok().as_ref() != Some(&text) {
            std::fs::write(&path, text).unwrap();
        }
        path.to_str().unwrap().to_owned()
    }

    /// Sends the connector's Postgres connections through a proxy.
    pub fn proxy_postgres(&mut self) -> Proxy {
        let proxy = Proxy::plain(self.pg.port);
        self.file.url = self.file.url.replace(&self.pg.port.to_string(), &proxy.port().to_string());
        proxy
    }

    pub fn proxy_kafka(&mut self) -> Proxy {
        let proxy = Proxy::kafka(&self.kafka.ports);
        self.file.brokers = proxy.addresses();
        proxy
    }

    pub fn outfall(&self) -> std::process::Command {
        let mut command = self.binary.as_deref().map_or_else(outfall, bridge::outfall_at);
        command.envs(self.variables.iter().cloned()).env("HOME", &self.folder);
        command
    }

    /// Writes a file that only its owner may read, beside the connector's, and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        machine::write_private(&self.folder.join(name), content.as_ref())
    }

    /// Runs `outfall COMMAND FILE FLAGS...` to its end.
    pub fn command(&self, command: &str, flags: &[&str]) -> Finished {
        Bridge::spawn(self.outfall().arg(command).arg(self.path()).args(flags)).finish()
    }

    pub fn spawn(&self) -> Bridge {
        self.spawn_with(&[])
    }

    pub fn spawn_with(&self, variables: &[(&str, &str)]) -> Bridge {
        let listen = format!("127.0.0.1:{}", free_port());
        let mut bridge = Bridge::spawn(
            self.outfall().args(["run", &self.path(), "--listen", &listen]).envs(variables.iter().copied()),
        );
        bridge.listen = listen;
        bridge
    }

    /// A bridge that is streaming.
    pub fn start(&self) -> Bridge {
        let bridge = self.spawn();
        bridge.wait_for_state("streaming");
        bridge
    }

    pub fn try_catch_up(&self) -> Finished {
        self.command("run", &["--until-caught-up", "--listen", "off"])
    }

    #[track_caller]
    pub fn catch_up(&self) -> Finished {
        self.try_catch_up().succeeds()
    }

    /// Runs until the process kills itself at the named step of the protocol.
    #[track_caller]
    pub fn crash_at(&self, step: &str) {
        self.spawn_with(&[("OUTFALL_CRASH_AT", step)]).finish().was_killed();
    }

    /// The run stops with this code, and says each of `words`.
    #[track_caller]
    pub fn stops_with(&self, code: &str, words: &[&str]) -> Finished {
        self.try_catch_up().exits(1).says(&[&format!("code=\"{code}\"")]).says(words)
    }

    #[track_caller]
    pub fn recover(&self, way: &str) -> Finished {
        self.command("recover", &[way, "--yes"]).succeeds()
    }

    /// One transaction of `count` rows over seven keys.
    pub fn insert(&self, count: usize) {
        self.pg.execute(&format!(
            "INSERT INTO outbox (aggregateid, payload) SELECT 'k' || n % 7, jsonb_build_object('n', n, 'r', random()) FROM generate_series(1, {count}) n"
        ));
    }

    /// As [`Rig::insert`], but only the WAL keeps the rows.
    pub fn insert_and_delete(&self, count: usize) {
        let newest = self.pg.number("SELECT coalesce(max(id), 0) FROM ledger");
        self.insert(count);
        self.pg.execute(&format!("DELETE FROM outbox WHERE id > {newest}"));
    }

    /// Agrees to a file without this source.
    #[track_caller]
    pub fn remove_source(&self, table: &str) -> Finished {
        Bridge::spawn(self.outfall().args(["sources", "remove", &self.path(), "--table", table, "--yes"]))
            .finish()
            .succeeds()
    }

    /// The committed records of the outbox's usual topic, partition by partition.
    pub fn records(&self) -> Vec<Record> {
        self.kafka.records(&self.topic("account"))
    }

    /// Waits until consumers can see that many records, and returns them in the order of their positions.
    pub fn wait_for_records(&self, count: usize) -> Vec<Record> {
        let mut records = Vec::new();
        wait_for(&format!("{count} records"), || {
            records = self.kafka.visible_records(&self.topic("account"));
            records.len() >= count
        });
        records.sort_by_key(|record| record.header("position"));
        records
    }

    /// A row that is deleted before there is a slot is beyond any bridge, so the checker must not expect it.
    pub fn put_off_deletes_until_there_is_a_slot(&self) {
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

    /// A column or expression of the slot's row.
    pub fn slot_figure(&self, expression: &str) -> String {
        self.pg.text(&format!("SELECT coalesce((SELECT ({expression})::text FROM pg_replication_slots WHERE slot_name = '{}'), '')", self.slot()))
    }

    pub fn wait_for_free_slot(&self) {
        wait_for("the slot to be free", || self.slot_figure("active") != "true");
    }

    pub fn drop_slot(&self) {
        self.wait_for_free_slot();
        self.pg.execute(&format!("SELECT pg_drop_replication_slot('{}')", self.slot()));
    }
}
