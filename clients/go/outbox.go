package outfall

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
)

// The JSON is sent as text, so that no jsonb codec encodes it a second time.
const emitSQL = `SELECT outfall.emit($1, nullif($2, ''), nullif($3, ''), nullif($4, '')::jsonb,
	outfall.merge_context(nullif($5, '')::jsonb, $6, $7, $8), $9)::text`

const setBaggageSQL = `SELECT outfall.set_baggage($1),
	set_config('outfall.traceparent', $2, true), set_config('outfall.tracestate', $3, true)`

var errNoTransaction = errors.New("the transaction is nil. Begin one, and pass it")

// OutboxEvent is an event for [Emit] to write.
type OutboxEvent struct {
	// AggregateType selects the topic. By default, "account" goes to outbox.event.account.
	AggregateType string
	// AggregateID names the entity, and becomes the Kafka key. Only an unnumbered event may leave it empty.
	AggregateID string
	// Type says what happened, such as "MoneyDeposited".
	Type string
	// Payload is encoded with encoding/json. As in pgx, a string, a []byte or a json.RawMessage must already be
	// JSON. Nil, or anything else that is null in JSON, writes a tombstone.
	Payload any
	// Metadata is optional, and is encoded like Payload. Its members win over those of the context.
	Metadata any
	// Unnumbered leaves the event without a sequence number.
	Unnumbered bool
}

// Emit writes an event to the outbox in your transaction, with the context's baggage and trace. It returns the
// event's id.
func Emit(ctx context.Context, tx pgx.Tx, event OutboxEvent) (string, error) {
	if tx == nil {
		return "", fmt.Errorf("cannot emit the event: %w", errNoTransaction)
	}
	if event.AggregateType == "" {
		return "", errors.New("cannot emit the event: its AggregateType is empty. Set it, because it selects the topic")
	}
	payload, err := encodeJSON(event.Payload)
	if err != nil {
		return "", fmt.Errorf("cannot encode the event's Payload: %w", err)
	}
	metadata, err := encodeJSON(event.Metadata)
	if err != nil {
		return "", fmt.Errorf("cannot encode the event's Metadata: %w", err)
	}
	current := traceHeadersOf(ctx)
	row := tx.QueryRow(ctx, emitSQL, event.AggregateType, event.AggregateID, event.Type, payload, metadata,
		BaggageHeader(ctx), current.parent, current.state, !event.Unnumbered)
	var id string
	if err := row.Scan(&id); err != nil {
		return "", explainSQLError("cannot emit the event", err)
	}
	return id, nil
}

// SetBaggage attaches the context's baggage and trace to the outbox events that this transaction writes from here
// on. Call it before you write events with SQL of your own. [Emit] does not need it.
func SetBaggage(ctx context.Context, tx pgx.Tx) error {
	if tx == nil {
		return fmt.Errorf("cannot set the baggage: %w", errNoTransaction)
	}
	current := traceHeadersOf(ctx)
	if _, err := tx.Exec(ctx, setBaggageSQL, BaggageHeader(ctx), current.parent, current.state); err != nil {
		return explainSQLError("cannot set the baggage", err)
	}
	return nil
}

// encodeJSON returns a value's JSON text, or "" for null.
func encodeJSON(value any) (string, error) {
	var text []byte
	switch given := value.(type) {
	case string:
		text = []byte(given)
	case []byte:
		text = given
	case json.RawMessage:
		text = given
	default:
		var err error
		if text, err = json.Marshal(value); err != nil {
			return "", err
		}
	}
	if text == nil || string(bytes.TrimSpace(text)) == "null" {
		return "", nil
	}
	if !json.Valid(text) {
		return "", errors.New("a string or a []byte must already be JSON. Pass a struct or a map to have it encoded")
	}
	return string(text), nil
}
