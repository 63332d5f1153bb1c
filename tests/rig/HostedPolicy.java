import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Refuses to create a topic that sets its own segment size, as hosted Kafka services do. */
public final class HostedPolicy implements CreateTopicPolicy {
    /** The broker creates this class by reflection. */
    public HostedPolicy() {}

    @Override
    public void validate(RequestMetadata request) {
        if (!request.topic().startsWith("__") && request.configs().containsKey("segment.bytes")) {
            throw new PolicyViolationException("segment.bytes cannot be set here");
        }
    }

    @Override
    public void configure(Map<String, ?> settings) {}

    @Override
    public void close() {}
}
