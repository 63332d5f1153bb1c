//! A consumer's database, and consumers that keep balances in it with each kit's processor.

use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, DefaultProducerContext, Producer, ThreadedProducer};
use rdkafka::{Offset, TopicPartitionList};
use serde_json::{Value, json};

use super::machine::{new_folder, wait_for};
use super::{Bridge, Driver, Finished, Kit, Rig, Secure, outfall, password_of};

/// `journal` has each effect in order. A payload fails while `poisons` holds its id.
pub const BOOKS: &str = "
    CREATE TABLE journal (n bigserial, consumer text, account text, id text, balance bigint, routing_key text);
    CREATE TABLE books (consumer text, account text, cents bigint, PRIMARY KEY (consumer, account));
    CREATE TABLE poisons (id text);
    CREATE FUNCTION book(consumer text, account text, id text, payload text, routing_key text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER AS $$ DECLARE balance bigint; BEGIN
        IF EXISTS (SELECT FROM poisons p WHERE p.id = book.id) THEN RAISE 'poisoned by %', payload; END IF;
        INSERT INTO books VALUES (consumer, left(coalesce(account, ''), 100), coalesce((payload::jsonb ->> 'cents')::bigint, 0))
        ON CONFLICT ON CONSTRAINT books_pkey DO UPDATE SET cents = books.cents + excluded.cents RETURNING cents INTO balance;
        INSERT INTO journal VALUES (DEFAULT, consumer, account, id, balance, routing_key);
    END $$;";

/// One service on one topic.
pub struct Bank<'a> {
    pub rig: &'a Rig,
    pub service: String,
    pub topic: String,
    pub dead_letters: String,
    /// What tests/drivers/README.md describes.
    pub setup: Value,
    pub brokers: String,
    producer: ThreadedProducer<DefaultProducerContext>,
}

impl Rig {
    /// With `outfall sql` and the books.
    pub fn for_consumers() -> Rig {
        let rig = Rig::new();
        rig.pg.execute(&(Bridge::spawn(outfall().arg("sql")).finish().succeeds().stdout + BOOKS));
        rig
    }
}

