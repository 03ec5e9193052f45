package bind

import (
	"cmp"
	"encoding"
	"encoding/json"
	jsonv2 "encoding/json/v2"
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"time"
	"uuid"
)

var wellKnown = map[reflect.Type]string{
	reflect.TypeFor[time.Time]():   "time",
	reflect.TypeFor[json.Number](): "number",
}

var idName = regexp.MustCompile(`(^|[_.-])(?i:ids?)$|[a-z0-9](Id|ID)s?$`)

// IsIDName is true of id, ticket_id, ticketId, TicketID and their plurals, but not of paid or VALID.
func IsIDName(name string) bool { return idName.MatchString(name) }

// derive describes t as encoding/json would see it. above lists the types that enclose it.
func derive(t reflect.Type, above []reflect.Type) (s *Shape, err error) {
	s = &Shape{Nullable: t.Kind() == reflect.Pointer}
	t = pointee(t)
	below := append(slices.Clip(above), t)
	// encoding/json writes a nil slice or map as null, which then means "empty".
	s.Nullable = s.Nullable || t.Kind() == reflect.Slice || t.Kind() == reflect.Map
	switch kind := t.Kind(); {
	case wellKnown[t] != "":
		s.Type = wellKnown[t]
	case t.Name() == "UUID" && t.ConvertibleTo(reflect.TypeFor[uuid.UUID]()) && isText(t): // from any library
		s.Type = "uuid"
	case reflect.PointerTo(t).Implements(reflect.TypeFor[json.Unmarshaler]()),
		reflect.PointerTo(t).Implements(reflect.TypeFor[jsonv2.UnmarshalerFrom]()):
		s.Type = "custom"
	case isText(t):
		s.Type = "text"
	case slices.Contains(above, t):
		s.Type, s.Up = "recursive", len(above)-slices.Index(above, t)
	case kind == reflect.String || kind == reflect.Bool || kind == reflect.Float32 || kind == reflect.Float64:
		s.Type = kind.String()
	case kind >= reflect.Int && kind <= reflect.Int64:
		s.Type = fmt.Sprint("int", t.Bits())
	case kind >= reflect.Uint && kind <= reflect.Uint64:
		s.Type = fmt.Sprint("uint", t.Bits())
	case kind == reflect.Interface && t.NumMethod() == 0:
		s.Type, s.Nullable = "any", true
	case kind == reflect.Slice && t.Elem().Kind() == reflect.Uint8 && !isText(t.Elem()):
		s.Type = "bytes"
	case kind == reflect.Slice || kind == reflect.Array && t.Len() > 0:
		if s.Type = "array"; kind == reflect.Array {
			s.Length = t.Len()
		}
		s.Elem, err = derive(t.Elem(), below)
	case kind == reflect.Map:
		if s.Key, err = derive(t.Key(), nil); err != nil {
			return nil, err
		}
		if s.Key.Type == "custom" && isText(t.Key()) {
			s.Key.Type = "text"
		}
		s.Type, s.Key.Quoted = "map", kinds[s.Key.Type].token == '0'
		s.Elem, err = derive(t.Elem(), below)
	case kind == reflect.Struct:
		s.Type = "object"
		s.Fields, err = deriveFields(t, below, nil)
		s.Fields = dropShadowed(s.Fields)
	default:
		err = fmt.Errorf("JSON has no form of %s", t)
	}
	return s, err
}

func isText(t reflect.Type) bool {
	return reflect.PointerTo(t).Implements(reflect.TypeFor[encoding.TextUnmarshaler]())
}

// deriveFields lists the fields of t, and of the structs that it embeds.
func deriveFields(t reflect.Type, above, embedders []reflect.Type) (fields []*Shape, err error) {
	for f := range t.Fields() {
		tag := strings.Split(f.Tag.Get("json"), ",")
		name, options := tag[0], tag[1:]
		embed := f.IsExported() && name == "" && slices.Contains(options, "embed")
		embedsStruct := (f.Anonymous || embed) && pointee(f.Type).Kind() == reflect.Struct
		var found []*Shape
		switch {
		case f.Tag.Get("json") == "-" || !f.IsExported() && !embedsStruct:
		case !f.IsExported() && (f.Type.Kind() == reflect.Pointer || name != ""):
			err = errors.New("it is not exported, and so cannot be set")
		case embed && !embedsStruct:
			err = errors.New("embed is only for a struct here: fields that the type does not name are passed over")
		case strings.Contains(f.Tag.Get("json"), ",format:"):
			err = errors.New("encoding/json has no format option")
		case embedsStruct && name == "":
			if !slices.Contains(embedders, t) {
				found, err = deriveFields(pointee(f.Type), above, append(slices.Clip(embedders), t))
			}
			for _, field := range found {
				// A nil embedded pointer is encoded by leaving its fields out.
				field.Optional = field.Optional || f.Tag.Get("postrider") == "optional"
			}
		default:
			var field *Shape
			if field, err = derive(f.Type, above); err == nil {
				field.Name = cmp.Or(name, f.Name)
				found, err = []*Shape{field}, field.applyTags(options, f.Tag.Get("postrider"))
			}
		}
		if err != nil {
			return nil, fmt.Errorf("field %s: %w", f.Name, err)
		}
		for _, field := range found {
			field.index = slices.Concat(f.Index, field.index)
		}
		fields = append(fields, found...)
	}
	return fields, nil
}

// dropShadowed removes the fields that a less deeply embedded one hides.
func dropShadowed(fields []*Shape) []*Shape {
	return slices.DeleteFunc(slices.Clone(fields), func(f *Shape) bool {
		return slices.ContainsFunc(fields, func(g *Shape) bool { return g.Name == f.Name && len(g.index) < len(f.index) })
	})
}

func (s *Shape) applyTags(jsonOptions []string, tag string) error {
	// The same struct may be the producer's, which leaves such fields out.
	s.Optional = slices.Contains(jsonOptions, "omitempty") || slices.Contains(jsonOptions, "omitzero")
	if token := kinds[s.Type].token; slices.Contains(jsonOptions, "string") {
		s.Quoted = token == '0' || token == 't' || s.Type == "string"
	}
	leaf := s // id and oneof apply to each element
	for leaf.Elem != nil {
		leaf = leaf.Elem
	}
	leaf.ID = leaf.isComparable() && IsIDName(s.Name)
	for option := range strings.SplitSeq(tag, ",") {
		switch name, set, _ := strings.Cut(strings.TrimSpace(option), "="); {
		case name == "":
		case name == "oneof" && strings.TrimSpace(set) != "":
			for value := range strings.SplitSeq(set, "|") {
				leaf.OneOf = append(leaf.OneOf, strings.TrimSpace(value))
			}
		case set == "" && (name == "optional" || name == "required"):
			s.Optional = name == "optional"
		case set == "" && (name == "id" || name == "notid"):
			leaf.ID = name == "id"
		default:
			return fmt.Errorf("the postrider tag has %q; its options are optional, required, id, notid and oneof=a|b", option)
		}
	}
	return nil
}
