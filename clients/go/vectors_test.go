// These tests run the shared cases in clients/vectors, which every kit must pass.

package outfall

import (
	"context"
	"encoding/hex"
	"encoding/json"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"go.opentelemetry.io/otel/baggage"
)

type vectorFile[Case any] struct {
	Snapshot json.RawMessage
	Cases    []Case
}

func readVectors[Case any](t *testing.T, name string) vectorFile[Case] {
	data, err := os.ReadFile("../vectors/" + name + ".json")
	require.NoError(t, err)
	var file vectorFile[Case]
	require.NoError(t, json.Unmarshal(data, &file))
	require.NotEmpty(t, file.Cases)
	return file
}

// vectorBytes converts a value that is text, null or {"hex": "..."}.
func vectorBytes(t *testing.T, value any) []byte {
	switch given := value.(type) {
	case string:
		return []byte(given)
	case map[string]any:
		decoded, err := hex.DecodeString(given["hex"].(string))
		require.NoError(t, err)
		return decoded
	}
	return nil
}

// contextWith returns a context with exactly this baggage, whatever its size.
func contextWith(t *testing.T, all members) context.Context {
	var result baggage.Baggage
	for name, value := range all {
		member, err := baggage.NewMemberRaw(name, value)
		require.NoError(t, err)
		result, err = result.SetMember(member)
		require.NoError(t, err)
	}
	return baggage.ContextWithBaggage(t.Context(), result)
}

func TestHeadersGiveAHandlerTheKeyAndTheBaggage(t *testing.T) {
	type Case struct {
		Name    string
		Headers [][2]any
		Key     string
		Baggage members
	}
	for _, vector := range readVectors[Case](t, "headers").Cases {
		var event Event
		for _, pair := range vector.Headers {
			header := kgo.RecordHeader{Key: string(vectorBytes(t, pair[0])), Value: vectorBytes(t, pair[1])}
			event.Headers = append(event.Headers, header)
		}
		ctx := handlerContext(t, contextWith(t, members{"routing-key": "outer"}), event)
		assert.Equal(t, vector.Key, event.RoutingKey(), vector.Name)
		assert.Equal(t, vector.Key, RoutingKey(ctx), vector.Name)
		if vector.Baggage != nil {
			assert.Equal(t, vector.Baggage, membersOf(ctx), vector.Name)
		}
	}
}

func TestBaggageIsWrittenWithTheKeyFirst(t *testing.T) {
	type Case struct {
		Name    string
		Baggage members
		Header  string
	}
	for _, vector := range readVectors[Case](t, "stamps").Cases {
		assert.Equal(t, vector.Header, BaggageHeader(contextWith(t, vector.Baggage)), vector.Name)
	}
}

func TestEachBoundaryHasOneOwner(t *testing.T) {
	type Case struct {
		Name      string
		Topic     string
		Partition int32
		Offset    int64 `json:",string"`
		Key       string
		Owner     string
	}
	file := readVectors[Case](t, "decisions")
	for _, vector := range file.Cases {
		// The snapshot does not have the topic "other", so a gate has no snapshot of that topic.
		parsed, err := parseSnapshot(file.Snapshot, "billing", vector.Topic)
		require.Equal(t, vector.Topic == "other", err != nil, vector.Name)
		owner, isKnown := parsed.owner(vector.Partition, vector.Offset, vector.Key)
		assert.Equal(t, vector.Owner, owner, vector.Name)
		assert.Equal(t, vector.Owner != "", isKnown, vector.Name)
	}
}

func TestOnlyAWholeSnapshotOfTheRightServiceIsUsed(t *testing.T) {
	type Case struct {
		Name     string
		Body     string
		IsUsable bool `json:"is_usable"`
	}
	for _, vector := range readVectors[Case](t, "replies").Cases {
		_, err := parseSnapshot([]byte(vector.Body), "billing", "orders")
		assert.Equal(t, vector.IsUsable, err == nil, vector.Name)
	}
}
