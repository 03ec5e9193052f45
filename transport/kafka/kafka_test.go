package kafka_test

import (
	"strings"
	"testing"

	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/internal/transporttest"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/kafka"
)

var transport = transporttest.Transport{
	Server:  func(t *testing.T) transporttest.Server { return testbroker.Get(t, testbroker.Kafka) },
	URL:     func(t *testing.T) string { return testbroker.URL(t, testbroker.Kafka) },
	Sink:    func(url string) (outbox.Sink, error) { return kafka.NewSink(url, kafka.SinkConfig{}) },
	Limited: true,
	Source: func(url, group string, topics []string) (outbox.Source, error) {
		return kafka.NewSource(url, kafka.SourceConfig{Group: group, Topics: topics})
	},
}

func TestConformance(t *testing.T) {
	// With the client's limit out of the way, it is the broker that rejects a large record.
	generous := transport
	generous.Sink = func(url string) (outbox.Sink, error) { return transport.Sink(with(url, "max_message_bytes=4000000")) }
	transporttest.Run(t, generous)
}

func with(url, parameter string) string {
	if strings.Contains(url, "?") {
		return url + "&" + parameter
	}
	return url + "?" + parameter
}
