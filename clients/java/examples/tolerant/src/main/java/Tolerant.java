import dev.outfall.kit.Options;
import dev.outfall.kit.Processor;
import java.util.List;
import java.util.Map;
import org.apache.avro.generic.GenericRecord;
import org.apache.kafka.common.serialization.StringDeserializer;

/**
 * A tolerant reader: it decodes Avro events that have a contract, and reads only the field that it needs. In a
 * contract, this consumer declares {@code reads = ["/serial"]}.
 *
 * <pre>java -cp 'target/classes:target/dependency/*' Tolerant BROKERS GROUP TOPIC APICURIO_URL</pre>
 *
 * <p>With Confluent's registry, configure its KafkaAvroDeserializer and schema.registry.url instead.
 */
public final class Tolerant {
    private Tolerant() {}

    public static void main(String[] arguments) {
        Map<String, Object> config = Map.of(
                "bootstrap.servers", arguments[0],
                "group.id", arguments[1],
                "auto.offset.reset", "earliest",
                "key.deserializer", StringDeserializer.class,
                // The deserializer fetches the writer's schema once for each schema id.
                "value.deserializer", "io.apicurio.registry.serde.avro.AvroKafkaDeserializer",
                "apicurio.registry.url", arguments[3],
                "apicurio.registry.as-confluent", true,
                "apicurio.registry.use-id", "contentId");
        new Processor<String, GenericRecord>(config, List.of(arguments[2]), new Options()).run(record -> {
            if (record.value() != null) {
                System.out.println("serial " + record.value().get("serial"));
            }
        });
    }
}
