//! What a CI job relies on: a sandbox that did not handle its records alone, and all of them, fails the job.

use rdkafka::consumer::{BaseConsumer, Consumer};
use serde_json::json;

use super::wait_for_no_sandbox;
use crate::kits::for_each_kit;
use crate::rig::*;

for_each_kit!(a_claim_needs_a_gate_in_every_member_of_the_baseline);

mod with_a_processor {
    use super::*;
    for_each_kit!([rust Rust, python Python, python_async PythonAsync, java Java]:
        a_dead_letter_fails_the_release_until_it_is_retried
    );
}

fn wait_for_members(map: &RouteMap, group: &str, count: usize) {
    wait_for("the group's members", || map.rig.kafka.member_count(group) == count);
}

fn a_claim_needs_a_gate_in_every_member_of_the_baseline(kit: Kit) {
    let rig = Rig::new();
    let map = RouteMap::start(&rig, 1, 1, &[]);
    let create = format!("create pr-1 --topic {} --key k7", map.topic);
    let ungated = map.consume(kit, "", &[("OUTFALL_ROUTES_URL", "")]);
    wait_for_members(&map, &rig.name, 1);
    map.sandbox(&create).exits(1).says(&["1 member without a gate", "at 127.0.0.1", "OUTFALL_ROUTES_URL"]);
    assert_eq!(map.sandbox_groups(), [""; 0]);
    drop(ungated);
    wait_for_members(&map, &rig.name, 0);

    let _gated = map.consume(kit, "", &[]);
    wait_for_members(&map, &rig.name, 1);
    map.sandbox(&create).succeeds();

    // Here the service is not named after the group, and the baseline was not told so.
    let other_service = format!("{}-other", rig.name);
    map.sandbox(&format!("{create} --service {other_service}")).succeeds();
    let sandbox = map.consume(kit, "pr-1", &[("OUTFALL_SERVICE", &other_service)]);
    sandbox.process.finish().exits(1).says(&["without a gate", "OUTFALL_SERVICE"]);
}

#[test]
fn a_member_without_a_gate_that_joins_later_fails_the_release() {
    let rig = Rig::new();
    let map = RouteMap::start(&rig, 1, 1, &[]);
    map.create("pr-1", "k7");
    // The member uses Kafka 4's consumer protocol, whose groups need another kind of request.
    let mut config = rig.kafka.config();
    config.set("group.id", &rig.name).set("group.protocol", "consumer").set("client.id", "old-deploy");
    let member: BaseConsumer = config.create().unwrap();
    member.subscribe(&[&map.topic]).unwrap();
    wait_for("the member to join", || {
        member.poll(std::time::Duration::ZERO);
        member.assignment().unwrap().count() > 0
    });
    map.sandbox("release pr-1")
        .exits(1)
        .says(&["may have handled the sandbox's records too", "\"old-deploy\""]);
}

fn a_dead_letter_fails_the_release_until_it_is_retried(kit: Kit) {
    let rig = Rig::for_consumers();
    let map = RouteMap::start(&rig, 1, 1, &[]);
    let mut bank = Bank::on(
        &rig,
        &rig.name,
        &map.topic,
        json!({ "inbox": true, "attempts": 1, "dead_letter_topic": "" }),
    );
    bank.setup["config"] = json!({});
    rig.kafka.create_topic(&bank.dead_letter_topic, 1, &[]);
    let url = map.url();
    // Runs a sandbox until its handler has given up on the event `id`.
    let fail_in_sandbox = |name: &str, id: &str| {
        map.create(name, "k7");
        rig.pg.execute(&format!("INSERT INTO poisons VALUES ('{id}')"));
        bank.send(Some("ann"), "{}", 0, &[("id", id), ("routing-key", "k7")]);
        let driver = bank.start_with(kit, &[("OUTFALL_ROUTES_URL", &url), ("OUTFALL_SANDBOX", name)]);
        wait_for("the dead letter", || {
            rig.pg.number(&format!(
                "SELECT count(*) FROM outfall.parked WHERE outfall.header(headers, 'id') = '{id}'"
            )) == 1
        });
        driver
    };

    let _first = fail_in_sandbox("pr-13", "a");
    map.sandbox("release pr-13").exits(1).says(&["left 1 event unhandled", "outfall inbox list --service"]);
    bank.inbox("list --sandbox pr-13").succeeds().says(&["dead  ", "id=a"]);
    bank.inbox("list --sandbox pr-12").succeeds().says(&["no rows for the sandbox"]).never_says("pr-13");

    // The name now stands for the new sandbox.
    let _second = fail_in_sandbox("pr-13", "b");
    bank.inbox("list --sandbox pr-13").succeeds().says(&["id=b"]).never_says("id=a");
    rig.pg.execute("DELETE FROM poisons");
    bank.inbox("retry --all --sandbox pr-13").succeeds();
    bank.wait_for_journal("ann", "b");
    wait_for("the report", || map.sandbox("list --json").json()[0]["parked"]["count"] == 0);
    map.sandbox("release pr-13").succeeds();
}

