//! The record that is stored to show who changed something, when and why.

use std::net::IpAddr;

use serde::Serialize;
use serde_json::{Value, json};

use crate::config::Connector;

tokio::task_local! {
    static CURRENT: Attribution;
}

/// Who has asked for a change.
#[derive(Clone, Serialize)]
#[serde(tag = "via", rename_all = "lowercase")]
pub enum Actor {
    /// The user of this process. The names come from its environment, so only `uid` is proof.
    Command { uid: u32, user: Option<String>, sudo_user: Option<String> },
    /// A client of the HTTP listener. Only a listener without a token knows the `uid`.
    Http { address: IpAddr, uid: Option<u32> },
}

/// Who has asked for the work of the current task, and why.
#[derive(Clone)]
pub struct Attribution {
    pub actor: Actor,
    pub reason: Option<String>,
}

impl Attribution {
    /// Outside [`Attribution::scope`], this is the user of the process, without a reason.
    pub fn current() -> Attribution {
        CURRENT.try_with(Attribution::clone).unwrap_or_else(|_| {
            let variable = |name| std::env::var(name).ok();
            let uid = rustix::process::getuid().as_raw();
            Attribution {
                actor: Actor::Command { uid, user: variable("USER"), sudo_user: variable("SUDO_USER") },
                reason: None,
            }
        })
    }

    pub fn with_reason(reason: Option<String>) -> Attribution {
        Attribution { reason, ..Attribution::current() }
    }

    /// Makes this attribution the current one while `work` runs. A task that `work` spawns does not inherit it.
    pub fn scope<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, work)
    }
}

pub fn audit_record(connector: &Connector, command: &str, details: Value) -> Value {
    let Attribution { actor, reason } = Attribution::current();
    json!({
        "version": 1,
        "at": jiff::Timestamp::now().to_string(),
        "command": command,
        "connector": connector.name,
        "role": connector.postgres.conninfo.user,
        "actor": actor,
        "reason": reason,
        "details": details,
    })
}
