package outbox

import (
	"encoding/json"
	"errors"
	"time"
	"unicode/utf8"
)

// messageJSON is a stored format: held messages and exports are kept in it.
type messageJSON struct {
	ID string `json:"id"`
	Stream
	Version       int64             `json:"version"`
	Type          string            `json:"type"`
	Topic         string            `json:"topic"`
	Key           string            `json:"key,omitempty"`
	OccurredAt    time.Time         `json:"occurred_at,omitzero"`
	ContentType   string            `json:"content_type"`
	Headers       map[string]string `json:"headers,omitempty"`
	Position      int64             `json:"position"`
	Baseline      bool              `json:"baseline,omitempty"`
	Erased        bool              `json:"erased,omitempty"`
	Defect        string            `json:"defect,omitempty"`
	Payload       *string           `json:"payload,omitempty"`
	PayloadBase64 []byte            `json:"payload_base64,omitempty"`
}

// MarshalJSON writes one flat object. The exact payload is the string "payload"
// where it is UTF-8, and "payload_base64" otherwise.
func (m Message) MarshalJSON() ([]byte, error) {
	j := messageJSON{ID: m.ID, Stream: m.Stream, Version: m.Version, Type: m.Type, Topic: m.Topic, Key: m.Key,
		OccurredAt: m.OccurredAt, ContentType: m.ContentType, Headers: m.Headers, Position: m.Position,
		Baseline: m.Baseline, Erased: m.Erased, Defect: m.Defect}
	if utf8.Valid(m.Payload) {
		j.Payload = new(string(m.Payload))
	} else {
		j.PayloadBase64 = m.Payload
	}
	return json.Marshal(j)
}

// UnmarshalJSON reads what MarshalJSON writes.
func (m *Message) UnmarshalJSON(data []byte) error {
	var j messageJSON
	if err := json.Unmarshal(data, &j); err != nil {
		return err
	}
	if (j.Payload == nil) == (j.PayloadBase64 == nil) {
		return errors.New(`a message needs exactly one of "payload" and "payload_base64"`)
	}
	*m = Message{ID: j.ID, Stream: j.Stream, Version: j.Version, Type: j.Type, Topic: j.Topic, Key: j.Key,
		OccurredAt: j.OccurredAt.UTC(), ContentType: j.ContentType, Headers: j.Headers, Position: j.Position,
		Baseline: j.Baseline, Erased: j.Erased, Defect: j.Defect, Payload: j.PayloadBase64}
	if j.Payload != nil {
		m.Payload = []byte(*j.Payload)
	}
	return nil
}