impl<'a> Bank<'a> {
    /// With a new topic. `options` are the kit's, where an empty `dead_letter_topic` stands for the bank's own.
    pub fn new(rig: &'a Rig, name: &str, partitions: i32, options: Value) -> Bank<'a> {
        let bank = Bank::on(rig, &format!("{}-{name}", rig.name), &rig.topic(name), options);
        rig.kafka.create_topics(std::slice::from_ref(&bank.topic), partitions);
        if bank.setup["options"].get("dead_letter_topic").is_some() {
            rig.kafka.create_topic(&bank.dead_letters, 1, &[("max.message.bytes", "20000")]);
        }
        bank
    }

    pub fn on(rig: &'a Rig, service: &str, topic: &str, mut options: Value) -> Bank<'a> {
        let dead_letters = format!("{service}.dead");
        if let Some(topic) = options.get_mut("dead_letter_topic") {
            *topic = json!(dead_letters);
        }
        // As a static member, a consumer that is killed need not be waited for.
        let setup = json!({
            "name": service, "options": options, "database": rig.pg.url(), "config": { "group.instance.id": "one" },
            "is_alone": false, "gap_seconds": 600, "nap_ms": 0, "unblock": rig.folder.join("unblock"),
        });
        let producer = rig
            .kafka
            .config()
            .set("partitioner", "murmur2_random")
            .set("enable.idempotence", "true")
            .create()
            .unwrap();
        let (service, topic) = (service.to_owned(), topic.to_owned());
        Bank { rig, service, topic, dead_letters, setup, brokers: rig.kafka.brokers(), producer }
    }

    /// To both servers, under the service's name.
    pub fn log_in(&mut self, secure: &Secure) {
        let (name, password) = (&self.service, password_of(&self.service));
        secure.set_secret(name, &password);
        self.brokers = secure.plain.clone();
        self.setup["database"] = json!(self.rig.pg.url().replace("postgres@", &format!("{name}@")));
        let login = [
            ("security.protocol", "SASL_PLAINTEXT"),
            ("sasl.mechanism", "PLAIN"),
            ("sasl.username", name),
            ("sasl.password", &password),
        ];
        login.into_iter().for_each(|(name, value)| self.setup["config"][name] = json!(value));
    }

    pub fn start(&self, kit: Kit) -> Driver {
        self.start_with(kit, &[])
    }

    pub fn start_with(&self, kit: Kit, variables: &[(&str, &str)]) -> Driver {
        let (mut command, output) = (kit.command(), new_folder("bank").join("handled"));
        command.args([&self.brokers, &self.service, &self.topic]).arg(&output);
        command.env("DRIVER_BANK", self.setup.to_string()).envs(variables.iter().copied());
        Driver { process: Bridge::spawn(&mut command), output }
    }

    /// Only queues it. A header whose value is `-` is left out.
    pub fn send(&self, key: Option<&str>, value: &str, timestamp_ms: i64, headers: &[(&str, &str)]) {
        let present = headers.iter().filter(|(_, value)| *value != "-");
        let headers = present
            .fold(OwnedHeaders::new(), |all, (key, value)| all.insert(Header { key, value: Some(*value) }));
        // Retention would take older ones for expired.
        let record =
            BaseRecord::to(&self.topic).payload(value).headers(headers).timestamp(*NOW + timestamp_ms);
        self.producer.send(BaseRecord::<str, _> { key, ..record }).map_err(|(error, _)| error).unwrap();
    }

    /// The event `KEY-SEQUENCE`.
    pub fn post(&self, key: &str, sequence: usize, cents: i64) {
        let (id, value) = (format!("{key}-{sequence}"), json!({ "cents": cents }).to_string());
        self.send(Some(key), &value, 0, &[("id", &id), ("sequence", &sequence.to_string())]);
    }

    pub fn flush(&self) {
        wait_for("the records to be sent", || self.producer.in_flight_count() == 0);
    }

    /// Each partition's end, where it has records.
    fn ends(&self) -> Vec<(i32, i64)> {
        self.flush();
        let (client, count) = (self.producer.client(), self.rig.kafka.partition_count(&self.topic));
        let end = |partition| {
            (partition, client.fetch_watermarks(&self.topic, partition, Duration::from_secs(30)).unwrap().1)
        };
        (0..count).map(end).filter(|(_, end)| *end > 0).collect()
    }

    pub fn has_committed_all(&self) -> bool {
        self.ends().into_iter().all(|(partition, end)| {
            self.rig.kafka.committed(&self.service, &self.topic, partition) == Some(end)
        })
    }

    #[track_caller]
    pub fn catches_up(&self) {
        wait_for("the consumer to commit every record", || self.has_committed_all());
    }

    /// Once the group is empty.
    pub fn rewind(&self) {
        let consumer: BaseConsumer = self.rig.kafka.config().set("group.id", &self.service).create().unwrap();
        let mut starts = TopicPartitionList::new();
        for (partition, _) in self.ends() {
            starts.add_partition_offset(&self.topic, partition, Offset::Offset(0)).unwrap();
        }
        wait_for("the group to be rewound", || consumer.commit(&starts, CommitMode::Sync).is_ok());
    }

    /// The ids of the account's effects, in order.
    pub fn journal(&self, account: &str) -> String {
        let name = self.setup["name"].as_str().unwrap();
        self.rig
            .pg
            .column(&format!(
                "SELECT id FROM journal WHERE consumer = '{name}' AND account = '{account}' ORDER BY n"
            ))
            .join(" ")
    }

    #[track_caller]
    pub fn books(&self, account: &str, ids: &str) {
        wait_for(&format!("{ids:?} to be booked"), || self.journal(account).len() >= ids.len());
        assert_eq!(self.journal(account), ids);
    }

    /// `outfall inbox` with these words.
    pub fn inbox(&self, words: &str) -> Finished {
        let mut command = self.rig.outfall();
        command
            .arg("inbox")
            .args(words.split(' '))
            .args(["--service", &self.service])
            .env("OUTFALL_DATABASE", self.setup["database"].as_str().unwrap());
        Bridge::spawn(&mut command).finish()
    }
}

static NOW: std::sync::LazyLock<i64> = std::sync::LazyLock::new(|| jiff::Timestamp::now().as_millisecond());
