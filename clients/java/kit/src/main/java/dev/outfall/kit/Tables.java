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

/** The calls to the functions of sql/008_inbox.sql, which make every decision. */
final class Tables {
    private final String consumer;

    /** The number is the event's, if it has been parked. */
    record Admission(String verdict, Long entity, Long number) {}

    record Taken(Long number, ConsumerRecord<byte[], byte[]> record) {}

    /** An entity that is ready, or one with a complaint about its gap. */
    record Due(long entity, TopicPartition place, byte[] name, String complaint) {}

    private interface Reader<T> {
        T read(ResultSet row) throws SQLException;
    }

    Tables(String service, String sandbox, Options options) {
        JsonObject all = new JsonObject();
        all.addProperty("service", Objects.requireNonNull(service));
        all.addProperty("sandbox", Objects.requireNonNullElse(sandbox, ""));
        all.addProperty("inbox", options.inbox);
        all.addProperty("replays", options.replays);
        all.addProperty("guard", options.guard);
        all.addProperty("first", options.first);
        all.addProperty("on_gap", options.onGap.name().toLowerCase(Locale.ROOT));
        all.addProperty("gap_timeout_ms", options.gapTimeout.toMillis());
        all.addProperty("max_parked", options.maxParked);
        consumer = all.toString();
    }

    boolean accept(Connection connection, ConsumerRecord<?, ?> record) throws SQLException {
        return query(connection, "SELECT outfall.accept(?::jsonb, ?, ?, ?, ?)", row -> row.getBoolean(1),
                consumer, record.topic(), record.partition(), record.offset(), flatten(connection, record.headers())).get(0);
    }

    Admission admit(Connection connection, String intent, ConsumerRecord<byte[], byte[]> record) throws SQLException {
        return query(connection, "SELECT * FROM outfall.admit(?::jsonb, ?, ?, ?, ?, ?, ?::bytea, ?::bytea, ?)",
                row -> new Admission(row.getString(1), row.getObject(2, Long.class), row.getObject(3, Long.class)),
                consumer, intent, record.topic(), record.partition(), record.offset(), record.timestamp(), record.key(), record.value(),
                flatten(connection, record.headers())).get(0);
    }

    Optional<Taken> take(Connection connection, long entity) throws SQLException {
        String sql = "SELECT number, topic, partition, \"offset\", timestamp_ms, key, value, headers FROM outfall.take(?)";
        return query(connection, sql, Tables::taken, entity).stream().findFirst();
    }

    boolean bury(Connection connection, Long entity, Long number, String cause) throws SQLException {
        return query(connection, "SELECT outfall.bury(?::bigint, ?::bigint, ?)", row -> row.getBoolean(1), entity, number, cause).get(0);
    }

    List<Due> sweep(Connection connection, List<TopicPartition> places, List<TopicPartition> settled) throws SQLException {
        return query(connection, "SELECT * FROM outfall.sweep(?::jsonb, ?, ?)",
                row -> new Due(row.getLong(1), new TopicPartition(row.getString(2), row.getInt(3)), row.getBytes(4), row.getString(5)),
                consumer, texts(connection, places), texts(connection, settled));
    }

    /** If a handler has swallowed an error, Postgres would answer COMMIT with a rollback, and no error. */
    static void requireSound(Connection connection) throws SQLException {
        query(connection, "SELECT 1", row -> 1);
    }

    private static Taken taken(ResultSet row) throws SQLException {
        Headers headers = new RecordHeaders();
        byte[][] flat = (byte[][]) row.getArray(8).getArray();
        for (int at = 0; at + 1 < flat.length; at += 2) {
            headers.add(new String(flat[at], StandardCharsets.UTF_8), flat[at + 1]);
        }
        return new Taken(row.getLong(1), new ConsumerRecord<>(row.getString(2), row.getInt(3), row.getLong(4), row.getLong(5),
                TimestampType.CREATE_TIME, ConsumerRecord.NULL_SIZE, ConsumerRecord.NULL_SIZE, row.getBytes(6), row.getBytes(7), headers, Optional.empty()));
    }

    private static Array flatten(Connection connection, Headers headers) throws SQLException {
        return connection.createArrayOf("bytea", Stream.of(headers.toArray())
                .flatMap(header -> Stream.of(header.key().getBytes(StandardCharsets.UTF_8), header.value())).toArray(byte[][]::new));
    }

    private static Array texts(Connection connection, List<TopicPartition> places) throws SQLException {
        return connection.createArrayOf("text", places.stream().map(place -> place.topic() + "/" + place.partition()).toArray(String[]::new));
    }

    private static <T> List<T> query(Connection connection, String sql, Reader<T> reader, Object... arguments) throws SQLException {
        try (PreparedStatement statement = connection.prepareStatement(sql)) {
            for (int at = 0; at < arguments.length; at++) {
                statement.setObject(at + 1, arguments[at]);
            }
            List<T> all = new ArrayList<>();
            for (ResultSet rows = statement.executeQuery(); rows.next(); ) {
                all.add(reader.read(rows));
            }
            return all;
        }
    }
}
