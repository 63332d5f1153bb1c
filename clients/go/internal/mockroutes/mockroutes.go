// Package mockroutes is a route map for the kit's tests, whose replies a test sets.
package mockroutes

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

// SandboxID is the id of the mock's only sandbox, which has claimed the key "k7" from offset 0.
const SandboxID = "pr-1-abc"

// State decides the mock's replies.
type State struct {
	// Seal is the seal of partitions 0 and 1 of every topic.
	Seal         string
	Store        string
	SandboxState string
	// If Status is not zero, every request fails with it and with Message.
	Status  int
	Message string
}

// Server is a running mock.
type Server struct {
	URL string

	mutex    sync.Mutex
	state    State
	requests []*http.Request
}

// Start starts a mock for a service. Its sandbox is open, and the offsets below 1000 are sealed.
func Start(t *testing.T, service string) *Server {
	server := &Server{state: State{Seal: "1000", Store: "first", SandboxState: "open"}}
	listener := httptest.NewServer(http.HandlerFunc(func(writer http.ResponseWriter, request *http.Request) {
		server.mutex.Lock()
		defer server.mutex.Unlock()
		server.requests = append(server.requests, request)
		if server.state.Status != 0 {
			writer.WriteHeader(server.state.Status)
		}
		_ = json.NewEncoder(writer).Encode(server.state.reply(service, request))
	}))
	t.Cleanup(listener.Close)
	server.URL = listener.URL
	return server
}

type object = map[string]any

func (s State) reply(service string, request *http.Request) object {
	if s.Status != 0 {
		return object{"message": s.Message}
	}
	if strings.Contains(request.URL.Path, "/sandboxes/") {
		return object{"sandbox": SandboxID, "group": service + "." + SandboxID, "state": s.SandboxState}
	}
	topic := request.URL.Query().Get("topic")
	return object{
		"service": service,
		"store":   s.Store,
		"sealed":  object{topic: object{"0": s.Seal, "1": s.Seal}},
		"claims":  []object{{"key": "k7", "sandbox": SandboxID, "start": object{topic: object{}}}},
	}
}

// Change changes the later replies.
func (s *Server) Change(change func(*State)) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	change(&s.state)
}

// Requests returns the requests so far.
func (s *Server) Requests() []*http.Request {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return slices.Clone(s.requests)
}

// WaitFor fails the test unless the condition becomes true within a minute.
func WaitFor(t *testing.T, what string, condition func() bool) {
	t.Helper()
	deadline := time.Now().Add(time.Minute)
	for !condition() {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting for %s", what)
		}
		time.Sleep(10 * time.Millisecond)
	}
}
