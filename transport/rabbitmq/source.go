package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"golang.org/x/sync/semaphore"

	"github.com/postrider/postrider/internal/broker"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/wire"
	"github.com/postrider/postrider/outbox"
)

// The next batch arrives while the sink works on one.
const prefetchCount, prefetchBytes = 2 * broker.BatchSize, 4 * broker.BatchBytes

// SourceConfig holds the Group and the Topics, which are required, and a Logger.
type SourceConfig = broker.SourceConfig

// NewSource returns a reader of the queue that the Group names, unless the URL
// names another. It has a connection only while it delivers.
func NewSource(url string, config SourceConfig) (outbox.Source, error) {
	cluster, err := parseURL(url)
	if err != nil {
		return nil, fmt.Errorf("rabbitmq: %w", err)
	}
	if cluster.exchange == defaultExchange {
		for _, topic := range config.Topics {
			if cluster.queue = cmp.Or(cluster.queue, topic); cluster.queue != topic {
				return nil, errors.New("rabbitmq: with exchange=amq.default a topic is a queue, and a source reads only one")
			}
		}
	}
	cluster.queue = cmp.Or(cluster.queue, config.Group)
	return broker.NewSource("rabbitmq", config, checkTopic, cluster.consume)
}

// An arrival is a message that is not yet acknowledged.
type arrival struct {
	message outbox.Message
	tag     uint64
	bytes   int64
}

func (c *cluster) consume(ctx, life context.Context, config SourceConfig, sink outbox.Sink) error {
	client, err := c.connect(life)
	if err != nil {
		return err
	}
	defer client.Close()
	channel, err := client.ensureQueue(config.Topics)
	if err != nil {
		return err
	}
	defer channel.Close() // unlike closing the connection, this waits for the last acknowledgement
	closed := channel.NotifyClose(make(chan *amqp.Error, 1))
	if err := channel.Qos(prefetchCount, 0, false); err != nil {
		return err
	}
	deliveries, err := channel.Consume(c.queue, "", false, false, false, false, nil)
	if err != nil {
		return err
	}
	reading, stop := context.WithCancel(ctx)
	defer stop()
	arrivals, room := make(chan arrival, prefetchCount), semaphore.NewWeighted(prefetchBytes)
	go client.receive(reading, deliveries, arrivals, room)

	for {
		var last arrival
		var open bool
		select {
		case <-ctx.Done():
			return nil
		case last, open = <-arrivals:
		}
		if !open {
			if len(closed) > 0 {
				return <-closed
			}
			return fmt.Errorf("the broker stopped delivering from queue %q", c.queue)
		}
		batch, bytes := append(make([]outbox.Message, 0, min(1+len(arrivals), broker.BatchSize)), last.message), last.bytes
		for len(arrivals) > 0 && len(batch) < broker.BatchSize && bytes < broker.BatchBytes {
			last = <-arrivals
			batch, bytes = append(batch, last.message), bytes+last.bytes
		}
		if err := retry.Deliver(ctx, sink, batch); err != nil {
			return err
		}
		if err := channel.Ack(last.tag, true); err != nil {
			return err
		}
		room.Release(bytes)
	}
}

// receive decodes deliveries. RabbitMQ limits them only in number, so it stops
// reading the socket while too many bytes are waiting.
func (c *client) receive(ctx context.Context, deliveries <-chan amqp.Delivery, arrivals chan<- arrival, room *semaphore.Weighted) {
	defer close(arrivals)
	for delivery := range deliveries {
		bytes := min(int64(len(delivery.Body)), prefetchBytes)
		if !room.TryAcquire(bytes) {
			c.socket.pause.Lock()
			err := room.Acquire(ctx, bytes)
			c.socket.pause.Unlock()
			if err != nil {
				return
			}
		}
		select {
		case arrivals <- arrival{c.decode(&delivery), delivery.DeliveryTag, bytes}:
		case <-ctx.Done():
			return
		}
	}
}

// ensureQueue returns a channel on which the queue exists and is bound to topics.
func (c *client) ensureQueue(topics []string) (*amqp.Channel, error) {
	queue, arguments := c.cluster.queue, amqp.Table{amqp.QueueTypeArg: c.cluster.queueType}
	if c.cluster.queueType == amqp.QueueTypeQuorum {
		// RabbitMQ 4 would drop a message after 20 deliveries, such as in a crash loop.
		arguments["x-delivery-limit"] = int32(math.MaxInt32)
	}
	channel, err := c.ensure(func(ch *amqp.Channel) error {
		_, err := ch.QueueDeclarePassive(queue, true, false, false, false, nil)
		return err
	}, func(ch *amqp.Channel) error {
		_, err := ch.QueueDeclare(queue, true, false, false, false, arguments)
		return err
	})
	if err != nil || !c.cluster.create || c.cluster.exchange == defaultExchange {
		return channel, err
	}
	for _, topic := range topics {
		exchange, routingKey := c.cluster.address(topic)
		binder, err := c.ensureExchange(exchange)
		if err != nil {
			return nil, err
		}
		if err := cmp.Or(binder.QueueBind(queue, routingKey, exchange, false, nil), binder.Close()); err != nil {
			return nil, err
		}
	}
	return channel, nil
}

func (c *client) decode(delivery *amqp.Delivery) outbox.Message {
	topic := delivery.RoutingKey
	if c.cluster.exchange == "" {
		topic = cmp.Or(delivery.Exchange, topic)
	}
	return wire.Decode(topic, func(yield func(name, value string) bool) {
		if delivery.ContentType != "" && !yield(wire.ContentType, delivery.ContentType) {
			return
		}
		for name, value := range delivery.Headers {
			if !wire.IsRabbitMQHeader(name) && !yield(name, headerText(value)) {
				return
			}
		}
	}, delivery.Body)
}

// headerText spells the typed headers of other producers.
func headerText(value any) string {
	switch value := value.(type) {
	case string:
		return value
	case []byte:
		return string(value)
	case time.Time:
		return value.UTC().Format(time.RFC3339)
	case nil:
		return ""
	}
	return fmt.Sprint(value)
}
