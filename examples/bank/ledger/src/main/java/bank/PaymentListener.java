package bank;

import com.fasterxml.jackson.core.JsonProcessingException;
import com.fasterxml.jackson.databind.ObjectMapper;
import dev.outfall.spring.ListenerInbox;
import dev.outfall.spring.TransactionalOutbox;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.springframework.jdbc.core.simple.JdbcClient;
import org.springframework.kafka.annotation.KafkaListener;
import org.springframework.stereotype.Component;
import org.springframework.transaction.annotation.Transactional;

/** Books each payment once, and announces the new balance. */
@Component
class PaymentListener {
    record PaymentReceived(long cents) {}

    record BalanceChanged(long balance) {}

    private static final String ADD_TO_BALANCE = """
            INSERT INTO balances VALUES (?, ?)
            ON CONFLICT (account) DO UPDATE SET cents = balances.cents + excluded.cents
            RETURNING cents""";

    private final ObjectMapper json = new ObjectMapper();
    private final JdbcClient database;
    private final ListenerInbox inbox;
    private final TransactionalOutbox outbox;

    PaymentListener(JdbcClient database, ListenerInbox inbox, TransactionalOutbox outbox) {
        this.database = database;
        this.inbox = inbox;
        this.outbox = outbox;
    }

    @KafkaListener(topics = "${BANK_PREFIX}.payment")
    @Transactional(rollbackFor = Exception.class)
    public void book(ConsumerRecord<String, String> record) throws JsonProcessingException {
        if (!inbox.accept(record)) {
            return;
        }
        String account = record.key();
        PaymentReceived payment = json.readValue(record.value(), PaymentReceived.class);
        long balance = database.sql(ADD_TO_BALANCE).params(account, payment.cents()).query(Long.class).single();
        outbox.emit("balance", account, "BalanceChanged", json.writeValueAsString(new BalanceChanged(balance)));
    }
}
