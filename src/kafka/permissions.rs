//! Kafka's rights, in the words of ACLs and of Amazon MSK's IAM actions. Policies and errors both
//! speak through this, so an error names a right as the policy prints it.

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

/// The names that have these parts, with anything between each two.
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

    pub fn all() -> Names {
        Names(vec![String::new(); 2])
    }

    pub fn of(template: &Template) -> Names {
        Names(template.literals().to_vec())
    }

    /// An ACL knows whole names and prefixes, and nothing finer.
    fn acl(&self) -> String {
        match &self.0[..] {
            [name] => shell_word(name),
            [prefix, ..] if !prefix.is_empty() => {
                format!("{} --resource-pattern-type prefixed", shell_word(prefix))
            }
            _ => "'*'".into(),
        }
    }

    /// As part of an ARN.
    pub fn iam(&self) -> String {
        let escape = |c: char| if "*?$".contains(c) { format!("${{{c}}}") } else { c.to_string() };
        self.0.iter().map(|part| part.chars().map(escape).collect::<String>()).collect::<Vec<_>>().join("*")
    }
}

impl Resource {
    pub fn topic(name: &str) -> Resource {
        Resource::Topic(Names::one(name))
    }

    pub fn group(name: &str) -> Resource {
        Resource::Group(Names::one(name))
    }

    /// Its kind, as both `kafka-acls.sh` and an ARN spell it.
    fn parts(&self) -> Option<(&'static str, &Names)> {
        match self {
            Resource::Cluster => None,
            Resource::Topic(names) => Some(("topic", names)),
            Resource::Group(names) => Some(("group", names)),
            Resource::TransactionalId(names) => Some(("transactional-id", names)),
        }
    }

    /// What follows the account in its ARN. `cluster` is `NAME/UUID`.
    pub fn iam(&self, cluster: &str) -> String {
        self.parts()
            .map_or(format!("cluster/{cluster}"), |(kind, names)| format!("{kind}/{cluster}/{}", names.iam()))
    }
}

impl Permission {
    pub fn new(operation: Operation, resource: Resource) -> Permission {
        Permission { operation, resource }
    }

    /// Arguments for `kafka-acls.sh`, quoted for a shell.
    pub fn acl(&self) -> String {
        let resource =
            self.resource.parts().map_or("cluster".into(), |(kind, names)| format!("{kind} {}", names.acl()));
        format!("--operation {:?} --{resource}", self.operation)
    }

    /// In an ACL, Read and Write imply Describe. In IAM nothing implies anything.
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

    /// How to grant it, in both languages.
    pub fn grant(&self) -> String {
        let (actions, resource) = (self.iam_actions().join(" and "), self.resource.iam("NAME/UUID"));
        format!("the ACL `{}`, or in IAM {actions} on {resource}", self.acl())
    }

    /// `doing` completes "could not ...".
    pub fn denied(&self, doing: &str) -> Fault {
        let cause = format!("could not {doing}: Kafka denies {self}");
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
    fn a_template_becomes_the_narrowest_pattern_of_each_language() {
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
    fn a_name_stays_a_name() {
        let right = Permission::new(Operation::Read, Resource::Group(Names::one("a b*$(x)")));
        assert_eq!(right.acl(), "--operation Read --group 'a b*$(x)'");
        assert_eq!(right.resource.iam("c/1"), "group/c/1/a b${*}${$}(x)");
    }
}
