//! Setting up a connector: logins, permissions, and one clear message for each mistake.

use crate::rig::*;

const PASSWORD: &str = "pass-marker";

/// Asserts that a run fails with exactly one error, that `check` reports the same problem, and that no slot is left.
#[track_caller]
fn assert_refused(rig: &Rig, exit: i32, words: &[&str]) {
    let run = rig.try_catch_up().exits(exit).says(words).never_says(PASSWORD);
    let errors = run.stderr.lines().filter(|line| line.contains("ERROR") || line.starts_with("error"));
    assert_eq!(errors.count(), 1, "{}", run.stderr);
    rig.command("check", &[]).exits(exit).says(words).says(&[": 1 problem\n"]).never_says(PASSWORD);
    assert_eq!(rig.slot_count(), 0);
}

#[track_caller]
fn assert_no_publication_or_checkpoint_topic(rig: &Rig) {
    assert_eq!(rig.pg.number("SELECT count(*) FROM pg_publication"), 0);
    assert_eq!(rig.kafka.partition_count(&rig.checkpoint_topic()), 0);
}

fn log_in_as(rig: &mut Rig, role: &str) {
    rig.file.url = rig.pg.url().replace("postgres@", &format!("{role}:{PASSWORD}@"));
}

#[test]
fn a_low_wal_level_is_refused_with_its_fix() {
    let mut rig = Rig::with(&["wal_level = replica"]);
    log_in_as(&mut rig, "postgres");
    assert_refused(&rig, 1, &["wal_level is \"replica\"", "ALTER SYSTEM SET wal_level = logical"]);
}

