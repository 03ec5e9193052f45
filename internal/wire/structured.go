package wire

import (
	"cmp"
	"encoding/json"
	"errors"
	"slices"
	"strings"

	"github.com/postrider/postrider/outbox"
)

// readStructured unwraps a CloudEvent in structured mode, whose body is a JSON
// object of attributes and data. On NATS it comes with no header to say so.
func readStructured(m *outbox.Message, values *[attributeCount]string, hasID bool) error {
	declared := hasPrefixFold(m.ContentType, "application/cloudevents+json")
	if !declared && hasID {
		return nil
	}
	var fields map[string]json.RawMessage
	if json.Unmarshal(m.Payload, &fields) != nil || fields["specversion"] == nil {
		if declared {
			return errors.New("the body is not the CloudEvent that its content type declares")
		}
		return nil
	}
	m.ContentType = cmp.Or(jsonText(fields[dataContentType]), outbox.ContentTypeJSON)
	m.Payload = fields["data"]
	if encoded := fields["data_base64"]; encoded != nil {
		m.Payload = nil
		if json.Unmarshal(encoded, &m.Payload) != nil {
			return errors.New("the CloudEvent's data_base64 is not base64")
		}
	} else if !strings.Contains(strings.ToLower(m.ContentType), "json") {
		m.Payload = []byte(jsonText(m.Payload))
	}
	for name, value := range fields {
		if i := slices.Index(attributeNames[:], name); i >= 0 {
			values[i] = jsonText(value)
		} else if name != "data" && name != "data_base64" && name != dataContentType {
			keepHeader(m, Kafka.prefix+name, jsonText(value))
		}
	}
	return nil
}

// jsonText returns a JSON string's content, and any other value as it is written.
func jsonText(value json.RawMessage) (text string) {
	if json.Unmarshal(value, &text) != nil {
		return string(value)
	}
	return text
}
