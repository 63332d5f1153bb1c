//! `outfall sandbox`: a client of the route map.

use std::time::{Duration, Instant};

use outfall_core::fault::{Class, Code, Fault};
use outfall_core::text::{counted, printable, quoted, shell_word};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::arguments::{self, Action, Create, Service, Which};
use super::exec;
use crate::cli::consent;
use crate::cli::output::{CommandError, Exit, print, print_json, print_stderr};
use crate::config::WorkerSettings;
use crate::sandboxes::explain::Explanation;
use crate::sandboxes::ledger::{Sandbox, State};
use crate::sandboxes::lifecycle::Standing;
use crate::sandboxes::remote::RouteServerClient;
use crate::sandboxes::request::{Creation, Release};
use crate::support::urls::escape;

/// Beyond the listener's own limit on a request.
const TIMEOUT: Duration = Duration::from_secs(35);
/// An outage of the route map that is shorter is sat out.
const PATIENCE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(100);
/// A consumer that was killed stays in its group for `session.timeout.ms`, which is 45 s by default.
pub const CLOSING_TIMEOUT: Duration = Duration::from_secs(90);

pub struct Client {
    remote: RouteServerClient,
    url: String,
    pub(super) is_json: bool,
}

pub async fn run(arguments: arguments::Sandbox, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let url = arguments.routes.filter(|url| !url.trim().is_empty());
    let url = url.ok_or_else(|| {
        Fault::new(Code::File, "no route map is named", "Give --routes, or set OUTFALL_ROUTES_URL.")
    })?;
    let client = Client {
        remote: RouteServerClient::new(&url, settings.api_token()?, TIMEOUT)?,
        url,
        is_json: arguments.json,
    };
    match arguments.action {
        Action::Create(create) => {
            let sandbox = client.create(&create).await?;
            client.show(&sandbox, || {
                let variables =
                    client.variables(&sandbox).map(|(name, value)| format!(" {name}={}", shell_word(value)));
                format!("{}Start its consumer with:\n {}\n", describe(&sandbox), variables.concat())
            })
        }
        Action::Release { which: Which { name, service }, drain } => {
            let sandbox = client.release(&service.service, &name, drain.drain).await?;
            client.conclude(&sandbox, drain.drain).await
        }
        Action::Exec { create, drain, command } => exec::run(&client, &create, drain.drain, &command).await,
        Action::List { service, all } => {
            let only =
                service.map_or(String::new(), |service| format!("&service={}", escape(service.trim())));
            let found: Vec<Sandbox> = client.call(format!("/v1/sandboxes?all={all}{only}"), None).await?;
            client.show(&found, || {
                if found.is_empty() { "No sandboxes.\n".into() } else { found.iter().map(describe).collect() }
            })
        }
        Action::Explain { service: Service { service }, topic, partition, offset } => {
            let path = format!(
                "{}/explain?topic={}&partition={partition}&offset={offset}",
                path_of(&service),
                escape(topic.trim())
            );
            let found: Explanation = client.call(path, None).await?;
            client.show(&found, || printable(format!("{}: {}.", found.owner, found.reason).as_bytes()) + "\n")
        }
        Action::Reset { service: Service { service }, yes } => {
            print_stderr(&format!(
                "This forgets every seal and claim of {}. Records that were its sandboxes' become the baseline's.\n",
                quoted(&service)
            ));
            if !yes && !consent::is_confirmed(&service) {
                print_stderr("Nothing was done. Add --yes to act.\n");
                return Ok(Exit::Failed);
            }
            client.call::<Value>(format!("{}/reset", path_of(&service)), Some(json!({}))).await?;
            client.show(&json!({ "service": service, "done": true }), || {
                "Done. Now restart the service's consumers.\n".into()
            })
        }
    }
}

fn path_of(service: &str) -> String {
    format!("/v1/services/{}", escape(service))
}

fn path_by_name(service: &str, name: &str) -> String {
    format!("{}/sandboxes/{}", path_of(service), escape(name))
}

pub fn path_to(sandbox: &Sandbox) -> String {
    path_by_name(&sandbox.service, &sandbox.id)
}

pub fn describe(sandbox: &Sandbox) -> String {
    let list = |names: &std::collections::BTreeSet<String>| {
        Vec::from_iter(names.iter().map(|name| &**name)).join(", ")
    };
    let time = sandbox.until.and_then(|at| jiff::Timestamp::from_second(at).ok());
    let until = match (sandbox.state, time) {
        (State::Closing | State::Released, Some(time)) => format!("since {time}"),
        (_, Some(time)) => format!("until {time}"),
        (_, None) => "for as long as Signadot has it".into(),
    };
    let lines = [
        format!(
            "{} of {}: {} {until}",
            sandbox.name,
            sandbox.service,
            json!(sandbox.state).as_str().unwrap_or_default()
        ),
        format!("  sandbox  {}", sandbox.id),
        format!("  group    {}", sandbox.group),
        format!("  keys     {}", list(&sandbox.keys)),
        format!("  topics   {}", list(&sandbox.topics)),
    ];
    lines.map(|line| printable(line.as_bytes()) + "\n").concat()
}

