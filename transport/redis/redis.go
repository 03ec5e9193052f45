// Package redis is Redis Streams as a sink and a source: watermill-redisstream
// behind the adapters of package watermill.
//
//	redis://user:password@host:6379/0, or rediss:// for TLS
//
// The URL takes tls_ca, tls_cert, tls_key and tls_server_name, and for a source:
//
//	claim_after     when an entry that was not acknowledged goes to another member; 15s
//	subscriptions   how many entries of a topic to take at once, in any order; 1
//
// A topic is a stream, which is never trimmed. An entry is as durable as the server
// makes it: use "appendonly yes" and "appendfsync always". After a crash or a
// restart, newer entries overtake pending ones, and a gated consumer restores the order.
package redis

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strconv"
	"time"

	watermilllog "github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-redisstream/pkg/redisstream"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/redis/go-redis/v9"

	"github.com/postrider/postrider/internal/broker"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/watermill"
)

type server struct {
	options       redis.Options
	claimAfter    time.Duration
	subscriptions int
}

func parseURL(url string) (server, error) {
	u, err := broker.ParseURL(url, map[string]string{"redis": "6379", "rediss": "6379"})
	if err != nil {
		return server{}, fmt.Errorf("redis: %w", err)
	}
	database, err := strconv.ParseUint(cmp.Or(u.Path, "0"), 10, 31)
	if err != nil || len(u.Hosts) > 1 {
		u.Refuse("the URL takes one host, and then only the number of a database")
	}
	password, _ := u.User.Password()
	s := server{
		options: redis.Options{
			Addr: u.Hosts[0], DB: int(database), Username: u.User.Username(), Password: password, TLSConfig: u.TLS(u.Scheme == "rediss"),
			// The relay and the source do the retrying, and know when to stop.
			ContextTimeoutEnabled: true, MaxRetries: -1, DialerRetries: 1,
		},
		claimAfter:    cmp.Or(u.Duration("claim_after"), 15*time.Second),
		subscriptions: u.Int("subscriptions", 1, 1, 256),
	}
	if err := u.Err(); err != nil {
		return server{}, fmt.Errorf("redis: %w", err)
	}
	return s, nil
}

// A Sink adds an entry to a topic's stream for each message.
type Sink struct {
	*watermill.Sink
	client *redis.Client
}

// NewSink returns a sink on a "redis://" or "rediss://" URL. It does not connect.
func NewSink(url string) (*Sink, error) {
	server, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	client := redis.NewClient(&server.options)
	publisher, err := redisstream.NewPublisher(redisstream.PublisherConfig{Client: client}, nil)
	if err != nil {
		return nil, errors.Join(err, client.Close())
	}
	return &Sink{Sink: watermill.NewSink(publisher), client: client}, nil
}

// Ping checks that the server answers, and takes the credentials.
func (s *Sink) Ping(ctx context.Context) error { return s.client.Ping(ctx).Err() }

// Close closes the connections. The publisher's own Close would race with a call that was abandoned.
func (s *Sink) Close() error { return s.client.Close() }

// SourceConfig holds a source's settings.
type SourceConfig struct {
	// Group is the consumer group, and is required. A new one starts at the oldest entry.
	Group string
	// Topics are the streams to read. At least one is required.
	Topics []string
	// Logger is slog.Default() by default.
	Logger *slog.Logger
}

// A Source feeds a sink as one member of a consumer group.
type Source struct {
	server
	config SourceConfig
}

// NewSource returns a source on a "redis://" or "rediss://" URL. It has
// connections only while it delivers.
func NewSource(url string, config SourceConfig) (*Source, error) {
	server, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	if config.Topics, err = broker.Subscription(config.Group, config.Topics, broker.NotEmpty); err != nil {
		return nil, fmt.Errorf("redis: %w", err)
	}
	config.Logger = cmp.Or(config.Logger, slog.Default())
	return &Source{server: server, config: config}, nil
}

// Deliver implements [outbox.Source].
func (s *Source) Deliver(ctx context.Context, sink outbox.Sink) error {
	options := s.options
	options.PoolSize = 2*s.subscriptions*len(s.config.Topics) + 2 // each subscription blocks on one
	client := redis.NewClient(&options)
	// Only this interrupts a call on a connection that has gone silent.
	context.AfterFunc(ctx, func() { _ = client.Close() })
	subscriber, err := redisstream.NewSubscriber(redisstream.SubscriberConfig{
		Client: client, ConsumerGroup: s.config.Group, Unmarshaller: tolerantUnmarshaller{},
		MaxIdleTime: s.claimAfter, ClaimInterval: s.claimAfter / 4,
		BlockTime: time.Second, DisableIndefiniteInitialBlock: true,
		// Subscribing again makes the group again, if the server has lost it.
		ShouldStopOnReadErrors: func(error) bool { return true },
	}, subscriberLog{watermilllog.NewSlogLogger(s.config.Logger), ctx})
	if err != nil {
		return err
	}
	defer subscriber.Close()
	source, err := watermill.NewSource(subscriber, watermill.SourceConfig{Topics: s.config.Topics, Subscriptions: s.subscriptions, Logger: s.config.Logger})
	if err != nil {
		return err
	}
	return source.Deliver(ctx, sink)
}

// subscriberLog leaves out the subscriber's chatter, and the errors that stopping causes.
type subscriberLog struct {
	watermilllog.LoggerAdapter
	running context.Context
}

func (l subscriberLog) Info(text string, fields watermilllog.LogFields) { l.Debug(text, fields) }

func (l subscriberLog) Error(text string, err error, fields watermilllog.LogFields) {
	if l.running.Err() == nil {
		l.LoggerAdapter.Error(text, err, fields)
	}
}

// tolerantUnmarshaller passes on an entry that is not Watermill's with no id, so
// that it becomes a dead letter. The stock one would stop at it again and again.
type tolerantUnmarshaller struct{}

func (tolerantUnmarshaller) Unmarshal(fields map[string]any) (*message.Message, error) {
	m, err := redisstream.DefaultMarshallerUnmarshaller{}.Unmarshal(fields)
	if err != nil {
		m = message.NewMessage("", nil)
		for name, value := range fields {
			if name == "payload" {
				m.Payload = fmt.Append(nil, value)
			} else {
				m.Metadata["field_"+name] = fmt.Sprint(value)
			}
		}
	}
	return m, nil
}
