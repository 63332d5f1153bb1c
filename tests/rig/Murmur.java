import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.HexFormat;
import org.apache.kafka.common.utils.Utils;

/**
 * Reads one key in hex from each line, and prints the hash that Kafka's Java producer computes for it. The key's
 * partition is that hash modulo the partition count.
 */
public final class Murmur {
    private Murmur() {}

    public static void main(String[] arguments) throws IOException {
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.US_ASCII));
        for (String line = input.readLine(); line != null; line = input.readLine()) {
            System.out.println(Utils.toPositive(Utils.murmur2(HexFormat.of().parseHex(line))));
        }
    }
}