impl Client {
    pub(super) async fn call<T: DeserializeOwned + Send + 'static>(
        &self,
        path: String,
        body: Option<Value>,
    ) -> Result<T, Fault> {
        let began = Instant::now();
        loop {
            match self.remote.call(path.clone(), body.clone()).await {
                Err(fault) if fault.class == Class::Retry && began.elapsed() < PATIENCE => {
                    tokio::time::sleep(2 * POLL).await
                }
                outcome => return outcome,
            }
        }
    }

    fn show(
        &self,
        value: &impl serde::Serialize,
        text: impl FnOnce() -> String,
    ) -> Result<Exit, CommandError> {
        if self.is_json { print_json(value) } else { print(&text()) }.map(|_| Exit::Done)
    }

    pub(super) fn variables<'a>(&'a self, sandbox: &'a Sandbox) -> [(&'static str, &'a str); 3] {
        [
            ("OUTFALL_ROUTES_URL", &self.url),
            ("OUTFALL_SERVICE", &sandbox.service),
            ("OUTFALL_SANDBOX", &sandbox.id),
        ]
    }

    pub(super) async fn create(&self, Create { which, topic, key, ttl }: &Create) -> Result<Sandbox, Fault> {
        let (topics, keys) = (topic.iter().cloned().collect(), key.iter().cloned().collect());
        let creation = Creation { name: which.name.clone(), topics, keys, ttl_seconds: Some(*ttl) };
        self.call(format!("{}/sandboxes", path_of(&which.service.service)), Some(json!(creation))).await
    }

    /// Only ends the claims. The name is looked up first, so that a repeated request cannot hit a successor.
    pub(super) async fn release(&self, service: &str, name: &str, drain: u32) -> Result<Sandbox, Fault> {
        let found: Sandbox = self.call(path_by_name(service, name), None).await?;
        self.call(format!("{}/release", path_to(&found)), Some(json!(Release { drain_seconds: Some(drain) })))
            .await
    }

    /// Gives up after `timeout`, and returns how things then stand.
    pub(super) async fn wait_for(
        &self,
        sandbox: &Sandbox,
        state: State,
        timeout: Duration,
    ) -> Result<Standing, Fault> {
        let began = Instant::now();
        loop {
            let standing: Standing = self.call(path_to(sandbox), None).await?;
            if standing.sandbox.state >= state || began.elapsed() >= timeout {
                return Ok(standing);
            }
            tokio::time::sleep(POLL).await;
        }
    }

    /// Waits for the end of a release, and reports it.
    async fn conclude(&self, sandbox: &Sandbox, drain: u32) -> Result<Exit, CommandError> {
        let standing = self
            .wait_for(sandbox, State::Released, Duration::from_secs(drain.into()) + CLOSING_TIMEOUT)
            .await?;
        self.show(&standing, || report(&standing))?;
        Ok(exit_of(&standing))
    }
}

/// A release has succeeded if the group is gone and nothing was abandoned.
pub fn exit_of(Standing { sandbox, leftovers }: &Standing) -> Exit {
    if sandbox.state == State::Released && leftovers.size() == 0 { Exit::Done } else { Exit::Failed }
}

pub fn report(Standing { sandbox, leftovers }: &Standing) -> String {
    let (id, group) = (quoted(&sandbox.id), quoted(&sandbox.group));
    let mut text = match sandbox.state {
        State::Released => format!("The sandbox {id} is released, and its group is deleted.\n"),
        State::Closing => format!(
            "The claims of {id} have ended, but the group {group} is still there. It is deleted once its consumers have stopped.\n"
        ),
        _ => {
            return format!(
                "The claims of {id} have ended, but the route map has not been able to finish its drain. It keeps trying, and its log says why.\n"
            );
        }
    };
    if leftovers.abandoned_count > 0 {
        text += &format!(
            "It abandoned {}, which no other version will handle:\n",
            counted(leftovers.abandoned_count, "record")
        );
    }
    for record in &leftovers.abandoned {
        let line = format!(
            "  {} [{}] @{}  key={}  id={}",
            record.topic,
            record.partition,
            record.offset.0,
            record.key,
            record.id.as_deref().unwrap_or("(none)")
        );
        text += &(printable(line.as_bytes()) + "\n");
    }
    if leftovers.abandoned_count > leftovers.abandoned.len() as u64 {
        text += "  and more\n";
    }
    if leftovers.expired_offsets > 0 {
        text += &format!(
            "Kafka dropped {} before it had read them. Any of them may have been its own.\n",
            counted(leftovers.expired_offsets, "offset")
        );
    }
    text
}
