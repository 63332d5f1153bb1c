package bank;

import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import com.zaxxer.hikari.HikariDataSource;
import dev.outfall.kit.Database;
import dev.outfall.kit.GatedConsumer;
import dev.outfall.kit.Inbox;
import dev.outfall.kit.Options;
import dev.outfall.kit.Outbox;
import dev.outfall.kit.Processor;
import dev.outfall.kit.Routing;
import java.io.FileOutputStream;
import java.io.OutputStream;
import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.sql.Connection;
import java.sql.PreparedStatement;
import java.sql.SQLException;
import java.time.Duration;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.common.header.Header;

/** The driver for the Java kit's Processor and Inbox. README.md describes the settings in DRIVER_BANK. */
public final class Bank {
    static final JsonObject BANK = JsonParser.parseString(System.getenv("DRIVER_BANK")).getAsJsonObject();
    static final boolean REPLAYS = BANK.getAsJsonObject("options").has("replays");
    private static final boolean EMITS = BANK.has("emits") && BANK.get("emits").getAsBoolean();

    private Bank() {}

    public static void main(Map<String, Object> config, String topic, String output) throws Exception {
        BANK.getAsJsonObject("config").asMap().forEach((name, value) -> config.put(name, value.getAsString()));
        if (config.containsKey("sasl.username")) {
            config.put("sasl.jaas.config",
                    "org.apache.kafka.common.security.plain.PlainLoginModule required username=\""
                    + config.remove("sasl.username") + "\" password=\"" + config.remove("sasl.password") + "\";");
        }
        config.put("auto.commit.interval.ms", "100");
        if (BANK.get("is_alone").getAsBoolean()) {
            try (GatedConsumer<String, String> consumer = new GatedConsumer<>(config, List.of(topic))) {
                Database database = Database.of(pool());
                Inbox inbox = new Inbox(consumer.gate(), REPLAYS);
                consumer.run(record -> database.transact(connection -> {
                    if (inbox.accept(connection, record) && book(record, connection) && EMITS) {
                        Outbox.emit(connection, "invoice", record.key(), "Booked", "{}");
                    }
                    return null;
                }));
            }
        } else if (BANK.get("database").isJsonNull()) {
            try (OutputStream file = new FileOutputStream(output, true)) {
                new Processor<String,
                        String>(config, List.of(topic), options()).run(record -> appendLine(record, file));
            }
        } else {
            new Processor<String, String>(config, List.of(topic), options())
                    .runIn(Database.of(pool()), Bank::bookAndEmit);
        }
    }

    static HikariDataSource pool() {
        URI url = URI.create(BANK.get("database").getAsString());
        HikariDataSource pool = new HikariDataSource();
        pool.setJdbcUrl("jdbc:postgresql://" + url.getHost() + ":" + url.getPort() + url.getPath());
        pool.setUsername(url.getUserInfo());
        pool.setMinimumIdle(0);
        pool.setConnectionTimeout(2000);
        return pool;
    }

    static Options options() {
        Duration timeout = Duration.ofSeconds(BANK.get("gap_seconds").getAsLong());
        Options options =
                new Options().backoff(Duration.ofMillis(10), Duration.ofSeconds(10)).onGap(Options.OnGap.WAIT, timeout);
        for (Map.Entry<String, JsonElement> entry : BANK.getAsJsonObject("options").entrySet()) {
            JsonElement value = entry.getValue();
            switch (entry.getKey()) {
                case "inbox" -> options.inbox();
                case "replays" -> options.replays();
                case "guard" -> options.guard();
                case "first" -> options.first(value.isJsonNull() ? null : value.getAsInt());
                case "on_gap" ->
                        options.onGap(Options.OnGap.valueOf(value.getAsString().toUpperCase(Locale.ROOT)), timeout);
                case "workers" -> options.workers(value.getAsInt());
                case "attempts" -> options.attempts(value.getAsInt());
                case "dead_letter_topic" -> options.deadLetterTopic(value.getAsString());
                case "max_in_flight" -> options.maxInFlight(value.getAsInt(), 64 << 20);
                case "max_parked" -> options.maxParked(value.getAsInt());
                default -> throw new IllegalArgumentException(entry.getKey());
            }
        }
        return options;
    }

    /** Books the record. With the field {@code emits}, it then writes an event in plain SQL, without the kit. */
    static boolean bookAndEmit(ConsumerRecord<String, String> record, Connection connection) throws SQLException {
        boolean isBooked = book(record, connection);
        if (isBooked && EMITS) {
            String sql = "SELECT outfall.emit('invoice', ?, 'Booked', '{}')";
            try (PreparedStatement statement = connection.prepareStatement(sql)) {
                statement.setString(1, record.key());
                statement.execute();
            }
        }
        return isBooked;
    }

    /**
     * Calls the test's SQL function {@code book}. For the payload {@code swallow}, it instead causes an SQL error,
     * tries to roll back, and ignores both failures.
     */
    static boolean book(ConsumerRecord<String, String> record, Connection connection) throws SQLException {
        if ("swallow".equals(record.value())) {
            try {
                return connection.createStatement().execute("SELECT 1 / 0");
            } catch (SQLException swallowed) {
                try {
                    connection.rollback();
                } catch (SQLException refused) {
                    return false;
                }
                return false;
            }
        }
        Header id = record.headers().lastHeader("id");
        try (PreparedStatement statement = connection.prepareStatement("SELECT book(?, ?, ?, ?, ?)")) {
            statement.setString(1, BANK.get("name").getAsString());
            statement.setString(2, record.key());
            statement.setString(3, id == null ? null : new String(id.value(), StandardCharsets.UTF_8));
            statement.setString(4, record.value());
            statement.setString(5, Routing.key().orElse(null));
            return statement.execute();
        }
    }

    private static void appendLine(ConsumerRecord<String, String> record, OutputStream file) throws Exception {
        Thread.sleep(BANK.get("nap_ms").getAsLong());
        while ("block".equals(record.value()) && !Files.exists(Path.of(BANK.get("unblock").getAsString()))) {
            Thread.sleep(10);
        }
        if ("fail".equals(record.value())) {
            throw new ArithmeticException();
        }
        file.write((record.partition() + " " + record.offset() + " " + record.key() + "\n").getBytes(
                StandardCharsets.UTF_8));
    }
}
