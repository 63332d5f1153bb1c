//! Tests each kit's inbox, sequence guard, parallel lanes and dead letters, on real servers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::{Value, json};

use crate::kits::for_each_kit;
use crate::rig::*;

for_each_kit!([rust Rust, python Python, python_async PythonAsync, java Java]:
    the_shared_inbox_cases_pass,
    no_delivery_order_causes_an_overdraft,
    an_unfilled_gap_is_waited_for_skipped_or_fatal_as_configured,
    another_versions_records_advance_the_guard_and_a_sandbox_starts_anywhere,
    lanes_keep_order_bound_what_is_in_flight_and_commit_only_what_is_done,
    an_outage_and_a_rebalance_lose_nothing_and_create_no_dead_letter,
    a_rebalance_waits_for_running_handlers_and_hands_over_the_rest
);

for_each_kit!([rust_example Rust, python_example Python, java_example Java]: the_example_runs);

mod with_spring {
    use super::*;
    for_each_kit!([rust Rust, python Python, python_async PythonAsync, java Java, spring Spring]:
        a_poison_record_blocks_only_its_entity_and_a_retry_restores_order
    );
}

mod without_a_processor {
    use super::*;
    for_each_kit!(the_inbox_works_without_a_processor);
    for_each_kit!([go_example Go, typescript_example TypeScript]: the_inbox_example_drops_duplicates);
}

/// The cases that all kits share. The cases of one group use the same processor options.
fn case_groups() -> Vec<Value> {
    let file: Value = serde_json::from_str(include_str!("../clients/vectors/inbox.json")).unwrap();
    file["groups"].as_array().unwrap().clone()
}

/// Sends each case's records, and compares which events were handled and parked with what the case expects. With
/// `is_alone`, the driver uses the inbox in its own poll loop, without a processor.
fn run_cases(kit: Kit, groups: &[Value], is_alone: bool) {
    let rig = Rig::for_consumers();
    for (group_number, group) in groups.iter().enumerate() {
        let mut bank = Bank::new(&rig, &format!("g{group_number}"), 2, group["options"].clone());
        bank.setup["is_alone"] = json!(is_alone);
        bank.setup["options"]["workers"] = json!(3);
        let cases = group["cases"].as_array().unwrap();
        // All cases share one database, so a case's key and ids start with a prefix of its own.
        let prefix_of = |case_number: usize| format!("{group_number}.{case_number}:");
        for (case_number, case) in cases.iter().enumerate() {
            let prefix = prefix_of(case_number);
            // Every second case has a key that is too long for a Postgres index.
            let key = prefix.clone() + &random_text(case_number % 2 * 4000);
            for record in case["records"].as_array().unwrap() {
                send_case_record(&bank, &prefix, &key, record.as_str().unwrap());
            }
        }
        let _driver = bank.start(kit);
        bank.wait_until_caught_up();
        for (case_number, case) in cases.iter().enumerate() {
            let prefix = prefix_of(case_number);
            let handled = format!(
                "SELECT coalesce(split_part(id, ':', 2), '-') FROM journal WHERE coalesce(id, account) ^@ '{prefix}' ORDER BY n"
            );
            let parked = format!(
                "SELECT state FROM outfall.parked WHERE encode(id, 'escape') ^@ '{prefix}' ORDER BY number"
            );
            let actual = [handled, parked].map(|sql| rig.pg.column(&sql).join(" "));
            let expected = ["handled", "parked"].map(|part| case[part].as_str().unwrap_or_default());
            assert_eq!(actual, expected, "{}", case["name"]);
        }
    }
}

