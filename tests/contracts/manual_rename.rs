//! Follows the rename in `docs/contracts.md` as a reader would, in each format, while a producer keeps writing.
//!
//! The files, the commands, the consumers' code and the levels all come from the page. Each event's key is its
//! amount, so every value that a consumer prints can be checked.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::rig::*;

const PAGE: &str = include_str!("../../docs/contracts.md");

/// The text of the page from this heading to the next heading.
fn section(heading: &str) -> &'static str {
    PAGE.split_once(&format!("# {heading}\n")).unwrap().1.split("\n##").next().unwrap()
}

/// The text of one step of the rename. Step 0 is what comes before the first.
fn step(number: usize) -> &'static str {
    let text = section("Renaming a field");
    let start_of = |number: usize| text.find(&format!("\n{number}. **"));
    &text[start_of(number).unwrap_or(0)..start_of(number + 1).unwrap_or(text.len())]
}

/// The contents of each code block in this language.
fn blocks(markdown: &'static str, language: &str) -> Vec<&'static str> {
    let blocks = markdown.split("```").skip(1).step_by(2);
    blocks.filter_map(|block| Some(block.strip_prefix(language)?.strip_prefix('\n')?.trim())).collect()
}

/// The level that the page's table gives for one of the steps 1, 3 and 6.
fn level_for(format: &str, step: usize) -> Option<&'static str> {
    let mut rows = section("The levels that a rename needs").lines();
    let row = rows.find_map(|line| line.strip_prefix(&format!("| {format} |"))).unwrap();
    let column = [1, 3, 6].iter().position(|number| *number == step).unwrap();
    Some(row.split('|').nth(column).unwrap().trim().trim_matches('`')).filter(|level| !level.is_empty())
}

/// One format's version of the example.
struct Example {
    /// What the page calls the format.
    format: &'static str,
    extension: &'static str,
    first_schema: &'static str,
    /// The consumer's code while it falls back to the old name.
    fallback: &'static str,
    /// The consumer's code to read one field, which `FIELD` stands for.
    plain_read: &'static str,
}

struct Shop {
    rig: Rig,
    example: Example,
    /// The statement with which the producer writes an event. The producer stops at `None`.
    statement: Mutex<Option<&'static str>>,
    /// The amount of the last event that is committed. The amounts count up from 1.
    last_amount: AtomicU64,
}

/// Stops the producer, also when the test fails.
struct StopProducer<'a>(&'a Shop);

impl Drop for StopProducer<'_> {
    fn drop(&mut self) {
        *self.0.statement.lock().unwrap() = None;
    }
}

impl Shop {
    /// Writes the page's files. Only the servers' addresses, and the names that tests must not share, are changed.
    fn new(example: Example) -> Shop {
        let rig = Rig::new();
        rig.install_sql();
        let file = blocks(section("Adding a contract"), "toml")[0]
            .replace("\"shop\"", &format!("{:?}", rig.name))
            .replace("postgres://outfall:${env:DB_PASSWORD}@db/shop", &rig.pg.url())
            .replace("kafka:9092", &rig.kafka.brokers())
            .replacen("http://registry:8081", &Registry::shared().url(), 1)
            .replace("[[outbox]]", &format!("[[outbox]]\ntopic = {:?}", rig.topic("{aggregatetype}")))
            .replace("outbox.event.account", &rig.topic("account"))
            .replace(".avsc", &format!(".{}", example.extension));
        for folder in ["schemas", "readers"] {
            std::fs::create_dir(rig.folder.join(folder)).unwrap();
        }
        rig.write_file("shop.toml", file + "\nreaders = \"readers/\"\n");
        rig.write_file(&format!("schemas/withdrawn.{}", example.extension), example.first_schema);
        rig.write_file("readers/billing.toml", blocks(step(0), "toml")[0]);
        let statement = Some(blocks(step(0), "sql")[0]).into();
        Shop { rig, example, statement, last_amount: AtomicU64::new(0) }
    }

    fn produce(&self) {
        for amount in 1.. {
            let Some(statement) = *self.statement.lock().unwrap() else { return };
            let text = amount.to_string();
            self.rig.pg.execute(&statement.replace("alice", &text).replace("-900", &text));
            self.last_amount.store(amount, Ordering::SeqCst);
            // This sets the producer's pace, and waits for nothing.
            std::thread::sleep(Duration::from_millis(30));
        }
    }

