//! The list of commands and the global flags. The doc comments on clap's types are the help text.
//!
//! Worker settings have no `default_value` here, because clap's default would override an environment
//! variable or the settings file. Their help text states the default instead.

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use super::shared_arguments::{ChangeArguments, ReportArguments};
use crate::config::WorkerFlags;
use crate::config::defaults::{
    DEFAULT_LISTEN, DEFAULT_LOG_FORMAT, DEFAULT_LOG_LEVEL, DEFAULT_SECRETS_FOLDER,
};
use crate::dead_letters::arguments::DeadLetters;
use crate::dead_letters::replay_command::Replay;
use crate::debezium::migrate;
use crate::kafka::DEFAULT_CONNECTORS_TOPIC;
use crate::ops::policy::command::Policy;
use crate::ops::recover::command::Recover;
use crate::ops::repartition::command::Repartition;
use crate::ops::resync::command::Resync;
use crate::ops::sources::command::{SourceNames, Sources};
use crate::ops::tail::command::Tail;
use crate::ops::trace::command::Trace;
use crate::ops::verify::command::Verify;
use crate::sandboxes::command::arguments::{RoutesCommand, SandboxArguments};
use crate::{contracts, inbox};

/// Publishes a Postgres outbox to Kafka: exactly once, in order per entity, with routing-key headers.
#[derive(Parser)]
#[command(
    name = "outfall",
    version,
    after_help = "Exit status: 0 on success, 1 if the command failed or found a problem, 2 if an argument or a file is invalid."
)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// A TOML file of worker settings. Flags and OUTFALL_* variables override it
    #[arg(
        long,
        global = true,
        value_name = "FILE",
        env = "OUTFALL_SETTINGS",
        help_heading = "Worker settings"
    )]
    pub settings: Option<PathBuf>,
    #[arg(long, global = true, value_name = "FORMAT", help_heading = "Worker settings")]
    #[arg(help = format!("The format of the log: text or json [default: {DEFAULT_LOG_FORMAT}]"))]
    pub log_format: Option<String>,
    #[arg(long, global = true, value_name = "LEVEL", help_heading = "Worker settings")]
    #[arg(help = format!("The lowest level to log: error, warn, info or debug [default: {DEFAULT_LOG_LEVEL}]"))]
    pub log_level: Option<String>,
    /// Kafka's brokers, as host:port,host:port. A connector file that names its own brokers uses those
    #[arg(long, global = true, value_name = "LIST", help_heading = "Worker settings")]
    pub brokers: Option<String>,
    /// TLS, SASL or IAM settings for --brokers: a file with the [kafka] and [aws] sections of a connector file.
    /// `routes serve` also reads [postgres] from it
    #[arg(long, global = true, value_name = "FILE", help_heading = "Worker settings")]
    pub logins: Option<String>,
    /// The key converter for a Debezium config that names none: string, bytes, json or json-with-schema
    #[arg(long, global = true, value_name = "NAME", help_heading = "Worker settings")]
    pub key_converter: Option<String>,
    /// The value converter for a Debezium config that names none: string, bytes, json or json-with-schema
    #[arg(long, global = true, value_name = "NAME", help_heading = "Worker settings")]
    pub value_converter: Option<String>,
    /// A Kafka Connect worker's properties file. A Debezium config that names no converter inherits the worker's
    #[arg(long, global = true, value_name = "FILE", help_heading = "Worker settings")]
    pub connect_properties: Option<String>,
    /// The release of Debezium whose defaults apply to a Debezium config, such as 2.7
    #[arg(long, global = true, value_name = "VERSION", help_heading = "Worker settings")]
    pub debezium_version: Option<String>,
    #[arg(long, global = true, value_name = "FOLDER", help_heading = "Worker settings")]
    #[arg(help = format!("Where the Kubernetes Secrets of a Strimzi config are mounted [default: {DEFAULT_SECRETS_FOLDER}]"))]
    pub secrets_folder: Option<String>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run connectors until SIGTERM or SIGINT
    Run {
        /// Connector files, or folders of them. Optional with --brokers, which also runs the connectors created
        /// through the Kafka Connect API
        #[arg(value_name = "PATH")]
        paths: Vec<PathBuf>,
        #[arg(long, value_name = "ADDR")]
        #[arg(help = format!(
            "The address for the console, health checks, metrics and the Kafka Connect API, or `off` [default: {DEFAULT_LISTEN}]"
        ))]
        listen: Option<String>,
        /// Serve HTTPS with this PEM certificate
        #[arg(long, value_name = "FILE")]
        tls_cert: Option<String>,
        /// The private key of --tls-cert
        #[arg(long, value_name = "FILE")]
        tls_key: Option<String>,
        /// Exit once everything that was committed before the start is published, and confirmed to Postgres
        #[arg(long, requires = "paths")]
        until_caught_up: bool,
        /// The environment variables that a config sent to the API may read, as NAME,PREFIX*
        #[arg(long, value_name = "LIST")]
        allow_env: Option<String>,
        /// The folders whose files a config sent to the API may read, separated by commas
        #[arg(long, value_name = "LIST")]
        allow_files: Option<String>,
        #[arg(long, value_name = "TOPIC")]
        #[arg(help = format!("The topic through which workers share connectors [default: {DEFAULT_CONNECTORS_TOPIC}]"))]
        connectors_topic: Option<String>,
        /// This worker's name in the API [default: its host and port]
        #[arg(long, value_name = "ID")]
        worker_id: Option<String>,
        /// The route map whose sandboxes the console shows
        #[arg(long, value_name = "URL")]
        routes_url: Option<String>,
    },
    /// Print a connector file for a database's outbox, or the SQL to create an outbox. Needs --brokers
    #[command(
        override_usage = "outfall init --brokers <LIST> [OPTIONS] <URL>",
        after_help = "The connector file names Kafka's brokers, so give --brokers or set OUTFALL_BROKERS."
    )]
    Init {
        /// The database, as a libpq URL or key=value string
        url: String,
        /// The connector's name [default: the database's name]
        #[arg(long)]
        name: Option<String>,
        /// The outbox table [default: every table with "outbox" in its name, or of a known framework]
        #[arg(long)]
        table: Option<String>,
    },
    /// Print the SQL for the outbox, outfall.emit(), the consumers' inbox and Outfall's own tables
    Sql,
    /// Check files, Postgres and Kafka without changing them, and list every problem with its fix
    Check(ReportArguments),
    /// Show each connector's state, lag and retained WAL
    Status {
        #[command(flatten)]
        reporting: ReportArguments,
        #[arg(long, value_name = "ADDR")]
        #[arg(help = format!("The address of a running worker to ask for rates, or `off` [default: {DEFAULT_LISTEN}]"))]
        listen: Option<String>,
        /// The worker's own PEM certificate. Connect to the worker by HTTPS, and trust only this certificate
        #[arg(long, value_name = "FILE")]
        tls_cert: Option<String>,
        /// Also show the settings that the Kafka client actually uses, with secrets masked
        #[arg(long)]
        effective_config: bool,
    },
    /// Print the minimum permissions for a connector, or for a consumer of its topics
    Policy(Policy),
    /// Check, register and compare the schemas of events, and list their readers
    #[command(subcommand)]
    Contracts(contracts::arguments::ContractsCommand),
    /// Show published records with their headers
    Tail(Tail),
    /// Find one event: in its table, in the slot, among the dead letters or in Kafka
    Trace(Trace),
    /// Compare the outboxes and tables with their topics, and list the ids and keys that are wrong
    Verify(Verify),
    /// Publish selected rows again
    Replay(Replay),
    /// Publish a table's rows again, and deletes for the keys that only its topic has
    Resync(Resync),
    /// List, retry or discard the events that could not be published
    #[command(subcommand)]
    DeadLetters(DeadLetters),
    /// Start using a topic's new partition count, once its consumers have caught up
    Repartition(Repartition),
    /// Confirm that a connector may stop publishing a table, or undo that confirmation
    #[command(subcommand)]
    Sources(Sources),
    /// Repair a connector that a fault has stopped
    Recover(Recover),
    /// Retire a connector by removing its slot, its checkpoint, and any publication that Outfall created
    Drop(ChangeArguments),
    /// Migrate from a running Debezium connector to Outfall, or back
    #[command(subcommand)]
    Migrate(migrate::arguments::Migrate),
    /// Run the route map, which stores which version of a consumer owns which records
    #[command(subcommand)]
    Routes(RoutesCommand),
    /// Manage sandboxes: test versions of a consumer that handle only the records with their routing keys
    Sandbox(SandboxArguments),
    /// List and resolve a consumer's dead letters and gaps, and prune its inbox
    #[command(subcommand)]
    Inbox(inbox::arguments::InboxCommand),
    /// Print the completion script for a shell
    Completions {
        /// The shell
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Write the man pages, one for each command, into a folder
    Man {
        /// The folder, which is created if it does not exist
        folder: PathBuf,
    },
}

