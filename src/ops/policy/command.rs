//! `outfall policy`: arguments and output.

use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use outfall_core::fault::{Code, Fault};

use super::cluster_arn::ClusterArn;
use super::render::render;
use super::request::{Format, Request, Role};
use crate::cli::files::{read_and_resolve, read_one, read_without_secrets};
use crate::cli::output::{CommandError, Exit, print, print_stderr};
use crate::config::{self, WorkerSettings};

#[derive(Args)]
pub struct Policy {
    /// A connector file
    pub path: PathBuf,
    /// Print SQL, kafka-acls.sh commands, or an IAM policy
    #[arg(long, ignore_case = true, value_parser = PossibleValuesParser::new(["postgres", "acl", "iam"]).map(parse_format))]
    pub format: Format,
    /// Print the permissions for a consumer in this group, instead of the connector
    #[arg(long, value_name = "GROUP")]
    pub consumer: Option<String>,
    /// With --consumer: add permission to write to this topic
    #[arg(long, value_name = "T", requires = "consumer")]
    pub dead_letter_topic: Option<String>,
    /// Add the permissions for tail, verify and the repair commands. With --consumer, add those for `inbox`
    #[arg(long)]
    pub operator: bool,
    /// Cover this event topic, instead of every topic that the file can produce. Can be repeated
    #[arg(long, value_name = "T")]
    pub topic: Vec<String>,
    /// The principal of the ACLs, or a consumer's Postgres role [default: sasl.username, or the group's name]
    #[arg(long)]
    pub principal: Option<String>,
    /// With --format iam: the MSK cluster
    #[arg(long, value_name = "ARN")]
    pub cluster_arn: Option<ClusterArn>,
    /// With --format iam: the RDS database's resource id
    #[arg(long, value_name = "ID", value_parser = parse_resource_id)]
    pub db_resource_id: Option<String>,
}

pub async fn run(arguments: Policy, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let path = &arguments.path;
    let role = match arguments.consumer {
        Some(group) => Role::Consumer {
            group,
            dead_letter_topic: arguments.dead_letter_topic,
            repairs: arguments.operator,
        },
        None if arguments.operator => Role::Operator,
        None => Role::Connector,
    };
    let request = Request {
        format: arguments.format,
        role,
        topics: arguments.topic,
        principal: arguments.principal,
        cluster: arguments.cluster_arn,
        db_resource_id: arguments.db_resource_id,
    };

    // An administrator rarely has the connector's secrets, and most policies do not depend on them.
    let mut connector = Arc::new(read_without_secrets(path, settings)?);
    if request.format == Format::Postgres && connector.has_patterns() {
        connector = read_and_resolve(path, settings).await?;
    }
    let policy = render(&connector, &request)?;
    if policy.text.contains(config::MISSING_SECRET) {
        // The policy needs a value that is unknown. If the cause is an unresolved reference, a normal read
        // of the file reports it. The only other cause is a URL without a user.
        read_one(path, settings)?;
        let cause =
            "`postgres.url` names no user, and `outfall policy` does not take one from the environment";
        let fix = "Put the user and the database in the URL. You can use ${env:NAME} for them.";
        return Err(Fault::new(Code::File, cause, fix).into());
    }

    for note in &policy.notes {
        print_stderr(&format!("note: {note}\n"));
    }
    print(&policy.text)?;
    Ok(Exit::Done)
}

fn parse_format(name: String) -> Format {
    match &*name.to_lowercase() {
        "postgres" => Format::Postgres,
        "acl" => Format::Acl,
        _ => Format::Iam,
    }
}

fn parse_resource_id(text: &str) -> Result<String, &'static str> {
    let id = text.trim();
    if id.contains('-') && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        Ok(id.to_owned())
    } else {
        Err("write it like db-ABCDEFGHIJKL01234 or cluster-ABCDEFGHIJKL01234")
    }
}
