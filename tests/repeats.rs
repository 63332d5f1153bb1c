//! Whether repeats have any effect, with a bridge that may only write and consumers that may only read.
//! `scripts/soak repeats` runs it at full size.

use std::time::Duration;

use serde_json::json;

use crate::rig::*;

const ACCOUNTS: usize = 500;

#[test]
fn balances_are_exact_through_kills_and_a_rewind_and_without_the_inbox_they_are_not() {
    let events: usize = std::env::var("SOAK_EVENTS").map_or(1500, |count| count.parse().unwrap());
    let (secure, rounds, mut random) =
        (Secure::shared(), (events / 5000).max(2), fastrand::Rng::with_seed(9));
    let mut rig = secure.rig();
    rig.variables.clear();
    rig.file.kafka = format!("{IN_POSTGRES}\n{}", rig.file.kafka);
    rig.file.url = rig.file.url.replace("postgres@", "bridge@");
    (rig.file.create_topics, rig.file.outbox) = (false, "backfill = false".into());
    rig.pg.execute(&format!("REVOKE ALL ON DATABASE postgres FROM PUBLIC; {BOOKS}"));
    rig.pg.execute(&rig.command("policy", &["--format", "postgres"]).succeeds().stdout);
    assert!(secure.apply_policy(&rig, &[]).iter().all(|acl| acl.operation() == "Write"));
    rig.kafka.create_topic(&rig.topic("account"), 3, &[]);
    rig.catch_up();

    let kits = [Kit::Rust, Kit::Python, Kit::Java];
    let consumers =
        kits.into_iter().flat_map(|kit| [true, false].map(|has_inbox| (kit, reader(&rig, kit, has_inbox))));
    let consumers: Vec<_> = consumers.collect();
    let start = || Vec::from_iter(consumers.iter().map(|(kit, bank)| bank.start(*kit)));
    let effects = |bank: &Bank<'_>| {
        rig.pg.number(&format!("SELECT count(*) FROM journal WHERE consumer = '{}'", bank.service))
    };
    for round in 0..rounds {
        rig.pg.execute(&format!(
            "DO $$ BEGIN FOR t IN 1..{} LOOP INSERT INTO outbox (aggregateid, payload) SELECT floor(random() * {ACCOUNTS}), \
             jsonb_build_object('cents', 1 + floor(random() * 1000)) FROM generate_series(1, 50); COMMIT; END LOOP; END $$",
            events / rounds / 50
        ));
        let (before, _drivers) = (Vec::from_iter(consumers.iter().map(|(_, bank)| effects(bank))), start());
        // At the worst moment, and at any.
        if round % 2 == 0 {
            rig.crash_at("before-commit");
        } else {
            let _bridge = rig.spawn();
            std::thread::sleep(Duration::from_millis(random.u64(50..400)));
        }
        rig.catch_up();
        for ((_, bank), before) in consumers.iter().zip(before) {
            wait_for("each consumer to be at work", || effects(bank) > before + (events / rounds / 2) as i64);
        }
    }
    let catch_up = || {
        let _drivers = start();
        for (_, bank) in &consumers {
            wait_within(Duration::from_secs(120 + events as u64 / 100), "a consumer to catch up", || {
                bank.has_committed_all()
            });
        }
    };
    catch_up();
    consumers.iter().for_each(|(_, bank)| bank.rewind());
    catch_up();

    let resent = rig.records().len() - events;
    println!(
        "{events} events; {resent} resent by the bridge; {rounds} kills of it and of each consumer; one rewind"
    );
    assert!(resent >= events / 10);
    for (_, bank) in &consumers {
        let wrong = rig.pg.number(&format!(
            "SELECT count(*) FROM (SELECT aggregateid AS account, sum((payload ->> 'cents')::bigint) AS due FROM outbox GROUP BY 1) o \
             FULL JOIN (SELECT * FROM books WHERE consumer = '{}') b USING (account) WHERE due IS DISTINCT FROM cents",
            bank.service
        ));
        println!("{}: {} effects, {wrong} balances wrong", bank.service, effects(bank));
        if bank.setup["options"]["inbox"] == true {
            assert_eq!((effects(bank), wrong), (events as i64, 0));
        } else {
            assert!(effects(bank) >= 2 * (events + resent) as i64 && wrong > 0);
        }
    }
}

/// A consumer with a login to each server, and the rights that `outfall policy` prints for it.
fn reader(rig: &Rig, kit: Kit, has_inbox: bool) -> Bank<'_> {
    let (secure, group) =
        (Secure::shared(), format!("{}-{kit:?}-{}", rig.name, if has_inbox { "inbox" } else { "plain" }));
    let options = if has_inbox { json!({ "inbox": true, "workers": 2 }) } else { json!({ "workers": 2 }) };
    let mut bank = Bank::on(rig, &group, &rig.topic("account"), options);
    assert!(secure.apply_policy(rig, &["--consumer", &group]).iter().all(|acl| acl.operation() == "Read"));
    rig.pg.execute(&rig.command("policy", &["--format", "postgres", "--consumer", &group]).succeeds().stdout);
    bank.log_in(secure);
    bank
}
