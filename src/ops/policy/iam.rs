//! Renders a policy as an IAM document, for Amazon MSK and RDS. JSON has no comments, so a precaution is
//! marked in the statement's `Sid`.

use outfall_core::text::quoted;
use serde::Serialize;

use super::cluster_arn::ClusterArn;
use super::needs::{Necessity, kafka_needs};
use super::request::{Policy, Request};
use crate::config::Connector;
use crate::kafka::permissions::{Names, Resource};
use crate::support::credentials::aws::Signer;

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

impl Statement {
    fn allow(sid: &str, action: Vec<String>, resource: Vec<String>) -> Statement {
        Statement { sid: sid.into(), effect: "Allow", action, resource }
    }
}

pub fn render(connector: &Connector, request: &Request) -> Policy {
    let is_connector = request.role.uses_connector_logins();
    let msk_signer = connector.kafka.signer();
    // A consumer or a route map does not log in to the connector's database.
    let rds_signer = if is_connector { connector.postgres.conninfo.signer.as_ref() } else { None };
    let signer = msk_signer.or(rds_signer);
    let cluster = request.cluster.clone().unwrap_or_else(|| ClusterArn::placeholder(signer));
    let is_rds_only = msk_signer.is_none() && rds_signer.is_some();

    let mut statements = Vec::new();
    let mut notes = Vec::new();
    if !is_rds_only {
        statements = msk_statements(connector, request, &cluster);
        if msk_signer.is_none() && is_connector {
            notes.push("this file does not log in with IAM. Set `auth = \"msk-iam\"` under [kafka].".into());
        }
    }
    if let Some(rds_signer) = rds_signer {
        statements.push(rds_statement(connector, request, &cluster, rds_signer));
        if request.db_resource_id.is_none() {
            notes.push(
                "replace RESOURCE-ID with the database's resource id, or give it with --db-resource-id."
                    .into(),
            );
        }
    }
    if is_connector && let Some(role_arn) = signer.and_then(Signer::role_arn) {
        notes.push(format!(
            "attach this policy to {}. The process's own identity needs sts:AssumeRole on that role.",
            quoted(role_arn)
        ));
    }
    if request.cluster.is_none() {
        let note = if is_rds_only {
            "replace the words in capitals in the ARN."
        } else {
            "replace the words in capitals in each ARN, or give the cluster's ARN with --cluster-arn."
        };
        notes.push(note.into());
    }

    let document = Document { version: "2012-10-17", statement: statements };
    let text = serde_json::to_string_pretty(&document).expect("the document has only string keys");
    Policy { text: text + "\n", notes }
}

fn msk_statements(connector: &Connector, request: &Request, cluster: &ClusterArn) -> Vec<Statement> {
    let cluster_arn = cluster.resource_arn(&Resource::Cluster);
    let mut statements =
        vec![Statement::allow("Connect", vec!["kafka-cluster:Connect".into()], vec![cluster_arn])];
    for need in kafka_needs(connector, request) {
        let sid = match need.in_iam {
            Necessity::Required => need.sid.to_owned(),
            Necessity::Precaution => format!("Precaution{}", need.sid),
            Necessity::Unneeded => continue,
        };
        // All the permissions of one need have the same operation and the same kind of resource.
        let actions = need.permissions.first().map(|first| first.iam_actions()).unwrap_or_default();
        let resources = need.permissions.iter().map(|permission| cluster.resource_arn(&permission.resource));
        statements.push(Statement::allow(&sid, actions, resources.collect()));
    }
    statements
}

/// The database is assumed to be in the same AWS account as the cluster.
fn rds_statement(
    connector: &Connector,
    request: &Request,
    cluster: &ClusterArn,
    signer: &Signer,
) -> Statement {
    let ClusterArn { partition, account, .. } = cluster;
    let region = signer.region().unwrap_or(&cluster.region);
    let resource_id = request.db_resource_id.as_deref().unwrap_or("RESOURCE-ID");
    let user = Names::one(&connector.postgres.conninfo.user).iam();
    let resource = format!("arn:{partition}:rds-db:{region}:{account}:dbuser:{resource_id}/{user}");
    Statement::allow("LogInToPostgres", vec!["rds-db:connect".into()], vec![resource])
}
