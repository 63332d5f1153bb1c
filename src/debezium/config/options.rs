//! Every option of Debezium's connector for Postgres and of Kafka Connect, and how Outfall treats it.

use super::options::Treatment::{Different, Needless, Refused, Same, Unheeded};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    /// It is read, and has the same effect.
    Same,
    /// It is read, and its note says what differs.
    Different,
    /// It tunes what Outfall does not have.
    Needless,
    /// It is passed over, with a warning.
    Unheeded,
    /// Unless it has its default.
    Refused,
}

pub struct Group {
    pub treatment: Treatment,
    /// Each as `name` or `name=default`. A name that ends in `*` is a prefix.
    options: &'static str,
    pub note: &'static str,
}

const fn group(treatment: Treatment, options: &'static str, note: &'static str) -> Group {
    Group { treatment, options, note }
}

pub const GROUPS: &[Group] = &[
    group(
        Same,
        "name connector.class topic.prefix database.server.name database.hostname database.port=5432 database.user database.password \
        database.dbname database.options database.ssl database.sslmode=prefer database.sslrootcert database.sslcert database.sslpassword \
        slot.name=debezium publication.name=dbz_publication table.include.list table.exclude.list schema.include.list schema.exclude.list \
        table.whitelist table.blacklist schema.whitelist schema.blacklist decimal.handling.mode=precise binary.handling.mode=bytes \
        interval.handling.mode=numeric topic.creation.groups topic.creation.* skipped.operations=t tombstones.on.delete=true \
        column.include.list column.exclude.list column.whitelist column.blacklist message.key.columns \
        unavailable.value.placeholder=__debezium_unavailable_value",
        "",
    ),
    group(
        Different,
        "database.sslkey database.sslfactory",
        "The key is PEM or DER, and not PKCS#12. Only the driver's own two factories are taken.",
    ),
    group(Different, "plugin.name=decoderbufs", "Outfall reads pgoutput, whatever this says."),
    group(
        Different,
        "slot.failover=false",
        "Where it is not set, a slot is a failover slot on Postgres 17 and later.",
    ),
    group(
        Different,
        "publication.autocreate.mode=all_tables",
        "A new publication has only the captured tables. `filtered` adds tables and removes none. `no_tables` is `disabled`.",
    ),
    group(
        Different,
        "snapshot.mode=initial",
        "`when_needed` is `initial`. `always`, `initial_only`, `configuration_based` and `custom` are refused.",
    ),
    group(
        Different,
        "publish.via.partition.root=false",
        "Where it is false, a partitioned ordinary table is refused, unless Debezium or you made the publication.",
    ),
    group(Different, "time.precision.mode=adaptive", "`structured` is refused."),
    group(Different, "exactly.once.support=requested", "Only `required` gives exactly-once."),
    group(Different, "errors.tolerance=none", "`all` keeps bad rows as dead letters."),
    group(Different, "extended.headers.enabled=true", "`runId` is new for each process."),
    group(
        Different,
        "key.converter value.converter header.converter key.converter.* value.converter.* header.converter.*",
        "String, JSON and byte-array converters only. `decimal.format=NUMERIC` is refused.",
    ),
    group(Different, "transforms predicates", "Only the transforms below, and `TopicNameMatches`."),
    group(
        Different,
        "producer.override.*",
        "Tuning and logins are translated. Partitioners, interceptors, Java key stores and weaker guarantees are refused.",
    ),
    group(Different, "schema.name.adjustment.mode=none", "Refused where schemas are written."),
    group(
        Different,
        "include.unknown.datatypes=false",
        "A column of an unknown type always travels as its text.",
    ),
    group(
        Different,
        "event.processing.failure.handling.mode=fail event.converting.failure.handling.mode=warn",
        "A row that cannot be read is never skipped.",
    ),
    group(
        Needless,
        "tasks.max=1 tasks.max.enforce connector.plugin.version config.action.reload offsets.storage.topic transaction.boundary \
        transaction.boundary.interval.ms errors.retry.* errors.log.* errors.max.retries retriable.restart.connector.wait.ms max.queue.size \
        max.queue.size.in.bytes max.batch.size poll.interval.ms status.update.interval.ms slot.max.retries slot.retry.delay.ms \
        lsn.flush.timeout.* offset.mismatch.strategy database.tcpKeepAlive database.query.timeout.ms database.include.list database.exclude.list \
        connection.validation.timeout.ms executor.shutdown.timeout.ms query.fetch.size streaming.delay.ms snapshot.delay.ms snapshot.fetch.size \
        snapshot.max.threads snapshot.max.threads.multiplier legacy.snapshot.max.threads snapshot.lock.timeout.ms snapshot.locking.* \
        snapshot.isolation.mode snapshot.tables.order.by.row.count snapshot.mode.* incremental.snapshot.* schema.refresh.mode \
        table.ignore.builtin memory.management.* internal.* guardrail.* custom.* statistics.metrics.enabled signal.poll.interval.ms \
        signal.emit.* heartbeat.topics.prefix topic.heartbeat.* admin.override.* consumer.override.*",
        "No effect: Outfall tunes, retries and bounds itself.",
    ),
    group(
        Unheeded,
        "heartbeat.interval.ms=0 heartbeat.action.query",
        "A quiet outbox holds back no WAL, so Outfall runs no query and writes no heartbeat topic.",
    ),
    group(Unheeded, "slot.drop.on.stop=false", "Outfall keeps its slot until `outfall drop`."),
    group(
        Unheeded,
        "lsn.flush.mode=connector flush.lsn.source=true",
        "Outfall always confirms what Kafka holds.",
    ),
    group(Unheeded, "database.initial.statements", "Outfall pins its sessions' settings itself."),
    group(Unheeded, "replica.identity.autoset.values", "Outfall alters no table."),
    group(
        Unheeded,
        "signal.data.collection signal.enabled.channels=source signal.kafka.* signal.consumer.* notification.* openlineage.*",
        "Outfall has no signals, notifications or lineage events.",
    ),
    group(Unheeded, "message.prefix.exclude.list", "Outfall copies no WAL messages to a topic of their own."),
    group(
        Refused,
        "message.prefix.include.list",
        "Remove it. Outfall copies no WAL messages to a topic of their own.",
    ),
    group(
        Refused,
        "snapshot.include.collection.list snapshot.select.statement.overrides snapshot.select.statement.overrides.* snapshot.query.mode=select_all snapshot.query.mode.custom.name",
        "Remove it. To publish some old rows, set snapshot.mode=no_data and use `outfall replay --where`.",
    ),
    group(
        Refused,
        "column.mask.* column.truncate.* column.propagate.source.type datatype.propagate.source.type include.schema.comments=false \
        field.name.adjustment.mode=none sanitize.field.names=false hstore.handling.mode=json money.fraction.digits=2 converters post.processors \
        provide.transaction.metadata=false transaction.metadata.factory=io.debezium.pipeline.txmetadata.DefaultTransactionMetadataFactory \
        sourceinfo.struct.maker=io.debezium.connector.postgresql.PostgresSourceInfoStructMaker source.struct.version=v2 \
        topic.naming.strategy=io.debezium.schema.SchemaTopicNamingStrategy topic.delimiter=. skip.messages.without.change=false \
        xmin.fetch.interval.ms=0 slot.stream.params",
        "Remove it, if the consumers can do without.",
    ),
];

impl Group {
    /// Each one's name and default.
    pub fn options(&self) -> impl Iterator<Item = (&'static str, Option<&'static str>)> + use<> {
        self.options.split(' ').map(|option| {
            option.split_once('=').map_or((option, None), |(name, default)| (name, Some(default)))
        })
    }
}

pub fn names<'a>() -> impl Iterator<Item = &'a str> {
    GROUPS.iter().flat_map(Group::options).map(|(name, _)| name).filter(|name| !name.ends_with('*'))
}

pub fn find(key: &str) -> Option<&'static Group> {
    let fits = |name: &str| name.strip_suffix('*').map_or(name == key, |prefix| key.starts_with(prefix));
    GROUPS.iter().find(|group| group.options().any(|(name, _)| fits(name)))
}

pub fn is_default(key: &str, value: &str) -> bool {
    GROUPS
        .iter()
        .flat_map(Group::options)
        .any(|(name, default)| name == key && default.is_some_and(|it| it.eq_ignore_ascii_case(value.trim())))
}
