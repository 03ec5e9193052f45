package watermill

import (
	"context"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/postrider/postrider/outbox"
)

// maxCalls bounds the calls that a hung publisher can pile up.
const maxCalls = 16

// A Sink publishes through a Watermill publisher. It promises no order within a
// batch, because a publisher does not say which messages of a failed call it sent.
type Sink struct {
	publisher message.Publisher
	calls     chan struct{}
}

// NewSink returns a sink on publisher, whose Publish must return nil only once
// the broker has the messages: turn on its confirms or acknowledgements.
func NewSink(publisher message.Publisher) *Sink {
	return &Sink{publisher: publisher, calls: make(chan struct{}, maxCalls)}
}

// Close closes the publisher.
func (s *Sink) Close() error { return s.publisher.Close() }

// Publish makes one call for each topic. A publisher's errors cannot be told
// apart, so each is [outbox.Unavailable] unless it is marked [outbox.Permanent].
// Publish returns when ctx ends, even if the publisher does not.
func (s *Sink) Publish(ctx context.Context, batch []outbox.Message) []error {
	byTopic := map[string][]*message.Message{}
	for _, m := range batch {
		encoded := Encode(m)
		encoded.SetContext(ctx)
		byTopic[m.Topic] = append(byTopic[m.Topic], encoded)
	}
	var results []error
	outcomes := map[string]error{}
	for topic, messages := range byTopic {
		outcomes[topic] = s.call(ctx, topic, messages)
	}
	sent := map[string]int{}
	for i, m := range batch {
		err := outcomes[m.Topic]
		if outbox.IsPermanent(err) && len(byTopic[m.Topic]) > 1 {
			// Alone, each shows whether it was the one refused.
			err = s.call(ctx, m.Topic, byTopic[m.Topic][sent[m.Topic]:][:1])
			sent[m.Topic]++
		}
		if err != nil {
			if results == nil {
				results = make([]error, len(batch))
			}
			results[i] = err
		}
	}
	return results
}

func (s *Sink) call(ctx context.Context, topic string, messages []*message.Message) (err error) {
	select {
	case s.calls <- struct{}{}:
		done := make(chan error, 1)
		go func() {
			defer func() { <-s.calls }()
			done <- s.publisher.Publish(topic, messages...)
		}()
		select {
		case err = <-done:
		case <-ctx.Done():
			err = ctx.Err()
		}
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err == nil || outbox.IsPermanent(err) {
		return err
	}
	return outbox.Unavailable(fmt.Errorf("publish to %q: %w", topic, err), 0)
}
