//! Each mode runs with exactly the rights that `outfall policy` prints, and says which one it lacks.

use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::producer::{BaseProducer, Producer};

use crate::rig::*;

const EVERYTHING: &str = "backfill = true\non_error = 'dead-letter'\ncleanup = { keep = '0s' }";

/// One right of a printed SQL policy.
#[derive(Debug)]
struct Grant {
    give: String,
    take: String,
    /// What a message about it must hold.
    words: [String; 2],
    is_precaution: bool,
}

fn grants(sql: &str) -> Vec<Grant> {
    let mut grants = Vec::new();
    for part in sql.split("\n\n") {
        let mut add = |give, take, words: [&str; 2]| {
            grants.push(Grant {
                give,
                take,
                words: words.map(str::to_owned),
                is_precaution: part.starts_with("-- Precaution"),
            })
        };
        for line in part.lines() {
            if let Some(attribute) = line.trim().strip_prefix("ALTER ROLE bridge ") {
                add(
                    line.to_owned(),
                    format!("ALTER ROLE bridge NO{attribute}"),
                    ["ALTER ROLE bridge", attribute],
                );
            } else if let Some(grant) =
                line.trim().strip_prefix("GRANT ").filter(|grant| grant.contains(" ON "))
            {
                let (privileges, object) =
                    grant.strip_suffix(" TO bridge;").unwrap().split_once(" ON ").unwrap();
                for privilege in privileges.split(", ") {
                    let right = format!("{privilege} ON {object}");
                    add(
                        format!("GRANT {right} TO bridge"),
                        format!("REVOKE {right} FROM bridge"),
                        ["GRANT", &right],
                    );
                }
            }
        }
    }
    grants
}

/// A connector with the rights of its policies and no others, not even those that Postgres gives to all.
fn least(kafka: &str, outbox: &str, create_topics: bool, flags: &[&str]) -> (Rig, Vec<Acl>, Vec<Grant>) {
    let mut rig = Secure::shared().rig();
    (rig.file.outbox, rig.file.create_topics) = (outbox.into(), create_topics);
    rig.file.kafka = format!("{kafka}\n{}", rig.file.kafka);
    rig.file.url = rig.file.url.replace("postgres@", &format!("bridge:{MARKER}@"));
    rig.pg.execute("REVOKE ALL ON DATABASE postgres FROM PUBLIC; REVOKE ALL ON SCHEMA public FROM PUBLIC");
    let sql = rig.command("policy", &[&["--format", "postgres"], flags].concat()).succeeds().stdout;
    rig.pg.execute(&sql);
    rig.pg.execute(&sql);
    let acls = Secure::shared().apply_policy(&rig, flags);
    (rig, acls, grants(&sql))
}

/// As before the first start.
fn reset(rig: &Rig) {
    wait_for("the connector's sessions to end", || {
        rig.pg.number("SELECT count(*) FROM pg_stat_activity WHERE usename = 'bridge'") == 0
    });
    rig.pg.execute(
        "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots; TRUNCATE outbox, ledger",
    );
    for table in rig.pg.column("SELECT tablename FROM pg_tables WHERE schemaname = 'outfall'") {
        rig.pg.execute(&format!("TRUNCATE outfall.{table}"));
    }
    for topic in [rig.checkpoint_topic(), rig.topic("account")]
        .iter()
        .filter(|topic| rig.kafka.partition_count(topic) > 0)
    {
        rig.kafka.delete_topic(topic);
    }
    if !rig.file.create_topics {
        rig.kafka.create_topic(&rig.topic("account"), 3, &[]);
    }
    if rig.file.outbox.contains("backfill = true") {
        rig.insert(3);
    }
}

#[track_caller]
fn works(rig: &Rig) {
    reset(rig);
    rig.command("check", &[]).succeeds();
    let bridge = rig.start();
    rig.insert(5);
    rig.wait_for_exactly_once();
    if rig.file.outbox.contains("cleanup") {
        wait_for("the outbox to be cleaned", || rig.pg.number("SELECT count(*) FROM outbox") == 0);
    }
    bridge.terminate().succeeds().never_says("-denied");
    rig.insert(5);
    rig.catch_up();
    rig.assert_exactly_once();
    rig.command("check", &[]).succeeds();
    rig.command("status", &[]).succeeds().says(&["stopped", "checkpoint"]);
}

/// Both `check` and a run say all of `words`, and the run has no other fault first.
#[track_caller]
fn is_denied(rig: &Rig, words: &[String]) {
    let words: Vec<_> = words.iter().map(|word| &**word).collect();
    reset(rig);
    let before = rig.command("check", &[]).never_says("does not exist");
    assert_eq!((rig.slot_count(), rig.kafka.partition_count(&rig.checkpoint_topic())), (0, 0));
    let (bridge, mut has_inserted) = (rig.spawn(), false);
    wait_for(&format!("the log to say {words:?}"), || {
        if !has_inserted && bridge.is_in_state("streaming") {
            rig.insert(1);
            has_inserted = true;
        }
        let log = bridge.log().replace("\\\"", "\"");
        assert!(!log.contains("-unavailable"), "{words:?}");
        log.lines().any(|line| words.iter().all(|word| line.contains(word)))
    });
    bridge.get("/status");
    drop(bridge);
    // Kafka tells what may be done with a topic only once it exists.
    if before.status.success() {
        before.says(&[&format!("{:?} cannot be probed", rig.checkpoint_topic())]);
        assert!(words[0].ends_with(&rig.checkpoint_topic()), "{words:?}");
        rig.command("check", &[]).exits(1).says(&words);
    } else {
        before.exits(1).says(&words);
    }
}

