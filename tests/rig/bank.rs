//! A small bank for testing the kits' processors: a topic of money movements, and consumers that apply them to
//! balances in Postgres.

use std::sync::LazyLock;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, DefaultProducerContext, Producer, ThreadedProducer};
use rdkafka::{Offset, TopicPartitionList};
use serde_json::{Value, json};

use super::machine::{new_folder, wait_for};
use super::{Bridge, Driver, Finished, Kit, Rig, SecureKafka, outfall, password_of};

/// The consumer's tables, and the function `book()` that a driver calls for each event.
///
/// `books` holds the balances, and `journal` gets one row for each event that is applied. `book()` fails for an
/// event while its id is in `poisons`.
pub const BANK_SCHEMA: &str = "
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

/// The timestamps of records are relative to this recent time, because retention would delete records from 1970.
static BASE_TIMESTAMP_MS: LazyLock<i64> = LazyLock::new(|| jiff::Timestamp::now().as_millisecond());

/// One consumer service and the topic that it reads. The test produces the records itself, without Outfall.
pub struct Bank<'a> {
    pub rig: &'a Rig,
    /// The service's name, which is also its consumer group.
    pub service: String,
    pub topic: String,
    /// The name of the service's dead-letter topic.
    pub dead_letter_topic: String,
    /// The drivers' settings, which they get in `DRIVER_BANK`. `tests/drivers/README.md` lists the fields.
    pub setup: Value,
    /// The brokers that the drivers connect to.
    pub brokers: String,
    producer: ThreadedProducer<DefaultProducerContext>,
}

impl Rig {
    /// A rig whose database also has the objects of `outfall sql` and the bank's tables.
    pub fn for_consumers() -> Rig {
        let rig = Rig::new();
        let outfall_sql = Bridge::spawn(outfall().arg("sql")).finish().succeeds().stdout;
        rig.pg.execute(&(outfall_sql + BANK_SCHEMA));
        rig
    }
}

