package outfall

import (
	"context"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kgo"
)

// Stamp adds the context's routing key, baggage and trace to a record that you are about to produce.
//
// If the context has a routing key and the record has none, the record gains a routing-key header, and one baggage
// header that merges the context's baggage with its own. A record without a traceparent gains the context's trace.
func Stamp(ctx context.Context, record *kgo.Record) {
	stampBaggage(ctx, record)
	stampTrace(ctx, record)
}

// StampingHook calls [Stamp] for each record that a client produces. Install it with
// kgo.WithHooks(outfall.StampingHook{}).
//
// The hook uses the record's Context field. If that is nil, franz-go sets it to the context that was passed to Produce.
type StampingHook struct{}

var _ kgo.HookProduceRecordBuffered = StampingHook{}

// OnProduceRecordBuffered implements [kgo.HookProduceRecordBuffered].
func (StampingHook) OnProduceRecordBuffered(record *kgo.Record) {
	if record.Context != nil {
		Stamp(record.Context, record)
	}
}

func stampBaggage(ctx context.Context, record *kgo.Record) {
	merged := membersOf(ctx)
	key := merged.routingKey()
	if key == "" {
		return
	}
	own := readMembers(record.Headers)
	if own.routingKey() != "" {
		return
	}
	maps.Copy(merged, own)
	setHeader(record, routingKeyName, key)
	setHeader(record, baggageName, merged.header())
}

func stampTrace(ctx context.Context, record *kgo.Record) {
	current := traceHeadersOf(ctx)
	if current.parent == "" || lastValue(record.Headers, traceparentName) != "" {
		return
	}
	setHeader(record, traceparentName, current.parent)
	setHeader(record, tracestateName, current.state)
}

// setHeader replaces the record's headers of this name with one header, or with none if the value is empty. It
// copies the slice first, because several records may share it.
func setHeader(record *kgo.Record, name, value string) {
	record.Headers = slices.DeleteFunc(slices.Clone(record.Headers), func(header kgo.RecordHeader) bool {
		return hasName(header, name)
	})
	if value != "" {
		record.Headers = append(record.Headers, kgo.RecordHeader{Key: name, Value: []byte(value)})
	}
}