/// A shell command that runs the Rust driver, which appends to the rig's file `handled`.
fn driver_script(map: &RouteMap) -> String {
    let program = Kit::Rust.command().get_program().to_str().unwrap().to_owned();
    let rig = map.rig;
    format!("{program} {} {} {} {}/handled", rig.file.brokers, rig.name, map.topic, rig.folder.display())
}

#[test]
fn exec_fails_if_its_consumer_dead_lettered_a_record() {
    let rig = Rig::for_consumers();
    let map = RouteMap::start(&rig, 1, 1, &[]);
    let bank = Bank::on(&rig, &rig.name, &map.topic, json!({ "attempts": 1, "dead_letter_topic": "" }));
    rig.kafka.create_topic(&bank.dead_letter_topic, 1, &[]);
    rig.pg.execute("INSERT INTO poisons VALUES ('a')");
    let mut setup = bank.setup.clone();
    setup["config"] = json!({});
    let mut exec =
        map.command(&format!("exec pr-1 --topic {} --key k7 -- {}", map.topic, driver_script(&map)));
    let running = Bridge::spawn(exec.env("DRIVER_BANK", setup.to_string()));
    running.wait_for_log("open until");
    bank.send(Some("ann"), "{}", 0, &[("id", "a"), ("routing-key", "k7")]);
    bank.flush();
    running.terminate().exits(1).says(&["left 1 event unhandled"]);
}

#[test]
fn the_test_starts_once_the_sandbox_is_reading_and_its_event_never_reaches_the_baseline() {
    let rig = Rig::new();
    let map = RouteMap::start(&rig, 3, 1, &[]);
    let _bridge = rig.start();
    let baseline = map.consume(Kit::Rust, "", &[]);
    // The consumer is slow to start, and the shell stays its parent. The test does not wait for its event.
    let started = rig.folder.join("started").display().to_string();
    let consumer = format!("/bin/sleep 2; : > {started}; {}; exit 9", driver_script(&map));
    let psql = format!("{}/psql", run(servers().arg("pg-bin")));
    let insert = r#"INSERT INTO outbox (metadata) VALUES ('\"$OUTFALL_ROUTING_KEY\"')"#;
    let test = format!("test -e {started} && {psql} -X {} -c \"{insert}\"", rig.pg.url());
    let mut command = map.command(&format!("test pr-1 --topic {} --key k7", map.topic));
    command.args(["--consumer", &consumer, "--", "/bin/sh", "-c", &test]);
    Bridge::spawn(&mut command).finish().succeeds().says(&["The sandbox is reading", "its group is deleted"]);
    assert_eq!(Driver::read(&rig.folder.join("handled")).len(), 1);
    rig.insert(1);
    baseline.wait_for_keys(&["-"]);
}

#[test]
fn a_test_that_fails_or_has_no_reading_sandbox_fails_and_leaves_no_sandbox() {
    let rig = Rig::new();
    let map = RouteMap::start(&rig, 1, 1, &[]);
    let start = |flags: &[&str], test: &str| {
        let mut command = map.command(&format!("test pr-1 --topic {} --key k7 --linger 0s", map.topic));
        Bridge::spawn(command.args(flags).args(["--", "/bin/sh", "-c", test]))
    };
    let driver = driver_script(&map);
    start(&["--consumer", &driver], "exit 7").finish().exits(7);
    start(&["--consumer", "exit 0"], "echo ran")
        .finish()
        .exits(1)
        .says(&["consumer exited"])
        .never_says("ran\n");
    start(&["--start-timeout", "1s"], "echo ran")
        .finish()
        .exits(1)
        .says(&["No consumer has joined"])
        .never_says("ran\n");

    // A cancelled job is not a passed test.
    let cancelled = start(&["--consumer", &driver], "exec /bin/sleep 600");
    cancelled.wait_for_log("The sandbox is reading");
    cancelled.terminate().exits(1).says(&["interrupted"]);

    // The sandbox of a job that was killed is replaced, so that its consumer cannot answer for the new one.
    map.create("pr-1", "k7");
    let orphan = map.consume(Kit::Rust, "pr-1", &[]);
    wait_for_members(&map, &map.sandbox_groups()[0], 1);
    start(&["--consumer", "/bin/sleep 3; exit 1"], "echo ran").finish().exits(1).never_says("ran\n");
    orphan.process.finish().succeeds();

    // A consumer without a gate could not report its dead letters.
    let ungated = format!(
        "OUTFALL_SANDBOX= OUTFALL_ROUTES_URL= {}",
        driver.replace(&format!(" {} ", rig.name), " $OUTFALL_SERVICE.$ID ")
    );
    start(&["--consumer", &format!("ID=$OUTFALL_SANDBOX; {ungated}")], "echo ran")
        .finish()
        .exits(1)
        .says(&["does not announce a gate"]);

    // A consumer that is deployed elsewhere finds the sandbox by its name.
    let _deployed = map.consume(Kit::Rust, "pr-1", &[]);
    start(&[], "exit 0").finish().succeeds();
    wait_for_no_sandbox(&map);
}
