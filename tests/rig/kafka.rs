//! Starts Apache Kafka, and administers and reads it with clients that share no code with Outfall.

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
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::producer::{BaseProducer, Producer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use super::machine::{free_port, new_folder, run, servers, signal, wait_for};

const TIMEOUT: Duration = Duration::from_secs(30);

/// A Kafka cluster. It runs until the test process ends, unless a test stops its nodes.
pub struct Kafka {
    /// Each broker's plaintext port, by node id.
    pub ports: Vec<u16>,
    nodes: Vec<Node>,
}

/// One process that is both a broker and a controller.
struct Node {
    folder: PathBuf,
    /// `None` while the node is stopped.
    process: Mutex<Option<Child>>,
}

/// A record that was read from a topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub partition: i32,
    pub offset: i64,
    pub timestamp_ms: i64,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    /// Names and values, in order. A null value appears here as an empty one.
    pub headers: Vec<(String, Vec<u8>)>,
    /// For each header, whether its value is null and not just empty.
    pub null_headers: Vec<bool>,
}

impl Record {
    fn from_message(message: &BorrowedMessage) -> Record {
        let headers = || message.headers().into_iter().flat_map(|headers| headers.iter());
        Record {
            partition: message.partition(),
            offset: message.offset(),
            timestamp_ms: message.timestamp().to_millis().unwrap(),
            key: message.key().map(<[u8]>::to_vec),
            value: message.payload().map(<[u8]>::to_vec),
            null_headers: headers().map(|header| header.value.is_none()).collect(),
            headers: headers()
                .map(|header| (header.key.to_owned(), header.value.unwrap_or_default().to_vec()))
                .collect(),
        }
    }

    /// The value of the first header that has this name.
    pub fn header(&self, name: &str) -> Option<String> {
        self.headers
            .iter()
            .find(|(key, _)| key == name)
            .map(|(_, value)| String::from_utf8_lossy(value).into_owned())
    }

    /// The record's value, which must be UTF-8 and not null.
    pub fn text(&self) -> &str {
        str::from_utf8(self.value.as_ref().unwrap()).unwrap()
    }
}

