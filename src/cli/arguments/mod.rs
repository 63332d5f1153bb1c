//! The command line. Its comments are the help text.

pub mod contracts;
pub mod inbox;
pub mod migrate;
pub mod routes;

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};

use crate::config::WorkerFlags;
use crate::event::Position;
use crate::ops::policy::{ClusterArn, Format};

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

fn duration(text: &str) -> Result<Duration, &'static str> {
    crate::config::duration(text).ok_or("write it like 90s or 10m")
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
    Contracts(contracts::Contracts),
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
    Migrate(migrate::Migrate),
    /// The route map, which says which version of a consumer owns which records
    #[command(subcommand)]
    Routes(routes::Routes),
    /// Let a test version of a consumer take the records with its routing keys
    Sandbox(routes::Sandbox),
    /// Work through what a consumer has parked: its dead letters and gaps
    #[command(subcommand)]
    Inbox(inbox::Inbox),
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
            Command::Routes(routes::Routes::Serve(serve)) => values.extend([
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
        use contracts::Contracts::{Asyncapi, Check, Diff, Readers, Register};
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

#[derive(Args)]
pub struct Reporting {
    /// Connector files, or folders of them
    #[arg(required = true, value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Changing {
    /// A connector file
    pub path: PathBuf,
    /// Act without asking
    #[arg(long)]
    pub yes: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Policy {
    /// A connector file
    pub path: PathBuf,
    /// SQL, kafka-acls.sh commands, or an IAM policy
    #[arg(long, ignore_case = true, value_parser = PossibleValuesParser::new(["postgres", "acl", "iam"]).map(format))]
    pub format: Format,
    /// For a reader of the topics in this group, instead of the connector
    #[arg(long, value_name = "GROUP")]
    pub consumer: Option<String>,
    /// With --consumer: add the right to write to this topic
    #[arg(long, value_name = "T", requires = "consumer")]
    pub dead_letter_topic: Option<String>,
    /// Add what tail, verify and the repair commands need, or with --consumer what `inbox` does
    #[arg(long)]
    pub operator: bool,
    /// This event topic, instead of all that fit the file. May be given more than once
    #[arg(long, value_name = "T")]
    pub topic: Vec<String>,
    /// acl, and a consumer's postgres: who gets the rights [default: sasl.username, or the group's name]
    #[arg(long)]
    pub principal: Option<String>,
    /// iam: the MSK cluster
    #[arg(long, value_name = "ARN")]
    pub cluster_arn: Option<ClusterArn>,
    /// iam: the RDS database's resource id
    #[arg(long, value_name = "ID", value_parser = resource_id)]
    pub db_resource_id: Option<String>,
}

fn format(name: String) -> Format {
    match &*name.to_lowercase() {
        "postgres" => Format::Postgres,
        "acl" => Format::Acl,
        _ => Format::Iam,
    }
}

fn resource_id(text: &str) -> Result<String, &'static str> {
    let is_id = text.contains('-') && text.trim().bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
    is_id
        .then(|| text.trim().to_owned())
        .ok_or("write it like db-ABCDEFGHIJKL01234 or cluster-ABCDEFGHIJKL01234")
}

#[derive(Args)]
pub struct Tail {
    /// A connector file
    pub path: PathBuf,
    /// Only records with this key
    #[arg(long, value_name = "K")]
    pub key: Option<String>,
    /// Only records with this routing key
    #[arg(long, value_name = "K")]
    pub routing_key: Option<String>,
    /// Start at the oldest record
    #[arg(long)]
    pub from_beginning: bool,
    /// Exit at the present end instead of waiting for more
    #[arg(long, requires = "from_beginning")]
    pub until_end: bool,
    /// Print one JSON object per record
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
#[command(group(clap::ArgGroup::new("way").required(true)))]
pub struct Recover {
    #[command(flatten)]
    pub changing: Changing,
    /// Make a new slot, and publish the rows that the topics lack
    #[arg(long, group = "way")]
    pub from_table: bool,
    /// Go on without the rows that are out of reach
    #[arg(long, group = "way")]
    pub accept_gap: bool,
    /// Go on from a slot that has no checkpoint
    #[arg(long, group = "way")]
    pub adopt_slot: bool,
    /// Keep the event at this position as a dead letter, and go on
    #[arg(long, group = "way", value_name = "POSITION")]
    pub dead_letter: Option<Position>,
    /// With --from-table: only the rows for which this SQL condition holds
    #[arg(long = "where", value_name = "SQL", conflicts_with_all = ["accept_gap", "adopt_slot", "dead_letter"])]
    pub condition: Option<String>,
}

#[derive(Args)]
pub struct Verify {
    /// A connector file
    pub path: PathBuf,
    /// Only the rows for which this SQL condition holds
    #[arg(long = "where", value_name = "SQL")]
    pub condition: Option<String>,
    /// The most ids to list of each kind. All are counted
    #[arg(long, value_name = "N", default_value_t = 1000)]
    pub max_ids: usize,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
#[command(group(clap::ArgGroup::new("rows").required(true)))]
pub struct Replay {
    #[command(flatten)]
    pub changing: Changing,
    /// The rows with this key
    #[arg(long, value_name = "K", group = "rows")]
    pub key: Option<String>,
    /// The rows for which this SQL condition holds
    #[arg(long = "where", value_name = "SQL", group = "rows")]
    pub condition: Option<String>,
    /// Publish to this topic instead of the rows' own
    #[arg(long, value_name = "T")]
    pub to_topic: Option<String>,
    /// Publish under this routing key instead of the rows' own
    #[arg(long, value_name = "K", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub routing_key: Option<String>,
}

#[derive(Subcommand)]
pub enum Sources {
    /// Allow a connector file without a source that the connector publishes
    Remove(SourceNames),
    /// Take back a `remove` that no worker has acted on yet
    Keep(SourceNames),
}

#[derive(Args)]
pub struct SourceNames {
    #[command(flatten)]
    pub changing: Changing,
    /// The source, as schema.table or messages.PREFIX. It can be given again
    #[arg(long, required = true)]
    pub table: Vec<String>,
}

#[derive(Args)]
pub struct Repartition {
    #[command(flatten)]
    pub changing: Changing,
    /// The topic, which must already have its new partitions
    #[arg(long, value_name = "T")]
    pub topic: String,
    /// How long to wait for the consumer groups
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = duration)]
    pub timeout: Duration,
    /// Do not wait for this consumer group. May be given more than once
    #[arg(long, value_name = "GROUP")]
    pub ignore_group: Vec<String>,
}

#[derive(Subcommand)]
pub enum DeadLetters {
    /// List the events that wait, with their causes
    List {
        /// A connector file
        path: PathBuf,
        #[command(flatten)]
        which: Which,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show them with their whole rows
    Show {
        /// A connector file
        path: PathBuf,
        #[command(flatten)]
        which: Which,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Try them again, and then the events that they hold
    Retry {
        /// A connector file
        path: PathBuf,
        #[command(flatten)]
        which: Which,
        /// Publish this file's bytes as the payload; - is standard input
        #[arg(long, value_name = "FILE")]
        payload: Option<PathBuf>,
        /// Correct another column. May be given more than once
        #[arg(long, value_name = "COLUMN=VALUE")]
        set: Vec<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Give them up, and publish the events that they hold
    Discard {
        #[command(flatten)]
        changing: Changing,
        #[command(flatten)]
        which: Which,
    },
}

#[derive(Args)]
#[group(multiple = false)]
pub struct Which {
    /// The event with this id
    #[arg(long)]
    pub id: Option<String>,
    /// The events with this key
    #[arg(long, value_name = "K")]
    pub key: Option<String>,
    /// The event at this position
    #[arg(long)]
    pub position: Option<Position>,
    /// All of them
    #[arg(long)]
    pub all: bool,
}
