package nats

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/postrider/postrider/internal/broker"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/wire"
	"github.com/postrider/postrider/outbox"
)

// ackWait is how soon the messages of a member that has died go to another.
const ackWait = 10 * time.Second

// SourceConfig says what a source reads.
type SourceConfig struct {
	// Group names the durable consumers, one for each topic, that its members share. Required.
	Group string
	// Topics needs at least one subject, with no wildcards.
	Topics []string
	// Logger defaults to slog.Default.
	Logger *slog.Logger
}

// A Source reads from JetStream as a member of a group.
type Source struct {
	cluster *cluster
	config  SourceConfig
}

// NewSource checks the URL and config. It does not connect.
func NewSource(url string, config SourceConfig) (*Source, error) {
	cluster, err := parseURL(url)
	if err == nil {
		config.Topics, err = broker.Subscription(config.Group, config.Topics, checkSubject)
	}
	if err != nil {
		return nil, fmt.Errorf("nats: %w", err)
	}
	config.Logger = cmp.Or(config.Logger, slog.Default()).With("transport", "nats", "group", config.Group)
	return &Source{cluster: cluster, config: config}, nil
}

// Deliver implements [outbox.Source].
func (s *Source) Deliver(ctx context.Context, sink outbox.Sink) error {
	var turn sync.Mutex // the topics take turns at the sink
	inTurn := outbox.SinkFunc(func(ctx context.Context, batch []outbox.Message) []error {
		turn.Lock()
		defer turn.Unlock()
		return sink.Publish(ctx, batch)
	})
	broker.Serve(ctx, s.config.Logger, func(life context.Context) error { return s.session(ctx, life, inTurn) })
	return nil
}

func (s *Source) session(ctx, life context.Context, sink outbox.Sink) error {
	c, err := s.cluster.connect(life)
	if err != nil {
		return err
	}
	defer c.Close()
	defer func() { _ = c.FlushTimeout(2 * time.Second) }() // the last acknowledgements
	watched, stop := c.watch(ctx)
	defer stop()
	topics, reading := errgroup.WithContext(watched)
	for _, topic := range s.config.Topics {
		topics.Go(func() error {
			consumer, err := c.consumer(reading, s.config.Group, topic)
			for err == nil && reading.Err() == nil {
				var messages []jetstream.Msg
				messages, err = fetch(reading, consumer)
				// A lost connection does not interrupt the sink, which is doing useful work.
				err = cmp.Or(offer(ctx, sink, messages, consumer.CachedInfo().Config.AckWait), err)
			}
			return cmp.Or(context.Cause(reading), err)
		})
	}
	return topics.Wait()
}

// consumer returns the group's consumer of a topic. One that exists keeps its settings.
func (c *client) consumer(ctx context.Context, group, topic string) (jetstream.Consumer, error) {
	stream, err := c.stream(ctx, topic)
	if err != nil {
		return nil, err
	}
	name := safeName(group + " " + topic)
	consumer, err := stream.Consumer(ctx, name)
	if errors.Is(err, jetstream.ErrConsumerNotFound) {
		consumer, err = stream.CreateConsumer(ctx, jetstream.ConsumerConfig{
			Durable: name, FilterSubject: topic, DeliverPolicy: jetstream.DeliverAllPolicy, AckPolicy: jetstream.AckExplicitPolicy,
			AckWait: ackWait, MaxDeliver: -1, MaxAckPending: -1,
		})
	}
	if err == nil && consumer.CachedInfo().Config.AckPolicy != jetstream.AckExplicitPolicy {
		err = errors.New("it would lose messages, because its ack policy is not explicit")
	}
	if err != nil {
		return nil, fmt.Errorf("consumer %q: %w", name, err)
	}
	return consumer, nil
}

// fetch waits for one message, and adds those that are waiting behind it. It
// reads no further ahead, so a stuck member keeps only one batch from the others.
func fetch(ctx context.Context, consumer jetstream.Consumer) (messages []jetstream.Msg, err error) {
	pull := func(n int, options ...jetstream.FetchOpt) error {
		batch, err := consumer.Fetch(n, options...)
		if err != nil {
			return err
		}
		for message := range batch.Messages() {
			messages = append(messages, message)
		}
		return batch.Error()
	}
	if err := pull(1, jetstream.FetchContext(ctx)); err != nil || len(messages) == 0 {
		return messages, err
	}
	first, err := messages[0].Metadata()
	if err != nil {
		return messages, err
	}
	most := broker.BatchSize
	if limit := consumer.CachedInfo().Config.MaxRequestBatch; limit > 0 {
		most = min(most, limit)
	}
	more := most - 1
	if first.NumDelivered == 1 { // NumPending leaves out redeliveries
		more = int(min(uint64(more), first.NumPending))
	}
	if more > 0 {
		// The wait runs out only if another member got there first.
		err = pull(more, jetstream.FetchMaxBytes(broker.BatchBytes), jetstream.FetchMaxWait(100*time.Millisecond))
	}
	return messages, err
}

// offer passes messages to sink, and keeps them from being redelivered meanwhile.
func offer(ctx context.Context, sink outbox.Sink, messages []jetstream.Msg, ackWait time.Duration) error {
	batch := make([]outbox.Message, len(messages))
	for i, message := range messages {
		batch[i] = decode(message)
	}
	tell := func(signal func(jetstream.Msg) error) (err error) {
		for _, message := range messages {
			err = cmp.Or(err, signal(message))
		}
		return err
	}
	working, done := context.WithCancel(ctx)
	var keeper sync.WaitGroup
	keeper.Go(func() {
		for retry.Sleep(working, ackWait/3) {
			_ = tell(jetstream.Msg.InProgress) // at worst they come twice
		}
	})
	err := retry.Deliver(ctx, sink, batch)
	done()
	keeper.Wait()
	if err != nil {
		return cmp.Or(tell(jetstream.Msg.Nak), err)
	}
	return tell(jetstream.Msg.Ack)
}

func decode(message jetstream.Msg) outbox.Message {
	return wire.Decode(message.Subject(), func(yield func(name, value string) bool) {
		for name, values := range message.Headers() {
			if !strings.HasPrefix(name, "Nats-") && !yield(name, strings.Join(values, ",")) {
				return
			}
		}
	}, message.Data())
}
