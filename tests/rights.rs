//! Permissions. Each mode runs with exactly the permissions that `outfall policy` prints, and when one is missing,
//! Outfall names it.

use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::producer::{BaseProducer, Producer};
use serde_json::json;

use crate::rig::*;

/// Turns on every outbox feature that needs further permissions in Postgres.
const ALL_FEATURES: &str = "backfill = true\non_error = 'dead-letter'\ncleanup = { keep = '0s' }";

/// One permission from the SQL that `outfall policy` prints.
#[derive(Debug)]
struct Grant {
    grant_sql: String,
    revoke_sql: String,
    /// What Outfall's message must contain when this permission is missing.
    words: [String; 2],
    /// Whether the policy marks this permission as a precaution, which an ordinary run does not need.
    is_precaution: bool,
}

/// Splits a printed policy into single permissions. For example, `GRANT SELECT, DELETE ON t` gives two.
fn parse_grants(sql: &str) -> Vec<Grant> {
    let mut grants = Vec::new();
    for paragraph in sql.split("\n\n") {
        let is_precaution = paragraph.starts_with("-- Precaution");
        let mut add = |grant_sql, revoke_sql, words: [&str; 2]| {
            grants.push(Grant { grant_sql, revoke_sql, words: words.map(str::to_owned), is_precaution })
        };
        for line in paragraph.lines() {
            if let Some(attribute) = line.trim().strip_prefix("ALTER ROLE bridge ") {
                add(
                    line.to_owned(),
                    format!("ALTER ROLE bridge NO{attribute}"),
                    ["ALTER ROLE bridge", attribute],
                );
            } else if let Some(grant) = line
                .trim()
                .strip_prefix("GRANT ")
                .filter(|grant| grant.contains(" ON ") && !grant.ends_with(" TO PUBLIC;"))
            {
                let (privileges, object) =
                    grant.strip_suffix(" TO bridge;").unwrap().split_once(" ON ").unwrap();
                for privilege in privileges.split(", ") {
                    let permission = format!("{privilege} ON {object}");
                    add(
                        format!("GRANT {permission} TO bridge"),
                        format!("REVOKE {permission} FROM bridge"),
                        ["GRANT", &permission],
                    );
                }
            }
        }
    }
    grants
}

/// Returns a connector that has only the permissions of its policies, not even those that Postgres gives to
/// `PUBLIC`. Also returns those permissions, in Kafka and in Postgres. `flags` are passed to `outfall policy`.
fn least_privileged(
    kafka: &str,
    outbox: &str,
    create_topics: bool,
    flags: &[&str],
) -> (Rig, Vec<Acl>, Vec<Grant>) {
    let mut rig = SecureKafka::shared().rig();
    rig.file.outbox = outbox.into();
    rig.file.create_topics = create_topics;
    rig.file.kafka = format!("{kafka}\n{}", rig.file.kafka);
    rig.file.url = rig.file.url.replace("postgres@", &format!("bridge:{SECRET_MARKER}@"));
    rig.pg.execute("REVOKE ALL ON DATABASE postgres FROM PUBLIC; REVOKE ALL ON SCHEMA public FROM PUBLIC");
    let sql = rig.command("policy", &[&["--format", "postgres"], flags].concat()).succeeds().stdout;
    // The SQL must be safe to apply twice.
    rig.pg.execute(&sql);
    rig.pg.execute(&sql);
    let acls = SecureKafka::shared().apply_policy(&rig, flags);
    (rig, acls, parse_grants(&sql))
}

/// Returns Postgres and Kafka to their state before the connector's first start. The permissions stay.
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
    for topic in [rig.checkpoint_topic(), rig.topic("account")] {
        if rig.kafka.partition_count(&topic) > 0 {
            rig.kafka.delete_topic(&topic);
        }
    }
    if !rig.file.create_topics {
        rig.kafka.create_topic(&rig.topic("account"), 3, &[]);
    }
    if rig.file.outbox.contains("backfill = true") {
        rig.insert(3);
    }
}

