//! A real Kafka Connect worker with Debezium, and a client for its API or for Outfall's.

use std::process::Child;
use std::sync::LazyLock;

use serde_json::{Value, json};

use super::machine::{QUICK_START, free_port, new_folder, servers, wait_for, wait_within};
use super::{Kafka, Postgres, Rig};

const DEBEZIUM: &str = "io.debezium.connector.postgresql.PostgresConnector";
pub const STRING_CONVERTER: &str = "org.apache.kafka.connect.storage.StringConverter";
pub const JSON_CONVERTER: &str = "org.apache.kafka.connect.json.JsonConverter";

pub struct Connect {
    process: Child,
    pub api: Rest,
}

#[derive(Clone)]
pub struct Rest(pub String);

impl Connect {
    /// With the converters of Debezium's own image. `${env:SIDE}` is `theirs` there.
    pub fn shared() -> &'static Connect {
        static SHARED: LazyLock<Connect> =
            LazyLock::new(|| Connect::start(Kafka::shared(), JSON_CONVERTER, ""));
        &SHARED
    }

    pub fn start(kafka: &Kafka, converter: &str, more: &str) -> Connect {
        let (folder, url) = (new_folder("connect"), format!("http://127.0.0.1:{}", free_port()));
        let name = folder.file_name().unwrap().display();
        let mut properties = format!(
            "bootstrap.servers={}\ngroup.id={name}\nlisteners={url}\nplugin.discovery=service_load\n{more}\n\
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
                &format!("{kind}.storage.topic={name}-{kind}\n{kind}.storage.replication.factor=1\n");
        }
        std::fs::write(folder.join("properties"), properties).unwrap();
        super::machine::run(servers().arg("connect-fetch"));
        let (log, mut command) = (std::fs::File::create(folder.join("log")).unwrap(), servers());
        command.arg("connect-run").arg(folder.join("properties")).env("SIDE", "theirs");
        if cfg!(debug_assertions) {
            command.env("OUTFALL_CONNECT_FLAGS", format!("-Xmx768m {QUICK_START}"));
        }
        let connect = Connect {
            process: command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap(),
            api: Rest(url),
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
        let _ = (self.process.kill(), self.process.wait());
    }
}

impl Rest {
    pub fn try_call(&self, method: &str, path: &str, body: &Value) -> Option<(u16, Value)> {
        static AGENT: LazyLock<ureq::Agent> = LazyLock::new(|| {
            ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().new_agent()
        });
        let request = ureq::http::Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.0))
            .header("content-type", "application/json");
        let answer = match method {
            "GET" | "DELETE" => AGENT.run(request.body(()).unwrap()),
            _ => AGENT
                .run(request.body(if body.is_null() { String::new() } else { body.to_string() }).unwrap()),
        };
        let mut answer = answer.ok()?;
        Some((
            answer.status().as_u16(),
            serde_json::from_str(&answer.body_mut().read_to_string().ok()?).unwrap_or_default(),
        ))
    }

    /// A worker refuses calls while it starts or rebalances, so those are repeated.
    pub fn call(&self, method: &str, path: &str, body: &Value) -> (u16, Value) {
        let mut answer = None;
        wait_for(&format!("an answer to {method} {path}"), || {
            answer = self.try_call(method, path, body);
            answer.as_ref().is_some_and(|(code, reply)| {
                *code != 503
                    && !(matches!(code, 409 | 500) && reply.to_string().to_lowercase().contains("rebalanc"))
            })
        });
        answer.unwrap()
    }

    #[track_caller]
    pub fn must(&self, method: &str, path: &str, body: &Value) -> Value {
        let (code, reply) = self.call(method, path, body);
        assert!(code < 300, "{method} {path}: {code} {reply}");
        reply
    }

    pub fn status(&self, name: &str) -> Value {
        self.call("GET", &format!("/connectors/{name}/status"), &Value::Null).1
    }

    pub fn order(&self, name: &str, verb: &str) {
        self.must("PUT", &format!("/connectors/{name}/{verb}"), &Value::Null);
    }

    #[track_caller]
    pub fn wait_for_state(&self, name: &str, state: &str) {
        wait_for(&format!("{name} to be {state}"), || {
            let status = self.status(name);
            let task = if state == "STOPPED" {
                status["tasks"] == json!([])
            } else {
                status["tasks"][0]["state"] == state
            };
            assert!(task || !status.to_string().contains("FAILED"), "{status}");
            task && (state == "FAILED" || status["connector"]["state"] == state)
        });
    }

    /// Returns once it streams from `slot`.
    pub fn add(&self, name: &str, config: &Value, pg: &Postgres, slot: &str) {
        self.must("PUT", &format!("/connectors/{name}/config"), config);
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

/// Takes a connector off its worker at the end of a test.
pub struct Hired<'a>(pub &'a Rest, pub String);

impl Drop for Hired<'_> {
    fn drop(&mut self) {
        self.0.try_call("DELETE", &format!("/connectors/{}", self.1), &Value::Null);
    }
}

pub fn is_streaming(client: &mut postgres::Client, slot: &str) -> bool {
    let sql = "SELECT FROM pg_replication_slots JOIN pg_stat_replication ON pid = active_pid WHERE slot_name = $1 AND state <> 'startup'";
    !client.query(sql, &[&slot]).unwrap().is_empty()
}

impl Rig {
    /// The rig's outbox and topics in Debezium's form. In `more`, `~` is the router's prefix and null removes a key.
    pub fn debezium(&self, more: Value) -> Value {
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
        options.extend(
            more.as_object()
                .unwrap()
                .iter()
                .map(|(key, value)| (key.replace('~', "transforms.outbox."), value.clone())),
        );
        options.retain(|_, value| !value.is_null());
        config
    }

    /// A worker with the rig's brokers, and a topic of the rig's own for its connectors.
    pub fn worker(&self, arguments: &[&str]) -> (super::Bridge, Rest) {
        let (listen, mut command) = (format!("127.0.0.1:{}", free_port()), self.outfall());
        command.args([
            "run",
            "--listen",
            &listen,
            "--brokers",
            &self.file.brokers,
            "--connectors-topic",
            &format!("shared.{}", self.name),
        ]);
        let (mut bridge, api) =
            (super::Bridge::spawn(command.args(arguments)), Rest(format!("http://{listen}")));
        bridge.listen = listen;
        api.must("GET", "/health", &Value::Null);
        (bridge, api)
    }

    /// Runs `outfall WORDS...` in the rig's folder, with the rig's brokers.
    pub fn with_brokers(&self, words: &[&str]) -> super::Finished {
        super::Bridge::spawn(
            self.outfall().current_dir(&self.folder).env("OUTFALL_BROKERS", &self.file.brokers).args(words),
        )
        .finish()
    }
}
