import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.IOException;
import java.math.BigDecimal;
import java.net.URI;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HexFormat;
import java.util.LinkedHashMap;
import java.util.List;
import org.apache.avro.Conversions;
import org.apache.avro.Schema;
import org.apache.avro.generic.GenericData;
import org.apache.avro.generic.GenericDatumReader;
import org.apache.avro.generic.GenericRecord;
import org.apache.avro.io.DecoderFactory;

/** Does what read_avro.py does, with Apache Avro's own reader. It takes the same arguments. */
public class ReadAvro {
    private static final ObjectMapper JSON = new ObjectMapper();

    public static void main(String[] arguments) throws IOException {
        var model = new GenericData();
        model.addLogicalTypeConversion(new Conversions.DecimalConversion());
        for (String line : Files.readAllLines(Path.of(arguments[1]))) {
            byte[] value = HexFormat.of().parseHex(line);
            Schema writer = fetch(arguments[0], ByteBuffer.wrap(value).getInt(1));
            Schema reader = arguments.length > 2 ? fetch(arguments[0], Integer.parseInt(arguments[2])) : writer;
            var decoder = DecoderFactory.get().binaryDecoder(value, 5, value.length - 5, null);
            GenericRecord envelope = new GenericDatumReader<GenericRecord>(writer, reader, model).read(null, decoder);
            if (!decoder.isEnd()) {
                throw new IOException("the value has bytes after its datum");
            }
            System.out.write(JSON.writeValueAsBytes(plain(envelope.get("after"))));
            System.out.println();
        }
    }

    private static Schema fetch(String registry, int id) throws IOException {
        try (var reply = URI.create(registry + "/schemas/ids/" + id).toURL().openStream()) {
            return new Schema.Parser().parse(JSON.readTree(reply).get("schema").asText());
        }
    }

    private static Object plain(Object value) {
        if (value instanceof GenericRecord record) {
            var members = new LinkedHashMap<String, Object>();
            record.getSchema().getFields().forEach(field -> members.put(field.name(), plain(record.get(field.pos()))));
            return members;
        } else if (value instanceof List<?> items) {
            return items.stream().map(ReadAvro::plain).toList();
        } else if (value instanceof ByteBuffer bytes) {
            return HexFormat.of().formatHex(bytes.array(), bytes.position(), bytes.limit());
        } else if (value instanceof BigDecimal decimal) {
            return decimal.toPlainString();
        }
        return value instanceof CharSequence ? value.toString() : value;
    }
}
