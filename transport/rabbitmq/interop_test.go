package rabbitmq_test

import (
	"testing"
	"time"

	core "github.com/ThreeDotsLabs/watermill"
	watermill "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/internal/transporttest"
)

func TestWatermillInteroperates(t *testing.T) {
	url := testbroker.URL(t, testbroker.RabbitMQ)
	config := watermill.NewDurablePubSubConfig(url, watermill.GenerateQueueNameTopicNameWithSuffix("watermill"))
	publisher, err := watermill.NewPublisher(config, core.NopLogger{})
	require.NoError(t, err)
	subscriber, err := watermill.NewSubscriber(config, core.NopLogger{})
	require.NoError(t, err)
	transporttest.RunWatermill(transport.On(t, url), publisher, subscriber)
}

// The CloudEvents SDK has no binding for AMQP 0-9-1, so this spells one out.
func TestReadsACloudEventWithTypedHeaders(t *testing.T) {
	f, channel := manage(t, "")
	inbox, at := f.Receive(), time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)
	transporttest.Send(t, f.Sink(), f.Message("first", 1))
	require.NoError(t, channel.Publish(f.Topic, "", false, false, amqp.Publishing{
		ContentType: "text/plain", Body: []byte("x"), Headers: amqp.Table{
			"cloudEvents:specversion": "1.0", "cloudEvents:id": []byte("1"), "cloudEvents:source": "/shop",
			"cloudEvents:type": "order.paid", "cloudEvents:time": at, "attempt": int32(2),
		},
	}))
	m := inbox.Wait(t, 2)[1]
	assert.Equal(t, []any{"/shop#1", "order.paid", at, "text/plain", "2", ""}, []any{m.ID, m.Type, m.OccurredAt, m.ContentType, m.Headers["attempt"], m.Defect})
}
