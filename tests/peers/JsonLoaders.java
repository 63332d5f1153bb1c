import com.github.erosb.jsonsKema.JsonParser;
import com.github.erosb.jsonsKema.PrepopulatedSchemaClient;
import com.github.erosb.jsonsKema.SchemaLoaderConfig;
import java.net.URI;
import java.util.HashMap;
import java.util.Map;
import java.util.Scanner;
import org.everit.json.schema.loader.SchemaLoader;
import org.everit.json.schema.loader.internal.ReferenceResolver;
import org.json.JSONObject;

/**
 * Loads JSON Schemas with the two libraries that Confluent's registry and Java deserializer use. It gives them the
 * references as `loadPreviousDraft` and `loadLatestDraft` do in Confluent's JsonSchema.java, but fetches nothing.
 *
 * <p>Each line of input is {"schema": TEXT, "files": {NAME: TEXT}}. Each line of output is "ok" or an error.
 */
public class JsonLoaders {
    public static void main(String[] arguments) {
        Scanner input = new Scanner(System.in, "UTF-8");
        while (input.hasNextLine()) {
            JSONObject request = new JSONObject(input.nextLine());
            JSONObject schema = new JSONObject(request.getString("schema"));
            try {
                if (schema.optString("$schema").contains("/draft/20")) {
                    loadSince2019(schema, request.getJSONObject("files"));
                } else {
                    loadUpToDraft7(schema, request.getJSONObject("files"));
                }
                System.out.println("ok");
            } catch (RuntimeException error) {
                System.out.println(error.toString().replace('\n', ' '));
            }
        }
    }

    static void loadUpToDraft7(JSONObject schema, JSONObject files) {
        URI id = schema.has("$id") ? URI.create(schema.getString("$id")) : null;
        var loader = SchemaLoader.builder().draftV7Support().schemaJson(schema).schemaClient(JsonLoaders::refuse);
        for (String name : files.keySet()) {
            loader.registerSchemaByURI(ReferenceResolver.resolve(id, name), new JSONObject(files.getString(name)));
        }
        loader.build().load().build();
    }

    static void loadSince2019(JSONObject schema, JSONObject files) {
        Map<URI, String> texts = new HashMap<>();
        for (String name : files.keySet()) {
            texts.put(URI.create(name), files.getString(name));
            if (!name.contains(":") && !name.startsWith(".")) {
                texts.put(URI.create("./" + name), files.getString(name));
            }
        }
        var client = new PrepopulatedSchemaClient(JsonLoaders::refuse, texts);
        var config = new SchemaLoaderConfig(client, URI.create("mem://input"), texts);
        new com.github.erosb.jsonsKema.SchemaLoader(new JsonParser(schema.toString()).parse(), config).load();
    }

    static <T> T refuse(Object address) {
        throw new IllegalArgumentException("no reference is named " + address);
    }
}