/// Sends a record that is written as `ID SEQUENCE FLAGS...`. The field `about` in `inbox.json` explains the flags.
fn send_case_record(bank: &Bank, id_prefix: &str, key: &str, record: &str) {
    let words: Vec<_> = record.split(' ').collect();
    let flag = |name| words.iter().find_map(|word| word.strip_prefix(name));
    let id = if words[0] == "-" { "-".into() } else { format!("{id_prefix}{}", words[0]) };
    if flag("fails").is_some() {
        bank.rig.pg.execute(&format!("INSERT INTO poisons VALUES ('{id}')"));
    }
    let headers = [
        ("id", &*id),
        ("sequence", words[1]),
        ("replay-id", flag("replay=").unwrap_or("-")),
        ("commit-time", flag("committed=").unwrap_or("-")),
        ("routing-key", flag("tagged=").unwrap_or("-")),
    ];
    let key = if flag("keyless").is_some() { None } else { Some(key) };
    let value = if flag("swallows").is_some() { "swallow" } else { "{}" };
    let timestamp_ms = flag("at=").map_or(1, |text| text.parse().unwrap());
    bank.send(key, value, timestamp_ms, &headers);
}

/// Text that barely compresses.
fn random_text(length: usize) -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(length).collect()
}

fn the_shared_inbox_cases_pass(kit: Kit) {
    run_cases(kit, &case_groups(), false);
}

fn the_inbox_works_without_a_processor(kit: Kit) {
    let alone = Vec::from_iter(case_groups().into_iter().filter(|group| group["also_alone"] == true));
    assert_eq!(alone.len(), 2);
    run_cases(kit, &alone, true);
}

/// A deposit and two withdrawals are delivered as five records, in every possible order, each order on its own
/// account. Each round sends one record to every account, and the consumer is killed after each round.
fn no_delivery_order_causes_an_overdraft(kit: Kit) {
    let rig = Rig::for_consumers();
    let mut bank = Bank::new(&rig, "account", 3, json!({ "guard": true, "workers": 4 }));
    // A delivery order says which of the three events each of the five records carries. Count through all 3^5
    // of them in base 3, and keep the 150 that include every event.
    let orders = (0..243).map(|number| [1, 3, 9, 27, 81].map(|place| number / place % 3));
    let orders: Vec<_> = orders.filter(|order| (0..3).all(|event| order.contains(&event))).collect();
    let amounts = [1500, -900, -300];
    let handled_or_parked =
        || rig.pg.number("SELECT (SELECT count(*) FROM journal) + (SELECT count(*) FROM outfall.parked)");
    for round in 0..5 {
        for (account, order) in orders.iter().enumerate() {
            let event = order[round];
            bank.send_event(&format!("a{account}"), event + 1, amounts[event]);
        }
        // Only every second round uses the inbox, because the guard must be enough by itself.
        bank.setup["options"] = if round % 2 == 0 {
            json!({ "guard": true, "workers": 4 })
        } else {
            json!({ "guard": true, "inbox": true })
        };
        let before = handled_or_parked();
        let _driver = bank.start(kit);
        wait_for("part of the round to be processed", || handled_or_parked() > before + 10);
        if round == 4 {
            bank.wait_until_caught_up();
            wait_for("the parked events to be handled", || {
                rig.pg.number("SELECT count(*) FROM outfall.parked") == 0
            });
        }
    }
    let histories = "SELECT count(*) || ': ' || history FROM (SELECT array_agg(balance ORDER BY n)::text AS history FROM journal GROUP BY account) h GROUP BY history";
    assert_eq!(rig.pg.column(histories), ["150: {1500,600,300}"]);
}

