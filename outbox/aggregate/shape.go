package aggregate

import (
	"crypto/sha256"
	"encoding"
	"encoding/json/v2"
	"fmt"
	"io"
	"reflect"
	"slices"
)

// shapeOf returns a digest of a state's fields, by which a snapshot of another
// shape is told from one with zero values. It refuses a type that would lose
// some of its state in JSON.
func shapeOf(t reflect.Type) (string, error) {
	digest := sha256.New()
	if err := describe(digest, t, nil); err != nil {
		return "", fmt.Errorf("a snapshot cannot keep %s: %w; change that, give the type MarshalJSON and UnmarshalJSON, or set NoSnapshots", t, err)
	}
	return fmt.Sprintf("%.8x", digest.Sum(nil)), nil
}

func encodesItself(t reflect.Type) bool {
	return (has[json.Marshaler](t) || has[json.MarshalerTo](t)) && (has[json.Unmarshaler](t) || has[json.UnmarshalerFrom](t)) ||
		(has[encoding.TextMarshaler](t) || has[encoding.TextAppender](t)) && has[encoding.TextUnmarshaler](t)
}

func has[Methods any](t reflect.Type) bool {
	return reflect.PointerTo(t).Implements(reflect.TypeFor[Methods]())
}

func describe(w io.Writer, t reflect.Type, within []reflect.Type) error {
	if depth := slices.Index(within, t); depth >= 0 {
		fmt.Fprintf(w, "^%d;", depth)
		return nil
	}
	// A method that comes from an embedded field would encode that field alone.
	if encodesItself(t) && (t.Kind() != reflect.Struct || t.NumField() == 1 || !embedsEncoder(t)) {
		fmt.Fprintf(w, "%s;", t.Name())
		return nil
	}
	fmt.Fprintf(w, "%s(", t.Kind())
	defer fmt.Fprint(w, ")")
	within = append(within, t)
	switch t.Kind() {
	case reflect.Interface, reflect.Func, reflect.Chan, reflect.Complex64, reflect.Complex128, reflect.UnsafePointer:
		return fmt.Errorf("JSON does not restore a %s", t)
	case reflect.Map:
		if err := describe(w, t.Key(), within); err != nil {
			return err
		}
		fallthrough
	case reflect.Pointer, reflect.Slice, reflect.Array:
		return describe(w, t.Elem(), within)
	case reflect.Struct:
		for field := range t.Fields() {
			tag := field.Tag.Get("json")
			promoted := field.Anonymous && field.Type.Kind() == reflect.Struct
			if tag == "-" || !field.IsExported() && !promoted || field.Anonymous && encodesItself(field.Type) {
				return fmt.Errorf("JSON leaves out the field %s of %s, or those beside it", field.Name, t)
			}
			fmt.Fprintf(w, "%s %q ", field.Name, tag)
			if err := describe(w, field.Type, within); err != nil {
				return err
			}
		}
	}
	return nil
}

func embedsEncoder(t reflect.Type) bool {
	return slices.ContainsFunc(slices.Collect(t.Fields()), func(f reflect.StructField) bool { return f.Anonymous && encodesItself(f.Type) })
}
