// This file moves the baggage and the trace between a record's headers and a context.

package outfall

import (
	"context"

	"github.com/twmb/franz-go/pkg/kgo"
	"go.opentelemetry.io/otel/baggage"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
)

// The global propagator is not used, because it does nothing unless the application has set it.
var tracePropagator propagation.TraceContext

// RoutingKey returns the routing key in the context's baggage, or "" if there is none. In a handler, that is the
// record's routing key.
func RoutingKey(ctx context.Context) string {
	return membersOf(ctx).routingKey()
}

// BaggageHeader returns the context's baggage as a W3C baggage header, with the routing key first. It returns "" if
// the baggage is empty. The SQL function outfall.set_baggage() takes the same format.
func BaggageHeader(ctx context.Context) string {
	return membersOf(ctx).header()
}

func membersOf(ctx context.Context) members {
	found := members{}
	for _, member := range baggage.FromContext(ctx).Members() {
		found[member.Key()] = member.Value()
	}
	return found
}

// withMembers returns a context whose baggage is these members, as far as they fit in one header.
//
// The function baggage.New is not used, because it drops members at random when they exceed its limits. SetMember
// has no limits, so the routing key is kept whatever its size.
func withMembers(ctx context.Context, all members) context.Context {
	if len(all) == 0 && baggage.FromContext(ctx).Len() == 0 {
		return ctx
	}
	var result baggage.Baggage
	for _, member := range all.withinLimits() {
		// These calls fail only for an empty name or for invalid UTF-8, and readMembers returns neither.
		if converted, err := baggage.NewMemberRaw(member.name, member.value); err == nil {
			result, _ = result.SetMember(converted)
		}
	}
	return baggage.ContextWithBaggage(ctx, result)
}

// traceHeaders are the two headers of a W3C trace context. An absent one is "".
type traceHeaders struct {
	parent string
	state  string
}

func traceHeadersOf(ctx context.Context) traceHeaders {
	carrier := propagation.MapCarrier{}
	tracePropagator.Inject(ctx, carrier)
	return traceHeaders{parent: carrier[traceparentName], state: carrier[tracestateName]}
}

// withTrace returns a context whose span is the one that a record's headers name. If they name none, the context
// has no span, so that unrelated records do not join the trace of the code that started the consumer.
func withTrace(ctx context.Context, headers []kgo.RecordHeader) context.Context {
	if trace.SpanContextFromContext(ctx).IsValid() {
		ctx = trace.ContextWithSpanContext(ctx, trace.SpanContext{})
	}
	parent := lastValue(headers, traceparentName)
	if parent == "" {
		return ctx
	}
	carrier := propagation.MapCarrier{traceparentName: parent, tracestateName: lastValue(headers, tracestateName)}
	return tracePropagator.Extract(ctx, carrier)
}
