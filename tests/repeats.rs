//! Repeated records have no effect on a consumer that uses the inbox. The connector may only write to Kafka, so it
//! delivers at least once, and the consumers may only read. `scripts/soak repeats` runs this at full size.

use std::time::Duration;

use serde_json::json;

use crate::rig::*;

const ACCOUNTS: usize = 500;

#[test]
fn balances_are_exact_through_kills_and_a_rewind_and_without_the_inbox_they_are_not() {
    let events: usize = std::env::var("SOAK_EVENTS").map_or(1500, |count| count.parse().unwrap());
    let rounds = (events / 5000).max(2);
    let events_per_round = events / rounds;
    let mut random = fastrand::Rng::with_seed(9);
    let rig = write_only_connector();

    let mut consumers = Vec::new();
    for kit in [Kit::Rust, Kit::Python, Kit::Java] {
        for has_inbox in [true, false] {
            consumers.push((kit, read_only_consumer(&rig, kit, has_inbox)));
        }
    }
    let start_consumers = || Vec::from_iter(consumers.iter().map(|(kit, bank)| bank.start(*kit)));
    for round in 0..rounds {
        insert_payments(&rig, events_per_round);
        let effects_before = Vec::from_iter(consumers.iter().map(|(_, bank)| effects(bank)));
        // The consumers are killed in the middle of their work, when this is dropped at the end of the round.
        let _drivers = start_consumers();
        // Even rounds kill the worker between its events and their checkpoint. Odd rounds kill it at a random time.
        if round % 2 == 0 {
            rig.crash_at("before-commit");
        } else {
            let _bridge = rig.spawn();
            std::thread::sleep(Duration::from_millis(random.u64(50..400)));
        }
        rig.catch_up();
        for ((_, bank), before) in consumers.iter().zip(effects_before) {
            wait_for("each consumer to be at work", || {
                effects(bank) > before + (events_per_round / 2) as i64
            });
        }
    }
    let consume_everything = || {
        let _drivers = start_consumers();
        for (_, bank) in &consumers {
            wait_within(Duration::from_secs(120 + events as u64 / 100), "a consumer to catch up", || {
                bank.has_committed_all()
            });
        }
    };
    consume_everything();
    for (_, bank) in &consumers {
        bank.rewind();
    }
    consume_everything();

    let resent = rig.records().len() - events;
    println!(
        "{events} events; {resent} resent by the bridge; {rounds} kills of it and of each consumer; one rewind"
    );
    assert!(resent >= events / 10);
    for (_, bank) in &consumers {
        let wrong = wrong_balances(bank);
        println!("{}: {} effects, {wrong} balances wrong", bank.service, effects(bank));
        if bank.setup["options"]["inbox"] == true {
            assert_eq!((effects(bank), wrong), (events as i64, 0));
        } else {
            // Without the inbox, each record takes effect before the rewind and again after it.
            assert!(effects(bank) >= 2 * (events + resent) as i64);
            assert!(wrong > 0);
        }
    }
}

/// Returns a connector that has run once, and whose only permission in Kafka is to write.
fn write_only_connector() -> Rig {
    let secure = SecureKafka::shared();
    let mut rig = secure.rig();
    rig.variables.clear();
    rig.file.kafka = format!("{CHECKPOINTS_IN_POSTGRES}\n{}", rig.file.kafka);
    rig.file.url = rig.file.url.replace("postgres@", "bridge@");
    rig.file.create_topics = false;
    rig.file.outbox = "backfill = false".into();
    rig.pg.execute(&format!("REVOKE ALL ON DATABASE postgres FROM PUBLIC; {BANK_SCHEMA}"));
    rig.pg.execute(&rig.command("policy", &["--format", "postgres"]).succeeds().stdout);
    assert!(secure.apply_policy(&rig, &[]).iter().all(|acl| acl.operation() == "Write"));
    rig.kafka.create_topic(&rig.topic("account"), 3, &[]);
    rig.catch_up();
    rig
}

/// Inserts `count` payments to random accounts, in transactions of 50.
fn insert_payments(rig: &Rig, count: usize) {
    rig.pg.execute(&format!(
        "DO $$ BEGIN FOR t IN 1..{} LOOP INSERT INTO outbox (aggregateid, payload) SELECT floor(random() * {ACCOUNTS}), \
         jsonb_build_object('cents', 1 + floor(random() * 1000)) FROM generate_series(1, 50); COMMIT; END LOOP; END $$",
        count / 50
    ));
}

/// Returns how many times the consumer has applied a payment.
fn effects(bank: &Bank<'_>) -> i64 {
    bank.rig.pg.number(&format!("SELECT count(*) FROM journal WHERE consumer = '{}'", bank.service))
}

/// Returns the number of accounts whose balance at this consumer is not the sum of their payments.
fn wrong_balances(bank: &Bank<'_>) -> i64 {
    bank.rig.pg.number(&format!(
        "SELECT count(*) FROM (SELECT aggregateid AS account, sum((payload ->> 'cents')::bigint) AS due FROM outbox GROUP BY 1) o \
         FULL JOIN (SELECT * FROM books WHERE consumer = '{}') b USING (account) WHERE due IS DISTINCT FROM cents",
        bank.service
    ))
}

/// Returns a consumer with its own logins, and only the permissions that `outfall policy` prints for it.
fn read_only_consumer(rig: &Rig, kit: Kit, has_inbox: bool) -> Bank<'_> {
    let secure = SecureKafka::shared();
    let group = format!("{}-{kit:?}-{}", rig.name, if has_inbox { "inbox" } else { "plain" });
    let options = if has_inbox { json!({ "inbox": true, "workers": 2 }) } else { json!({ "workers": 2 }) };
    let mut bank = Bank::on(rig, &group, &rig.topic("account"), options);
    assert!(secure.apply_policy(rig, &["--consumer", &group]).iter().all(|acl| acl.operation() == "Read"));
    rig.pg.execute(&rig.command("policy", &["--format", "postgres", "--consumer", &group]).succeeds().stdout);
    bank.log_in(secure);
    bank
}
