// Package protobuf appends and consumes events that are protobuf messages.
//
// Wrap a generated message in an [Event], to append it and as a handler's
// argument. Where plain protobuf would silently drop a field whose type has
// changed, or cut an integer short, the consumer gets an error. Contract tests
// compare the two sides' messages by field number and type.
package protobuf

import (
	"fmt"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/postrider/postrider/internal/bind"
)

// ContentType is the media type of these events. Its parameter "messagetype"
// gives the message's full name.
const ContentType = "application/protobuf"

// Event makes an event of a generated message, as in Event[*orderspb.Placed].
// Its type is the message's full name. For another, embed it in a struct that
// has an EventType method.
type Event[M proto.Message] struct {
	Message M
}

// New returns the event of a message.
func New[M proto.Message](message M) Event[M] { return Event[M]{Message: message} }

// EventType returns the name declared in the .proto file, such as "orders.v1.Placed".
func (e Event[M]) EventType() string { return string(e.Message.ProtoReflect().Descriptor().FullName()) }

// MarshalEvent implements outbox.Marshaler.
func (e Event[M]) MarshalEvent() (contentType string, payload []byte, err error) {
	payload, err = proto.MarshalOptions{Deterministic: true}.Marshal(e.Message)
	return ContentType + "; messagetype=" + e.EventType(), payload, err
}

// UnmarshalEvent implements outbox.Unmarshaler. The producer's message may have
// any name.
func (e *Event[M]) UnmarshalEvent(contentType string, payload []byte) error {
	if media, _, _ := strings.Cut(strings.ToLower(contentType), ";"); !strings.HasSuffix(strings.TrimSpace(media), "protobuf") {
		return &bind.Error{Want: "protobuf", Got: fmt.Sprintf("the content type %.80q", contentType)}
	}
	message := e.Message.ProtoReflect().New()
	if err := (codec{}).Check(schemaOf(message.Descriptor()), payload); err != nil {
		return err
	}
	e.Message = message.Interface().(M)
	return proto.Unmarshal(payload, e.Message)
}
