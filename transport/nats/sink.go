package nats

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"sync"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/postrider/postrider/internal/broker"
	"github.com/postrider/postrider/internal/wire"
	"github.com/postrider/postrider/outbox"
)

// A Sink publishes to JetStream. It is safe for concurrent use. It is not an
// [outbox.OrderedSink]: a stream may refuse one message and store the next.
type Sink struct{ link *broker.Link[*client] }

// NewSink checks the URL. It connects on first use.
func NewSink(url string) (*Sink, error) {
	cluster, err := parseURL(url)
	if err != nil {
		return nil, fmt.Errorf("nats: %w", err)
	}
	return &Sink{link: broker.NewLink(cluster.connect)}, nil
}

// Publish implements [outbox.Sink].
func (s *Sink) Publish(ctx context.Context, batch []outbox.Message) []error {
	return s.link.Publish(ctx, "nats", len(batch), func(ctx context.Context, c *client, results []error) error {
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

// once keeps the library from sending a message again later, out of turn. It then
// has no use for the headers after the call, so one set of them serves a batch.
var once = []jetstream.PublishOpt{jetstream.WithRetryAttempts(0)}

func (c *client) publish(ctx context.Context, batch []outbox.Message, results []error) (broken error) {
	futures := make([]jetstream.PubAckFuture, len(batch))
	refused := map[string]error{}
	limitRaised := sync.OnceValue(func() error { return c.checkLimit(ctx) })
	encoder := encoder{header: nats.Header{}}
	for i := range batch {
		subject := batch[i].Topic
		if !c.stored[subject] && refused[subject] == nil {
			refused[subject] = c.prepare(ctx, subject)
			c.stored[subject] = refused[subject] == nil
		}
		err := refused[subject]
		if err == nil {
			futures[i], err = c.js.PublishMsgAsync(encoder.encode(&batch[i]), once...)
		}
		if errors.Is(err, nats.ErrMaxPayload) {
			broken = limitRaised()
			err = cmp.Or(broken, outbox.Permanent(fmt.Errorf(
				"with its headers the message is over %d bytes; raise the server's max_payload, and retry it: %w", c.MaxPayload(), err)))
		}
		if err != nil {
			results[i] = err
		}
	}
	select {
	case <-c.js.PublishAsyncComplete():
	case <-ctx.Done():
	}
	for i, future := range futures {
		if future != nil {
			results[i] = c.outcome(future)
		}
	}
	if c.IsClosed() {
		return nats.ErrConnectionClosed
	}
	return cmp.Or(context.Cause(ctx), broken)
}

// checkLimit fails unless the server's max_payload is still the one that this
// client enforces. A server that is reloaded tells only new connections.
func (c *client) checkLimit(ctx context.Context) error {
	fresh, err := c.cluster.connect(ctx)
	if err != nil {
		return err
	}
	defer fresh.Close()
	if fresh.MaxPayload() > c.MaxPayload() {
		return errors.New("the server's max_payload has been raised, which takes a new connection")
	}
	return nil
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

// outcome returns what the server has answered so far.
func (c *client) outcome(future jetstream.PubAckFuture) error {
	if len(future.Ok()) > 0 {
		return nil
	}
	if len(future.Err()) == 0 {
		return broker.ErrUnconfirmed
	}
	subject := future.Msg().Subject
	err := fmt.Errorf("subject %q: %w", subject, <-future.Err())
	switch {
	case errors.Is(err, jetstream.ErrNoStreamResponse):
		delete(c.stored, subject)
	case hasCode(err, codeMessageTooLarge):
		return outbox.Permanent(fmt.Errorf("raise the stream's max_msg_size, and retry the message: %w", err))
	case hasCode(err, codeHeadersTooLarge):
		return outbox.Permanent(err)
	}
	return err
}

type encoder struct {
	header nats.Header
	values []string
}

// encode returns a message whose headers last until the next call.
func (e *encoder) encode(m *outbox.Message) *nats.Msg {
	clear(e.header)
	e.values = e.values[:0]
	set := func(name, value string) {
		e.values = append(e.values, value)
		e.header[name] = e.values[len(e.values)-1:]
	}
	wire.HTTP.Encode(m, set)
	// The server drops a repeated id anywhere in a stream, and two routes may send
	// one message to two of its subjects.
	set(jetstream.MsgIDHeader, url.PathEscape(m.ID)+"/"+m.Topic)
	return &nats.Msg{Subject: m.Topic, Header: e.header, Data: m.Payload}
}
