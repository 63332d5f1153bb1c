package dev.outfall.kit;

import com.google.gson.JsonObject;
import java.nio.charset.StandardCharsets;
import java.sql.Array;
import java.sql.Connection;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.List;
import java.util.Locale;
import java.util.Objects;
import java.util.Optional;
import java.util.stream.Stream;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.header.Headers;
import org.apache.kafka.common.header.internals.RecordHeaders;
import org.apache.kafka.common.record.TimestampType;

/**
 * Calls the SQL functions of {@code sql/008_inbox.sql}.
 *
 * <p>Those functions make every decision of the inbox and the sequence guard, so that the kits cannot disagree.
 * A method that calls a function has that function's name.
 */
final class InboxStore {
    /** The service, sandbox and options as JSON, which the SQL functions take as their first argument. */
    private final String consumer;
    private final String service;
    /** The sandbox's id, or an empty string for the baseline. */
    private final String sandbox;

    /**
     * What {@code outfall.admit} decided.
     *
     * @param verdict handle, ready, aside or done. The SQL function's comment explains each.
     * @param entity the id of the entity's row in {@code outfall.entities}, or null if it has none
     * @param parkedNumber the number of the record's row in {@code outfall.parked}, or null if it was not parked
     */
    record Admission(String verdict, Long entity, Long parkedNumber) {}

    record ParkedEvent(Long parkedNumber, ConsumerRecord<byte[], byte[]> record) {}

    /**
     * An entity that a sweep found. Either it has a parked event that can run, or its gap has timed out.
     *
     * @param name the entity's Kafka key, or the digest of a long key
     * @param gapMessage describes the gap that timed out, or is null if the entity is ready to run
     */
    record DueEntity(long entity, TopicPartition partition, byte[] name, String gapMessage) {}

    /** How many events were parked and not discarded, and when that was by the database's clock. */
    record ParkedCount(long count, long asOfMicros) {}

    private interface RowReader<T> {
        T read(ResultSet row) throws SQLException;
    }

    InboxStore(String service, String sandbox, Options options) {
        this.service = Objects.requireNonNull(service);
        this.sandbox = Objects.requireNonNullElse(sandbox, "");
        JsonObject json = new JsonObject();
        json.addProperty("service", this.service);
        json.addProperty("sandbox", this.sandbox);
        json.addProperty("inbox", options.inbox);
        json.addProperty("replays", options.replays);
        json.addProperty("guard", options.guard);
        json.addProperty("first", options.first);
        json.addProperty("on_gap", options.onGap.name().toLowerCase(Locale.ROOT));
        json.addProperty("gap_timeout_ms", options.gapTimeout.toMillis());
        json.addProperty("max_parked", options.maxParked);
        consumer = json.toString();
    }

    boolean accept(Connection connection, ConsumerRecord<?, ?> record) throws SQLException {
        String sql = "SELECT outfall.accept(?::jsonb, ?, ?, ?, ?)";
        Array headers = flattenHeaders(connection, record.headers());
        return query(connection, sql, row -> row.getBoolean(1),
                consumer, record.topic(), record.partition(), record.offset(), headers).get(0);
    }

    /** Passes a record from Kafka through the inbox and the guard. The intent is handle, pass or park. */
    Admission admit(Connection connection, String intent, ConsumerRecord<byte[], byte[]> record) throws SQLException {
        String sql = "SELECT * FROM outfall.admit(?::jsonb, ?, ?, ?, ?, ?, ?::bytea, ?::bytea, ?)";
        RowReader<Admission> reader =
                row -> new Admission(row.getString(1), row.getObject(2, Long.class), row.getObject(3, Long.class));
        Array headers = flattenHeaders(connection, record.headers());
        return query(connection, sql, reader,
                consumer, intent, record.topic(), record.partition(), record.offset(), record.timestamp(),
                record.key(), record.value(), headers).get(0);
    }

