//go:build servers

package servertests

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"outfall.invalid/outfall"
	"outfall.invalid/outfall/internal/mockroutes"
)

// rig is a topic with two partitions, and a service of the same name that reads it.
type rig struct {
	t        *testing.T
	name     string
	brokers  kgo.Opt
	producer *kgo.Client
	admin    *kadm.Client
	routes   *mockroutes.Server

	mutex sync.Mutex
	// handled has "PARTITION@OFFSET" for each record that a consumer has handled.
	handled []string
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	r := &rig{t: t, name: "go-" + rand.Text()}
	r.brokers = kgo.SeedBrokers(strings.Split(variable(t, "OUTFALL_TEST_BROKERS"), ",")...)
	r.producer = r.newProducer()
	r.admin = kadm.NewClient(r.producer)
	r.routes = mockroutes.Start(t, r.name)
	_, err := r.admin.CreateTopic(t.Context(), 2, -1, nil, r.name)
	require.NoError(t, err)
	return r
}

func (r *rig) newProducer(options ...kgo.Opt) *kgo.Client {
	options = append(options, r.brokers, kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.MetadataMinAge(100*time.Millisecond))
	producer, err := kgo.NewClient(options...)
	require.NoError(r.t, err)
	r.t.Cleanup(producer.Close)
	return producer
}

// publish sends one record for each routing key. An empty key stands for none.
func (r *rig) publish(partition int32, keys ...string) {
	var records []*kgo.Record
	for _, key := range keys {
		headers := []kgo.RecordHeader{{Key: "routing-key", Value: []byte(key)}}
		records = append(records, &kgo.Record{Topic: r.name, Partition: partition, Headers: headers})
	}
	require.NoError(r.t, r.producer.ProduceSync(r.t.Context(), records...).FirstErr())
}

func (r *rig) newConsumer(sandbox string, options ...kgo.Opt) *outfall.GatedConsumer {
	options = append(options, r.brokers, kgo.ConsumerGroup(r.name), kgo.ConsumeTopics(r.name),
		kgo.HeartbeatInterval(200*time.Millisecond), kgo.MetadataMinAge(100*time.Millisecond))
	consumer, err := outfall.NewGatedConsumerWith(r.t.Context(), outfall.Settings{RoutesURL: r.routes.URL, Sandbox: sandbox}, options...)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { _ = consumer.Close() })
	return consumer
}

func (r *rig) handle(_ context.Context, event outfall.Event) error {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.handled = append(r.handled, fmt.Sprintf("%d@%d", event.Partition, event.Offset))
	return nil
}

// start runs a consumer in the background. The returned function stops and closes it.
func (r *rig) start(consumer *outfall.GatedConsumer) func() {
	ctx, cancel := context.WithCancel(r.t.Context())
	result := make(chan error)
	go func() { result <- consumer.Run(ctx, r.handle) }()
	stop := sync.OnceFunc(func() {
		cancel()
		assert.NoError(r.t, <-result)
		assert.NoError(r.t, consumer.Close())
	})
	r.t.Cleanup(stop)
	return stop
}

// waitForHandled waits until at least this many records were handled, and returns them all.
func (r *rig) waitForHandled(count int) []string {
	r.t.Helper()
	var handled []string
	mockroutes.WaitFor(r.t, fmt.Sprint(count, " records"), func() bool {
		r.mutex.Lock()
		defer r.mutex.Unlock()
		handled = slices.Clone(r.handled)
		return len(handled) >= count
	})
	return handled
}

// committed returns a group's committed offset, or 0 if it has none.
func (r *rig) committed(group string, partition int32) int64 {
	offsets, _ := r.admin.FetchOffsets(r.t.Context(), group)
	offset, _ := offsets.Lookup(r.name, partition)
	return offset.At
}

func (r *rig) describe(group string) kadm.DescribedGroup {
	groups, err := r.admin.DescribeGroups(r.t.Context(), group)
	require.NoError(r.t, err)
	return groups[group]
}

func TestOnlyTheWaitingPartitionPausesAndRebalancesLoseNothing(t *testing.T) {
	for _, balancer := range []kgo.GroupBalancer{kgo.RangeBalancer(), kgo.CooperativeStickyBalancer()} {
		t.Run(balancer.ProtocolName(), func(t *testing.T) {
			r := newRig(t)
			r.routes.Change(func(state *mockroutes.State) { state.Status = http.StatusServiceUnavailable })
			r.publish(0, "", "free", "", "k7")
			stopFirst := r.start(r.newConsumer("", kgo.Balancers(balancer), kgo.ClientID("own")))
			r.waitForHandled(1)
			r.publish(1, "", "", "free")
			assert.Equal(t, []string{"0@0", "1@0", "1@1"}, r.waitForHandled(3))

			// Both partitions are paused while they move to a second consumer.
			stopSecond := r.start(r.newConsumer("", kgo.Balancers(balancer)))
			mockroutes.WaitFor(t, "two members", func() bool {
				group := r.describe(r.name)
				return group.State == "Stable" && len(group.Members) == 2
			})
			members := r.describe(r.name).Members
			suffix := "-outfall-gate[" + r.name + "]"
			assert.ElementsMatch(t, []string{"own" + suffix, "kgo" + suffix}, []string{members[0].ClientID, members[1].ClientID})
			stopFirst()
			assert.LessOrEqual(t, r.committed(r.name, 0), int64(1))
			assert.LessOrEqual(t, r.committed(r.name, 1), int64(2))

			r.routes.Change(func(state *mockroutes.State) { state.Status = 0 })
			mockroutes.WaitFor(t, "every record to be committed", func() bool {
				return r.committed(r.name, 0) == 4 && r.committed(r.name, 1) == 3
			})
			stopSecond()
			// Kafka may refuse a commit during a rebalance, so a record can be handled twice.
			distinct := slices.Compact(slices.Sorted(slices.Values(r.waitForHandled(6))))
			assert.Equal(t, []string{"0@0", "0@1", "0@2", "1@0", "1@1", "1@2"}, distinct)
		})
	}
}