    fn read_file(&self, name: &str) -> String {
        std::fs::read_to_string(self.rig.folder.join(name)).unwrap()
    }

    fn schema(&self) -> String {
        self.read_file(&format!("schemas/withdrawn.{}", self.example.extension))
    }

    fn spawn(&self, command: &str) -> Bridge {
        let arguments = command.strip_prefix("outfall ").unwrap().split(' ');
        Bridge::spawn(self.rig.outfall().args(arguments).current_dir(&self.rig.folder))
    }

    /// Runs the command that the page has in this step.
    fn run_command_of(&self, number: usize) -> Finished {
        self.spawn(blocks(step(number), "sh")[0]).finish()
    }

    /// Runs a step that changes the schema, after any change of level that the command asks for.
    fn change_schema(&self, number: usize) {
        let title = format!("step {number} of 6");
        if let Some(level) = level_for(self.example.format, number) {
            let setting = format!("compatibility = \"{level}\"");
            let before = self.schema();
            self.run_command_of(number).exits(1).says(&[&title, &setting]);
            assert_eq!(self.schema(), before);
            self.set_level(&setting);
        }
        self.run_command_of(number).succeeds().says(&[&title, "wrote"]);
    }

    fn set_level(&self, setting: &str) {
        let old_setting = fancy_regex::Regex::new(r#"compatibility = "\w+""#).unwrap();
        self.rig.write_file("shop.toml", &*old_setting.replace(&self.read_file("shop.toml"), setting));
    }

    fn wait_for_versions(&self, count: usize) {
        let record = if self.example.extension == "json" { "MoneyWithdrawn" } else { "shop.MoneyWithdrawn" };
        let subject = format!("{}-{record}", self.rig.topic("account"));
        wait_for("the connector to register the schema", || {
            Registry::shared().version_count(&subject) == count
        });
    }

    /// Starts a consumer at the beginning of the topic.
    fn consumer(&self, schema: &str, code: &str) -> Bridge {
        let path = new_folder("consumer").join(format!("withdrawn.{}", self.example.extension));
        std::fs::write(&path, schema).unwrap();
        let mut consumer = peer("billing.py");
        consumer.args([self.rig.kafka.brokers(), Registry::shared().url(), self.rig.topic("account")]);
        Bridge::spawn(consumer.arg(path).arg(code))
    }

    /// Waits until the consumer has read each event from the amount `first` to the next one that the producer writes.
    /// Every amount that it has printed must be right, and must have come once.
    #[track_caller]
    fn assert_reads_from(&self, first: u64, consumer: &mut Bridge) {
        let last = self.last_amount.load(Ordering::SeqCst) + 2;
        wait_for("the consumer to catch up", || {
            assert!(!consumer.has_exited(), "the consumer has failed: {}", consumer.log());
            let mut amounts = BTreeSet::new();
            for line in consumer.stdout().split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')) {
                let (key, amount) = line.split_once(' ').unwrap();
                assert_eq!(amount, key, "the consumer has read a wrong value");
                assert!(amounts.insert(key.parse::<u64>().unwrap()), "{key} came twice");
            }
            (first..=last).all(|amount| amounts.contains(&amount))
        });
    }

    /// Deletes the records up to this amount, as the topic's retention would.
    fn expire_through(&self, amount: u64) {
        let topic = self.rig.topic("account");
        let records = self.rig.kafka.visible_records(&topic);
        let is_expired = |record: &&Record| {
            String::from_utf8_lossy(record.key.as_ref().unwrap()).parse::<u64>().unwrap() <= amount
        };
        for partition in 0..self.rig.kafka.partition_count(&topic) {
            let expired = records.iter().filter(|record| record.partition == partition).filter(is_expired);
            if let Some(offset) = expired.map(|record| record.offset).max() {
                self.rig.kafka.delete_records(&topic, partition, offset + 1);
            }
        }
    }

