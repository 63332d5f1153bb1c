//! Starts Apicurio's schema registry, and runs the scripts that check Outfall's output with other projects'
//! libraries.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};
use std::sync::{Arc, LazyLock, Mutex, Once};

use outfall_contract::{Format, Schema, wire};
use serde_json::{Value, json};

use super::machine::{command, free_port, new_folder, run, servers, wait_for};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

pub struct Registry {
    pub port: u16,
}

impl Registry {
    /// The registry that all tests share. It starts on first use.
    pub fn shared() -> &'static Registry {
        static SHARED: LazyLock<Registry> = LazyLock::new(Registry::start);
        &SHARED
    }

    /// Starts an empty registry, which runs until the test process ends.
    pub fn start() -> Registry {
        let registry = Registry { port: free_port() };
        run(servers().arg("registry-fetch"));
        let mut server = servers();
        server.args(["registry-run", &registry.port.to_string()]).current_dir(new_folder("registry"));
        std::mem::forget(server.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        wait_for("the registry to start", || registry.try_get("/subjects").is_some());
        // The registry creates its id counters at the first write, and two concurrent first writes conflict.
        // So register one schema before any test can.
        let first = json!({ "type": "record", "name": "First", "fields": [] });
        registry.register("first", &json!({ "schema": first.to_string() }));
        registry
    }

    /// The URL of the registry's Confluent-compatible API.
    pub fn url(&self) -> String {
        Registry::url_at(self.port)
    }

    /// Like [`Registry::url`], for another port, such as that of a proxy.
    pub fn url_at(port: u16) -> String {
        format!("http://127.0.0.1:{port}/apis/ccompat/v6")
    }

    /// Returns the JSON at `path`, or `None` if the request fails.
    pub fn try_get(&self, path: &str) -> Option<Value> {
        serde_json::from_str(&get_text(self.url() + path)?).ok()
    }

    /// The empty subject stands for the global level.
    pub fn set_level(&self, subject: &str, level: &str) {
        let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
        let request = agent
            .put(format!("{}/config/{subject}", self.url()).trim_end_matches('/'))
            .content_type("application/json");
        request.send(format!(r#"{{"compatibility": "{level}"}}"#)).unwrap();
    }

    /// Decodes a key or a value that starts with the id of an Avro schema or of a JSON Schema.
    pub fn decode(&self, encoded: &[u8]) -> Value {
        static SCHEMAS: Mutex<BTreeMap<u32, Arc<Schema>>> = Mutex::new(BTreeMap::new());
        let (id, body) = wire::read_schema_id(encoded).unwrap();
        let known = SCHEMAS.lock().unwrap().get(&id).cloned();
        let schema = known.unwrap_or_else(|| {
            // This registry's Confluent API answers 400 for some valid Avro schemas, so the text comes from its own.
            let text =
                get_text(format!("http://127.0.0.1:{}/apis/registry/v2/ids/contentIds/{id}", self.port))
                    .unwrap();
            let parse = |format| Schema::parse(format, "schema", &text, &|_| Err(String::new()));
            Arc::new(parse(Format::Avro).or_else(|_| parse(Format::Json)).unwrap())
        });
        SCHEMAS.lock().unwrap().insert(id, schema.clone());
        serde_json::from_str(&schema.decode(body).unwrap()).unwrap()
    }

    /// Registers a request body as another client would.
    pub fn register(&self, subject: &str, body: &Value) {
        let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
        let request = agent.post(format!("{}/subjects/{subject}/versions", self.url()));
        request.content_type("application/json").send(body.to_string()).unwrap();
    }

    /// The number of versions of the subject, or zero if it does not exist.
    pub fn version_count(&self, subject: &str) -> usize {
        self.try_get(&format!("/subjects/{subject}/versions"))
            .map_or(0, |list| list.as_array().unwrap().len())
    }
}

/// A command that runs a Python or JavaScript script from `tests/peers`, with its libraries installed.
pub fn peer(script: &str) -> Command {
    static INSTALLED: Once = Once::new();
    let path = format!("{ROOT}/tests/peers/{script}");
    if script.ends_with(".js") {
        let mut node = servers();
        node.args(["asyncapi-node", &path]);
        return node;
    }
    INSTALLED.call_once(|| drop(run(command(&format!("{ROOT}/scripts/kits")).arg("peers"))));
    let mut python = command(&format!("{ROOT}/target/peers/bin/python"));
    python.env_clear().arg(path).current_dir(new_folder("peer"));
    python
}

fn get_text(url: String) -> Option<String> {
    let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
    agent.get(url).call().ok()?.body_mut().read_to_string().ok()
}
