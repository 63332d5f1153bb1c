//go:build servers

// Package servertests tests the kit against the Postgres in OUTFALL_TEST_DATABASE and the Kafka in OUTFALL_TEST_BROKERS.
package servertests

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"os"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"outfall.invalid/outfall"
	"outfall.invalid/outfall/outfalltest"
)

const someTraceparent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"

func variable(t *testing.T, name string) string {
	require.NotEmpty(t, os.Getenv(name), "set %s", name)
	return os.Getenv(name)
}

// inEachMode runs a test in a transaction that is rolled back, with and without prepared statements. PgBouncer's
// users often turn those off.
func inEachMode(t *testing.T, test func(*testing.T, pgx.Tx)) {
	for _, mode := range []pgx.QueryExecMode{pgx.QueryExecModeCacheStatement, pgx.QueryExecModeExec, pgx.QueryExecModeSimpleProtocol} {
		t.Run(mode.String(), func(t *testing.T) {
			config, err := pgx.ParseConfig(variable(t, "OUTFALL_TEST_DATABASE"))
			require.NoError(t, err)
			config.DefaultQueryExecMode = mode
			connection, err := pgx.ConnectConfig(t.Context(), config)
			require.NoError(t, err)
			defer connection.Close(t.Context())
			tx, err := connection.Begin(t.Context())
			require.NoError(t, err)
			test(t, tx)
		})
	}
}

// taggedContext returns a context with the routing key k7 and a trace.
func taggedContext(t *testing.T) context.Context {
	var tagged context.Context
	event := outfalltest.Event(outfalltest.Fields{RoutingKey: "k7", Traceparent: someTraceparent})
	require.NoError(t, outfalltest.Run(t.Context(), event, func(ctx context.Context, _ outfall.Event) error {
		tagged = ctx
		return nil
	}))
	return tagged
}

// column returns a column of an outbox row as text, or "NULL".
func column(t *testing.T, tx pgx.Tx, id, name string) string {
	var text string
	query := "SELECT coalesce(" + name + "::text, 'NULL') FROM outfall.outbox WHERE id = $1::text::uuid"
	require.NoError(t, tx.QueryRow(t.Context(), query, id).Scan(&text))
	return text
}

func TestEmitMergesTheContextIntoTheEventsOwnMetadata(t *testing.T) {
	inEachMode(t, func(t *testing.T, tx pgx.Tx) {
		event := outfall.OutboxEvent{AggregateType: "account", AggregateID: rand.Text(), Type: "Paid", Metadata: map[string]string{"baggage": "a=1"}}
		id, err := outfall.Emit(taggedContext(t), tx, event)
		require.NoError(t, err)
		assert.JSONEq(t, `{"baggage": "a=1,routing-key=k7", "traceparent": "`+someTraceparent+`"}`, column(t, tx, id, "metadata"))
		assert.Equal(t, "(account,"+event.AggregateID+",Paid,1)", column(t, tx, id, "(aggregatetype, aggregateid, type, sequence)"))

		// The context of one call does not reach the next.
		id, err = outfall.Emit(t.Context(), tx, outfall.OutboxEvent{AggregateType: "account", Unnumbered: true})
		require.NoError(t, err)
		assert.Equal(t, "(,,,)", column(t, tx, id, "(aggregateid, type, sequence, metadata)"))
	})
}

func TestAPayloadIsEncodedOnceAndNilIsATombstone(t *testing.T) {
	type payment struct {
		Cents int `json:"cents"`
	}
	const text = `{"cents": 5}`
	inEachMode(t, func(t *testing.T, tx pgx.Tx) {
		emit := func(payload any) (string, error) {
			return outfall.Emit(t.Context(), tx, outfall.OutboxEvent{AggregateType: "account", Payload: payload, Unnumbered: true})
		}
		// An invalid payload does not reach Postgres, so the transaction stays usable.
		for _, payload := range []any{"secret", "", []byte{}, func() {}} {
			_, err := emit(payload)
			require.ErrorContains(t, err, "cannot encode the event's Payload")
			assert.NotContains(t, err.Error(), "secret")
		}
		for expected, payloads := range map[string][]any{
			text:   {payment{5}, map[string]int{"cents": 5}, text, []byte(text), json.RawMessage(text)},
			"NULL": {nil, (*payment)(nil), []byte(nil), json.RawMessage(nil)},
		} {
			for _, payload := range payloads {
				id, err := emit(payload)
				require.NoError(t, err)
				assert.Equal(t, expected, column(t, tx, id, "payload"), "%T", payload)
			}
		}
	})
}

func TestSetBaggageTagsPlainSQLAndFailsOutsideATransaction(t *testing.T) {
	inEachMode(t, func(t *testing.T, tx pgx.Tx) {
		require.NoError(t, outfall.SetBaggage(taggedContext(t), tx))
		var id string
		require.NoError(t, tx.QueryRow(t.Context(), "INSERT INTO outfall.outbox (aggregatetype) VALUES ('a') RETURNING id::text").Scan(&id))
		assert.JSONEq(t, `{"baggage": "routing-key=k7", "traceparent": "`+someTraceparent+`"}`, column(t, tx, id, "metadata"))
		require.NoError(t, tx.Rollback(t.Context()))
		assert.ErrorIs(t, outfall.SetBaggage(t.Context(), tx), pgx.ErrTxClosed)
		assert.ErrorContains(t, outfall.SetBaggage(t.Context(), nil), "Begin one")
	})
}

func TestTheInboxAcceptsAnEventOnceForEachVersion(t *testing.T) {
	inEachMode(t, func(t *testing.T, tx pgx.Tx) {
		accepts := func(inbox outfall.Inbox, event outfall.Event) bool {
			isNew, err := inbox.Accept(t.Context(), tx, event)
			require.NoError(t, err)
			return isNew
		}
		baseline := outfall.Inbox{Service: rand.Text()}
		event := outfalltest.Event(outfalltest.Fields{})
		event.Headers = append(event.Headers, kgo.RecordHeader{Key: "\xff\x00"}, kgo.RecordHeader{Value: []byte{0}})
		assert.True(t, accepts(baseline, event))
		event.Offset++
		assert.False(t, accepts(baseline, event))
		assert.True(t, accepts(outfall.Inbox{Service: baseline.Service, Sandbox: "pr-1"}, event))
		assert.True(t, accepts(baseline, outfall.Event{Topic: "no-headers"}))

		event.Headers = append(event.Headers, kgo.RecordHeader{Key: "replay-id", Value: []byte("r1")})
		withReplays := outfall.Inbox{Service: baseline.Service, Replays: true}
		assert.False(t, accepts(baseline, event))
		assert.True(t, accepts(withReplays, event))
		assert.False(t, accepts(withReplays, event))
	})
}
