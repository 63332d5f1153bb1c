import com.google.gson.JsonParser;
import com.zaxxer.hikari.HikariDataSource;
import dev.outfall.kit.Database;
import dev.outfall.kit.Options;
import dev.outfall.kit.Processor;
import java.sql.Connection;
import java.sql.PreparedStatement;
import java.sql.SQLException;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.common.serialization.StringDeserializer;

/**
 * Keeps each account's balance, by applying each event once and in order.
 *
 * <pre>java -cp 'lib/*' Balances.java BROKERS GROUP TOPIC JDBC_URL</pre>
 *
 * <p>The folder lib must hold outfall-kit, HikariCP and the Postgres driver, with their dependencies. First apply the
 * output of {@code outfall sql} to the database, and create the table:
 *
 * <pre>CREATE TABLE balances (account text PRIMARY KEY, cents bigint)</pre>
 */
public final class Balances {
    private Balances() {}

    static void book(ConsumerRecord<String, String> record, Connection connection) throws SQLException {
        String sql = "INSERT INTO balances VALUES (?, ?)"
                + " ON CONFLICT (account) DO UPDATE SET cents = balances.cents + excluded.cents";
        try (PreparedStatement statement = connection.prepareStatement(sql)) {
            statement.setString(1, record.key());
            statement.setLong(2, JsonParser.parseString(record.value()).getAsJsonObject().get("cents").getAsLong());
            statement.execute();
        }
    }

    public static void main(String[] arguments) {
        Map<String, Object> config = Map.of(
                "bootstrap.servers", arguments[0],
                "group.id", arguments[1],
                "auto.offset.reset", "earliest",
                "key.deserializer", StringDeserializer.class,
                "value.deserializer", StringDeserializer.class);
        Options options = new Options().inbox().guard().workers(8).deadLetterTopic("balances.dead-letters");
        try (HikariDataSource pool = new HikariDataSource()) {
            pool.setJdbcUrl(arguments[3]);
            new Processor<String, String>(config, List.of(arguments[2]), options)
                    .runIn(Database.of(pool), Balances::book);
        }
    }
}
