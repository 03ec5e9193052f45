package protobuf

import (
	"mime"
	"slices"
	"sync"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/postrider/postrider/internal/bind"
)

// codec is what contract tests know of protobuf.
type codec struct{}

func init() { bind.Protobuf = codec{} }

func (codec) Describe(contentType string) bind.Schema {
	_, parameters, _ := mime.ParseMediaType(contentType)
	message, err := protoregistry.GlobalTypes.FindMessageByName(protoreflect.FullName(parameters["messagetype"]))
	if err != nil {
		return nil
	}
	return schemaOf(message.Descriptor())
}

var schemas sync.Map // protoreflect.MessageDescriptor → bind.Schema

func schemaOf(root protoreflect.MessageDescriptor) bind.Schema {
	if schema, ok := schemas.Load(root); ok {
		return schema.(bind.Schema)
	}
	var schema bind.Schema
	for queue := []protoreflect.MessageDescriptor{root}; len(schema) < len(queue); {
		descriptor := queue[len(schema)]
		message := bind.ProtoMessage{Name: string(descriptor.FullName())}
		for i := range descriptor.Fields().Len() {
			f := descriptor.Fields().Get(i)
			field := bind.ProtoField{
				Number: int32(f.Number()), Name: string(f.Name()), Type: f.Kind().String(),
				Repeated: f.Cardinality() == protoreflect.Repeated, Optional: f.HasOptionalKeyword() || f.ContainingOneof() != nil,
				ID: f.Kind() == protoreflect.StringKind && bind.IsIDName(string(f.Name())),
			}
			if nested := f.Message(); nested != nil {
				if field.Message = string(nested.FullName()); !slices.Contains(queue, nested) {
					queue = append(queue, nested)
				}
			}
			message.Fields = append(message.Fields, field)
		}
		slices.SortFunc(message.Fields, func(a, b bind.ProtoField) int { return int(a.Number - b.Number) })
		schema = append(schema, message)
	}
	schemas.Store(root, schema)
	return schema
}
