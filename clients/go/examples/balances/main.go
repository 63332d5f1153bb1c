// Balances keeps each account's balance, by applying each event once.
//
//	balances BROKERS GROUP TOPIC DATABASE_URL
//
// First apply the output of `outfall sql` to the database, and create the table:
//
//	CREATE TABLE balances (account text PRIMARY KEY, cents bigint)
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/twmb/franz-go/pkg/kgo"
	"outfall.invalid/outfall"
)

func main() {
	if len(os.Args) != 5 {
		log.Fatal("usage: balances BROKERS GROUP TOPIC DATABASE_URL")
	}
	if err := run(os.Args[1], os.Args[2], os.Args[3], os.Args[4]); err != nil {
		log.Fatal(err)
	}
}

func run(brokers, group, topic, url string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	pool, err := pgxpool.New(ctx, url)
	if err != nil {
		return err
	}
	defer pool.Close()
	consumer, err := outfall.NewGatedConsumer(ctx,
		kgo.SeedBrokers(strings.Split(brokers, ",")...), kgo.ConsumerGroup(group), kgo.ConsumeTopics(topic))
	if err != nil {
		return err
	}
	defer consumer.Close()

	inbox := consumer.Gate().Inbox()
	return consumer.Run(ctx, func(ctx context.Context, event outfall.Event) error {
		return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			isNew, err := inbox.Accept(ctx, tx, event)
			if err != nil || !isNew {
				return err
			}
			return book(ctx, tx, event)
		})
	})
}

func book(ctx context.Context, tx pgx.Tx, event outfall.Event) error {
	var movement struct {
		Cents int64 `json:"cents"`
	}
	if err := json.Unmarshal(event.Value, &movement); err != nil {
		return err
	}
	_, err := tx.Exec(ctx, `INSERT INTO balances VALUES ($1, $2)
		ON CONFLICT (account) DO UPDATE SET cents = balances.cents + excluded.cents`, string(event.Key), movement.Cents)
	return err
}
