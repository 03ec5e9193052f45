package watermill

import (
	"maps"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/postrider/postrider/internal/wire"
	"github.com/postrider/postrider/outbox"
)

// Encode returns m as a Watermill message, which shares m's payload.
func Encode(m outbox.Message) *message.Message {
	encoded := message.NewMessage(m.ID, m.Payload)
	wire.Kafka.Encode(&m, func(name, value string) {
		if name == wire.WatermillUUID {
			encoded.UUID = value // Watermill's marshalers refuse it as metadata
		} else {
			encoded.Metadata[name] = value
		}
	})
	return encoded
}

// Decode reads a message that arrived on topic, from [Encode] or from any other
// producer. One whose envelope cannot be read has a Defect.
func Decode(topic string, m *message.Message) outbox.Message {
	return wire.Decode(topic, func(yield func(name, value string) bool) {
		if yield(wire.WatermillUUID, m.UUID) {
			maps.All(m.Metadata)(yield)
		}
	}, m.Payload)
}
