package nats_test

import (
	"bytes"
	"context"
	"testing"

	watermill "github.com/ThreeDotsLabs/watermill-nats/v2/pkg/nats"
	cloudevents "github.com/cloudevents/sdk-go/protocol/nats_jetstream/v2"
	"github.com/cloudevents/sdk-go/v2/binding"
	natsgo "github.com/nats-io/nats.go"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/internal/transporttest"
)

func TestWatermillInteroperates(t *testing.T) {
	url, jetStream := testbroker.URL(t, testbroker.NATS), watermill.JetStreamConfig{AutoProvision: true}
	publisher, err := watermill.NewPublisher(watermill.PublisherConfig{URL: url, JetStream: jetStream}, nil)
	require.NoError(t, err)
	subscriber, err := watermill.NewSubscriber(watermill.SubscriberConfig{URL: url, JetStream: jetStream}, nil)
	require.NoError(t, err)
	transporttest.RunWatermill(transport.On(t, url), publisher, subscriber)
}

func TestCloudEventsInteroperates(t *testing.T) {
	f, js := manage(t, "")
	transporttest.RunCloudEvents(f, func() binding.Message {
		stream, err := js.Stream(t.Context(), f.Topic)
		require.NoError(t, err)
		first, err := stream.GetMsg(t.Context(), 1)
		require.NoError(t, err)
		return cloudevents.NewMessage(&natsgo.Msg{Header: first.Header, Data: first.Data})
	}, func(ctx context.Context, m binding.Message) {
		var body bytes.Buffer
		header, err := cloudevents.WriteMsg(ctx, m, &body)
		require.NoError(t, err)
		_, err = js.PublishMsg(ctx, &natsgo.Msg{Subject: f.Topic, Header: header, Data: body.Bytes()})
		require.NoError(t, err)
	})
}
