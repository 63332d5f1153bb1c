//! Starts a real Kafka Connect worker with Debezium, and provides a client for the Connect REST API, which Outfall
//! also serves.

use std::process::Child;
use std::sync::LazyLock;

use serde_json::{Value, json};

use super::machine::{QUICK_START, free_port, new_folder, run, servers, wait_for, wait_within};
use super::{Bridge, Finished, Kafka, Postgres, Rig};

const DEBEZIUM: &str = "io.debezium.connector.postgresql.PostgresConnector";
pub const STRING_CONVERTER: &str = "org.apache.kafka.connect.storage.StringConverter";
pub const JSON_CONVERTER: &str = "org.apache.kafka.connect.json.JsonConverter";

/// A Kafka Connect worker that has the Debezium plugin. Dropping it kills the worker.
pub struct Connect {
    process: Child,
    pub api: RestClient,
}

/// A client for the JSON API at this base URL.
#[derive(Clone)]
pub struct RestClient(pub String);

impl Connect {
    /// The worker that tests share. It uses the JSON converters, as Debezium's own image does.
    pub fn shared() -> &'static Connect {
        static SHARED: LazyLock<Connect> =
            LazyLock::new(|| Connect::start(Kafka::shared(), JSON_CONVERTER, ""));
        &SHARED
    }

    /// Starts a worker that uses `converter` for keys and values, and waits until it is healthy.
    ///
    /// In this worker, `${env:SIDE}` resolves to `theirs`, so a test can tell which program resolved a placeholder.
    pub fn start(kafka: &Kafka, converter: &str, extra_properties: &str) -> Connect {
        Connect::start_with_flags(kafka, converter, extra_properties, &format!("-Xmx768m {QUICK_START}"))
    }

    /// Like [`Connect::start`], with these flags for the JVM.
    pub fn start_with_flags(kafka: &Kafka, converter: &str, extra_properties: &str, flags: &str) -> Connect {
        let folder = new_folder("connect");
        let url = format!("http://127.0.0.1:{}", free_port());
        let name = folder.file_name().unwrap().display();
        let mut properties = format!(
            "bootstrap.servers={}\ngroup.id={name}\nlisteners={url}\nplugin.discovery=service_load\n{extra_properties}\n\
             key.converter={converter}\nvalue.converter={converter}\noffset.storage.partitions=1\nstatus.storage.partitions=1\n\
             config.providers=env,file\n",
            kafka.brokers()
        );
        for (provider, class) in [("env", "EnvVar"), ("file", "File")] {
            properties += &format!(
                "config.providers.{provider}.class=org.apache.kafka.common.config.provider.{class}ConfigProvider\n"
            );
        }
        for kind in ["config", "offset", "status"] {
            properties +=
                &format!("{kind}.storage.topic={name}-{kind}\n{kind}.storage.replication.factor=-1\n");
        }
        std::fs::write(folder.join("properties"), properties).unwrap();
        run(servers().arg("connect-fetch"));
        let log = std::fs::File::create(folder.join("log")).unwrap();
        let mut command = servers();
        command.arg("connect-run").arg(folder.join("properties")).env("SIDE", "theirs");
        command.env("OUTFALL_JAVA_FLAGS", flags);
        let connect = Connect {
            process: command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap(),
            api: RestClient(url),
        };
        wait_within(std::time::Duration::from_secs(180), "Kafka Connect to start", || {
            connect.api.try_call("GET", "/health", &Value::Null).is_some_and(|(code, _)| code == 200)
        });
        connect
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }
}

