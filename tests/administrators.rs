//! The SQL of `outfall policy`, applied by a database owner who is not a superuser, as on a managed service.

use crate::rig::*;

/// Every kind of source and of working table.
const OUTBOX: &str = "backfill = true\non_error = 'dead-letter'\ncleanup = { keep = '1h' }";
const OTHER_SOURCES: &str =
    "[[table]]\ntable = 'orders'\nbackfill = true\n[[messages]]\nprefix = 'outbox'\ntrust = 'signed'";

/// psql's exit status when a script fails under `ON_ERROR_STOP`.
const SCRIPT_FAILED: i32 = 3;

macro_rules! on_each_version {
    ($($test:ident),*) => {
        $(mod $test {
            use super::*;

            #[test]
            fn on_the_default_postgres() {
                $test(owned_database(Postgres::new(&[])));
            }

            #[test]
            fn on_the_oldest_postgres() {
                $test(owned_database(Postgres::of_version(OLDEST_POSTGRES)));
            }

            #[test]
            fn on_the_newest_postgres() {
                $test(owned_database(Postgres::of_version(NEWEST_POSTGRES)));
            }
        })*
    };
}

on_each_version!(
    the_owner_applies_every_policy_and_is_told_to_get_replication,
    the_owner_is_told_each_command_that_needs_another_role,
    a_pattern_gets_its_schema_published_or_a_warning
);

/// The role `owner` owns the database `shop` and its tables. The connector logs in as `bridge`, which does not exist.
fn owned_database(mut pg: Postgres) -> Rig {
    pg.execute("CREATE ROLE owner LOGIN CREATEROLE");
    pg.execute("CREATE DATABASE shop OWNER owner");
    pg.database = "shop".into();
    let mut rig = Rig::on(pg, Kafka::shared());
    rig.pg.execute(
        "REVOKE ALL ON DATABASE shop FROM PUBLIC; CREATE TABLE orders (id int PRIMARY KEY);
         ALTER TABLE outbox OWNER TO owner; ALTER TABLE orders OWNER TO owner",
    );
    rig.file.url = rig.file.url.replace("postgres@", "bridge@");
    rig
}

/// Applies the policy with psql, as the role `owner`.
fn apply(rig: &Rig, flags: &[&str]) -> Finished {
    let sql = rig.command("policy", &[&["--format", "postgres"], flags].concat()).succeeds().stdout;
    let mut psql = command(&format!("{}/psql", rig.pg.bin));
    psql.args(["-X", "-q", "-v", "ON_ERROR_STOP=1", "-f", &rig.write_file("policy.sql", sql)]);
    Bridge::spawn(psql.arg(rig.pg.url().replace("postgres@", "owner@"))).finish()
}

#[track_caller]
fn applies_silently_twice(rig: &Rig, flags: &[&str]) {
    for _ in 0..2 {
        assert_eq!(apply(rig, flags).succeeds().stderr, "");
    }
}

/// Runs, as a superuser, the commands that the script's errors and warnings name. Returns those commands.
#[track_caller]
fn run_named_commands(rig: &Rig, outcome: Finished) -> Vec<String> {
    let mut commands = Vec::new();
    for line in outcome.stderr.lines() {
        if let Some((_, rest)) = line.split_once("run: ") {
            let command = &rest[..=rest.rfind(';').unwrap()];
            rig.pg.execute(command);
            commands.push(command.to_owned());
        }
    }
    assert!(!commands.is_empty(), "{}", outcome.stderr);
    commands
}

fn the_owner_applies_every_policy_and_is_told_to_get_replication(mut rig: Rig) {
    rig.file.outbox = OUTBOX.into();
    rig.file.kafka = CHECKPOINTS_IN_POSTGRES.into();
    rig.file.extra_sections = OTHER_SOURCES.into();
    apply(&rig, &[]).exits(SCRIPT_FAILED);
    let commands = run_named_commands(&rig, apply(&rig, &[]).exits(SCRIPT_FAILED));
    assert_eq!(commands, ["ALTER ROLE bridge REPLICATION;"]);

    // The failed script has committed everything else.
    rig.insert(3);
    rig.command("check", &[]).succeeds();
    rig.catch_up();
    applies_silently_twice(&rig, &[]);
    applies_silently_twice(&rig, &["--operator"]);
    rig.insert(3);
    rig.catch_up();
    rig.assert_exactly_once();

    applies_silently_twice(&rig, &["--consumer", "billing"]);
    applies_silently_twice(&rig, &["--consumer", "billing", "--operator"]);
    let consumer_url = rig.pg.url().replace("postgres@", "billing@");
    let mut consumer = postgres::Client::connect(&consumer_url, postgres::NoTls).unwrap();
    consumer.batch_execute("SELECT outfall.prune_inbox('billing', '1 day'); TABLE outfall.parked").unwrap();
}

