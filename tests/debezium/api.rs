//! The Kafka Connect API: compared with real Kafka Connect, used by third-party clients, and shared by workers.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::rig::*;

/// Reduces a reply to its keys and the types of its values, so that replies from two servers can be compared.
///
/// An array becomes the set of its items' shapes. States and error codes and counts keep their values.
fn shape(value: &Value) -> Value {
    match value {
        Value::Object(members) => Value::from_iter(members.iter().map(|(key, value)| match &**key {
            "state" | "error_code" | "error_count" => (key, value.clone()),
            // The two servers describe different options, and Kafka Connect adds keys to a task's config.
            "default_value" | "recommended_values" | "dependents" | "group" => (key, Value::Null),
            "value" if !value.is_object() => (key, Value::Null),
            "config" if members.contains_key("id") => (key, json!(value.is_object())),
            _ => (key, shape(value)),
        })),
        Value::Array(items) => json!(BTreeSet::from_iter(items.iter().map(|item| shape(item).to_string()))),
        Value::String(_) => json!("text"),
        Value::Number(_) => json!("number"),
        Value::Bool(_) => json!("flag"),
        Value::Null => Value::Null,
    }
}

/// Makes calls to one server, and records the status code and the shape of each reply.
struct Transcript<'a> {
    api: &'a RestClient,
    connector: &'a str,
    lines: Vec<String>,
}

impl Transcript<'_> {
    /// Sends a request such as `GET /connectors/NAME`, and returns the reply. `NAME` stands for the connector.
    fn call_with(&mut self, request: &str, body: Value) -> Value {
        let name = self.connector;
        let (method, path) = request.split_once(' ').unwrap();
        let (code, mut reply) = self.api.call(method, &path.replace("NAME", name), &body);
        // Kafka Connect is shared between tests, so its list can include other connectors.
        if path.contains("expand") {
            reply = reply[name].clone();
        }
        self.lines.push(format!("{request}: {code} {}", shape(&reply).to_string().replace(name, "NAME")));
        reply
    }

    /// Sends a request without a body.
    fn call(&mut self, request: &str) -> Value {
        self.call_with(request, Value::Null)
    }
}

/// Takes a connector through its whole life cycle. Returns one line for each recorded call.
fn run_script(api: &RestClient, rig: &Rig) -> Vec<String> {
    let config = rig.debezium_config(json!({ "snapshot.mode": "no_data" }));
    let _delete_on_drop = DeleteOnDrop(api, rig.name.clone());
    let mut transcript = Transcript { api, connector: &rig.name, lines: Vec::new() };
    call_before_the_connector_exists(&mut transcript, rig);
    create_and_inspect(&mut transcript, rig, &config);
    stop_restart_and_delete(&mut transcript, &config);
    transcript.lines
}

fn call_before_the_connector_exists(transcript: &mut Transcript<'_>, rig: &Rig) {
    let name = &rig.name;
    let named = rig.debezium_config(json!({ "name": name }));
    for request in [
        "GET /",
        "GET /health",
        "GET /nothing",
        "DELETE /",
        "GET /connector-plugins",
        "GET /connector-plugins/PostgresConnector/config",
        "GET /connector-plugins/Other/config",
        "GET /connectors/NAME",
        "GET /connectors/NAME/config",
        "GET /connectors/NAME/status",
        "GET /connectors/NAME/tasks",
        "GET /connectors/NAME/topics",
        "GET /connectors/NAME/offsets",
        "PUT /connectors/NAME/pause",
        "PUT /connectors/NAME/stop",
        "PUT /connectors/NAME/resume",
        "POST /connectors/NAME/restart",
        "DELETE /connectors/NAME",
        "GET /admin/loggers/root",
    ] {
        transcript.call(request);
    }
    transcript.call_with("PUT /connector-plugins/PostgresConnector/config/validate", named.clone());
    transcript.call_with(
        "PUT /connector-plugins/Postgres/config/validate",
        rig.debezium_config(json!({ "name": name, "database.port": 1 })),
    );
    transcript.call_with("POST /connectors", json!({ "name": name, "config": {} }));
    transcript.call_with(
        "POST /connectors",
        json!({ "name": name, "config": rig.debezium_config(json!({ "database.port": 1 })) }),
    );
    transcript.call_with("POST /connectors", json!({ "name": "other", "config": named }));
    transcript.call_with("PATCH /connectors/NAME/config", json!({}));
}