impl Kafka {
    /// The single broker that most tests share. Do not stop it or change its settings.
    pub fn shared() -> &'static Kafka {
        static SHARED: LazyLock<&Kafka> = LazyLock::new(|| Kafka::cluster(1));
        *SHARED
    }

    /// Starts a new cluster of `size` brokers. By default, each topic has a replica on every broker.
    pub fn cluster(size: usize) -> &'static Kafka {
        Kafka::custom(size, |_, _, _| Vec::new())
    }

    /// Like [`Kafka::cluster`]. `extra_settings` gets a node's folder, broker port and controller port, and returns
    /// more lines for that node's properties file.
    pub fn custom(size: usize, extra_settings: impl Fn(&Path, u16, u16) -> Vec<String>) -> &'static Kafka {
        let ports: Vec<_> = (0..size).map(|_| free_port()).collect();
        let controller_ports: Vec<_> = (0..size).map(|_| free_port()).collect();
        let voters: Vec<_> =
            controller_ports.iter().enumerate().map(|(id, port)| format!("{id}@127.0.0.1:{port}")).collect();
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
        let init_node = |id: usize| {
            let folder = new_folder("kafka");
            let addresses =
                [ports[id].to_string(), controller_ports[id].to_string(), format!("node.id={id}")];
            let node_settings = extra_settings(&folder, ports[id], controller_ports[id]);
            run(servers().arg("kafka-init").arg(&folder).args(addresses).args(&settings).args(node_settings));
            Node { folder, process: Mutex::new(None) }
        };
        let kafka = Box::leak(Box::new(Kafka { nodes: (0..size).map(init_node).collect(), ports }));
        for node in 0..size {
            kafka.start(node);
        }
        wait_for("Kafka to start", || {
            let consumer = kafka.consumer("read_committed");
            consumer
                .fetch_metadata(None, Duration::from_millis(500))
                .is_ok_and(|metadata| metadata.brokers().len() == size)
        });
        kafka
    }

    /// Starts a stopped node, and returns without waiting for it to be ready.
    pub fn start(&self, node: usize) {
        let Node { folder, process } = &self.nodes[node];
        let log = std::fs::OpenOptions::new().create(true).append(true).open(folder.join("log")).unwrap();
        let mut command = servers();
        if self.nodes.len() > 1 {
            // With a benchmark's flags, several brokers would keep a small machine busy for minutes compiling their code.
            command.env_remove("OUTFALL_JAVA_FLAGS");
        }
        *process.lock().unwrap() = Some(
            command
                .arg("kafka-run")
                .arg(folder)
                .stdout(log.try_clone().unwrap())
                .stderr(log)
                .spawn()
                .unwrap(),
        );
    }

    /// Stops a node, and waits for it to exit. SIGKILL simulates a crash. With SIGTERM, the broker first hands its
    /// partitions to other leaders.
    pub fn stop(&self, node: usize, stop_signal: i32) {
        if let Some(mut process) = self.nodes[node].process.lock().unwrap().take() {
            signal(process.id(), stop_signal);
            process.wait().unwrap();
        }
    }

    pub fn signal(&self, node: usize, number: i32) {
        signal(self.nodes[node].process.lock().unwrap().as_ref().unwrap().id(), number);
    }

    /// Whether every broker is up, and every replica of every partition is in sync.
    pub fn is_in_sync(&self) -> bool {
        self.consumer("read_committed").fetch_metadata(None, Duration::from_secs(2)).is_ok_and(|metadata| {
            let mut partitions = metadata.topics().iter().flat_map(|topic| topic.partitions());
            metadata.brokers().len() == self.ports.len()
                && partitions.all(|partition| partition.isr().len() == partition.replicas().len())
        })
    }

    /// The consumer groups whose names start with `prefix`.
    pub fn groups(&self, prefix: &str) -> Vec<String> {
        let list = self.consumer("read_committed").fetch_group_list(None, TIMEOUT).unwrap();
        list.groups()
            .iter()
            .map(|group| group.name().to_owned())
            .filter(|name| name.starts_with(prefix))
            .collect()
    }

    /// The number of members in the group, or zero while it is rebalancing.
    pub fn member_count(&self, group: &str) -> usize {
        let list = self.consumer("read_committed").fetch_group_list(Some(group), TIMEOUT).unwrap();
        list.groups()
            .iter()
            .filter(|group| group.state() == "Stable")
            .map(|group| group.members().len())
            .sum()
    }

    /// The group's committed offset, or `None` if it has none or the request fails.
    pub fn committed_offset(&self, group: &str, topic: &str, partition: i32) -> Option<i64> {
        let consumer: BaseConsumer = self.config().set("group.id", group).create().unwrap();
        let mut partitions = TopicPartitionList::new();
        partitions.add_partition(topic, partition);
        let offsets = consumer.committed_offsets(partitions, TIMEOUT).ok()?;
        offsets.elements()[0].offset().to_raw().filter(|offset| *offset >= 0)
    }

    /// The value for `bootstrap.servers`.
    pub fn brokers(&self) -> String {
        self.ports.iter().map(|port| format!("127.0.0.1:{port}")).collect::<Vec<_>>().join(",")
    }

    pub fn config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", self.brokers()).set("socket.nagle.disable", "true");
        config
    }

    /// A consumer with this `isolation.level` and no partitions, which does not commit automatically.
    pub fn consumer(&self, isolation: &str) -> BaseConsumer {
        let mut config = self.config();
        config.set("group.id", "tests").set("enable.auto.commit", "false").set("isolation.level", isolation);
        config.set("fetch.wait.max.ms", "20").set("fetch.queue.backoff.ms", "10").create().unwrap()
    }

    /// Runs `work` with an admin client, and blocks until it is done.
    fn administer<T>(
        &self,
        work: impl AsyncFnOnce(&AdminClient<DefaultClientContext>, &AdminOptions) -> T,
    ) -> T {
        let admin = self.config().create().unwrap();
        let options = AdminOptions::new().operation_timeout(Some(TIMEOUT));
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

    /// Creates the topics, and waits until every partition answers requests.
    pub fn create_topics(&self, names: &[String], partitions: i32) {
        let topics: Vec<_> =
            names.iter().map(|name| NewTopic::new(name, partitions, TopicReplication::Fixed(-1))).collect();
        let outcomes = self.administer(async |admin, options| admin.create_topics(&topics, options).await);
        assert!(outcomes.unwrap().iter().all(Result::is_ok));
        let consumer = self.consumer("read_committed");
        for name in names {
            for partition in 0..partitions {
                wait_for("a partition to appear", || {
                    consumer.fetch_watermarks(name, partition, Duration::from_secs(1)).is_ok()
                });
            }
        }
    }

    pub fn delete_topics(&self, names: &[String]) {
        let names: Vec<_> = names.iter().map(|name| &**name).collect();
        let outcomes = self.administer(async |admin, options| admin.delete_topics(&names, options).await);
        assert!(outcomes.unwrap().iter().all(Result::is_ok));
        wait_for("the topics to be deleted", || self.partition_count(names[names.len() - 1]) == 0);
    }

    pub fn delete_topic(&self, name: &str) {
        self.delete_topics(&[name.to_owned()]);
    }

    /// Deletes the records below the offset `before`, as retention would.
    pub fn delete_records(&self, topic: &str, partition: i32, before: i64) {
        let mut offsets = TopicPartitionList::new();
        offsets.add_partition_offset(topic, partition, Offset::Offset(before)).unwrap();
        self.administer(async |admin, options| admin.delete_records(&offsets, options).await).unwrap();
    }

    /// Adds partitions until the topic has `partitions` of them.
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

    /// Limits how fast each client id may produce. `None` removes the limit.
    pub fn set_produce_quota(&self, bytes_per_second: Option<u32>) {
        let change = match bytes_per_second {
            Some(rate) => format!("--add-config=producer_byte_rate={rate}"),
            None => "--delete-config=producer_byte_rate".into(),
        };
        self.run_tool("org.apache.kafka.tools.ConfigCommand", &["--alter", "--client-defaults", &change]);
    }

    /// The number of producer ids that the partition's leader has state for.
    pub fn known_producers(&self, topic: &str, partition: i32) -> usize {
        let arguments = ["describe-producers", "--topic", topic, "--partition", &partition.to_string()];
        let table = self.run_tool("org.apache.kafka.tools.TransactionsCommand", &arguments);
        assert!(table.contains("ProducerId"), "{table}");
        table.lines().skip_while(|line| !line.starts_with("ProducerId")).skip(1).count()
    }

    /// Runs one of Kafka's command-line tools against this cluster, and returns its output.
    fn run_tool(&self, class: &str, arguments: &[&str]) -> String {
        run(servers().args(["java", class, "--bootstrap-server", &self.brokers()]).args(arguments))
    }

    pub fn topic_config(&self, name: &str, key: &str) -> String {
        let described = self.administer(async |admin, options| {
            admin.describe_configs([&ResourceSpecifier::Topic(name)], options).await
        });
        described.unwrap().remove(0).unwrap().get(key).unwrap().value.clone().unwrap()
    }

    /// Returns zero if the topic does not exist.
    pub fn partition_count(&self, topic: &str) -> i32 {
        let producer: BaseProducer = self.config().set("allow.auto.create.topics", "false").create().unwrap();
        let metadata = producer.client().fetch_metadata(Some(topic), TIMEOUT).unwrap();
        metadata.topics()[0].partitions().len() as i32
    }

    /// All committed records, ordered by partition and then by offset. Waits for open transactions to end.
    pub fn records(&self, topic: &str) -> Vec<Record> {
        let mut records = Vec::new();
        self.read(topic, "read_uncommitted", |record| records.push(record));
        records.sort_by_key(|record| record.partition);
        records
    }

    /// The records that a `read_committed` consumer can see now. Does not wait for open transactions.
    pub fn visible_records(&self, topic: &str) -> Vec<Record> {
        let mut records = Vec::new();
        self.read(topic, "read_committed", |record| records.push(record));
        records
    }

    /// Calls `on_record` for each committed record of the topic.
    ///
    /// `end_isolation` decides where reading stops. With `read_committed`, it stops at the first open transaction.
    /// With `read_uncommitted`, it continues to the high watermark, and so waits for open transactions to end.
    pub fn read(&self, topic: &str, end_isolation: &str, mut on_record: impl FnMut(Record)) {
        let consumer = self.consumer("read_committed");
        let end_finder = self.consumer(end_isolation);
        let mut assignment = TopicPartitionList::new();
        // The end offset of each partition that has not been read to its end yet.
        let mut ends = HashMap::new();
        for partition in 0..self.partition_count(topic) {
            let mut offsets = None;
            wait_for("a partition's offsets", || {
                offsets = end_finder.fetch_watermarks(topic, partition, TIMEOUT).ok();
                offsets.is_some()
            });
            if let Some((start, end)) = offsets.filter(|(start, end)| start < end) {
                assignment.add_partition_offset(topic, partition, Offset::Offset(start)).unwrap();
                ends.insert(partition, end);
            }
        }
        consumer.assign(&assignment).unwrap();
        let mut last_record_at = Instant::now();
        while !ends.is_empty() {
            assert!(last_record_at.elapsed() < 3 * TIMEOUT, "could not read {topic} to {ends:?}");
            let Some(Ok(message)) = consumer.poll(Duration::from_millis(10)) else {
                // A partition can end in transaction markers or aborted records, which `poll` never returns.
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
            last_record_at = Instant::now();
            on_record(Record::from_message(&message));
        }
        // Closing a consumer takes a tenth of a second, so do it in the background.
        std::thread::spawn(move || drop((consumer, end_finder)));
    }
}

/// The partition that Kafka's Java producer chooses for the key.
pub fn java_partition(key: &[u8], partitions: i32) -> i32 {
    static HASHER: LazyLock<Mutex<JavaHasher>> = LazyLock::new(|| Mutex::new(JavaHasher::start()));
    HASHER.lock().unwrap().hash(key) % partitions
}

/// A running `Murmur.java`, and the hashes that it has returned so far.
struct JavaHasher {
    process: Child,
    cache: HashMap<Vec<u8>, i32>,
}

impl JavaHasher {
    fn start() -> JavaHasher {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/rig/Murmur.java");
        let mut java = servers();
        java.args(["java", source]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        JavaHasher { process: java.spawn().unwrap(), cache: HashMap::new() }
    }

    fn hash(&mut self, key: &[u8]) -> i32 {
        *self.cache.entry(key.to_vec()).or_insert_with(|| {
            writeln!(self.process.stdin.as_mut().unwrap(), "{}", hex::encode(key)).unwrap();
            let line = BufReader::new(self.process.stdout.as_mut().unwrap()).lines().next();
            line.expect("Murmur.java has exited").unwrap().parse().unwrap()
        })
    }
}
