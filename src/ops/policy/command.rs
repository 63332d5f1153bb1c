//! `outfall policy`: arguments and output.

use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use outfall_core::fault::{Code, Fault};

use super::cluster_arn::ClusterArn;
use super::render::render;
use super::request::{Consumer, Format, Request, Role, RouteMap};
use super::service::Service;
use crate::cli::files::{read_and_resolve, read_one, read_without_secrets};
use crate::cli::output::{CommandError, Exit, print, print_stderr};
use crate::config::{self, WorkerSettings};

/// clap waives a flag's `requires` if the required flag conflicts with one that is given, so each flag is listed.
const CONSUMER_AND_OPERATOR_FLAGS: [&str; 6] =
    ["consumer", "dead_letter_topic", "sandboxes", "service", "emits", "operator"];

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
    /// With --consumer: cover the groups of its sandboxes, instead of the baseline's group
    #[arg(long, requires = "consumer")]
    pub sandboxes: bool,
    /// With --sandboxes: the service's name in the route map [default: the group's name]
    #[arg(long, requires = "sandboxes")]
    pub service: Option<String>,
    /// With --consumer: add an outbox to the consumer's database, and permission to emit events to it
    #[arg(long, requires = "consumer")]
    pub emits: bool,
    /// Print the permissions for a route map that serves these services, instead of the connector
    #[arg(long, value_name = "SERVICE", num_args = 1.., conflicts_with_all = CONSUMER_AND_OPERATOR_FLAGS)]
    pub route_map: Vec<String>,
    /// With --route-map: a baseline's group that is not named after its service. Can be repeated
    #[arg(long, value_name = "GROUP", requires = "route_map", conflicts_with_all = CONSUMER_AND_OPERATOR_FLAGS)]
    pub baseline_group: Vec<String>,
    /// Add the permissions for tail, verify and the repair commands. With --consumer, add those for `inbox`
    #[arg(long)]
    pub operator: bool,
    /// Cover this event topic, instead of every topic that the file can produce. Can be repeated
    #[arg(long, value_name = "T")]
    pub topic: Vec<String>,
    /// The principal of the ACLs, or the Postgres role of a consumer or a route map [default: sasl.username, the
    /// group's name, or routes]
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
    let role = role_of(&arguments)?;
    let request = Request {
        format: arguments.format,
        role,
        fleet: (settings.brokers.is_some() || settings.logins.is_some())
            .then(|| settings.connectors_topic.clone()),
        topics: arguments.topic,
        principal: arguments.principal,
        cluster: arguments.cluster_arn,
        db_resource_id: arguments.db_resource_id,
    };

    // An administrator rarely has the connector's secrets, and most policies do not depend on them.
    let mut connector = Arc::new(read_without_secrets(path, settings)?);
    if request.format == Format::Postgres && request.role.uses_connector_logins() && connector.has_patterns()
    {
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

fn role_of(arguments: &Policy) -> Result<Role, Fault> {
    if let Some(group) = &arguments.consumer {
        let service = arguments.service.as_ref().unwrap_or(group);
        Ok(Role::Consumer(Consumer {
            group: group.clone(),
            sandboxes_of: if arguments.sandboxes { Some(Service::new(service)?) } else { None },
            dead_letter_topic: arguments.dead_letter_topic.clone(),
            emits: arguments.emits,
            repairs: arguments.operator,
        }))
    } else if !arguments.route_map.is_empty() {
        Ok(Role::RouteMap(RouteMap {
            services: arguments.route_map.iter().map(|name| Service::new(name)).collect::<Result<_, _>>()?,
            other_baseline_groups: arguments.baseline_group.clone(),
        }))
    } else if arguments.operator {
        Ok(Role::Operator)
    } else {
        Ok(Role::Connector)
    }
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
