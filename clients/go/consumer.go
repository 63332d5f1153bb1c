// This file has a consumer that passes its handler only the records that this version owns.
//
// The consumer polls one record at a time, and no rebalance starts until it is done with that record. If the record
// was handled or skipped, the consumer marks it for the next commit. In every other case it seeks back to the record,
// so no later offset of that partition can be marked. The consumer holds no record between two polls, so a rebalance
// leaves it nothing to clean up.

package outfall

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	// The consumer checks this often whether a partition can resume, and whether the sandbox has ended.
	checkInterval = 50 * time.Millisecond
	leaveTimeout  = 30 * time.Second
)

// The consumer must stop at these errors. It logs the others, from which franz-go recovers by itself.
var fatalErrors = []error{
	kgo.ErrClientClosed,
	kerr.FencedInstanceID,
	kerr.GroupAuthorizationFailed,
	kerr.InconsistentGroupProtocol,
	kerr.OffsetOutOfRange,
	kerr.TopicAuthorizationFailed,
}

type partitionID struct {
	topic     string
	partition int32
}

func (p partitionID) asMap() map[string][]int32 {
	return map[string][]int32{p.topic: {p.partition}}
}

// GatedConsumer is a Kafka consumer that handles only the records that this version owns, at least once each. It
// does not drop duplicates. Use [Inbox] in the handler for that.
type GatedConsumer struct {
	gate      *Gate
	client    *kgo.Client
	isRunning atomic.Bool
	// paused has the offset of the record that each paused partition is waiting on. An entry outlives a rebalance,
	// as franz-go's own pause does, and ends when its offset is sealed.
	paused map[partitionID]int64
}

// NewGatedConsumer creates the consumer for the version that the environment names. Close it when you are done.
//
// Pass the baseline's options in every version, including kgo.ConsumerGroup and kgo.ConsumeTopics. In a sandbox,
// this blocks until the route map confirms the sandbox. The context limits only that wait.
func NewGatedConsumer(ctx context.Context, options ...kgo.Opt) (*GatedConsumer, error) {
	return NewGatedConsumerWith(ctx, SettingsFromEnv(), options...)
}

// NewGatedConsumerWith is like [NewGatedConsumer], but uses these settings and not the environment.
func NewGatedConsumerWith(ctx context.Context, settings Settings, options ...kgo.Opt) (*GatedConsumer, error) {
	baseline, err := readOptions(settings, options)
	if err != nil {
		return nil, err
	}
	gate, err := OpenGate(ctx, settings, baseline.group)
	if err != nil {
		return nil, err
	}
	client, err := kgo.NewClient(baseline.forVersion(gate)...)
	if err != nil {
		gate.Close()
		return nil, fmt.Errorf("the Kafka options are invalid: %w", err)
	}
	topics, _ := client.OptValue(kgo.ConsumeTopics).([]string)
	if len(topics) == 0 {
		client.Close()
		gate.Close()
		return nil, errors.New("the consumer has no topics. Pass kgo.ConsumeTopics")
	}
	if client.OptValue(kgo.ConsumeRegex) != true {
		for _, topic := range topics {
			gate.Watch(topic)
		}
	}
	return &GatedConsumer{gate: gate, client: client, paused: map[partitionID]int64{}}, nil
}

// Gate returns the gate, which knows this version's group, sandbox and inbox.
func (c *GatedConsumer) Gate() *Gate { return c.gate }

// Client returns the underlying client, for producing and for metadata. Do not poll it, because those records would
// bypass the gate.
func (c *GatedConsumer) Client() *kgo.Client { return c.client }

// Run calls the handler for each record that this version owns, one record at a time.
//
// It returns nil when the context ends. It also returns nil when this sandbox has ended, after it has left the group.
// If the handler fails, Run returns its error, and the next call to Run delivers the same record again.
func (c *GatedConsumer) Run(ctx context.Context, handler Handler) error {
	if handler == nil {
		return errors.New("the handler is nil. Pass a function")
	}
	if c.isRunning.Swap(true) {
		return errors.New("the consumer is already running. Create one consumer for each goroutine")
	}
	defer c.isRunning.Store(false)

	for ctx.Err() == nil {
		if c.gate.HasEnded() {
			return c.leaveGroup()
		}
		c.resumeSealedPartitions()
		if err := c.consumeUntilNextCheck(ctx, handler); err != nil && !errors.Is(err, ctx.Err()) {
			return err
		}
	}
	return nil
}

// Close commits the offsets of the handled and skipped records, and leaves the group. Call it after Run has returned.
// If it fails, the consumer is still closed, and Kafka may deliver those records again.
func (c *GatedConsumer) Close() error {
	c.gate.Close()
	defer c.client.Close()
	return c.leaveGroup()
}

