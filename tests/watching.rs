//! Status, health, metrics, alerts and their runbooks.

use std::process::Stdio;

use crate::rig::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

#[track_caller]
fn promtool(arguments: &[&str], input: Stdio) {
    let output = servers().arg("promtool").args(arguments).current_dir(ROOT).stdin(input).output().unwrap();
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
}

#[test]
fn status_follows_a_connector_with_or_without_a_worker() {
    let rig = Rig::new();
    let status =
        |listen: &str| rig.command("status", &["--json", "--listen", listen]).succeeds().json()[0].clone();
    assert_eq!(status("off")["state"], "new");
    let bridge = rig.start();
    rig.insert(7);
    wait_for("the events", || bridge.published() == 7);
    let running = status(&bridge.listen);
    assert_eq!((&running["state"], &running["worker"]["events_published"]), (&"streaming".into(), &7.into()));
    rig.command("status", &["--listen", &bridge.listen]).succeeds().says(&[
        ": streaming",
        "held by PID",
        "retained WAL",
        "7 events published",
    ]);
    let listen = bridge.listen.clone();
    bridge.terminate();
    rig.wait_for_free_slot();
    rig.insert(1000);
    let stopped = status(&listen);
    assert_eq!((&stopped["state"], &stopped["worker"]), (&"stopped".into(), &serde_json::Value::Null));
    assert!(stopped["slot"]["lag_bytes"].as_u64() > Some(100_000) && stopped["last_event_at"].is_string());
}

#[test]
fn status_still_shows_the_slot_when_kafka_is_away() {
    let mut rig = Rig::new();
    rig.catch_up();
    rig.file.brokers = format!("127.0.0.1:{}", free_port());
    rig.command("status", &[]).exits(1).says(&[": unknown", "retained WAL", "kafka-unavailable"]);
}

#[test]
fn metrics_and_health_follow_a_connector_into_a_failure() {
    let mut rig = Rig::with(&["max_slot_wal_keep_size = 1GB"]);
    rig.file.postgres = format!("slot = '{}'", rig.slot());
    let bridge = rig.start();
    rig.insert(7);
    wait_for("the lag to be gone", || {
        bridge.published() == 7 && bridge.metric("outfall_lag_seconds", "") == Some(0.0)
    });
    assert!(
        bridge.metric("outfall_slot_safe_wal_bytes", "") > Some(1e9)
            && bridge.metric("outfall_slot_retained_bytes", "").is_some()
    );
    assert_eq!(
        ["/health/live", "/health/ready", "/absent"].map(|path| bridge.get(path).unwrap().0),
        [200, 200, 404]
    );
    rig.pg.execute("INSERT INTO outbox (aggregatetype) VALUES ('a b')");
    bridge.wait_for_state("failed");
    wait_for("the lag to grow", || bridge.metric("outfall_lag_seconds", "") > Some(1.0));
    assert_eq!(bridge.metric("outfall_connector_fault", "bad-event"), Some(1.0));
    assert_eq!(["/health/live", "/health/ready"].map(|path| bridge.get(path).unwrap().0), [200, 503]);
    rig.command("status", &["--listen", &bridge.listen]).exits(1).says(&[": failed", "id \"8\""]);

    let (text, path) = (bridge.get("/metrics").unwrap().1, rig.folder.join("metrics"));
    std::fs::write(&path, &text).unwrap();
    promtool(&["check", "metrics"], std::fs::File::open(path).unwrap().into());
    let read = |file: &str| std::fs::read_to_string(format!("{ROOT}/{file}")).unwrap();
    let names: Vec<_> =
        text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()).collect();
    assert!(
        names.iter().all(|name| read("docs/operations.md").contains(&format!("`{name}`"))),
        "a metric is not in the manual"
    );
    for word in (read("alerts/outfall.yml") + &read("deploy/grafana.json"))
        .split(|c: char| c != '_' && !c.is_alphanumeric())
        .filter(|word| word.starts_with("outfall_"))
    {
        assert!(names.contains(&word), "an alert or a panel uses {word}, which is not served");
    }
}

#[test]
fn a_listener_that_cannot_bind_says_so() {
    let (rig, taken) = (Rig::new(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    rig.command("run", &["--listen", &taken.local_addr().unwrap().to_string()])
        .exits(2)
        .says(&["could not listen", "--listen"]);
}

#[test]
fn the_alert_rules_fire_when_they_should() {
    promtool(&["test", "rules", "alerts/outfall.test.yml"], Stdio::null());
}

#[test]
fn every_stop_and_every_alert_has_a_runbook() {
    let [runbooks, alerts] = ["docs/runbooks.md", "alerts/outfall.yml"]
        .map(|file| std::fs::read_to_string(format!("{ROOT}/{file}")).unwrap());
    let alerts: Vec<_> = alerts.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    assert!(!alerts.is_empty());
    for name in outfall_core::fault::Code::ALL.iter().map(|code| code.name()).chain(alerts) {
        assert!(runbooks.contains(&format!("\n### {name}\n")), "{name} has no runbook");
    }
}

#[test]
fn every_query_of_the_dashboard_is_valid() {
    let dashboard: serde_json::Value = serde_json::from_str(include_str!("../deploy/grafana.json")).unwrap();
    let queries =
        dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rule = |query: &serde_json::Value| serde_json::json!({ "alert": "panel", "expr": query["expr"].as_str().unwrap().replace("$__rate_interval", "1m") });
    let (rules, path) = (Vec::from_iter(queries.map(rule)), new_folder("rules").join("rules.json"));
    assert!(!rules.is_empty());
    std::fs::write(
        &path,
        serde_json::json!({ "groups": [{ "name": "panels", "rules": rules }] }).to_string(),
    )
    .unwrap();
    promtool(&["check", "rules", "--lint=none", path.to_str().unwrap()], Stdio::null());
}
