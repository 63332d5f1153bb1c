package outfall

import (
	"context"
	"fmt"
	"io/fs"
	"log/slog"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"
)

const someTraceparent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"

// headersOf converts "name", "value", "name", "value" and so on.
func headersOf(texts ...string) []kgo.RecordHeader {
	var headers []kgo.RecordHeader
	for i := 0; i < len(texts); i += 2 {
		headers = append(headers, kgo.RecordHeader{Key: texts[i], Value: []byte(texts[i+1])})
	}
	return headers
}

// handlerContext returns the context that a handler gets for this event.
func handlerContext(t *testing.T, outer context.Context, event Event) context.Context {
	var inner context.Context
	require.NoError(t, CallHandler(outer, "billing", event, func(ctx context.Context, _ Event) error {
		inner = ctx
		return nil
	}))
	return inner
}

func recordSpans(t *testing.T) *tracetest.SpanRecorder {
	recorder := tracetest.NewSpanRecorder()
	otel.SetTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder)))
	t.Cleanup(func() { otel.SetTracerProvider(noop.NewTracerProvider()) })
	return recorder
}

func attributesOf(span sdktrace.ReadOnlySpan) map[string]any {
	attributes := map[string]any{}
	for _, attribute := range span.Attributes() {
		attributes[string(attribute.Key)] = attribute.Value.AsInterface()
	}
	return attributes
}

func TestWithoutAnSDKTheKeyAndTheTracePassThroughUnchanged(t *testing.T) {
	headers := headersOf("routing-key", "k7", "baggage", "routing-key=k7,a=1", "traceparent", someTraceparent, "tracestate", "v=1")
	record := &kgo.Record{Context: handlerContext(t, t.Context(), Event{Headers: headers})}
	StampingHook{}.OnProduceRecordBuffered(record)
	assert.Equal(t, headers, record.Headers)
}

func TestTheKeySurvivesOpenTelemetrysLimits(t *testing.T) {
	var others []string
	for number := range 500 {
		others = append(others, fmt.Sprintf("m%d=%s", number, strings.Repeat("x", 200)))
	}
	ctx := handlerContext(t, t.Context(), Event{Headers: headersOf("baggage", strings.Join(others, ",")+",routing-key=k7")})
	// The key also survives a hop over HTTP, whose propagator drops a header that exceeds the limits.
	carrier := propagation.MapCarrier{}
	propagation.Baggage{}.Inject(ctx, carrier)
	assert.Equal(t, "k7", RoutingKey(propagation.Baggage{}.Extract(t.Context(), carrier)))

	longKey := strings.Repeat("é ", 5000)
	assert.Equal(t, longKey, RoutingKey(handlerContext(t, t.Context(), Event{Headers: headersOf("routing-key", longKey)})))
}

func TestStampingKeepsARecordsOwnKeyAndTrace(t *testing.T) {
	ctx := handlerContext(t, t.Context(), Event{Headers: headersOf("baggage", "sd-routing-key=k7,a=1", "traceparent", someTraceparent)})
	own := headersOf("baggage", "routing-key=mine", "Traceparent", "mine")
	record := &kgo.Record{Headers: own}
	Stamp(ctx, record)
	assert.Equal(t, own, record.Headers)

	shared := headersOf("Baggage", "a=2", "tracestate", "stale=1")
	record = &kgo.Record{Headers: shared}
	Stamp(ctx, record)
	expected := headersOf("routing-key", "k7", "baggage", "routing-key=k7,a=2,sd-routing-key=k7", "traceparent", someTraceparent)
	assert.Equal(t, expected, record.Headers)
	assert.Equal(t, headersOf("Baggage", "a=2", "tracestate", "stale=1"), shared)
}

func TestTheTraceIsStampedWithoutARoutingKey(t *testing.T) {
	record := &kgo.Record{}
	Stamp(handlerContext(t, t.Context(), Event{Headers: headersOf("baggage", "a=1", "traceparent", someTraceparent)}), record)
	assert.Equal(t, headersOf("traceparent", someTraceparent), record.Headers)
}

func TestAHandlerRunsInAConsumerSpanOfTheRecordsTrace(t *testing.T) {
	spans := recordSpans(t)
	event := Event{Topic: "orders", Partition: 3, Offset: 17, Headers: headersOf("id", "e1", "traceparent", someTraceparent)}
	ctx := handlerContext(t, t.Context(), event)
	require.Len(t, spans.Ended(), 1)
	span := spans.Ended()[0]
	assert.Equal(t, "process orders", span.Name())
	assert.Equal(t, trace.SpanKindConsumer, span.SpanKind())
	assert.Equal(t, codes.Unset, span.Status().Code)
	assert.Equal(t, "b7ad6b7169203331", span.Parent().SpanID().String())
	assert.Equal(t, "00-0af7651916cd43dd8448eb211c80319c-"+span.SpanContext().SpanID().String()+"-01", traceHeadersOf(ctx).parent)
	assert.Equal(t, map[string]any{
		"messaging.system":                   "kafka",
		"messaging.operation.name":           "process",
		"messaging.operation.type":           "process",
		"messaging.destination.name":         "orders",
		"messaging.destination.partition.id": "3",
		"messaging.kafka.offset":             int64(17),
		"messaging.consumer.group.name":      "billing",
		"messaging.message.id":               "e1",
	}, attributesOf(span))

	// A record with a malformed traceparent starts a new trace, even if the caller has a span.
	handlerContext(t, ctx, Event{Headers: headersOf("traceparent", "00-junk")})
	assert.False(t, spans.Ended()[1].Parent().IsValid())
}

func TestAFailedSpanHasTheErrorsTypeButNotItsText(t *testing.T) {
	spans := recordSpans(t)
	failure := fmt.Errorf("secret: %w", fs.ErrNotExist)
	assert.Equal(t, failure, CallHandler(t.Context(), "g", Event{}, func(context.Context, Event) error { return failure }))
	assert.PanicsWithValue(t, "secret", func() {
		_ = CallHandler(t.Context(), "g", Event{}, func(context.Context, Event) error { panic("secret") })
	})
	for number, errorType := range []string{"*errors.errorString", "panic"} {
		span := spans.Ended()[number]
		assert.Equal(t, sdktrace.Status{Code: codes.Error}, span.Status())
		assert.Equal(t, errorType, attributesOf(span)["error.type"])
		assert.Empty(t, span.Events())
	}
}

func TestAMalformedSequenceIsNone(t *testing.T) {
	for _, text := range []string{"", "-1", "+1", " 1", "1.0", "1_0", "1000000000000000000"} {
		_, ok := Event{Headers: headersOf("sequence", text)}.Sequence()
		assert.False(t, ok, text)
	}
}

func TestPrintingRevealsNoPayloadAndNoToken(t *testing.T) {
	var output strings.Builder
	for _, value := range []any{Event{Topic: "orders", Value: []byte("secret")}, Settings{Token: "secret"}} {
		fmt.Fprintf(&output, "%v %+v %#v", value, value, value)
		slog.New(slog.NewJSONHandler(&output, nil)).Info("", "value", value)
	}
	assert.Equal(t, 4, strings.Count(output.String(), "orders [0] @0"))
	assert.NotContains(t, output.String(), "secret")
}
