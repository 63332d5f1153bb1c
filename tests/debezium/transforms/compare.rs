//! Runs Outfall and a real Debezium with one setup, and compares all that they publish.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use fancy_regex::Regex;
use rdkafka::consumer::Consumer;

use super::super::changes::decoded;
use super::super::records::show_difference;
use super::setup::{CHANGES, CREATE_TABLES, Converter, Setup};
use crate::rig::*;

/// How long Debezium may take over the few changes of a setup.
const PATIENCE: Duration = Duration::from_secs(60);

/// The fields that depend on the clock or on the program, as JSON and as Java's text of a struct has them.
static VARYING: LazyLock<Regex> = LazyLock::new(|| {
    let json = r#"(?<=ts_[mun]s":)\d+|(?<=version":)"[^"]*"|(?<=sequence":)"(?:[^"\\]|\\.)*""#;
    let text = r"(?<=ts_[mun]s=)[^,}]+|(?<=version=)[^,}]*|(?<=sequence=)\[[^\]]*\]|snapshot=false,";
    // In a transaction's counts, Debezium names the table of a WAL message by the address of an object.
    let messages = r"LOGICAL_DECODING_MESSAGE|io[.]debezium[\w.$]*MessageId@\w+";
    Regex::new(&format!("{json}|{text}|{messages}")).unwrap()
});

/// Each topic without its side, with a text for each of its records.
type Topics = BTreeMap<String, Vec<String>>;

#[derive(Debug)]
pub enum Outcome {
    /// Both have published these topics, with the same records.
    Same(Vec<String>),
    BothStop,
    /// This has the innermost cause in Debezium's stack trace.
    OnlyDebeziumStops(String),
    Different(String),
}

pub struct Comparison {
    rig: Rig,
    count: usize,
}

impl Comparison {
    pub fn new() -> Comparison {
        let mut rig = Rig::new();
        // Postgres 14 also streams empty transactions. Debezium gives those a BEGIN and an END, and Outfall does not.
        if rig.pg.major_version() == 14 {
            rig = Rig::on(Postgres::of_version(NEWEST_POSTGRES), Kafka::shared());
        }
        rig.variables.push(("SIDE", "ours".into()));
        rig.variables.push(("OUTFALL_DEBEZIUM_VERSION", "3.7".into()));
        rig.pg.execute("CREATE EXTENSION hstore");
        Comparison { rig, count: 0 }
    }

    pub fn run(&mut self, setup: &Setup) -> Outcome {
        self.count += 1;
        let rig = &self.rig;
        let connect = &Connect::shared().api;
        let name = format!("{}_{}_", rig.name, self.count);
        let config = setup.config(rig, &name);
        let path = rig.write_file(&format!("{name}.json"), config.to_string());
        let run_ours = || rig.run_with_brokers(&["run", &path, "--until-caught-up"]);
        let delete_on_drop = DeleteOnDrop(connect, name.clone());
        rig.pg.execute(&format!("{CREATE_TABLES}; {}", setup.migration).replace("NAME", &name));
        let mut ours = run_ours();
        connect.call_ok("PUT", &format!("/connectors/{name}/config"), &config);
        let failure = || Some(connect.status(&name).to_string()).filter(|status| status.contains("FAILED"));
        let only_reads = config["snapshot.mode"] == "initial_only";
        wait_for("Debezium to stream", || {
            only_reads || failure().is_some() || is_streaming(&mut rig.pg.client(), &format!("theirs_{name}"))
        });
        if !only_reads {
            // The registry's embedded database stalls if two clients register the same schema at once.
            let takes_turns = setup.converter == Converter::Avro && failure().is_none();
            if takes_turns {
                connect.apply_action(&name, "pause");
                connect.wait_for_state(&name, "PAUSED");
            }
            for transaction in CHANGES {
                rig.pg.execute(&transaction.replace("NAME", &name));
            }
            if ours.status.success() {
                ours = run_ours();
            }
            if takes_turns {
                connect.apply_action(&name, "resume");
            }
        }

        let our_topics = self.read("ours", &name, setup);
        let deadline = Instant::now() + PATIENCE;
        let mut their_topics = Topics::new();
        let mut their_failure = None;
        wait_for("Debezium's records", || {
            their_failure = failure();
            their_topics = self.read("theirs", &name, setup);
            let total = |topics: &Topics| topics.values().map(Vec::len).sum::<usize>();
            let is_complete = ours.status.success() && total(&their_topics) >= total(&our_topics);
            their_failure.is_some() || is_complete || Instant::now() > deadline
        });
        drop(delete_on_drop);
        self.drop_slots();
        match (ours.status.success(), their_failure) {
            (false, Some(_)) => Outcome::BothStop,
            (true, Some(status)) => Outcome::OnlyDebeziumStops(
                status.rsplit("Caused by").next().unwrap().chars().take(500).collect(),
            ),
            (false, None) => Outcome::Different(format!("only Outfall stops: {}", ours.output())),
            (true, None) => match first_difference(&our_topics, &their_topics) {
                Some(difference) => Outcome::Different(difference),
                None => Outcome::Same(our_topics.keys().map(|topic| topic.replace(&name, "NAME")).collect()),
            },
        }
    }

