// This file keeps a gate's view of the route map up to date.
//
// Decisions use only cached snapshots. One goroutine fetches a new snapshot of each topic that was requested. A
// failed fetch changes no cached snapshot.

package outfall

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// A sandbox asks this often whether it has been released.
	sandboxCheckInterval = 500 * time.Millisecond
	minBackoff           = 50 * time.Millisecond
	maxBackoff           = time.Second
	// A record waits this long for a snapshot before its partition is paused. A healthy route map answers well
	// within this time, and waiting is cheaper than pausing.
	snapshotWait = 100 * time.Millisecond
)

type routeCache struct {
	client *routeMap
	// sandbox is the id of the sandbox whose end the cache looks out for, or "" for the baseline.
	sandbox  string
	hasEnded atomic.Bool
	// wake tells the refresh loop that a topic was requested.
	wake chan struct{}

	// mutex guards the fields below it.
	mutex     sync.Mutex
	snapshots map[string]snapshot
	requested map[string]bool
	// isSlow is true if the last fetch failed or took longer than snapshotWait.
	isSlow bool
	// fetchEnded is closed and replaced at the end of each fetch.
	fetchEnded chan struct{}
}

func newRouteCache(client *routeMap, sandbox string) *routeCache {
	return &routeCache{
		client:     client,
		sandbox:    sandbox,
		wake:       make(chan struct{}, 1),
		snapshots:  map[string]snapshot{},
		requested:  map[string]bool{},
		fetchEnded: make(chan struct{}),
	}
}

func (c *routeCache) snapshot(topic string) snapshot {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.snapshots[topic]
}

// request asks the refresh loop for a new snapshot of the topic.
func (c *routeCache) request(topic string) {
	c.mutex.Lock()
	c.requested[topic] = true
	c.mutex.Unlock()
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

// awaitSeal waits up to snapshotWait for a requested snapshot to seal the offset. It returns at once if the route
// map was slow or down at the last request.
func (c *routeCache) awaitSeal(topic string, partition int32, offset int64) {
	timeout := time.After(snapshotWait)
	for {
		c.mutex.Lock()
		mayStop := c.isSlow || c.snapshots[topic].isSealed(partition, offset)
		fetchEnded := c.fetchEnded
		c.mutex.Unlock()
		if mayStop {
			return
		}
		select {
		case <-fetchEnded:
		case <-timeout:
			c.mutex.Lock()
			c.isSlow = true
			c.mutex.Unlock()
			return
		}
	}
}

// refreshLoop fetches the requested snapshots and checks the sandbox, until the context ends.
func (c *routeCache) refreshLoop(ctx context.Context) {
	checks := time.NewTicker(sandboxCheckInterval)
	defer checks.Stop()
	var backoff time.Duration
	for {
		select {
		case <-ctx.Done():
			return
		case <-checks.C:
			c.checkSandbox(ctx)
		case <-c.wake:
			err := c.refreshRequested(ctx)
			if err == nil {
				if backoff > 0 {
					slog.Info("the route map is available again")
				}
				backoff = 0
				continue
			}
			if backoff == 0 && ctx.Err() == nil {
				slog.Warn("records with a routing key must wait, because the route map returned no snapshot", "error", err)
			}
			backoff = min(max(2*backoff, minBackoff), maxBackoff)
			sleep(ctx, backoff)
		}
	}
}

// checkSandbox notes whether the sandbox has ended. A failed request changes nothing, and the next check repeats it.
func (c *routeCache) checkSandbox(ctx context.Context) {
	if c.sandbox == "" || c.hasEnded.Load() {
		return
	}
	if found, err := c.client.sandbox(ctx, c.sandbox, ""); err == nil && found.hasEnded() {
		c.hasEnded.Store(true)
	}
}

// refreshRequested fetches each requested topic, and returns the first error. A topic that fails is requested again.
func (c *routeCache) refreshRequested(ctx context.Context) error {
	c.mutex.Lock()
	topics := c.requested
	c.requested = map[string]bool{}
	c.mutex.Unlock()

	var firstError error
	for topic := range topics {
		if err := c.refresh(ctx, topic); err != nil {
			c.request(topic)
			firstError = cmp.Or(firstError, err)
		}
	}
	return firstError
}

func (c *routeCache) refresh(ctx context.Context, topic string) error {
	startedAt := time.Now()
	fresh, err := c.client.snapshot(ctx, topic)

	c.mutex.Lock()
	defer c.mutex.Unlock()
	if err == nil {
		// A different store means that the service was reset, which invalidates the older snapshots.
		maps.DeleteFunc(c.snapshots, func(_ string, old snapshot) bool { return old.store != fresh.store })
		c.snapshots[topic] = fresh
	}
	c.isSlow = err != nil || time.Since(startedAt) > snapshotWait
	close(c.fetchEnded)
	c.fetchEnded = make(chan struct{})
	return err
}
