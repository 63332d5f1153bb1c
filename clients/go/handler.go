package outfall

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
)

const tracerName = "outfall-kit"

var consumerKind = trace.WithSpanKind(trace.SpanKindConsumer)

// Handler does the work for one event. Its context has the event's baggage and a span in the event's trace.
type Handler func(ctx context.Context, event Event) error

// CallHandler calls the handler with the event's baggage, in a consumer span whose parent is the event's
// traceparent. The span names group as its consumer group.
//
// [GatedConsumer] does this for you. Call it in a poll loop of your own.
func CallHandler(ctx context.Context, group string, event Event, handler Handler) error {
	ctx = withMembers(ctx, readMembers(event.Headers))
	ctx = withTrace(ctx, event.Headers)
	ctx, span := otel.Tracer(tracerName).Start(ctx, "process "+event.Topic, consumerKind)
	if !span.IsRecording() {
		defer span.End()
		return handler(ctx, event)
	}
	span.SetAttributes(spanAttributes(group, event)...)

	// The span never gets the text of an error or a panic, because that text can quote the payload. The SDK records
	// a panic's text if End itself is deferred, so End is called from a closure.
	errorType := "panic"
	defer func() {
		if errorType != "" {
			span.SetStatus(codes.Error, "")
			span.SetAttributes(attribute.String("error.type", errorType))
		}
		span.End()
	}()
	err := handler(ctx, event)
	errorType = typeOfCause(err)
	return err
}

// spanAttributes follows OpenTelemetry's conventions for messaging.
func spanAttributes(group string, event Event) []attribute.KeyValue {
	attributes := []attribute.KeyValue{
		attribute.String("messaging.system", "kafka"),
		attribute.String("messaging.operation.name", "process"),
		attribute.String("messaging.operation.type", "process"),
		attribute.String("messaging.destination.name", event.Topic),
		attribute.String("messaging.destination.partition.id", strconv.Itoa(int(event.Partition))),
		attribute.Int64("messaging.kafka.offset", event.Offset),
		attribute.String("messaging.consumer.group.name", group),
	}
	if id := event.ID(); id != "" {
		attributes = append(attributes, attribute.String("messaging.message.id", id))
	}
	return attributes
}

// typeOfCause returns the type of the innermost wrapped error, such as "*pgconn.PgError". It returns "" for nil.
func typeOfCause(err error) string {
	if err == nil {
		return ""
	}
	for errors.Unwrap(err) != nil {
		err = errors.Unwrap(err)
	}
	return fmt.Sprintf("%T", err)
}
