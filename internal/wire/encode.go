// Package wire carries a message's envelope as CloudEvents binary-mode headers.
// The body on a broker is always the payload, untouched.
package wire

import (
	"encoding/json"
	"net/url"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/postrider/postrider/outbox"
)

const (
	// WatermillUUID is the header in which Watermill's marshalers expect the id.
	WatermillUUID = "_watermill_message_uuid"
	// ContentType is the header that names the payload's encoding.
	ContentType = "content-type"
)

// The attributes. The first six are CloudEvents' own; the rest are extensions.
const (
	specVersion = iota
	id
	source
	eventType
	subject
	occurredAt
	tenant
	streamType
	streamVersion
	position
	topic
	partitionKey
	baseline
	erased
	packedHeaders
	attributeCount
)

var attributeNames = [attributeCount]string{
	"specversion", "id", "source", "type", "subject", "time", "tenant", "streamtype", "streamversion",
	"position", "topic", "partitionkey", "baseline", "erased", "headers",
}

// ownSource is the CloudEvents source of every message that Postrider sends.
const ownSource = "postrider"

// A Binding is one protocol's way to spell the attributes.
type Binding struct {
	prefix string
	names  [attributeCount]string
	// text is set where headers are lines of text, which cannot hold every string.
	text bool
}

// The bindings. Kafka's also serves Watermill metadata, and HTTP's serves NATS.
var (
	Kafka = newBinding("ce_", false)
	HTTP  = newBinding("ce-", true)
	AMQP  = newBinding("cloudEvents_", false)

	// AMQP has a second prefix, which is only read.
	bindings = []*Binding{Kafka, HTTP, AMQP, newBinding("cloudEvents:", false)}
)

func newBinding(prefix string, text bool) *Binding {
	b := &Binding{prefix: prefix, text: text}
	for i, name := range attributeNames {
		b.names[i] = prefix + name
	}
	return b
}

// Encode calls set once for each header of m.
func (b *Binding) Encode(m *outbox.Message, set func(name, value string)) {
	values := [attributeCount]string{
		specVersion: "1.0", id: m.ID, source: ownSource, eventType: m.Type, subject: m.Stream.ID,
		tenant: m.Stream.Tenant, streamType: m.Stream.Type, partitionKey: m.Key,
	}
	if !m.OccurredAt.IsZero() {
		values[occurredAt] = m.OccurredAt.UTC().Format(time.RFC3339Nano)
	}
	if m.HasStream() {
		values[streamVersion] = strconv.FormatInt(m.Version, 10)
	}
	if m.Position != 0 {
		values[position] = strconv.FormatInt(m.Position, 10)
	}
	if m.Topic != m.Stream.Type {
		values[topic] = m.Topic
	}
	if m.Baseline {
		values[baseline] = "true"
	}
	if m.Erased {
		values[erased] = "true"
	}
	values[packedHeaders] = b.encodeOwnHeaders(m.Headers, set)
	for i, value := range values {
		if value != "" {
			set(b.names[i], b.escape(value))
		}
	}
	// A Watermill publisher's message keeps here a UUID that could not be its id.
	uuid, kept := m.Headers[WatermillUUID]
	if !kept {
		uuid = m.ID
	}
	set(WatermillUUID, b.escapeIfUnsafe(uuid))
	if m.ContentType != "" {
		set(ContentType, b.escapeIfUnsafe(m.ContentType))
		// Watermill's handlers look it up as their publisher spelled it.
		for name, value := range m.Headers {
			if name != ContentType && strings.EqualFold(name, ContentType) && value == m.ContentType {
				set(name, b.escapeIfUnsafe(value))
			}
		}
	}
}

// encodeOwnHeaders sets the user's headers that can travel as they are, and
// returns the others as JSON, so that none is altered or taken for the envelope.
func (b *Binding) encodeOwnHeaders(headers map[string]string, set func(name, value string)) string {
	var packed map[string]string
	for name, value := range headers {
		if !b.isReserved(name) && (!b.text || httpguts.ValidHeaderFieldName(name) && survivesAsText(value)) {
			set(name, value)
			continue
		}
		if packed == nil {
			packed = map[string]string{}
		}
		packed[name] = value
	}
	if packed == nil {
		return ""
	}
	text, _ := json.Marshal(packed) // strings always encode
	return string(text)
}

// isReserved reports whether the envelope or a broker gives the name a meaning.
func (b *Binding) isReserved(name string) bool {
	binding, _ := attributeOf(name)
	return binding != nil || name == WatermillUUID || strings.EqualFold(name, ContentType) ||
		b == AMQP && IsRabbitMQHeader(name) ||
		// The NATS client takes an empty message with a Status for one of the server's own.
		b == HTTP && (hasPrefixFold(name, "nats-") || name == "Status")
}

// IsRabbitMQHeader reports whether RabbitMQ routes by a header, or writes it itself.
func IsRabbitMQHeader(name string) bool {
	return name == "CC" || name == "BCC" || name == "x-death" || name == "x-delivery-count" || name == "x-acquired-count" ||
		strings.HasPrefix(name, "x-first-death-") || strings.HasPrefix(name, "x-last-death-")
}

func hasPrefixFold(s, prefix string) bool {
	return len(s) >= len(prefix) && strings.EqualFold(s[:len(prefix)], prefix)
}

func survivesAsText(value string) bool {
	return httpguts.ValidHeaderFieldValue(value) && value == strings.TrimSpace(value)
}

// escape percent-encodes an attribute where the HTTP and NATS bindings require it.
func (b *Binding) escape(value string) string {
	if b.text && strings.ContainsFunc(value, func(r rune) bool { return r <= ' ' || r > '~' || r == '"' || r == '%' }) {
		return url.PathEscape(value)
	}
	return value
}

func (b *Binding) escapeIfUnsafe(value string) string {
	if b.text && !survivesAsText(value) {
		return url.PathEscape(value)
	}
	return value
}
