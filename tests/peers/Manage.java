import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.File;
import java.util.HashMap;
import java.util.Map;
import java.util.function.BooleanSupplier;
import org.sourcelab.kafka.connect.apiclient.Configuration;
import org.sourcelab.kafka.connect.apiclient.KafkaConnectClient;
import org.sourcelab.kafka.connect.apiclient.request.dto.ConnectorPluginConfigDefinition;
import org.sourcelab.kafka.connect.apiclient.request.dto.NewConnectorDefinition;
import org.sourcelab.kafka.connect.apiclient.request.post.PostConnectorRestart;
import org.sourcelab.kafka.connect.apiclient.rest.exceptions.ResourceNotFoundException;

/**
 * Creates, changes and deletes a connector with SourceLab's Kafka Connect client, and fails on any wrong reply.
 *
 * <p>The arguments are the API's URL, and a file that holds the JSON body of {@code POST /connectors}.
 */
public class Manage {
    static void check(boolean holds) {
        if (!holds) throw new AssertionError();
    }

    static void waitFor(BooleanSupplier condition) throws InterruptedException {
        long deadline = System.nanoTime() + 60_000_000_000L;
        while (!condition.getAsBoolean()) {
            check(System.nanoTime() < deadline);
            Thread.sleep(50);
        }
    }

    public static void main(String[] arguments) throws Exception {
        KafkaConnectClient client = new KafkaConnectClient(new Configuration(arguments[0]));
        JsonNode request = new ObjectMapper().readTree(new File(arguments[1]));
        String name = request.get("name").asText();
        Map<String, String> config = new HashMap<>(Map.of("name", name));
        request.get("config").fieldNames().forEachRemaining(key -> config.put(key, request.get("config").get(key).asText()));

        check(client.getConnectServerVersion().getVersion().startsWith("4."));
        String plugin = client.getConnectorPlugins().iterator().next().getClassName();
        check(client.validateConnectorPluginConfig(new ConnectorPluginConfigDefinition(plugin, config)).getErrorCount() == 0);
        check(client.addConnector(new NewConnectorDefinition(name, config)).getConfig().equals(config));
        waitFor(() -> !client.getConnectorTopics(name).getTopics().isEmpty());
        System.out.println(client.getConnectorTopics(name).getTopics());
        check(client.getConnectorsWithAllExpandedMetadata().getConnectorNames().contains(name));
        check(client.getConnectorTasks(name).size() == 1 && client.resetConnectorTopics(name));
        check(client.pauseConnector(name));
        waitFor(() -> client.getConnectorTaskStatus(name, 0).getState().equals("PAUSED"));
        config.put("max.batch.size", "10");
        check(client.updateConnectorConfig(name, config).getConfig().equals(client.getConnectorConfig(name)));
        check(client.stopConnector(name));
        waitFor(() -> client.getConnectorStatus(name).getTasks().isEmpty());
        check(client.resumeConnector(name) && client.restartConnectorTask(name, 0));
        check(client.restartConnector(new PostConnectorRestart(name).withIncludeTasks(true)));
        waitFor(() -> client.getConnectorTaskStatus(name, 0).getState().equals("RUNNING"));
        check(client.deleteConnector(name));
        try {
            client.getConnector(name);
        } catch (ResourceNotFoundException expected) {
            System.out.println("deleted");
        }
    }
}
