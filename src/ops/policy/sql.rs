//! A policy as SQL. It also makes what the role could not make without owning things: the
//! publication and the working tables. It can be applied again after any change to the file.

use outfall_core::capture::{OldRows, OutboxConfig, SourceTarget, Trust};
use outfall_core::event::{Identifier, Operation};

use super::{Policy, Request, Role, subject};
use crate::config::{self, CheckpointPlace, Connector, Source};
use crate::kafka::Delivery;
use crate::postgres::catalog::{publication, published_operations, replica_identity};
use crate::postgres::literal;
use crate::postgres::schema::{self, WorkTables};

pub fn render(connector: &Connector, request: &Request) -> Policy {
    match &request.role {
        Role::Consumer { group, repairs, .. } => {
            let name = request
                .principal
                .as_deref()
                .map_or(&**group, |typed| typed.trim().trim_start_matches("User:"));
            for_consumer(&subject(connector, &request.role), name, *repairs)
        }
        role => for_connector(connector, *role == Role::Operator),
    }
}

fn for_consumer(whose: &str, name: &str, repairs: bool) -> Policy {
    let role = Identifier::spell(name);
    let is_new = format!("NOT EXISTS (SELECT FROM pg_roles WHERE rolname = {})", literal(name));
    let connect = format!(
        "EXECUTE format('GRANT CONNECT ON DATABASE %I TO %I', current_database(), {});",
        literal(name)
    );
    let may_not_connect =
        format!("NOT has_database_privilege({}, current_database(), 'CONNECT')", literal(name));
    let text = format!(
        "-- The Postgres rights of {whose}.\n-- Apply this in the consumer's own database, as an administrator. It can be applied again.\n\nBEGIN;\n\
         \n-- The role. This sets no password.\n{}\n{}\n{}\n-- Keep the inbox, the guard's numbers and what is parked.\n\
         GRANT USAGE ON SCHEMA outfall TO {role};\n{}\nCOMMIT;\n",
        block(&[(is_new, format!("CREATE ROLE {role} LOGIN;")), (may_not_connect, connect)]),
        schema::SCHEMA,
        schema::INBOX.sql,
        grants(&schema::INBOX, &role, repairs),
    );
    Policy {
        text,
        notes: vec![format!(
            "the role is {role}. It needs its own tables' rights too. --principal names another."
        )],
    }
}

fn grants(tables: &WorkTables, role: &str, repairs: bool) -> String {
    let grant = |(name, running, repairing): &(&str, &str, &str)| {
        let privileges: Vec<_> = [*running, if repairs { repairing } else { "" }]
            .into_iter()
            .filter(|some| !some.is_empty())
            .collect();
        (!privileges.is_empty()).then(|| format!("GRANT {} ON {name} TO {role};\n", privileges.join(", ")))
    };
    tables.tables.iter().filter_map(grant).collect()
}

