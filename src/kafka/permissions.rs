//! Kafka permissions, written as ACLs and as the IAM actions of Amazon MSK.
//!
//! Both `outfall policy` and the faults use these types, so a fault names a permission exactly as the policy does.

use std::fmt;

use outfall_core::capture::Template;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{quoted, shell_word};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Write,
    Read,
    Create,
    Delete,
    Describe,
    DescribeConfigs,
    IdempotentWrite,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Resource {
    Cluster,
    Topic(Names),
    Group(Names),
    TransactionalId(Names),
}

/// A pattern of names: literal parts, with a wildcard between each two.
/// For example, `["shop.", ".v1"]` stands for `shop.*.v1`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Names(Vec<String>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Permission {
    pub operation: Operation,
    pub resource: Resource,
}

impl Names {
    pub fn one(name: &str) -> Names {
        Names(vec![name.to_owned()])
    }

    pub fn starting_with(prefix: &str) -> Names {
        Names(vec![prefix.to_owned(), String::new()])
    }

    pub fn all() -> Names {
        Names(vec![String::new(); 2])
    }

    /// All the names that the template can produce.
    pub fn of(template: &Template) -> Names {
        Names(template.literals().to_vec())
    }

    /// The narrowest ACL pattern that covers these names. An ACL can match only a whole name or a prefix.
    fn acl(&self) -> String {
        match &self.0[..] {
            [name] => shell_word(name),
            [prefix, ..] if !prefix.is_empty() => {
                format!("{} --resource-pattern-type prefixed", shell_word(prefix))
            }
            _ => "'*'".into(),
        }
    }

    /// The pattern as it is written in an ARN.
    pub fn iam(&self) -> String {
        let escape = |c: char| if "*?$".contains(c) { format!("${{{c}}}") } else { c.to_string() };
        let parts: Vec<String> = self.0.iter().map(|part| part.chars().map(escape).collect()).collect();
        parts.join("*")
    }
}

impl Resource {
    pub fn topic(name: &str) -> Resource {
        Resource::Topic(Names::one(name))
    }

    pub fn group(name: &str) -> Resource {
        Resource::Group(Names::one(name))
    }

    /// The resource's kind, as both `kafka-acls.sh` and an ARN spell it, and its names.
    /// Returns `None` for the cluster.
    fn parts(&self) -> Option<(&'static str, &Names)> {
        match self {
            Resource::Cluster => None,
            Resource::Topic(names) => Some(("topic", names)),
            Resource::Group(names) => Some(("group", names)),
            Resource::TransactionalId(names) => Some(("transactional-id", names)),
        }
    }

    /// The part of the resource's ARN that follows the account. `cluster` is `NAME/UUID`.
    pub fn iam(&self, cluster: &str) -> String {
        match self.parts() {
            Some((kind, names)) => format!("{kind}/{cluster}/{}", names.iam()),
            None => format!("cluster/{cluster}"),
        }
    }
}

impl Permission {
    pub fn new(operation: Operation, resource: Resource) -> Permission {
        Permission { operation, resource }
    }

    /// Arguments for `kafka-acls.sh`, quoted for a shell.
    pub fn acl(&self) -> String {
        let resource = match self.resource.parts() {
            Some((kind, names)) => format!("{kind} {}", names.acl()),
            None => "cluster".into(),
        };
        format!("--operation {:?} --{resource}", self.operation)
    }

    /// The IAM actions that equal this ACL. In an ACL, Read and Write imply Describe, but IAM needs each action.
    pub fn iam_actions(&self) -> Vec<String> {
        use Operation::*;
        let actions: &[&str] = match (&self.resource, self.operation) {
            (Resource::Cluster, _) | (_, IdempotentWrite) => &["WriteDataIdempotently"],
            (Resource::TransactionalId(_), _) => &["AlterTransactionalId", "DescribeTransactionalId"],
            (Resource::Group(_), Read) => &["AlterGroup", "DescribeGroup"],
            (Resource::Group(_), Delete) => &["DeleteGroup", "DescribeGroup"],
            (Resource::Topic(_), Delete) => &["DeleteTopic"],
            (Resource::Group(_), _) => &["DescribeGroup"],
            (Resource::Topic(_), Write) => &["WriteData", "DescribeTopic"],
            (Resource::Topic(_), Read) => &["ReadData", "DescribeTopic"],
            (Resource::Topic(_), Create) => &["CreateTopic"],
            (Resource::Topic(_), Describe) => &["DescribeTopic"],
            (Resource::Topic(_), DescribeConfigs) => &["DescribeTopicDynamicConfiguration"],
        };
        actions.iter().map(|action| format!("kafka-cluster:{action}")).collect()
    }

    /// Says what to grant, both as an ACL and in IAM.
    pub fn grant(&self) -> String {
        let actions = self.iam_actions().join(" and ");
        let resource = self.resource.iam("NAME/UUID");
        format!("the ACL `{}`, or in IAM {actions} on {resource}", self.acl())
    }

    /// The fault for a client that lacks this permission. `action` completes the sentence "could not ...".
    pub fn denied(&self, action: &str) -> Fault {
        let cause = format!("could not {action}: Kafka denies {self}");
        Fault::missing_permission(
            Code::KafkaDenied,
            cause,
            &format!("Grant {}.", self.grant()),
            "--format acl",
        )
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.resource.parts() {
            None => write!(f, "{:?} on the cluster", self.operation),
            Some((kind, Names(parts))) => {
                write!(
                    f,
                    "{:?} on the {} {}",
                    self.operation,
                    kind.replace('-', " "),
                    quoted(parts.join("*"))
                )
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_becomes_the_narrowest_pattern_for_acls_and_for_iam() {
        for (template, acl, iam) in [
            ("events", "events", "events"),
            ("shop.{kind}.v1", "shop. --resource-pattern-type prefixed", "shop.*.v1"),
            ("{kind}.v1", "'*'", "*.v1"),
        ] {
            let names = Names::of(&Template::parse(template).unwrap());
            assert_eq!((&*names.acl(), &*names.iam()), (acl, iam));
        }
    }

    #[test]
    fn special_characters_in_a_name_are_escaped() {
        let permission = Permission::new(Operation::Read, Resource::Group(Names::one("a b*$(x)")));
        assert_eq!(permission.acl(), "--operation Read --group 'a b*$(x)'");
        assert_eq!(permission.resource.iam("c/1"), "group/c/1/a b${*}${$}(x)");
    }
}
