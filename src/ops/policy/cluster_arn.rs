//! The ARN of an Amazon MSK cluster, from which the ARNs of its topics and groups are derived.

use std::str::FromStr;

use crate::kafka::permissions::Resource;
use crate::support::credentials::aws::{self, Signer};

#[derive(Clone, Debug)]
pub struct ClusterArn {
    /// The AWS partition, such as `aws` or `aws-cn`.
    pub partition: String,
    pub region: String,
    pub account: String,
    /// `NAME/UUID`.
    cluster: String,
}

impl ClusterArn {
    /// An ARN for the user to fill in. It has no wildcards, so it grants nothing if the user forgets to.
    pub fn placeholder(signer: Option<&Signer>) -> ClusterArn {
        let region = signer.and_then(Signer::region).unwrap_or("REGION");
        let partition = if region.starts_with("cn-") {
            "aws-cn"
        } else if region.starts_with("us-gov-") {
            "aws-us-gov"
        } else {
            "aws"
        };
        ClusterArn {
            partition: partition.into(),
            region: region.into(),
            account: "ACCOUNT".into(),
            cluster: "NAME/UUID".into(),
        }
    }

    pub fn resource_arn(&self, resource: &Resource) -> String {
        let ClusterArn { partition, region, account, cluster } = self;
        format!("arn:{partition}:kafka:{region}:{account}:{}", resource.iam(cluster))
    }
}

impl FromStr for ClusterArn {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<ClusterArn, &'static str> {
        let fields: Vec<_> = text.trim().split(':').collect();
        if let ["arn", partition, "kafka", region, account, path] = fields[..]
            && let ["cluster", name, uuid] = path.split('/').collect::<Vec<_>>()[..]
            && aws::is_region(region)
            && [partition, account, name, uuid].into_iter().all(is_plain_name)
        {
            return Ok(ClusterArn {
                partition: partition.into(),
                region: region.into(),
                account: account.into(),
                cluster: format!("{name}/{uuid}"),
            });
        }
        Err("write it like arn:aws:kafka:us-east-1:123456789012:cluster/NAME/UUID")
    }
}

fn is_plain_name(part: &str) -> bool {
    !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}
