package outbox

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"time"
)

// ContentTypeJSON is the content type of an event that declares no other.
const ContentTypeJSON = "application/json"

// An Event is a value with a declared wire name, such as "ticket.opened.v1".
// It is stored as JSON unless it is a [Marshaler]. It may also declare
//
//	EventTopic() string // a topic other than its stream's type
//	IsBaseline() bool   // it carries its stream's whole state
type Event interface {
	EventType() string
}

// A Marshaler is an event with an encoding of its own.
type Marshaler interface {
	MarshalEvent() (contentType string, payload []byte, err error)
}

// An Unmarshaler is a consumer's event type that decodes itself.
type Unmarshaler interface {
	UnmarshalEvent(contentType string, payload []byte) error
}

// Raw is an event whose bytes are already encoded. Only Type is required.
type Raw struct {
	Type    string
	Payload []byte
	// ContentType defaults to [ContentTypeJSON].
	ContentType string
	// Topic defaults to the stream's type or, with no stream, to Type.
	Topic string
	// Key replaces the stream as the broker's partition key.
	Key     string
	Headers map[string]string
	// ID defaults to a new UUIDv7. An id that the log already has fails the append.
	ID string
	// OccurredAt defaults to now, and is cut to the microsecond.
	OccurredAt time.Time
	// Baseline marks an event that carries its stream's whole state.
	Baseline bool
}

// EventType returns r.Type.
func (r Raw) EventType() string { return r.Type }

// Encode returns the bytes that Append would store for event. Use it to set
// headers or other envelope fields on a typed event.
func Encode(event Event) (Raw, error) {
	if v := reflect.ValueOf(event); !v.IsValid() || v.Kind() == reflect.Pointer && v.IsNil() {
		return Raw{}, errors.New("outbox: the event is nil")
	}
	switch e := event.(type) {
	case Raw:
		return e, nil
	case *Raw:
		return *e, nil
	}
	raw := Raw{Type: event.EventType()}
	if e, ok := event.(interface{ EventTopic() string }); ok {
		raw.Topic = e.EventTopic()
	}
	if e, ok := event.(interface{ IsBaseline() bool }); ok {
		raw.Baseline = e.IsBaseline()
	}
	var err error
	if e, ok := event.(Marshaler); ok {
		raw.ContentType, raw.Payload, err = e.MarshalEvent()
	} else {
		raw.Payload, err = json.Marshal(event)
	}
	if err != nil {
		return Raw{}, fmt.Errorf("outbox: encode %q: %w", raw.Type, err)
	}
	return raw, nil
}
