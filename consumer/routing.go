package consumer

import (
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"

	"github.com/postrider/postrider/internal/rows"
	"github.com/postrider/postrider/outbox"
)

// routing is a consumer's handlers, checked and indexed.
type routing struct {
	// byType has an empty entry for an ignored type.
	byType               map[string][]*Handler
	erasure, retractions []*Handler
	known                []string
	// tables are in the order of first use, in which they are also saved.
	tables []*rows.Table
	// opening has the event types with which a stream of each type may begin.
	opening map[string][]string

	transactional, effects bool
}

func newRouting(handlers []Handler) (*routing, error) {
	r := &routing{byType: map[string][]*Handler{}, opening: map[string][]string{}}
	if len(handlers) == 0 {
		return nil, errors.New("it has no Handlers")
	}
	var ignored []string
	for i, h := range handlers {
		switch {
		case h.err != nil:
			return nil, fmt.Errorf("handler %d: %w", i+1, h.err)
		case h.ignores != nil:
			ignored = append(ignored, h.ignores...)
		case h.erasure:
			r.erasure = append(r.erasure, &h)
		case h.retracts != nil:
			r.retractions = append(r.retractions, &h)
		case h.eventType == "":
			return nil, fmt.Errorf("handler %d names no event type", i+1)
		case h.effect != nil && r.byType[h.eventType] != nil:
			return nil, fmt.Errorf("%s has two effects, and a failure of one would repeat the other; give each a consumer", h.eventType)
		default:
			r.byType[h.eventType] = append(r.byType[h.eventType], &h)
		}
		r.transactional, r.effects = r.transactional || h.inTx != nil, r.effects || h.effect != nil
		if err := r.addTable(h.table); err != nil {
			return nil, err
		}
	}
	for _, eventType := range ignored {
		if r.byType[eventType] != nil {
			return nil, fmt.Errorf("%s is both handled and ignored", eventType)
		}
		r.byType[eventType] = nil
	}
	if r.effects && (r.transactional || len(r.tables) > 0) {
		return nil, errors.New("it mixes effects with other handlers; give the effects a consumer of their own")
	}
	for _, h := range r.retractions {
		if !slices.Contains(r.tables, h.retracts) {
			return nil, fmt.Errorf("it retracts from table %s, which none of its projections writes", h.retracts.Name)
		}
	}
	for _, t := range r.tables {
		for _, eventType := range t.Opening {
			if r.byType[eventType] == nil {
				return nil, fmt.Errorf("table %s opens with %s, which has no handler", t.Name, eventType)
			}
			r.opening[t.StreamType] = append(r.opening[t.StreamType], eventType)
		}
	}
	r.known = slices.Sorted(maps.Keys(r.byType))
	return r, nil
}

func (r *routing) addTable(t *rows.Table) error {
	if t == nil || slices.Contains(r.tables, t) {
		return nil
	}
	if slices.ContainsFunc(r.tables, func(other *rows.Table) bool { return other.Name == t.Name }) {
		return fmt.Errorf("table %s is declared twice; declare it once and use that value", t.Name)
	}
	r.tables = append(r.tables, t)
	return nil
}

// canOpen reports whether a stream may begin with m.
func (r *routing) canOpen(m *outbox.Message) bool {
	types := r.opening[m.Stream.Type]
	return types == nil || m.Erased || slices.Contains(types, m.Type)
}

// A call is one handler with what it needs for one message.
type call struct {
	*Handler
	event any
	key   rows.Key
}

// bind decodes m for each of its handlers, and finds the rows that they fold into.
func (r *routing) bind(m *outbox.Message) (calls []call, err error) {
	handlers := r.byType[m.Type]
	if m.Erased {
		handlers = r.erasure
	}
	calls = make([]call, len(handlers))
	return calls, recovered(func() error {
		for i, h := range handlers {
			c := &calls[i]
			c.Handler = h
			if i > 0 && calls[i-1].goType == h.goType {
				c.event = calls[i-1].event
			} else if h.goType != nil {
				c.event = reflect.New(h.goType).Interface()
				if err := h.binder.Bind(m.ContentType, m.Payload, c.event); err != nil {
					return outbox.Permanent(err)
				}
			}
			if err := c.findRow(m); err != nil {
				return err
			}
		}
		return nil
	})
}

// findRow sets the key of the row that a projection folds into.
func (c *call) findRow(m *outbox.Message) (err error) {
	if c.keyOf != nil {
		c.key, err = c.table.SharedKey(c.keyOf(m, c.event))
	} else if c.table != nil {
		c.key, err = c.table.StreamKey(&m.Stream)
	}
	if err != nil {
		return outbox.Permanent(err)
	}
	return nil
}
