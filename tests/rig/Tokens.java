import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import javax.security.auth.callback.Callback;
import javax.security.auth.callback.UnsupportedCallbackException;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerExtensionsValidatorCallback;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerToken;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallbackHandler;

/**
 * Kafka's own validator of OAuth tokens, which also tells the tests what it has accepted.
 *
 * <p>In the folder of the JAAS option "folder", it appends a token's expiry time to the file SUBJECT.expiries, and
 * the extensions that came with the token to SUBJECT.extensions.
 */
public final class Tokens extends OAuthBearerValidatorCallbackHandler {
    private Path folder;

    /** The broker creates this class by reflection. */
    public Tokens() {}

    @Override
    public void configure(Map<String, ?> settings, String mechanism, List<AppConfigurationEntry> entries) {
        super.configure(settings, mechanism, entries);
        folder = Path.of((String) entries.get(0).getOptions().get("folder"));
    }

    @Override
    public void handle(Callback[] callbacks) throws IOException, UnsupportedCallbackException {
        super.handle(callbacks);
        for (Callback callback : callbacks) {
            // The broker asks about the extensions only after it has accepted the token.
            if (callback instanceof OAuthBearerExtensionsValidatorCallback accepted) {
                OAuthBearerToken token = accepted.token();
                append(token.principalName() + ".expiries", token.lifetimeMs());
                append(token.principalName() + ".extensions", new TreeMap<>(accepted.inputExtensions().map()));
            }
        }
    }

    private void append(String file, Object line) throws IOException {
        Files.writeString(folder.resolve(file), line + "\n", StandardOpenOption.CREATE, StandardOpenOption.APPEND);
    }
}