/// Leaves the connector on its way to being paused.
fn create_and_inspect(transcript: &mut Transcript<'_>, rig: &Rig, config: &Value) {
    let api = transcript.api;
    let name = &rig.name;
    let created = transcript.call_with("POST /connectors", json!({ "name": name, "config": config }));
    assert_eq!(created["config"]["name"], json!(name));
    assert_eq!(created["config"]["poll.interval.ms"], json!("20"));
    transcript.call_with("POST /connectors", json!({ "name": name, "config": config }));
    api.wait_for_stream(name, &rig.pg, &rig.slot());
    api.wait_for_state(name, "RUNNING");
    rig.insert(1);
    rig.insert(1);
    rig.wait_for_records(2);
    wait_for("its topic to be listed", || {
        api.call_ok("GET", &format!("/connectors/{name}/topics"), &Value::Null)[name]["topics"]
            == json!([rig.topic("account")])
    });
    for request in [
        "GET /connectors/",
        "GET /connectors?expand=status&expand=info&expand=other",
        "GET /connectors/NAME",
        "GET /connectors/NAME/config",
        "GET /connectors/NAME/status",
        "GET /connectors/NAME/tasks",
        "GET /connectors/NAME/tasks/0/status",
        "GET /connectors/NAME/tasks/1/status",
        "POST /connectors/NAME/tasks/1/restart",
        "GET /connectors/NAME/topics",
        "PUT /connectors/NAME/topics/reset",
        "DELETE /connectors/NAME/offsets",
        "POST /connectors/NAME/restart?includeTasks=true&onlyFailed=true",
        "PUT /connectors/NAME/pause",
    ] {
        transcript.call(request);
    }
}

fn stop_restart_and_delete(transcript: &mut Transcript<'_>, config: &Value) {
    let api = transcript.api;
    let name = transcript.connector;
    api.wait_for_state(name, "PAUSED");
    transcript.call("GET /connectors/NAME/status");
    transcript.call("PUT /connectors/NAME/stop");
    api.wait_for_state(name, "STOPPED");
    for request in ["GET /connectors/NAME/status", "GET /connectors/NAME", "GET /connectors/NAME/tasks"] {
        transcript.call(request);
    }
    let offsets = transcript.call("GET /connectors/NAME/offsets");
    transcript.call_with("PATCH /connectors/NAME/offsets", json!({ "offsets": [] }));
    transcript.call_with("PATCH /connectors/NAME/offsets", offsets);
    transcript.call("DELETE /connectors/NAME/offsets");
    transcript.call("GET /connectors/NAME/offsets");
    transcript.call("PUT /connectors/NAME/resume");
    for (request, body) in [
        ("POST /connectors/NAME/restart", Value::Null),
        ("POST /connectors/NAME/tasks/0/restart", Value::Null),
        ("POST /connectors/NAME/restart?includeTasks=true", Value::Null),
        ("PUT /connectors/NAME/config", config.clone()),
        ("PATCH /connectors/NAME/config", json!({ "poll.interval.ms": null, "max.batch.size": "100" })),
        ("DELETE /connectors/NAME", Value::Null),
    ] {
        api.wait_for_state(name, "RUNNING");
        transcript.call_with(request, body);
    }
    transcript.call("GET /connectors/NAME");
    transcript
        .call_with("POST /connectors", json!({ "name": name, "config": config, "initial_state": "STOPPED" }));
    api.wait_for_state(name, "STOPPED");
}

#[test]
fn the_same_calls_get_the_same_status_codes_and_reply_shapes_as_from_kafka_connect() {
    let kafka_connect = &Connect::shared().api;
    let rig = Rig::new();
    let (_worker, api) = rig.start_worker(&[]);
    let their_rig = Rig::new();
    let theirs = run_script(kafka_connect, &their_rig);
    let ours = run_script(&api, &rig);
    drop(their_rig);
    let different: String = theirs
        .iter()
        .zip(&ours)
        .filter(|(theirs, ours)| theirs != ours)
        .map(|(theirs, ours)| format!("theirs {theirs}\nours   {ours}\n"))
        .collect();
    assert!(different.is_empty() && ours.len() > 55, "{different}");

    // Outfall knows every option that Debezium lists.
    let options = kafka_connect.call_ok("GET", "/connector-plugins/PostgresConnector/config", &Value::Null);
    let names = options.as_array().unwrap().iter().map(|option| option["name"].as_str().unwrap());
    let unknown = Vec::from_iter(names.filter(|name| outfall::testing::find_debezium_option(name).is_none()));
    assert_eq!(unknown, [""; 0]);
}

