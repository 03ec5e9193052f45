package contracttest

import (
	"cmp"
	"encoding/json/v2"
	"errors"
	"fmt"
	"path/filepath"
	"reflect"
	"slices"
	"testing"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/bind"
	"github.com/postrider/postrider/outbox"
)

// Requirements are what one consumer needs from one producer.
type Requirements struct {
	// Consumer names the consumer in failures and in its file.
	Consumer string
	// Handlers are the consumer's own, for this producer's events.
	Handlers []consumer.Handler
	// Topics are those that it subscribes to. None means all.
	Topics []string
	// Ungated is the consumer's setting of that name. It then may miss events
	// of the streams that it reads.
	Ungated bool
	// Retired lists event types that are no longer appended, and that are handled
	// only because logs still hold them.
	Retired []string
}

// Bind is [Requirements.Bind] for a consumer of every topic.
func Bind(t testing.TB, messages []outbox.Message, handlers ...consumer.Handler) {
	t.Helper()
	Requirements{Handlers: handlers}.Bind(t, messages)
}

// Bind puts each message through the wire encoding and the binding of its
// handlers, which it does not call. It also fails the test for an event that is
// neither handled nor ignored, and for a handler that has no event.
func (r Requirements) Bind(t testing.TB, messages []outbox.Message) {
	t.Helper()
	if faults := r.derive(t).check(messages); len(faults) > 0 {
		t.Errorf("contracttest: the events do not fit %s:%s", cmp.Or(r.Consumer, "the consumer"), bullets(faults))
	}
}

// Record fails the test unless the file at path says what the handlers' types
// require. Give the producer a copy of it, for [Satisfy].
func (r Requirements) Record(t testing.TB, path string) {
	t.Helper()
	if r.Consumer == "" {
		t.Fatalf("contracttest: Requirements.Consumer is empty, and %s must say whose needs it holds", path)
	}
	fresh := r.derive(t)
	record(t, path, func(file *requirementFile) []string {
		changes := file.summary().changesTo(fresh.summary())
		*file = *fresh
		return changes
	})
}

// Satisfy is [Requirements.Bind] for the producer's repository: it checks the
// messages against every file from [Requirements.Record] that matches pattern,
// such as "testdata/consumers/*.json".
func Satisfy(t testing.TB, pattern string, messages []outbox.Message) {
	t.Helper()
	paths, err := filepath.Glob(pattern)
	if len(paths) == 0 {
		t.Fatalf("contracttest: %s: %v", pattern, cmp.Or(err, errors.New("no file matches")))
	}
	for _, path := range paths {
		var file requirementFile
		if err := readFile(path, &file); err != nil {
			t.Errorf("contracttest: %v", err)
		} else if err := file.prepare(); err != nil {
			t.Errorf("contracttest: %s: %v", path, err)
		} else if faults := file.check(messages); len(faults) > 0 {
			t.Errorf("contracttest: the events would break %s (%s):%s", file.Consumer, path, bullets(faults))
		}
	}
}

type requirementFile struct {
	Consumer string         `json:"consumer"`
	Topics   []string       `json:"topics,omitempty"`
	Ungated  bool           `json:"ungated,omitzero"`
	Effects  bool           `json:"effects,omitzero"` // such a consumer passes over baselines
	Ignores  []string       `json:"ignores,omitempty"`
	Handles  []*requirement `json:"handles"`
}

// A requirement has neither JSON nor Protobuf if its handler decodes by itself.
type requirement struct {
	Type     string      `json:"type"`
	Retired  bool        `json:"retired,omitzero"`
	JSON     *bind.Shape `json:"json,omitempty"`
	Protobuf bind.Schema `json:"protobuf,omitempty"`

	// These are known only in the consumer's own repository.
	goType reflect.Type
	binder *bind.Binder
}

func (r Requirements) derive(t testing.TB) *requirementFile {
	t.Helper()
	file := &requirementFile{Consumer: r.Consumer, Topics: slices.Sorted(slices.Values(r.Topics)), Ungated: r.Ungated}
	for _, handler := range r.Handlers {
		file.Effects = file.Effects || handler.IsEffect()
		if handler.EventType() == "" { // it ignores types, or handles erasure
			file.Ignores = append(file.Ignores, handler.Ignores()...)
			continue
		}
		need := &requirement{Type: handler.EventType(), Retired: slices.Contains(r.Retired, handler.EventType()), goType: handler.GoType()}
		if err := need.describe(); err != nil {
			t.Fatalf("contracttest: the handler of %q: %v", need.Type, err)
		}
		if !slices.ContainsFunc(file.Handles, func(h *requirement) bool { return h.Type == need.Type && h.goType == need.goType }) {
			file.Handles = append(file.Handles, need)
		}
	}
	slices.Sort(file.Ignores)
	slices.SortStableFunc(file.Handles, func(a, b *requirement) int { return cmp.Compare(a.Type, b.Type) })
	if err := file.prepare(); err != nil {
		t.Fatalf("contracttest: %v", err)
	}
	return file
}

func (r *requirement) describe() (err error) {
	if r.goType == nil {
		return nil
	}
	if r.binder, err = bind.For(r.goType); err != nil {
		return err
	}
	r.JSON = r.binder.Shape()
	if event, ok := reflect.New(r.goType).Interface().(outbox.Marshaler); ok && r.JSON == nil && bind.Protobuf != nil {
		contentType, _, _ := event.MarshalEvent() // it is named even if an empty message is not valid
		r.Protobuf = bind.Protobuf.Describe(contentType)
	}
	return nil
}

// prepare validates what was read from a file.
func (file *requirementFile) prepare() error {
	if len(file.Handles)+len(file.Ignores) == 0 {
		return errors.New("the consumer handles and ignores nothing")
	}
	for i, need := range file.Handles {
		if need == nil || need.Type == "" {
			return fmt.Errorf("handler %d has no event type", i+1)
		}
		if need.JSON != nil && need.binder == nil {
			if err := need.JSON.Prepare(); err != nil {
				return fmt.Errorf("event %q: %w", need.Type, err)
			}
		}
	}
	return nil
}

// summary has a part for each field and setting, so that changes can be told.
func (file *requirementFile) summary() format {
	f := format{}
	add := func(part string, value any) {
		text, _ := json.Marshal(value) // plain data always encodes
		f.add(part, string(text))
	}
	add("the consumer", requirementFile{Consumer: file.Consumer, Topics: file.Topics, Ungated: file.Ungated, Effects: file.Effects})
	for _, eventType := range file.Ignores {
		f.add(fmt.Sprintf("event %q", eventType), "ignored")
	}
	for _, need := range slices.DeleteFunc(slices.Clone(file.Handles), func(r *requirement) bool { return r == nil }) {
		rest := *need
		if need.JSON != nil {
			rest.JSON = new(*need.JSON)
			rest.JSON.Fields = nil
			for _, field := range need.JSON.Fields {
				add(fmt.Sprintf("field %q of %q", cmp.Or(field, &bind.Shape{}).Name, need.Type), field)
			}
		}
		add(fmt.Sprintf("event %q", need.Type), rest)
	}
	return f
}
