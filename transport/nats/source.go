package nats

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/sync/errgroup"

	"github.com/postrider/postrider/internal/broker"
	"github.com/postrider/postrider/internal/wire"
	"github.com/postrider/postrider/outbox"
)

// ackWait is how soon the messages of a member that has died go to another.
const ackWait = 10 * time.Second

// SourceConfig holds the Group and the Topics, which are required, and a Logger.
type SourceConfig = broker.SourceConfig

// NewSource returns a member of a group, which has a durable consumer for each
// topic. It has a connection only while it delivers.
func NewSource(url string, config SourceConfig) (outbox.Source, error) {
	cluster, err := parseURL(url)
	if err != nil {
		return nil, fmt.Errorf("nats: %w", err)
	}
	return broker.NewSource("nats", config, checkSubject, cluster.consume)
}

func (c *cluster) consume(ctx, life context.Context, config SourceConfig, sink outbox.Sink) error {
	conn, err := c.connect(life)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer func() { _ = conn.FlushTimeout(2 * time.Second) }() // the last acknowledgements
	watched, stop := conn.watch(ctx)
	defer stop()
	var turn sync.Mutex // the topics take turns at the sink
	inTurn := outbox.SinkFunc(func(ctx context.Context, batch []outbox.Message) []error {
		turn.Lock()
		defer turn.Unlock()
		return sink.Publish(ctx, batch)
	})
	topics, reading := errgroup.WithContext(watched)
	for _, topic := range config.Topics {
		topics.Go(func() error {
			consumer, err := conn.consumer(reading, config.Group, topic)
			for err == nil && reading.Err() == nil {
				var messages []jetstream.Msg
				messages, err = fetch(reading, consumer)
				// A lost connection does not interrupt the sink, which is doing useful work.
				err = cmp.Or(offer(ctx, inTurn, messages, consumer.CachedInfo().Config.AckWait), err)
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
	err := broker.Offer(ctx, sink, batch, ackWait/3, func() error {
		_ = tell(jetstream.Msg.InProgress) // at worst they come twice
		return nil
	})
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
