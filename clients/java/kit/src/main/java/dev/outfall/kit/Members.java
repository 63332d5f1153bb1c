package dev.outfall.kit;

import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.TreeMap;
import org.apache.kafka.common.header.Header;

/**
 * How a record's headers carry a routing key. Every version of a service must read the same key, so nothing
 * here can be configured. OpenTelemetry's own parser is not used, since it drops all that is beyond its limits.
 */
final class Members {
    static final String ROUTING_KEY = "routing-key";
    static final String BAGGAGE = "baggage";
    private static final String SIGNADOT_KEY = "sd-routing-key";
    private static final int MAX_MEMBERS = 64;
    private static final int MAX_BYTES = 8192;
    private static final HexFormat HEX = HexFormat.of().withUpperCase();

    private Members() {}

    /** The members of a record's baggage, with its routing key under ROUTING_KEY wherever it came from. */
    static Map<String, String> read(Iterable<Header> headers) {
        Map<String, String> members = null;
        byte[] plain = null;
        for (Header header : headers) {
            boolean isBaggage = is(header, BAGGAGE);
            if ((isBaggage || is(header, ROUTING_KEY)) && header.value() != null && header.value().length > 0) {
                members = members == null ? new HashMap<>(4) : members;
                if (isBaggage) {
                    parse(header.value(), members);
                } else {
                    plain = header.value();
                }
            }
        }
        if (members != null && !members.containsKey(ROUTING_KEY) && (plain != null || members.containsKey(SIGNADOT_KEY))) {
            members.put(ROUTING_KEY, plain == null ? members.get(SIGNADOT_KEY) : new String(plain, StandardCharsets.UTF_8));
        }
        return members == null ? Map.of() : members;
    }

    /** In any case of ASCII letters. equalsIgnoreCase alone would fold some other letters to them. */
    static boolean is(Header header, String name) {
        String given = header.key();
        return given.length() == name.length()
                && (given.equals(name) || given.equalsIgnoreCase(name) && given.chars().allMatch(c -> c < 128));
    }

    /** Null if there is none. */
    static String keyOf(Map<String, String> members) {
        String ours = members.getOrDefault(ROUTING_KEY, "");
        String key = ours.isEmpty() ? members.getOrDefault(SIGNADOT_KEY, "") : ours;
        return key.isEmpty() ? null : key;
    }

    /** A W3C baggage header: the routing key, and then as many other members as the standard allows. */
    static String write(Map<String, String> members) {
        List<String> written = new ArrayList<>();
        Optional.ofNullable(keyOf(members)).ifPresent(key -> written.add(encode(ROUTING_KEY, key)));
        int size = written.isEmpty() ? 0 : written.get(0).length() + 1;
        for (Map.Entry<String, String> entry : new TreeMap<>(members).entrySet()) {
            String member = encode(entry.getKey(), entry.getValue());
            boolean fits = written.size() < MAX_MEMBERS && size + member.length() <= MAX_BYTES;
            if (fits && !entry.getValue().isEmpty() && !entry.getKey().equals(ROUTING_KEY) && isToken(entry.getKey())) {
                written.add(member);
                size += member.length() + 1;
            }
        }
        return written.isEmpty() ? null : String.join(",", written);
    }

    private static void parse(byte[] header, Map<String, String> members) {
        for (int start = 0, end; start < header.length; start = end + 1) {
            end = find(header, ',', start, header.length);
            int properties = find(header, ';', start, end);
            int equals = find(header, '=', start, properties);
            String name = trim(header, start, equals);
            String value = equals < properties ? decode(trim(header, equals + 1, properties)) : "";
            if (isToken(name) && !value.isEmpty()) {
                members.put(name, value);
            }
        }
    }

    private static int find(byte[] text, char wanted, int start, int end) {
        int at = start;
        while (at < end && text[at] != wanted) {
            at++;
        }
        return at;
    }

    private static String trim(byte[] text, int start, int end) {
        while (start < end && (text[start] == ' ' || text[start] == '\t')) {
            start++;
        }
        while (start < end && (text[end - 1] == ' ' || text[end - 1] == '\t')) {
            end--;
        }
        return new String(text, start, end - start, StandardCharsets.ISO_8859_1);
    }

    /** Empty if it is malformed. */
    private static String decode(String value) {
        byte[] bytes = new byte[value.length()];
        int size = 0;
        for (int at = 0; at < value.length(); at++) {
            char c = value.charAt(at);
            if (c == '%') {
                if (at + 2 >= value.length() || !HexFormat.isHexDigit(value.charAt(at + 1)) || !HexFormat.isHexDigit(value.charAt(at + 2))) {
                    return "";
                }
                bytes[size++] = (byte) HexFormat.fromHexDigits(value, at + 1, at + 3);
                at += 2;
            } else if (c <= ' ' || c > '~' || c == '"' || c == '\\') {
                return "";
            } else {
                bytes[size++] = (byte) c;
            }
        }
        return size == value.length() ? value : new String(bytes, 0, size, StandardCharsets.UTF_8);
    }

    private static String encode(String name, String value) {
        return name + "=" + escape(value);
    }

    /** Percent-encodes all but the characters that need it nowhere. */
    static String escape(String value) {
        StringBuilder text = new StringBuilder();
        for (byte b : value.getBytes(StandardCharsets.UTF_8)) {
            text.append(isAmong(b, "-._~") ? String.valueOf((char) b) : "%" + HEX.toHexDigits(b));
        }
        return text.toString();
    }

    private static boolean isToken(String name) {
        for (int at = 0; at < name.length(); at++) {
            if (!isAmong(name.charAt(at), "-._!#$%&'*+^`|~")) {
                return false;
            }
        }
        return !name.isEmpty();
    }

    private static boolean isAmong(int c, String punctuation) {
        return c > 0 && c < 128 && (Character.isLetterOrDigit(c) || punctuation.indexOf(c) >= 0);
    }
}
