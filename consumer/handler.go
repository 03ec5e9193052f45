package consumer

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/postrider/postrider/internal/bind"
	"github.com/postrider/postrider/internal/rows"
	"github.com/postrider/postrider/outbox"
)

// A Handler says what a consumer does with one event type. A type may have
// several. The typed ones take the type's name from E's EventType method.
//
// A handler that returns an error, panics or times out is tried again with
// backoff, and in the end its message is a dead letter. It can return
// [outbox.Permanent] to skip the retries, or [outbox.Unavailable] for retries
// without limit.
type Handler struct {
	eventType string
	goType    reflect.Type
	binder    *bind.Binder
	err       error

	// Exactly one of these groups is set. An event is a pointer to goType.
	ignores []string

	table *rows.Table
	keyOf func(m *outbox.Message, event any) (row any)
	fold  func(row any, m *outbox.Message, event any) error
	// retracts is set if the event is a row of that table, which is being erased.
	retracts *rows.Table

	inTx    func(ctx context.Context, tx *Tx, m *outbox.Message, event any) error
	erasure bool

	effect func(ctx context.Context, key string, m *outbox.Message, event any) error
}

// ErrDeleteRow is what a projection returns to delete its row.
var ErrDeleteRow = errors.New("delete the row")

// Project folds events into their stream's row of a [StreamTable]. A new row is
// zero but for its key. fold must depend on its arguments alone, since a rebuild
// has to arrive at the same row.
func (t *Table[Row]) Project[E outbox.Event](fold func(row *Row, m outbox.Message, event E) error) Handler {
	h := t.projection(fold)
	if h.table.IsShared() {
		h.err = errors.Join(h.err, fmt.Errorf("table %s is shared, so it needs ProjectShared", h.table.Name))
	}
	return h
}

// ProjectShared folds events into a row of a [SharedTable], which key names by
// returning a Row with its key fields set. Streams reach a shared row in no
// particular order, so the result must not depend on it: count, sum, take the greatest.
func (t *Table[Row]) ProjectShared[E outbox.Event](key func(m outbox.Message, event E) Row,
	fold func(row *Row, m outbox.Message, event E) error) Handler {
	h := t.projection(fold)
	h.keyOf = func(m *outbox.Message, event any) any { return new(key(*m, *event.(*E))) }
	if !h.table.IsShared() {
		h.err = errors.Join(h.err, fmt.Errorf("table %s has a row for each stream, so it needs Project", h.table.Name))
	}
	return h
}

// Retract takes an erased stream back out of a row of a [SharedTable]. The stream's
// events are gone by then, so key and fold get its last row in from, if it had one.
// Without it a total goes on counting the stream, which a rebuild no longer can,
// and [Consumer.Reconcile] reports the difference.
func (t *Table[Row]) Retract[Own any](from *Table[Own], key func(erased Own) Row, fold func(row *Row, erased Own) error) Handler {
	h := Handler{table: t.table, retracts: from.table, err: t.table.Err,
		keyOf: func(_ *outbox.Message, erased any) any { return new(key(*erased.(*Own))) },
		fold:  func(row any, _ *outbox.Message, erased any) error { return fold(row.(*Row), *erased.(*Own)) }}
	if h.retracts.IsShared() || !h.table.IsShared() {
		h.err = errors.New("a Retract goes from a StreamTable to a SharedTable")
	}
	return h
}

func (t *Table[Row]) projection[E outbox.Event](fold func(*Row, outbox.Message, E) error) Handler {
	h := typed[E]()
	h.table, h.err = t.table, errors.Join(h.err, t.table.Err)
	h.fold = func(row any, m *outbox.Message, event any) error { return fold(row.(*Row), *m, *event.(*E)) }
	return h
}

// Handle runs handle in the transaction that records the message, so what it
// writes there happens exactly once. It may be called again after a rollback.
func Handle[E outbox.Event](handle func(ctx context.Context, tx *Tx, m outbox.Message, event E) error) Handler {
	h := typed[E]()
	h.inTx = func(ctx context.Context, tx *Tx, m *outbox.Message, event any) error {
		return handle(ctx, tx, *m, *event.(*E))
	}
	return h
}

// HandleRaw is [Handle] for a handler that reads the payload itself.
func HandleRaw(eventType string, handle func(ctx context.Context, tx *Tx, m outbox.Message) error) Handler {
	return Handler{eventType: eventType, inTx: func(ctx context.Context, tx *Tx, m *outbox.Message, _ any) error {
		return handle(ctx, tx, *m)
	}}
}

// HandleErasure runs handle, like [Handle], for each tombstone, so that it can
// delete what transactional handlers kept of the stream. A StreamTable needs none.
// One of [outbox.TombstoneType] with no stream stands for all of its tenant's
// earlier messages with no stream.
func HandleErasure(handle func(ctx context.Context, tx *Tx, m outbox.Message) error) Handler {
	h := HandleRaw("", handle)
	h.erasure = true
	return h
}

// Effect runs effect outside any transaction, at least once, and in order within
// a stream. key is the same on every try of one message by one consumer: pass it
// to the outside system as an idempotency key. A consumer with effects has no
// other kind of handler, and runs them only in Run and Drain.
func Effect[E outbox.Event](effect func(ctx context.Context, key string, m outbox.Message, event E) error) Handler {
	h := typed[E]()
	h.effect = func(ctx context.Context, key string, m *outbox.Message, event any) error {
		return effect(ctx, key, *m, *event.(*E))
	}
	return h
}

// Ignore declares event types that only advance their stream's version.
func Ignore(eventTypes ...string) Handler {
	return Handler{ignores: append([]string{}, eventTypes...)}
}

func typed[E outbox.Event]() Handler {
	h := Handler{goType: reflect.TypeFor[E]()}
	if kind := h.goType.Kind(); kind == reflect.Pointer || kind == reflect.Interface {
		h.err = fmt.Errorf("a handler takes its event by value, and %s is not a value type", h.goType)
		return h
	}
	var zero E
	h.eventType = zero.EventType()
	h.binder, h.err = bind.For(h.goType)
	return h
}

// EventType returns the name of the type handled, or "" for [Ignore], [Table.Retract] and [HandleErasure].
func (h Handler) EventType() string { return h.eventType }

// GoType returns the type that payloads are bound to, or nil if there is none.
func (h Handler) GoType() reflect.Type { return h.goType }

// IsEffect reports whether the handler is an [Effect].
func (h Handler) IsEffect() bool { return h.effect != nil }

// Ignores returns the event types that an [Ignore] names.
func (h Handler) Ignores() []string { return slices.Clone(h.ignores) }

// Table returns the name of a projection's table, or "".
func (h Handler) Table() string {
	if h.table == nil {
		return ""
	}
	return h.table.Name
}
