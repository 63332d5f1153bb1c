//! Tests what `outfall policy` prints. `rights.rs` tests that the printed permissions work on real servers.

use serde_json::Value;

use crate::rig::*;

const ARN: &str = "arn:aws:kafka:eu-west-1:123456789012:cluster/main/1a2b-3";

/// Runs `outfall policy` on a connector file that has these extra lines in its three sections. The command connects
/// to neither of the servers that the file names.
fn policy(postgres: &str, kafka: &str, outbox: &str, flags: &[&str]) -> Finished {
    let path = new_folder("policy").join("shop.toml");
    let url = "postgres://bridge:${env:UNSET}@shop.ab12.eu-west-1.rds.amazonaws.com/shop";
    let text = format!(
        "[postgres]\nurl = '{url}'\n{postgres}\n[kafka]\nbrokers = '127.0.0.1:1'\n{kafka}\n[[outbox]]\ntable = 'outbox'\n{outbox}"
    );
    std::fs::write(&path, text).unwrap();
    Bridge::spawn(outfall().arg("policy").arg(path).args(flags)).finish()
}

/// Summarises the IAM policy with one line for each resource of each statement: the actions, and then the ARN
/// without its account and cluster. The line of a statement that is only a precaution ends in `?`.
fn iam_permissions(postgres: &str, kafka: &str, flags: &[&str]) -> Vec<String> {
    let flags = [&["--format", "IAM", "--cluster-arn", ARN], flags].concat();
    let document = policy(postgres, kafka, "", &flags).succeeds().json();
    let strings = |array: &Value| {
        array.as_array().unwrap().iter().map(|text| text.as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    let mut permissions = Vec::new();
    for statement in document["Statement"].as_array().unwrap() {
        let mark = if statement["Sid"].as_str().unwrap().starts_with("Precaution") { "?" } else { "" };
        let actions = strings(&statement["Action"]).join(" ").replace("kafka-cluster:", "");
        for arn in strings(&statement["Resource"]) {
            let (_service, resource) = arn.split_once(":eu-west-1:123456789012:").unwrap();
            let resource = resource.replace("/main/1a2b-3", "");
            permissions.push(format!("{actions} {resource}{mark}"));
        }
    }
    permissions
}

#[test]
fn an_iam_policy_holds_what_the_mode_uses_and_no_more() {
    assert_eq!(
        iam_permissions("", "auth = 'msk-iam'", &[]),
        [
            "Connect cluster",
            "WriteDataIdempotently cluster?",
            "WriteData DescribeTopic topic/outbox.event.*",
            "AlterTransactionalId DescribeTransactionalId transactional-id/outfall.shop",
            "WriteData DescribeTopic topic/outfall.checkpoints.shop",
            "ReadData DescribeTopic topic/outfall.checkpoints.shop",
            "CreateTopic topic/outfall.checkpoints.shop",
            "DescribeTopicDynamicConfiguration topic/outfall.checkpoints.shop?",
            "AlterGroup DescribeGroup group/outfall.shop?",
        ]
    );
    assert_eq!(
        iam_permissions(
            "auth = 'rds-iam'",
            &format!("auth = 'msk-iam'\n{CHECKPOINTS_IN_POSTGRES}"),
            &["--db-resource-id", "db-ABC", "--topic", "a", "--topic", "b"]
        ),
        [
            "Connect cluster",
            "WriteDataIdempotently cluster",
            "WriteData DescribeTopic topic/a",
            "WriteData DescribeTopic topic/b",
            "rds-db:connect dbuser:db-ABC/bridge"
        ]
    );
    assert_eq!(
        iam_permissions("auth = 'rds-iam'", "auth = 'msk-iam'", &["--consumer", "billing"]),
        [
            "Connect cluster",
            "ReadData DescribeTopic topic/outbox.event.*",
            "AlterGroup DescribeGroup group/billing"
        ]
    );
    assert_eq!(
        iam_permissions("auth = 'rds-iam'", "", &["--db-resource-id", "db-ABC"]),
        ["rds-db:connect dbuser:db-ABC/bridge"]
    );
}

#[test]
fn sandboxes_and_the_route_map_get_a_services_prefix_and_cannot_join_the_baselines_group() {
    let permissions = |flags: &str| {
        let flags: Vec<&str> = flags.split(' ').collect();
        iam_permissions("auth = 'rds-iam'", "auth = 'msk-iam'", &flags)
    };
    for flags in ["--consumer billing --sandboxes --emits", "--consumer other --sandboxes --service billing"]
    {
        assert_eq!(
            permissions(flags),
            [
                "Connect cluster",
                "ReadData DescribeTopic topic/outbox.event.*",
                "AlterGroup DescribeGroup group/billing.*"
            ]
        );
    }
    assert_eq!(
        permissions("--route-map billing mail --baseline-group mail-v2"),
        [
            "Connect cluster",
            "ReadData DescribeTopic topic/outbox.event.*",
            "AlterGroup DescribeGroup group/billing.*",
            "AlterGroup DescribeGroup group/mail.*",
            "DeleteGroup DescribeGroup group/billing.*",
            "DeleteGroup DescribeGroup group/mail.*",
            "DescribeGroup group/billing",
            "DescribeGroup group/mail",
            "DescribeGroup group/mail-v2",
            "AlterGroup DescribeGroup group/outfall.routes?",
        ]
    );
}

#[test]
fn an_unknown_arn_is_a_placeholder_and_a_topic_wildcard_comes_with_a_warning() {
    let printed =
        policy("auth = 'rds-iam'", "auth = 'msk-iam'", "topic = 'events'", &["--format", "iam"]).succeeds();
    printed
        .says(&["ACCOUNT:cluster/NAME/UUID", "RESOURCE-ID", "--cluster-arn", "--db-resource-id"])
        .never_says("*");
    policy("", "", "topic = '{aggregatetype}'", &["--format", "acl"]).succeeds().says(&[
        "--topic '*'",
        "other people's topics",
        "a guess",
    ]);
    policy("auth = 'rds-iam'", "", "", &["--format", "postgres"])
        .succeeds()
        .says(&["GRANT rds_iam", "GRANT rds_replication"]);
}

#[test]
fn sources_that_share_a_topic_prefix_share_an_acl() {
    let outboxes = "topic = 'shop.{type}'\n[[outbox]]\ntable = 'second'\ntopic = 'shop.{type}.v2'";
    for (role, count) in [(&["--consumer", "billing"][..], 1), (&[], 1), (&["--operator"], 3)] {
        let script = policy("", "", outboxes, &[&["--format", "acl"], role].concat()).succeeds().stdout;
        assert_eq!(
            script.matches("--topic shop. --resource-pattern-type prefixed").count(),
            count,
            "{script}"
        );
    }
}

#[test]
fn invalid_flags_and_unset_variables_are_refused() {
    for (kafka, flags, words) in [
        ("", "--format iam --cluster-arn arn:aws:kafka:eu-west-1:1:cluster/*/*", "cluster/NAME/UUID"),
        ("", "--format acl --consumer *", "does not name one group"),
        ("", "--format acl --principal User:*", "does not name one group"),
        ("", "--format acl --topic a*", "is not a valid topic name"),
        ("", "--format acl --consumer billing --dead-letter-topic a*", "is not a valid topic name"),
        ("", "--format acl --route-map *", "Give one service's full name"),
        ("", "--format acl --route-map billing --baseline-group *", "does not name one group"),
        ("", "--format acl --route-map billing --emits", "cannot be used with"),
        ("", "--format acl --consumer billing --sandboxes --service a*", "Give one service's full name"),
        ("", "--format acl --sandboxes", "--consumer"),
        ("", "--format yaml", "postgres, acl, iam"),
        ("transactional_id = '${env:NO_ID}'", "--format acl", "\"NO_ID\", which is not set"),
    ] {
        let flags: Vec<_> = flags.split(' ').collect();
        let refused = policy("", kafka, "", &flags).exits(2).says(&[words]);
        assert_eq!(refused.stdout, "");
    }
}

#[test]
fn unusual_names_are_quoted_in_sql_and_a_later_outbox_joins_the_publication() {
    let mut rig = Rig::new();
    rig.pg.execute(r#"CREATE SCHEMA "$$; it's"; CREATE TABLE "$$; it's"."Order""s" (LIKE outbox)"#);
    rig.file.url = rig.file.url.replace("postgres@", "o'%22%24%24%0Ax@");
    let second_outbox = format!("[[outbox]]\ntable = {:?}", r#""$$; it's"."Order""s""#);
    let apply =
        |rig: &Rig| rig.pg.execute(&rig.command("policy", &["--format", "postgres"]).succeeds().stdout);
    for outbox in ["", &second_outbox] {
        rig.file.outbox = outbox.into();
        apply(&rig);
        rig.catch_up();
    }
    // A publication that the file names may be shared with others. The policy creates it, but does not add
    // the second outbox to it.
    rig.file.postgres = "publication = \"$x$ a'b\"".into();
    for outbox in ["", &second_outbox] {
        rig.file.outbox = outbox.into();
        apply(&rig);
    }
    assert_eq!(
        rig.pg.column("SELECT count(*) FROM pg_publication_tables GROUP BY pubname ORDER BY 1"),
        ["1", "2"]
    );
}

#[test]
fn only_the_postgres_format_needs_a_database_url_and_only_the_url_names_the_role() {
    let policy = |format, url: Option<&str>| {
        let mut command = outfall();
        command.args([
            "policy",
            concat!(env!("CARGO_MANIFEST_DIR"), "/connectors/bank.toml"),
            "--format",
            format,
        ]);
        command
            .envs([("KAFKA_BROKERS", "127.0.0.1:1"), ("USER", "admin"), ("PGUSER", "admin")])
            .envs(url.map(|url| ("DATABASE_URL", url)));
        Bridge::spawn(&mut command).finish().never_says("ROLE admin")
    };
    policy("acl", None).succeeds();
    policy("iam", None).succeeds();
    policy("postgres", None).exits(2).says(&["DATABASE_URL"]);
    policy("postgres", Some("postgres://db/shop")).exits(2).says(&["names no user"]);
    policy("postgres", Some("postgres://bridge@db/shop")).succeeds().says(&["ALTER ROLE bridge LOGIN"]);
}