/// Asserts that a first start, a restart, `check` and `status` all succeed with the current permissions.
#[track_caller]
fn assert_works(rig: &Rig) {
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

/// Asserts that both `check` and a run print all of `words`, and that the run does not first report an outage.
#[track_caller]
fn assert_denied(rig: &Rig, words: &[String]) {
    let words: Vec<_> = words.iter().map(|word| &**word).collect();
    reset(rig);
    let first_check = rig.command("check", &[]).never_says("does not exist");
    assert_eq!(rig.slot_count(), 0);
    assert_eq!(rig.kafka.partition_count(&rig.checkpoint_topic()), 0);
    let bridge = rig.spawn();
    let mut has_inserted = false;
    wait_for(&format!("the log to say {words:?}"), || {
        // Some permissions are first used when there is an event to publish.
        if !has_inserted && bridge.is_in_state("streaming") {
            rig.insert(1);
            has_inserted = true;
        }
        let log = bridge.log().replace("\\\"", "\"");
        assert!(!log.contains("-unavailable"), "{words:?}");
        log.lines().any(|line| words.iter().all(|word| line.contains(word)))
    });
    // The rig searches every reply for secrets.
    bridge.get("/status");
    drop(bridge);
    // Kafka reports the permissions on a topic only once the topic exists. So `check` may pass before the first run
    // has created the checkpoint topic, but it must then say so, and fail afterwards.
    if first_check.status.success() {
        first_check.says(&[&format!("{:?} cannot be probed", rig.checkpoint_topic())]);
        assert!(words[0].ends_with(&rig.checkpoint_topic()), "{words:?}");
        rig.command("check", &[]).exits(1).says(&words);
    } else {
        first_check.exits(1).says(&words);
    }
}

/// Returns what a message must contain when this ACL is missing: the flags for `kafka-acls.sh`, the IAM action, and
/// the end of the resource's ARN.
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

/// Asserts that the policy is enough without its precautions, and that revoking any other permission causes a
/// message that names it. Returns the operation and resource type of each required ACL, such as `Write topic`.
fn assert_needs_each_permission(kafka: &str, outbox: &str, create_topics: bool) -> Vec<String> {
    let secure = SecureKafka::shared();
    let (rig, mut acls, mut grants) = least_privileged(kafka, outbox, create_topics, &[]);
    assert_works(&rig);
    for acl in acls.extract_if(.., |acl| acl.is_precaution) {
        secure.revoke(&acl);
    }
    for grant in grants.extract_if(.., |grant| grant.is_precaution) {
        rig.pg.execute(&grant.revoke_sql);
    }
    for acl in &acls {
        secure.revoke(acl);
        assert_denied(&rig, &words_for(acl));
        secure.grant(acl);
    }
    assert!(grants.len() >= 3, "{grants:?}");
    for grant in &grants {
        rig.pg.execute(&grant.revoke_sql);
        assert_denied(&rig, &grant.words);
        rig.pg.execute(&grant.grant_sql);
    }
    assert_works(&rig);
    acls.iter().map(|acl| format!("{} {}", acl.operation(), acl.resource().0)).collect()
}

#[test]
fn exactly_once_needs_each_permission_of_its_policy() {
    let needed = assert_needs_each_permission("", "", true);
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
fn at_least_once_needs_each_permission_of_its_policy_and_no_transactional_id() {
    let needed = assert_needs_each_permission(AT_LEAST_ONCE, "backfill = true", false);
    assert_eq!(needed, ["Write topic", "Write topic", "Read topic", "Create topic"]);
}

#[test]
fn a_write_only_publisher_needs_one_permission_in_kafka() {
    assert_eq!(
        assert_needs_each_permission(CHECKPOINTS_IN_POSTGRES, "backfill = false", false),
        ["Write topic"]
    );
}

#[test]
fn backfill_dead_letters_and_cleanup_need_each_permission_of_their_policy() {
    assert_needs_each_permission("", ALL_FEATURES, false);
}

#[test]
fn the_operators_policy_serves_every_command_and_the_connectors_does_not() {
    let (rig, ..) = least_privileged("", "backfill = false\non_error = 'dead-letter'", true, &[]);
    let bridge = rig.start();
    rig.insert(5);
    rig.pg.execute(
        "INSERT INTO outbox (aggregatetype, aggregateid) VALUES ('no good', 'a'), ('nor this', 'b')",
    );
    rig.wait_for_records(5);
    wait_for("two dead letters", || rig.pg.number("SELECT count(*) FROM outfall.dead_letters") == 2);
    let path = rig.connector_path();
    let topic = rig.topic("account");
    rig.kafka.grow_topic(&topic, 4);
    let read = format!("--operation Read --topic {topic}");
    // Each command comes with the permission that it must ask for under the connector's own policy.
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
    for (words, missing_permission) in commands {
        run(words).exits(1).says(&["-denied]", missing_permission]).never_says("<file>");
    }

    rig.pg.execute(&rig.command("policy", &["--format", "postgres", "--operator"]).succeeds().stdout);
    SecureKafka::shared().apply_policy(&rig, &["--operator"]);
    for (words, _) in commands {
        run(words).succeeds();
    }

    // The operator's policy also covers both repairs, and `drop`.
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
    let secure = SecureKafka::shared();
    let (rig, ..) = least_privileged("", "", true, &[]);
    rig.catch_up();
    rig.insert(1);
    rig.catch_up();
    let group = format!("{}-reader", rig.name);
    let topic = rig.topic("account");
    let acls = secure.apply_policy(&rig, &["--consumer", &group]);
    secure.set_secret(&group, "password");
    let mut config = rdkafka::ClientConfig::new();
    config
        .set("bootstrap.servers", &secure.plain)
        .set("security.protocol", "sasl_plaintext")
        .set("sasl.mechanism", "PLAIN");
    config.set("sasl.username", &group).set("sasl.password", "password");
    // Reads and commits one record, and returns the result as text.
    let read = |group: &str, topic: &str| {
        let mut config = config.clone();
        config.set("group.id", group).set("auto.offset.reset", "earliest").set("enable.auto.commit", "false");
        let consumer: BaseConsumer = config.create().unwrap();
        let mut outcome = None;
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

    // The consumer may not write, so the topic still has only the connector's record.
    let producer: BaseProducer = config.create().unwrap();
    producer.send(rdkafka::producer::BaseRecord::<str, str>::to(&topic).payload("x")).unwrap();
    producer.flush(Duration::from_secs(30)).unwrap();
    assert_eq!(rig.records().len(), 1);
}

/// Applies a policy twice as the database's owner, who is not a superuser, and returns the policy.
fn apply_as_owner(rig: &Rig, flags: &[&str]) -> String {
    let sql = rig.command("policy", &[&["--format", "postgres"], flags].concat()).succeeds().stdout;
    let mut owner = connect_as(rig, "owner");
    owner.batch_execute(&sql).unwrap();
    owner.batch_execute(&sql).unwrap();
    sql
}

fn connect_as(rig: &Rig, role: &str) -> postgres::Client {
    postgres::Client::connect(&rig.pg.url().replace("postgres@", &format!("{role}@")), postgres::NoTls)
        .unwrap()
}

/// Gives the rig's database to the role `owner`, and takes away what Postgres gives to `PUBLIC`.
fn close_database(rig: &Rig) {
    rig.pg.execute(
        "CREATE ROLE owner LOGIN CREATEROLE; ALTER DATABASE postgres OWNER TO owner;
         REVOKE ALL ON DATABASE postgres FROM PUBLIC",
    );
}

#[test]
fn a_sandbox_is_created_reads_emits_and_is_released_with_only_the_printed_permissions() {
    let secure = SecureKafka::shared();
    // The rig's own login is the route map's, and the service and the topics are named after the rig.
    let mut rig = secure.rig();
    let service = rig.name.clone();
    let ci_user = format!("{service}-ci");
    close_database(&rig);
    rig.pg.execute(BANK_SCHEMA);
    let route_map_flags = ["--route-map", &service, "--principal", &service];
    let sandbox_flags = ["--consumer", &service, "--sandboxes", "--emits", "--principal", &ci_user];
    apply_as_owner(&rig, &route_map_flags);
    apply_as_owner(&rig, &sandbox_flags);
    let mut route_map_acls = secure.policy(&rig, &route_map_flags);
    route_map_acls.retain(|acl| !acl.is_precaution);
    for acl in &route_map_acls {
        secure.grant(acl);
    }
    let sandbox_acls = secure.apply_policy(&rig, &sandbox_flags);
    let summarise = |acls: &[Acl]| -> Vec<String> {
        let to_line = |acl: &Acl| format!("{} {} {}", acl.operation(), acl.resource().0, acl.resource().1);
        acls.iter().map(|acl| to_line(acl).replace(&service, "S")).collect()
    };
    assert_eq!(
        summarise(&route_map_acls),
        ["Read topic S.", "Read group S.", "Delete group S.", "Describe group S"]
    );
    assert_eq!(summarise(&sandbox_acls), ["Read topic S.", "Read group S."]);

    let logins = rig.write_file("logins.toml", &rig.file.kafka);
    rig.file.url = rig.file.url.replace("postgres@", &format!("{service}@"));
    let map = RouteMap::start(&rig, 1, 1, &["--logins", &logins]);
    map.create("pr-1", "k7");
    let mut bank = Bank::on(&rig, &ci_user, &map.topic, json!({ "guard": true }));
    bank.log_in(secure);
    bank.service = service.clone();
    bank.setup["emits"] = json!(true);
    bank.setup["config"].as_object_mut().unwrap().remove("group.instance.id");
    let routes_url = map.url();
    let sandbox =
        bank.start_with(Kit::Rust, &[("OUTFALL_ROUTES_URL", &routes_url), ("OUTFALL_SANDBOX", "pr-1")]);
    bank.send(Some("ann"), "{}", 0, &[("id", "tagged"), ("sequence", "1"), ("routing-key", "k7")]);
    bank.wait_for_journal("ann", "tagged");
    assert_eq!(rig.pg.column("SELECT metadata ->> 'baggage' FROM outfall.outbox"), ["routing-key=k7"]);
    map.sandbox("release pr-1").succeeds();
    sandbox.process.finish().succeeds();
    assert_eq!(map.sandbox_groups(), [""; 0]);

    // The same login cannot run as the baseline.
    bank.start(Kit::Rust).process.finish().exits(1).says(&["GroupAuthorizationFailed"]);
}

#[test]
fn a_consumer_that_emits_needs_each_permission_on_its_outbox() {
    let rig = Rig::new();
    close_database(&rig);
    let without_outbox = apply_as_owner(&rig, &["--consumer", "bridge"]);
    assert!(without_outbox.contains("GRANT INSERT ON outfall.inbox TO bridge;"));
    let mut grants = parse_grants(&apply_as_owner(&rig, &["--consumer", "bridge", "--emits"]));
    grants.retain(|grant| !without_outbox.contains(grant.words[1].rsplit(' ').next().unwrap()));
    assert_eq!(grants.len(), 4, "{grants:?}");
    let mut consumer = connect_as(&rig, "bridge");
    let emit = "SELECT outfall.set_baggage('routing-key=k7'), outfall.emit('invoice', 'i', 'Made', '{}')";
    for grant in &grants {
        rig.pg.execute(&grant.revoke_sql);
        let error = consumer.batch_execute(emit).unwrap_err();
        assert_eq!(error.code(), Some(&postgres::error::SqlState::INSUFFICIENT_PRIVILEGE), "{grant:?}");
        rig.pg.execute(&grant.grant_sql);
    }
    consumer.batch_execute(emit).unwrap();
    assert_eq!(rig.pg.column("SELECT metadata ->> 'baggage' FROM outfall.outbox"), ["routing-key=k7"]);
    assert!(consumer.batch_execute("DELETE FROM outfall.outbox").is_err());
}

#[test]
fn a_permission_that_is_revoked_from_a_running_connector_is_named_and_nothing_is_lost() {
    for delivery in ["", AT_LEAST_ONCE] {
        let secure = SecureKafka::shared();
        let (rig, acls, _) = least_privileged(delivery, "", true, &[]);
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
    let (rig, ..) = least_privileged("", "", true, &[]);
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
fn topics_that_acls_hide_are_not_mistaken_for_empty_ones() {
    let secure = SecureKafka::shared();
    let (rig, acls, _) = least_privileged("", "", true, &["--operator"]);
    rig.catch_up();
    rig.pg.execute("INSERT INTO outbox (aggregatetype) VALUES ('account'), ('card')");
    rig.catch_up();
    assert_eq!(rig.kafka.topic_config(&rig.checkpoint_topic(), "cleanup.policy"), "compact");
    let topic_prefix = rig.topic("");
    for acl in acls.iter().filter(|acl| acl.resource() == ("topic", &topic_prefix)) {
        secure.revoke(acl);
    }
    let read = format!("--operation Read --topic {}", rig.topic(""));
    rig.command("tail", &["--from-beginning", "--until-end"]).exits(1).says(&[&read]);
    rig.command("verify", &[]).exits(1).says(&[&read]);
    // With only one of the two topics visible, the other topic's row must not be reported as missing.
    secure.apply_policy(&rig, &["--operator", "--topic", &rig.topic("account")]);
    rig.command("verify", &[]).exits(1).says(&[&format!("{read}card")]).never_says("missing:");
}