impl<'a> Bank<'a> {
    /// Creates a bank with a new topic. `options` are those of the kit's processor.
    ///
    /// If they include `dead_letter_topic`, with any value, the bank creates its own dead-letter topic and uses
    /// that.
    pub fn new(rig: &'a Rig, name: &str, partitions: i32, options: Value) -> Bank<'a> {
        let bank = Bank::on(rig, &format!("{}-{name}", rig.name), &rig.topic(name), options);
        rig.kafka.create_topics(std::slice::from_ref(&bank.topic), partitions);
        if bank.setup["options"].get("dead_letter_topic").is_some() {
            rig.kafka.create_topic(&bank.dead_letter_topic, 1, &[("max.message.bytes", "20000")]);
        }
        bank
    }

    /// Like [`Bank::new`], but creates no topics.
    pub fn on(rig: &'a Rig, service: &str, topic: &str, mut options: Value) -> Bank<'a> {
        let dead_letters = format!("{service}.dead");
        if let Some(topic) = options.get_mut("dead_letter_topic") {
            *topic = json!(dead_letters);
        }
        // `group.instance.id` makes the consumer a static member, so a restart does not wait for the session of
        // the killed consumer to time out.
        let setup = json!({
            "name": service,
            "options": options,
            "database": rig.pg.url(),
            "config": { "group.instance.id": "one" },
            "is_alone": false,
            "emits": false,
            "gap_seconds": 600,
            "nap_ms": 0,
            "unblock": rig.folder.join("unblock"),
        });
        let producer = rig
            .kafka
            .config()
            .set("partitioner", "murmur2_random")
            .set("enable.idempotence", "true")
            .create()
            .unwrap();
        Bank {
            rig,
            service: service.to_owned(),
            topic: topic.to_owned(),
            dead_letter_topic: dead_letters,
            setup,
            brokers: rig.kafka.brokers(),
            producer,
        }
    }

    /// Makes the drivers log in to Kafka and Postgres as a user with the service's name.
    pub fn log_in(&mut self, secure: &SecureKafka) {
        let name = &self.service;
        let password = password_of(name);
        secure.set_secret(name, &password);
        self.brokers = secure.plain.clone();
        self.setup["database"] = json!(self.rig.pg.url().replace("postgres@", &format!("{name}@")));
        let login = [
            ("security.protocol", "SASL_PLAINTEXT"),
            ("sasl.mechanism", "PLAIN"),
            ("sasl.username", name),
            ("sasl.password", &password),
        ];
        for (property, value) in login {
            self.setup["config"][property] = json!(value);
        }
    }

    /// Starts a consumer that uses this kit.
    pub fn start(&self, kit: Kit) -> Driver {
        self.start_with(kit, &[])
    }

    /// Like [`Bank::start`], with extra environment variables.
    pub fn start_with(&self, kit: Kit, variables: &[(&str, &str)]) -> Driver {
        let mut command = kit.command();
        let output = new_folder("bank").join("handled");
        command.args([&self.brokers, &self.service, &self.topic]).arg(&output);
        let mut setup = self.setup.clone();
        if kit == Kit::PythonAsync {
            setup["library"] = json!("asyncpg");
        }
        command.env("DRIVER_BANK", setup.to_string()).envs(variables.iter().copied());
        Driver { process: Bridge::spawn(&mut command), output }
    }

    /// Queues a record, and returns without waiting for the broker. A header whose value is `-` is omitted.
    /// `timestamp_ms` is relative to a base time that all tests share.
    pub fn send(&self, key: Option<&str>, value: &str, timestamp_ms: i64, headers: &[(&str, &str)]) {
        let mut kafka_headers = OwnedHeaders::new();
        for &(name, text) in headers {
            if text != "-" {
                kafka_headers = kafka_headers.insert(Header { key: name, value: Some(text) });
            }
        }
        let record = BaseRecord::to(&self.topic)
            .payload(value)
            .headers(kafka_headers)
            .timestamp(*BASE_TIMESTAMP_MS + timestamp_ms);
        self.producer.send(BaseRecord::<str, _> { key, ..record }).map_err(|(error, _)| error).unwrap();
    }

    /// Queues an event that moves `cents` on the account `key`. Its id is `KEY-SEQUENCE`, such as `ann-2`.
    pub fn send_event(&self, key: &str, sequence: usize, cents: i64) {
        let id = format!("{key}-{sequence}");
        let value = json!({ "cents": cents }).to_string();
        self.send(Some(key), &value, 0, &[("id", &id), ("sequence", &sequence.to_string())]);
    }

    /// Waits until every queued record has been sent.
    pub fn flush(&self) {
        wait_for("the records to be sent", || self.producer.in_flight_count() == 0);
    }

    /// Flushes, and returns the number and end offset of each partition that has records.
    fn end_offsets(&self) -> Vec<(i32, i64)> {
        self.flush();
        let mut ends = Vec::new();
        for partition in 0..self.rig.kafka.partition_count(&self.topic) {
            let watermarks =
                self.producer.client().fetch_watermarks(&self.topic, partition, Duration::from_secs(30));
            let (_start, end) = watermarks.unwrap();
            if end > 0 {
                ends.push((partition, end));
            }
        }
        ends
    }

    pub fn has_committed_all(&self) -> bool {
        self.end_offsets().into_iter().all(|(partition, end)| {
            self.rig.kafka.committed_offset(&self.service, &self.topic, partition) == Some(end)
        })
    }

    /// Waits until the consumer group has committed the offset of every record sent so far.
    #[track_caller]
    pub fn wait_until_caught_up(&self) {
        wait_for("the consumer to commit every record", || self.has_committed_all());
    }

    /// Resets the group's offsets to zero. This succeeds only once the group has no members, and waits for that.
    pub fn rewind(&self) {
        let consumer: BaseConsumer = self.rig.kafka.config().set("group.id", &self.service).create().unwrap();
        let mut starts = TopicPartitionList::new();
        for (partition, _) in self.end_offsets() {
            starts.add_partition_offset(&self.topic, partition, Offset::Offset(0)).unwrap();
        }
        wait_for("the group to be rewound", || consumer.commit(&starts, CommitMode::Sync).is_ok());
    }

    /// The ids of the events that were applied to the account, in order and separated by spaces.
    pub fn journal(&self, account: &str) -> String {
        let name = self.setup["name"].as_str().unwrap();
        let sql =
            format!("SELECT id FROM journal WHERE consumer = '{name}' AND account = '{account}' ORDER BY n");
        self.rig.pg.column(&sql).join(" ")
    }

    /// Waits until the account's journal is as long as `ids`, and asserts that they are equal.
    #[track_caller]
    pub fn wait_for_journal(&self, account: &str, ids: &str) {
        wait_for(&format!("{ids:?} to be booked"), || self.journal(account).len() >= ids.len());
        assert_eq!(self.journal(account), ids);
    }

    /// Runs `outfall inbox WORDS` for this service. `words` is split at spaces.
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
