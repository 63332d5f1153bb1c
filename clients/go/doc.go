// Package outfall is for Go services that write or consume the events that Outfall publishes.
//
// [Emit] writes an event to the outbox. [GatedConsumer] reads the records that this version of a service owns, and
// [Inbox] drops the duplicates among them. [Stamp] tags a record that the service sends to Kafka itself.
//
// The routing key and the trace travel in a [context.Context], as OpenTelemetry's baggage and span. Pass the context
// of a request or a handler to these functions, and both reach the next service.
package outfall
