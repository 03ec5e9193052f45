package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/postrider/postrider/internal/broker"
	"github.com/postrider/postrider/outbox"
)

// A Sink publishes to RabbitMQ. It is safe for concurrent use. It is not an
// [outbox.OrderedSink]: a queue may refuse one message and take the next.
type Sink struct{ link *broker.Link[*client] }

// NewSink checks the URL. It connects on first use.
func NewSink(url string) (*Sink, error) {
	cluster, err := parseURL(url)
	if err != nil {
		return nil, fmt.Errorf("rabbitmq: %w", err)
	}
	return &Sink{link: broker.NewLink(cluster.connect)}, nil
}

// Publish implements [outbox.Sink].
func (s *Sink) Publish(ctx context.Context, batch []outbox.Message) []error {
	return s.link.Publish(ctx, "rabbitmq", len(batch), func(ctx context.Context, c *client, results []error) error {
		// The broker tells its size limit only by closing the channel, which takes
		// other messages with it. Those go again, without the ones that are too large.
		for limit := math.MaxInt; ; {
			learned, err := c.publish(batch, results, limit)
			if err != nil || learned >= limit {
				return cmp.Or(ctx.Err(), err)
			}
			limit = learned
		}
	})
}

// Ping checks that the broker answers and accepts the credentials.
func (s *Sink) Ping(ctx context.Context) error {
	return s.link.Use(ctx, func(_ context.Context, c *client) error {
		channel, err := c.conn.Channel()
		if err != nil {
			return err
		}
		return channel.Close()
	})
}

// Close closes the connection.
func (s *Sink) Close() error { return s.link.Close() }

var sizeRefusal = regexp.MustCompile(`larger than (?:configured )?max size (\d+)`)

// publish sends the messages that are not yet accepted, and waits for the
// outcomes. It returns limit, or a lower one that the broker has named.
func (c *client) publish(batch []outbox.Message, results []error, limit int) (int, error) {
	via, confirms := c.route(batch, results, limit), make([]*amqp.DeferredConfirmation, len(batch))
	c.socket.cork(true)
	for i, p := range via {
		if p == nil {
			continue
		}
		publishing, headerBytes := encode(&batch[i])
		if most := c.conn.Config.FrameSize; headerBytes > most {
			results[i], via[i] = outbox.Permanent(&outbox.LimitError{Field: "the headers (see frame_max)", Size: headerBytes, Limit: most}), nil
			continue
		}
		exchange, routingKey := c.cluster.address(batch[i].Topic)
		// After an error the channel closes, and tells why.
		confirms[i], _ = p.PublishWithDeferredConfirm(exchange, routingKey, true, false, publishing)
	}
	c.socket.cork(false)

	returned := map[*publisher]map[string]bool{}
	for i, p := range via {
		if p == nil {
			continue
		}
		if returned[p] = nil; confirms[i] != nil && confirms[i].Wait() {
			results[i] = nil
		} else if confirms[i] != nil && !p.IsClosed() && !c.conn.IsClosed() {
			results[i] = fmt.Errorf("a queue for topic %q refused the message; it may be full", batch[i].Topic)
		} else if results[i] = p.closeCause(); !errors.Is(results[i], amqp.ErrClosed) {
			if match := sizeRefusal.FindStringSubmatch(results[i].Error()); match != nil {
				limit, _ = strconv.Atoi(match[1])
			}
		}
	}
	for p := range returned {
		returned[p] = p.takeReturned()
	}
	for i, p := range via {
		if returned[p][batch[i].ID] {
			results[i] = fmt.Errorf("no queue is bound for topic %q; start a consumer of it", batch[i].Topic)
		}
	}
	if c.conn.IsClosed() || len(c.publishers) > maxPublishers {
		return limit, amqp.ErrClosed
	}
	return limit, nil
}

// route returns the publisher for each message that is to be sent, and fails those that cannot be.
func (c *client) route(batch []outbox.Message, results []error, limit int) []*publisher {
	via, refused := make([]*publisher, len(batch)), map[string]error{}
	for i := range batch {
		m := &batch[i]
		exchange, _ := c.cluster.address(m.Topic)
		switch err := checkTopic(m.Topic); {
		case results[i] == nil:
		case err != nil:
			results[i] = outbox.Permanent(err)
		case max(len(m.ID), len(m.ContentType)) > outbox.MaxNameBytes:
			results[i] = outbox.Permanent(m.Validate())
		case len(m.Payload) > limit:
			results[i] = outbox.Permanent(fmt.Errorf("raise the broker's max_message_size, and retry the message: %w",
				&outbox.LimitError{Field: "the payload", Size: len(m.Payload), Limit: limit}))
		case refused[exchange] != nil:
			results[i] = refused[exchange]
		default:
			if via[i], err = c.publisher(exchange); err != nil {
				results[i], refused[exchange] = err, err
			}
		}
	}
	return via
}
