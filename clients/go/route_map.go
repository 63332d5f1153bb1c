// This file has the HTTP client with which a gate fetches snapshots and sandboxes from the route map.

package outfall

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"
)

const (
	requestTimeout    = 5 * time.Second
	resolveRetryPause = 250 * time.Millisecond
	maxReplyBytes     = 64 << 20
)

// routeMap is the client for one service. Only one goroutine may use it at a time.
type routeMap struct {
	// Requests go to the first instance, and an instance that fails moves to the back.
	instances []string
	service   string
	token     string
	http      *http.Client
}

type sandboxReply struct {
	ID    string `json:"sandbox"`
	Group string `json:"group"`
	State string `json:"state"`
}

func (s sandboxReply) hasEnded() bool {
	return s.State == "closing" || s.State == "released"
}

// statusError is a reply whose status is not 200.
type statusError struct {
	status  int
	message string
}

func (e *statusError) Error() string {
	return fmt.Sprintf("status %d %.1000q", e.status, e.message)
}

func newRouteMap(settings Settings, service string) (*routeMap, error) {
	var instances []string
	for text := range strings.SplitSeq(settings.RoutesURL, ",") {
		instance := strings.TrimRight(strings.TrimSpace(text), "/")
		if !isPlainURL(instance) {
			// The error does not quote the URL, which may contain a password.
			return nil, errors.New("OUTFALL_ROUTES_URL is not a URL. Write it like http://routes:8084")
		}
		instances = append(instances, instance)
	}
	if settings.Token != "" && !isMadeOf(settings.Token, isVisibleASCII) {
		return nil, errors.New("OUTFALL_API_TOKEN must be printable ASCII without spaces")
	}
	// The client uses no proxy and follows no redirect, so the token goes only to the listed instances.
	client := &http.Client{
		Timeout:       requestTimeout,
		Transport:     &http.Transport{DisableKeepAlives: true},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	return &routeMap{instances: instances, service: service, token: settings.Token, http: client}, nil
}

// isPlainURL reports whether the text is an HTTP or HTTPS URL with a host, and without a user, query or fragment.
func isPlainURL(text string) bool {
	parsed, err := url.Parse(text)
	if err != nil || strings.ContainsAny(text, "@?# ") {
		return false
	}
	return (parsed.Scheme == "http" || parsed.Scheme == "https") && parsed.Hostname() != ""
}

func (r *routeMap) snapshot(ctx context.Context, topic string) (snapshot, error) {
	body, err := r.get(ctx, "snapshot?topic="+escape(topic))
	if err != nil {
		return snapshot{}, r.failOver(err)
	}
	parsed, err := parseSnapshot(body, r.service, topic)
	if err != nil {
		return snapshot{}, r.failOver(err)
	}
	return parsed, nil
}

// sandbox looks up a sandbox by its name or id. If baselineGroup is not empty, the route map also checks that every
// member of that group has a gate.
func (r *routeMap) sandbox(ctx context.Context, name, baselineGroup string) (sandboxReply, error) {
	path := "sandboxes/" + escape(name)
	if baselineGroup != "" {
		path += "?baseline_group=" + escape(baselineGroup)
	}
	body, err := r.get(ctx, path)
	if err != nil {
		return sandboxReply{}, r.failOver(err)
	}
	var found sandboxReply
	if json.Unmarshal(body, &found) != nil || found.ID == "" || found.Group == "" || found.State == "" {
		return sandboxReply{}, r.failOver(errMalformedReply)
	}
	return found, nil
}

// resolve waits until the sandbox with this name or id is open or draining.
//
// A sandbox may be created shortly after its consumer starts, so this retries until the timeout. It fails at once if
// the baseline has members without a gate. It also fails at once for the id of a sandbox that has ended, because ids
// are never reused.
func (r *routeMap) resolve(ctx context.Context, name, baselineGroup string, timeout time.Duration) (sandboxReply, error) {
	deadline := time.Now().Add(timeout)
	cannotRun := fmt.Sprintf("cannot run as the sandbox %q of %q", name, r.service)
	for {
		found, err := r.sandbox(ctx, name, baselineGroup)
		var refusal *statusError
		if errors.As(err, &refusal) && refusal.status == http.StatusConflict && refusal.message != "" {
			return sandboxReply{}, fmt.Errorf("%s: %.2000s", cannotRun, refusal.message)
		}
		if err == nil {
			if found.State == "open" || found.State == "draining" {
				return found, nil
			}
			err = fmt.Errorf("it is %.100s", found.State)
		}
		isPermanent := found.hasEnded() && found.ID == name
		if isPermanent || time.Now().After(deadline) {
			return sandboxReply{}, fmt.Errorf("%s: %w. See `outfall sandbox list`", cannotRun, err)
		}
		sleep(ctx, resolveRetryPause)
		if ctx.Err() != nil {
			return sandboxReply{}, fmt.Errorf("%s: %w. The last attempt failed: %v", cannotRun, ctx.Err(), err)
		}
	}
}

func (r *routeMap) get(ctx context.Context, path string) ([]byte, error) {
	address := r.instances[0] + "/v1/services/" + escape(r.service) + "/" + path
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, err
	}
	if r.token != "" {
		request.Header.Set("Authorization", "Bearer "+r.token)
	}
	reply, err := r.http.Do(request)
	if err != nil {
		return nil, err
	}
	defer reply.Body.Close()
	// A reply that is cut off at the limit is not valid JSON, so the caller rejects it.
	body, err := io.ReadAll(io.LimitReader(reply.Body, maxReplyBytes))
	if err != nil {
		return nil, err
	}
	if reply.StatusCode != http.StatusOK {
		return nil, &statusError{status: reply.StatusCode, message: errorMessage(body)}
	}
	return body, nil
}

// failOver moves on to the next instance, and returns the error that it was given.
func (r *routeMap) failOver(err error) error {
	r.instances = append(r.instances[1:], r.instances[0])
	return err
}

// errorMessage returns the message in the body of an error reply, or "" if there is none.
func errorMessage(body []byte) string {
	var reply struct {
		Message string `json:"message"`
	}
	if json.Unmarshal(body, &reply) != nil {
		return ""
	}
	return reply.Message
}

// sleep waits for the duration, or until the context ends.
func sleep(ctx context.Context, duration time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(duration):
	}
}
