package watermill

import (
	"errors"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/postrider/postrider/outbox"
)

// Handler returns a Router handler that passes each message to sink, usually a
// consumer, and fails unless the sink accepts it. The consumer must also be
// running, to retry what it holds. A [Source] is faster, because it batches.
func Handler(sink outbox.Sink) message.NoPublishHandlerFunc {
	return func(m *message.Message) error {
		ctx := m.Context()
		return errors.Join(sink.Publish(ctx, []outbox.Message{Decode(message.SubscribeTopicFromCtx(ctx), m)})...)
	}
}
