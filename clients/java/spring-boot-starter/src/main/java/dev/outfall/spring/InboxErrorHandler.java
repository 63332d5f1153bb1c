package dev.outfall.spring;

import java.util.List;
import java.util.function.BooleanSupplier;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.ConsumerRecords;
import org.apache.kafka.common.errors.RecordDeserializationException;
import org.springframework.kafka.KafkaException;
import org.springframework.kafka.listener.ContainerProperties;
import org.springframework.kafka.listener.DefaultErrorHandler;
import org.springframework.kafka.listener.MessageListenerContainer;
import org.springframework.kafka.support.TopicPartitionOffset;

/**
 * An error handler that never skips a record while the inbox is in use, and is otherwise Spring's default.
 *
 * <p>If the container has a transaction manager, a listener's failure must roll the transaction back. This handler then
 * throws, and the container's after-rollback processor decides about the record.
 */
final class InboxErrorHandler extends DefaultErrorHandler {
    private final BooleanSupplier isInboxUsed;
    private final Redelivery redelivery = new Redelivery();

    InboxErrorHandler(BooleanSupplier isInboxUsed) {
        this.isInboxUsed = isInboxUsed;
    }

    // Spring has deprecated the second setting, but its containers still use it.
    @SuppressWarnings({"deprecation", "removal"})
    static boolean hasTransactionManager(ContainerProperties properties) {
        return properties.getKafkaAwareTransactionManager() != null || properties.getTransactionManager() != null;
    }

    /** Spring commits the failed record's offset after this handler returns, unless this is false. */
    @Override
    public boolean isAckAfterHandle() {
        return !isInboxUsed.getAsBoolean() && super.isAckAfterHandle();
    }

    @Override
    public int deliveryAttempt(TopicPartitionOffset record) {
        return isInboxUsed.getAsBoolean() ? redelivery.nextAttempt(record) : super.deliveryAttempt(record);
    }

    @Override
    public void handleRemaining(Exception error, List<ConsumerRecord<?, ?>> records, Consumer<?, ?> consumer,
            MessageListenerContainer container) {
        if (hasTransactionManager(container.getContainerProperties())) {
            // Spring has taken the rest of the poll for this handler, so the processor gets only the failed record.
            Redelivery.seekBack(records.subList(1, records.size()), consumer);
            throw unchecked(error);
        } else if (isInboxUsed.getAsBoolean()) {
            redelivery.retry(records, error, consumer, container);
        } else {
            super.handleRemaining(error, records, consumer, container);
        }
    }

    @Override
    public void handleBatch(Exception error, ConsumerRecords<?, ?> records, Consumer<?, ?> consumer,
            MessageListenerContainer container, Runnable invokeListener) {
        if (hasTransactionManager(container.getContainerProperties())) {
            throw unchecked(error);
        } else if (isInboxUsed.getAsBoolean()) {
            redelivery.retry(records, error, consumer, container);
        } else {
            super.handleBatch(error, records, consumer, container, invokeListener);
        }
    }

    @Override
    public void handleOtherException(
            Exception error, Consumer<?, ?> consumer, MessageListenerContainer container, boolean isBatchListener) {
        if (isInboxUsed.getAsBoolean() && error instanceof RecordDeserializationException unreadable) {
            redelivery.retry(unreadable, container);
        } else {
            super.handleOtherException(error, consumer, container, isBatchListener);
        }
    }

    private static RuntimeException unchecked(Exception error) {
        return error instanceof RuntimeException runtime ? runtime : new KafkaException("the listener failed", error);
    }
}
