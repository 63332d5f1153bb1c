//! The command line. Its comments are the help text.

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use super::shared_arguments::{Changing, Reporting};
use crate::config::WorkerFlags;
use crate::dead_letters::arguments::DeadLetters;
use crate::dead_letters::replay_command::Replay;
use crate::debezium::migrate;
use crate::ops::policy::command::Policy;
use crate::ops::recover::command::Recover;
use crate::ops::repartition::command::Repartition;
use crate::ops::sources::command::{SourceNames, Sources};
use crate::ops::tail::command::Tail;
use crate::ops::verify::command::Verify;
use crate::sandboxes::command;
use crate::{contracts, inbox};

/// Publishes a Postgres outbox to Kafka: exactly once, in order per entity, with routing-key headers.
#[derive(Parser)]
#[command(
    name = "outfall",
    version,
    after_help = "Exit status: 0 done; 1 failed, or found a problem; 2 wrong arguments or files."
)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// A TOML file of worker settings. Flags and OUTFALL_* variables win over it
    #[arg(
        long,
        global = true,
        value_name = "FILE",
        env = "OUTFALL_SETTINGS",
        help_heading = "Worker settings"
    )]
    pub settings: Option<PathBuf>,
    /// text or json [default: text]
    #[arg(long, global = true, value_name = "FORMAT", help_heading = "Worker settings")]
    pub log_format: Option<String>,
    /// error, warn, info or debug [default: info]
    #[arg(long, global = true, value_name = "LEVEL", help_heading = "Worker settings")]
    pub log_level: Option<String>,
    /// Kafka's brokers, as host:port,host:port, where a file names none
    #[arg(long, global = true, value_name = "LIST", help_heading = "Worker settings")]
    pub brokers: Option<String>,
    /// For TLS, SASL or IAM to those brokers: a file with the [kafka] and [aws] of a connector file
    #[arg(long, global = true, value_name = "FILE", help_heading = "Worker settings")]
    pub logins: Option<String>,
    /// Where a Debezium config names none: string, bytes, json or json-with-schema
    #[arg(long, global = true, value_name = "NAME", help_heading = "Worker settings")]
    pub key_converter: Option<String>,
    /// The same, for values
    #[arg(long, global = true, value_name = "NAME", help_heading = "Worker settings")]
    pub value_converter: Option<String>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run connectors until SIGTERM or SIGINT
    Run {
        /// Connector files, or folders of them. A worker with --brokers needs none
        #[arg(value_name = "PATH")]
        paths: Vec<PathBuf>,
        /// Where to serve the console, health, metrics and the Kafka Connect API, or off [default: 127.0.0.1:8083]
        #[arg(long, value_name = "ADDR")]
        listen: Option<String>,
        /// Serve HTTPS with this PEM certificate
        #[arg(long, value_name = "FILE")]
        tls_cert: Option<String>,
        /// The certificate's key
        #[arg(long, value_name = "FILE")]
        tls_key: Option<String>,
        /// Exit once all that was committed before the start is published and confirmed
        #[arg(long, requires = "paths")]
        until_caught_up: bool,
        /// The variables that a config from the API may read, as NAME,PREFIX*
        #[arg(long, value_name = "LIST")]
        allow_env: Option<String>,
        /// The folders whose files it may read
        #[arg(long, value_name = "LIST")]
        allow_files: Option<String>,
        /// Where workers share their connectors [default: outfall.connectors]
        #[arg(long, value_name = "TOPIC")]
        connectors_topic: Option<String>,
        /// What the API calls this worker [default: its host and port]
        #[arg(long, value_name = "ID")]
        worker_id: Option<String>,
        /// The route map whose sandboxes the console shows
        #[arg(long, value_name = "URL", alias = "routes")]
        routes_url: Option<String>,
    },
    /// Print a connector file for a database's outbox, or the SQL for a new outbox
    Init {
        /// A libpq URL or key=value string
        url: String,
        /// The connector's name [default: the database's]
        #[arg(long)]
        name: Option<String>,
        /// The outbox [default: every table with "outbox" in its name]
        #[arg(long)]
        table: Option<String>,
    },
    /// Print the SQL for the outbox, outfall.emit(), the consumers' inbox and the working tables
    Sql,
    /// Check files, Postgres and Kafka without changing them, and list every problem with its fix
    Check(Reporting),
    /// Show state, lag and retained WAL
    Status {
        #[command(flatten)]
        reporting: Reporting,
        /// The address of a worker to ask for rates, or off [default: 127.0.0.1:8083]
        #[arg(long, value_name = "ADDR")]
        listen: Option<String>,
        /// Ask by HTTPS, and trust only this PEM certificate: the worker's own
        #[arg(long, value_name = "FILE")]
        tls_cert: Option<String>,
        /// Also show the settings that the Kafka client really has, with secrets masked
        #[arg(long)]
        effective_config: bool,
    },
    /// Print the least rights that a connector, or a consumer of its topics, needs
    Policy(Policy),
    /// Hold events to schemas: check and register them, compare two, and see who reads what
    #[command(subcommand)]
    Contracts(contracts::arguments::ContractsCommand),
    /// Show published records with their headers
    Tail(Tail),
    /// Compare the outboxes with the topics, and list the ids that are wrong
    Verify(Verify),
    /// Publish chosen rows again
    Replay(Replay),
    /// Work through the events that could not be published
    #[command(subcommand)]
    DeadLetters(DeadLetters),
    /// Move to a topic's new partition count, once its consumers have caught up
    Repartition(Repartition),
    /// Agree to stop publishing a table, or take that back
    #[command(subcommand)]
    Sources(Sources),
    /// Get a stopped connector going again
    Recover(Recover),
    /// Retire a connector: its slot, its publication and its checkpoint
    Drop(Changing),
    /// Move from a live Debezium connector to a connector file, and back
    #[command(subcommand)]
    Migrate(migrate::arguments::Migrate),
    /// The route map, which says which version of a consumer owns which records
    #[command(subcommand)]
    Routes(command::arguments::Routes),
    /// Let a test version of a consumer take the records with its routing keys
    Sandbox(command::arguments::Sandbox),
    /// Work through what a consumer has parked: its dead letters and gaps
    #[command(subcommand)]
    Inbox(inbox::arguments::Inbox),
    /// Print a shell's completions
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Write the man pages, one for each command, into a folder
    Man { folder: PathBuf },
}

impl Arguments {
    pub fn worker_flags(&self) -> WorkerFlags {
        let mut values = vec![
            ("log_format", &self.log_format),
            ("log_level", &self.log_level),
            ("brokers", &self.brokers),
            ("logins", &self.logins),
            ("key_converter", &self.key_converter),
            ("value_converter", &self.value_converter),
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
            Command::Status { listen, tls_cert, .. } => {
                values.extend([("listen", listen), ("tls_cert", tls_cert)])
            }
            Command::Routes(command::arguments::Routes::Serve(serve)) => values.extend([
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
    /// The connector file of a command that takes only one.
    pub fn file(&self) -> Option<&PathBuf> {
        use DeadLetters::{Discard, List, Retry, Show};

        use crate::contracts::arguments::ContractsCommand::{Asyncapi, Check, Diff, Readers, Register};
        match self {
            Command::Policy(Policy { path, .. })
            | Command::Tail(Tail { path, .. })
            | Command::Verify(Verify { path, .. })
            | Command::Contracts(
                Check { path, .. } | Register { path, .. } | Readers { path, .. } | Asyncapi { path },
            )
            | Command::DeadLetters(List { path, .. } | Show { path, .. } | Retry { path, .. }) => Some(path),
            Command::Replay(Replay { changing, .. })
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