fn words_for(acl: &Acl) -> Vec<String> {
    let (kind, name) = acl.resource();
    let action = match (kind, acl.operation()) {
        ("topic", "Write") => "WriteData",
        ("topic", "Read") => "ReadData",
        ("topic", "Create") => "CreateTopic",
        ("transactional-id", "Write") => "AlterTransactionalId",
        ("group", "Describe") => "DescribeGroup",
        other => panic!("{other:?}"),
    };
    vec![
        format!("--operation {} --{kind} {name}", acl.operation()),
        format!("kafka-cluster:{action}"),
        format!("{kind}/NAME/UUID/{name}"),
    ]
}

/// Returns the operations and kinds of resource that were needed.
fn needs_each_right(kafka: &str, outbox: &str, create_topics: bool) -> Vec<String> {
    let (secure, (rig, mut acls, mut grants)) = (Secure::shared(), least(kafka, outbox, create_topics, &[]));
    works(&rig);
    acls.extract_if(.., |acl| acl.is_precaution).for_each(|acl| secure.revoke(&acl));
    grants.extract_if(.., |grant| grant.is_precaution).for_each(|grant| rig.pg.execute(&grant.take));
    for acl in &acls {
        secure.revoke(acl);
        is_denied(&rig, &words_for(acl));
        secure.grant(acl);
    }
    assert!(grants.len() >= 3, "{grants:?}");
    for grant in &grants {
        rig.pg.execute(&grant.take);
        is_denied(&rig, &grant.words);
        rig.pg.execute(&grant.give);
    }
    works(&rig);
    acls.iter().map(|acl| format!("{} {}", acl.operation(), acl.resource().0)).collect()
}

#[test]
fn exactly_once_needs_each_right_of_its_policy() {
    let needed = needs_each_right("", "", true);
    assert_eq!(
        needed,
        [
            "Write topic",
            "Create topic",
            "Write transactional-id",
            "Write topic",
            "Read topic",
            "Create topic"
        ]
    );
}

#[test]
fn at_least_once_needs_each_right_of_its_policy_and_no_transactional_id() {
    let needed = needs_each_right(AT_LEAST_ONCE, "backfill = true", false);
    assert_eq!(needed, ["Write topic", "Write topic", "Read topic", "Create topic"]);
}

#[test]
fn a_write_only_publisher_needs_one_right_in_kafka() {
    assert_eq!(needs_each_right(IN_POSTGRES, "backfill = false", false), ["Write topic"]);
}

#[test]
fn backfill_dead_letters_and_cleanup_need_each_right_of_their_policy() {
    needs_each_right("", EVERYTHING, false);
}

#[test]
fn the_operators_policy_serves_every_command_and_the_connectors_does_not() {
    let (rig, ..) = least("", "backfill = false\non_error = 'dead-letter'", true, &[]);
    let bridge = rig.start();
    rig.insert(5);
    rig.pg.execute(
        "INSERT INTO outbox (aggregatetype, aggregateid) VALUES ('no good', 'a'), ('nor this', 'b')",
    );
    rig.wait_for_records(5);
    wait_for("two dead letters", || rig.pg.number("SELECT count(*) FROM outfall.dead_letters") == 2);
    let (path, topic) = (rig.path(), rig.topic("account"));
    rig.kafka.grow_topic(&topic, 4);
    let read = format!("--operation Read --topic {topic}");
    let commands: [(&[&str], &str); 6] = [
        (&["tail", &path, "--from-beginning", "--until-end"], &read),
        (&["verify", &path, "--where", "id <= 5"], &read),
        (
            &["dead-letters", "retry", &path, "--key", "a", "--set", "aggregatetype=account"],
            "GRANT INSERT ON outfall.",
        ),
        (&["dead-letters", "discard", &path, "--key", "b", "--yes"], "GRANT INSERT ON outfall."),
        (&["replay", &path, "--key", "k1", "--yes"], "GRANT "),
        (
            &["repartition", &path, "--topic", &topic, "--yes", "--timeout", "5s"],
            "--operation Describe --group '*'",
        ),
    ];
    let run = |words: &[&str]| Bridge::spawn(rig.outfall().args(words)).finish();
    for (words, lacking) in commands {
        run(words).exits(1).says(&["-denied]", lacking]).never_says("<file>");
    }
    rig.pg.execute(&rig.command("policy", &["--format", "postgres", "--operator"]).succeeds().stdout);
    Secure::shared().apply_policy(&rig, &["--operator"]);
    for (words, _) in commands {
        run(words).succeeds();
    }
    bridge.terminate().succeeds();
    rig.drop_slot();
    rig.recover("--accept-gap");
    rig.catch_up();
    rig.drop_slot();
    rig.pg.execute("DELETE FROM outbox");
    rig.insert(2);
    rig.recover("--from-table");
    rig.catch_up();
    assert_eq!(rig.records().len(), 9);
    rig.command("drop", &["--yes"]).succeeds();
    assert_eq!(rig.slot_count(), 0);
}