impl Arguments {
    /// Collects the flags that are worker settings, each under its key in the settings file.
    pub fn worker_flags(&self) -> WorkerFlags {
        let mut values = vec![
            ("log_format", &self.log_format),
            ("log_level", &self.log_level),
            ("brokers", &self.brokers),
            ("logins", &self.logins),
            ("key_converter", &self.key_converter),
            ("value_converter", &self.value_converter),
            ("connect_properties", &self.connect_properties),
            ("debezium_version", &self.debezium_version),
            ("secrets_folder", &self.secrets_folder),
        ];
        match &self.command {
            Command::Run {
                listen,
                tls_cert,
                tls_key,
                allow_env,
                allow_files,
                connectors_topic,
                worker_id,
                routes_url,
                ..
            } => values.extend([
                ("listen", listen),
                ("tls_cert", tls_cert),
                ("tls_key", tls_key),
                ("allow_env", allow_env),
                ("allow_files", allow_files),
                ("connectors_topic", connectors_topic),
                ("worker_id", worker_id),
                ("routes_url", routes_url),
            ]),
            Command::Trace(trace) => values.push(("routes_url", &trace.routes_url)),
            Command::Status { listen, tls_cert, .. } => {
                values.extend([("listen", listen), ("tls_cert", tls_cert)])
            }
            Command::Routes(RoutesCommand::Serve(serve)) => values.extend([
                ("listen", &serve.listen),
                ("tls_cert", &serve.tls_cert),
                ("tls_key", &serve.tls_key),
            ]),
            _ => {}
        }
        WorkerFlags {
            settings: self.settings.clone(),
            values: values.into_iter().map(|(key, value)| (key, value.clone())).collect(),
            is_route_map: matches!(self.command, Command::Routes(_)),
        }
    }
}

