//! Every option of Debezium's Postgres connector and of Kafka Connect, with its default and how Outfall treats it.
//!
//! Users read the notes in messages and in the API. `docs/debezium-options.md` repeats them, and a test checks
//! that it agrees. An option that was renamed is listed under its current name, and `older_spellings.rs` adds
//! the older one.

use self::Treatment::{Different, Ignored, IgnoredWithWarning, Refused, Same};
use super::older_spellings;

/// The fix for an option that would change the records.
pub(super) const REMOVE_IF_UNNEEDED: &str = "Remove it, if your consumers do not depend on it.";

/// This difference from Debezium applies to outboxes and to ordinary tables, whatever the options are.
pub(super) const NULL_DIFFERENCE: &str =
    "A NULL stays null even if its column has a DEFAULT. Debezium puts the default, or a zero, in its place.";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    /// The option has the same effect as in Debezium.
    Same,
    /// The option is supported, and the note says what is different.
    Different,
    /// The option tunes something that Outfall does not have, and is ignored silently.
    Ignored,
    /// The option is ignored, with a warning unless it has its default value.
    IgnoredWithWarning,
    /// The config is rejected, unless the option has its default value.
    Refused,
}

/// Options that have the same treatment and the same note.
pub struct Group {
    pub treatment: Treatment,
    /// The options, separated by spaces, each as `name` or `name=default`. A name that ends in `*` is a prefix.
    options: &'static str,
    pub note: &'static str,
}

const fn group(treatment: Treatment, options: &'static str, note: &'static str) -> Group {
    Group { treatment, options, note }
}