#[test]
fn a_plain_role_is_told_each_permission_that_it_lacks_and_runs_once_it_has_them() {
    let mut rig = Rig::new();
    rig.pg.execute(
        "CREATE ROLE app LOGIN; GRANT SELECT ON outbox TO app; CREATE PUBLICATION ready FOR TABLE outbox",
    );
    rig.file.postgres = "publication = 'ready'".into();
    log_in_as(&mut rig, "app");
    assert_refused(&rig, 1, &["no permission to replicate", "ALTER ROLE app REPLICATION;"]);
    rig.pg.execute("ALTER ROLE app REPLICATION; REVOKE SELECT ON outbox FROM app");
    assert_refused(&rig, 1, &["GRANT SELECT ON public.outbox TO app;"]);
    rig.file.postgres.clear();
    rig.file.outbox = "backfill = false".into();
    assert_refused(&rig, 1, &["may not put public.outbox into the publication"]);

    // The SQL in the suggested fix must work as it is printed.
    let report = rig.command("check", &["--json"]).json();
    let fix = report[0]["problems"][0]["fix"].as_str().unwrap();
    rig.pg.execute(fix.split_once("run: ").unwrap().1);
    rig.catch_up();
    rig.insert(3);
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn each_mistake_in_the_file_gets_one_message_with_its_fix() {
    let mut rig = Rig::new();
    log_in_as(&mut rig, "postgres");
    let good = rig.file.clone();
    let properties =
        |line: &str| ConnectorFile { kafka: format!("[kafka.properties]\n{line}"), ..good.clone() };
    // Each case has the file, the exit status, and the words of the cause and of the fix.
    let cases = [
        (
            ConnectorFile { table: "public.outbx".into(), ..good.clone() },
            1,
            ["public.outbx does not exist", "Did you mean public.outbox?"],
        ),
        (
            ConnectorFile { outbox: "key = 'aggregate_id'".into(), ..good.clone() },
            1,
            ["no column \"aggregate_id\"", "Did you mean \"aggregateid\"?"],
        ),
        (
            ConnectorFile { outbox: "sequence = 'sequence'".into(), ..good.clone() },
            1,
            ["no column \"sequence\"", "Set `sequence`"],
        ),
        (
            ConnectorFile { outbox: "backfil = true".into(), ..good.clone() },
            2,
            ["line 11: the key \"outbox.backfil\" is unknown", "Did you mean `backfill`?"],
        ),
        (properties("acks = 1"), 2, ["could be lost", "acks=all"]),
        (properties("request.required.acks = '1'"), 2, ["could be lost", "acks=all"]),
        (properties("'max.in.flight' = 6"), 2, ["repeated or reordered", "at most 5"]),
        (
            properties("'max.in.flight.requests.per.connection' = 10"),
            2,
            ["repeated or reordered", "at most 5"],
        ),
        (
            properties("'message.timeout.ms' = 900000"),
            1,
            ["librdkafka refuses its settings", "[kafka.properties]"],
        ),
        (
            ConnectorFile { url: good.url.clone() + "x", ..good.clone() },
            1,
            ["\"postgresx\" does not exist", "`postgres.url`"],
        ),
        (
            ConnectorFile { url: good.url.replace("@", "@x@:"), ..good.clone() },
            2,
            ["`postgres.url` cannot be used", "Write it as"],
        ),
    ];
    for (file, exit, words) in cases {
        rig.file = file;
        assert_refused(&rig, exit, &words);
    }
}

#[test]
fn existing_rows_need_a_backfill_setting_and_can_be_skipped() {
    let mut rig = Rig::new();
    rig.insert(1200);
    assert_refused(&rig, 1, &["already holds 1,200 rows", "`backfill = true`", "`backfill = false`"]);
    assert_no_publication_or_checkpoint_topic(&rig);
    rig.file.outbox = "backfill = false".into();
    rig.catch_up();
    rig.insert(1);
    rig.catch_up();
    assert_eq!(rig.findings(), Findings { missing: 1200, ..Findings::default() });
}

#[test]
fn a_row_that_commits_during_the_first_start_counts_as_old() {
    let rig = Rig::new();
    let bridge = rig.spawn_with(&[("OUTFALL_FREEZE_AT", "after-publication")]);
    bridge.wait_until_frozen();
    rig.insert(1);
    bridge.signal(libc::SIGCONT);
    bridge.wait_for_log("already holds 1 row,");
    wait_for("the temporary slot to go", || rig.slot_count() == 0);
}

#[test]
fn check_lists_every_problem_in_one_go_and_changes_nothing() {
    let mut rig = Rig::with(&["wal_level = replica"]);
    rig.pg.execute(
        "CREATE ROLE app LOGIN; ALTER TABLE outbox OWNER TO app; GRANT CREATE ON DATABASE postgres TO app",
    );
    rig.insert(2);
    log_in_as(&mut rig, "app");
    rig.file.create_topics = false;
    rig.file.kafka = "properties = { acks = 1, max.in.flight = 9 }\ndelivry = 'x'".into();
    rig.file.outbox = "payload = 'body'\n[[outbox]]\ntable = 'absent'\ntopic = 'never-made'".into();
    let common = [
        "wal_level",
        "no permission to replicate",
        "public.absent does not exist",
        "no column \"body\"",
        "`delivery`",
        "acks=all",
        "at most 5",
        "holds 2 rows",
    ];
    let topic = format!("the topic \"{}\" does not exist", rig.topic("account"));
    rig.command("check", &[])
        .exits(2)
        .says(&common)
        .says(&[&topic, "\"never-made\" does not exist", "10 problems"])
        .never_says(PASSWORD);

    // When Kafka cannot be reached, that one problem replaces the two missing topics.
    rig.file.brokers = format!("127.0.0.1:{}", free_port());
    rig.command("check", &[]).says(&common).says(&[
        "could not reach Kafka",
        "Connection refused",
        "9 problems",
    ]);
    assert_no_publication_or_checkpoint_topic(&rig);
}

#[test]
fn check_warns_of_unlimited_wal_and_says_whether_a_failover_keeps_the_slot() {
    let rig = Rig::new();
    let failover_warning = if rig.pg.major_version() >= 17 {
        "synchronized_standby_slots is empty"
    } else {
        "a failover would lose the slot"
    };
    rig.command("check", &[]).succeeds().says(&[": ok", "warning: nothing limits the WAL", failover_warning]);
    Rig::with(&["max_slot_wal_keep_size = 10GB"])
        .command("check", &[])
        .succeeds()
        .never_says("nothing limits");
}

#[test]
fn md5_and_scram_logins_work_over_tcp_and_a_unix_socket() {
    let mut rig = Rig::new();
    let folder = rig.pg.folder.to_str().unwrap().to_owned();
    rig.pg.execute(&format!(
        "SET password_encryption = md5; CREATE ROLE old SUPERUSER LOGIN PASSWORD '{PASSWORD}@:/é';
         SET password_encryption = 'scram-sha-256'; CREATE ROLE new SUPERUSER LOGIN PASSWORD '{PASSWORD}@:/é'"
    ));
    rig.pg.stop();
    rig.pg.configure(&[&format!("unix_socket_directories = '{folder}'")]);
    // The method `md5` uses SCRAM for a role whose password is stored for SCRAM.
    std::fs::write(
        rig.pg.folder.join("pg_hba.conf"),
        "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 md5\nlocal all all md5\n",
    )
    .unwrap();
    rig.pg.start();
    rig.catch_up();
    std::fs::write(rig.folder.join("secret"), format!("{PASSWORD}@:/é\n")).unwrap();
    let port = rig.pg.port;
    for role in ["old", "new"] {
        for url in [
            format!("postgres://{role}:${{file:secret}}@127.0.0.1:{port}/postgres"),
            format!("host={folder} port={port} user={role} dbname=postgres password=${{file:secret}}"),
        ] {
            rig.file.url = url;
            rig.insert(1);
            rig.command("run", &["--until-caught-up", "--log-level", "debug"])
                .succeeds()
                .never_says(PASSWORD);
        }
        // This URL has only the start of the password.
        log_in_as(&mut rig, role);
        rig.stops_with("postgres-denied", &["password authentication failed"]).never_says(PASSWORD);
    }
    rig.assert_exactly_once();
}

#[test]
fn a_server_that_would_treat_outfall_as_a_synchronous_replica_is_refused() {
    let rig = Rig::with(&["synchronous_standby_names = '*'", "synchronous_commit = local"]);
    assert_refused(&rig, 1, &["would take Outfall for a synchronous standby", "List the real standbys"]);
}

#[test]
fn too_few_free_slots_are_refused_before_any_is_created() {
    assert_refused(&Rig::with(&["max_replication_slots = 1"]), 1, &["needs 2 free replication slots"]);
}

#[test]
fn a_checkpoint_topic_with_two_partitions_or_with_expiry_is_refused() {
    let mut rig = Rig::new();
    rig.kafka.create_topic(&rig.checkpoint_topic(), 2, &[("cleanup.policy", "compact")]);
    assert_refused(&rig, 1, &["has 2 partitions"]);
    rig.kafka.create_topic(&rig.topic("expiring"), 1, &[]);
    rig.file.kafka = format!("checkpoint_topic = '{}'", rig.topic("expiring"));
    rig.command("check", &[]).exits(1).says(&["the checkpoint can expire"]);
}