    /** Takes the entity's next parked event, if one can run. */
    Optional<ParkedEvent> take(Connection connection, long entity) throws SQLException {
        String sql =
                "SELECT number, topic, partition, \"offset\", timestamp_ms, key, value, headers FROM outfall.take(?)";
        return query(connection, sql, InboxStore::readParkedEvent, entity).stream().findFirst();
    }

    /** Marks a parked event as a dead letter. Returns false if another instance has already dealt with it. */
    boolean bury(Connection connection, Long entity, Long parkedNumber, String cause) throws SQLException {
        String sql = "SELECT outfall.bury(?::bigint, ?::bigint, ?)";
        return query(connection, sql, row -> row.getBoolean(1), entity, parkedNumber, cause).get(0);
    }

    /**
     * Finds the entities of the assigned partitions that need attention. A gap can time out only in a settled
     * partition, which is one that was read without interruption for the whole gap timeout.
     */
    List<DueEntity> sweep(Connection connection, List<TopicPartition> assigned, List<TopicPartition> settled)
            throws SQLException {
        String sql = "SELECT * FROM outfall.sweep(?::jsonb, ?, ?)";
        RowReader<DueEntity> reader = row -> new DueEntity(
                row.getLong(1), new TopicPartition(row.getString(2), row.getInt(3)), row.getBytes(4), row.getString(5));
        return query(connection, sql, reader,
                consumer, formatPartitions(connection, assigned), formatPartitions(connection, settled));
    }

    ParkedCount countParked(Connection connection) throws SQLException {
        String sql = "SELECT count(*), (extract(epoch FROM statement_timestamp()) * 1000000)::bigint"
                + " FROM outfall.parked WHERE service = ? AND sandbox = ? AND state <> 'discarded'";
        return query(connection, sql, row -> new ParkedCount(row.getLong(1), row.getLong(2)), service, sandbox).get(0);
    }

    /**
     * Throws if the handler ignored an SQL error. Postgres would answer COMMIT with a silent rollback, whereas any
     * other statement fails.
     */
    static void requireUsableTransaction(Connection connection) throws SQLException {
        query(connection, "SELECT 1", row -> 1);
    }

    private static ParkedEvent readParkedEvent(ResultSet row) throws SQLException {
        Headers headers = new RecordHeaders();
        byte[][] flat = (byte[][]) row.getArray(8).getArray();
        for (int index = 0; index + 1 < flat.length; index += 2) {
            headers.add(new String(flat[index], StandardCharsets.UTF_8), flat[index + 1]);
        }
        ConsumerRecord<byte[], byte[]> record = new ConsumerRecord<>(
                row.getString(2), row.getInt(3), row.getLong(4), row.getLong(5), TimestampType.CREATE_TIME,
                ConsumerRecord.NULL_SIZE, ConsumerRecord.NULL_SIZE, row.getBytes(6), row.getBytes(7), headers,
                Optional.empty());
        return new ParkedEvent(row.getLong(1), record);
    }

    /** Returns the headers as {@code [name, value, name, value, ...]}, which is the form that the SQL takes. */
    private static Array flattenHeaders(Connection connection, Headers headers) throws SQLException {
        byte[][] flat = Stream.of(headers.toArray())
                .flatMap(header -> Stream.of(header.key().getBytes(StandardCharsets.UTF_8), header.value()))
                .toArray(byte[][]::new);
        return connection.createArrayOf("bytea", flat);
    }

    private static Array formatPartitions(Connection connection, List<TopicPartition> partitions) throws SQLException {
        String[] names = partitions.stream()
                .map(partition -> partition.topic() + "/" + partition.partition())
                .toArray(String[]::new);
        return connection.createArrayOf("text", names);
    }

    private static <T> List<T> query(Connection connection, String sql, RowReader<T> reader, Object... arguments)
            throws SQLException {
        try (PreparedStatement statement = connection.prepareStatement(sql)) {
            for (int index = 0; index < arguments.length; index++) {
                statement.setObject(index + 1, arguments[index]);
            }
            List<T> results = new ArrayList<>();
            ResultSet rows = statement.executeQuery();
            while (rows.next()) {
                results.add(reader.read(rows));
            }
            return results;
        }
    }
}
