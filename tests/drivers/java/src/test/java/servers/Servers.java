package servers;

import dev.outfall.kit.TestEvent;
import java.net.URI;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.stream.Stream;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;
import org.awaitility.Awaitility;
import org.awaitility.core.ConditionFactory;
import org.postgresql.ds.PGSimpleDataSource;
import org.springframework.jdbc.core.JdbcTemplate;

/** The Postgres and the Kafka that OUTFALL_TEST_DATABASE and OUTFALL_TEST_BROKERS name. */
final class Servers {
    static final String TRACE_ID = "0af7651916cd43dd8448eb211c80319c";
    static final String PARENT_ID = "b7ad6b7169203331";
    static final String TRACEPARENT = "00-" + TRACE_ID + "-" + PARENT_ID + "-01";
    /** What {@link #contexts} returns for an event that a {@link #tagged} event caused. */
    static final String TAGGED = "routing-key=k7,tenant=acme " + TRACE_ID;
    static final String BROKERS = System.getenv("OUTFALL_TEST_BROKERS");
    static final PGSimpleDataSource POSTGRES = postgres();
    static final Admin ADMIN = Admin.create(Map.<String, Object>of("bootstrap.servers", BROKERS));

    private static final Producer<String, String> PRODUCER = new KafkaProducer<>(
            Map.of("bootstrap.servers", BROKERS, "enable.idempotence", "false"),
            new StringSerializer(), new StringSerializer());

    private Servers() {}

    static PGSimpleDataSource postgres() {
        URI url = URI.create(System.getenv("OUTFALL_TEST_DATABASE"));
        String[] login = url.getUserInfo().split(":", 2);
        PGSimpleDataSource source = new PGSimpleDataSource();
        source.setUrl("jdbc:postgresql://" + url.getHost() + ":" + url.getPort() + url.getPath());
        source.setUser(login[0]);
        source.setPassword(login.length > 1 ? login[1] : "");
        return source;
    }

    static String uniqueName() {
        return "java_" + UUID.randomUUID().toString().replace("-", "");
    }

    static ConditionFactory await() {
        return Awaitility.await().pollInterval(Duration.ofMillis(50)).atMost(Duration.ofSeconds(90));
    }

    static void createTopics(String... names) throws Exception {
        ADMIN.createTopics(Stream.of(names).map(name -> new NewTopic(name, 1, (short) 1)).toList()).all().get();
    }

    /** Returns an event for this account, with the routing key k7 and a trace. */
    static TestEvent<String, String> tagged(String account, String payload) {
        return TestEvent.of(account, payload)
                .header("baggage", "routing-key=k7,tenant=acme")
                .header("traceparent", TRACEPARENT);
    }

    static void send(String topic, TestEvent<String, String> event) throws Exception {
        ConsumerRecord<String, String> record = event.record();
        PRODUCER.send(new ProducerRecord<>(topic, null, record.key(), record.value(), record.headers())).get();
    }

    static Map<String, Object> consumerConfig(String group) {
        return new HashMap<>(Map.of(
                "bootstrap.servers", BROKERS,
                "group.id", group,
                "auto.offset.reset", "earliest",
                "fetch.max.wait.ms", "20",
                "key.deserializer", StringDeserializer.class,
                "value.deserializer", StringDeserializer.class));
    }

    static long committedOffset(String group, String topic) throws Exception {
        OffsetAndMetadata committed = ADMIN.listConsumerGroupOffsets(group)
                .partitionsToOffsetAndMetadata().get().get(new TopicPartition(topic, 0));
        return committed == null ? 0 : committed.offset();
    }

    /** Returns an SQL expression's value for each outbox event of this entity, oldest first. */
    static List<String> outbox(String aggregateId, String expression) {
        String sql = "SELECT (" + expression + ")::text FROM outfall.outbox WHERE aggregateid = ? ORDER BY created_at";
        return new JdbcTemplate(POSTGRES).queryForList(sql, String.class, aggregateId);
    }

    /** Returns the baggage and the trace id of each outbox event of this entity, as in {@code a=1 0af7...}. */
    static List<String> contexts(String aggregateId) {
        return outbox(aggregateId, "concat_ws(' ', metadata ->> 'baggage', substr(metadata ->> 'traceparent', 4, 32))");
    }
}
