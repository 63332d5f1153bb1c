package drivers;

import com.google.gson.JsonParser;
import dev.outfall.kit.GatedConsumer;
import dev.outfall.kit.Outbox;
import dev.outfall.kit.Routing;
import io.opentelemetry.api.GlobalOpenTelemetry;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.SQLException;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** The driver for the Java kit without Spring. README.md describes its arguments and variables. */
public final class Plain {
    private static final long WANTED = Long.parseLong(System.getenv().getOrDefault("DRIVER_COUNT", "0"));
    private static boolean hasFailed;
    private static long count;
    private static long startedAt;

    private Plain() {}

    public static void main(String[] arguments) throws Exception {
        SpanFile.sdkFromEnv().ifPresent(GlobalOpenTelemetry::set);
        String deserializer = System.getenv().getOrDefault("DRIVER_DESERIALIZER", StringDeserializer.class.getName());
        Map<String, Object> config = new HashMap<>(Map.of(
                "bootstrap.servers", arguments[0],
                "group.id", arguments[1],
                "auto.offset.reset", "earliest",
                "session.timeout.ms", "6000",
                "heartbeat.interval.ms", "500",
                "metadata.max.age.ms", "1000",
                "key.deserializer", StringDeserializer.class,
                "value.deserializer", deserializer));
        if (System.getenv("DRIVER_BANK") != null) {
            bank.Bank.main(config, arguments[2], arguments[3]);
            return;
        } else if ("none".equals(System.getenv("DRIVER_GATE"))) {
            config.put("isolation.level", "read_committed");
            try (Consumer<String, String> consumer = new KafkaConsumer<>(config)) {
                consumer.subscribe(List.of(arguments[2]));
                while (true) {
                    consumer.poll(Duration.ofSeconds(1)).forEach(Plain::parse);
                }
            }
        }
        String forward = System.getenv("DRIVER_FORWARD");
        Producer<String, String> producer = forward == null ? null
                : Routing.stamping(new KafkaProducer<>(
                        Map.of("bootstrap.servers", arguments[0]), new StringSerializer(), new StringSerializer()));
        try (GatedConsumer<String, String> consumer = new GatedConsumer<>(config, List.of(arguments[2]))) {
            if (WANTED > 0) {
                consumer.run(Plain::parse);
            }
            while (!consumer.gate().hasEnded()) {
                try {
                    consumer.run(record -> {
                        handle(record, arguments[3]);
                        if (producer != null) {
                            producer.send(new ProducerRecord<>(forward, "{}")).get();
                        }
                    });
                } catch (ArithmeticException planned) {
                    System.err.println("failed once");
                }
            }
        }
    }

    static void handle(ConsumerRecord<?, ?> record, String output) throws IOException, SQLException {
        if (!hasFailed && String.valueOf(record.offset()).equals(System.getenv("DRIVER_FAIL_AT"))) {
            hasFailed = true;
            throw new ArithmeticException();
        }
        if (System.getenv("DRIVER_DATABASE") != null) {
            String url = System.getenv("DRIVER_DATABASE").replace("postgres://postgres@", "jdbc:postgresql://");
            try (Connection connection = DriverManager.getConnection(url, "postgres", "")) {
                connection.setAutoCommit(false);
                Outbox.emit(connection, "invoice", "i", "Made", "{}");
                connection.commit();
            }
        }
        String line = record.partition() + " " + record.offset() + " " + Routing.key().orElse("-") + "\n";
        Files.writeString(Path.of(output), line, StandardOpenOption.CREATE, StandardOpenOption.APPEND);
    }

    /** Parses a record. After DRIVER_COUNT records, prints the seconds that the last four fifths took, and exits. */
    private static void parse(ConsumerRecord<String, String> record) {
        Objects.requireNonNull(record.headers().lastHeader("id").value());
        count += JsonParser.parseString(record.value()).isJsonObject() ? 1 : 0;
        if (count == WANTED / 5) {
            startedAt = System.nanoTime();
        } else if (count == WANTED) {
            System.out.println((System.nanoTime() - startedAt) / 1e9);
            System.exit(0);
        }
    }
}
