package outfalltest_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"go.opentelemetry.io/otel/trace"
	"outfall.invalid/outfall"
	"outfall.invalid/outfall/outfalltest"
)

func TestAHandlerRunsWithoutKafkaAndSeesTheEventsKeyAndTrace(t *testing.T) {
	event := outfalltest.Event(outfalltest.Fields{
		Key: "ann", Value: "{}", Type: "Paid", ID: "e1", Sequence: 7, RoutingKey: "k7",
		Traceparent: "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
	})
	err := outfalltest.Run(t.Context(), event, func(ctx context.Context, event outfall.Event) error {
		sequence, ok := event.Sequence()
		assert.True(t, ok)
		assert.Equal(t, []any{"ann", "{}", "Paid", "e1", int64(7)},
			[]any{string(event.Key), string(event.Value), event.Type(), event.ID(), sequence})
		assert.Equal(t, "k7", outfall.RoutingKey(ctx))
		assert.Equal(t, "0af7651916cd43dd8448eb211c80319c", trace.SpanContextFromContext(ctx).TraceID().String())
		return assert.AnError
	})
	assert.Equal(t, assert.AnError, err)
}

func TestEventsWithoutAnIDAreNotDuplicates(t *testing.T) {
	assert.NotEqual(t, outfalltest.Event(outfalltest.Fields{}).ID(), outfalltest.Event(outfalltest.Fields{}).ID())
}
