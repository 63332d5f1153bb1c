//! `outfall policy`.

use std::sync::Arc;

use super::arguments::Policy;
use super::files::{load_one, read_offline, read_one};
use super::{Exit, Stop, print, tell};
use crate::config;
use crate::config::WorkerSettings;
use crate::event::{Code, Fault};
use crate::ops::policy::{Format, Request, Role, policy};

pub async fn run(arguments: Policy, settings: &WorkerSettings) -> Result<Exit, Stop> {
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
    policy.notes.iter().for_each(|note| tell(&format!("note: {note}\n")));
    print(&policy.text).map(|_| Exit::Done)
}
