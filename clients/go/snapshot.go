// This file has the route map's snapshots, and the rule that finds a record's owner in one.
//
// A partition's seal is an end offset that the route map has recorded. A claim starts and ends only at the current
// seal, and the seal only rises. The owner of a record below the seal can therefore never change. All versions of a
// service agree on that owner, however old their snapshots are.

package outfall

import (
	"encoding/json"
	"errors"
	"slices"
	"strconv"
)

// baselineOwner is the owner of every record that no sandbox has claimed.
const baselineOwner = "baseline"

var errMalformedReply = errors.New("the reply is malformed, or does not match the request")

// offsets has an offset for each partition. A partition that is not listed did not exist yet, so its offset is 0.
type offsets map[int32]int64

// UnmarshalJSON reads an object such as {"0": "120"}. It rejects null, which would read as offset 0 everywhere.
func (o *offsets) UnmarshalJSON(data []byte) error {
	var texts map[int32]string
	if err := json.Unmarshal(data, &texts); err != nil || texts == nil {
		return errMalformedReply
	}
	*o = make(offsets, len(texts))
	for partition, text := range texts {
		offset, err := strconv.ParseInt(text, 10, 64)
		if err != nil {
			return errMalformedReply
		}
		(*o)[partition] = offset
	}
	return nil
}

// claim assigns the offsets from start up to end to a sandbox. An open claim has no end yet.
type claim struct {
	sandbox string
	start   offsets
	end     offsets
	isOpen  bool
}

// snapshot has the seals and claims of one topic at one moment. In the zero value, nothing is sealed.
type snapshot struct {
	// store is an id that changes when the service is reset.
	store  string
	sealed offsets
	// claims has the claims of each routing key, newest first, because most lookups are for recent records.
	claims map[string][]claim
}

// snapshotReply is the JSON form of a snapshot. Its offsets are listed by topic.
type snapshotReply struct {
	Service string             `json:"service"`
	Store   string             `json:"store"`
	Sealed  map[string]offsets `json:"sealed"`
	Claims  []struct {
		Key     string             `json:"key"`
		Sandbox string             `json:"sandbox"`
		Start   map[string]offsets `json:"start"`
		End     map[string]offsets `json:"end"`
	} `json:"claims"`
}

// parseSnapshot fails unless the body is a complete snapshot of this service and topic.
func parseSnapshot(body []byte, service, topic string) (snapshot, error) {
	var reply snapshotReply
	if json.Unmarshal(body, &reply) != nil {
		return snapshot{}, errMalformedReply
	}
	if reply.Service != service || reply.Store == "" || reply.Sealed[topic] == nil || reply.Claims == nil {
		return snapshot{}, errMalformedReply
	}
	claims := map[string][]claim{}
	for _, listed := range slices.Backward(reply.Claims) {
		if listed.Key == "" || listed.Sandbox == "" || listed.Start == nil {
			return snapshot{}, errMalformedReply
		}
		if start, hasTopic := listed.Start[topic]; hasTopic {
			next := claim{sandbox: listed.Sandbox, start: start, end: listed.End[topic], isOpen: listed.End == nil}
			claims[listed.Key] = append(claims[listed.Key], next)
		}
	}
	return snapshot{store: reply.Store, sealed: reply.Sealed[topic], claims: claims}, nil
}

func (s snapshot) isSealed(partition int32, offset int64) bool {
	return offset < s.sealed[partition]
}

// owner returns baselineOwner or a sandbox's id. If only a newer snapshot can name the owner, isKnown is false.
func (s snapshot) owner(partition int32, offset int64, routingKey string) (owner string, isKnown bool) {
	if routingKey == "" {
		return baselineOwner, true
	}
	if !s.isSealed(partition, offset) {
		return "", false
	}
	for _, claim := range s.claims[routingKey] {
		if claim.start[partition] <= offset && (claim.isOpen || offset < claim.end[partition]) {
			return claim.sandbox, true
		}
	}
	return baselineOwner, true
}
