// Package bind holds the one set of rules by which a payload becomes a
// consumer's type. A [Shape] says what the type requires. The same walk over it
// fills a value in production, and checks a producer's bytes where the Go type
// is not at hand, so the two cannot disagree.
package bind

import (
	"fmt"
	"reflect"
	"strings"

	"github.com/postrider/postrider/outbox"
)

// A Binder fills values of one type. It is safe for concurrent use.
type Binder struct {
	typ   reflect.Type
	shape *Shape // nil if the type decodes itself
}

// For returns the binder of t, or says which of its fields or tags is unusable.
func For(t reflect.Type) (*Binder, error) {
	if reflect.PointerTo(pointee(t)).Implements(reflect.TypeFor[outbox.Unmarshaler]()) {
		return &Binder{typ: t}, nil
	}
	shape, err := derive(pointee(t), nil)
	if err == nil {
		err = shape.Prepare()
	}
	if err != nil {
		return nil, fmt.Errorf("cannot bind %s: %w", t, err)
	}
	return &Binder{typ: t, shape: shape}, nil
}

// Shape returns what the type requires of JSON, or nil if it decodes itself.
func (b *Binder) Shape() *Shape { return b.shape }

// Bind overwrites *into, which must be of the binder's type, with the payload.
// A payload that does not fit gives an [*Error], whose text is safe to log.
func (b *Binder) Bind(contentType string, payload []byte, into any) error {
	v := reflect.ValueOf(into)
	if v.Kind() != reflect.Pointer || v.IsNil() || v.Type().Elem() != b.typ {
		return fmt.Errorf("cannot bind %s into %T", b.typ, into)
	}
	v = v.Elem()
	v.SetZero()
	v = allocate(v)
	if b.shape != nil {
		return b.shape.read(contentType, payload, v, false).first()
	}
	switch err := v.Addr().Interface().(outbox.Unmarshaler).UnmarshalEvent(contentType, payload); err.(type) { //nolint:errorlint // a wrapper's text may quote the payload
	case nil, *Error:
		return err
	default:
		return &Error{Want: "what " + b.typ.String() + " can decode", Got: "something that it refuses", Cause: err}
	}
}

// IsJSON reports whether a content type is JSON. An empty one is.
func IsJSON(contentType string) bool {
	if contentType == outbox.ContentTypeJSON {
		return true
	}
	media, _, _ := strings.Cut(contentType, ";")
	media = strings.ToLower(strings.TrimSpace(media))
	return media == "" || strings.HasSuffix(media, "/json") || strings.HasSuffix(media, "+json")
}

func pointee(t reflect.Type) reflect.Type {
	for t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	return t
}

// allocate follows pointers, and makes those that are nil.
func allocate(v reflect.Value) reflect.Value {
	for v.Kind() == reflect.Pointer {
		if v.IsNil() {
			v.Set(reflect.New(v.Type().Elem()))
		}
		v = v.Elem()
	}
	return v
}
