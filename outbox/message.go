package outbox

import (
	"cmp"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"
)

// Stream names one ordered history, usually that of one aggregate.
type Stream struct {
	Tenant string `json:"tenant"` // may be empty
	Type   string `json:"stream_type"`
	ID     string `json:"stream_id"`
}

var keyEscaper = strings.NewReplacer("%", "%25", "/", "%2F")

// String returns "tenant/type/id", with "/" and "%" percent-encoded inside
// each part, so that no two streams give the same text.
func (s Stream) String() string {
	return keyEscaper.Replace(s.Tenant) + "/" + keyEscaper.Replace(s.Type) + "/" + keyEscaper.Replace(s.ID)
}

// ParseStream is the inverse of [Stream.String].
func ParseStream(text string) (Stream, error) {
	parts := strings.Split(text, "/")
	if len(parts) != 3 {
		return Stream{}, fmt.Errorf("stream %q is not of the form TENANT/TYPE/ID (the tenant may be empty)", text)
	}
	for i, part := range parts {
		var err error
		if parts[i], err = url.PathUnescape(part); err != nil {
			return Stream{}, fmt.Errorf("stream %q: %w", text, err)
		}
	}
	return Stream{Tenant: parts[0], Type: parts[1], ID: parts[2]}, nil
}

// Compare orders streams by tenant, type and id, byte by byte.
func (s Stream) Compare(other Stream) int {
	return cmp.Or(cmp.Compare(s.Tenant, other.Tenant), cmp.Compare(s.Type, other.Type), cmp.Compare(s.ID, other.ID))
}

// Selection chooses whole streams. An empty list allows every value.
type Selection struct {
	Tenants     []string `json:"tenants,omitempty"`
	StreamTypes []string `json:"stream_types,omitempty"`
}

// Contains reports whether the selection includes the stream.
func (s Selection) Contains(stream Stream) bool {
	return (len(s.Tenants) == 0 || slices.Contains(s.Tenants, stream.Tenant)) &&
		(len(s.StreamTypes) == 0 || slices.Contains(s.StreamTypes, stream.Type))
}

// TombstoneType is the type of the erased message that an erasure appends to a stream.
const TombstoneType = "postrider.erased"

// Message is a stored event: its envelope and its exact bytes. Sinks and
// handlers must not modify Headers or Payload, which they share with others.
type Message struct {
	// ID is unique in a log. Append makes a UUIDv7 unless one is given.
	ID string
	// Stream has only its Tenant set if the message belongs to no stream.
	Stream Stream
	// Version counts the stream's events from 1. It is 0 with no stream.
	Version int64
	// Type is the declared event name, such as "ticket.opened.v1".
	Type string
	// Topic is where a broker carries the message.
	Topic string
	// Key, if set, replaces the stream as the broker's partition key.
	Key string
	// OccurredAt is in UTC, to the microsecond. It never decides order.
	OccurredAt  time.Time
	ContentType string
	Headers     map[string]string
	// Position is the message's place in the log it was appended to.
	Position int64
	Payload  []byte

	// Baseline marks an event that carries its stream's whole state.
	Baseline bool
	// Erased marks a tombstone: the payload and headers have been removed.
	Erased bool
	// Imported marks history that came from an archive and is not relayed.
	Imported bool
	// Defect, set by a source, says why the envelope could not be read. Headers
	// then has every header as it arrived, and a consumer keeps a dead letter.
	Defect string
}

// HasStream reports whether the message is ordered within a stream.
func (m *Message) HasStream() bool { return m.Version > 0 }

// PartitionKey returns the message's own key, or else its stream, or "" if it
// has neither.
func (m *Message) PartitionKey() string {
	if m.Key != "" || !m.HasStream() {
		return m.Key
	}
	return m.Stream.String()
}
