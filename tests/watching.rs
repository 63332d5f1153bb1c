//! Status, health, metrics, alerts and their runbooks.

use std::process::Stdio;

use crate::rig::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Runs Prometheus's `promtool` in the repository's root, and asserts that it succeeds.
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

fn read_from_repository(path: &str) -> String {
    std::fs::read_to_string(format!("{ROOT}/{path}")).unwrap()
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
    assert_eq!(running["state"], "streaming");
    assert_eq!(running["worker"]["events_published"], 7);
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
    assert_eq!(stopped["state"], "stopped");
    assert!(stopped["worker"].is_null());
    assert!(stopped["slot"]["lag_bytes"].as_u64() > Some(100_000));
    assert!(stopped["last_event_at"].is_string());
}

#[test]
fn status_still_shows_the_slot_when_kafka_is_unreachable() {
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
    assert!(bridge.metric("outfall_slot_safe_wal_bytes", "") > Some(1e9));
    assert!(bridge.metric("outfall_slot_retained_bytes", "").is_some());
    assert_eq!(bridge.metric("outfall_topic_events_total", &rig.topic("account")), Some(7.0));
    assert_eq!(bridge.metric("outfall_publish_delay_seconds_bucket", "le=\"60"), Some(7.0));
    assert!(bridge.metric("outfall_publish_delay_seconds_sum", "") > Some(0.0));
    assert_eq!(
        ["/health/live", "/health/ready", "/absent"].map(|path| bridge.get(path).unwrap().0),
        [200, 200, 404]
    );

    // A topic's name cannot hold a space, so this row stops the connector.
    rig.pg.execute("INSERT INTO outbox (aggregatetype) VALUES ('a b')");
    bridge.wait_for_state("failed");
    wait_for("the lag to grow", || bridge.metric("outfall_lag_seconds", "") > Some(1.0));
    assert_eq!(bridge.metric("outfall_connector_fault", "bad-event"), Some(1.0));
    assert_eq!(["/health/live", "/health/ready"].map(|path| bridge.get(path).unwrap().0), [200, 503]);
    rig.command("status", &["--listen", &bridge.listen]).exits(1).says(&[": failed", "id \"8\""]);

    // The metrics are well formed and documented, and include every one that an alert or a panel uses.
    let text = bridge.get("/metrics").unwrap().1;
    let path = rig.folder.join("metrics");
    std::fs::write(&path, &text).unwrap();
    promtool(&["check", "metrics"], std::fs::File::open(path).unwrap().into());
    let names: Vec<_> =
        text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()).collect();
    let manual = read_from_repository("docs/operations.md");
    for name in &names {
        assert!(manual.contains(&format!("`{name}`")), "the metric {name} is not in the manual");
    }
    let queries = read_from_repository("alerts/outfall.yml") + &read_from_repository("deploy/grafana.json");
    let words = queries.split(|c: char| c != '_' && !c.is_alphanumeric());
    for word in words.filter(|word| word.starts_with("outfall_")) {
        assert!(
            names.contains(&word.trim_end_matches("_bucket")),
            "an alert or a panel uses {word}, which is not served"
        );
    }
}

#[test]
fn a_listener_that_cannot_bind_says_so() {
    let rig = Rig::new();
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    rig.command("run", &["--listen", &taken.local_addr().unwrap().to_string()])
        .exits(2)
        .says(&["could not listen", "--listen"]);
}

#[test]
fn the_alert_rules_fire_when_they_should() {
    promtool(&["test", "rules", "alerts/outfall.test.yml"], Stdio::null());
}

#[test]
fn every_fault_code_and_every_alert_has_a_runbook() {
    let runbooks = read_from_repository("docs/runbooks.md");
    let alerts = read_from_repository("alerts/outfall.yml");
    let alerts: Vec<_> = alerts.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    assert!(!alerts.is_empty());
    for alert in &alerts {
        let link = format!("runbook_url: docs/runbooks.md#{}\n", alert.to_lowercase());
        assert!(read_from_repository("alerts/outfall.yml").contains(&link), "{alert} has no runbook_url");
    }
    for name in outfall_core::fault::Code::ALL.iter().map(|code| code.name()).chain(alerts) {
        assert!(runbooks.contains(&format!("\n### {name}\n")), "{name} has no runbook");
    }
}

#[test]
fn every_query_of_the_dashboard_is_valid() {
    let dashboard: serde_json::Value = serde_json::from_str(include_str!("../deploy/grafana.json")).unwrap();
    let queries =
        dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    // `promtool` checks rules, so each query becomes a rule. Only Grafana knows `$__rate_interval`.
    let rule = |query: &serde_json::Value| {
        let expression = query["expr"].as_str().unwrap().replace("$__rate_interval", "1m");
        serde_json::json!({ "alert": "panel", "expr": expression })
    };
    let rules = Vec::from_iter(queries.map(rule));
    let path = new_folder("rules").join("rules.json");
    assert!(!rules.is_empty());
    let rule_file = serde_json::json!({ "groups": [{ "name": "panels", "rules": rules }] });
    std::fs::write(&path, rule_file.to_string()).unwrap();
    promtool(&["check", "rules", "--lint=none", path.to_str().unwrap()], Stdio::null());
}