    fn rename(&self, connector: &Bridge) {
        let Example { format, first_schema, fallback, plain_read, .. } = self.example;
        wait_for("the first event", || connector.published() > 0);
        let mut old_consumer = self.consumer(first_schema, &plain_read.replace("FIELD", "importe"));
        self.assert_reads_from(1, &mut old_consumer);

        self.change_schema(1);
        self.wait_for_versions(2);
        self.run_command_of(3).exits(1).says(&["step 2 of 6", "\"billing\" depends on \"/importe\""]);

        let own_schema = if format == "Avro" { blocks(step(2), "json")[0].to_owned() } else { self.schema() };
        let mut new_consumer = self.consumer(&own_schema, fallback);
        self.assert_reads_from(1, &mut new_consumer);
        self.assert_reads_from(1, &mut old_consumer);
        drop(old_consumer);
        self.rig.write_file("readers/billing.toml", blocks(step(2), "toml")[0]);

        // A proto3 field is optional already.
        let versions = if format == "Protobuf" { 2 } else { 3 };
        if format != "Protobuf" {
            self.change_schema(3);
            self.wait_for_versions(versions);
        }
        self.run_command_of(3).exits(1).says(&["step 4 of 6", "\"importe\" is in", "recent rows"]);

        *self.statement.lock().unwrap() = Some(blocks(step(4), "sql")[0]);
        // The producer may be in the middle of one more event with the old name.
        let last_old_amount = self.last_amount.load(Ordering::SeqCst) + 1;
        self.assert_reads_from(1, &mut new_consumer);
        self.assert_reads_from(1, &mut self.consumer(&own_schema, fallback));

        // The outbox's clean-up and the topic's retention take days, so the test does their work.
        self.run_command_of(5).exits(1).says(&["step 4 of 6", "recent rows"]);
        self.rig
            .pg
            .execute(&format!("DELETE FROM outfall.outbox WHERE aggregateid::int <= {last_old_amount}"));
        self.run_command_of(5).exits(1).says(&["step 5 of 6", "with only \"importe\"", "which is after 20"]);
        self.expire_through(last_old_amount);
        self.run_command_of(5)
            .exits(1)
            .says(&["step 5 of 6", "\"billing\" still reads"])
            .never_says("with only");
        let last_read = plain_read.replace("FIELD", "cantidad");
        let mut last_consumer = self.consumer(&self.schema(), &last_read);
        self.rig.write_file("readers/billing.toml", blocks(step(5), "toml")[0]);

        self.change_schema(6);
        self.wait_for_versions(versions + 1);
        self.run_command_of(6).succeeds().says(&["The rename is finished"]);
        self.set_level("compatibility = \"FULL\"");
        self.spawn("outfall contracts register shop.toml").finish().succeeds();
        self.spawn("outfall contracts check shop.toml").finish().succeeds();
        self.assert_reads_from(1, &mut new_consumer);
        self.assert_reads_from(last_old_amount + 1, &mut last_consumer);
        self.assert_reads_from(last_old_amount + 1, &mut self.consumer(&self.schema(), &last_read));
    }
}

fn follow_the_page(example: Example) {
    let shop = Shop::new(example);
    let listen = format!("127.0.0.1:{}", free_port());
    let mut connector = shop.spawn(&format!("outfall run shop.toml --listen {listen}"));
    connector.listen = listen;
    connector.wait_for_state("streaming");
    std::thread::scope(|scope| {
        let _stop = StopProducer(&shop);
        scope.spawn(|| shop.produce());
        shop.rename(&connector);
    });
    assert!(!shop.schema().replace("reserved \"importe\"", "").contains("importe"));
    wait_for("every event to be published", || {
        connector.published() == shop.last_amount.load(Ordering::SeqCst)
    });
    assert_eq!(connector.metric("outfall_faults_total", "").unwrap_or(0.0), 0.0);
    connector.terminate().succeeds().never_says("ERROR").never_says("not in force");
}

#[test]
fn the_manuals_rename_works_in_avro() {
    follow_the_page(Example {
        format: "Avro",
        extension: "avsc",
        first_schema: blocks(step(0), "json")[0],
        fallback: blocks(step(2), "python")[0],
        plain_read: "amount = event['FIELD']",
    });
}

#[test]
fn the_manuals_rename_works_in_protobuf() {
    follow_the_page(Example {
        format: "Protobuf",
        extension: "proto",
        first_schema: blocks(step(0), "protobuf")[0],
        fallback: blocks(step(2), "python")[1],
        plain_read: "amount = event.FIELD",
    });
}

#[test]
fn the_manuals_rename_works_in_json_schema() {
    follow_the_page(Example {
        format: "JSON Schema",
        extension: "json",
        first_schema: blocks(step(0), "json")[1],
        fallback: blocks(step(2), "python")[0],
        plain_read: "amount = event['FIELD']",
    });
}
