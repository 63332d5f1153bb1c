//! Apache Kafka, and clients for it that share no code with Outfall.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use rdkafka::admin::{
    AdminClient, AdminOptions, AlterConfig, NewPartitions, NewTopic, ResourceSpecifier, TopicReplication,
};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::message::Headers;
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use super::machine::{free_port, new_folder, run, servers, signal, wait_for};

const TIMEOUT: Duration = Duration::from_secs(30);

pub struct Kafka {
    pub ports: Vec<u16>,
    nodes: Vec<(PathBuf, Mutex<Option<Child>>)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub partition: i32,
    pub offset: i64,
    pub timestamp_ms: i64,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(String, Vec<u8>)>,
    /// For each header, whether its value is null and not just empty.
    pub null_headers: Vec<bool>,
}

impl Record {
    pub fn header(&self, name: &str) -> Option<String> {
        self.headers
            .iter()
            .find(|(known, _)| known == name)
            .map(|(_, value)| String::from_utf8_lossy(value).into_owned())
    }

    pub fn text(&self) -> &str {
        str::from_utf8(self.value.as_ref().unwrap()).unwrap()
    }
}

impl Kafka {
    pub fn shared() -> &'static Kafka {
        static SHARED: LazyLock<&Kafka> = LazyLock::new(|| Kafka::cluster(1));
        *SHARED
    }

    /// With several brokers, every topic has a replica on each.
    pub fn cluster(size: usize) -> &'static Kafka {
        Kafka::custom(size, |_, _, _| Vec::new())
    }

    /// `more` is given a node's folder, port and controller port, and returns settings for it.
    pub fn custom(size: usize, more: impl Fn(&Path, u16, u16) -> Vec<String>) -> &'static Kafka {
        let (ports, controllers): (Vec<_>, Vec<_>) = (0..size).map(|_| (free_port(), free_port())).unzip();
        let voters: Vec<_> =
            controllers.iter().enumerate().map(|(id, port)| format!("{id}@127.0.0.1:{port}")).collect();
        let mut settings = vec![format!("controller.quorum.voters={}", voters.join(","))];
        if size > 1 {
            settings.extend(
                ["default", "offsets.topic", "transaction.state.log"]
                    .map(|name| format!("{name}.replication.factor={size}")),
            );
            settings.extend(
                [
                    "min.insync.replicas=2",
                    "transaction.state.log.min.isr=2",
                    "broker.session.timeout.ms=3000",
                    "broker.heartbeat.interval.ms=500",
                    "replica.lag.time.max.ms=5000",
                    "leader.imbalance.check.interval.seconds=5",
                ]
                .map(String::from),
            );
        }
        let format = |id: usize| {
            let folder = new_folder("kafka");
            let addresses = [ports[id].to_string(), controllers[id].to_string(), format!("node.id={id}")];
            let own = more(&folder, ports[id], controllers[id]);
            run(servers().arg("kafka-init").arg(&folder).args(addresses).args(&settings).args(own));
            (folder, Mutex::new(None))
        };
        let kafka = Box::leak(Box::new(Kafka { nodes: (0..size).map(format).collect(), ports }));
        (0..size).for_each(|node| kafka.start(node));
        wait_for("Kafka to start", || {
            let consumer = kafka.consumer("read_committed");
            consumer
                .fetch_metadata(None, Duration::from_millis(500))
                .is_ok_and(|metadata| metadata.brokers().len() == size)
        });
        kafka
    }

    pub fn start(&self, node: usize) {
        let (folder, process) = &self.nodes[node];
        let log = std::fs::OpenOptions::new().create(true).append(true).open(folder.join("log")).unwrap();
        *process.lock().unwrap() = Some(
            servers()
                .arg("kafka-run")
                .arg(folder)
                .stdout(log.try_clone().unwrap())
                .stderr(log)
                .spawn()
                .unwrap(),
        );
    }

    /// SIGKILL is a crash. SIGTERM hands the broker's partitions to other leaders first.
    pub fn stop(&self, node: usize, how: i32) {
        if let Some(mut process) = self.nodes[node].1.lock().unwrap().take() {
            signal(process.id(), how);
            process.wait().unwrap();
        }
    }

    pub fn signal(&self, node: usize, which: i32) {
        signal(self.nodes[node].1.lock().unwrap().as_ref().unwrap().id(), which);
    }

    pub fn is_in_sync(&self) -> bool {
        self.consumer("read_committed").fetch_metadata(None, Duration::from_secs(2)).is_ok_and(|metadata| {
            let mut partitions = metadata.topics().iter().flat_map(|topic| topic.partitions());
            metadata.brokers().len() == self.ports.len()
                && partitions.all(|partition| partition.isr().len() == partition.replicas().len())
        })
    }

    /// Those whose names start so.
    pub fn groups(&self, prefix: &str) -> Vec<String> {
        let list = self.consumer("read_committed").fetch_group_list(None, TIMEOUT).unwrap();
        list.groups()
            .iter()
            .map(|group| group.name().to_owned())
            .filter(|name| name.starts_with(prefix))
            .collect()
    }

    /// Those that have been given partitions.
    pub fn members(&self, group: &str) -> usize {
        let list = self.consumer("read_committed").fetch_group_list(Some(group), TIMEOUT).unwrap();
        list.groups()
            .iter()
            .filter(|group| group.state() == "Stable")
            .map(|group| group.members().len())
            .sum()
    }

    pub fn committed(&self, group: &str, topic: &str, partition: i32) -> Option<i64> {
        let (consumer, mut wanted): (BaseConsumer, _) =
            (self.config().set("group.id", group).create().unwrap(), TopicPartitionList::new());
        wanted.add_partition(topic, partition);
        consumer.committed_offsets(wanted, TIMEOUT).ok()?.elements()[0]
            .offset()
            .to_raw()
            .filter(|offset| *offset >= 0)
    }

    pub fn brokers(&self) -> String {
        self.ports.iter().map(|port| format!("127.0.0.1:{port}")).collect::<Vec<_>>().join(",")
    }

    pub fn config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", self.brokers()).set("socket.nagle.disable", "true");
        config
    }

    pub fn consumer(&self, isolation: &str) -> BaseConsumer {
        let mut config = self.config();
        config.set("group.id", "tests").set("enable.auto.commit", "false").set("isolation.level", isolation);
        config.set("fetch.wait.max.ms", "20").set("fetch.queue.backoff.ms", "10").create().unwrap()
    }

    fn administer<T>(
        &self,
        work: impl AsyncFnOnce(&AdminClient<DefaultClientContext>, &AdminOptions) -> T,
    ) -> T {
        let (admin, options) =
            (self.config().create().unwrap(), AdminOptions::new().operation_timeout(Some(TIMEOUT)));
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(work(&admin, &options))
    }

    pub fn create_topic(&self, name: &str, partitions: i32, config: &[(&str, &str)]) {
        let topic = NewTopic {
            config: config.to_vec(),
            ..NewTopic::new(name, partitions, TopicReplication::Fixed(-1))
        };
        self.administer(async |admin, options| admin.create_topics([&topic], options).await)
            .unwrap()
            .remove(0)
            .unwrap();
        wait_for("the topic to appear", || self.partition_count(name) == partitions);
    }

    /// Returns once every partition takes requests.
    pub fn create_topics(&self, names: &[String], partitions: i32) {
        let topics: Vec<_> =
            names.iter().map(|name| NewTopic::new(name, partitions, TopicReplication::Fixed(-1))).collect();
        let outcomes = self.administer(async |admin, options| admin.create_topics(&topics, options).await);
        assert!(outcomes.unwrap().iter().all(Result::is_ok));
        let consumer = self.consumer("read_committed");
        for (name, partition) in
            names.iter().flat_map(|name| (0..partitions).map(move |partition| (name, partition)))
        {
            wait_for("a partition to appear", || {
                consumer.fetch_watermarks(name, partition, Duration::from_secs(1)).is_ok()
            });
        }
    }

    pub fn delete_topics(&self, names: &[String]) {
        let names: Vec<_> = names.iter().map(|name| &**name).collect();
        let outcomes = self.administer(async |admin, options| admin.delete_topics(&names, options).await);
        assert!(outcomes.unwrap().iter().all(Result::is_ok));
        wait_for("the topics to go", || self.partition_count(names[names.len() - 1]) == 0);
    }

    pub fn delete_topic(&self, name: &str) {
        self.delete_topics(&[name.to_owned()]);
    }

    /// As retention would.
    pub fn delete_records(&self, topic: &str, partition: i32, before: i64) {
        let mut offsets = TopicPartitionList::new();
        offsets.add_partition_offset(topic, partition, Offset::Offset(before)).unwrap();
        self.administer(async |admin, options| admin.delete_records(&offsets, options).await).unwrap();
    }

    pub fn grow_topic(&self, name: &str, partitions: i32) {
        let wanted = NewPartitions::new(name, partitions as usize);
        self.administer(async |admin, options| admin.create_partitions([&wanted], options).await)
            .unwrap()
            .remove(0)
            .unwrap();
        wait_for("the partitions to appear", || self.partition_count(name) == partitions);
    }

    pub fn set_topic_config(&self, name: &str, key: &str, value: &str) {
        let change = AlterConfig::new(ResourceSpecifier::Topic(name)).set(key, value);
        self.administer(async |admin, options| admin.alter_configs([&change], options).await)
            .unwrap()
            .remove(0)
            .unwrap();
        wait_for("the setting to apply", || self.topic_config(name, key) == value);
    }

    /// Limits each client id to that many bytes a second. `None` lifts the limit.
    pub fn set_produce_quota(&self, bytes_per_second: Option<u32>) {
        let change = match bytes_per_second {
            Some(rate) => format!("--add-config=producer_byte_rate={rate}"),
            None => "--delete-config=producer_byte_rate".into(),
        };
        self.run_tool("org.apache.kafka.tools.ConfigCommand", &["--alter", "--client-defaults", &change]);
    }

    /// How many producers the partition's leader remembers.
    pub fn known_producers(&self, topic: &str, partition: i32) -> usize {
        let arguments = ["describe-producers", "--topic", topic, "--partition", &partition.to_string()];
        let table = self.run_tool("org.apache.kafka.tools.TransactionsCommand", &arguments);
        assert!(table.contains("ProducerId"), "{table}");
        table.lines().skip_while(|line| !line.starts_with("ProducerId")).skip(1).count()
    }

    fn run_tool(&self, class: &str, arguments: &[&str]) -> String {
        run(servers().args(["java", class, "--bootstrap-server", &self.brokers()]).args(arguments))
    }

    pub fn topic_config(&self, name: &str, key: &str) -> String {
        let described = self.administer(async |admin, options| {
            admin.describe_configs([&ResourceSpecifier::Topic(name)], options).await
        });
        described.unwrap().remove(0).unwrap().get(key).unwrap().value.clone().unwrap()
    }

    /// Zero if the topic does not exist.
    pub fn partition_count(&self, topic: &str) -> i32 {
        let producer: rdkafka::producer::BaseProducer =
            self.config().set("allow.auto.create.topics", "false").create().unwrap();
        rdkafka::producer::Producer::client(&producer).fetch_metadata(Some(topic), TIMEOUT).unwrap().topics()
            [0]
        .partitions()
        .len() as i32
    }

    /// The committed records up to the topic's very end. It waits for open transactions to be settled.
    pub fn records(&self, topic: &str) -> Vec<Record> {
        let mut records = Vec::new();
        self.read(topic, "read_uncommitted", |record| records.push(record));
        records.sort_by_key(|record| record.partition);
        records
    }

    /// What a `read_committed` consumer can see at this moment.
    pub fn visible_records(&self, topic: &str) -> Vec<Record> {
        let mut records = Vec::new();
        self.read(topic, "read_committed", |record| records.push(record));
        records
    }

    /// Reads committed records up to the end as `end_isolation` has it.
    pub fn read(&self, topic: &str, end_isolation: &str, mut each: impl FnMut(Record)) {
        let (consumer, measurer) = (self.consumer("read_committed"), self.consumer(end_isolation));
        let (mut assignment, mut ends) = (TopicPartitionList::new(), HashMap::new());
        for partition in 0..self.partition_count(topic) {
            let mut offsets = None;
            wait_for("a partition's offsets", || {
                offsets = measurer.fetch_watermarks(topic, partition, TIMEOUT).ok();
                offsets.is_some()
            });
            if let Some((start, end)) = offsets.filter(|(start, end)| start < end) {
                assignment.add_partition_offset(topic, partition, Offset::Offset(start)).unwrap();
                ends.insert(partition, end);
            }
        }
        consumer.assign(&assignment).unwrap();
        let mut heard_at = Instant::now();
        while !ends.is_empty() {
            assert!(heard_at.elapsed() < 3 * TIMEOUT, "could not read {topic} to {ends:?}");
            let Some(Ok(message)) = consumer.poll(Duration::from_millis(10)) else {
                let positions = consumer.position().unwrap();
                ends.retain(|partition, end| {
                    positions.find_partition(topic, *partition).unwrap().offset().to_raw() < Some(*end)
                });
                continue;
            };
            if ends.get(&message.partition()).is_none_or(|end| message.offset() >= *end) {
                ends.remove(&message.partition());
                continue;
            }
            heard_at = Instant::now();
            let headers = || message.headers().into_iter().flat_map(|headers| headers.iter());
            each(Record {
                partition: message.partition(),
                offset: message.offset(),
                timestamp_ms: message.timestamp().to_millis().unwrap(),
                key: message.key().map(<[u8]>::to_vec),
                value: message.payload().map(<[u8]>::to_vec),
                null_headers: headers().map(|header| header.value.is_none()).collect(),
                headers: headers()
                    .map(|header| (header.key.to_owned(), header.value.unwrap_or_default().to_vec()))
                    .collect(),
            });
        }
        // Closing a consumer takes a tenth of a second.
        std::thread::spawn(move || drop((consumer, measurer)));
    }
}

/// The partition that Kafka's own Java code gives the key.
pub fn java_partition(key: &[u8], partitions: i32) -> i32 {
    type Answers = HashMap<Vec<u8>, i32>;
    static JAVA: LazyLock<Mutex<(Child, Answers)>> = LazyLock::new(|| {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/rig/Murmur.java");
        Mutex::new((
            servers()
                .args(["java", source])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
            HashMap::new(),
        ))
    });
    let (java, known) = &mut *JAVA.lock().unwrap();
    let hash = known.entry(key.to_vec()).or_insert_with(|| {
        writeln!(java.stdin.as_mut().unwrap(), "{}", hex::encode(key)).unwrap();
        BufReader::new(java.stdout.as_mut().unwrap())
            .lines()
            .next()
            .expect("Java's answer")
            .unwrap()
            .parse()
            .unwrap()
    });
    *hash % partitions
}