pub const GROUPS: &[Group] = &[
    group(
        Same,
        "name connector.class topic.prefix database.hostname database.port=5432 database.user \
        database.password database.dbname database.options database.ssl database.sslmode=prefer \
        database.sslrootcert database.sslcert database.sslpassword slot.name=debezium \
        publication.name=dbz_publication table.include.list table.exclude.list schema.include.list \
        schema.exclude.list decimal.handling.mode=precise binary.handling.mode=bytes \
        interval.handling.mode=numeric topic.creation.groups topic.creation.* skipped.operations=t \
        tombstones.on.delete=true column.include.list column.exclude.list message.key.columns \
        skip.messages.without.change=false snapshot.include.collection.list hstore.handling.mode=json \
        unavailable.value.placeholder=__debezium_unavailable_value",
        "",
    ),
    group(
        Different,
        "database.sslkey database.sslfactory",
        "The key must be PEM or DER, and not PKCS#12. The factory must be the JDBC driver's `LibPQFactory` \
        or `NonValidatingFactory`.",
    ),
    group(
        Different,
        "plugin.name=decoderbufs",
        "Outfall always uses pgoutput, and warns if this names another plugin.",
    ),
    group(
        Different,
        "connector.plugin.version",
        "It chooses the release of Debezium whose defaults apply. A range of versions has no effect.",
    ),
    group(
        Different,
        "slot.failover=false",
        "If this is not set, Outfall creates a failover slot on Postgres 17 and later.",
    ),
    group(
        Different,
        "publication.autocreate.mode=all_tables",
        "A publication that Outfall creates contains only the captured tables. `filtered` adds tables to \
        the publication, but never removes any. `no_tables` is treated as `disabled`.",
    ),
    group(
        Different,
        "snapshot.mode=initial",
        "`when_needed` is treated as `initial`. `always` also publishes the changes since the last run. With \
        `initial_only`, the connector keeps its slot. `configuration_based` and `custom` are refused.",
    ),
    group(
        Different,
        "snapshot.select.statement.overrides snapshot.select.statement.overrides.*",
        "Each query must be `SELECT * FROM` its table, with an optional `WHERE`. Of an `ORDER BY`, an outbox follows the first column, if that is ascending.",
    ),
    group(
        Different,
        "heartbeat.interval.ms=0 topic.heartbeat.prefix=__debezium-heartbeat topic.heartbeat.name",
        "Heartbeats are at least 100 ms apart, and are written outside Kafka transactions.",
    ),
    group(
        Different,
        "provide.transaction.metadata=false topic.transaction=transaction transaction.topic",
        "A transaction that changes no source has no `BEGIN` and `END`. The counts leave out the changes that are not \
        published, such as an outbox's deletes.",
    ),
    group(
        Different,
        "message.prefix.include.list message.prefix.exclude.list",
        "WAL messages are published only if the config has the include list, or decodes their content. A message \
        that is not transactional is skipped.",
    ),
    group(
        Different,
        "signal.data.collection",
        "`execute-snapshot` and `stop-snapshot` work for ordinary tables. The signal table itself is not captured.",
    ),
    group(
        Different,
        "publish.via.partition.root=false",
        "If this is false, each partition that the table list matches has its own topic. A partitioned table that is \
        listed alone gets a warning, and no snapshot. Debezium streams none of its changes either.",
    ),
    group(
        Different,
        "column.mask.* column.truncate.*",
        "They apply to ordinary tables, and are refused for an outbox. A hash must be MD5, SHA-1 or one of SHA-2.",
    ),
    group(Different, "time.precision.mode=adaptive", "The value `structured` is refused."),
    group(
        Different,
        "exactly.once.support=requested",
        "`required` gives exactly-once delivery. `requested` gives at-least-once delivery.",
    ),
    group(
        Different,
        "errors.tolerance=none",
        "With `all`, an outbox row that cannot be published is stored as a dead letter, and is not dropped. \
        A change of an ordinary table that cannot be published still stops the connector.",
    ),
    group(
        Different,
        "extended.headers.enabled=true",
        "The header `__debezium.context.runId` changes when the process restarts, and not when a task \
        restarts.",
    ),
    group(
        Different,
        "key.converter value.converter header.converter key.converter.* value.converter.* \
        header.converter.*",
        "Outfall supports the String, JSON and byte-array converters, Confluent's for Avro and JSON Schema, \
        and Apicurio's for Avro. An option that would give other bytes, such as `decimal.format=NUMERIC`, is refused.",
    ),
    group(
        Different,
        "transforms predicates",
        "Outfall supports Debezium's `EventRouter`, `ExtractNewRecordState`, `ByLogicalTableRouter` and \
        `DecodeLogicalDecodingMessageContent`, Kafka's three predicates, and Kafka's transforms but for \
        `TimestampRouter`. It refuses scripts and other Java classes.",
    ),
    group(
        Different,
        "producer.override.*",
        "Outfall translates the settings for tuning and for logging in. It refuses partitioners, \
        interceptors, Kerberos, and settings that weaken the delivery guarantees.",
    ),
    group(
        Different,
        "schema.name.adjustment.mode=none field.name.adjustment.mode=none sanitize.field.names=false",
        "With `none`, a name that Avro does not allow is still repaired in an Avro schema. `sanitize.field.names` \
        applies as it did in Debezium up to 2.1.",
    ),
    group(
        Different,
        "include.unknown.datatypes=false",
        "A column of an unknown type is always published as text.",
    ),
    group(
        Different,
        "event.processing.failure.handling.mode=fail event.converting.failure.handling.mode=warn",
        "Outfall never skips a row that it cannot read, whatever these options say.",
    ),
    group(
        Ignored,
        "tasks.max=1 tasks.max.enforce config.action.reload offsets.storage.topic \
        transaction.boundary transaction.boundary.interval.ms errors.retry.* errors.log.* \
        errors.max.retries retriable.restart.connector.wait.ms max.queue.size max.queue.size.in.bytes \
        max.batch.size poll.interval.ms status.update.interval.ms slot.max.retries slot.retry.delay.ms \
        lsn.flush.timeout.* offset.mismatch.strategy database.tcpKeepAlive database.query.timeout.ms \
        database.include.list database.exclude.list connection.validation.timeout.ms \
        executor.shutdown.timeout.ms query.fetch.size streaming.delay.ms snapshot.delay.ms \
        snapshot.fetch.size snapshot.max.threads snapshot.max.threads.multiplier \
        legacy.snapshot.max.threads snapshot.lock.timeout.ms snapshot.locking.* snapshot.isolation.mode \
        snapshot.tables.order.by.row.count snapshot.mode.* incremental.snapshot.* schema.refresh.mode \
        table.ignore.builtin memory.management.* internal.* guardrail.* custom.* \
        statistics.metrics.enabled signal.poll.interval.ms signal.emit.* admin.override.* consumer.override.*",
        "No effect. Outfall has its own tuning, retries and limits.",
    ),
    group(
        IgnoredWithWarning,
        "heartbeat.action.query",
        "Outfall advances its slot even while the outbox is idle, so it runs no heartbeat query.",
    ),
    group(
        IgnoredWithWarning,
        "slot.drop.on.stop=false",
        "Outfall keeps its slot until you run `outfall drop`.",
    ),
    group(
        IgnoredWithWarning,
        "lsn.flush.mode=connector flush.lsn.source=true",
        "Outfall always confirms a position to Postgres once Kafka has stored the events before it.",
    ),
    group(
        IgnoredWithWarning,
        "database.initial.statements",
        "Outfall uses its own fixed settings for its Postgres sessions.",
    ),
    group(
        IgnoredWithWarning,
        "replica.identity.autoset.values",
        "Outfall does not change a table's replica identity.",
    ),
    group(
        IgnoredWithWarning,
        "signal.enabled.channels=source signal.kafka.* signal.consumer.* \
        notification.* openlineage.*",
        "Outfall reads signals only from the signal table, and sends no notifications or lineage events.",
    ),
    group(
        Refused,
        "snapshot.query.mode=select_all snapshot.query.mode.custom.name",
        "Remove it. To publish only some of the existing rows, use `snapshot.select.statement.overrides`.",
    ),
    group(
        Refused,
        "column.propagate.source.type datatype.propagate.source.type \
        include.schema.comments=false \
        money.fraction.digits=2 converters post.processors \
        transaction.metadata.factory=io.debezium.pipeline.txmetadata.DefaultTransactionMetadataFactory \
        sourceinfo.struct.maker=io.debezium.connector.postgresql.PostgresSourceInfoStructMaker \
        source.struct.version=v2 topic.naming.strategy=io.debezium.schema.SchemaTopicNamingStrategy \
        topic.delimiter=. xmin.fetch.interval.ms=0 slot.stream.params",
        REMOVE_IF_UNNEEDED,
    ),
];