#[test]
fn a_name_that_no_url_can_reach_is_refused() {
    let rig = Rig::new();
    let (_worker, api) = rig.start_worker(&[]);
    for name in [".", ".."] {
        let request = json!({ "name": name, "config": rig.debezium_config(json!({})) });
        let (status, reply) = api.call("POST", "/connectors", &request);
        assert!(status == 400 && reply["message"].to_string().contains("choose another name"), "{reply}");
    }
    assert_eq!(api.call_ok("GET", "/connectors", &Value::Null), json!([]));
}

#[test]
fn third_party_clients_can_create_change_and_delete_a_connector() {
    let rig = Rig::new();
    let (_worker, api) = rig.start_worker(&[]);
    let path = rig.write_file(
        "request.json",
        json!({ "name": rig.name, "config": rig.debezium_config(json!({})) }).to_string(),
    );
    rig.insert(5);
    let python = Bridge::spawn(peer("manage.py").args([&api.0, &path])).finish().succeeds();
    rig.insert(5);
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/peers/Manage.java");
    let java = Bridge::spawn(servers().args(["connect-client", source, &api.0, &path])).finish().succeeds();
    for client in [python, java] {
        client.says(&[&rig.topic("account"), "deleted"]);
    }
    rig.assert_exactly_once();
}

#[test]
fn workers_share_a_connector_take_it_over_and_remember_that_it_is_paused() {
    let rig = Rig::new();
    let name = &rig.name;
    let mut workers = vec![rig.start_worker(&[]), rig.start_worker(&[])];
    let config =
        rig.debezium_config(json!({ "exactly.once.support": "required", "snapshot.mode": "no_data" }));
    workers[0].1.call_ok("POST", "/connectors", &json!({ "name": name, "config": config }));
    wait_for("the second worker to list the connector", || {
        workers[1].1.call_ok("GET", "/connectors", &Value::Null) == json!([name])
    });
    wait_for("one to publish and one to stand by", || {
        ["streaming", "standby"]
            .iter()
            .all(|state| workers.iter().any(|(worker, _)| worker.is_in_state(state)))
    });
    workers.sort_by_key(|(worker, _)| worker.is_in_state("streaming"));
    let (active, _) = workers.pop().unwrap();
    let (standby, api) = workers.pop().unwrap();
    wait_for("the standby worker to name the active one", || {
        api.status(name)["tasks"][0]["worker_id"] == active.listen
    });
    let writers = Writers::start(&rig);
    wait_for("some events", || active.published() > 100);
    drop(active);
    wait_for("the standby worker to take over", || standby.published() > 100);

    // A pause that is sent to a standby worker stops the active one, and survives the death of both.
    let (third, third_api) = rig.start_worker(&[]);
    third.wait_for_state("standby");
    third_api.apply_action(name, "pause");
    third_api.wait_for_state(name, "PAUSED");
    let published = rig.records().len();
    drop((standby, third));
    let (restarted, api) = rig.start_worker(&[]);
    api.wait_for_state(name, "PAUSED");
    writers.wait_for_more(200);
    assert_eq!(rig.records().len(), published);
    assert_eq!(restarted.published(), 0);
    assert_eq!(restarted.get("/health/ready").unwrap().0, 200);
    api.apply_action(name, "resume");
    drop(writers);
    // A Debezium config publishes no routing key, so the checker must not expect one.
    rig.pg.execute("UPDATE ledger SET routing_key = NULL");
    rig.wait_for_exactly_once();
}

