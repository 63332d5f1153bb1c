//! The arguments of `outfall routes` and `outfall sandbox`. The doc comments on clap's types are the help text.

use std::ffi::OsString;

use clap::{Args, Subcommand};

use crate::cli::shared_arguments::trimmed;
use crate::config::defaults::DEFAULT_ROUTE_MAP_LISTEN;
use crate::sandboxes::signadot::WorkloadMapping;

const DEFAULT_TTL: &str = "2h";
/// A CI job is often killed, and its sandbox should not outlive it for long.
const TEST_TTL: &str = "2m";
const DEFAULT_DRAIN: &str = "30s";

#[derive(Subcommand)]
pub enum RoutesCommand {
    /// Run the route map until SIGTERM or SIGINT. Any number of instances can share one database
    Serve(ServeArguments),
}

#[derive(Args)]
pub struct ServeArguments {
    /// The database that stores the claims, as a libpq URL or key=value string
    #[arg(long, value_name = "URL", env = "OUTFALL_DATABASE", hide_env_values = true)]
    pub database: Option<String>,
    #[arg(long, value_name = "ADDR")]
    #[arg(help = format!("The address to listen on [default: {DEFAULT_ROUTE_MAP_LISTEN}]"))]
    pub listen: Option<String>,
    /// Serve HTTPS with this PEM certificate
    #[arg(long, value_name = "FILE")]
    pub tls_cert: Option<String>,
    /// The private key of --tls-cert
    #[arg(long, value_name = "FILE")]
    pub tls_key: Option<String>,
    /// Mirror the routing rules of Signadot's route server at this URL
    #[arg(long, value_name = "URL")]
    pub signadot: Option<String>,
    /// Mirror this Signadot workload as this service. Repeat it for each workload to mirror [default: every
    /// workload, as the service with the same name]
    #[arg(long, value_name = "[NAMESPACE/]WORKLOAD=SERVICE", requires = "signadot", value_parser = workload_mapping)]
    pub signadot_service: Vec<WorkloadMapping>,
}

#[derive(Args)]
pub struct SandboxArguments {
    #[command(subcommand)]
    pub command: SandboxCommand,
    /// The route map's URL, or a comma-separated list of its instances
    #[arg(long, global = true, value_name = "URL", env = "OUTFALL_ROUTES_URL", hide_env_values = true)]
    pub routes: Option<String>,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum SandboxCommand {
    /// Claim routing keys, and create a consumer group that starts at the current end of the topics
    Create(CreateArguments),
    /// End the claims, wait for the drain, and delete the group. Exits with status 1 if a record was not handled
    Release {
        #[command(flatten)]
        sandbox: NameArguments,
        #[command(flatten)]
        drain: DrainArgument,
    },
    /// Create a sandbox, run a command in it, and release the sandbox when the command ends
    Exec {
        #[command(flatten)]
        create: CreateArguments,
        #[command(flatten)]
        drain: DrainArgument,
        /// The consumer, or a test that starts it. It gets OUTFALL_ROUTES_URL, OUTFALL_SERVICE and OUTFALL_SANDBOX
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Create a sandbox, wait until it is reading, run a test, and release the sandbox. This is the command for CI
    #[command(mut_arg("ttl", |ttl| ttl.default_value(TEST_TTL)))]
    Test(TestArguments),
    /// List the sandboxes, with their keys and topics
    List {
        /// List only the sandboxes of this service
        #[arg(long, value_name = "S")]
        service: Option<String>,
        /// Include the sandboxes that were released in the last week
        #[arg(long)]
        all: bool,
    },
    /// Show which version of a service owns a record, and why
    Explain {
        #[command(flatten)]
        service: ServiceArgument,
        /// The record's topic
        #[arg(long, value_name = "T")]
        topic: String,
        /// The record's partition
        #[arg(long, value_name = "P")]
        partition: i32,
        /// The record's offset
        #[arg(long, value_name = "O")]
        offset: i64,
    },
    /// Delete a service's seals and claims, after its topics were deleted or moved. Then restart its consumers
    Reset {
        #[command(flatten)]
        service: ServiceArgument,
        /// Do not ask for confirmation
        #[arg(long)]
        yes: bool,
    },
}

#[derive(Args)]
pub struct ServiceArgument {
    /// The service's name: the baseline's OUTFALL_SERVICE if it sets one, and otherwise its group.id
    #[arg(long, value_name = "S", env = "OUTFALL_SERVICE", value_parser = trimmed)]
    pub service: String,
}

#[derive(Args)]
pub struct NameArguments {
    /// The sandbox's name
    #[arg(value_parser = trimmed)]
    pub name: String,
    #[command(flatten)]
    pub of: ServiceArgument,
}

#[derive(Args)]
pub struct CreateArguments {
    #[command(flatten)]
    pub sandbox: NameArguments,
    /// The topics that the sandbox reads
    #[arg(long, value_name = "T", required = true, num_args = 1.., value_delimiter = ',', value_parser = trimmed)]
    pub topic: Vec<String>,
    /// The routing keys that the sandbox claims
    #[arg(long, value_name = "K", required = true, num_args = 1.., value_delimiter = ',', value_parser = trimmed)]
    pub key: Vec<String>,
    /// Release the sandbox after this long, unless it is renewed. `exec` and `test` renew it while they run
    #[arg(long, value_name = "TIME", default_value = DEFAULT_TTL, value_parser = seconds)]
    pub ttl: u32,
}

#[derive(Args)]
pub struct TestArguments {
    #[command(flatten)]
    pub create: CreateArguments,
    /// A shell command that runs the sandbox's consumer. Leave it out if the consumer is deployed elsewhere, with
    /// OUTFALL_SANDBOX set to the sandbox's name
    #[arg(long, value_name = "COMMAND")]
    pub consumer: Option<OsString>,
    /// How long to wait for the consumer to start reading
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = seconds)]
    pub start_timeout: u32,
    /// How long the claims stay open after the test, for events that are still on their way to Kafka
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = seconds)]
    pub linger: u32,
    #[command(flatten)]
    pub drain: DrainArgument,
    /// The test. It gets OUTFALL_ROUTES_URL, and the first --key as OUTFALL_ROUTING_KEY
    #[arg(last = true, required = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct DrainArgument {
    /// How long the sandbox's consumers get to commit the records that they still own
    #[arg(long = "drain", value_name = "TIME", default_value = DEFAULT_DRAIN, value_parser = seconds)]
    pub seconds: u32,
}

/// Parses a length of time, and rounds it up to whole seconds.
fn seconds(text: &str) -> Result<u32, &'static str> {
    let duration = crate::config::parse_duration(text).ok_or("write it like 30s, 10m or 2h")?;
    Ok(duration.as_secs_f64().ceil() as u32)
}

fn workload_mapping(text: &str) -> Result<WorkloadMapping, &'static str> {
    let (workload, service) = text.split_once('=').ok_or("write it like shop/billing-api=billing")?;
    Ok(WorkloadMapping { workload: trimmed(workload)?, service: trimmed(service)? })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sandboxes::ledger::DEFAULT_DRAIN_SECONDS;
    use crate::sandboxes::request::DEFAULT_TTL_SECONDS;

    #[test]
    fn the_defaults_are_those_of_the_route_maps_api() {
        assert_eq!(seconds(DEFAULT_TTL), Ok(DEFAULT_TTL_SECONDS));
        assert_eq!(seconds(DEFAULT_DRAIN).map(i64::from), Ok(DEFAULT_DRAIN_SECONDS));
    }
}