impl Group {
    /// Returns the name and the default of each option. An older name follows its current one.
    pub fn options(&self) -> impl Iterator<Item = (&'static str, Option<&'static str>)> + use<> {
        self.options.split(' ').flat_map(|option| {
            let (name, default) = match option.split_once('=') {
                Some((name, default)) => (name, Some(default)),
                None => (option, None),
            };
            older_spellings::all_names(name).map(move |name| (name, default))
        })
    }
}

/// Returns the names of all options, without the prefixes that end in `*`.
pub fn names<'a>() -> impl Iterator<Item = &'a str> {
    GROUPS.iter().flat_map(Group::options).map(|(name, _)| name).filter(|name| !name.ends_with('*'))
}

/// Returns the group that an option belongs to, or `None` if the option is unknown.
pub fn find(key: &str) -> Option<&'static Group> {
    let matches = |name: &str| match name.strip_suffix('*') {
        Some(prefix) => key.starts_with(prefix),
        None => name == key,
    };
    GROUPS.iter().find(|group| group.options().any(|(name, _)| matches(name)))
}

/// Returns Debezium's default for an option, if one is listed.
pub fn default_value(key: &str) -> Option<&'static str> {
    let (_, default) = GROUPS.iter().flat_map(Group::options).find(|(name, _)| *name == key)?;
    default
}

pub fn is_default(key: &str, value: &str) -> bool {
    default_value(key).is_some_and(|default| default.eq_ignore_ascii_case(value.trim()))
}
