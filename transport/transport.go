// Package transport chooses a sink or a source by URL. It links every broker's
// client; a program that needs one can import that broker's package alone.
//
//	stdout                    one JSON object a line (sink only)
//	postgres://               SQL topics
//	kafka://                  Kafka
//	nats://                   NATS JetStream
//	amqp://, amqps://         RabbitMQ
//	redis://, rediss://       Redis Streams
//	http://, https://         a signed webhook (sink only)
//
// Opening checks the URL and does not need the server to be up. No error repeats
// the URL, which may hold a password.
package transport

import (
	"errors"
	"io"
	"log/slog"
	"os"
	"strings"

	"github.com/postrider/postrider/internal/broker"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/jsonl"
	"github.com/postrider/postrider/transport/kafka"
	"github.com/postrider/postrider/transport/nats"
	"github.com/postrider/postrider/transport/rabbitmq"
	"github.com/postrider/postrider/transport/redis"
	"github.com/postrider/postrider/transport/sqltopic"
	"github.com/postrider/postrider/transport/webhook"
)

// A Sink is a sink with connections to close. It may also be an
// [outbox.OrderedSink], and may have a method Ping(context.Context) error.
type Sink interface {
	outbox.Sink
	io.Closer
}

// stdout is shared, so that the lines of two routes cannot mix.
var stdout = jsonl.NewSink(os.Stdout)

// OpenSink returns the sink that url names. A nil logger means slog.Default().
func OpenSink(url string, logger *slog.Logger) (Sink, error) {
	scheme, url := normalize(url)
	if url == "stdout" {
		return stdout, nil
	}
	switch scheme {
	case "postgres", "postgresql":
		return asSink(sqltopic.NewSink(url))
	case "kafka":
		return asSink(kafka.NewSink(url))
	case "nats":
		return asSink(nats.NewSink(url))
	case "amqp", "amqps":
		return asSink(rabbitmq.NewSink(url))
	case "redis", "rediss":
		return asSink(redis.NewSink(url))
	case "http", "https":
		return asSink(webhook.NewSink(url, webhook.SinkConfig{Logger: logger}))
	}
	return nil, errors.New(`a sink is "stdout", or a URL that starts with ` + brokerSchemes + ", http:// or https://")
}

// OpenSource returns a source that reads topics as a member of a consumer group.
// A nil logger means slog.Default().
func OpenSource(url, group string, topics []string, logger *slog.Logger) (outbox.Source, error) {
	scheme, url := normalize(url)
	config := broker.SourceConfig{Group: group, Topics: topics, Logger: logger}
	switch scheme {
	case "postgres", "postgresql":
		return sqltopic.NewSource(url, sqltopic.SourceConfig{Group: group, Topics: topics, Logger: logger})
	case "kafka":
		return kafka.NewSource(url, config)
	case "nats":
		return nats.NewSource(url, config)
	case "amqp", "amqps":
		return rabbitmq.NewSource(url, config)
	case "redis", "rediss":
		return redis.NewSource(url, config)
	}
	return nil, errors.New("a source is a URL that starts with one of " + brokerSchemes)
}

const brokerSchemes = "postgres://, kafka://, nats://, amqp://, amqps://, redis://, rediss://"

// normalize trims the URL and puts its scheme in lower case.
func normalize(url string) (scheme, normal string) {
	url = strings.TrimSpace(url)
	scheme, _, _ = strings.Cut(url, "://")
	return strings.ToLower(scheme), strings.ToLower(scheme) + url[len(scheme):]
}

// asSink keeps a nil pointer from becoming a non-nil interface.
func asSink(sink Sink, err error) (Sink, error) {
	if err != nil {
		return nil, err
	}
	return sink, nil
}