fn a_poison_record_blocks_only_its_entity_and_a_retry_restores_order(kit: Kit) {
    let rig = Rig::for_consumers();
    let bank = Bank::new(
        &rig,
        "account",
        1,
        json!({ "inbox": true, "guard": true, "attempts": 3, "dead_letter_topic": "" }),
    );
    rig.pg.execute("INSERT INTO poisons VALUES ('ann-2'), ('big')");
    let payload = json!({ "cents": 1, "note": SECRET_MARKER }).to_string();
    bank.send_event("ann", 1, 1);
    bank.send(Some("ann"), &payload, 0, &[("id", "ann-2"), ("sequence", "2"), ("routing-key", "k7")]);
    bank.send_event("ann", 3, 1);
    bank.send_event("bob", 1, 1);
    let driver = bank.start(kit);
    bank.wait_until_caught_up();
    // After a restart, the dead letter must still block its entity.
    drop(driver);
    let _driver = bank.start(kit);
    bank.send_event("ann", 4, 1);
    bank.send_event("bob", 2, 1);
    bank.wait_until_caught_up();
    assert_eq!([bank.journal("ann"), bank.journal("bob")], ["ann-1", "bob-1 bob-2"]);

    let [dead_letter] = &rig.kafka.records(&bank.dead_letter_topic)[..] else {
        panic!("not one dead letter")
    };
    assert_eq!((dead_letter.key.as_deref(), dead_letter.text()), (Some(&b"ann"[..]), &*payload));
    let names = [
        "id",
        "routing-key",
        "dead-letter-topic",
        "dead-letter-partition",
        "dead-letter-offset",
        "dead-letter-attempts",
    ];
    assert_eq!(
        names.map(|name| dead_letter.header(name).unwrap()),
        ["ann-2", "k7", &bank.topic, "0", "1", "3"]
    );
    assert!(dead_letter.header("dead-letter-error").unwrap().contains("poisoned by"));
    // The stored cause quotes the payload, and so the secret marker, which the rig allows in no output.
    rig.pg.execute("UPDATE outfall.parked SET cause = 'poisoned' WHERE state = 'dead'");
    let listed = bank.inbox("list --json").succeeds().json();
    assert_eq!(
        json!([listed[0]["id"], listed[0]["state"], listed[0]["waiting"], listed[1]]),
        json!(["ann-2", "dead", 2, null])
    );

    // A retry fails again while the event is poisoned, and succeeds once it is not.
    bank.inbox("retry --key ann").succeeds().says(&["1 event"]);
    wait_for("the event to fail again", || rig.kafka.records(&bank.dead_letter_topic).len() == 2);
    rig.pg.execute("DELETE FROM poisons WHERE id = 'ann-2'");
    wait_for("the event to be a dead letter again", || bank.inbox("retry --id ann-2").status.success());
    bank.send_event("ann", 5, 1);
    bank.wait_for_journal("ann", "ann-1 ann-2 ann-3 ann-4 ann-5");
    assert_eq!(rig.pg.column("SELECT id || routing_key FROM journal WHERE routing_key <> ''"), ["ann-2k7"]);

    // A payload that is too large for the dead-letter topic is left out there, but is kept in Postgres.
    let large = json!({ "note": random_text(50_000) });
    bank.send(Some("bob"), &large.to_string(), 0, &[("id", "big"), ("sequence", "3")]);
    bank.send_event("bob", 4, 1);
    bank.wait_until_caught_up();
    let last = rig.kafka.records(&bank.dead_letter_topic).pop().unwrap();
    assert_eq!((last.header("dead-letter-value-omitted").as_deref(), last.value), (Some("true"), None));
    assert_eq!(bank.inbox("show --id big --json").succeeds().json()[0]["value"], large.to_string());
    bank.inbox("discard --all").exits(1).says(&["1 event", "--yes"]);
    bank.inbox("discard --all --yes").succeeds();
    bank.wait_for_journal("bob", "bob-1 bob-2 bob-4");
}

