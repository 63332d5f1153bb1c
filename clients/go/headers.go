// This file reads a record's routing key and baggage from its headers, and writes baggage as a header.
//
// The routing key is the routing-key member of the baggage, or else the routing-key header, or else the
// sd-routing-key member that Signadot sets. Every version of a service must find the same key, so none of these
// names can be configured.
//
// OpenTelemetry's parser is not used, because it drops whatever exceeds its limits, and that may be the key.

package outfall

import (
	"cmp"
	"maps"
	"net/url"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/twmb/franz-go/pkg/kgo"
)

const (
	routingKeyName  = "routing-key"
	signadotKeyName = "sd-routing-key"
	baggageName     = "baggage"
	traceparentName = "traceparent"
	tracestateName  = "tracestate"

	// These are the W3C standard's limits for one baggage header.
	maxBaggageMembers = 64
	maxBaggageBytes   = 8192
)

// members are the members of a baggage, with their decoded values.
type members map[string]string

// readMembers returns a record's baggage. The routing key is under routingKeyName, whichever header it came from.
// Malformed members are ignored, and the last member of each name wins.
func readMembers(headers []kgo.RecordHeader) members {
	found := members{}
	for _, header := range headers {
		if !hasName(header, baggageName) {
			continue
		}
		for text := range strings.SplitSeq(string(header.Value), ",") {
			if name, value, ok := parseMember(text); ok {
				found[name] = value
			}
		}
	}
	key := cmp.Or(found[routingKeyName], lastValue(headers, routingKeyName), found[signadotKeyName])
	if key != "" {
		found[routingKeyName] = key
	}
	return found
}

// parseMember parses "name=value;properties", and drops the properties.
func parseMember(text string) (name, value string, ok bool) {
	pair, _, _ := strings.Cut(text, ";")
	name, encoded, _ := strings.Cut(pair, "=")
	name = strings.Trim(name, " \t")
	encoded = strings.Trim(encoded, " \t")
	if !isMadeOf(name, isNameCharacter) || !isMadeOf(encoded, isValueCharacter) {
		return "", "", false
	}
	value, err := url.PathUnescape(encoded)
	return name, toUTF8(value), err == nil
}

// routingKey returns the routing key, or "" if there is none.
func (m members) routingKey() string {
	return cmp.Or(m[routingKeyName], m[signadotKeyName])
}

// member is one member of a baggage, with its decoded value.
type member struct {
	name  string
	value string
}

func (m member) encode() string {
	return m.name + "=" + escape(toUTF8(m.value))
}

// withinLimits returns the routing key, followed by as many other members as one header may have, by name.
func (m members) withinLimits() []member {
	var kept []member
	size := 0
	if key := m.routingKey(); key != "" {
		kept = append(kept, member{routingKeyName, key})
		size = len(kept[0].encode()) + 1
	}
	for _, name := range slices.Sorted(maps.Keys(m)) {
		if len(kept) == maxBaggageMembers {
			break
		}
		if name == routingKeyName || m[name] == "" || !isMadeOf(name, isNameCharacter) {
			continue
		}
		next := member{name, m[name]}
		if length := len(next.encode()); size+length <= maxBaggageBytes {
			kept = append(kept, next)
			size += length + 1
		}
	}
	return kept
}

// header formats a W3C baggage header. It returns "" if there is nothing to write.
func (m members) header() string {
	var encoded []string
	for _, member := range m.withinLimits() {
		encoded = append(encoded, member.encode())
	}
	return strings.Join(encoded, ",")
}

// hasName compares a header's name with an ASCII name, in any case. The lengths are compared because Unicode also
// folds some longer characters to ASCII letters.
func hasName(header kgo.RecordHeader, name string) bool {
	return len(header.Key) == len(name) && strings.EqualFold(header.Key, name)
}

// lastValue returns the last value that is not empty among the headers with this name, in any case.
func lastValue(headers []kgo.RecordHeader, name string) string {
	for _, header := range slices.Backward(headers) {
		if len(header.Value) > 0 && hasName(header, name) {
			return toUTF8(string(header.Value))
		}
	}
	return ""
}

// isMadeOf reports whether the text is not empty and has only allowed characters.
func isMadeOf(text string, isAllowed func(rune) bool) bool {
	return text != "" && !strings.ContainsFunc(text, func(character rune) bool { return !isAllowed(character) })
}

func isVisibleASCII(character rune) bool {
	return '!' <= character && character <= '~'
}

func isNameCharacter(character rune) bool {
	return isVisibleASCII(character) && !strings.ContainsRune(`"(),/:;<=>?@[\]{}`, character)
}

func isValueCharacter(character rune) bool {
	return isVisibleASCII(character) && !strings.ContainsRune(`",;\`, character)
}

// escape percent-encodes everything except letters, digits and "-._~".
func escape(text string) string {
	return strings.ReplaceAll(url.QueryEscape(text), "+", "%20")
}

// toUTF8 replaces each byte that is not valid UTF-8 with U+FFFD.
func toUTF8(text string) string {
	if utf8.ValidString(text) {
		return text
	}
	return string([]rune(text))
}
