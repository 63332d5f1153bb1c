package dev.outfall.kit;

import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import org.apache.kafka.common.header.Header;

/**
 * Reads a record's routing key and baggage from its headers, and writes baggage as a header.
 *
 * <p>The routing key is the {@code routing-key} member of the baggage, or else the {@code routing-key} header, or else
 * the {@code sd-routing-key} member that Signadot sets. Every version of a service must find the same key, so none of
 * these names can be configured. OpenTelemetry's parser is not used, because it drops whatever exceeds its limits.
 */
final class BaggageHeaders {
    static final String ROUTING_KEY = "routing-key";
    static final String BAGGAGE = "baggage";
    static final String SIGNADOT_KEY = "sd-routing-key";
    // The W3C standard's limits for one baggage header.
    private static final int MAX_MEMBERS = 64;
    private static final int MAX_BYTES = 8192;
    private static final HexFormat HEX = HexFormat.of().withUpperCase();

    private BaggageHeaders() {}

    /**
     * Returns a record's baggage members. The routing key is under {@link #ROUTING_KEY}, whichever header it came from.
     * Malformed members are ignored, and the last member of each name wins.
     */
    static Map<String, String> read(Iterable<Header> headers) {
        Map<String, String> members = null;
        byte[] keyHeader = null;
        for (Header header : headers) {
            boolean isBaggage = hasName(header, BAGGAGE);
            if ((isBaggage || hasName(header, ROUTING_KEY)) && header.value() != null && header.value().length > 0) {
                if (members == null) {
                    members = new HashMap<>(4);
                }
                if (isBaggage) {
                    parse(header.value(), members);
                } else {
                    keyHeader = header.value();
                }
            }
        }
        if (members == null) {
            return Map.of();
        }
        if (!members.containsKey(ROUTING_KEY)) {
            if (keyHeader != null) {
                members.put(ROUTING_KEY, new String(keyHeader, StandardCharsets.UTF_8));
            } else if (members.containsKey(SIGNADOT_KEY)) {
                members.put(ROUTING_KEY, members.get(SIGNADOT_KEY));
            }
        }
        return members;
    }

    /**
     * Compares a header's name, ignoring ASCII case. equalsIgnoreCase alone would also match some non-ASCII letters.
     */
    static boolean hasName(Header header, String name) {
        String actual = header.key();
        return actual.length() == name.length()
                && (actual.equals(name) || actual.equalsIgnoreCase(name) && actual.chars().allMatch(c -> c < 128));
    }

    /** Returns the routing key among the members, or null. An empty key counts as none. */
    static String routingKeyOf(Map<String, String> members) {
        String ours = members.getOrDefault(ROUTING_KEY, "");
        String key = ours.isEmpty() ? members.getOrDefault(SIGNADOT_KEY, "") : ours;
        return key.isEmpty() ? null : key;
    }

    /**
     * Formats a W3C {@code baggage} header with the routing key first, and then as many other members as the standard
     * allows. Returns null if there is nothing to write.
     */
    static String write(Map<String, String> members) {
        List<String> written = new ArrayList<>();
        String key = routingKeyOf(members);
        if (key != null) {
            written.add(formatMember(ROUTING_KEY, key));
        }
        int size = written.isEmpty() ? 0 : written.get(0).length() + 1;
        for (Map.Entry<String, String> entry : new TreeMap<>(members).entrySet()) {
            String member = formatMember(entry.getKey(), entry.getValue());
            boolean fits = written.size() < MAX_MEMBERS && size + member.length() <= MAX_BYTES;
            if (fits && !entry.getValue().isEmpty() && !entry.getKey().equals(ROUTING_KEY) && isToken(entry.getKey())) {
                written.add(member);
                size += member.length() + 1;
            }
        }
        return written.isEmpty() ? null : String.join(",", written);
    }

    /** Adds the valid members of a header of the form {@code name=value;properties,name=value}. */
    private static void parse(byte[] header, Map<String, String> members) {
        for (int start = 0, end; start < header.length; start = end + 1) {
            end = find(header, ',', start, header.length);
            int properties = find(header, ';', start, end);
            int equals = find(header, '=', start, properties);
            String name = trim(header, start, equals);
            String value = equals < properties ? percentDecode(trim(header, equals + 1, properties)) : "";
            if (isToken(name) && !value.isEmpty()) {
                members.put(name, value);
            }
        }
    }

    /** Returns the index of the first such character in the range, or {@code end} if there is none. */
    private static int find(byte[] text, char wanted, int start, int end) {
        int index = start;
        while (index < end && text[index] != wanted) {
            index++;
        }
        return index;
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

    /** Decodes a member's value. Returns an empty string if the value is malformed. */
    private static String percentDecode(String value) {
        byte[] bytes = new byte[value.length()];
        int size = 0;
        for (int index = 0; index < value.length(); index++) {
            char c = value.charAt(index);
            if (c == '%') {
                if (index + 2 >= value.length()
                        || !HexFormat.isHexDigit(value.charAt(index + 1))
                        || !HexFormat.isHexDigit(value.charAt(index + 2))) {
                    return "";
                }
                bytes[size++] = (byte) HexFormat.fromHexDigits(value, index + 1, index + 3);
                index += 2;
            } else if (c <= ' ' || c > '~' || c == '"' || c == '\\') {
                return "";
            } else {
                bytes[size++] = (byte) c;
            }
        }
        return size == value.length() ? value : new String(bytes, 0, size, StandardCharsets.UTF_8);
    }

    private static String formatMember(String name, String value) {
        return name + "=" + escape(value);
    }

    /** Percent-encodes all but the unreserved characters, so that the result is safe in baggage and in a URL. */
    static String escape(String value) {
        StringBuilder text = new StringBuilder();
        for (byte b : value.getBytes(StandardCharsets.UTF_8)) {
            text.append(isAlphanumericOr(b, "-._~") ? String.valueOf((char) b) : "%" + HEX.toHexDigits(b));
        }
        return text.toString();
    }

    /** Whether the name is an HTTP token, as the name of a member must be. */
    private static boolean isToken(String name) {
        for (int index = 0; index < name.length(); index++) {
            if (!isAlphanumericOr(name.charAt(index), "-._!#$%&'*+^`|~")) {
                return false;
            }
        }
        return !name.isEmpty();
    }

    private static boolean isAlphanumericOr(int c, String punctuation) {
        return c > 0 && c < 128 && (Character.isLetterOrDigit(c) || punctuation.indexOf(c) >= 0);
    }
}
