package dev.outfall.kit;

import io.opentelemetry.api.trace.Span;
import io.opentelemetry.api.trace.SpanBuilder;
import io.opentelemetry.api.trace.SpanKind;
import io.opentelemetry.api.trace.StatusCode;
import io.opentelemetry.api.trace.Tracer;
import io.opentelemetry.context.Context;
import io.opentelemetry.context.Scope;
import org.apache.kafka.clients.consumer.ConsumerRecord;

/**
 * The span of one call of a handler, following OpenTelemetry's messaging conventions. Until it is closed, the span and
 * the record's baggage are current. Without an OpenTelemetry SDK, the record's own trace context is current instead.
 *
 * <p>The kit's consumers open this span themselves. In your own poll loop or a batch listener, use {@link #run}.
 */
public final class ConsumerSpan implements AutoCloseable {
    private final Span span;
    private final Scope scope;

    private ConsumerSpan(Span span, Scope scope) {
        this.span = span;
        this.scope = scope;
    }

    /** Calls the handler in a span for the record. The group is the consumer's group, or null if it has none. */
    public static <K, V, E extends Exception> void run(
            ConsumerRecord<K, V> record, String group, GatedConsumer.Handler<K, V, E> handler) throws E {
        try (ConsumerSpan span = start(record, group)) {
            try {
                handler.handle(record);
            } catch (Throwable error) {
                span.fail(error);
                throw error;
            }
        }
    }

    /** Starts a span in the record's trace. Close it on the same thread. */
    public static ConsumerSpan start(ConsumerRecord<?, ?> record, String group) {
        Context parent = Routing.contextOf(record);
        Tracer tracer = Tracing.tracer();
        if (tracer == null) {
            return new ConsumerSpan(Span.getInvalid(), parent.makeCurrent());
        }
        SpanBuilder builder = tracer.spanBuilder("process " + record.topic())
                .setParent(parent)
                .setSpanKind(SpanKind.CONSUMER)
                .setAttribute("messaging.system", "kafka")
                .setAttribute("messaging.operation.name", "process")
                .setAttribute("messaging.operation.type", "process")
                .setAttribute("messaging.destination.name", record.topic())
                .setAttribute("messaging.destination.partition.id", Integer.toString(record.partition()))
                .setAttribute("messaging.kafka.offset", record.offset());
        if (group != null) {
            builder.setAttribute("messaging.consumer.group.name", group);
        }
        Event.of(record).id().ifPresent(id -> builder.setAttribute("messaging.message.id", id));
        Span span = builder.startSpan();
        return new ConsumerSpan(span, parent.with(span).makeCurrent());
    }

    /** Marks the span as failed. Only the error's class is recorded, because its text can quote the payload. */
    public void fail(Throwable error) {
        span.setStatus(StatusCode.ERROR);
        span.setAttribute("error.type", error.getClass().getName());
    }

    /** Ends the span, and restores the context that was current before it. */
    @Override
    public void close() {
        scope.close();
        span.end();
    }
}
