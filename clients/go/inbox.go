package outfall

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
)

const acceptSQL = `SELECT outfall.accept(
	jsonb_build_object('service', $1::text, 'sandbox', $2::text, 'replays', $3::boolean),
	$4::text, $5::integer, $6::bigint, $7::bytea[])`

// Inbox drops duplicate events. It stores the id of each event in the table outfall.inbox of the consumer's
// database. [Gate.Inbox] returns the one for this version of the service.
type Inbox struct {
	// Service is the baseline's consumer group. Each service has its own set of ids.
	Service string
	// Sandbox is the sandbox's id, or "" for the baseline.
	Sandbox string
	// Replays accepts each replay from `outfall replay` once. By default, replays are dropped.
	Replays bool
}

// Accept stores the event's id, and returns true if the event is new or false if you must drop it.
//
// Do the event's work in the same transaction, so that the id and the work commit together.
func (i Inbox) Accept(ctx context.Context, tx pgx.Tx, event Event) (bool, error) {
	if tx == nil {
		return false, fmt.Errorf("cannot check the inbox: %w", errNoTransaction)
	}
	if i.Service == "" {
		return false, errors.New("cannot check the inbox: its Service is empty. Get the inbox from Gate.Inbox")
	}
	// The SQL function takes the headers as one array of names and values.
	headers := make([][]byte, 0, 2*len(event.Headers))
	for _, header := range event.Headers {
		headers = append(headers, []byte(header.Key), header.Value)
	}
	row := tx.QueryRow(ctx, acceptSQL, i.Service, i.Sandbox, i.Replays, event.Topic, event.Partition, event.Offset, headers)
	var isNew bool
	if err := row.Scan(&isNew); err != nil {
		return false, explainSQLError("cannot check the inbox", err)
	}
	return isNew, nil
}
