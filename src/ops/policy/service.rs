//! A service that has sandboxes, and the names of their consumer groups.

use outfall_core::capture::{Template, check_topic_name};
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use crate::kafka::permissions::{Names, Resource};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    pub name: String,
    /// Every group named `SERVICE.ID`.
    pub sandbox_groups: Resource,
}

impl Service {
    pub fn new(name: &str) -> Result<Service, Fault> {
        let invalid = || {
            let cause = format!("{} cannot be the prefix of a policy's groups", quoted(name));
            let fix = "Give one service's full name. It can have ASCII letters, digits, '.', '_' and '-'.";
            Fault::new(Code::File, cause, fix)
        };
        check_topic_name(name.as_bytes()).map_err(|_| invalid())?;
        let groups = Template::parse(&format!("{name}.{{id}}")).map_err(|_| invalid())?;
        Ok(Service { name: name.to_owned(), sandbox_groups: Resource::Group(Names::of(&groups)) })
    }
}
