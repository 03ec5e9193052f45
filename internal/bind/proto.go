package bind

import (
	"fmt"
	"slices"
)

// A Schema describes a protobuf message, and after it those that it uses. It is
// a stored format. It lives here so that contract tests need not link protobuf.
type Schema []ProtoMessage

// A ProtoMessage is one message of a [Schema].
type ProtoMessage struct {
	Name   string       `json:"message"`
	Fields []ProtoField `json:"fields"`
}

// A ProtoField is one field of a [ProtoMessage].
type ProtoField struct {
	Number int32  `json:"number"`
	Name   string `json:"name"`
	// Type is a scalar type, "enum", "message" or "group".
	Type string `json:"type"`
	// Message names the type of a message, a group or a map's entries.
	Message  string `json:"message,omitempty"`
	Repeated bool   `json:"repeated,omitzero"`
	// Optional fields need not be among the producer's.
	Optional bool `json:"optional,omitzero"`
	// ID refuses placeholder ids.
	ID bool `json:"id,omitzero"`
}

// Protobuf is set by package protobuf, if that is linked.
var Protobuf interface {
	// Describe returns the schema that a content type names, or nil.
	Describe(contentType string) Schema
	// Check applies the rules of production binding to a payload.
	Check(want Schema, payload []byte) *Error
}

// FullType is the field's type as a .proto file would begin to declare it.
func (f ProtoField) FullType() string {
	if f.Repeated {
		return "repeated " + f.Type
	}
	return f.Type
}

// Fields returns the fields of the named message.
func (s Schema) Fields(message string) []ProtoField {
	if i := slices.IndexFunc(s, func(m ProtoMessage) bool { return m.Name == message }); i >= 0 {
		return s[i].Fields
	}
	return nil
}

// Compare returns the fields of s that the producer's schema lacks or gives
// another type. Names do not count. Bytes could not show these faults: a field
// that is gone looks like one that is zero, and a sint32 like an int32.
func (s Schema) Compare(producer Schema) []*Error {
	compared := map[[2]string]bool{}
	var compare func(want, got string) faults
	compare = func(want, got string) (all faults) {
		if compared[[2]string{want, got}] {
			return nil
		}
		compared[[2]string{want, got}] = true
		sent := producer.Fields(got)
		for _, field := range s.Fields(want) {
			var found faults
			expected := fmt.Sprintf("number %d to be %s", field.Number, field.FullType())
			switch i := slices.IndexFunc(sent, func(f ProtoField) bool { return f.Number == field.Number }); {
			case i < 0 && field.Optional:
			case i < 0:
				found = faults{{Want: expected, Got: "nothing: the producer has no field of that number"}}
			case sent[i].FullType() != field.FullType():
				found = faults{{Want: expected, Got: sent[i].FullType() + " " + sent[i].Name}}
			case field.Message != "":
				found = compare(field.Message, sent[i].Message)
			}
			found.under(field.Name)
			all = append(all, found...)
		}
		return all
	}
	return compare(s[0].Name, producer[0].Name)
}
