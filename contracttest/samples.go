package contracttest

import (
	"cmp"
	"encoding/json"
	"encoding/json/jsontext"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/postrider/postrider/internal/bind"
	"github.com/postrider/postrider/outbox"
)

type sampleFile struct {
	Samples []*sample `json:"samples"`
}

// A sample is the first message that was seen in a format.
type sample struct {
	Type string `json:"type"`
	// Old marks a format that is no longer appended, but that logs still hold.
	Old         bool   `json:"old,omitzero"`
	Topic       string `json:"topic"`
	ContentType string `json:"content_type"`
	ID          string `json:"id"`
	outbox.Stream
	Version       int64             `json:"version"`
	OccurredAt    time.Time         `json:"occurred_at"`
	Key           string            `json:"key,omitempty"`
	Headers       map[string]string `json:"headers,omitempty"`
	Baseline      bool              `json:"baseline,omitzero"`
	Erased        bool              `json:"erased,omitzero"`
	Payload       jsontext.Value    `json:"payload,omitzero"`
	PayloadBase64 []byte            `json:"payload_base64,omitzero"`
	Protobuf      bind.Schema       `json:"protobuf,omitempty"`
}

// schemaHeader carries a sample's recorded schema, which no longer need be
// that of any linked message.
const schemaHeader = "contracttest-protobuf"

func schemaOf(m outbox.Message) (schema bind.Schema) {
	if json.Unmarshal([]byte(m.Headers[schemaHeader]), &schema) != nil && bind.Protobuf != nil {
		return bind.Protobuf.Describe(m.ContentType)
	}
	return schema
}

func newSample(m outbox.Message) *sample {
	s := &sample{Type: m.Type, Topic: m.Topic, ContentType: m.ContentType, ID: m.ID, Stream: m.Stream, Version: m.Version,
		OccurredAt: m.OccurredAt, Key: m.Key, Headers: m.Headers, Baseline: m.Baseline, Erased: m.Erased, Protobuf: schemaOf(m)}
	if bind.IsJSON(m.ContentType) && jsontext.Value(m.Payload).IsValid() {
		s.Payload = m.Payload
	} else {
		s.PayloadBase64 = m.Payload
	}
	return s
}

func (s *sample) message() outbox.Message {
	m := outbox.Message{Type: s.Type, Topic: s.Topic, ContentType: s.ContentType, ID: s.ID, Stream: s.Stream, Version: s.Version,
		OccurredAt: s.OccurredAt.UTC(), Key: s.Key, Headers: s.Headers, Baseline: s.Baseline, Erased: s.Erased, Payload: s.PayloadBase64, Imported: s.Old}
	if s.Payload != nil && s.Payload.Compact() == nil {
		m.Payload = s.Payload
	}
	if len(s.Protobuf) > 0 {
		schema, _ := json.Marshal(s.Protobuf) // plain data always encodes
		m.Headers = map[string]string{schemaHeader: string(schema)}
		maps.Copy(m.Headers, s.Headers)
	}
	return m
}

func (s *sample) format() format {
	f := format{}
	f.add("the topic", strconv.Quote(s.Topic))
	f.add("the stream type", strconv.Quote(s.Stream.Type))
	f.add("the content type", strconv.Quote(s.ContentType))
	if s.Baseline {
		f.add("the baseline mark", "set")
	}
	if s.Erased {
		f.add("the erased mark", "set")
	}
	if s.Key != "" {
		f.add("the partition key", "set")
	}
	for name := range s.Headers {
		f.add(fmt.Sprintf("header %q", name), "set")
	}
	f.addJSON(s.Payload)
	f.addSchema(s.Protobuf)
	return f
}

