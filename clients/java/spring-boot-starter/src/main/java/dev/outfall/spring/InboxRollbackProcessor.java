package dev.outfall.spring;

import java.util.List;
import java.util.function.BooleanSupplier;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.springframework.kafka.listener.ContainerProperties;
import org.springframework.kafka.listener.DefaultAfterRollbackProcessor;
import org.springframework.kafka.listener.MessageListenerContainer;
import org.springframework.kafka.support.TopicPartitionOffset;

/**
 * Decides about a record whose container transaction was rolled back. It never skips the record while the inbox is in
 * use, and is otherwise Spring's default.
 */
final class InboxRollbackProcessor<K, V> extends DefaultAfterRollbackProcessor<K, V> {
    private final BooleanSupplier isInboxUsed;
    private final Redelivery redelivery = new Redelivery();

    InboxRollbackProcessor(BooleanSupplier isInboxUsed) {
        this.isInboxUsed = isInboxUsed;
    }

    @Override
    public int deliveryAttempt(TopicPartitionOffset record) {
        return isInboxUsed.getAsBoolean() ? redelivery.nextAttempt(record) : super.deliveryAttempt(record);
    }

    @Override
    public void process(List<ConsumerRecord<K, V>> records, Consumer<K, V> consumer, MessageListenerContainer container,
            Exception error, boolean isRecoverable, ContainerProperties.EOSMode mode) {
        if (isInboxUsed.getAsBoolean()) {
            redelivery.retry(records, error, consumer, container);
        } else {
            super.process(records, consumer, container, error, isRecoverable, mode);
        }
    }
}
