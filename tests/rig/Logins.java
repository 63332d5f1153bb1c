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
 * A broker's check of PLAIN passwords and of MSK tokens. Each user's password, or each access key's
 * secret, is in a file of that name. A session token starts with the time at which it expires.
 */
public final class Logins implements AuthenticateCallbackHandler {
    private Path folder;

    private record Token(String value, Set<String> scope, long lifetimeMs, String principalName, Long startTimeMs)
            implements OAuthBearerToken {}

    /** The broker makes it. */
    public Logins() {}

    @Override
    public void configure(Map<String, ?> settings, String mechanism, List<AppConfigurationEntry> entries) {
        folder = Path.of((String) entries.get(0).getOptions().get("folder"));
    }

    @Override
    public void handle(Callback[] callbacks) throws IOException {
        Path user = null;
        for (Callback callback : callbacks) {
            if (callback instanceof NameCallback name) {
                user = folder.resolve(name.getDefaultName());
            } else if (callback instanceof PlainAuthenticateCallback plain) {
                plain.authenticated(Files.exists(user) && Files.readString(user).equals(new String(plain.password())));
            } else if (callback instanceof OAuthBearerValidatorCallback bearer) {
                try {
                    bearer.token(verify(bearer.tokenValue()));
                } catch (GeneralSecurityException | IOException | RuntimeException refused) {
                    bearer.error("invalid_token", null, null);
                }
            }
        }
    }

    private Token verify(String token) throws GeneralSecurityException, IOException {
        URI url = URI.create(new String(Base64.getUrlDecoder().decode(token), StandardCharsets.UTF_8));
        Map<String, String> query = new TreeMap<>();
        for (String pair : url.getRawQuery().split("&")) {
            query.put(pair.split("=")[0], pair.split("=")[1]);
        }
        String signature = query.remove("X-Amz-Signature");
        String agent = query.remove("User-Agent");
        String[] credential = URLDecoder.decode(query.get("X-Amz-Credential"), StandardCharsets.UTF_8).split("/", 2);
        String sorted = query.entrySet().stream().map(Object::toString).collect(Collectors.joining("&"));
        String request = String.join("\n", "GET", "/", sorted, "host:" + url.getHost(), "", "host", sha256(""));
        byte[] key = ("AWS4" + Files.readString(folder.resolve(credential[0]))).getBytes(StandardCharsets.UTF_8);
        for (String part : credential[1].split("/")) {
            key = hmac(key, part);
        }
        String date = query.get("X-Amz-Date");
        byte[] expected = hmac(key, String.join("\n", "AWS4-HMAC-SHA256", date, credential[1], sha256(request)));
        long start = Instant.from(DateTimeFormatter.ofPattern("yyyyMMdd'T'HHmmssX").parse(date)).toEpochMilli();
        long end = start + 1000 * Long.parseLong(query.get("X-Amz-Expires"));
        if (query.containsKey("X-Amz-Security-Token")) {
            end = Math.min(end, 1000 * Long.parseLong(query.get("X-Amz-Security-Token").split("-")[0]));
        }
        if (!HexFormat.of().formatHex(expected).equals(signature) || agent == null || token.contains("=")
                || end <= System.currentTimeMillis() || !"kafka-cluster%3AConnect".equals(query.get("Action"))
                || !credential[1].endsWith("/us-east-1/kafka-cluster/aws4_request")) {
            throw new GeneralSecurityException();
        }
        Files.writeString(folder.resolve(credential[0] + ".expiries"), end + "\n",
                StandardOpenOption.CREATE, StandardOpenOption.APPEND);
        return new Token(token, Set.of(), end, credential[0], start);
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