#[test]
fn a_connector_from_a_file_cannot_be_changed_and_can_be_paused_only_if_the_worker_has_brokers() {
    let mut rig = Rig::new();
    rig.file.url = rig.file.url.replace("postgres@", &format!("postgres:{SECRET_MARKER}@"));
    // A worker without brokers of its own has nowhere to store a pause, but it can restart a connector.
    let without_brokers = rig.start();
    let path = format!("/connectors/{}", rig.name);
    let api = RestClient(format!("http://{}", without_brokers.listen));
    api.wait_for_state(&rig.name, "RUNNING");
    let (code, refusal) = api.call("PUT", &format!("{path}/pause"), &Value::Null);
    assert!(code == 400 && refusal.to_string().contains("--brokers"), "{refusal}");
    api.call_ok("POST", &format!("{path}/restart"), &Value::Null);
    without_brokers.wait_for_log("stopped, after");
    without_brokers.terminate().succeeds();

    let (worker, api) = rig.start_worker(&[&rig.connector_path()]);
    assert!(worker.get(&format!("{path}/config")).unwrap().1.contains("outfall.file"));
    for (method, suffix) in [("DELETE", ""), ("PUT", "/config"), ("PATCH", "/config")] {
        let (code, refusal) = api.call(method, &format!("{path}{suffix}"), &json!({}));
        assert!(code == 400 && refusal.to_string().contains("comes from a file"), "{refusal}");
    }
    let (_, refusal) = api.call("PUT", "/connectors/rival/config", &rig.debezium_config(json!({})));
    assert!(refusal.to_string().contains("both have the `postgres.slot`"), "{refusal}");
    rig.insert(3);
    rig.wait_for_records(3);
    api.apply_action(&rig.name, "stop");
    api.wait_for_state(&rig.name, "STOPPED");

    // The offset can move forward, which here skips rows 4 to 7. It cannot move to before the slot, or past
    // the end of the WAL.
    rig.insert(4);
    let lsn = rig.pg.number("SELECT (pg_current_wal_lsn() - '0/0')::bigint");
    rig.insert(2);
    let set_offset = |lsn: i64| {
        let body = json!({ "offsets": [{ "partition": { "server": rig.name }, "offset": { "lsn": lsn } }] });
        let (code, _) = api.call("PATCH", &format!("{path}/offsets"), &body);
        code
    };
    assert_eq!([set_offset(1), set_offset(i64::MAX), set_offset(lsn)], [400, 400, 200]);
    api.apply_action(&rig.name, "resume");
    assert_eq!(
        Vec::from_iter(rig.wait_for_records(5).iter().map(|record| record.header("id").unwrap())),
        ["1", "2", "3", "8", "9"]
    );
}

#[test]
fn a_config_from_the_api_reads_only_what_the_worker_allows() {
    let mut rig = Rig::new();
    rig.pg.restart_with_authentication(None, "host scram-sha-256");
    rig.pg.execute(&format!("CREATE ROLE guarded LOGIN SUPERUSER PASSWORD '{SECRET_MARKER}'"));
    // The right password is in three variables and three files. The worker allows only one of each.
    rig.variables.extend(["DB_PASSWORD", "PGPASSWORD", "OTHER"].map(|name| (name, SECRET_MARKER.to_owned())));
    rig.write_file(".pgpass", format!("*:*:*:*:{SECRET_MARKER}"));
    let allowed_folder = rig.folder.join("open");
    let forbidden_file = rig.write_file("closed", format!("password={SECRET_MARKER}"));
    std::fs::create_dir(&allowed_folder).unwrap();
    let allowed_file = rig.write_file("open/login", format!("password={SECRET_MARKER}"));
    std::os::unix::fs::symlink(&forbidden_file, allowed_folder.join("link")).unwrap();
    let (worker, api) =
        rig.start_worker(&["--allow-env", "DB_*", "--allow-files", allowed_folder.to_str().unwrap()]);
    let file = |path: &str| format!("${{file:{}:password}}", allowed_folder.join(path).display());
    // An empty `refusal` means that the config must be accepted.
    for (key, value, refusal) in [
        ("database.password", "${env:OTHER}".to_owned(), "allow_env"),
        ("database.password", file(&forbidden_file), "allow_files"),
        ("database.password", file("../closed"), "allow_files"),
        ("database.password", file("link"), "allow_files"),
        ("database.sslrootcert", forbidden_file.clone(), "allow_files"),
        ("database.password", "x' passfile='.pgpass".into(), "password"),
        ("database.password", String::new(), "password"),
        ("producer.override.bootstrap.servers", "127.0.0.1:1".into(), "another cluster"),
        ("database.password", "${env:DB_PASSWORD}".into(), ""),
        ("database.password", file(&allowed_file), ""),
    ] {
        let config = rig.debezium_config(json!({ "database.user": "guarded", key: value }));
        let (code, reply) = api.call("PUT", &format!("/connectors/{}/config", rig.name), &config);
        let reply = reply.to_string();
        assert_eq!(code < 300, refusal.is_empty(), "{value}: {code} {reply}");
        assert!(reply.contains(refusal), "{value}: {code} {reply}");
        assert!(!reply.contains(SECRET_MARKER), "{value}: {code} {reply}");
    }
    worker.wait_for_state("streaming");
    api.call_ok("PUT", "/admin/loggers/root", &json!({ "level": "DEBUG" }));
    assert_eq!(api.call_ok("GET", "/admin/loggers/", &Value::Null)["root"]["level"], "DEBUG");
}