fn for_connector(connector: &Connector, is_operator: bool) -> Policy {
    let conninfo = &connector.postgres.conninfo;
    let (role, database) = (Identifier::spell(&conninfo.user), Identifier::spell(&conninfo.database));
    let whose = subject(connector, if is_operator { &Role::Operator } else { &Role::Connector });
    let mut text = format!(
        "-- The Postgres rights of {whose}.\n-- Apply this in the connector's database, as an administrator. It can be applied again.\n\nBEGIN;\n"
    );
    let mut part = |purpose: &str, sql: String| text += &format!("\n-- {purpose}\n{sql}");
    let is_new = format!("NOT EXISTS (SELECT FROM pg_roles WHERE rolname = {})", literal(&conninfo.user));
    part("The role. This sets no password.", block(&[(is_new, format!("CREATE ROLE {role};"))]));
    part("Log in.", format!("ALTER ROLE {role} LOGIN;\nGRANT CONNECT ON DATABASE {database} TO {role};\n"));
    if conninfo.signer.is_some() {
        part(
            "Log in with an IAM token. The parameter rds.iam_auth_for_replication must be 1.",
            format!("GRANT rds_iam TO {role};\n"),
        );
    }
    let is_rds = "EXISTS (SELECT FROM pg_roles WHERE rolname = 'rds_replication')";
    part(
        "Make the slot and read the WAL. Amazon RDS has a role for that.",
        block(&[
            (is_rds.into(), format!("GRANT rds_replication TO {role};")),
            (format!("NOT {is_rds}"), format!("ALTER ROLE {role} REPLICATION;")),
        ]),
    );
    part(
        "The publication. If a table is not found, give its name the right letter case in the connector file.",
        make_publication(connector),
    );
    if is_operator {
        part(
            "Hold the topics' ids, for `recover --from-table`.",
            format!("GRANT TEMPORARY ON DATABASE {database} TO {role};\n"),
        );
    }
    let mut schemas = Vec::new();
    for feed in connector.sources().filter(|feed| !matches!(feed, Source::Messages(_))) {
        let (is_cleaned, is_outbox) =
            (feed.outbox().is_some_and(|it| it.cleanup_after.is_some()), feed.outbox().is_some());
        let purpose = match feed.old_rows() {
            _ if is_cleaned => "Find and delete the rows that are published.",
            OldRows::Publish | OldRows::PublishAtFirstStart if !is_outbox => {
                "Read the table, until its snapshot is finished."
            }
            _ if is_operator && !is_outbox => "Read the table, for `recover`.",
            _ if is_operator => "Read the outbox, for `verify`, `replay` and `recover`.",
            OldRows::Publish | OldRows::PublishAtFirstStart => {
                "Publish the old rows. Only the first start needs this."
            }
            OldRows::Undecided => "See that the table has no old rows. Only the first start needs this.",
            OldRows::Leave => continue,
        };
        let (schema, mut sql) = (Identifier::spell(&feed.target().schema.text), String::new());
        if !schemas.contains(&schema) {
            sql = format!("GRANT USAGE ON SCHEMA {schema} TO {role};\n");
            schemas.push(schema);
        }
        let privileges = if is_cleaned { "SELECT, DELETE" } else { "SELECT" };
        part(purpose, format!("{sql}GRANT {privileges} ON {} TO {role};\n", table(feed.target())));
    }
    let work = work_tables(connector, is_operator);
    if !work.is_empty() {
        let tables: String = work.iter().map(|(tables, _)| format!("\n{}", tables.sql)).collect();
        part("Outfall's working tables.", format!("\n{}{tables}", schema::SCHEMA));
    }
    if !schemas.contains(&"outfall".into()) && !work.is_empty() {
        let is_spare = work.iter().all(|(_, purpose)| purpose.starts_with("Precaution"));
        part(
            if is_spare { "Precaution: as the next." } else { "Reach the working tables." },
            format!("GRANT USAGE ON SCHEMA outfall TO {role};\n"),
        );
    }
    for (tables, purpose) in work {
        part(purpose, grants(&tables, &role, is_operator));
    }
    part(
        "Wait for open transactions on the tables that were added, or Postgres may not send their later rows.",
        publication::WAIT_FOR_WRITERS.into(),
    );
    Policy { text: text + "\nCOMMIT;\n", notes: Vec::new() }
}

