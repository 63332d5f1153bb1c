// Package outfalltest runs a handler in a unit test, without Kafka.
//
//	event := outfalltest.Event(outfalltest.Fields{Key: "ann", Value: `{"cents": 500}`, RoutingKey: "k7"})
//	err := outfalltest.Run(t.Context(), event, handler)
package outfalltest

import (
	"cmp"
	"context"
	"crypto/rand"
	"strconv"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"outfall.invalid/outfall"
)

// Fields describe an event. All of them are optional.
type Fields struct {
	// Topic is "test" by default.
	Topic string
	Key   string
	// Value is the payload. If it is empty, the event is a tombstone.
	Value string
	Type  string
	// ID is random by default, so that an inbox does not take two events for duplicates.
	ID string
	// Sequence is the event's number. Zero means that it has none.
	Sequence    int64
	RoutingKey  string
	Traceparent string
}

// Event builds an event with the headers that these fields stand for.
func Event(fields Fields) outfall.Event {
	event := outfall.Event{
		Topic:     cmp.Or(fields.Topic, "test"),
		Timestamp: time.Now(),
		Key:       bytesOrNil(fields.Key),
		Value:     bytesOrNil(fields.Value),
	}
	addHeader := func(name, value string) {
		if value != "" {
			event.Headers = append(event.Headers, kgo.RecordHeader{Key: name, Value: []byte(value)})
		}
	}
	addHeader("id", cmp.Or(fields.ID, rand.Text()))
	addHeader("type", fields.Type)
	if fields.Sequence != 0 {
		addHeader("sequence", strconv.FormatInt(fields.Sequence, 10))
	}
	addHeader("routing-key", fields.RoutingKey)
	addHeader("traceparent", fields.Traceparent)
	return event
}

// Run calls the handler as a consumer would, with the event's routing key and trace in its context. It returns the
// handler's error.
func Run(ctx context.Context, event outfall.Event, handler outfall.Handler) error {
	return outfall.CallHandler(ctx, "test", event, handler)
}

func bytesOrNil(text string) []byte {
	if text == "" {
		return nil
	}
	return []byte(text)
}
