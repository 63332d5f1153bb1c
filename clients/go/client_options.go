// This file derives the franz-go options of one version of a service from the baseline's options.

package outfall

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

const (
	// A resumed partition is fetched only after the broker has answered the fetch for the other partitions. With
	// franz-go's default, that can take five seconds.
	defaultFetchMaxWait = 500 * time.Millisecond
	// A sandbox commits often, because a release waits for its commits.
	sandboxCommitInterval = 200 * time.Millisecond
	// readCommitted is the Kafka protocol's number for that isolation level.
	readCommitted int8 = 1
)

// baselineOptions are the application's options, with the kit's defaults and the values that the kit needs to know.
type baselineOptions struct {
	all      []kgo.Opt
	group    string
	clientID string
}

// readOptions adds the kit's defaults to the application's options, and rejects those that would break a guarantee.
func readOptions(settings Settings, given []kgo.Opt) (baselineOptions, error) {
	defaults := []kgo.Opt{
		kgo.ConsumerGroup(settings.Service),
		kgo.FetchIsolationLevel(kgo.ReadCommitted()),
		kgo.FetchMaxWait(defaultFetchMaxWait),
	}
	all := slices.Concat(defaults, given)

	// Options can be read only through a client. This client has no topics, so it joins no group.
	probe, err := kgo.NewClient(slices.Concat(all, []kgo.Opt{kgo.ConsumeTopics()})...)
	if err != nil {
		return baselineOptions{}, fmt.Errorf("the Kafka options are invalid: %w", err)
	}
	defer probe.Close()
	group, _ := probe.OptValue(kgo.ConsumerGroup).(string)
	clientID, _ := probe.OptValue(kgo.ClientID).(string)
	switch {
	case group == "":
		err = errors.New("neither kgo.ConsumerGroup nor OUTFALL_SERVICE is set. Set one")
	case probe.OptValue(kgo.FetchIsolationLevel) != readCommitted:
		err = errors.New("kgo.FetchIsolationLevel must be ReadCommitted, or aborted events are handled. Remove it")
	case probe.OptValue(kgo.DisableAutoCommit) == true || probe.OptValue(kgo.GreedyAutoCommit) == true:
		err = errors.New("the gated consumer decides which offsets to commit. " +
			"Remove kgo.DisableAutoCommit, kgo.GreedyAutoCommit and kgo.TransactionalID")
	}
	return baselineOptions{all: all, group: group, clientID: clientID}, err
}

// forVersion returns the options of the gate's version. With them, franz-go commits only the records that the
// consumer marks, and starts no rebalance between a poll and the next call to AllowRebalance.
func (b baselineOptions) forVersion(gate *Gate) []kgo.Opt {
	options := slices.Concat(b.all, []kgo.Opt{
		kgo.ConsumerGroup(gate.Group()),
		kgo.ClientID(gate.ClientID(b.clientID)),
		kgo.AutoCommitMarks(),
		kgo.BlockRebalanceOnPoll(),
	})
	if gate.Sandbox() == "" {
		return options
	}
	// The route map has set the group's offsets, so the start offset applies only to new partitions.
	return append(options,
		kgo.ConsumeStartOffset(kgo.NewOffset().AtStart()),
		kgo.ConsumeResetOffset(kgo.NewOffset().AtStart()),
		kgo.AutoCommitInterval(sandboxCommitInterval),
	)
}
