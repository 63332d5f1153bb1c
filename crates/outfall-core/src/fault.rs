//! The one error type that reaches users: what went wrong, and what to do about it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::event::Position;

/// An error with a code, a cause and a fix. It never holds a secret or a payload.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    pub class: Class,
    pub code: Code,
    /// What went wrong. It starts in lower case and has no final full stop.
    pub cause: String,
    /// What the user should do, in whole sentences.
    pub fix: String,
    /// The position of the event that caused the fault, if one event did.
    #[serde(skip)]
    pub position: Option<Position>,
    #[serde(skip)]
    pub reason: Reason,
}

/// The part of a fault's cause that code acts on. Code never matches on the text of a fault, so any
/// message can be reworded without a change of behaviour.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Reason {
    /// The fault's [`Code`] says all that code needs to know.
    #[default]
    Other,
    /// Postgres answered with this SQLSTATE.
    Sqlstate(Box<str>),
    /// The replication stream sent nothing for longer than its limit.
    StreamSilent,
    /// An event breaks its contract, but the contracts' files have changed since they were last read.
    ContractsChanged,
    /// A `[[contract]]`, or a file that it names, is invalid. The rest of the connector file can still be used.
    InvalidContract,
    /// Two connectors have the same name, slot, checkpoint topic or transactional id.
    Conflict,
    /// The registry has given out an id that this worker knows for another schema.
    RegistryReplaced,
    /// A role lacks a permission. The fault's fix points to `outfall policy`, which needs a connector file.
    /// `grant` is the fix without that pointer.
    MissingPermission { grant: Box<str> },
}

/// Whether a fault is retried or stops the connector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Class {
    /// The fault should clear without anyone's help.
    Retry,
    /// Someone must fix the cause.
    NeedsPerson,
}

macro_rules! codes {
    ($($code:ident $name:literal $class:ident,)*) => {
        /// The kind of a fault. Its name appears in logs and metrics, and is the title of its runbook.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum Code { $(#[serde(rename = $name)] $code,)* }

        impl Code {
            pub const ALL: &[Code] = &[$(Code::$code,)*];

            pub fn name(self) -> &'static str {
                match self { $(Code::$code => $name,)* }
            }

            /// The one place that chooses between retrying and stopping.
            pub fn class(self) -> Class {
                match self { $(Code::$code => Class::$class,)* }
            }
        }
    };
}

codes! {
    PostgresUnavailable "postgres-unavailable" Retry,
    KafkaUnavailable "kafka-unavailable" Retry,
    RouteMapUnavailable "route-map-unavailable" Retry,
    RegistryUnavailable "registry-unavailable" Retry,
    OauthUnavailable "oauth-unavailable" Retry,
    Fenced "fenced" Retry,
    Internal "internal" Retry,
    File "file" NeedsPerson,
    Tls "tls" NeedsPerson,
    AwsCredentials "aws-credentials" NeedsPerson,
    OauthDenied "oauth-denied" NeedsPerson,
    PostgresSetup "postgres-setup" NeedsPerson,
    PostgresDenied "postgres-denied" NeedsPerson,
    SynchronousStandby "synchronous-standby" NeedsPerson,
    Table "table" NeedsPerson,
    Publication "publication" NeedsPerson,
    OldRows "old-rows" NeedsPerson,
    KafkaSetup "kafka-setup" NeedsPerson,
    KafkaDenied "kafka-denied" NeedsPerson,
    Topic "topic" NeedsPerson,
    Registry "registry" NeedsPerson,
    Contract "contract" NeedsPerson,
    SchemaRefused "schema-refused" NeedsPerson,
    BadEvent "bad-event" NeedsPerson,
    DeadLetterLimit "dead-letter-limit" NeedsPerson,
    DeadLettersLost "dead-letters-lost" NeedsPerson,
    ConsumersBehind "consumers-behind" NeedsPerson,
    OtherDatabase "other-database" NeedsPerson,
    NoCheckpoint "no-checkpoint" NeedsPerson,
    UnreadableCheckpoint "unreadable-checkpoint" NeedsPerson,
    SlotLost "slot-lost" NeedsPerson,
    SlotAhead "slot-ahead" NeedsPerson,
    SlotInvalidated "slot-invalidated" NeedsPerson,
    Restored "restored" NeedsPerson,
    PublicationLost "publication-lost" NeedsPerson,
    PublicationChanged "publication-changed" NeedsPerson,
    TopicReplaced "topic-replaced" NeedsPerson,
    SourceMissing "source-missing" NeedsPerson,
    NameClash "name-clash" NeedsPerson,
    MessageTrust "message-trust" NeedsPerson,
    BackfillLost "backfill-lost" NeedsPerson,
    UnfinishedRecovery "unfinished-recovery" NeedsPerson,
    HandedBack "handed-back" NeedsPerson,
    Connect "connect" NeedsPerson,
    Protocol "protocol" NeedsPerson,
    NotFound "not-found" NeedsPerson,
    Claim "claim" NeedsPerson,
}

