package rabbitmq_test

import (
	"testing"

	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/internal/transporttest"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/rabbitmq"
)

var transport = transporttest.Transport{
	Server:  func(t *testing.T) transporttest.Server { return testbroker.Get(t, testbroker.RabbitMQ) },
	Sink:    func(url string) (outbox.Sink, error) { return rabbitmq.NewSink(url, rabbitmq.SinkConfig{}) },
	Forgets: true,
	Limited: true,
	Source: func(url, group string, topics []string) (outbox.Source, error) {
		return rabbitmq.NewSource(url, rabbitmq.SourceConfig{Group: group, Topics: topics})
	},
}

func TestConformance(t *testing.T) { transporttest.Run(t, transport) }
