package bind

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
)

// A Shape is what a type requires of a JSON value. It is a stored format:
// requirement files hold it. Call [Shape.Prepare] on one that was read from a file.
type Shape struct {
	// Name is set on the fields of an object.
	Name string `json:"name,omitempty"`
	// Type is a key of kinds.
	Type string `json:"type"`
	// Optional allows a field to be absent, null or its type's zero value.
	Optional bool `json:"optional,omitzero"`
	// Nullable allows null.
	Nullable bool `json:"nullable,omitzero"`
	// Quoted wants a number or a boolean inside a string.
	Quoted bool `json:"quoted,omitzero"`
	// ID refuses placeholder ids.
	ID bool `json:"id,omitzero"`
	// OneOf, if set, lists the values allowed.
	OneOf []string `json:"one_of,omitempty"`
	// Length, if set, is the exact length of an array.
	Length int `json:"length,omitzero"`
	// Up, in a recursive shape, counts the levels up to the shape that it repeats.
	Up int `json:"up,omitzero"`
	// Key describes the keys of a map.
	Key *Shape `json:"key,omitempty"`
	// Elem describes the values of an array or a map.
	Elem *Shape `json:"elem,omitempty"`
	// Fields are those of an object. It may have others too.
	Fields []*Shape `json:"fields,omitempty"`

	kind     kind
	index    []int // of the Go field
	byName   map[string]int
	ancestor *Shape
}

type class int

const (
	classString class = iota
	classBool
	classInt
	classUint
	classFloat
	classNumber // json.Number
	classBytes
	classTime
	classUUID
	classText   // an encoding.TextUnmarshaler
	classCustom // a json.Unmarshaler or UnmarshalerFrom
	classAny
	classArray
	classMap
	classObject
	classRecursive
)

type kind struct {
	class class
	// token is the JSON kind that the value must have, or 0 for any.
	token byte
	bits  int
	want  string
}

var kinds = func() map[string]kind {
	all := map[string]kind{
		"string":    {classString, '"', 0, "a string"},
		"bool":      {classBool, 't', 0, "a boolean"},
		"float32":   {classFloat, '0', 32, "a number (float32)"},
		"float64":   {classFloat, '0', 64, "a number (float64)"},
		"number":    {classNumber, '0', 0, "a number"},
		"bytes":     {classBytes, '"', 0, "bytes in base64"},
		"time":      {classTime, '"', 0, "a time in RFC 3339 form"},
		"uuid":      {classUUID, '"', 0, "a UUID"},
		"text":      {classText, '"', 0, "a string that the field's type accepts"},
		"custom":    {classCustom, 0, 0, "a value that the field's type accepts"},
		"any":       {classAny, 0, 0, "any value"},
		"array":     {classArray, '[', 0, "an array"},
		"map":       {classMap, '{', 0, "an object"},
		"object":    {classObject, '{', 0, "an object"},
		"recursive": {classRecursive, 0, 0, "a nested value"},
	}
	for _, bits := range []int{8, 16, 32, 64} {
		all[fmt.Sprint("int", bits)] = kind{classInt, '0', bits, fmt.Sprintf("an integer (int%d)", bits)}
		all[fmt.Sprint("uint", bits)] = kind{classUint, '0', bits, fmt.Sprintf("an integer (uint%d)", bits)}
	}
	return all
}()

// Prepare validates a shape and readies it for use.
func (s *Shape) Prepare() error { return s.prepare(nil) }

func (s *Shape) prepare(above []*Shape) error {
	if s == nil {
		return errors.New("a type is missing")
	}
	var known bool
	if s.kind, known = kinds[s.Type]; !known {
		return fmt.Errorf("unknown type %q", s.Type)
	}
	if (s.ID || s.OneOf != nil) && !s.isComparable() {
		return fmt.Errorf("id and oneof apply to strings and integers, not to %s", s.Type)
	}
	below := append(slices.Clip(above), s)
	switch s.kind.class {
	case classRecursive:
		if s.Up < 1 || s.Up > len(above) {
			return fmt.Errorf("up is %d, and must be from 1 to %d", s.Up, len(above))
		}
		s.ancestor = above[len(above)-s.Up]
	case classMap:
		if err := s.Key.prepare(nil); err != nil {
			return err
		}
		if s.Key.kind.token != '"' && !s.Key.isComparable() || s.Key.kind.class == classCustom {
			return fmt.Errorf("a map cannot have %s keys", s.Key.Type)
		}
		return s.Elem.prepare(below)
	case classArray:
		return s.Elem.prepare(below)
	case classObject:
		s.byName = make(map[string]int, len(s.Fields))
		for i, field := range s.Fields {
			if field == nil || field.Name == "" {
				return fmt.Errorf("field %d has no name", i+1)
			}
			if err := field.prepare(below); err != nil {
				return fmt.Errorf("field %q: %w", field.Name, err)
			}
			if _, taken := s.byName[field.Name]; taken {
				return fmt.Errorf("two fields are named %q", field.Name)
			}
			s.byName[field.Name] = i
		}
	}
	return nil
}

// isComparable reports whether values can be compared with ids and sets, as text.
func (s *Shape) isComparable() bool {
	return slices.Contains([]class{classString, classInt, classUint, classNumber, classUUID, classText, classCustom}, kinds[s.Type].class)
}

func (s *Shape) want() string {
	switch {
	case s.OneOf != nil:
		return "one of " + strings.Join(s.OneOf, ", ")
	case s.Quoted:
		return s.kind.want + " inside a string"
	}
	return s.kind.want
}

// Check returns every way in which a payload breaks the shape. The first is the
// one that Bind reports, except that only Bind can ask a field's own type.
func (s *Shape) Check(contentType string, payload []byte) []*Error {
	return s.read(contentType, payload, reflect.Value{}, true)
}
