//! Applying a topic's records in order ("folding" them) must reproduce the table. `pgbench` writes to the tables
//! throughout their snapshots, schema changes and kills of the worker. `scripts/soak tables` runs this at full size.

use std::collections::HashMap;

use super::*;

const KILLS: usize = 20;
/// `version` counts a row's updates. The large notes are TOASTed, so the WAL of pgbench's updates does not have them.
const SETUP: &str = "
    ALTER TABLE pgbench_history ALTER mtime TYPE text, REPLICA IDENTITY FULL;
    INSERT INTO pgbench_history SELECT 0, 0, generate_series(1, 500), 0;
    ALTER TABLE pgbench_accounts DROP filler, ADD version int DEFAULT 0, ADD note text, ALTER note SET STORAGE EXTERNAL;
    UPDATE pgbench_accounts SET note = repeat(aid::text, 2000) WHERE aid % 1000 = 0;
    CREATE FUNCTION count_update() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.version = OLD.version + 1; RETURN NEW; END $$;
    CREATE TRIGGER count_update BEFORE UPDATE ON pgbench_accounts FOR EACH ROW EXECUTE FUNCTION count_update()";
/// A pgbench script. It often updates every 1000th row, so that snapshot chunks have rows that are changing. It also
/// deletes rows, changes primary keys and inserts rows.
const SCRIPT: &str = r"
    \set hot 1000 * random(1, 100 * :scale)
    \set any 1000 * random(0, 100 * :scale - 1) + random(1, 900)
    UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = :hot;
    DELETE FROM pgbench_accounts WHERE aid = :any;
    UPDATE pgbench_accounts SET aid = -aid WHERE aid = :any + 1;
    INSERT INTO pgbench_accounts (aid) VALUES (1000000000 + :any) ON CONFLICT DO NOTHING;";
const ALTERATIONS: [&str; 5] = [
    "ALTER TABLE pgbench_accounts ADD extra text",
    "ALTER TABLE pgbench_accounts ALTER abalance TYPE bigint",
    "TRUNCATE pgbench_history",
    "ALTER TABLE pgbench_accounts DROP bid",
    "ALTER TABLE pgbench_tellers DROP filler, ADD name text; UPDATE pgbench_tellers SET name = 'n' || tid",
];

#[test]
fn folding_the_topics_gives_the_tables_and_no_change_comes_twice() {
    let scale = std::env::var("SOAK_SCALE").map_or(1, |scale| scale.parse::<usize>().unwrap());
    let rig = capturing("SELECT", "[[table]]\ntables = 'public[.]pgbench_.*'\nbackfill = true");
    let pgbench = |arguments: &str| {
        let mut command = command(&format!("{}/pgbench", rig.pg.bin));
        Bridge::spawn(command.args(arguments.split(' ')).arg(format!("-s{scale}")).arg(rig.pg.url()))
    };
    pgbench("-iq").finish().succeeds();
    rig.pg.execute(SETUP);
    // At scale 1 the rate is low, because a debug build has to keep up with it while other tests run.
    let rate = if scale == 1 { 60 } else { 200 * scale };
    let mut traffic =
        pgbench(&format!("-n -c4 -T3000 -R{rate} -b tpcb-like@3 -f {}", rig.write_file("script", SCRIPT)));
    rig.crash_at("after-final-checkpoint");
    let mut random = fastrand::Rng::with_seed(12);
    let mut kills_in_snapshot = 0;
    for kill in 0..KILLS {
        let step = ["after-chunk", "after-batch", "after-events", "after-commit", "after-confirm"][kill % 5];
        let count = 1 + usize::from(kill % 5 < 2) + random.usize(0..scale);
        let mut bridge = rig.spawn_with(&[("OUTFALL_CRASH_AT", &format!("{step}:{count}"))]);
        wait_for("a crash, or the end of the snapshots", || {
            bridge.has_exited() || bridge.is_in_state("streaming")
        });
        kills_in_snapshot += usize::from(!bridge.log().contains("streaming from"));
        drop(bridge);
        let updates = || rig.pg.number("SELECT sum(version) FROM pgbench_accounts WHERE aid % 1000 = 0");
        let before = updates();
        wait_for("more traffic", || updates() >= before + 10);
        if kill % 4 == 1 {
            rig.pg.execute(ALTERATIONS[kill / 4]);
        }
    }
    rig.catch_up();
    assert!(!traffic.has_exited(), "{}", traffic.log());
    assert!(kills_in_snapshot >= KILLS / 2, "{kills_in_snapshot} {}", traffic.log());
    drop(traffic);
    wait_for("pgbench to be gone", || {
        rig.pg.number("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'") == 0
    });
    rig.catch_up();
    let [accounts, ..] = ["accounts", "branches", "tellers", "history"]
        .map(|name| assert_folds_to_table(&rig, &format!("pgbench_{name}")));
    let updates = assert_each_version_arrives_once(&accounts);
    println!(
        "{} records of accounts, {updates} of them updates; {kills_in_snapshot} of {KILLS} kills during a snapshot",
        accounts.len()
    );
    assert!(updates > 500);
}

/// Asserts that each update raises its account's `version` by exactly one, and that the snapshot publishes no
/// account twice. Returns the number of updates.
fn assert_each_version_arrives_once(envelopes: &[Value]) -> u64 {
    // For each account: its latest version, and how many snapshot records it has had.
    let mut seen = HashMap::<i64, (i64, u32)>::new();
    let mut updates = 0;
    for envelope in envelopes.iter().filter(|envelope| envelope["after"].is_object()) {
        let id = envelope["after"]["aid"].as_i64().unwrap();
        let version = envelope["after"]["version"].as_i64().unwrap();
        let is_update = envelope["op"] == "u";
        let version_before = version - i64::from(is_update);
        let (last, reads) = seen.entry(id).or_insert((version_before, 0));
        if is_update {
            *last += 1;
            updates += 1;
        }
        if envelope["op"] == "r" {
            *reads += 1;
        }
        assert!(
            version == *last && *reads <= 1,
            "{id}: version {version}, where {last} was due, after {reads} reads"
        );
    }
    updates
}
