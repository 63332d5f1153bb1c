package dev.outfall.spring;

import dev.outfall.kit.ConsumerSpan;
import java.util.function.Supplier;
import org.aopalliance.intercept.MethodInterceptor;
import org.aopalliance.intercept.MethodInvocation;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.springframework.kafka.listener.ListenerExecutionFailedException;

/**
 * Runs a record listener in a {@link ConsumerSpan}. The advice is inside the container's observation and outside the
 * listener's {@code @Transactional}, so the transaction begins with the record's context current.
 */
final class ListenerSpanAdvice implements MethodInterceptor {
    private final Supplier<String> currentGroup;
    private final Runnable tagOpenTransaction;

    ListenerSpanAdvice(Supplier<String> currentGroup, Runnable tagOpenTransaction) {
        this.currentGroup = currentGroup;
        this.tagOpenTransaction = tagOpenTransaction;
    }

    @Override
    public Object invoke(MethodInvocation call) throws Throwable {
        Object[] arguments = call.getArguments();
        if (arguments.length == 0 || !(arguments[0] instanceof ConsumerRecord<?, ?> record)) {
            return call.proceed();
        }
        try (ConsumerSpan span = ConsumerSpan.start(record, currentGroup.get())) {
            try {
                tagOpenTransaction.run();
                return call.proceed();
            } catch (Throwable error) {
                boolean isWrapper = error instanceof ListenerExecutionFailedException && error.getCause() != null;
                span.fail(isWrapper ? error.getCause() : error);
                throw error;
            }
        }
    }
}