fn an_unfilled_gap_is_waited_for_skipped_or_fatal_as_configured(kit: Kit) {
    let rig = Rig::for_consumers();
    let [waiting, skipping, failing] = ["wait", "skip", "fail"].map(|on_gap| {
        let mut bank = Bank::new(&rig, on_gap, 1, json!({ "guard": true, "on_gap": on_gap }));
        bank.setup["gap_seconds"] = json!(1);
        bank.send_event("ann", 1, 1);
        bank.send_event("ann", 4, 1);
        bank
    });
    let [waiting_driver, skipping_driver, failing_driver] =
        [&waiting, &skipping, &failing].map(|bank| bank.start(kit));
    failing_driver.process.finish().exits(1).says(&["numbers 2 to 3", "outfall inbox list"]);
    wait_for("a warning", || waiting_driver.process.log().contains("numbers 2 to 3"));
    skipping.wait_for_journal("ann", "ann-1 ann-4");
    assert_eq!([waiting.journal("ann"), failing.journal("ann")], ["ann-1", "ann-1"]);
    waiting.inbox("list").succeeds().says(&["key=ann", "numbers 2 to 3"]);
    waiting.inbox("skip --key ann --yes").succeeds();
    waiting.wait_for_journal("ann", "ann-1 ann-4");

    // An event that arrives after its number was skipped is set aside, once, until an operator retries it.
    for sequence in [2, 2, 5] {
        skipping.send_event("ann", sequence, 1);
    }
    skipping.wait_for_journal("ann", "ann-1 ann-4 ann-5");
    skipping.inbox("list").succeeds().says(&["id=ann-2", "gone past its number"]);
    skipping.inbox("retry --all").succeeds().says(&["1 event"]);
    skipping.wait_for_journal("ann", "ann-1 ann-4 ann-5 ann-2");
    drop(skipping_driver);
}

fn another_versions_records_advance_the_guard_and_a_sandbox_starts_anywhere(kit: Kit) {
    let rig = Rig::for_consumers();
    let map = RouteMap::start(&rig, 1, 1, &[]);
    let [baseline, mut sandboxed] =
        [(); 2].map(|()| Bank::on(&rig, &rig.name, &map.topic, json!({ "inbox": true, "guard": true })));
    sandboxed.setup["name"] = json!("sandboxed");
    sandboxed.setup["config"] = json!({});
    let post = |sequence: &str, routing_key| {
        baseline.send(
            Some("ann"),
            "{}",
            0,
            &[("id", sequence), ("sequence", sequence), ("routing-key", routing_key)],
        )
    };
    post("1", "-");
    post("2", "-");
    baseline.flush();
    let sandbox_id = map.create("pr-1", "k7");
    let url = map.url();
    for (sequence, routing_key) in
        [("3", "k7"), ("6", "-"), ("7", "k7"), ("5", "k7"), ("4", "other"), ("3", "-")]
    {
        post(sequence, routing_key);
    }
    let _baseline = baseline.start_with(kit, &[("OUTFALL_ROUTES_URL", &url)]);
    let sandbox = sandboxed.start_with(kit, &[("OUTFALL_ROUTES_URL", &url), ("OUTFALL_SANDBOX", "pr-1")]);
    sandboxed.wait_for_journal("ann", "3 5 7");
    baseline.wait_until_caught_up();
    // The sandbox's record only borrowed the number 3, so the real event with that number is handled too.
    assert_eq!(baseline.journal("ann"), "1 2 4 6 3");
    map.sandbox("release pr-1").succeeds();
    sandbox.process.finish().succeeds();
    baseline.inbox(&format!("forget --sandbox {sandbox_id} --yes")).succeeds();
    assert_eq!(
        rig.pg.column("SELECT sandbox FROM outfall.inbox UNION SELECT sandbox FROM outfall.entities"),
        [""]
    );
}

/// Counts a consumer's heartbeats since its last fetch request. A consumer that is reading fetches at least as
/// often as it sends a heartbeat, even at the end of its partition. So a count of several means that it has paused.
fn count_heartbeats_since_fetch(proxy: &Proxy) -> Arc<AtomicUsize> {
    let heartbeats = Arc::new(AtomicUsize::new(0));
    let counter = heartbeats.clone();
    proxy.set_hook(move |api, _| {
        if api == Api::Request(Api::FETCH) {
            counter.store(0, SeqCst);
        } else if api == Api::Request(Api::HEARTBEAT) {
            counter.fetch_add(1, SeqCst);
        }
        Verdict::Pass
    });
    heartbeats
}