// RecordSamples fails the test unless the file at path has a sample of every
// format among the messages, and no current sample of any other. A format is an
// event's type, topic, field names and forms of value, so new ids and times
// change nothing. An update adds samples and marks others as old; it removes none.
func RecordSamples(t testing.TB, path string, messages []outbox.Message) {
	t.Helper()
	if len(messages) == 0 {
		t.Fatalf("contracttest: there are no messages to record in %s", path)
	}
	record(t, path, func(file *sampleFile) []string {
		if err := file.validate(); err != nil {
			t.Fatalf("contracttest: %s: %v", path, err)
		}
		return file.update(messages)
	})
}

// Samples returns the messages in a file from [RecordSamples], for [Bind]. Old
// samples are among them, with Imported set.
func Samples(t testing.TB, path string) []outbox.Message {
	t.Helper()
	var file sampleFile
	if err := readFile(path, &file); err != nil {
		t.Fatalf("contracttest: %v", err)
	}
	if err := file.validate(); err != nil {
		t.Fatalf("contracttest: %s: %v", path, err)
	}
	if len(file.Samples) == 0 {
		t.Fatalf("contracttest: %s has no samples", path)
	}
	messages := make([]outbox.Message, len(file.Samples))
	for i, s := range file.Samples {
		messages[i] = s.message()
	}
	return messages
}

func (file *sampleFile) validate() error {
	for i, s := range file.Samples {
		if s == nil {
			return fmt.Errorf("sample %d is null", i+1)
		}
		if err := new(s.message()).Validate(); err != nil {
			return fmt.Errorf("sample %d: %w", i+1, err)
		}
	}
	return nil
}

func (file *sampleFile) update(messages []outbox.Message) (changes []string) {
	key := func(s *sample) string { return fmt.Sprintf("%q %q", s.Type, s.format()) }
	known, seen := map[string]*sample{}, map[string]bool{}
	for _, s := range file.Samples {
		known[key(s)] = s
	}
	var added, retired []*sample
	for _, m := range messages {
		fresh := newSample(m)
		k := key(fresh)
		if s := known[k]; s == nil {
			known[k], file.Samples, added = fresh, append(file.Samples, fresh), append(added, fresh)
		} else if s.Old {
			s.Old, added = false, append(added, s)
		}
		seen[k] = true
	}
	for _, s := range file.Samples {
		if !s.Old && !seen[key(s)] {
			s.Old, retired = true, append(retired, s)
		}
	}
	slices.SortStableFunc(file.Samples, func(a, b *sample) int { return cmp.Compare(a.Type, b.Type) })

	// A format that came and one that went are usually one change, which is told once.
	for _, s := range added {
		if before, differences := nearest(s, retired); before != nil {
			for _, difference := range differences {
				changes = append(changes, fmt.Sprintf("event %q: %s", s.Type, difference))
			}
			retired = slices.DeleteFunc(retired, func(r *sample) bool { return r == before })
		} else if other, differences := nearest(s, file.Samples); other != nil {
			changes = append(changes, fmt.Sprintf("event %q has a further format, in which %s", s.Type, differences[0]))
		} else {
			changes = append(changes, fmt.Sprintf("event %q is new", s.Type))
		}
	}
	for _, s := range retired {
		current := slices.DeleteFunc(slices.Clone(file.Samples), func(c *sample) bool { return c.Old })
		if other, differences := nearest(s, current); other != nil {
			changes = append(changes, fmt.Sprintf("event %q is no longer appended in the format in which %s", s.Type, differences[0]))
		} else {
			changes = append(changes, fmt.Sprintf("event %q is no longer appended: it was dropped or renamed", s.Type))
		}
	}
	return changes
}

// nearest returns the other sample of s's type that differs least from it, and
// the changes that lead from that one to s.
func nearest(s *sample, among []*sample) (best *sample, changes []string) {
	for _, other := range among {
		if other.Type != s.Type {
			continue
		}
		if c := other.format().changesTo(s.format()); len(c) > 0 && (best == nil || len(c) < len(changes)) {
			best, changes = other, c
		}
	}
	return best, changes
}
