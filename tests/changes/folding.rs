//! Tables under `pgbench`, through snapshots, schema changes and kills. `scripts/soak tables` makes it larger.

use std::collections::HashMap;

use super::*;

const KILLS: usize = 20;
/// `version` counts a row's updates. The large notes lie out of line, so pgbench's updates leave them out.
const SETUP: &str = "
    ALTER TABLE pgbench_history ALTER mtime TYPE text, REPLICA IDENTITY FULL;
    INSERT INTO pgbench_history SELECT 0, 0, generate_series(1, 500), 0;
    ALTER TABLE pgbench_accounts DROP filler, ADD version int DEFAULT 0, ADD note text, ALTER note SET STORAGE EXTERNAL;
    UPDATE pgbench_accounts SET note = repeat(aid::text, 2000) WHERE aid % 1000 = 0;
    CREATE FUNCTION count_update() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.version = OLD.version + 1; RETURN NEW; END $$;
    CREATE TRIGGER count_update BEFORE UPDATE ON pgbench_accounts FOR EACH ROW EXECUTE FUNCTION count_update()";
/// Hot rows in every chunk, and rows that go, come and move.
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
    let pgbench = |words: &str| {
        let mut command = command(&format!("{}/pgbench", rig.pg.bin));
        Bridge::spawn(command.args(words.split(' ')).arg(format!("-s{scale}")).arg(rig.pg.url()))
    };
    pgbench("-iq").finish().succeeds();
    rig.pg.execute(SETUP);
    // In the suite, a debug build must keep up with it beside other tests.
    let rate = if scale == 1 { 60 } else { 200 * scale };
    let mut traffic =
        pgbench(&format!("-n -c4 -T3000 -R{rate} -b tpcb-like@3 -f {}", rig.write("script", SCRIPT)));
    rig.crash_at("after-final-checkpoint");
    let (mut random, mut inside_snapshot) = (fastrand::Rng::with_seed(12), 0);
    for kill in 0..KILLS {
        let step = ["after-chunk", "after-batch", "after-events", "after-commit", "after-confirm"][kill % 5];
        let count = 1 + usize::from(kill % 5 < 2) + random.usize(0..scale);
        let mut bridge = rig.spawn_with(&[("OUTFALL_CRASH_AT", &format!("{step}:{count}"))]);
        wait_for("a crash, or the end of the snapshots", || {
            bridge.has_exited() || bridge.is_in_state("streaming")
        });
        inside_snapshot += usize::from(!bridge.log().contains("streaming from"));
        drop(bridge);
        let updates = || rig.pg.number("SELECT sum(version) FROM pgbench_accounts WHERE aid % 1000 = 0");
        let before = updates();
        wait_for("more traffic", || updates() >= before + 10);
        if kill % 4 == 1 {
            rig.pg.execute(ALTERATIONS[kill / 4]);
        }
    }
    rig.catch_up();
    assert!(!traffic.has_exited() && inside_snapshot >= KILLS / 2, "{inside_snapshot} {}", traffic.log());
    drop(traffic);
    wait_for("pgbench to be gone", || {
        rig.pg.number("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'") == 0
    });
    rig.catch_up();
    let [accounts, ..] = ["accounts", "branches", "tellers", "history"]
        .map(|name| assert_folds_to_table(&rig, &format!("pgbench_{name}")));
    let (mut seen, mut updates) = (HashMap::<i64, (i64, u32)>::new(), 0);
    for envelope in accounts.iter().filter(|envelope| envelope["after"].is_object()) {
        let [id, version] = ["aid", "version"].map(|name| envelope["after"][name].as_i64().unwrap());
        let (is_update, is_read) = (envelope["op"] == "u", envelope["op"] == "r");
        let (last, reads) = seen.entry(id).or_insert((version - i64::from(is_update), 0));
        (*last, *reads, updates) =
            (*last + i64::from(is_update), *reads + u32::from(is_read), updates + u64::from(is_update));
        assert!(
            version == *last && *reads <= 1,
            "{id}: version {version}, where {last} was due, after {reads} reads"
        );
    }
    println!(
        "{} records of accounts, {updates} of them updates; {inside_snapshot} of {KILLS} kills during a snapshot",
        accounts.len()
    );
    assert!(updates > 500);
}
