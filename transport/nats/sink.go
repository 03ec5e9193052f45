package nats

import (
	"context"
	"errors"
	"fmt"
	"net/url"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/postrider/postrider/internal/broker"
	"github.com/postrider/postrider/internal/wire"
	"github.com/postrider/postrider/outbox"
)

// SinkConfig is for settings that a URL cannot hold. There are none so far.
type SinkConfig struct{}

// A Sink publishes to JetStream. It is safe for concurrent use. It is not an
// [outbox.OrderedSink]: a stream may refuse one message and store the next.
type Sink struct{ link *broker.Link[*client] }

// NewSink checks the URL. It connects on first use.
func NewSink(url string, _ SinkConfig) (*Sink, error) {
	cluster, err := parseURL(url)
	if err != nil {
		return nil, fmt.Errorf("nats: %w", err)
	}
	return &Sink{link: broker.NewLink(cluster.connect)}, nil
}

// Publish implements [outbox.Sink].
func (s *Sink) Publish(ctx context.Context, batch []outbox.Message) []error {
	return s.link.Publish(ctx, "NATS", len(batch), func(ctx context.Context, c *client, results []error) error {
		ctx, stop := c.watch(ctx)
		defer stop()
		return c.publish(ctx, batch, results)
	})
}

// Ping checks that the server accepts the credentials and runs JetStream.
func (s *Sink) Ping(ctx context.Context) error {
	return s.link.Use(ctx, func(ctx context.Context, c *client) error {
		_, err := c.js.AccountInfo(ctx)
		return err
	})
}

// Close closes the connection.
func (s *Sink) Close() error { return s.link.Close() }

func (c *client) publish(ctx context.Context, batch []outbox.Message, results []error) error {
	futures := make([]jetstream.PubAckFuture, len(batch))
	refused := map[string]error{}
	for i := range batch {
		subject := batch[i].Topic
		if !c.stored[subject] && refused[subject] == nil {
			refused[subject] = c.prepare(ctx, subject)
			c.stored[subject] = refused[subject] == nil
		}
		err := refused[subject]
		if err == nil {
			futures[i], err = c.js.PublishMsgAsync(encode(&batch[i]))
		}
		if errors.Is(err, nats.ErrMaxPayload) {
			err = outbox.Permanent(fmt.Errorf("with its headers the message is over the server's max_payload of %d bytes: %w", c.MaxPayload(), err))
		}
		if err != nil {
			results[i] = err
		}
	}
	for i, future := range futures {
		if future != nil {
			results[i] = c.await(ctx, future)
		}
	}
	if c.IsClosed() {
		return nats.ErrConnectionClosed
	}
	return context.Cause(ctx)
}

// prepare makes sure that a stream will keep what is published to subject.
func (c *client) prepare(ctx context.Context, subject string) error {
	if err := checkSubject(subject); err != nil || !c.cluster.create {
		return outbox.Permanent(err)
	}
	stream, err := c.stream(ctx, subject)
	if err != nil {
		return err
	}
	if info := stream.CachedInfo(); info.Config.Retention == jetstream.InterestPolicy && info.State.Consumers == 0 {
		return fmt.Errorf("stream %q keeps messages only for its consumers, and has none", info.Config.Name)
	}
	return nil
}

func (c *client) await(ctx context.Context, future jetstream.PubAckFuture) error {
	acked := future.Ok()
	if len(acked) > 0 {
		return nil // even if ctx has ended
	}
	select {
	case <-acked:
		return nil
	case <-ctx.Done():
		return broker.ErrUnconfirmed
	case err := <-future.Err():
		subject := future.Msg().Subject
		if errors.Is(err, jetstream.ErrNoStreamResponse) {
			delete(c.stored, subject)
		}
		if err = fmt.Errorf("subject %q: %w", subject, err); hasCode(err, codeMessageTooLarge, codeHeadersTooLarge) {
			return outbox.Permanent(err)
		}
		return err
	}
}

func encode(m *outbox.Message) *nats.Msg {
	header := make(nats.Header, 14+len(m.Headers))
	values := make([]string, 0, 14+len(m.Headers)) // one allocation for all
	set := func(name, value string) {
		values = append(values[len(values):], value)
		header[name] = values[:1:1]
	}
	wire.HTTP.Encode(m, set)
	// The server drops a repeated id anywhere in a stream, and two routes may send
	// one message to two of its subjects.
	set(jetstream.MsgIDHeader, url.PathEscape(m.ID)+"/"+m.Topic)
	return &nats.Msg{Subject: m.Topic, Header: header, Data: m.Payload}
}
