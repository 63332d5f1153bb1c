//! `outfall policy`.

use super::arguments::Policy;
use super::{Exit, Stop, load_one, print, tell};
use crate::config;
use crate::event::{Code, Fault};
use crate::ops::policy::{Request, Role, policy};

pub fn run(arguments: Policy) -> Result<Exit, Stop> {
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
    let policy = config::load_without_secrets(&path).map(|connector| policy(&connector, &request));
    let Some(policy) = policy.transpose()?.filter(|policy| !policy.text.contains(config::STAND_IN)) else {
        load_one(&path)?;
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
