package outfall

import (
	"cmp"
	"context"
	"errors"
	"strings"
)

// Decision is what this version of the consumer must do with a record.
type Decision int

const (
	// Wait means that the owner is not known yet. Do not handle or commit this record, or any later record of its
	// partition. Ask again later.
	Wait Decision = iota
	// Process means that this version owns the record. Handle it.
	Process
	// Skip means that another version owns the record. Commit its offset without handling it.
	Skip
)

// Gate tells a poll loop which records belong to this version of the consumer. It is safe for concurrent use.
//
// Create the Kafka client with [Gate.Group] and [Gate.ClientID], and let it read only committed records. Call
// [Gate.Decide] for each record, and leave the group once [Gate.HasEnded] is true. [GatedConsumer] does all of this
// for you.
type Gate struct {
	service       string
	baselineGroup string
	group         string
	sandbox       string
	// routes is nil if no route map is configured.
	routes      *routeCache
	stopRefresh context.CancelFunc
}

// OpenGate opens the gate for the version that the settings name. Close the gate when you are done with it.
//
// In a sandbox, this blocks until the route map confirms the sandbox, for up to settings.StartTimeout. The context
// limits only that wait.
func OpenGate(ctx context.Context, settings Settings, baselineGroup string) (*Gate, error) {
	if baselineGroup == "" {
		return nil, errors.New("the baseline's consumer group is empty. Pass its name")
	}
	gate := &Gate{service: cmp.Or(settings.Service, baselineGroup), baselineGroup: baselineGroup, group: baselineGroup}
	if settings.RoutesURL == "" {
		if settings.Sandbox != "" {
			return nil, errors.New("a sandbox is named, but OUTFALL_ROUTES_URL is not set. Set it, or unset OUTFALL_SANDBOX")
		}
		return gate, nil
	}
	client, err := newRouteMap(settings, gate.service)
	if err != nil {
		return nil, err
	}
	if settings.Sandbox != "" {
		found, err := client.resolve(ctx, settings.Sandbox, baselineGroup, cmp.Or(settings.StartTimeout, defaultStartTimeout))
		if err != nil {
			return nil, err
		}
		if found.Group == baselineGroup {
			return nil, errors.New("the consumer group is the sandbox's own group. Set it to the baseline's group")
		}
		gate.group = found.Group
		gate.sandbox = found.ID
	}
	refreshContext, stopRefresh := context.WithCancel(context.Background())
	gate.routes = newRouteCache(client, gate.sandbox)
	gate.stopRefresh = stopRefresh
	go gate.routes.refreshLoop(refreshContext)
	return gate, nil
}

// BaselineGroup returns the baseline's consumer group.
func (g *Gate) BaselineGroup() string { return g.baselineGroup }

// Group returns the consumer group that this version must use.
func (g *Gate) Group() string { return g.group }

// Sandbox returns the sandbox's id, or "" for the baseline.
func (g *Gate) Sandbox() string { return g.sandbox }

// Inbox returns the inbox of this version of the service.
func (g *Gate) Inbox() Inbox { return Inbox{Service: g.baselineGroup, Sandbox: g.sandbox} }

// ClientID returns the Kafka client id that this version must use, given the one that it would use without a gate.
//
// With a route map, the id gains a suffix that announces the gate, as in "kgo-outfall-gate[billing]". The route map
// refuses a claim while a member of the baseline's group lacks that suffix.
func (g *Gate) ClientID(own string) string {
	suffix := "-outfall-gate[" + g.service + "]"
	if g.routes == nil || strings.HasSuffix(own, suffix) {
		return own
	}
	return own + suffix
}

// HasEnded reports whether this is a sandbox that has been released and drained. Its consumer must then leave its group.
func (g *Gate) HasEnded() bool {
	return g.routes != nil && g.routes.hasEnded.Load()
}

// Decide decides what to do with an event.
//
// It never waits for the network. If the cached snapshot does not reach the event, it requests a newer one and
// returns [Wait].
func (g *Gate) Decide(event Event) Decision {
	if g.routes == nil {
		return Process
	}
	owner, isKnown := g.routes.snapshot(event.Topic).owner(event.Partition, event.Offset, event.RoutingKey())
	switch {
	case !isKnown:
		g.routes.request(event.Topic)
		return Wait
	case owner == cmp.Or(g.sandbox, baselineOwner):
		return Process
	default:
		return Skip
	}
}

// DecidePatiently is like [Gate.Decide], but waits up to 100 ms for a newer snapshot before it returns [Wait].
func (g *Gate) DecidePatiently(event Event) Decision {
	if decision := g.Decide(event); decision != Wait {
		return decision
	}
	g.routes.awaitSeal(event.Topic, event.Partition, event.Offset)
	return g.Decide(event)
}

// IsSealed reports whether the gate can decide on the record at this offset, whatever its routing key. If not, it
// requests a newer snapshot. Use it to find out when to resume a paused partition.
func (g *Gate) IsSealed(topic string, partition int32, offset int64) bool {
	if g.routes == nil || g.routes.snapshot(topic).isSealed(partition, offset) {
		return true
	}
	g.routes.request(topic)
	return false
}

// Watch requests a snapshot of the topic in the background. Call it when you subscribe, because the request also
// tells the route map that the service reads the topic.
func (g *Gate) Watch(topic string) {
	if g.routes != nil {
		g.routes.request(topic)
	}
}

// Close ends the gate's background goroutine.
func (g *Gate) Close() {
	if g.routes != nil {
		g.stopRefresh()
	}
}
