package watermill

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/outbox"
)

const (
	// Most publishers wait for each message in turn. With a whole batch in one
	// call, a slow one would run out of time on every try and never get further.
	messagesPerCall = 100
	// maxCalls bounds the calls that a hung publisher can pile up.
	maxCalls = 16
)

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

// Publish calls the publisher with up to 100 messages of a topic at a time. Its
// errors cannot be told apart, so each is [outbox.Unavailable] unless it is marked
// [outbox.Permanent]. Publish returns when ctx ends, even if the publisher does not.
func (s *Sink) Publish(ctx context.Context, batch []outbox.Message) []error {
	byTopic := map[string][]int{}
	for i, m := range batch {
		byTopic[m.Topic] = append(byTopic[m.Topic], i)
	}
	results := make([]error, len(batch))
	for _, indexes := range byTopic {
		var err error
		for chunk := range slices.Chunk(indexes, messagesPerCall) {
			if !retry.IsOutage(err) {
				err = s.call(ctx, batch, chunk...)
			}
			for _, i := range chunk {
				if results[i] = err; outbox.IsPermanent(err) && len(chunk) > 1 {
					results[i] = s.call(ctx, batch, i) // alone, each shows whether it was the one refused
				}
			}
		}
	}
	if cmp.Or(results...) == nil {
		return nil
	}
	return results
}

// call publishes the messages at the given indexes, which share a topic.
func (s *Sink) call(ctx context.Context, batch []outbox.Message, indexes ...int) (err error) {
	topic, messages := batch[indexes[0]].Topic, make([]*message.Message, len(indexes))
	for n, i := range indexes {
		messages[n] = Encode(batch[i])
		messages[n].SetContext(ctx)
	}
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
