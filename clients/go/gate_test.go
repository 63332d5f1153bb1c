package outfall

import (
	"context"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"outfall.invalid/outfall/internal/mockroutes"
)

func openGate(t *testing.T, settings Settings, group string) *Gate {
	gate, err := OpenGate(t.Context(), settings, group)
	require.NoError(t, err)
	t.Cleanup(gate.Close)
	return gate
}

func tagged(topic string, offset int64, key string) Event {
	return Event{Topic: topic, Offset: offset, Headers: headersOf("routing-key", key)}
}

func waitForDecision(t *testing.T, gate *Gate, event Event) Decision {
	mockroutes.WaitFor(t, "a decision", func() bool { return gate.DecidePatiently(event) != Wait })
	return gate.Decide(event)
}

func TestEachVersionProcessesOnlyItsOwnRecords(t *testing.T) {
	routes := mockroutes.Start(t, "billing")
	baseline := openGate(t, Settings{RoutesURL: routes.URL}, "billing")
	sandbox := openGate(t, Settings{RoutesURL: routes.URL, Sandbox: "pr-1"}, "billing")
	for key, expected := range map[string][]Decision{"k7": {Skip, Process}, "free": {Process, Skip}, "": {Process, Skip}} {
		event := tagged("orders", 5, key)
		assert.Equal(t, expected, []Decision{waitForDecision(t, baseline, event), waitForDecision(t, sandbox, event)}, key)
	}
	assert.Equal(t, Wait, baseline.DecidePatiently(tagged("orders", 1000, "free")))
	assert.Equal(t, Inbox{Service: "billing", Sandbox: mockroutes.SandboxID}, sandbox.Inbox())
}

func TestAGateFailsOverAndKeepsItsSnapshotThroughAnOutage(t *testing.T) {
	wrongService := mockroutes.Start(t, "another")
	routes := mockroutes.Start(t, "billing")
	gate := openGate(t, Settings{RoutesURL: wrongService.URL + "/, " + routes.URL, Token: "t0ken"}, "billing")
	assert.Equal(t, Skip, waitForDecision(t, gate, tagged("orders", 5, "k7")))
	assert.Equal(t, "Bearer t0ken", routes.Requests()[0].Header.Get("Authorization"))

	routes.Change(func(state *mockroutes.State) { state.Status = http.StatusServiceUnavailable })
	before := len(wrongService.Requests())
	assert.False(t, gate.IsSealed("orders", 0, 1000))
	mockroutes.WaitFor(t, "both instances to fail", func() bool { return len(wrongService.Requests()) > before })
	assert.Equal(t, Skip, gate.Decide(tagged("orders", 5, "k7")))

	routes.Change(func(state *mockroutes.State) { *state = mockroutes.State{Seal: "2000", Store: state.Store} })
	assert.Equal(t, Process, waitForDecision(t, gate, tagged("orders", 1000, "free")))
}

func TestAResetOfTheServiceDropsTheOlderSnapshots(t *testing.T) {
	routes := mockroutes.Start(t, "billing")
	gate := openGate(t, Settings{RoutesURL: routes.URL}, "billing")
	waitForDecision(t, gate, tagged("orders", 500, "k7"))
	routes.Change(func(state *mockroutes.State) { *state = mockroutes.State{Seal: "10", Store: "second"} })
	waitForDecision(t, gate, tagged("refunds", 5, "k7"))
	assert.Equal(t, Wait, gate.Decide(tagged("orders", 500, "k7")))
}

func TestASandboxNamesTheBaselinesGroupOnceAndNoticesItsEnd(t *testing.T) {
	routes := mockroutes.Start(t, "a/b")
	gate := openGate(t, Settings{RoutesURL: routes.URL, Service: "a/b", Sandbox: "pr-1"}, "the group&")
	assert.False(t, gate.HasEnded())
	routes.Change(func(state *mockroutes.State) { state.SandboxState = "closing" })
	mockroutes.WaitFor(t, "the sandbox to end", gate.HasEnded)
	assert.Equal(t, "/v1/services/a%2Fb/sandboxes/pr-1?baseline_group=the%20group%26", routes.Requests()[0].RequestURI)
	assert.Equal(t, "/v1/services/a%2Fb/sandboxes/"+mockroutes.SandboxID, routes.Requests()[1].RequestURI)
}

