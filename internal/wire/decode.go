package wire

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/postrider/postrider/outbox"
)

// dataContentType is the attribute that some producers send in place of a content-type header.
const dataContentType = "datacontenttype"

// Decode reads a message that arrived on brokerTopic, in any binding, from
// Postrider or from a plain CloudEvents or Watermill producer. It never fails:
// an unreadable envelope gives a message with a Defect and all of its headers.
// It may range over headers twice.
func Decode(brokerTopic string, headers iter.Seq2[string, string], payload []byte) outbox.Message {
	m := outbox.Message{Payload: payload}
	var values [attributeCount]string
	var watermillID string
	for name, value := range headers {
		binding, attribute := attributeOf(name)
		switch {
		case attribute >= 0:
			values[attribute] = binding.unescape(value)
		case name == WatermillUUID:
			watermillID = value
		case strings.EqualFold(name, ContentType), binding != nil && name[len(binding.prefix):] == dataContentType:
			m.ContentType = value
		default:
			keepHeader(&m, name, value)
		}
	}
	var err error
	if values[specVersion] == "" && values[id] == "" {
		err = readStructured(&m, &values, watermillID != "")
	}
	if values[source] == ownSource {
		err = cmp.Or(err, readOwn(&m, &values))
	} else {
		err = cmp.Or(err, readForeign(&m, &values, watermillID, brokerTopic))
	}
	if err = cmp.Or(err, m.Validate()); err == nil {
		return m
	}
	m = outbox.Message{ID: m.ID, Stream: outbox.Stream{Tenant: m.Stream.Tenant}, Type: m.Type, Topic: brokerTopic,
		ContentType: m.ContentType, Payload: payload, Defect: err.Error()}
	for name, value := range headers {
		keepHeader(&m, name, value)
	}
	return m
}

// Claims returns the id and stream that the headers of a message with a Defect
// name, whatever else is wrong with them.
func Claims(headers map[string]string) (string, outbox.Stream) {
	var values [attributeCount]string
	for name, value := range headers {
		if binding, attribute := attributeOf(name); attribute >= 0 {
			values[attribute] = binding.unescape(value)
		}
	}
	return values[id], streamOf(&values)
}

func streamOf(values *[attributeCount]string) outbox.Stream {
	return outbox.Stream{Tenant: values[tenant], Type: values[streamType], ID: values[subject]}
}

func readOwn(m *outbox.Message, values *[attributeCount]string) (err error) {
	m.ID, m.Type, m.Key = values[id], values[eventType], values[partitionKey]
	m.Stream = streamOf(values)
	m.Topic = cmp.Or(values[topic], m.Stream.Type)
	m.Baseline, m.Erased = values[baseline] == "true", values[erased] == "true"
	if text := values[streamVersion]; text != "" || m.Stream.Type != "" {
		if m.Version, err = strconv.ParseInt(text, 10, 64); err != nil || m.Version < 1 {
			return fmt.Errorf("the stream version %.40q is not a positive integer", text)
		}
	}
	if text := values[position]; text != "" {
		if m.Position, err = strconv.ParseInt(text, 10, 64); err != nil {
			return fmt.Errorf("the position %.40q is not an integer", text)
		}
	}
	if text := values[packedHeaders]; text != "" {
		var packed map[string]string
		if json.Unmarshal([]byte(text), &packed) != nil {
			return errors.New("the headers attribute is not a JSON object of strings")
		}
		for name, value := range packed {
			keepHeader(m, name, value)
		}
	}
	return readTime(m, values[occurredAt])
}

// readForeign reads another producer's message, which belongs to no stream.
func readForeign(m *outbox.Message, values *[attributeCount]string, watermillID, brokerTopic string) error {
	m.ID, m.Topic = cmp.Or(values[id], watermillID), brokerTopic
	if values[id] != "" && values[source] != "" {
		// A CloudEvents id is unique only within its source.
		if m.ID = values[source] + "#" + values[id]; len(m.ID) > outbox.MaxNameBytes {
			m.ID = fmt.Sprintf("%x", sha256.Sum256([]byte(m.ID)))
		}
	}
	// Watermill's CQRS marshalers put the event's name in "name".
	m.Type = cmp.Or(values[eventType], m.Headers["name"], brokerTopic)
	for i, value := range values {
		if value != "" {
			keepHeader(m, Kafka.names[i], value)
		}
	}
	return readTime(m, values[occurredAt])
}

func readTime(m *outbox.Message, text string) error {
	if text == "" {
		return nil
	}
	t, err := time.Parse(time.RFC3339Nano, text)
	if err != nil {
		return fmt.Errorf("the time %.40q is not in RFC 3339 form", text)
	}
	m.OccurredAt = t.UTC().Truncate(time.Microsecond)
	return nil
}

// keepHeader percent-encodes binary headers, which could not be held otherwise.
func keepHeader(m *outbox.Message, name, value string) {
	if m.Headers == nil {
		m.Headers = map[string]string{}
	}
	if !utf8.ValidString(name) {
		name = url.PathEscape(name)
	}
	if !utf8.ValidString(value) {
		value = url.PathEscape(value)
	}
	m.Headers[name] = value
}

// attributeOf returns the binding whose prefix the header has, if any, and the
// attribute that it names, or -1.
func attributeOf(header string) (*Binding, int) {
	for _, b := range bindings {
		if hasPrefixFold(header, b.prefix) {
			return b, slices.Index(attributeNames[:], strings.ToLower(header[len(b.prefix):]))
		}
	}
	return nil, -1
}

func (b *Binding) unescape(value string) string {
	if b.text {
		// Some producers do not escape, so a stray "%" stands for itself.
		if plain, err := url.PathUnescape(value); err == nil {
			return plain
		}
	}
	return value
}