fn lanes_keep_order_bound_what_is_in_flight_and_commit_only_what_is_done(kit: Kit) {
    let rig = Rig::new();
    let proxy = Proxy::kafka(&rig.kafka.ports);
    let heartbeats_since_fetch = count_heartbeats_since_fetch(&proxy);
    let mut bank = Bank::new(&rig, "account", 1, json!({ "workers": 8, "max_in_flight": 20, "attempts": 2 }));
    bank.setup["database"] = Value::Null;
    bank.setup["nap_ms"] = json!(1);
    bank.brokers = proxy.addresses();
    let send = |key: &str, value| bank.send(Some(key), value, 0, &[]);
    for _ in 0..3 {
        send("first", "");
    }
    // The handler blocks on this record, at offset 3, until the file `unblock` exists.
    send("stuck", "block");
    for number in 0..200 {
        send(&format!("k{}", number % 10), "");
    }
    // With the blocked record, these reach `max_in_flight`, so the consumer reads nothing after them.
    for _ in 0..19 {
        send("stuck", "");
    }
    for number in 0..50 {
        send(&format!("k{}", number % 10), "");
    }
    let driver = bank.start(kit);
    let committed = || rig.kafka.committed_offset(&bank.service, &bank.topic, 0);
    wait_for("the other keys", || {
        driver.keys().len() >= 203 && committed().is_some_and(|offset| offset >= 3)
    });
    heartbeats_since_fetch.store(0, SeqCst);
    wait_for("the consumer to pause its partition", || heartbeats_since_fetch.load(SeqCst) >= 4);
    assert_eq!((driver.keys().len(), committed()), (203, Some(3)));
    rig.write_file("unblock", "");
    bank.wait_until_caught_up();
    let mut last_offsets = BTreeMap::new();
    for (_, offset, key) in Driver::read(&driver.output) {
        assert!(last_offsets.insert(key, offset) < Some(offset));
    }
    assert_eq!(driver.keys().len(), 273);
    // No record beyond the full window was handled before the blocked one.
    assert_eq!(Driver::read(&driver.output)[203], (0, 3, "stuck".to_owned()));

    // Without a dead-letter topic, a record that keeps failing stops the consumer, and is not committed.
    send("k1", "fail");
    send("k1", "");
    let output = driver.output.clone();
    let mut process = driver.process;
    wait_for("the consumer to give up", || process.has_exited());
    assert!(process.log().contains(&format!("given up on {} [0] @273", bank.topic)), "{}", process.log());
    assert_eq!((Driver::read(&output).len(), committed()), (273, Some(273)));
}

fn an_outage_and_a_rebalance_lose_nothing_and_create_no_dead_letter(kit: Kit) {
    let mut rig = Rig::for_consumers();
    let proxy = rig.proxy_postgres();
    let mut bank = Bank::new(
        &rig,
        "account",
        4,
        json!({ "inbox": true, "workers": 4, "attempts": 3, "dead_letter_topic": "" }),
    );
    bank.setup["database"] = json!(rig.file.url);
    // Two consumers run at once, so they cannot share the default static member id.
    bank.setup["config"] = json!({});
    let booked = || rig.pg.number("SELECT count(*) FROM journal");
    let mut sent = 0;
    let mut send = |count| {
        for number in sent..sent + count {
            bank.send_event(&format!("k{}", number % 20), number, 1);
        }
        sent += count;
    };
    send(300);
    let first = bank.start(kit);
    wait_for("the first effects", || booked() > 0);
    // The outage: the database turns read-only, as after a failover. This must not use up any attempts.
    rig.pg.execute("ALTER DATABASE postgres SET default_transaction_read_only = on");
    rig.pg.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()");
    send(20);
    wait_for("more refusals than there are attempts", || {
        rig.pg.log().matches("in a read-only transaction").count() > 100
    });
    rig.pg.execute("BEGIN READ WRITE; ALTER DATABASE postgres RESET default_transaction_read_only; COMMIT");
    proxy.reset();
    let second = bank.start(kit);
    wait_for("the second instance to have partitions", || {
        send(20);
        rig.kafka.member_count(&bank.service) == 2
    });
    send(100);
    bank.wait_until_caught_up();
    drop((first, second));
    // Each event adds one cent to one of 20 accounts, so in order, event N leaves the balance N / 20 + 1.
    let count_out_of_order = "SELECT count(*) FROM (SELECT split_part(id, '-', 2)::int / 20 + 1 <> balance AS is_wrong FROM journal) j WHERE is_wrong";
    assert_eq!((booked(), rig.pg.number(count_out_of_order)), (sent as i64, 0));
    assert_eq!(rig.kafka.records(&bank.dead_letter_topic), []);
}