#[test]
fn a_consumer_can_read_in_its_own_group_and_do_nothing_else() {
    let (secure, (rig, ..)) = (Secure::shared(), least("", "", true, &[]));
    rig.catch_up();
    rig.insert(1);
    rig.catch_up();
    let (group, topic) = (format!("{}-reader", rig.name), rig.topic("account"));
    let acls = secure.apply_policy(&rig, &["--consumer", &group]);
    secure.set_secret(&group, "password");
    let mut config = rdkafka::ClientConfig::new();
    config
        .set("bootstrap.servers", &secure.plain)
        .set("security.protocol", "sasl_plaintext")
        .set("sasl.mechanism", "PLAIN");
    config.set("sasl.username", &group).set("sasl.password", "password");
    let read = |group: &str, topic: &str| {
        let mut config = config.clone();
        config.set("group.id", group).set("auto.offset.reset", "earliest").set("enable.auto.commit", "false");
        let (consumer, mut outcome): (BaseConsumer, _) = (config.create().unwrap(), None);
        consumer.subscribe(&[topic]).unwrap();
        wait_for("a record or an error", || {
            outcome = consumer
                .poll(Duration::from_millis(50))
                .map(|message| consumer.commit_message(&message?, CommitMode::Sync));
            outcome.is_some()
        });
        format!("{:?}", outcome.unwrap())
    };
    assert_eq!(acls.len(), 2);
    for (acl, error) in acls.iter().zip(["TopicAuthorizationFailed", "GroupAuthorizationFailed"]) {
        secure.revoke(acl);
        assert!(read(&group, &topic).contains(error));
        secure.grant(acl);
    }
    assert_eq!(read(&group, &topic), "Ok(())");
    assert!(read("another", &topic).contains("GroupAuthorizationFailed"));
    assert!(read(&group, &rig.checkpoint_topic()).contains("TopicAuthorizationFailed"));
    let producer: BaseProducer = config.create().unwrap();
    producer.send(rdkafka::producer::BaseRecord::<str, str>::to(&topic).payload("x")).unwrap();
    producer.flush(Duration::from_secs(30)).unwrap();
    assert_eq!(rig.records().len(), 1);
}

#[test]
fn a_right_that_is_taken_from_a_running_connector_is_named_and_nothing_is_lost() {
    for delivery in ["", AT_LEAST_ONCE] {
        let (secure, (rig, acls, _)) = (Secure::shared(), least(delivery, "", true, &[]));
        for acl in acls.iter().filter(|acl| acl.operation() == "Write") {
            let bridge = rig.start();
            rig.insert(2);
            rig.catch_up();
            secure.revoke(acl);
            rig.insert(2);
            bridge.wait_for_state("failed");
            let (_, status) = bridge.get("/status").unwrap();
            assert!(words_for(acl).iter().all(|word| status.contains(word)), "{acl:?}: {status}");
            assert!(!bridge.log().contains("-unavailable"));
            secure.grant(acl);
        }
        rig.catch_up();
        let ids: std::collections::BTreeSet<_> =
            rig.records().iter().map(|record| record.header("id")).collect();
        assert_eq!(ids.len() as i64, rig.pg.number("SELECT count(*) FROM outbox"));
        if delivery.is_empty() {
            rig.assert_exactly_once();
        }
    }
}

#[test]
fn check_does_not_disturb_a_running_connector() {
    let (rig, ..) = least("", "", true, &[]);
    let bridge = rig.start();
    for _ in 0..3 {
        rig.insert(3);
        rig.command("check", &[]).succeeds();
        rig.command("status", &["--effective-config"]).succeeds();
    }
    rig.wait_for_exactly_once();
    bridge.terminate().succeeds().never_says("fenced");
}

#[test]
fn topics_that_may_not_be_seen_are_not_taken_for_empty_ones() {
    let (secure, (rig, acls, _)) = (Secure::shared(), least("", "", true, &["--operator"]));
    rig.catch_up();
    rig.pg.execute("INSERT INTO outbox (aggregatetype) VALUES ('account'), ('card')");
    rig.catch_up();
    assert_eq!(rig.kafka.topic_config(&rig.checkpoint_topic(), "cleanup.policy"), "compact");
    acls.iter().filter(|acl| acl.resource() == ("topic", &rig.topic(""))).for_each(|acl| secure.revoke(acl));
    let read = format!("--operation Read --topic {}", rig.topic(""));
    rig.command("tail", &["--from-beginning", "--until-end"]).exits(1).says(&[&read]);
    rig.command("verify", &[]).exits(1).says(&[&read]);
    secure.apply_policy(&rig, &["--operator", "--topic", &rig.topic("account")]);
    rig.command("verify", &[]).exits(1).says(&[&format!("{read}card")]).never_says("missing:");
}
