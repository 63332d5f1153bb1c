package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"outfall.invalid/outfall"
)

// bank has the fields of DRIVER_BANK that apply to a kit without a processor.
type bank struct {
	Name     string            `json:"name"`
	Database string            `json:"database"`
	IsAlone  bool              `json:"is_alone"`
	Emits    bool              `json:"emits"`
	Config   map[string]string `json:"config"`
	Options  struct {
		Replays bool `json:"replays"`
	} `json:"options"`
}

func runBank(ctx context.Context, setup string, options []kgo.Opt) error {
	var bank bank
	if err := json.Unmarshal([]byte(setup), &bank); err != nil {
		return fmt.Errorf("cannot read DRIVER_BANK: %w", err)
	}
	if !bank.IsAlone || bank.Database == "" {
		return errors.New("the Go kit has no processor, so DRIVER_BANK needs is_alone and database")
	}
	ownOptions, err := bank.kafkaOptions()
	if err != nil {
		return err
	}
	pool, err := pgxpool.New(ctx, bank.Database)
	if err != nil {
		return err
	}
	defer pool.Close()
	consumer, err := outfall.NewGatedConsumer(ctx, append(options, ownOptions...)...)
	if err != nil {
		return err
	}
	defer consumer.Close()

	inbox := consumer.Gate().Inbox()
	inbox.Replays = bank.Options.Replays
	return consumer.Run(ctx, func(ctx context.Context, event outfall.Event) error {
		return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			isNew, err := inbox.Accept(ctx, tx, event)
			if err != nil || !isNew {
				return err
			}
			return bank.book(ctx, tx, event)
		})
	})
}

// kafkaOptions translates the librdkafka settings that the tests use.
func (b bank) kafkaOptions() ([]kgo.Opt, error) {
	options := []kgo.Opt{kgo.AutoCommitInterval(100 * time.Millisecond)}
	for name, value := range b.Config {
		switch {
		case name == "group.instance.id":
			options = append(options, kgo.InstanceID(value))
		case name == "partition.assignment.strategy" && value == "cooperative-sticky":
			options = append(options, kgo.Balancers(kgo.CooperativeStickyBalancer()))
		case name == "sasl.mechanism" && value == "PLAIN":
			login := plain.Auth{User: b.Config["sasl.username"], Pass: b.Config["sasl.password"]}
			options = append(options, kgo.SASL(login.AsMechanism()))
		case name == "sasl.username", name == "sasl.password", name == "security.protocol" && value == "SASL_PLAINTEXT":
			// The case for sasl.mechanism covers these settings.
		default:
			return nil, fmt.Errorf("the Go driver cannot translate the setting %s", name)
		}
	}
	return options, nil
}

func (b bank) book(ctx context.Context, tx pgx.Tx, event outfall.Event) error {
	if string(event.Value) == "swallow" {
		_, _ = tx.Exec(ctx, "SELECT 1 / 0")
		return nil
	}
	_, err := tx.Exec(ctx, "SELECT book($1, convert_from($2, 'UTF8'), nullif($3, ''), convert_from($4, 'UTF8'), nullif($5, ''))",
		b.Name, event.Key, event.ID(), event.Value, outfall.RoutingKey(ctx))
	if err != nil || !b.Emits {
		return err
	}
	invoice := outfall.OutboxEvent{AggregateType: "invoice", AggregateID: string(event.Key), Type: "Booked", Payload: "{}"}
	_, err = outfall.Emit(ctx, tx, invoice)
	return err
}