impl Command {
    /// The connector file, if the command takes exactly one. Faults put its path in the commands that they suggest.
    pub fn file(&self) -> Option<&PathBuf> {
        use DeadLetters::{Discard, List, Retry, Show};

        use crate::contracts::arguments::ContractsCommand::{
            Asyncapi, Check, Diff, Readers, Register, Rename, Validate,
        };
        match self {
            Command::Policy(Policy { path, .. })
            | Command::Tail(Tail { path, .. })
            | Command::Trace(Trace { path, .. })
            | Command::Verify(Verify { path, .. })
            | Command::Contracts(
                Check { path, .. }
                | Register { path, .. }
                | Readers { path, .. }
                | Asyncapi { path }
                | Rename(contracts::arguments::Rename { path, .. })
                | Validate(contracts::arguments::Validate { path, .. }),
            )
            | Command::DeadLetters(List { path, .. } | Show { path, .. } | Retry { path, .. }) => Some(path),
            Command::Replay(Replay { changing, .. })
            | Command::Resync(Resync { changing, .. })
            | Command::Repartition(Repartition { changing, .. })
            | Command::Recover(Recover { changing, .. })
            | Command::Sources(
                Sources::Remove(SourceNames { changing, .. }) | Sources::Keep(SourceNames { changing, .. }),
            )
            | Command::DeadLetters(Discard { changing, .. })
            | Command::Drop(changing) => Some(&changing.path),
            Command::Run { .. }
            | Command::Init { .. }
            | Command::Sql
            | Command::Completions { .. }
            | Command::Man { .. }
            | Command::Routes(_)
            | Command::Migrate(_)
            | Command::Sandbox(_)
            | Command::Inbox(_)
            | Command::Contracts(Diff { .. })
            | Command::Check(_)
            | Command::Status { .. } => None,
        }
    }
}