func TestASandboxWaitsOnlyForWhatCanStillChange(t *testing.T) {
	for _, test := range []struct {
		name      string
		state     mockroutes.State
		words     string
		isRetried bool
	}{
		{"pr-1", mockroutes.State{Status: http.StatusConflict, Message: "a member has no gate"}, "a member has no gate", false},
		{mockroutes.SandboxID, mockroutes.State{SandboxState: "released"}, "it is released", false},
		{"pr-1", mockroutes.State{SandboxState: "released"}, "it is released", true},
		{"pr-1", mockroutes.State{Status: http.StatusNotFound, Message: "no such sandbox"}, "no such sandbox", true},
		{"pr-1", mockroutes.State{}, "malformed", true},
	} {
		t.Run(test.words, func(t *testing.T) {
			t.Parallel()
			routes := mockroutes.Start(t, "billing")
			routes.Change(func(state *mockroutes.State) { *state = test.state })
			_, err := OpenGate(t.Context(), Settings{RoutesURL: routes.URL, Sandbox: test.name, StartTimeout: 2 * time.Second}, "billing")
			assert.ErrorContains(t, err, test.words)
			assert.Equal(t, test.isRetried, len(routes.Requests()) > 1)
		})
	}
}

func TestTheWaitForASandboxEndsWithItsContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := OpenGate(ctx, Settings{RoutesURL: mockroutes.Start(t, "billing").URL, Sandbox: "pr-1"}, "billing")
	assert.ErrorIs(t, err, context.Canceled)
}

func TestAGateAnnouncesItselfOnlyWithARouteMap(t *testing.T) {
	assert.Equal(t, "own", openGate(t, Settings{}, "group").ClientID("own"))
	gate := openGate(t, Settings{RoutesURL: mockroutes.Start(t, "billing").URL, Service: "billing"}, "group")
	assert.Equal(t, "own-outfall-gate[billing]", gate.ClientID("own"))
}

func TestBlankVariablesCountAsUnset(t *testing.T) {
	t.Setenv("OUTFALL_SERVICE", "billing")
	t.Setenv("OUTFALL_SANDBOX", " ")
	t.Setenv("SIGNADOT_SANDBOX_NAME", "pr-1")
	t.Setenv("OUTFALL_ROUTES_URL", " ")
	t.Setenv("OUTFALL_API_TOKEN", "t0ken\n")
	assert.Equal(t, Settings{Service: "billing", Sandbox: "pr-1", Token: "t0ken"}, SettingsFromEnv())
}

func TestAConsumerThatWouldGoWrongDoesNotStart(t *testing.T) {
	routes := mockroutes.Start(t, "billing")
	refuses := func(words string, settings Settings, options ...kgo.Opt) {
		t.Helper()
		// The mock's address stands in for a broker, which none of these cases reaches.
		_, err := NewGatedConsumerWith(t.Context(), settings, append(options, kgo.SeedBrokers(routes.URL[len("http://"):]))...)
		require.ErrorContains(t, err, words)
		assert.NotContains(t, err.Error(), "hunter2")
	}
	group := kgo.ConsumerGroup("billing")
	refuses("neither kgo.ConsumerGroup nor OUTFALL_SERVICE", Settings{})
	refuses("no topics", Settings{Service: "billing"})
	refuses("must be ReadCommitted", Settings{}, group, kgo.FetchIsolationLevel(kgo.ReadUncommitted()))
	for _, option := range []kgo.Opt{kgo.DisableAutoCommit(), kgo.GreedyAutoCommit(), kgo.TransactionalID("t")} {
		refuses("decides which offsets to commit", Settings{}, group, option)
	}
	refuses("OUTFALL_ROUTES_URL is not set", Settings{Sandbox: "pr-1"}, group)
	refuses("printable ASCII", Settings{RoutesURL: routes.URL, Token: "hunter2 x"}, group)
	refuses("the sandbox's own group", Settings{RoutesURL: routes.URL, Service: "billing", Sandbox: "pr-1"},
		kgo.ConsumerGroup("billing."+mockroutes.SandboxID))
	for _, url := range []string{"routes:8084", "ftp://routes", "http://", "http://u:hunter2@routes", "http://routes?a", "http://routes:x", routes.URL + ","} {
		refuses("is not a URL", Settings{RoutesURL: url}, group)
	}
}
