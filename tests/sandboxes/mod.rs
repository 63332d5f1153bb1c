//! Sandboxes from creation to release, and the route map's API.

mod ci;

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::rig::*;

fn wait_for_no_sandbox(map: &RouteMap) {
    wait_for("the sandbox to be released", || map.sandbox("list").succeeds().stdout == "No sandboxes.\n");
    assert_eq!(map.sandbox_groups(), [""; 0]);
}

#[test]
fn a_sandbox_owns_the_records_after_its_creation_and_release_lists_the_unhandled_ones() {
    let rig = Rig::new();
    let map = RouteMap::start(&rig, 1, 2, &[]);
    let _bridge = rig.start();
    assert_eq!(map.snapshot()["sealed"], json!({ &map.topic: { "0": "0" } }));
    map.publish(0, Some("k7"));
    let id = map.create("pr-1", "k7");
    assert_eq!(map.create("pr-1", "k7"), id, "creating the same sandbox again only renews it");
    assert_eq!(rig.kafka.committed_offset(&format!("{}.{id}", rig.name), &map.topic, 0), Some(1));
    assert_eq!(
        map.snapshot()["claims"],
        json!([{ "key": "k7", "sandbox": id, "start": { &map.topic: { "0": "1" } }, "end": null }])
    );

    // These rows get offsets 1 to 3, and their commit marker gets offset 4. The sandbox never reads its record.
    rig.pg.execute(r#"INSERT INTO outbox (id, metadata) VALUES (41, '{"routing-key": "k7"}'), (42, NULL), (43, '{"routing-key": "k8"}')"#);
    rig.wait_for_records(4);
    map.sandbox("list").succeeds().says(&[&format!("pr-1 of {}: open until", rig.name), "keys     k7"]);
    map.sandbox("release pr-1 --drain 1s").exits(1).says(&[
        "abandoned 1 record,",
        "[0] @1  key=k7  id=41",
        "its group is deleted",
    ]);
    assert_eq!(map.sandbox("release pr-1 --json").exits(1).json()["abandoned_count"], 1);
    wait_for_no_sandbox(&map);

    let offset_after_release = map.publish(0, Some("k7"));
    let explain =
        |offset: i64| map.sandbox(&format!("explain --topic {} --partition 0 --offset {offset}", map.topic));
    for (offset, words) in [
        (0, "baseline: no claim on its key"),
        (1, &format!("{id}: its key is \"k7\"")),
        (2, "no routing key"),
        (3, "has claimed its key \"k8\""),
        (offset_after_release, "from offset 1 to before 5"),
    ] {
        explain(offset).succeeds().says(&[words]);
    }
    explain(4).exits(1).says(&["a transaction's marker"]);
    explain(99).exits(1).says(&["end before 6"]);

    // A released name can be used again. The baseline gets every record except the one that was abandoned.
    assert_ne!(map.create("pr-1", "k7"), id);
    map.consume(Kit::Rust, "", &[]).wait_for_keys(&["k7", "-", "k8", "k7"]);
}

#[test]
fn a_request_that_cannot_be_met_changes_nothing_and_says_why() {
    let rig = Rig::new();
    let map = RouteMap::start(&rig, 1, 1, &[]);
    let id = map.create("pr-1", "k7");
    let topic = &map.topic;
    for (arguments, exit, message) in [
        (
            format!("create pr-2 --topic {topic} --key k8 k7"),
            1,
            &*format!("is claimed by the sandbox \"{id}\""),
        ),
        (format!("create pr-1 --topic {topic} --key k8"), 1, "exists, with other keys"),
        (format!("create pr-2 --topic {topic}s --key k8"), 1, &format!("Did you mean \"{topic}\"?")),
        (format!("create pr/2 --topic {topic} --key k8"), 2, "is not a sandbox's name"),
        (format!("create pr-2 --topic {topic} --key é"), 2, "cannot be claimed"),
        (format!("create pr-2 --topic {topic} --key k8 --ttl 7d"), 2, "from 1s to 6d"),
        ("release pr-2".into(), 1, "has no sandbox \"pr-2\""),
        ("reset --yes".into(), 1, "has not been released"),
        ("list --routes routes:8084".into(), 2, "not a plain URL"),
    ] {
        map.sandbox(&arguments).exits(exit).says(&[message]);
    }
    assert_eq!(map.sandbox_groups(), [format!("{}.{id}", rig.name)]);

    // A service's name may hold characters that are special in SQL and in URLs.
    let odd_service = "it's $$ a/b%";
    Bridge::spawn(
        map.command(&format!("create pr-1 --topic {topic} --key k7")).env("OUTFALL_SERVICE", odd_service),
    )
    .finish()
    .succeeds();
    assert_eq!(map.sandbox("list --json").json()[0]["service"], odd_service);
    for (request, status) in [
        ("GET /v1/services/s/snapshot", 400),
        ("GET /v1/services/%00/snapshot?topic=t", 400),
        ("GET /v1/services/s/snapshot?topic=absent", 200),
        ("POST /v1/services/s/reset", 400),
    ] {
        let reply = map.with_first_replica(|replica| replica.send(&format!("{request} HTTP/1.0\r\n\r\n")));
        assert_eq!(reply.unwrap().0, status, "{request}");
    }
}

#[test]
fn one_of_several_concurrent_claims_on_a_key_wins_and_the_rest_leave_no_group() {
    let rig = Rig::new();
    let map = RouteMap::start(&rig, 1, 2, &[]);
    let create = |number: usize| {
        format!(
            "create pr-{number} --topic {} --key k7 --routes http://{}",
            map.topic,
            map.addresses[number % 2]
        )
    };
    let rivals: Vec<_> = (0..6).map(|number| Bridge::spawn(&mut map.command(&create(number)))).collect();
    assert_eq!(rivals.into_iter().map(Bridge::finish).filter(|rival| rival.status.success()).count(), 1);
    wait_for("the losers to be undone", || map.sandbox("list --json").json().as_array().unwrap().len() == 1);
    assert_eq!(map.sandbox_groups().len(), 1);
}

#[test]
fn a_sandbox_expires_and_its_consumer_leaves_and_a_group_that_comes_back_is_deleted() {
    let rig = Rig::new();
    let map = RouteMap::start(&rig, 1, 1, &[]);
    // This builds the driver, which must not use up the sandbox's five seconds.
    drop(Kit::Rust.command());
    let created =
        map.sandbox(&format!("create pr-1 --topic {} --key k7 --ttl 5s --json", map.topic)).succeeds().json();
    let consumer = map.consume(Kit::Rust, "pr-1", &[]);
    map.publish(0, Some("k7"));
    consumer.wait_for_keys(&["k7"]);
    map.kill();
    map.start_replicas();
    consumer.process.finish().succeeds();
    wait_for_no_sandbox(&map);

    // A consumer that does not use the route map recreates the deleted group.
    let group = created["group"].as_str().unwrap();
    let straggler = map.consume_as(Kit::Rust, [group, &map.topic, ""], &[("OUTFALL_ROUTES_URL", "")]);
    straggler.wait_for_keys(&["k7"]);
    drop(straggler);
    assert_eq!(map.sandbox_groups(), [group]);
    wait_for("the group to go again", || map.sandbox_groups().is_empty());
}

#[test]
fn the_sandbox_of_exec_ends_however_the_command_ends() {
    let rig = Rig::new();
    let map = RouteMap::start(&rig, 1, 1, &[]);
    let exec = |ttl: &str, command: &[&str]| {
        Bridge::spawn(
            map.command(&format!("exec pr-1 --topic {} --key k7 --ttl {ttl} --", map.topic)).args(command),
        )
    };

    // The command outlasts the TTL, so `exec` has to renew the sandbox. It passes on the command's exit status.
    let script = "/bin/sleep 5; echo $OUTFALL_SERVICE $OUTFALL_SANDBOX $OUTFALL_ROUTES_URL; exit 7";
    let finished = exec("2s", &["/bin/sh", "-c", script]).finish().exits(7);
    assert!(finished.stdout.starts_with(&format!("{} pr-1-", rig.name)));
    assert!(finished.stdout.ends_with(&format!("{}\n", map.url())));
    exec("1h", &["/absent"]).finish().exits(2).says(&["could not run \"/absent\""]);
    wait_for_no_sandbox(&map);

    // On SIGTERM, the consumer still handles the sandbox's record before the sandbox ends.
    let driver = Kit::Rust.command();
    let output = rig.folder.join("handled");
    let running = exec(
        "1h",
        &[
            driver.get_program().to_str().unwrap(),
            &rig.file.brokers,
            &rig.name,
            &map.topic,
            output.to_str().unwrap(),
        ],
    );
    running.wait_for_log("open until");
    map.publish(0, Some("k7"));
    running.terminate().succeeds().says(&["its group is deleted"]);
    assert_eq!(Driver::read(&output).len(), 1);

    // Someone else releases the sandbox while the command runs.
    let unfinished = exec("3s", &["/bin/sleep", "60"]);
    unfinished.wait_for_log("open until");
    map.sandbox("release pr-1").succeeds();
    unfinished.finish().exits(1).says(&["stopped before its end"]);

    // Dropping the process kills it with SIGKILL, so only the TTL can end this sandbox.
    exec("2s", &["/bin/sleep", "60"]).wait_for_log("open until");
    wait_for_no_sandbox(&map);
}

#[test]
fn a_recreated_topic_is_refused_until_the_service_is_reset() {
    let rig = Rig::new();
    let map = RouteMap::start(&rig, 1, 1, &[]);
    map.publish(0, Some("k7"));
    let before = map.snapshot();
    rig.kafka.delete_topic(&map.topic);
    rig.kafka.create_topic(&map.topic, 1, &[]);
    map.sandbox(&format!("create pr-1 --topic {} --key k7", map.topic))
        .exits(1)
        .says(&["ends before an offset that the route map has already seen", "outfall sandbox reset"]);
    map.sandbox("reset").exits(1).says(&["Add --yes"]);
    map.sandbox("reset --yes").succeeds();
    map.create("pr-1", "k7");
    assert_ne!(map.snapshot()["store"], before["store"]);
}

/// Gives the rig's Kafka user a permission such as `--operation Read --group shop.`, with the name as a prefix.
fn grant_by_prefix(rig: &Rig, permission: &str) {
    let words = format!("--allow-principal User:{} {permission} --resource-pattern-type prefixed", rig.name);
    SecureKafka::shared()
        .grant(&Acl { words: words.split(' ').map(str::to_owned).collect(), is_precaution: false });
}

#[test]
fn a_refused_sandbox_gets_no_group_when_the_permission_is_granted_later() {
    let rig = SecureKafka::shared().rig();
    let map = RouteMap::start(&rig, 1, 1, &["--logins", &rig.connector_path()]);
    grant_by_prefix(&rig, &format!("--operation Read --topic {}", map.topic));
    grant_by_prefix(&rig, &format!("--operation Describe --group {}", rig.name));
    let permission = format!("--operation Read --group {}.", rig.name);
    map.sandbox(&format!("create pr-1 --topic {} --key k7", map.topic)).exits(1).says(&[&permission]);
    grant_by_prefix(&rig, &permission);
    // The route map may not delete groups, so a group that was created late would stay. Ten more failed deletions
    // take longer than librdkafka waits before it looks for a group's coordinator again.
    let failed_deletions = || {
        let (_, metrics) = map.with_first_replica(|replica| replica.get("/metrics")).unwrap();
        let count = metrics.lines().find_map(|line| line.strip_prefix("outfall_routes_failed_chores_total "));
        count.unwrap().parse::<u64>().unwrap()
    };
    let before = failed_deletions();
    wait_for("more attempts to delete the group", || failed_deletions() >= before + 10);
    assert_eq!(map.sandbox_groups(), [""; 0]);
}

#[test]
fn the_route_map_requires_its_token_and_names_each_permission_that_it_lacks() {
    let mut rig = SecureKafka::shared().rig();
    rig.variables.push(("OUTFALL_API_TOKEN", format!("{SECRET_MARKER}-of-the-map")));
    rig.pg.execute(&Bridge::spawn(outfall().arg("sql")).finish().stdout);
    rig.pg.execute(
        "CREATE ROLE routes LOGIN; GRANT USAGE ON SCHEMA outfall TO routes; GRANT SELECT, INSERT, UPDATE ON outfall.services TO routes;
         GRANT SELECT, INSERT, UPDATE, DELETE ON outfall.abandoned TO routes",
    );
    rig.file.url = rig.file.url.replace("postgres@", "routes@");
    let map = RouteMap::start(&rig, 1, 1, &["--logins", &rig.connector_path()]);
    assert_eq!(map.with_first_replica(|replica| replica.get("/v1/sandboxes")).unwrap().0, 401);
    Bridge::spawn(map.command("list").env_remove("OUTFALL_API_TOKEN"))
        .finish()
        .exits(2)
        .says(&["OUTFALL_API_TOKEN"]);
    let grant = |permission: &str| grant_by_prefix(&rig, permission);
    for permission in [
        format!("--operation Read --topic {}", map.topic),
        format!("--operation Describe --group {}", rig.name),
        format!("--operation Read --group {}.", rig.name),
    ] {
        map.sandbox(&format!("create pr-1 --topic {} --key k7", map.topic)).exits(1).says(&[&permission]);
        grant(&permission);
    }
    map.create("pr-1", "k7");
    map.publish(0, Some("k7"));
    let release = Bridge::spawn(&mut map.command("release pr-1 --drain 0s"));
    let permission = format!("--operation Delete --group {}.", rig.name);
    map.with_first_replica(|replica| replica.wait_for_log(&permission));
    grant(&permission);
    release.finish().exits(1).says(&["abandoned 1 record,", "its group is deleted"]);
    wait_for_no_sandbox(&map);
}

/// What the mock of Signadot's route server replies, and how many requests have had this reply.
struct MockReply {
    status: u16,
    body: String,
    requests: usize,
}

/// Returns a Signadot rule that routes `key` to a sandbox of the deployment `billing`.
fn signadot_rule(namespace: &str, key: &str, sandbox: &str) -> Value {
    json!({
        "routingKey": key,
        "baseline": { "kind": "Deployment", "namespace": namespace, "name": "billing" },
        "destinationSandbox": { "name": sandbox },
    })
}

#[test]
fn signadots_rules_become_claims_and_a_bad_reply_changes_nothing() {
    let rig = Rig::new();
    let reply = Arc::new(Mutex::new(MockReply { status: 200, body: "{}".to_owned(), requests: 0 }));
    let shared = reply.clone();
    let url = aws::serve_http(move |request| {
        assert!(request.starts_with("GET /api/v1/workloads/routing-rules "));
        let mut reply = shared.lock().unwrap();
        reply.requests += 1;
        (reply.status, reply.body.clone())
    });
    let map = RouteMap::start(
        &rig,
        1,
        2,
        &["--signadot", &url, "--signadot-service", &format!("shop/billing={}", rig.name)],
    );
    // Sets the mock's reply. The third request for it shows that the mirror has finished two rounds with it.
    let answer = |status: u16, body: String| {
        *reply.lock().unwrap() = MockReply { status, body, requests: 0 };
        wait_for("the mirror to ask", || reply.lock().unwrap().requests >= 3);
    };
    // Serves a rule for each key and sandbox, and one for `k9` in another namespace, which must be ignored.
    let set_rules_and_publish = |pairs: &[(&str, &str)]| {
        let mut rules: Vec<_> = pairs.iter().map(|(key, name)| signadot_rule("shop", key, name)).collect();
        rules.push(signadot_rule("other", "k9", "pr-9"));
        answer(200, json!({ "routingRules": rules }).to_string());
        for key in ["k1", "k2", "k9"] {
            map.publish(0, Some(key));
        }
    };
    let baseline = map.consume(Kit::Python, "", &[]);
    wait_for("the baseline to name its topic", || {
        rig.pg.number("SELECT count(*) FROM outfall.services") == 1
    });
    let sandbox = map.consume(Kit::Rust, "", &[("SIGNADOT_SANDBOX_NAME", "pr-1")]);
    set_rules_and_publish(&[("k1", "pr-1")]);
    // After these bad replies, the sandbox must still own `k1`.
    for (status, body) in
        [(500, "{}"), (200, "<html>"), (200, r#"{"error": "busy"}"#), (200, r#"{"routingRules": [{}]}"#)]
    {
        answer(status, body.into());
    }
    map.publish(0, Some("k1"));
    set_rules_and_publish(&[("k2", "pr-1")]);
    set_rules_and_publish(&[]);
    sandbox.wait_for_keys(&["k1", "k1", "k2"]);
    baseline.wait_for_keys(&["k2", "k9", "k1", "k9", "k1", "k2", "k9"]);
    sandbox.process.finish().succeeds();
    wait_for_no_sandbox(&map);
}
