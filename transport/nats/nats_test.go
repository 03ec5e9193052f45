package nats_test

import (
	"testing"

	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/internal/transporttest"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/nats"
)

var transport = transporttest.Transport{
	Server:  func(t *testing.T) transporttest.Server { return testbroker.Get(t, testbroker.NATS) },
	Sink:    func(url string) (outbox.Sink, error) { return nats.NewSink(url, nats.SinkConfig{}) },
	Limited: true,
	Source: func(url, group string, topics []string) (outbox.Source, error) {
		return nats.NewSource(url, nats.SourceConfig{Group: group, Topics: topics})
	},
}

func TestConformance(t *testing.T) { transporttest.Run(t, transport) }
