package bind

import (
	"bytes"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"io"
	"reflect"
	"slices"
	"strings"
	"sync"
)

const (
	// maxDepth bounds the nesting that a walk follows.
	maxDepth = 200
	// maxFaults ends a check of, say, a long array whose every element is wrong.
	maxFaults = 20
)

// A walker reads one payload, once. Each step takes the value to fill, which is
// the zero reflect.Value when the walk only checks.
type walker struct {
	decoder jsontext.Decoder
	input   bytes.Buffer // the decoder reads this type in place
	faults  faults
	limit   int
	syntax  error
}

var walkers = sync.Pool{New: func() any { return new(walker) }}

func (s *Shape) read(contentType string, payload []byte, v reflect.Value, all bool) faults {
	if !IsJSON(contentType) {
		return faults{{Want: "JSON", Got: fmt.Sprintf("the content type %.80q", contentType)}}
	}
	w := walkers.Get().(*walker)
	defer walkers.Put(w)
	w.input, w.faults, w.syntax, w.limit = *bytes.NewBuffer(payload), nil, nil, 1
	if all {
		w.limit = maxFaults
	}
	// The walk finds the duplicates that matter, at less cost.
	w.decoder.Reset(&w.input, jsontext.AllowDuplicateNames(true))
	w.value(s, v)
	if !w.stopped() && len(bytes.Trim(payload[w.decoder.InputOffset():], " \t\r\n")) > 0 {
		w.syntax = errors.New("more follows the value")
	}
	switch {
	case errors.Is(w.syntax, io.EOF):
		return faults{{Want: "JSON", Got: "nothing"}}
	case w.syntax != nil:
		return append(w.faults, &Error{Want: "JSON", Got: fmt.Sprint("a syntax error after byte ", w.decoder.InputOffset()), Cause: w.syntax})
	}
	return w.faults
}

func (w *walker) stopped() bool { return w.syntax != nil || len(w.faults) >= w.limit }

func (w *walker) fail(want, got string, value []byte, cause error) {
	w.faults = append(w.faults, &Error{Want: want, Got: got, Value: fmt.Sprintf("%.80s", value), Cause: cause})
}

// next returns the next whole value, or nil after a syntax error.
func (w *walker) next() (raw jsontext.Value) {
	raw, w.syntax = w.decoder.ReadValue()
	return raw
}

// more reports whether an array or object goes on, and otherwise reads its end.
func (w *walker) more() bool {
	if w.stopped() {
		return false
	}
	if kind := w.decoder.PeekKind(); kind != '}' && kind != ']' {
		return true
	}
	_, w.syntax = w.decoder.ReadToken()
	return false
}

func (w *walker) value(s *Shape, v reflect.Value) {
	kind := w.decoder.PeekKind()
	if kind == 'n' && (s.Nullable || s.Optional) {
		w.next()
		return
	}
	v = allocate(v)
	switch s.kind.class {
	case classRecursive:
		w.value(s.ancestor, v)
	case classAny:
		w.dynamic(kind, v)
	case classObject, classArray, classMap:
		if byte(kind) != s.kind.token {
			w.scalar(s, w.next(), v) // reports the wrong kind
			return
		}
		if _, w.syntax = w.decoder.ReadToken(); w.decoder.StackDepth() > maxDepth {
			w.syntax = fmt.Errorf("it is nested more than %d deep", maxDepth)
		}
		switch s.kind.class {
		case classObject:
			w.object(s, v)
		case classArray:
			w.array(s, v)
		default:
			w.entries(s, v)
		}
	default:
		w.scalar(s, w.next(), v)
	}
}