impl Drop for Connect {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl RestClient {
    /// Sends one request. Returns the status code and the body, or `None` if there is no response. A body that is
    /// not JSON becomes null.
    pub fn try_call(&self, method: &str, path: &str, body: &Value) -> Option<(u16, Value)> {
        static AGENT: LazyLock<ureq::Agent> = LazyLock::new(|| {
            ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().new_agent()
        });
        let request = ureq::http::Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.0))
            .header("content-type", "application/json");
        let response = match method {
            "GET" | "DELETE" => AGENT.run(request.body(()).unwrap()),
            _ => {
                let text = if body.is_null() { String::new() } else { body.to_string() };
                AGENT.run(request.body(text).unwrap())
            }
        };
        let mut response = response.ok()?;
        let text = response.body_mut().read_to_string().ok()?;
        Some((response.status().as_u16(), serde_json::from_str(&text).unwrap_or_default()))
    }

    /// Sends a request, and retries while the worker is unreachable, starting or rebalancing.
    pub fn call(&self, method: &str, path: &str, body: &Value) -> (u16, Value) {
        let mut answer = None;
        wait_for(&format!("an answer to {method} {path}"), || {
            answer = self.try_call(method, path, body);
            answer.as_ref().is_some_and(|(code, reply)| !is_temporary_refusal(*code, reply))
        });
        answer.unwrap()
    }

    /// Like `call`, but asserts that the request succeeds, and returns only the body.
    #[track_caller]
    pub fn call_ok(&self, method: &str, path: &str, body: &Value) -> Value {
        let (code, reply) = self.call(method, path, body);
        assert!(code < 300, "{method} {path}: {code} {reply}");
        reply
    }

    pub fn status(&self, name: &str) -> Value {
        self.call("GET", &format!("/connectors/{name}/status"), &Value::Null).1
    }

    /// Applies an action, such as `pause`, `stop` or `resume`, to the connector.
    pub fn apply_action(&self, name: &str, action: &str) {
        self.call_ok("PUT", &format!("/connectors/{name}/{action}"), &Value::Null);
    }

    /// Waits until the connector and its task have a Connect state such as `RUNNING`. Panics if either fails
    /// unexpectedly.
    #[track_caller]
    pub fn wait_for_state(&self, name: &str, state: &str) {
        wait_for(&format!("{name} to be {state}"), || {
            let status = self.status(name);
            let is_task_ready = if state == "STOPPED" {
                status["tasks"] == json!([])
            } else {
                status["tasks"][0]["state"] == state
            };
            assert!(is_task_ready || !status.to_string().contains("FAILED"), "{status}");
            // A connector stays RUNNING when its task fails.
            is_task_ready && (state == "FAILED" || status["connector"]["state"] == state)
        });
    }

    /// Creates or updates a connector, and waits until it streams from `slot`.
    pub fn add(&self, name: &str, config: &Value, pg: &Postgres, slot: &str) {
        self.call_ok("PUT", &format!("/connectors/{name}/config"), config);
        self.wait_for_stream(name, pg, slot);
    }

    pub fn wait_for_stream(&self, name: &str, pg: &Postgres, slot: &str) {
        wait_for("the connector to stream", || {
            let status = self.status(name).to_string();
            assert!(!status.contains("FAILED"), "{status}");
            is_streaming(&mut pg.client(), slot)
        });
    }
}

/// Whether the response says that the worker is starting or rebalancing.
fn is_temporary_refusal(code: u16, reply: &Value) -> bool {
    let is_rebalancing = matches!(code, 409 | 500) && reply.to_string().to_lowercase().contains("rebalanc");
    code == 503 || is_rebalancing
}

/// Deletes the named connector from its worker when it is dropped.
pub struct DeleteOnDrop<'a>(pub &'a RestClient, pub String);

impl Drop for DeleteOnDrop<'_> {
    fn drop(&mut self) {
        self.0.try_call("DELETE", &format!("/connectors/{}", self.1), &Value::Null);
    }
}

/// Whether a walsender holds the slot and has finished starting up.
pub fn is_streaming(client: &mut postgres::Client, slot: &str) -> bool {
    let sql = "SELECT FROM pg_replication_slots JOIN pg_stat_replication ON pid = active_pid WHERE slot_name = $1 AND state <> 'startup'";
    !client.query(sql, &[&slot]).unwrap().is_empty()
}

impl Rig {
    /// A Debezium configuration that publishes the rig's outbox to the rig's topics.
    ///
    /// `overrides` adds or replaces keys, and a null value removes a key. In a key, `~` stands for
    /// `transforms.outbox.`.
    pub fn debezium_config(&self, overrides: Value) -> Value {
        let mut config = json!({
            "connector.class": DEBEZIUM,
            "database.hostname": "127.0.0.1",
            "database.port": self.pg.port,
            "database.user": "postgres",
            "database.dbname": self.pg.database,
            "topic.prefix": self.name,
            "slot.name": self.slot(),
            "plugin.name": "pgoutput",
            "publication.autocreate.mode": "filtered",
            "table.include.list": "public.outbox",
            "key.converter": STRING_CONVERTER,
            "value.converter": STRING_CONVERTER,
            "poll.interval.ms": 20,
            "topic.creation.default.partitions": 3,
            "topic.creation.default.replication.factor": -1,
            "transforms": "outbox",
            "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
            "transforms.outbox.route.topic.replacement": self.topic("${routedByValue}"),
        });
        let options = config.as_object_mut().unwrap();
        for (key, value) in overrides.as_object().unwrap() {
            options.insert(key.replace('~', "transforms.outbox."), value.clone());
        }
        options.retain(|_, value| !value.is_null());
        config
    }

    /// Starts an Outfall worker that takes its connectors from the REST API, and stores them in a config topic of
    /// this rig. Returns once the API answers.
    pub fn start_worker(&self, arguments: &[&str]) -> (Bridge, RestClient) {
        let listen = format!("127.0.0.1:{}", free_port());
        let mut command = self.outfall();
        command.args([
            "run",
            "--listen",
            &listen,
            "--brokers",
            &self.file.brokers,
            "--connectors-topic",
            &format!("shared.{}", self.name),
        ]);
        let mut bridge = Bridge::spawn(command.args(arguments));
        let api = RestClient(format!("http://{listen}"));
        bridge.listen = listen;
        api.call_ok("GET", "/health", &Value::Null);
        (bridge, api)
    }

    /// Runs `outfall WORDS...` in the rig's folder, with the rig's brokers.
    pub fn run_with_brokers(&self, words: &[&str]) -> Finished {
        Bridge::spawn(
            self.outfall().current_dir(&self.folder).env("OUTFALL_BROKERS", &self.file.brokers).args(words),
        )
        .finish()
    }
}
