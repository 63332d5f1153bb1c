// The driver for the Go kit. The README in the parent folder describes its arguments and variables.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/twmb/franz-go/pkg/kgo"
	"outfall.invalid/outfall"
)

var errFailedOnPurpose = errors.New("failed once")

func main() {
	if len(os.Args) != 5 {
		log.Fatal("usage: driver BROKERS GROUP TOPIC OUTPUT")
	}
	if err := run(os.Args[1], os.Args[2], os.Args[3], os.Args[4]); err != nil {
		log.Fatal(err)
	}
}

func run(brokers, group, topic, output string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if path := os.Getenv("DRIVER_SPANS"); path != "" {
		if err := exportSpans(path); err != nil {
			return err
		}
	}
	options := []kgo.Opt{
		kgo.SeedBrokers(strings.Split(brokers, ",")...),
		kgo.ConsumerGroup(group),
		kgo.ConsumeTopics(topic),
		kgo.SessionTimeout(6 * time.Second),
		kgo.HeartbeatInterval(500 * time.Millisecond),
		kgo.MetadataMinAge(100 * time.Millisecond),
		kgo.MetadataMaxAge(time.Second),
		// The drivers of several kits can share a group, and librdkafka does not offer franz-go's default balancer.
		kgo.Balancers(kgo.RangeBalancer(), kgo.RoundRobinBalancer()),
		kgo.WithHooks(outfall.StampingHook{}),
	}
	if setup := os.Getenv("DRIVER_BANK"); setup != "" {
		return runBank(ctx, setup, options)
	}
	return runRecorder(ctx, output, options)
}

// recorder writes a line for each record, and does what the DRIVER_ variables ask for.
type recorder struct {
	output       *os.File
	failAt       string
	database     *pgxpool.Pool
	producer     *kgo.Client
	forwardTopic string
}

func runRecorder(ctx context.Context, output string, options []kgo.Opt) error {
	file, err := openForAppending(output)
	if err != nil {
		return err
	}
	defer file.Close()
	consumer, err := outfall.NewGatedConsumer(ctx, options...)
	if err != nil {
		return err
	}
	defer consumer.Close()
	recorder := recorder{
		output:       file,
		failAt:       os.Getenv("DRIVER_FAIL_AT"),
		producer:     consumer.Client(),
		forwardTopic: os.Getenv("DRIVER_FORWARD"),
	}
	if url := os.Getenv("DRIVER_DATABASE"); url != "" {
		if recorder.database, err = pgxpool.New(ctx, url); err != nil {
			return err
		}
		defer recorder.database.Close()
	}
	for {
		err := consumer.Run(ctx, recorder.handle)
		if !errors.Is(err, errFailedOnPurpose) {
			return err
		}
		log.Print(err)
	}
}

func (r *recorder) handle(ctx context.Context, event outfall.Event) error {
	if r.failAt == strconv.FormatInt(event.Offset, 10) {
		r.failAt = ""
		return errFailedOnPurpose
	}
	if r.database != nil {
		invoice := outfall.OutboxEvent{AggregateType: "invoice", AggregateID: "i", Type: "Made", Payload: "{}"}
		err := pgx.BeginFunc(ctx, r.database, func(tx pgx.Tx) error {
			_, err := outfall.Emit(ctx, tx, invoice)
			return err
		})
		if err != nil {
			return err
		}
	}
	routingKey := cmp.Or(outfall.RoutingKey(ctx), "-")
	if _, err := fmt.Fprintln(r.output, event.Partition, event.Offset, routingKey); err != nil {
		return err
	}
	if r.forwardTopic == "" {
		return nil
	}
	return r.producer.ProduceSync(ctx, &kgo.Record{Topic: r.forwardTopic, Value: []byte("{}")}).FirstErr()
}

func openForAppending(path string) (*os.File, error) {
	return os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
}