func (w *walker) object(s *Shape, v reflect.Value) {
	seen := append(make([]bool, 0, 64), make([]bool, len(s.Fields))...)
	others := make([][]byte, 0, 8)
	for i := 0; w.more(); {
		raw := w.next()
		if raw == nil {
			return
		}
		name, known := unquote(raw), true
		if i >= len(s.Fields) || s.Fields[i].Name != string(name) { // fields usually come in order
			i, known = s.byName[string(name)]
		}
		if !known {
			others = append(others, bytes.Clone(name))
			w.next()
			continue
		}
		field, target, before := s.Fields[i], v, len(w.faults)
		if seen[i] {
			w.fail("the field once", "it twice", w.next(), nil)
		} else {
			for j := 0; j < len(field.index) && v.IsValid(); j++ {
				target = allocate(target).Field(field.index[j])
			}
			w.value(field, target)
		}
		w.faults[before:].under(field.Name)
		seen[i] = true
		i++
	}
	for i, field := range s.Fields {
		if !seen[i] && !w.stopped() {
			w.absent(field, others)
		}
	}
}

// absent judges a field that did not come. others are the names that no field took.
func (w *walker) absent(field *Shape, others [][]byte) {
	if i := slices.IndexFunc(others, func(name []byte) bool { return strings.EqualFold(string(name), field.Name) }); i >= 0 {
		w.fail("exactly that name", fmt.Sprintf("%q, which matches only by letter case", others[i]), nil, nil)
	} else if field.Optional {
		return
	} else if w.fail(field.want(), "nothing: the field is required and was not sent", nil, nil); len(others) > 0 {
		w.faults[len(w.faults)-1].Value = fmt.Sprintf("the fields that nothing reads are %.40q", others[:min(len(others), 10)])
	}
	w.faults[len(w.faults)-1].Path = field.Name
}

func (w *walker) array(s *Shape, v reflect.Value) {
	if v.Kind() == reflect.Slice {
		v.Set(reflect.MakeSlice(v.Type(), 0, 0))
	}
	n := 0
	for ; w.more(); n++ {
		if v.Kind() == reflect.Slice {
			v.Grow(1)
			v.SetLen(n + 1)
		}
		var elem reflect.Value
		if v.IsValid() && n < v.Len() {
			elem = v.Index(n)
		}
		before := len(w.faults)
		if w.value(s.Elem, elem); len(w.faults) > before {
			w.faults[before:].under(fmt.Sprintf("[%d]", n))
		}
	}
	if s.Length > 0 && n != s.Length && !w.stopped() {
		w.fail(fmt.Sprint("an array of ", s.Length), fmt.Sprint("one of ", n), nil, nil)
	}
}

func (w *walker) entries(s *Shape, v reflect.Value) {
	var key, elem reflect.Value
	if v.IsValid() {
		v.Set(reflect.MakeMap(v.Type()))
		key, elem = reflect.New(v.Type().Key()).Elem(), reflect.New(v.Type().Elem()).Elem()
	}
	for before := len(w.faults); w.more(); before = len(w.faults) {
		if v.IsValid() {
			key.SetZero()
			elem.SetZero()
		}
		if w.scalar(s.Key, w.next(), allocate(key)); !w.stopped() {
			w.value(s.Elem, elem)
		}
		if w.faults[before:].under("*"); v.IsValid() {
			v.SetMapIndex(key, elem)
		}
	}
}

// dynamics are what an untyped value becomes, as with encoding/json.
var dynamics = func() map[jsontext.Kind]*Binder {
	all := map[jsontext.Kind]*Binder{}
	for kind, sample := range map[jsontext.Kind]any{'"': "", '0': 0.0, 't': true, 'f': false, '[': []any{}, '{': map[string]any{}} {
		all[kind], _ = For(reflect.TypeOf(sample))
	}
	return all
}()

func (w *walker) dynamic(kind jsontext.Kind, v reflect.Value) {
	switch b := dynamics[kind]; {
	case b == nil:
		w.next() // null, or a syntax error
	case v.IsValid():
		typed := reflect.New(b.typ).Elem()
		w.value(b.shape, typed)
		v.Set(typed)
	default:
		w.value(b.shape, v)
	}
}