fn a_rebalance_waits_for_running_handlers_and_hands_over_the_rest(kit: Kit) {
    let rig = Rig::new();
    // One key for each partition.
    let keys = [0, 1].map(|partition| {
        (0..).map(|n| format!("k{n}")).find(|key| java_partition(key.as_bytes(), 2) == partition).unwrap()
    });
    let cooperative = match kit {
        Kit::Java => "org.apache.kafka.clients.consumer.CooperativeStickyAssignor",
        _ => "cooperative-sticky",
    };
    for (name, config) in
        [("eager", json!({})), ("cooperative", json!({ "partition.assignment.strategy": cooperative }))]
    {
        let mut bank = Bank::new(&rig, name, 2, json!({ "workers": 4 }));
        bank.setup["database"] = Value::Null;
        bank.setup["nap_ms"] = json!(20);
        bank.setup["config"] = config;
        let mut sent = 0;
        let mut send = || {
            for key in &keys {
                bank.send(Some(key), "", 0, &[]);
            }
            sent += 2;
        };
        for _ in 0..50 {
            send();
        }
        let first = bank.start(kit);
        wait_for("the first consumer to handle a record", || !first.keys().is_empty());
        let second = bank.start(kit);
        wait_for("the second consumer to handle a record", || {
            for _ in 0..3 {
                send();
            }
            !second.keys().is_empty()
        });
        bank.wait_until_caught_up();
        let handled = [first, second].map(|driver| Driver::read(&driver.output)).concat();
        assert_eq!(std::collections::BTreeSet::from_iter(&handled).len(), sent, "{name}");
        // Under a cooperative rebalance, Kafka may refuse the last commit, so some records may be handled twice.
        assert!(name == "cooperative" || handled.len() == sent, "{} of {sent}", handled.len());
    }
}

fn the_inbox_example_drops_duplicates(kit: Kit) {
    let rig = Rig::for_consumers();
    rig.pg.execute("CREATE TABLE balances (account text PRIMARY KEY, cents bigint)");
    let bank = Bank::new(&rig, "account", 1, json!({}));
    for (sequence, cents) in [(1, 1500), (2, -900), (2, -900), (3, -299)] {
        bank.send_event("ann", sequence, cents);
    }
    let _example =
        Bridge::spawn(kit.example().args([&bank.brokers, &bank.service, &bank.topic, &rig.pg.url()]));
    wait_for("the balance", || rig.pg.column("SELECT cents FROM balances") == ["301"]);
}

fn the_example_runs(kit: Kit) {
    static TOPIC: std::sync::Once = std::sync::Once::new();
    let rig = Rig::for_consumers();
    TOPIC.call_once(|| rig.kafka.create_topic("balances.dead-letters", 1, &[]));
    rig.pg.execute("CREATE TABLE balances (account text PRIMARY KEY, cents bigint);
         CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'overdrawn'; END $$;
         CREATE TRIGGER refuse AFTER INSERT OR UPDATE ON balances FOR EACH ROW WHEN (NEW.cents < 0) EXECUTE FUNCTION refuse()");
    let bank = Bank::new(&rig, "account", 1, json!({}));
    // The events are out of order and one is repeated, so without the guard the account would be overdrawn.
    for (sequence, cents) in [(2, -900), (1, 1500), (2, -900), (3, -300)] {
        bank.send_event("ann", sequence, cents);
    }
    let url = match kit {
        Kit::Java => format!("jdbc:postgresql://127.0.0.1:{}/postgres?user=postgres", rig.pg.port),
        _ => rig.pg.url(),
    };
    let _example = Bridge::spawn(kit.example().args([&bank.brokers, &bank.service, &bank.topic, &url]));
    wait_for("the balance", || rig.pg.column("SELECT cents FROM balances") == ["300"]);
}
