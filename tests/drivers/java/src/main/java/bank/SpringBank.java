package bank;

import dev.outfall.kit.Processor;
import dev.outfall.spring.ListenerInbox;
import dev.outfall.spring.SpringDatabase;
import java.io.IOException;
import java.sql.Connection;
import java.util.List;
import javax.sql.DataSource;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.context.ApplicationContext;
import org.springframework.context.annotation.Bean;
import org.springframework.jdbc.core.JdbcTemplate;
import org.springframework.kafka.annotation.KafkaListener;
import org.springframework.kafka.core.ConsumerFactory;
import org.springframework.stereotype.Component;
import org.springframework.transaction.PlatformTransactionManager;
import org.springframework.transaction.annotation.Transactional;

/** The Spring driver for DRIVER_BANK. It runs ListenerInbox in a listener, or a Processor with SpringDatabase. */
@SpringBootApplication
public class SpringBank {
    public static void run(String topic, String[] properties) {
        boolean isAlone = Bank.BANK.get("is_alone").getAsBoolean();
        System.setProperty("listens", String.valueOf(isAlone));
        System.setProperty("spring.kafka.consumer.isolation-level", "read_committed");
        Bank.BANK.getAsJsonObject("config").asMap()
                .forEach((name, value) ->
                        System.setProperty("spring.kafka.consumer.properties." + name, value.getAsString()));
        ApplicationContext context = drivers.Spring.start(SpringBank.class, properties);
        if (!isAlone) {
            ConsumerFactory<?, ?> factory = context.getBean(ConsumerFactory.class);
            SpringDatabase database = new SpringDatabase(
                    context.getBean(PlatformTransactionManager.class), context.getBean(DataSource.class));
            Books books = context.getBean(Books.class);
            new Processor<String, String>(factory.getConfigurationProperties(), List.of(topic), Bank.options())
                    .runIn(database, (record, unused) -> books.book(record));
        }
    }

    @Bean
    static DataSource source() {
        return Bank.pool();
    }

    @Component
    public static class Books {
        private final ListenerInbox inbox;
        private final JdbcTemplate jdbc;
        private boolean hasFailed;

        public Books(ListenerInbox inbox, JdbcTemplate jdbc) {
            this.inbox = inbox;
            this.jdbc = jdbc;
        }

        @KafkaListener(topics = "${topic}", autoStartup = "${listens}")
        @Transactional(rollbackFor = Exception.class)
        public void listen(ConsumerRecord<String, String> record) throws IOException {
            if (inbox.accept(record, Bank.REPLAYS)) {
                if (!hasFailed) {
                    hasFailed = true;
                    throw new IOException("the first record fails once");
                }
                book(record);
            }
        }

        @Transactional
        public void book(ConsumerRecord<String, String> record) {
            jdbc.execute((Connection connection) -> Bank.bookAndEmit(record, connection));
        }
    }
}
