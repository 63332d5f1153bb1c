//! A policy as an IAM document, for Amazon MSK and RDS. JSON has no comments, so a precaution is
//! marked in its statement's id.

use std::str::FromStr;

use outfall_core::text::quoted;
use serde::Serialize;

use super::needs::{self, Weight};
use super::{Policy, Request, Role};
use crate::config::Connector;
use crate::kafka::permissions::{Names, Resource};
use crate::support::credentials::aws::{self, Signer};

#[derive(Clone, Debug)]
pub struct ClusterArn {
    partition: String,
    region: String,
    account: String,
    /// `NAME/UUID`.
    cluster: String,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Document {
    version: &'static str,
    statement: Vec<Statement>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Statement {
    sid: String,
    effect: &'static str,
    action: Vec<String>,
    resource: Vec<String>,
}

impl FromStr for ClusterArn {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<ClusterArn, &'static str> {
        let is_plain = |part: &str| {
            !part.is_empty() && part.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
        };
        if let ["arn", partition, "kafka", region, account, path] =
            text.trim().split(':').collect::<Vec<_>>()[..]
            && let ["cluster", name, uuid] = path.split('/').collect::<Vec<_>>()[..]
            && aws::is_region(region)
            && [partition, account, name, uuid].into_iter().all(is_plain)
        {
            let cluster = format!("{name}/{uuid}");
            return Ok(ClusterArn {
                partition: partition.into(),
                region: region.into(),
                account: account.into(),
                cluster,
            });
        }
        Err("write it like arn:aws:kafka:us-east-1:123456789012:cluster/NAME/UUID")
    }
}

impl ClusterArn {
    /// Matches nothing until it is filled in, where a wildcard would match everything.
    fn placeholder(signer: Option<&Signer>) -> ClusterArn {
        let region = signer.and_then(Signer::region).unwrap_or("REGION");
        let partition = [("cn-", "aws-cn"), ("us-gov-", "aws-us-gov")]
            .into_iter()
            .find(|(start, _)| region.starts_with(start));
        let partition = partition.map_or("aws", |(_, partition)| partition).into();
        ClusterArn {
            partition,
            region: region.into(),
            account: "ACCOUNT".into(),
            cluster: "NAME/UUID".into(),
        }
    }

    fn of(&self, resource: &Resource) -> String {
        format!(
            "arn:{}:kafka:{}:{}:{}",
            self.partition,
            self.region,
            self.account,
            resource.iam(&self.cluster)
        )
    }
}

pub fn render(connector: &Connector, request: &Request) -> Policy {
    let (msk, is_consumer) = (connector.kafka.signer.as_ref(), matches!(request.role, Role::Consumer { .. }));
    let rds = connector.postgres.conninfo.signer.as_ref().filter(|_| !is_consumer);
    let arn = request.cluster.clone().unwrap_or_else(|| ClusterArn::placeholder(msk.or(rds)));
    let (mut statement, mut notes) = (Vec::new(), Vec::new());
    let mut allow =
        |sid: String, action, resource| statement.push(Statement { sid, effect: "Allow", action, resource });
    if msk.is_some() || rds.is_none() {
        allow("Connect".into(), vec!["kafka-cluster:Connect".into()], vec![arn.of(&Resource::Cluster)]);
        for need in needs::of(connector, request).iter().filter(|need| need.in_iam != Weight::Unneeded) {
            let sid =
                format!("{}{}", if need.in_iam == Weight::Precaution { "Precaution" } else { "" }, need.name);
            let actions = need.rights.first().map(|right| right.iam_actions()).unwrap_or_default();
            allow(sid, actions, need.rights.iter().map(|right| arn.of(&right.resource)).collect());
        }
        if msk.is_none() && !is_consumer {
            notes.push("this file does not log in with IAM. Set `auth = \"msk-iam\"` under [kafka].".into());
        }
    }
    if let Some(signer) = rds {
        let (region, id) = (signer.region().unwrap_or(&arn.region), request.db_resource_id.as_deref());
        let user = Names::one(&connector.postgres.conninfo.user).iam();
        let resource = format!(
            "arn:{}:rds-db:{region}:{}:dbuser:{}/{user}",
            arn.partition,
            arn.account,
            id.unwrap_or("RESOURCE-ID")
        );
        allow("LogInToPostgres".into(), vec!["rds-db:connect".into()], vec![resource]);
        notes.extend(id.is_none().then(|| {
            "replace RESOURCE-ID with the database's resource id, or give it with --db-resource-id.".into()
        }));
    }
    if let Some(role) = msk.or(rds).and_then(Signer::role_arn).filter(|_| !is_consumer) {
        notes.push(format!(
            "attach this to {}. The process's own identity needs sts:AssumeRole on that role.",
            quoted(role)
        ));
    }
    if request.cluster.is_none() && msk.is_none() && rds.is_some() {
        notes.push("replace the words in capitals in the ARN.".into());
    } else if request.cluster.is_none() {
        notes.push(
            "replace the words in capitals in each ARN, or give the cluster's with --cluster-arn.".into(),
        );
    }
    let text = serde_json::to_string_pretty(&Document { version: "2012-10-17", statement })
        .expect("it has only string keys");
    Policy { text: text + "\n", notes }
}
