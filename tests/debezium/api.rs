//! The Kafka Connect API: beside the real one, under other people's clients, and across workers.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::rig::*;

/// The keys and the kinds of values. A list stands by the shapes that it holds, and a state by itself.
fn shape(value: &Value) -> Value {
    match value {
        Value::Object(members) => Value::from_iter(members.iter().map(|(key, value)| match &**key {
            "state" | "error_code" | "error_count" => (key, value.clone()),
            // Each side has its own options, and a task's config has Connect's additions.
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

/// Each call's code and shape.
fn play(api: &Rest, rig: &Rig) -> Vec<String> {
    let (name, config, mut log) =
        (&rig.name, rig.debezium(json!({ "snapshot.mode": "no_data" })), Vec::new());
    let named = rig.debezium(json!({ "name": name }));
    let _hired = Hired(api, name.clone());
    let mut call = |request: &str, body: Value| {
        let (method, path) = request.split_once(' ').unwrap();
        let (code, mut reply) = api.call(method, &path.replace("NAME", name), &body);
        if path.contains("expand") {
            reply = reply[name].clone();
        }
        log.push(format!("{request}: {code} {}", shape(&reply).to_string().replace(name, "NAME")));
        reply
    };
    let none = || Value::Null;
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
        call(request, none());
    }
    call("PUT /connector-plugins/PostgresConnector/config/validate", named.clone());
    call(
        "PUT /connector-plugins/Postgres/config/validate",
        rig.debezium(json!({ "name": name, "database.port": 1 })),
    );
    call("POST /connectors", json!({ "name": name, "config": {} }));
    call("POST /connectors", json!({ "name": name, "config": rig.debezium(json!({ "database.port": 1 })) }));
    call("POST /connectors", json!({ "name": "other", "config": named }));
    call("PATCH /connectors/NAME/config", json!({}));
    let created = call("POST /connectors", json!({ "name": name, "config": config }));
    assert_eq!(
        (&created["config"]["name"], &created["config"]["poll.interval.ms"]),
        (&json!(name), &json!("20"))
    );
    call("POST /connectors", json!({ "name": name, "config": config }));
    api.wait_for_stream(name, &rig.pg, &rig.slot());
    api.wait_for_state(name, "RUNNING");
    rig.insert(1);
    rig.insert(1);
    rig.wait_for_records(2);
    wait_for("its topic to be listed", || {
        api.must("GET", &format!("/connectors/{name}/topics"), &none())[name]["topics"]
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
        call(request, none());
    }
    api.wait_for_state(name, "PAUSED");
    call("GET /connectors/NAME/status", none());
    call("PUT /connectors/NAME/stop", none());
    api.wait_for_state(name, "STOPPED");
    for request in ["GET /connectors/NAME/status", "GET /connectors/NAME", "GET /connectors/NAME/tasks"] {
        call(request, none());
    }
    let offsets = call("GET /connectors/NAME/offsets", none());
    call("PATCH /connectors/NAME/offsets", json!({ "offsets": [] }));
    call("PATCH /connectors/NAME/offsets", offsets);
    call("DELETE /connectors/NAME/offsets", none());
    call("GET /connectors/NAME/offsets", none());
    call("PUT /connectors/NAME/resume", none());
    for (request, body) in [
        ("POST /connectors/NAME/restart", none()),
        ("POST /connectors/NAME/tasks/0/restart", none()),
        ("POST /connectors/NAME/restart?includeTasks=true", none()),
        ("PUT /connectors/NAME/config", config.clone()),
        ("PATCH /connectors/NAME/config", json!({ "poll.interval.ms": null, "max.batch.size": "100" })),
        ("DELETE /connectors/NAME", none()),
    ] {
        api.wait_for_state(name, "RUNNING");
        call(request, body);
    }
    call("GET /connectors/NAME", none());
    call("POST /connectors", json!({ "name": name, "config": config, "initial_state": "STOPPED" }));
    api.wait_for_state(name, "STOPPED");
    log
}

#[test]
fn one_script_gets_the_same_codes_and_shapes_from_kafka_connect() {
    let (real, rig) = (&Connect::shared().api, Rig::new());
    let (_worker, api) = rig.worker(&[]);
    let (theirs, ours) = (play(real, &Rig::new()), play(&api, &rig));
    let different = theirs
        .iter()
        .zip(&ours)
        .filter(|(theirs, ours)| theirs != ours)
        .map(|(theirs, ours)| format!("theirs {theirs}\nours   {ours}\n"));
    let different = String::from_iter(different);
    assert!(different.is_empty() && ours.len() > 55, "{different}");

    let options = real.must("GET", "/connector-plugins/PostgresConnector/config", &Value::Null);
    let names = options.as_array().unwrap().iter().map(|option| option["name"].as_str().unwrap());
    let unknown =
        Vec::from_iter(names.filter(|name| outfall::debezium::config::options::find(name).is_none()));
    assert_eq!(unknown, [""; 0]);
}

#[test]
fn a_name_that_no_url_can_reach_is_refused() {
    let rig = Rig::new();
    let (_worker, api) = rig.worker(&[]);
    for name in [".", ".."] {
        let request = json!({ "name": name, "config": rig.debezium(json!({})) });
        let (status, reply) = api.call("POST", "/connectors", &request);
        assert!(status == 400 && reply["message"].to_string().contains("choose another name"), "{reply}");
    }
    assert_eq!(api.must("GET", "/connectors", &Value::Null), json!([]));
}

#[test]
fn other_peoples_clients_manage_a_connector_through_its_life() {
    let rig = Rig::new();
    let (_worker, api) = rig.worker(&[]);
    let path =
        rig.write("request.json", json!({ "name": rig.name, "config": rig.debezium(json!({})) }).to_string());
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
fn two_workers_share_a_connector_its_death_and_its_pause() {
    let rig = Rig::new();
    let (name, mut workers) = (&rig.name, vec![rig.worker(&[]), rig.worker(&[])]);
    let config = rig.debezium(json!({ "exactly.once.support": "required", "snapshot.mode": "no_data" }));
    workers[0].1.must("POST", "/connectors", &json!({ "name": name, "config": config }));
    wait_for("the other to see it", || {
        workers[1].1.must("GET", "/connectors", &Value::Null) == json!([name])
    });
    wait_for("one to publish and one to stand by", || {
        ["streaming", "standby"].iter().all(|state| workers.iter().any(|(it, _)| it.is_in_state(state)))
    });
    workers.sort_by_key(|(worker, _)| worker.is_in_state("streaming"));
    let ((holder, _), (standby, api)) = (workers.pop().unwrap(), workers.pop().unwrap());
    wait_for("the standby to name the holder", || api.status(name)["tasks"][0]["worker_id"] == holder.listen);
    let writers = Writers::start(&rig);
    wait_for("some events", || holder.published() > 100);
    drop(holder);
    wait_for("the standby to take over", || standby.published() > 100);

    let (third, other) = rig.worker(&[]);
    third.wait_for_state("standby");
    other.order(name, "pause");
    other.wait_for_state(name, "PAUSED");
    let published = rig.records().len();
    drop((standby, third));
    let (again, api) = rig.worker(&[]);
    api.wait_for_state(name, "PAUSED");
    writers.wait_for_more(200);
    assert_eq!(
        (rig.records().len(), again.published(), again.get("/health/ready").unwrap().0),
        (published, 0, 200)
    );
    api.order(name, "resume");
    drop(writers);
    rig.pg.execute("UPDATE ledger SET routing_key = NULL");
    rig.wait_for_exactly_once();
}

#[test]
fn a_files_connector_can_be_paused_but_not_changed_and_a_worker_without_brokers_says_why() {
    let mut rig = Rig::new();
    rig.file.url = rig.file.url.replace("postgres@", &format!("postgres:{MARKER}@"));
    let (alone, path) = (rig.start(), format!("/connectors/{}", rig.name));
    let api = Rest(format!("http://{}", alone.listen));
    api.wait_for_state(&rig.name, "RUNNING");
    let (code, refusal) = api.call("PUT", &format!("{path}/pause"), &Value::Null);
    assert!(code == 400 && refusal.to_string().contains("--brokers"), "{refusal}");
    api.must("POST", &format!("{path}/restart"), &Value::Null);
    alone.wait_for_log("stopped, after");
    alone.terminate().succeeds();

    let (worker, api) = rig.worker(&[&rig.path()]);
    assert!(worker.get(&format!("{path}/config")).unwrap().1.contains("outfall.file"));
    for (method, rest) in [("DELETE", ""), ("PUT", "/config"), ("PATCH", "/config")] {
        let (code, refusal) = api.call(method, &format!("{path}{rest}"), &json!({}));
        assert!(code == 400 && refusal.to_string().contains("comes from a file"), "{refusal}");
    }
    assert!(
        api.call("PUT", "/connectors/rival/config", &rig.debezium(json!({})))
            .1
            .to_string()
            .contains("both have the `postgres.slot`")
    );
    rig.insert(3);
    rig.wait_for_records(3);
    api.order(&rig.name, "stop");
    api.wait_for_state(&rig.name, "STOPPED");

    // An offset can be moved on, and not back beyond the slot.
    rig.insert(4);
    let lsn = rig.pg.number("SELECT (pg_current_wal_lsn() - '0/0')::bigint");
    rig.insert(2);
    let set = |lsn: i64| {
        api.call(
            "PATCH",
            &format!("{path}/offsets"),
            &json!({ "offsets": [{ "partition": { "server": rig.name }, "offset": { "lsn": lsn } }] }),
        )
        .0
    };
    assert_eq!([set(1), set(i64::MAX), set(lsn)], [400, 400, 200]);
    api.order(&rig.name, "resume");
    assert_eq!(
        Vec::from_iter(rig.wait_for_records(5).iter().map(|record| record.header("id").unwrap())),
        ["1", "2", "3", "8", "9"]
    );
}

#[test]
fn a_config_from_the_api_reads_only_what_the_worker_allows() {
    let mut rig = Rig::new();
    rig.pg.secure(None, "host scram-sha-256");
    rig.pg.execute(&format!("CREATE ROLE guarded LOGIN SUPERUSER PASSWORD '{MARKER}'"));
    rig.variables.extend(["DB_PASSWORD", "PGPASSWORD", "OTHER"].map(|name| (name, MARKER.to_owned())));
    rig.write(".pgpass", format!("*:*:*:*:{MARKER}"));
    let (open, closed) = (rig.folder.join("open"), rig.write("closed", format!("password={MARKER}")));
    std::fs::create_dir(&open).unwrap();
    let inside = rig.write("open/login", format!("password={MARKER}"));
    std::os::unix::fs::symlink(&closed, open.join("link")).unwrap();
    let (worker, api) = rig.worker(&["--allow-env", "DB_*", "--allow-files", open.to_str().unwrap()]);
    let file = |path: &str| format!("${{file:{}:password}}", open.join(path).display());
    for (key, value, refusal) in [
        ("database.password", "${env:OTHER}".to_owned(), "allow_env"),
        ("database.password", file(&closed), "allow_files"),
        ("database.password", file("../closed"), "allow_files"),
        ("database.password", file("link"), "allow_files"),
        ("database.sslrootcert", closed.clone(), "allow_files"),
        ("database.password", "x' passfile='.pgpass".into(), "password"),
        ("database.password", String::new(), "password"),
        ("producer.override.bootstrap.servers", "127.0.0.1:1".into(), "another cluster"),
        ("database.password", "${env:DB_PASSWORD}".into(), ""),
        ("database.password", file(&inside), ""),
    ] {
        let config = rig.debezium(json!({ "database.user": "guarded", key: value }));
        let (code, reply) = api.call("PUT", &format!("/connectors/{}/config", rig.name), &config);
        assert!(
            (code < 300) == refusal.is_empty()
                && reply.to_string().contains(refusal)
                && !reply.to_string().contains(MARKER),
            "{value}: {code} {reply}"
        );
    }
    worker.wait_for_state("streaming");
    api.must("PUT", "/admin/loggers/root", &json!({ "level": "DEBUG" }));
    assert_eq!(api.must("GET", "/admin/loggers/", &Value::Null)["root"]["level"], "DEBUG");
}
