//! The arguments of `routes` and `sandbox`.

use std::ffi::OsString;

use clap::{Args, Subcommand};

const DEFAULT_TTL: &str = "2h";
const DEFAULT_DRAIN: &str = "30s";

#[derive(Subcommand)]
pub enum Routes {
    /// Serve it until SIGTERM or SIGINT. Any number of replicas may share the database
    Serve(Serve),
}

#[derive(Args)]
pub struct Serve {
    /// Where claims are kept: a libpq URL or key=value string
    #[arg(long, value_name = "URL", env = "OUTFALL_DATABASE", hide_env_values = true)]
    pub database: Option<String>,
    /// Where to serve it [default: 127.0.0.1:8084]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<String>,
    /// Serve HTTPS with this PEM certificate
    #[arg(long, value_name = "FILE")]
    pub tls_cert: Option<String>,
    /// The certificate's key
    #[arg(long, value_name = "FILE")]
    pub tls_key: Option<String>,
    /// Mirror the claims of Signadot's route server
    #[arg(long, value_name = "URL")]
    pub signadot: Option<String>,
    /// Mirror only these. May be given more than once [default: each workload that has a service's name]
    #[arg(long, value_name = "[NAMESPACE/]WORKLOAD=SERVICE", requires = "signadot", value_parser = pair)]
    pub signadot_service: Vec<(String, String)>,
}

#[derive(Args)]
pub struct Sandbox {
    #[command(subcommand)]
    pub action: Action,
    /// The route map, or a comma list of its replicas
    #[arg(long, global = true, value_name = "URL", env = "OUTFALL_ROUTES_URL", hide_env_values = true)]
    pub routes: Option<String>,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Action {
    /// Claim keys, and make a consumer group that starts at the topics' present end
    Create(Create),
    /// End the claims, wait for the drain, and delete the group. Exits 1 if records were left unhandled
    Release {
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        drain: Drain,
    },
    /// Create a sandbox, run a command with its variables set, and release it
    Exec {
        #[command(flatten)]
        create: Create,
        #[command(flatten)]
        drain: Drain,
        /// The consumer, or a test that starts it
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Show what is claimed
    List {
        /// Only this service's
        #[arg(long, value_name = "S")]
        service: Option<String>,
        /// Also those released within the last week
        #[arg(long)]
        all: bool,
    },
    /// Say which version owns a record, and why
    Explain {
        #[command(flatten)]
        service: Service,
        #[arg(long, value_name = "T")]
        topic: String,
        #[arg(long, value_name = "P")]
        partition: i32,
        #[arg(long, value_name = "O")]
        offset: i64,
    },
    /// Forget a service's offsets, after its topics were deleted or moved. Then restart its consumers
    Reset {
        #[command(flatten)]
        service: Service,
        /// Act without asking
        #[arg(long)]
        yes: bool,
    },
}

#[derive(Args)]
pub struct Service {
    /// The baseline's consumer group
    #[arg(long, value_name = "S", env = "OUTFALL_SERVICE", value_parser = trimmed)]
    pub service: String,
}

#[derive(Args)]
pub struct Which {
    /// The sandbox's name
    #[arg(value_parser = trimmed)]
    pub name: String,
    #[command(flatten)]
    pub service: Service,
}

#[derive(Args)]
pub struct Create {
    #[command(flatten)]
    pub which: Which,
    /// The topics that it reads
    #[arg(long, value_name = "T", required = true, num_args = 1.., value_delimiter = ',', value_parser = trimmed)]
    pub topic: Vec<String>,
    /// The routing keys that it takes
    #[arg(long, value_name = "K", required = true, num_args = 1.., value_delimiter = ',', value_parser = trimmed)]
    pub key: Vec<String>,
    /// Release it after this long. exec renews it while it runs
    #[arg(long, value_name = "TIME", default_value = DEFAULT_TTL, value_parser = seconds)]
    pub ttl: u32,
}

#[derive(Args)]
pub struct Drain {
    /// How long its consumers get to finish
    #[arg(long, value_name = "TIME", default_value = DEFAULT_DRAIN, value_parser = seconds)]
    pub drain: u32,
}

pub fn trimmed(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty()).ok_or("it is empty")
}

fn seconds(text: &str) -> Result<u32, &'static str> {
    let time = crate::config::parse_duration(text).ok_or("write it like 30s, 10m or 2h")?;
    Ok(time.as_secs_f64().ceil() as u32)
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (workload, service) = text.split_once('=').ok_or("write it like shop/billing-api=billing")?;
    Ok((trimmed(workload)?, trimmed(service)?))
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
