//! A service that has sandboxes, and the names of their consumer groups.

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
        if name.is_empty() || name.contains('*') || name.contains(char::is_control) {
            let cause = format!("{} cannot be the prefix of a policy's groups", quoted(name));
            return Err(Fault::new(Code::File, cause, "Give one service's full name, without a wildcard."));
        }
        let sandbox_groups = Resource::Group(Names::starting_with(&format!("{name}.")));
        Ok(Service { name: name.to_owned(), sandbox_groups })
    }
}