    /// Postgres has only a few slots.
    fn drop_slots(&self) {
        wait_for("the slots to be free", || {
            let sql = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = current_database()";
            self.rig.pg.client().batch_execute(sql).is_ok()
        });
    }

    fn read(&self, side: &str, name: &str, setup: &Setup) -> Topics {
        let consumer = self.rig.kafka.consumer("read_committed");
        let metadata = consumer.fetch_metadata(None, PATIENCE).unwrap();
        let mut topics = Topics::new();
        for topic in metadata.topics().iter().map(|topic| topic.name()).filter(|topic| topic.contains(name)) {
            let Some(shared_name) = topic.strip_prefix(side) else { continue };
            let mut records = self.rig.kafka.visible_records(topic);
            if topic.contains("heartbeat") {
                records.truncate(1);
            }
            if !records.is_empty() {
                let texts = records.iter().map(|record| comparable(record, setup.converter));
                topics.insert(shared_name[1..].to_owned(), texts.collect());
            }
        }
        topics
    }
}

fn comparable(record: &Record, converter: Converter) -> String {
    let text = |bytes: &Option<Vec<u8>>| match bytes {
        None => "none".to_owned(),
        Some(bytes) if converter == Converter::Avro => {
            let mut value = decoded(bytes);
            if value["payload"].to_string().contains("ts_ms") {
                value["bytes"].take();
            }
            format!("{} {} {} {}", value["schema"], value["payload"], value["bytes"], value["schema_id"])
        }
        Some(bytes) => String::from_utf8_lossy(bytes).into_owned(),
    };
    let mut all = format!("key {} value {} headers", text(&record.key), text(&record.value));
    for ((name, value), is_null) in record.headers.iter().zip(&record.null_headers) {
        if !name.ends_with("runId") {
            all +=
                &format!(" {name}={}", if *is_null { "none".into() } else { String::from_utf8_lossy(value) });
        }
    }
    VARYING.replace_all(&all, "").into_owned()
}

fn first_difference(ours: &Topics, theirs: &Topics) -> Option<String> {
    for ((topic, ours), theirs) in ours.iter().zip(theirs.values()).filter(|_| ours.keys().eq(theirs.keys()))
    {
        if let Some((index, (ours, theirs))) = ours.iter().zip(theirs).enumerate().find(|(_, (a, b))| a != b)
        {
            println!("ours   {ours}\ntheirs {theirs}");
            return Some(show_difference(&format!("record {index} of {topic}"), ours, theirs));
        }
    }
    let counts = |topics: &Topics| {
        format!("{:?}", Vec::from_iter(topics.iter().map(|(topic, records)| (topic, records.len()))))
    };
    (ours != theirs).then(|| format!("ours has {}, and theirs {}", counts(ours), counts(theirs)))
}
