package redis

import (
	"context"
	"fmt"

	"github.com/ThreeDotsLabs/watermill-redisstream/pkg/redisstream"
	"github.com/redis/go-redis/v9"

	"github.com/postrider/postrider/internal/broker"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/watermill"
)

// A Sink adds an entry to a topic's stream for each message. It is safe for
// concurrent use. It is not an [outbox.OrderedSink]: the server may refuse one
// entry and take the next.
type Sink struct{ link *broker.Link[client] }

// NewSink checks the URL. It connects on first use.
func NewSink(url string) (*Sink, error) {
	server, err := parseURL(url)
	if err != nil {
		return nil, fmt.Errorf("redis: %w", err)
	}
	return &Sink{link: broker.NewLink(func(life context.Context) (client, error) { return server.connect(life, 0), nil })}, nil
}

// Publish implements [outbox.Sink].
func (s *Sink) Publish(ctx context.Context, batch []outbox.Message) []error {
	return s.link.Publish(ctx, "redis", len(batch), func(ctx context.Context, c client, results []error) error {
		pipeline, added := c.Pipeline(), make([]*redis.StringCmd, len(batch))
		for i, m := range batch {
			fields, err := redisstream.DefaultMarshallerUnmarshaller{}.Marshal(m.Topic, watermill.Encode(m))
			if err != nil {
				return err
			}
			added[i] = pipeline.XAdd(ctx, &redis.XAddArgs{Stream: m.Topic, Values: fields})
		}
		_, err := pipeline.Exec(ctx)
		for i, entry := range added {
			if entry.Val() != "" { // its id
				results[i] = nil
			} else if entry.Err() != nil {
				results[i] = fmt.Errorf("topic %q: %w", batch[i].Topic, entry.Err())
			}
		}
		return err
	})
}

// Ping checks that the server answers and accepts the credentials.
func (s *Sink) Ping(ctx context.Context) error {
	return s.link.Use(ctx, func(ctx context.Context, c client) error { return c.Ping(ctx).Err() })
}

// Close closes the connection.
func (s *Sink) Close() error { return s.link.Close() }
