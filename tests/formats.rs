use crate::rig::*;
use serde_json::json;
#[test]
fn make() {
    let mut rig = Rig::for_consumers();
    (rig.file.table, rig.file.outbox) = ("outfall.outbox".into(), "topic = 'sample.{aggregatetype}'\non_error = 'dead-letter'\nbackfill = true\ncleanup = { keep = '7d' }".into());
    rig.file.kafka = IN_POSTGRES.into();
    rig.name = "sample".into();
    let emit = |key: &str, m: &str| {
        rig.pg.text(&format!("SELECT outfall.emit('account', '{key}', 'Moved', '{{\"cents\": 5}}', '{m}')"))
    };
    emit("old", "{}");
    rig.crash_at("after-final-checkpoint");
    rig.pg.execute("CREATE TABLE keep AS SELECT * FROM outfall.backfill");
    let bridge = rig.start();
    emit("ann", "[1]");
    emit("ann", "{\"routing-key\": \"k7\"}");
    let bad = emit("bob", "[2]");
    rig.catch_up();
    Bridge::spawn(rig.outfall().args(["dead-letters", "discard", &rig.path(), "--id", &bad, "--yes"]))
        .finish()
        .succeeds();
    wait_for("h", || rig.pg.number("SELECT count(*) FROM outfall.horizons") > 0);
    bridge.terminate();
    rig.command("replay", &["--key", "old", "--yes"]);
    rig.pg.execute("INSERT INTO outfall.backfill SELECT * FROM keep");
    let bank = Bank::new(&rig, "bank", 1, json!({ "inbox": true, "guard": true }));
    bank.post("cy", 1, 1);
    bank.post("cy", 3, 1);
    let _d = bank.start(Kit::Rust);
    bank.catches_up();
    let map = RouteMap::start(&rig, 1, 1, &[]);
    map.create("pr-1", "k7");
    map.create("pr-2", "k8");
    {
        let b = Bank::on(&rig, "x", &map.topic, json!({}));
        b.send(Some("z"), "{}", 1, &[("id", "9"), ("routing-key", "k7")]);
        b.flush()
    };
    map.sandbox("release pr-1 --drain 1s");
    let dump = run(command(&format!("{}/pg_dump", rig.pg.bin)).args([
        &rig.pg.url(),
        "-t",
        "outfall.*",
        "-O",
        "-x",
        "--column-inserts",
    ]));
    std::fs::write("/tmp/dump.sql", dump).unwrap();
}