func (c *GatedConsumer) resumeSealedPartitions() {
	for id, offset := range c.paused {
		if c.gate.IsSealed(id.topic, id.partition, offset) {
			c.client.ResumeFetchPartitions(id.asMap())
			delete(c.paused, id)
		}
	}
}

func (c *GatedConsumer) consumeUntilNextCheck(ctx context.Context, handler Handler) error {
	pollContext, cancel := context.WithTimeout(ctx, checkInterval)
	defer cancel()
	for pollContext.Err() == nil {
		if err := c.consumeOne(ctx, pollContext, handler); err != nil {
			return err
		}
	}
	return nil
}

// consumeOne waits for one record until pollContext ends, and delivers it.
func (c *GatedConsumer) consumeOne(ctx, pollContext context.Context, handler Handler) error {
	fetches := c.client.PollRecords(pollContext, 1)
	defer c.client.AllowRebalance()
	fatal := checkFetchErrors(fetches, pollContext.Err())
	// The poll has moved past its record, so that record is delivered even if the poll also has a fatal error.
	for record := range fetches.RecordsAll() {
		if err := c.deliver(ctx, record, handler); err != nil {
			return errors.Join(err, fatal)
		}
	}
	return fatal
}

// deliver passes a record through the gate to the handler. It then either marks the record or seeks back to it, also
// if the handler panics.
func (c *GatedConsumer) deliver(ctx context.Context, record *kgo.Record, handler Handler) error {
	isFinished := false
	defer func() {
		if isFinished {
			c.client.MarkCommitRecords(record)
		} else {
			position := kgo.EpochOffset{Epoch: record.LeaderEpoch, Offset: record.Offset}
			c.client.SetOffsets(map[string]map[int32]kgo.EpochOffset{record.Topic: {record.Partition: position}})
		}
	}()

	event := EventOf(record)
	decision := Skip
	if !record.Attrs.IsControl() {
		decision = c.gate.DecidePatiently(event)
	}
	switch decision {
	case Wait:
		id := partitionID{record.Topic, record.Partition}
		c.client.PauseFetchPartitions(id.asMap())
		c.paused[id] = record.Offset
		return nil
	case Process:
		if err := CallHandler(ctx, c.gate.Group(), event, handler); err != nil {
			return fmt.Errorf("the handler failed on %s: %w", event, err)
		}
	}
	isFinished = true
	return nil
}

// checkFetchErrors returns a poll's fatal error, and logs its other errors. It ignores pollEnded, which is the error
// of the poll's own context.
func checkFetchErrors(fetches kgo.Fetches, pollEnded error) error {
	var fatal error
	fetches.EachError(func(topic string, partition int32, err error) {
		if topic == "" && err == pollEnded {
			return
		}
		if topic != "" {
			err = fmt.Errorf("%s [%d]: %w", topic, partition, err)
		}
		if slices.ContainsFunc(fatalErrors, func(kind error) bool { return errors.Is(err, kind) }) {
			fatal = fmt.Errorf("cannot read from Kafka: %w", err)
		} else {
			slog.Warn("the Kafka client reported an error, and continues", "error", err)
		}
	})
	return fatal
}

// leaveGroup commits the marked records and leaves the group. Calling it again does no harm.
func (c *GatedConsumer) leaveGroup() error {
	ctx, cancel := context.WithTimeout(context.Background(), leaveTimeout)
	defer cancel()
	var commitError error
	// The route map has already counted the commits of a sandbox that has ended.
	if !c.gate.HasEnded() {
		commitError = c.client.CommitMarkedOffsets(ctx)
	}
	if err := errors.Join(commitError, c.client.LeaveGroupContext(ctx), c.removeStaticMember(ctx)); err != nil {
		return fmt.Errorf("cannot commit and leave the group %q: %w", c.gate.Group(), err)
	}
	return nil
}

// removeStaticMember removes a member with a kgo.InstanceID from the group of a sandbox that has ended. Such a
// member would otherwise stay until its session times out, and the route map deletes only an empty group.
func (c *GatedConsumer) removeStaticMember(ctx context.Context) error {
	instanceID, _ := c.client.OptValue(kgo.InstanceID).(string)
	if instanceID == "" || !c.gate.HasEnded() {
		return nil
	}
	request := kmsg.NewPtrLeaveGroupRequest()
	request.Group = c.gate.Group()
	request.Members = []kmsg.LeaveGroupRequestMember{{InstanceID: &instanceID}}
	// The reply's error code is ignored, because the member or the group may be gone already.
	_, err := request.RequestWith(ctx, c.client)
	return err
}
