package outbox

import (
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"
)

// The limits that Append enforces.
const (
	// DefaultMaxPayloadBytes is the default of [Config.MaxPayloadBytes].
	DefaultMaxPayloadBytes = 1 << 20
	// MaxNameBytes bounds an id, tenant, stream type, stream id, event type,
	// topic, key, content type or header name.
	MaxNameBytes = 255
	// MaxHeaderBytes bounds the names and values of a message's headers together.
	MaxHeaderBytes = 16 << 10
)

// LimitError reports a value that is larger than its limit.
type LimitError struct {
	Field       string
	Size, Limit int
}

func (e *LimitError) Error() string {
	return fmt.Sprintf("%s: %d bytes, over the limit of %d", e.Field, e.Size, e.Limit)
}

// ErrPlaceholderID reports a stream id that only stands in for the real one.
var ErrPlaceholderID = errors.New("the id is a placeholder; raise the event once the real id is known")

// IsPlaceholderID reports whether id is "", "0" or the nil UUID: what an id
// looks like before the database has assigned it.
func IsPlaceholderID(id string) bool {
	return id == "" || id == "0" || id == "00000000-0000-0000-0000-000000000000"
}

func (s Stream) validate() error {
	if s.Type == "" {
		return errors.New("the stream type is empty")
	}
	if IsPlaceholderID(s.ID) {
		return fmt.Errorf("stream id %q: %w", s.ID, ErrPlaceholderID)
	}
	return nil
}

// Validate checks the envelope against the rules and name limits of Append.
func (m *Message) Validate() error {
	switch {
	case m.ID == "":
		return errors.New("the event id is empty")
	case m.Type == "":
		return errors.New("the event type is empty")
	case m.Version < 0 || m.Version == 0 && m.Stream.ID != "":
		return fmt.Errorf("version %d: a stream's versions start at 1", m.Version)
	case m.OccurredAt.Year() < 1 || m.OccurredAt.Year() > 9999:
		return errors.New("the event's time is outside the years 1 to 9999")
	}
	if m.HasStream() {
		if err := m.Stream.validate(); err != nil {
			return err
		}
	}
	for _, name := range [...]struct{ field, value string }{
		{"event id", m.ID}, {"tenant", m.Stream.Tenant}, {"stream type", m.Stream.Type}, {"stream id", m.Stream.ID},
		{"event type", m.Type}, {"topic", m.Topic}, {"key", m.Key}, {"content type", m.ContentType},
	} {
		if err := checkName(name.field, name.value); err != nil {
			return err
		}
	}
	return nil
}

func checkName(field, value string) error {
	if len(value) > MaxNameBytes {
		return &LimitError{Field: field, Size: len(value), Limit: MaxNameBytes}
	}
	if !utf8.ValidString(value) || strings.IndexByte(value, 0) >= 0 {
		return fmt.Errorf("%s %q must be UTF-8 with no NUL", field, value)
	}
	return nil
}

func checkHeaders(headers map[string]string) error {
	size := 0
	for name, value := range headers {
		if name == "" {
			return errors.New("a header name is empty")
		}
		if err := checkName("header name", name); err != nil {
			return err
		}
		if !utf8.ValidString(value) {
			return fmt.Errorf("the value of header %q must be UTF-8", name)
		}
		size += len(name) + len(value)
	}
	if size > MaxHeaderBytes {
		return &LimitError{Field: "headers", Size: size, Limit: MaxHeaderBytes}
	}
	return nil
}
