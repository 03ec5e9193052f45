package contracttest

import (
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/postrider/postrider/internal/bind"
	"github.com/postrider/postrider/outbox"
)

// check lists the ways in which the messages fail a consumer. It serves both
// repositories. A fault that many messages share is listed for the first.
func (file *requirementFile) check(messages []outbox.Message) (faults []string) {
	reported := map[[2]string]bool{}
	report := func(m outbox.Message, kind, detail string) {
		if key := [2]string{m.Type, kind}; !reported[key] {
			reported[key] = true
			faults = append(faults, label(m)+": "+detail)
		}
	}
	subscribed := func(m outbox.Message) bool { return len(file.Topics) == 0 || slices.Contains(file.Topics, m.Topic) }
	gated := map[string]bool{} // stream types of which every version must arrive
	for _, m := range messages {
		if subscribed(m) && m.HasStream() && !file.Ungated {
			gated[m.Stream.Type] = true
		}
	}

	appended := map[string]bool{}
	for _, m := range messages {
		appended[m.Type] = appended[m.Type] || !m.Imported
		needs := slices.DeleteFunc(slices.Clone(file.Handles), func(r *requirement) bool { return r.Type != m.Type })
		arrived := overWire(m)
		switch {
		case !subscribed(m) && len(needs) == 0 && !gated[m.Stream.Type]:
			continue
		case !subscribed(m) && !m.Imported: // history is fetched by stream, whatever its topic was
			report(m, "topic", fmt.Sprintf("expected a topic among %q, got %q: the consumer would never receive it", file.Topics, m.Topic))
		case arrived.Defect != "":
			report(m, "envelope", "its envelope does not survive the wire: "+arrived.Defect)
		case file.Effects && m.Baseline:
			continue
		case len(needs) == 0 && !m.Erased && !slices.Contains(file.Ignores, m.Type):
			report(m, "type", "it is neither handled nor ignored, so the consumer would hold its stream")
		}
		for _, need := range needs {
			for _, fault := range need.check(arrived) {
				report(m, fault.Error(), fault.Detail())
			}
		}
	}
	for _, need := range file.Handles {
		if current, sampled := appended[need.Type]; !current && !need.Retired {
			cause := "was it dropped or renamed, or do the commands not raise it?"
			if sampled {
				cause = "it has only old samples; if that is expected, list it in Requirements.Retired"
			}
			faults = append(faults, fmt.Sprintf("there is a handler for %q, but no such event was appended: %s", need.Type, cause))
		}
	}
	return slices.Compact(faults)
}

func (r *requirement) check(m outbox.Message) (faults []*bind.Error) {
	switch {
	case m.Erased:
		return nil
	case r.JSON != nil:
		faults = r.JSON.Check(m.ContentType, m.Payload)
	case len(r.Protobuf) > 0:
		faults = r.checkProtobuf(m)
	}
	// Only the real binding can ask types that decode themselves.
	if len(faults) == 0 && r.binder != nil {
		if err := r.binder.Bind(m.ContentType, m.Payload, reflect.New(r.goType).Interface()); err != nil {
			fault, _ := errors.AsType[*bind.Error](err) // there is no other kind for a value of the right type
			return []*bind.Error{fault}
		}
	}
	return faults
}

func (r *requirement) checkProtobuf(m outbox.Message) []*bind.Error {
	sent := schemaOf(m)
	if len(sent) == 0 || bind.Protobuf == nil {
		return []*bind.Error{{Want: "a message from package outbox/protobuf", Got: fmt.Sprintf("the content type %q", m.ContentType)}}
	}
	faults := r.Protobuf.Compare(sent)
	if fault := bind.Protobuf.Check(r.Protobuf, m.Payload); fault != nil && len(faults) == 0 {
		return []*bind.Error{fault}
	}
	return faults
}
