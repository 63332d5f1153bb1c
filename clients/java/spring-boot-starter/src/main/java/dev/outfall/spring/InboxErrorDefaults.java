package dev.outfall.spring;

import java.util.ArrayList;
import java.util.List;
import org.springframework.beans.DirectFieldAccessor;
import org.springframework.beans.factory.config.BeanPostProcessor;
import org.springframework.kafka.config.AbstractKafkaListenerContainerFactory;

/**
 * Replaces Spring's default error handling, which skips a record after ten failures, where the inbox is in use.
 *
 * <p>The inbox is in use once anything has asked for the {@link ListenerInbox} bean. That may happen after the
 * containers have started, so the handlers are installed first and check at each failure. They go on the container
 * factory, so that a handler which the application sets later, on the factory or on a container, replaces them.
 */
final class InboxErrorDefaults implements BeanPostProcessor {
    /**
     * The factories with a transaction manager. Spring gives those no error handler, so they get one only when the
     * inbox comes into use. They need it only to pause after a poll that cannot deserialize a record.
     */
    private final List<AbstractKafkaListenerContainerFactory<?, ?, ?>> transactionalFactories = new ArrayList<>();
    private volatile boolean isInboxUsed;

    @Override
    public Object postProcessBeforeInitialization(Object bean, String name) {
        if (bean instanceof AbstractKafkaListenerContainerFactory<?, ?, ?> factory) {
            addDefaults(factory);
        }
        return bean;
    }

    synchronized void noteInboxUsed() {
        isInboxUsed = true;
        transactionalFactories.forEach(this::addErrorHandler);
    }

    private synchronized void addDefaults(AbstractKafkaListenerContainerFactory<?, ?, ?> factory) {
        boolean hasOwnProcessor = isSet(factory, "afterRollbackProcessor");
        if (!hasOwnProcessor) {
            factory.setAfterRollbackProcessor(new InboxRollbackProcessor<>(() -> isInboxUsed));
        }
        if (!InboxErrorHandler.hasTransactionManager(factory.getContainerProperties())) {
            addErrorHandler(factory);
        } else if (!hasOwnProcessor) {
            transactionalFactories.add(factory);
            if (isInboxUsed) {
                addErrorHandler(factory);
            }
        }
    }

    private void addErrorHandler(AbstractKafkaListenerContainerFactory<?, ?, ?> factory) {
        if (!isSet(factory, "commonErrorHandler")) {
            factory.setCommonErrorHandler(new InboxErrorHandler(() -> isInboxUsed));
        }
    }

    /** Reads the factory's field, because Spring has no getter for either setting. */
    private static boolean isSet(AbstractKafkaListenerContainerFactory<?, ?, ?> factory, String field) {
        return new DirectFieldAccessor(factory).getPropertyValue(field) != null;
    }
}
