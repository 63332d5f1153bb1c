//! `outfall policy`.

use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use outfall_core::fault::{Code, Fault};

use super::iam::ClusterArn;
use super::{Format, Request, Role, policy};
use crate::cli::files::{load_one, read_offline, read_one};
use crate::cli::output::{CommandError, Exit, print, print_stderr};
use crate::config::{self, WorkerSettings};

pub async fn run(arguments: Policy, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let Policy {
        path,
        format,
        consumer,
        dead_letter_topic,
        operator,
        topic,
        principal,
        cluster_arn,
        db_resource_id,
    } = arguments;
    let role = match consumer {
        Some(group) => Role::Consumer { group, dead_letter_topic, repairs: operator },
        None if operator => Role::Operator,
        None => Role::Connector,
    };
    let request = Request { format, role, topics: topic, principal, cluster: cluster_arn, db_resource_id };
    // Those who grant rights seldom have the secrets, and most policies do not depend on them.
    let mut connector = Arc::new(read_offline(&path, settings)?);
    if format == Format::Postgres && connector.has_patterns() {
        connector = load_one(&path, settings).await?;
    }
    let Some(policy) =
        Some(policy(&connector, &request)?).filter(|policy| !policy.text.contains(config::STAND_IN))
    else {
        read_one(&path, settings)?;
        let cause =
            "`postgres.url` names no user, and a policy does not take one from this machine's variables";
        return Err(Fault::new(
            Code::File,
            cause,
            "Name the user and the database there, if need be as ${env:NAME}.",
        )
        .into());
    };
    policy.notes.iter().for_each(|note| print_stderr(&format!("note: {note}\n")));
    print(&policy.text).map(|_| Exit::Done)
}

#[derive(Args)]
pub struct Policy {
    /// A connector file
    pub path: PathBuf,
    /// SQL, kafka-acls.sh commands, or an IAM policy
    #[arg(long, ignore_case = true, value_parser = PossibleValuesParser::new(["postgres", "acl", "iam"]).map(format))]
    pub format: Format,
    /// For a reader of the topics in this group, instead of the connector
    #[arg(long, value_name = "GROUP")]
    pub consumer: Option<String>,
    /// With --consumer: add the right to write to this topic
    #[arg(long, value_name = "T", requires = "consumer")]
    pub dead_letter_topic: Option<String>,
    /// Add what tail, verify and the repair commands need, or with --consumer what `inbox` does
    #[arg(long)]
    pub operator: bool,
    /// This event topic, instead of all that fit the file. May be given more than once
    #[arg(long, value_name = "T")]
    pub topic: Vec<String>,
    /// acl, and a consumer's postgres: who gets the rights [default: sasl.username, or the group's name]
    #[arg(long)]
    pub principal: Option<String>,
    /// iam: the MSK cluster
    #[arg(long, value_name = "ARN")]
    pub cluster_arn: Option<ClusterArn>,
    /// iam: the RDS database's resource id
    #[arg(long, value_name = "ID", value_parser = resource_id)]
    pub db_resource_id: Option<String>,
}

fn format(name: String) -> Format {
    match &*name.to_lowercase() {
        "postgres" => Format::Postgres,
        "acl" => Format::Acl,
        _ => Format::Iam,
    }
}

fn resource_id(text: &str) -> Result<String, &'static str> {
    let is_id = text.contains('-') && text.trim().bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
    is_id
        .then(|| text.trim().to_owned())
        .ok_or("write it like db-ABCDEFGHIJKL01234 or cluster-ABCDEFGHIJKL01234")
}
