package outfall

import (
	"fmt"
	"log/slog"
	"slices"
	"strconv"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

// The inbox's SQL reads a sequence number of at most this many digits.
const maxSequenceDigits = 18

// Event is a Kafka record, as a handler receives it.
//
// Printing or logging an event shows only its position, so that its payload stays out of logs.
type Event struct {
	Topic     string
	Partition int32
	Offset    int64
	Timestamp time.Time
	// Key is the Kafka key, which is the event's aggregate id. It is not the routing key.
	Key []byte
	// Value is nil for a tombstone.
	Value   []byte
	Headers []kgo.RecordHeader
}

// EventOf returns the event for a record that franz-go returned. The two share their bytes.
func EventOf(record *kgo.Record) Event {
	return Event{
		Topic:     record.Topic,
		Partition: record.Partition,
		Offset:    record.Offset,
		Timestamp: record.Timestamp,
		Key:       record.Key,
		Value:     record.Value,
		Headers:   record.Headers,
	}
}

// Header returns the value of the last header with this name as text, or "" if there is none.
func (e Event) Header(name string) string {
	for _, header := range slices.Backward(e.Headers) {
		if header.Key == name {
			return toUTF8(string(header.Value))
		}
	}
	return ""
}

// ID returns the event's id, or "" if it has none.
func (e Event) ID() string { return e.Header("id") }

// Type returns the event's type, such as "MoneyDeposited", or "" if it has none.
func (e Event) Type() string { return e.Header("type") }

// Sequence returns the event's number among the events of its entity. If the header is absent or is not a whole
// number, ok is false.
func (e Event) Sequence() (number int64, ok bool) {
	text := e.Header("sequence")
	parsed, err := strconv.ParseUint(text, 10, 63)
	if err != nil || len(text) > maxSequenceDigits {
		return 0, false
	}
	return int64(parsed), true
}

// RoutingKey returns the event's routing key, or "" if it has none.
func (e Event) RoutingKey() string { return readMembers(e.Headers).routingKey() }

// String returns the event's position, such as "orders [3] @17".
func (e Event) String() string { return fmt.Sprintf("%s [%d] @%d", e.Topic, e.Partition, e.Offset) }

// GoString keeps the payload out of the %#v format.
func (e Event) GoString() string { return e.String() }

// LogValue keeps the payload out of structured logs.
func (e Event) LogValue() slog.Value { return slog.StringValue(e.String()) }
