package protobuf

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/postrider/postrider/internal/bind"
	"github.com/postrider/postrider/outbox"
)

// maxDepth bounds the nesting of messages.
const maxDepth = 200

var wireTypeNames = map[protowire.Type]string{
	protowire.VarintType: "a varint", protowire.Fixed32Type: "32 fixed bits", protowire.Fixed64Type: "64 fixed bits",
	protowire.BytesType: "a string, bytes, a message or a list", protowire.StartGroupType: "a group",
}

func wireType(fieldType string) protowire.Type {
	switch fieldType {
	case "string", "bytes", "message":
		return protowire.BytesType
	case "fixed32", "sfixed32", "float":
		return protowire.Fixed32Type
	case "fixed64", "sfixed64", "double":
		return protowire.Fixed64Type
	case "group":
		return protowire.StartGroupType
	}
	return protowire.VarintType
}

// Check finds what proto.Unmarshal would pass over in silence.
func (codec) Check(want bind.Schema, payload []byte) *bind.Error {
	return checkMessage(want, want[0].Fields, payload, 0)
}

func malformed() *bind.Error { return &bind.Error{Want: "protobuf", Got: "malformed bytes"} }

func checkMessage(schema bind.Schema, fields []bind.ProtoField, data []byte, depth int) *bind.Error {
	for len(data) > 0 {
		number, typ, size := protowire.ConsumeField(data)
		if size < 0 || depth > maxDepth {
			return malformed()
		}
		if i := slices.IndexFunc(fields, func(f bind.ProtoField) bool { return f.Number == int32(number) }); i >= 0 {
			_, _, tagSize := protowire.ConsumeTag(data)
			if err := checkField(schema, &fields[i], typ, data[tagSize:size], depth); err != nil {
				err.Path = strings.TrimSuffix(fields[i].Name+"."+err.Path, ".")
				return err
			}
		}
		data = data[size:]
	}
	return nil
}

func checkField(schema bind.Schema, f *bind.ProtoField, typ protowire.Type, value []byte, depth int) *bind.Error {
	mismatch := func(got string) *bind.Error {
		return &bind.Error{Want: fmt.Sprintf("number %d to be %s", f.Number, f.FullType()), Got: got}
	}
	want := wireType(f.Type)
	if packed := f.Repeated && typ == protowire.BytesType && f.Message == ""; typ != want && !packed {
		return mismatch(wireTypeNames[typ])
	}
	if typ == protowire.BytesType {
		value, _ = protowire.ConsumeBytes(value)
	}
	switch {
	case f.Type == "message":
		return checkMessage(schema, schema.Fields(f.Message), value, depth+1)
	case f.ID && len(value) > 0 && outbox.IsPlaceholderID(string(value)): // an empty one means "none"
		return &bind.Error{Want: "a real id", Got: "a placeholder id", Value: string(value)}
	}
	for want == protowire.VarintType && len(value) > 0 {
		n, size := protowire.ConsumeVarint(value)
		if size < 0 {
			return malformed()
		}
		if !fits(f.Type, n) {
			return mismatch("an integer out of its range")
		}
		value = value[size:]
	}
	return nil
}

func fits(fieldType string, n uint64) bool {
	switch fieldType {
	case "bool":
		return n <= 1
	case "uint32", "sint32":
		return n <= math.MaxUint32
	case "int32", "enum":
		return int64(n) == int64(int32(n))
	}
	return true
}