fn the_owner_is_told_each_command_that_needs_another_role(mut rig: Rig) {
    // A superuser has created the role and the working tables, and has closed the schema of the outbox.
    rig.install_sql();
    rig.pg.execute(
        "CREATE ROLE bridge REPLICATION; ALTER SCHEMA public OWNER TO postgres;
         REVOKE ALL ON SCHEMA public FROM PUBLIC; GRANT USAGE ON SCHEMA public TO owner",
    );
    rig.file.outbox = OUTBOX.into();
    rig.file.extra_sections = OTHER_SOURCES.into();
    let commands = run_named_commands(&rig, apply(&rig, &[]).exits(SCRIPT_FAILED));
    assert!(commands[0].contains("ALTER TABLE outfall.dead_letters OWNER TO owner;"), "{commands:?}");
    assert_eq!(rig.pg.number("SELECT count(*) FROM pg_publication"), 0);
    let commands = run_named_commands(&rig, apply(&rig, &[]).exits(SCRIPT_FAILED));
    assert_eq!(commands, ["ALTER ROLE bridge LOGIN;", "GRANT USAGE ON SCHEMA public TO bridge;"]);
    applies_silently_twice(&rig, &[]);

    // Another role owns a new outbox.
    rig.pg.execute("CREATE TABLE second (LIKE outbox INCLUDING ALL)");
    rig.file.extra_sections += "\n[[outbox]]\ntable = 'second'";
    let commands = run_named_commands(&rig, apply(&rig, &[]).exits(SCRIPT_FAILED));
    assert!(commands[0].contains("ADD TABLE ONLY public.second;"), "{commands:?}");
    let commands = run_named_commands(&rig, apply(&rig, &[]).exits(SCRIPT_FAILED));
    assert_eq!(commands, ["GRANT SELECT ON public.second TO bridge;"]);
    applies_silently_twice(&rig, &[]);

    // The file names a publication, which the script can create but never alters.
    rig.file.postgres = "publication = 'shared'".into();
    let commands = run_named_commands(&rig, apply(&rig, &[]).exits(SCRIPT_FAILED));
    assert!(commands[0].starts_with("CREATE PUBLICATION shared "), "{commands:?}");
    rig.pg.execute("ALTER PUBLICATION shared DROP TABLE outbox");
    run_named_commands(&rig, apply(&rig, &[]).succeeds());
    applies_silently_twice(&rig, &[]);

    rig.pg.execute("ALTER ROLE owner NOCREATEROLE");
    let commands = run_named_commands(&rig, apply(&rig, &["--consumer", "billing"]).exits(SCRIPT_FAILED));
    assert_eq!(commands, ["CREATE ROLE billing LOGIN;"]);
    let commands = run_named_commands(&rig, apply(&rig, &["--consumer", "billing"]).exits(SCRIPT_FAILED));
    assert!(commands[0].contains("ALTER TABLE outfall.inbox OWNER TO owner;"), "{commands:?}");
    applies_silently_twice(&rig, &["--consumer", "billing"]);

    rig.insert(3);
    rig.catch_up();
    rig.assert_exactly_once();
}

fn a_pattern_gets_its_schema_published_or_a_warning(mut rig: Rig) {
    rig.pg.execute("CREATE ROLE bridge LOGIN REPLICATION; GRANT CONNECT ON DATABASE shop TO bridge");
    rig.file.table.clear();
    rig.file.extra_sections =
        format!("[[outbox]]\ntables = 'public\\.outbox.*'\ntopic = '{}'", rig.topic("account"));
    let outcome = apply(&rig, &[]).succeeds();
    rig.catch_up();
    if rig.pg.major_version() >= 15 {
        let add_schema = format!("ALTER PUBLICATION {} ADD TABLES IN SCHEMA public;", rig.slot());
        assert_eq!(run_named_commands(&rig, outcome), [add_schema]);
        applies_silently_twice(&rig, &[]);

        // If a superuser applies the script, it adds the schema itself.
        rig.pg.execute(&format!("ALTER PUBLICATION {} DROP TABLES IN SCHEMA public", rig.slot()));
        rig.pg.execute(&rig.command("policy", &["--format", "postgres"]).succeeds().stdout);
        assert_eq!(rig.pg.number("SELECT count(*) FROM pg_publication_namespace"), 1);
    }
    applies_silently_twice(&rig, &[]);
    rig.insert(3);
    rig.catch_up();
    rig.assert_exactly_once();
}

#[test]
fn an_owner_who_has_replication_grants_it_where_postgres_allows_that() {
    let rig = owned_database(Postgres::of_version(NEWEST_POSTGRES));
    rig.pg.execute("ALTER ROLE owner REPLICATION");
    applies_silently_twice(&rig, &[]);
    rig.catch_up();
}

/// The two roles are stand-ins for those of Amazon RDS, and give no real permission.
#[test]
fn the_roles_of_rds_are_granted_or_asked_for() {
    let mut rig = owned_database(Postgres::of_version(NEWEST_POSTGRES));
    rig.pg.execute("CREATE ROLE rds_replication; CREATE ROLE rds_iam");
    rig.file.postgres = "auth = 'rds-iam'".into();
    let commands = run_named_commands(&rig, apply(&rig, &[]).exits(SCRIPT_FAILED));
    assert_eq!(commands, ["GRANT rds_iam TO bridge;", "GRANT rds_replication TO bridge;"]);
    applies_silently_twice(&rig, &[]);

    rig.pg.execute("REVOKE rds_iam, rds_replication FROM bridge");
    rig.pg.execute("GRANT rds_iam, rds_replication TO owner WITH ADMIN OPTION");
    applies_silently_twice(&rig, &[]);
    assert_eq!(rig.pg.number("SELECT count(*) FROM pg_auth_members WHERE member = 'bridge'::regrole"), 2);
}