fn work_tables(connector: &Connector, is_operator: bool) -> Vec<(WorkTables, &'static str)> {
    let has = |test: fn(&OutboxConfig) -> bool| connector.outboxes.iter().any(test);
    let keeps_letters = is_operator || connector.keeps_bad_rows();
    let backfill = match connector.kafka.delivery {
        Delivery::AtLeastOnce if !keeps_letters => {
            "Precaution: without this, a backfill that is cut short begins again, and an outbox that is added later cannot have one."
        }
        _ if !is_operator && !has(|outbox| outbox.old_rows.when(true) == OldRows::Publish) => {
            "Precaution: only a table that cannot be read in the order of a key needs this."
        }
        _ => "Keep the rows of a backfill until they are published.",
    };
    let all = [
        (connector.checkpoints == CheckpointPlace::Postgres, schema::CHECKPOINTS, "Keep the checkpoint."),
        (
            is_operator || connector.sources().any(|feed| feed.old_rows().when(true) == OldRows::Publish),
            schema::BACKFILL,
            backfill,
        ),
        (
            connector.messages.iter().any(|section| section.trust != Some(Trust::EveryRole)),
            schema::MESSAGES,
            "Check the signatures of WAL messages.",
        ),
        (keeps_letters, schema::DEAD_LETTERS, "Keep dead letters and replays."),
        (
            has(|outbox| outbox.cleanup_after.is_some()),
            schema::CLEANUP,
            "Remember which rows clean-up may delete.",
        ),
    ];
    all.into_iter().filter(|(applies, ..)| *applies).map(|(_, tables, purpose)| (tables, purpose)).collect()
}

fn table(target: &SourceTarget) -> String {
    format!("{}.{}", Identifier::spell(&target.schema.text), Identifier::spell(&target.table.text))
}

fn make_publication(connector: &Connector) -> String {
    let settings = &connector.postgres;
    let outboxes = Vec::from_iter(connector.outboxes.iter().map(|it| &it.target));
    let tables = Vec::from_iter(connector.tables.iter().map(|it| &it.target));
    let operations = Vec::from_iter(connector.tables.iter().flat_map(|it| it.operations.clone()));
    if settings.publication == settings.table_publication {
        return make_one(connector, &settings.publication, &[&outboxes[..], &tables].concat(), &operations);
    }
    let own =
        (!tables.is_empty()).then(|| make_one(connector, &settings.table_publication, &tables, &operations));
    make_one(connector, &settings.publication, &outboxes, &[]) + &own.unwrap_or_default()
}

fn make_one(
    connector: &Connector,
    publication: &str,
    targets: &[&SourceTarget],
    operations: &[Operation],
) -> String {
    let (name, text) = (Identifier::spell(publication), literal(publication));
    let list: Vec<_> = targets.iter().map(|target| format!("ONLY {}", table(target))).collect();
    let refusal = |target: &&SourceTarget| {
        let cause = literal(&replica_identity::lacking(&table(target)).to_string());
        (
            replica_identity::is_unfit(&format!("{}::regclass", literal(&table(target))), &text),
            format!("RAISE '%', {cause};"),
        )
    };
    let mut steps =
        Vec::from_iter(targets.iter().filter(|_| publication::needs_identity(operations)).map(refusal));
    steps.push((
        format!("NOT EXISTS (SELECT FROM pg_publication WHERE pubname = {text})"),
        publication::creation(&name, &list.join(", "), operations),
    ));
    let defaults =
        [config::default_slot, config::default_table_publication].map(|default| default(&connector.name));
    for target in targets {
        let is_absent = format!(
            "{}::regclass NOT IN (SELECT relid FROM pg_get_publication_tables({text}))",
            literal(&table(target))
        );
        // A publication that the file names may be another program's too.
        let step = match defaults.iter().any(|default| default == publication) {
            true => format!("ALTER PUBLICATION {name} ADD TABLE ONLY {};", table(target)),
            false => {
                "RAISE WARNING 'The publication lacks a table, and is left as it is. See `outfall check`.';"
                    .into()
            }
        };
        steps.push((is_absent, step));
    }
    if operations.is_empty() && !targets.is_empty() && defaults.iter().any(|default| default == publication) {
        steps.push(published_operations::deletes_step(publication));
    }
    block(&steps)
}

/// Each statement runs if its condition holds.
fn block(steps: &[(String, String)]) -> String {
    let body: String = steps
        .iter()
        .map(|(condition, sql)| format!("    IF {condition} THEN\n        {sql}\n    END IF;\n"))
        .collect();
    let mut tag = "$$".to_owned();
    while body.contains(&tag) {
        tag.insert(1, 'x');
    }
    format!("DO {tag}\nBEGIN\n{body}END\n{tag};\n")
}
