//! Faults that end when a server is back. The worker needs no restart.

use super::*;

/// Starts a worker while the proxy leads nowhere, and leads the proxy to `port` once the worker has logged `code`.
#[track_caller]
fn start_during_outage(rig: &Rig, (proxy, port): (&Proxy, u16), code: &str) -> Bridge {
    proxy.retarget(free_port());
    let worker = rig.spawn();
    worker.wait_for_log(&format!("code=\"{code}\""));
    proxy.retarget(port);
    worker.wait_for_state("streaming");
    worker
}

#[test]
fn postgres_unavailable() {
    let mut rig = Rig::new().with_backlog();
    let proxy = rig.proxy_postgres();
    let _worker = start_during_outage(&rig, (&proxy, rig.pg.port), "postgres-unavailable");
    rig.wait_for_exactly_once();
}

#[test]
fn kafka_unavailable() {
    let mut rig = Rig::new().with_backlog();
    let proxy = rig.proxy_kafka();
    let _worker = start_during_outage(&rig, (&proxy, rig.kafka.ports[0]), "kafka-unavailable");
    rig.wait_for_exactly_once();
}

#[test]
fn registry_unavailable() {
    let mut rig = Rig::new();
    let port = Registry::shared().port;
    let proxy = Proxy::plain(port);
    rig.file.extra_sections = contract_at(&rig, &Registry::url_at(proxy.port()));
    let _worker = start_during_outage(&rig, (&proxy, port), "registry-unavailable");
    rig.pg.execute("INSERT INTO outbox DEFAULT VALUES");
    assert_eq!(rig.wait_for_records(1).len(), 1);
}

#[test]
fn oauth_unavailable() {
    let (rig, issuer) = crate::oauth::oauth_connector(None);
    let rig = rig.with_backlog();
    issuer.state().is_down = true;
    let worker = rig.spawn();
    worker.wait_for_log("code=\"oauth-unavailable\"");
    issuer.state().is_down = false;
    rig.wait_for_exactly_once();
}

#[test]
fn fenced() {
    let mut rig = Rig::new();
    let mut other = Rig::new();
    rig.file.kafka = format!("transactional_id = '{}'", rig.name);
    other.file.kafka.clone_from(&rig.file.kafka);
    let worker = rig.start();
    other.catch_up();
    rig.insert(3);
    worker.wait_for_log("code=\"fenced\"");
    worker.wait_for_log("no other connector has this `kafka.transactional_id`");
    other.file.kafka.clear();
    rig.wait_for_exactly_once();
    assert_recovered(&other);
}
