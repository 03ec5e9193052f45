package protobuf_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/timestamppb"
	"google.golang.org/protobuf/types/known/typepb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/protobuf"
)

func Example() {
	// Append takes the event as it is. Encode shows what it would store.
	raw, err := outbox.Encode(protobuf.New(wrapperspb.String("hello")))
	fmt.Println(raw.Type, raw.ContentType, err)

	// A handler that takes this type gets it already decoded.
	var event protobuf.Event[*wrapperspb.StringValue]
	err = event.UnmarshalEvent(raw.ContentType, raw.Payload)
	fmt.Println(event.Message.GetValue(), err)
	// Output:
	// google.protobuf.StringValue application/protobuf; messagetype=google.protobuf.StringValue <nil>
	// hello <nil>
}

func readAs[M proto.Message](t *testing.T, sent proto.Message) (M, error) {
	raw, err := outbox.Encode(protobuf.New(sent))
	require.NoError(t, err)
	var event protobuf.Event[M]
	err = event.UnmarshalEvent(raw.ContentType, raw.Payload)
	return event.Message, err
}

func roundTrip[M proto.Message](t *testing.T, sent M) {
	got, err := readAs[M](t, sent)
	require.NoError(t, err)
	require.True(t, proto.Equal(sent, got))
}

func TestRoundTrips(t *testing.T) {
	nested, err := structpb.NewStruct(map[string]any{"a": []any{1.5, true, nil, map[string]any{"b": "c"}}})
	require.NoError(t, err)
	roundTrip(t, nested)
	roundTrip(t, &timestamppb.Timestamp{})
	roundTrip(t, &descriptorpb.SourceCodeInfo_Location{Path: []int32{-1, 0, 1 << 30}})
}

func TestRefusesWhatProtobufWouldDropOrCut(t *testing.T) {
	_, err := readAs[*wrapperspb.Int64Value](t, wrapperspb.String("5"))
	require.ErrorContains(t, err, `field "value": expected number 1 to be int64, got a string`)
	_, err = readAs[*wrapperspb.Int32Value](t, wrapperspb.Int64(1<<40))
	require.ErrorContains(t, err, "got an integer out of its range")
	_, err = readAs[*typepb.Enum](t, &typepb.Type{Fields: []*typepb.Field{{Kind: 1}}})
	require.ErrorContains(t, err, `field "enumvalue.name": expected number 1 to be string, got a varint`)

	var event protobuf.Event[*wrapperspb.Int64Value]
	require.ErrorContains(t, event.UnmarshalEvent("application/json", nil), `got the content type "application/json"`)
	require.ErrorContains(t, event.UnmarshalEvent("application/x-protobuf", []byte{0x08}), "malformed")
}

func FuzzUnmarshalEvent(f *testing.F) {
	_, payload, err := protobuf.New(&typepb.Type{Name: "a", Fields: []*typepb.Field{{Number: 1, Packed: true}}}).MarshalEvent()
	require.NoError(f, err)
	f.Add(payload)
	f.Fuzz(func(t *testing.T, payload []byte) {
		var event, again protobuf.Event[*typepb.Type]
		if event.UnmarshalEvent(protobuf.ContentType, payload) == nil {
			contentType, encoded, err := event.MarshalEvent()
			require.NoError(t, err)
			require.NoError(t, again.UnmarshalEvent(contentType, encoded))
			require.True(t, proto.Equal(event.Message, again.Message))
		}
	})
}