impl Fault {
    /// A placeholder for the connector file's path in a fix. Modules that do not know the path write this,
    /// and [`Fault::for_file`] replaces it.
    pub const FILE: &str = "<file>";

    /// The two ways to continue after a gap. [`Fault::without_tables`] replaces this text inside a longer fix.
    pub const GAP_FIX: &str = "Run `outfall recover <file> --from-table` to publish the rows that the topics lack, \
        or `outfall recover <file> --accept-gap` to continue without them.";

    pub fn new(code: Code, cause: impl Into<String>, fix: impl Into<String>) -> Fault {
        Fault {
            class: code.class(),
            code,
            cause: cause.into(),
            fix: fix.into(),
            position: None,
            reason: Reason::Other,
        }
    }

    /// A fault about a missing permission. Its fix is `grant` and then a pointer to `outfall policy`.
    pub fn missing_permission(
        code: Code,
        cause: impl Into<String>,
        grant: &str,
        policy_flags: &str,
    ) -> Fault {
        let fix = format!(
            "{grant} `outfall policy {} {policy_flags}` prints every permission that is needed.",
            Self::FILE
        );
        Fault::new(code, cause, fix).with_reason(Reason::MissingPermission { grant: grant.into() })
    }

    pub fn with_reason(self, reason: Reason) -> Fault {
        Fault { reason, ..self }
    }

    pub fn has_sqlstate(&self, wanted: &str) -> bool {
        matches!(&self.reason, Reason::Sqlstate(sqlstate) if **sqlstate == *wanted)
    }

    /// A fault that means that committed events may be missing. Its fix offers the two `outfall recover`
    /// commands.
    pub fn gap(code: Code, cause: impl Into<String>) -> Fault {
        Fault::new(code, cause, Self::GAP_FIX)
    }

    /// Adapts a gap's fix for a connector that has only WAL messages.
    pub fn without_tables(mut self) -> Fault {
        let fix = "WAL messages cannot be read again. Run `outfall recover <file> --accept-gap` to continue without them.";
        self.fix = self.fix.replace(Self::GAP_FIX, fix);
        self
    }

    /// A fault for a bug in Outfall, such as a panic. `what` names the task or thread that ended.
    pub fn internal(what: &str) -> Fault {
        Fault::new(
            Code::Internal,
            format!("{what} ended unexpectedly"),
            "This is a bug in Outfall: please report it with the log.",
        )
    }

    /// Records the position of the event that caused the fault.
    pub fn at_position(mut self, position: Position) -> Fault {
        self.position = Some(position);
        self
    }

    /// Records the position of the event that caused the fault, and extends the fix with the command that
    /// turns this event into a dead letter.
    pub fn offer_dead_letter(mut self, position: Position) -> Fault {
        self.fix += &Self::dead_letter_offer(position);
        self.at_position(position)
    }

    /// Removes the position and any offer of a dead letter, for an event that gets a new position in each run.
    pub fn without_position(mut self) -> Fault {
        if let Some(position) = self.position.take() {
            self.fix = self.fix.replace(&Self::dead_letter_offer(position), "");
        }
        self
    }

    fn dead_letter_offer(position: Position) -> String {
        format!(
            " Or make the event a dead letter with `outfall recover {} --dead-letter {position}`.",
            Self::FILE
        )
    }

    /// Adapts the fix for a command that has no connector file, and so cannot point to `outfall policy`.
    /// `permissions` is a sentence that says where the command's permissions are listed.
    pub fn without_file(mut self, permissions: &str) -> Fault {
        if let Reason::MissingPermission { grant } = &self.reason {
            self.fix = format!("{grant} {permissions}");
        }
        self
    }

    /// Replaces [`Fault::FILE`] in the fix with the connector file's path.
    pub fn for_file(self, file: &str) -> Fault {
        self.for_command_line(file, "")
    }

    /// Like [`Fault::for_file`], and also ends each such command with `flags`, which is empty or starts with a space.
    pub fn for_command_line(mut self, file: &str, flags: &str) -> Fault {
        let complete = |(index, part): (usize, &str)| {
            let is_command = index % 2 == 1 && part.starts_with("outfall ") && part.contains(Self::FILE);
            part.replace(Self::FILE, &crate::text::shell_word(file)) + if is_command { flags } else { "" }
        };
        self.fix = Vec::from_iter(self.fix.split('`').enumerate().map(complete)).join("`");
        self
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}. {}", self.cause, self.fix)
    }
}

impl std::error::Error for Fault {}
