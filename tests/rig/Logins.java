import java.io.IOException;
import java.net.URI;
import java.net.URLDecoder;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.security.GeneralSecurityException;
import java.security.MessageDigest;
import java.time.Instant;
import java.time.format.DateTimeFormatter;
import java.util.Base64;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import java.util.stream.Collectors;
import javax.crypto.Mac;
import javax.crypto.spec.SecretKeySpec;
import javax.security.auth.callback.Callback;
import javax.security.auth.callback.NameCallback;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerToken;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallback;
import org.apache.kafka.common.security.plain.PlainAuthenticateCallback;

/**
 * Checks SASL PLAIN passwords and MSK IAM tokens inside the test broker.
 *
 * <p>The folder in the JAAS option "folder" has one file for each user or access key id, which holds its secret.
 * The tests' session tokens start with their expiry time, in Unix seconds.
 */
public final class Logins implements AuthenticateCallbackHandler {
    private Path folder;

    private record Token(String value, Set<String> scope, long lifetimeMs, String principalName, Long startTimeMs)
            implements OAuthBearerToken {}

    /** The broker creates this class by reflection. */
    public Logins() {}

    @Override
    public void configure(Map<String, ?> settings, String mechanism, List<AppConfigurationEntry> entries) {
        folder = Path.of((String) entries.get(0).getOptions().get("folder"));
    }

    @Override
    public void handle(Callback[] callbacks) throws IOException {
        Path passwordFile = null;
        for (Callback callback : callbacks) {
            if (callback instanceof NameCallback name) {
                passwordFile = folder.resolve(name.getDefaultName());
            } else if (callback instanceof PlainAuthenticateCallback plain) {
                String password = new String(plain.password());
                plain.authenticated(Files.exists(passwordFile) && Files.readString(passwordFile).equals(password));
            } else if (callback instanceof OAuthBearerValidatorCallback bearer) {
                try {
                    bearer.token(verify(bearer.tokenValue()));
                } catch (GeneralSecurityException | IOException | RuntimeException refused) {
                    bearer.error("invalid_token", null, null);
                }
            }
        }
    }

    /**
     * Checks an MSK token, which is a base64 URL signed with AWS Signature Version 4, and throws if it is invalid.
     * Appends the expiry time of a valid token to the file KEY.expiries, for the tests to read.
     */
    private Token verify(String token) throws GeneralSecurityException, IOException {
        URI url = URI.create(new String(Base64.getUrlDecoder().decode(token), StandardCharsets.UTF_8));
        Map<String, String> query = new TreeMap<>();
        for (String pair : url.getRawQuery().split("&")) {
            query.put(pair.split("=")[0], pair.split("=")[1]);
        }
        String signature = query.remove("X-Amz-Signature");
        String agent = query.remove("User-Agent");
        String[] credential = URLDecoder.decode(query.get("X-Amz-Credential"), StandardCharsets.UTF_8).split("/", 2);
        String accessKeyId = credential[0];
        String scope = credential[1];
        String sorted = query.entrySet().stream().map(Object::toString).collect(Collectors.joining("&"));
        String request = String.join("\n", "GET", "/", sorted, "host:" + url.getHost(), "", "host", sha256(""));
        byte[] key = ("AWS4" + Files.readString(folder.resolve(accessKeyId))).getBytes(StandardCharsets.UTF_8);
        for (String part : scope.split("/")) {
            key = hmac(key, part);
        }
        String date = query.get("X-Amz-Date");
        byte[] expected = hmac(key, String.join("\n", "AWS4-HMAC-SHA256", date, scope, sha256(request)));
        long start = Instant.from(DateTimeFormatter.ofPattern("yyyyMMdd'T'HHmmssX").parse(date)).toEpochMilli();
        long end = start + 1000 * Long.parseLong(query.get("X-Amz-Expires"));
        if (query.containsKey("X-Amz-Security-Token")) {
            end = Math.min(end, 1000 * Long.parseLong(query.get("X-Amz-Security-Token").split("-")[0]));
        }
        if (!HexFormat.of().formatHex(expected).equals(signature) || agent == null || token.contains("=")
                || end <= System.currentTimeMillis() || !"kafka-cluster%3AConnect".equals(query.get("Action"))
                || !scope.endsWith("/us-east-1/kafka-cluster/aws4_request")) {
            throw new GeneralSecurityException();
        }
        Files.writeString(folder.resolve(accessKeyId + ".expiries"), end + "\n",
                StandardOpenOption.CREATE, StandardOpenOption.APPEND);
        return new Token(token, Set.of(), end, accessKeyId, start);
    }

    private static byte[] hmac(byte[] key, String text) throws GeneralSecurityException {
        Mac mac = Mac.getInstance("HmacSHA256");
        mac.init(new SecretKeySpec(key, "HmacSHA256"));
        return mac.doFinal(text.getBytes(StandardCharsets.UTF_8));
    }

    private static String sha256(String text) throws GeneralSecurityException {
        return HexFormat.of().formatHex(MessageDigest.getInstance("SHA-256").digest(text.getBytes(StandardCharsets.UTF_8)));
    }

    @Override
    public void close() {}
}
