package watermill

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/postrider/postrider/internal/broker"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/setting"
	"github.com/postrider/postrider/outbox"
)

// SourceConfig holds a source's settings.
type SourceConfig struct {
	// Topics are the topics to subscribe to. At least one is required.
	Topics []string
	// Subscriptions is how many times to subscribe to each topic, 1 by default.
	// Most subscribers give a subscription one message at a time, so more of them
	// make larger batches. Raise it only where subscriptions share a consumer
	// group; they may then reorder messages, which a gated consumer undoes.
	Subscriptions int
	// BatchSize bounds a batch, 2,000 by default.
	BatchSize int
	// Logger is slog.Default() by default.
	Logger *slog.Logger
}

// A Source feeds a sink from a Watermill subscriber. A batch is whatever the
// subscriber has ready, and never waits to fill.
type Source struct {
	subscriber message.Subscriber
	config     SourceConfig
}

// NewSource returns a source on subscriber, which stays the caller's to close.
func NewSource(subscriber message.Subscriber, config SourceConfig) (*Source, error) {
	switch {
	case subscriber == nil:
		return nil, errors.New("watermill: the subscriber is nil")
	case len(config.Topics) == 0 || slices.Contains(config.Topics, ""):
		return nil, errors.New("watermill: Topics needs at least one topic, and no empty one")
	}
	err := errors.Join(setting.Default("Subscriptions", &config.Subscriptions, 1), setting.Default("BatchSize", &config.BatchSize, broker.BatchSize))
	if err != nil {
		return nil, fmt.Errorf("watermill: %w", err)
	}
	config.Topics = slices.Compact(slices.Sorted(slices.Values(config.Topics)))
	config.Logger = cmp.Or(config.Logger, slog.Default())
	return &Source{subscriber: subscriber, config: config}, nil
}

type arrival struct {
	topic   string
	message *message.Message
}

// Deliver feeds sink until ctx ends. It subscribes again whenever a subscription
// fails or ends, and acknowledges a message only after the sink has accepted it.
func (s *Source) Deliver(ctx context.Context, sink outbox.Sink) error {
	// Unbuffered, so that what has been taken from the subscriber is bounded in bytes.
	arrivals := make(chan arrival)
	batches := make(chan []arrival)
	var running sync.WaitGroup
	defer running.Wait()
	for _, topic := range slices.Repeat(s.config.Topics, s.config.Subscriptions) {
		running.Go(func() { s.subscribe(ctx, topic, arrivals) })
	}
	running.Go(func() { s.gather(ctx, arrivals, batches) })

	for gathered := range batches {
		batch := make([]outbox.Message, len(gathered))
		for i, a := range gathered {
			batch[i] = Decode(a.topic, a.message)
		}
		settle := (*message.Message).Ack
		if retry.Deliver(ctx, sink, batch) != nil {
			settle = (*message.Message).Nack
		}
		for _, a := range gathered {
			settle(a.message)
		}
	}
	return nil
}

// gather fills the next batch while the sink works on the last.
func (s *Source) gather(ctx context.Context, arrivals <-chan arrival, batches chan<- []arrival) {
	defer close(batches)
	var batch []arrival
	for size := 0; ; {
		in, out := arrivals, batches
		if len(batch) == 0 {
			out = nil
		} else if len(batch) >= s.config.BatchSize || size >= broker.BatchBytes {
			in = nil
		}
		select {
		case a := <-in:
			batch, size = append(batch, a), size+len(a.message.Payload)
		case out <- batch:
			batch, size = nil, 0
		case <-ctx.Done():
			for _, a := range batch {
				a.message.Nack()
			}
			return
		}
	}
}

func (s *Source) subscribe(ctx context.Context, topic string, arrivals chan<- arrival) {
	for failures := 1; ; failures++ {
		received, err := s.forward(ctx, topic, arrivals)
		if ctx.Err() != nil {
			return
		}
		if received {
			failures = 1
		}
		s.config.Logger.Warn("the subscription failed; subscribing again", "topic", topic, "error", err)
		if !retry.Sleep(ctx, retry.Outage.Delay(failures, err)) {
			return
		}
	}
}

// forward runs one subscription to its end.
func (s *Source) forward(ctx context.Context, topic string, arrivals chan<- arrival) (received bool, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	messages, err := s.subscriber.Subscribe(ctx, topic)
	if err != nil {
		return false, err
	}
	for ; ; received = true {
		select {
		case m, open := <-messages:
			if !open {
				return received, errors.New("the subscriber closed its channel")
			}
			select {
			case arrivals <- arrival{topic, m}:
			case <-ctx.Done():
				m.Nack()
			}
		case <-ctx.Done():
			return received, ctx.Err()
		}
	}
}