func TestABacklogStaysInOrderWhileItsPartitionPausesAndResumes(t *testing.T) {
	r := newRig(t)
	r.routes.Change(func(state *mockroutes.State) { state.Seal = "0" })
	r.publish(0, slices.Repeat([]string{"free"}, 500)...)
	r.start(r.newConsumer(""))
	var expected []string
	for seal := 100; seal <= 500; seal += 100 {
		r.routes.Change(func(state *mockroutes.State) { state.Seal = strconv.Itoa(seal) })
		for offset := seal - 100; offset < seal; offset++ {
			expected = append(expected, fmt.Sprint("0@", offset))
		}
		require.Equal(t, expected, r.waitForHandled(len(expected)))
		// The other partition continues while the first one waits.
		r.publish(1, "")
		expected = append(expected, fmt.Sprint("1@", seal/100-1))
		require.Equal(t, expected, r.waitForHandled(len(expected)))
	}
}

func TestARecordWhoseHandlerFailsIsDeliveredAgainAndNotCommitted(t *testing.T) {
	r := newRig(t)
	r.publish(0, "", "", "")
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	consumer := r.newConsumer("")
	err := consumer.Run(ctx, func(_ context.Context, event outfall.Event) error {
		if event.Offset == 1 {
			return assert.AnError
		}
		return nil
	})
	require.ErrorIs(t, err, assert.AnError)
	assert.PanicsWithValue(t, int64(1), func() {
		_ = consumer.Run(ctx, func(_ context.Context, event outfall.Event) error { panic(event.Offset) })
	})
	// A handler that gives up because the consumer is stopping has not handled its record either.
	assert.NoError(t, consumer.Run(ctx, func(ctx context.Context, event outfall.Event) error {
		assert.EqualValues(t, 1, event.Offset)
		cancel()
		return ctx.Err()
	}))
	require.NoError(t, consumer.Close())
	assert.EqualValues(t, 1, r.committed(r.name, 0))
}

func TestAbortedRecordsAndMarkersAreNotHandledAndTheHookStamps(t *testing.T) {
	r := newRig(t)
	producer := r.newProducer(kgo.TransactionalID(r.name), kgo.WithHooks(outfall.StampingHook{}))
	for _, end := range []kgo.TransactionEndTry{kgo.TryAbort, kgo.TryCommit} {
		require.NoError(t, producer.BeginTransaction())
		require.NoError(t, producer.ProduceSync(t.Context(), &kgo.Record{Topic: r.name}).FirstErr())
		require.NoError(t, producer.ProduceSync(taggedContext(t), &kgo.Record{Topic: r.name}).FirstErr())
		require.NoError(t, producer.EndTransaction(t.Context(), end))
	}
	r.publish(0, "")
	r.start(r.newConsumer("", kgo.KeepControlRecords()))
	// Offsets 0 and 1 were aborted, 2 and 5 are markers, and 4 was stamped with the sandbox's key.
	assert.Equal(t, []string{"0@3", "0@6"}, r.waitForHandled(2))
}

func TestASandboxCommitsOftenAndLeavesItsGroupWhenItEnds(t *testing.T) {
	for name, options := range map[string][]kgo.Opt{"dynamic": nil, "static": {kgo.InstanceID("one")}} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.publish(0, "", "k7", "free")
			consumer := r.newConsumer("pr-1", append(options, kgo.AutoCommitInterval(time.Hour), kgo.ConsumeStartOffset(kgo.NewOffset().AtEnd()))...)
			group := consumer.Gate().Group()
			result := make(chan error, 1)
			go func() { result <- consumer.Run(t.Context(), r.handle) }()
			mockroutes.WaitFor(t, "the commit", func() bool { return r.committed(group, 0) == 3 })
			assert.Equal(t, []string{"0@1"}, r.waitForHandled(1))

			r.routes.Change(func(state *mockroutes.State) { state.SandboxState = "closing" })
			mockroutes.WaitFor(t, "Run to return", func() bool { return len(result) == 1 })
			require.NoError(t, <-result)
			assert.Empty(t, r.describe(group).Members)
		})
	}
}
