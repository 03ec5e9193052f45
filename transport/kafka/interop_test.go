package kafka_test

import (
	"context"
	"strconv"
	"testing"

	"github.com/IBM/sarama"
	watermill "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	cloudevents "github.com/cloudevents/sdk-go/protocol/kafka_sarama/v2"
	"github.com/cloudevents/sdk-go/v2/binding"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/internal/transporttest"
)

func TestWatermillInteroperates(t *testing.T) {
	server := testbroker.Get(t, testbroker.Kafka)
	publisher, err := watermill.NewPublisher(watermill.PublisherConfig{Brokers: []string{server.Addr()}, Marshaler: watermill.DefaultMarshaler{}}, nil)
	require.NoError(t, err)
	config := watermill.DefaultSaramaSubscriberConfig()
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	subscriber, err := watermill.NewSubscriber(watermill.SubscriberConfig{
		Brokers: []string{server.Addr()}, ConsumerGroup: "watermill", OverwriteSaramaConfig: config, Unmarshaler: watermill.DefaultMarshaler{},
	}, nil)
	require.NoError(t, err)
	transporttest.RunWatermill(transport.On(t, server.URL()), publisher, subscriber)
}

// firstRecord reads a partition with Sarama.
func firstRecord(t *testing.T, addr, topic string, partition int32) *sarama.ConsumerMessage {
	consumer, err := sarama.NewConsumer([]string{addr}, nil)
	require.NoError(t, err)
	defer consumer.Close()
	records, err := consumer.ConsumePartition(topic, partition, sarama.OffsetOldest)
	require.NoError(t, err)
	defer records.Close()
	return <-records.Messages()
}

func TestCloudEventsInteroperates(t *testing.T) {
	server := testbroker.Get(t, testbroker.Kafka)
	producer, err := sarama.NewSyncProducer([]string{server.Addr()}, nil)
	require.NoError(t, err)
	defer producer.Close()
	f := transport.On(t, transporttest.With(server.URL(), "partitions=1"))
	transporttest.RunCloudEvents(f, func() binding.Message {
		record := firstRecord(t, server.Addr(), f.Topic, 0)
		assert.Equal(t, "acme/"+f.Topic+"/s", string(record.Key))
		return cloudevents.NewMessageFromConsumerMessage(record)
	}, func(ctx context.Context, m binding.Message) {
		record := &sarama.ProducerMessage{Topic: f.Topic}
		require.NoError(t, cloudevents.WriteProducerMessage(ctx, m, record))
		_, _, err := producer.SendMessage(record)
		require.NoError(t, err)
	})
}

func TestAKeyKeepsItsSaramaPartition(t *testing.T) {
	cluster, url := fakeCluster(t)
	f := transport.On(t, transporttest.With(url, "partitioner=sarama&partitions=7"))
	sink, want := f.Sink(), map[int32]int64{}
	for i, m := range f.Messages("s", 50) {
		m.Key = "customer-" + strconv.Itoa(i)
		transporttest.Send(t, sink, m)
		partition, err := sarama.NewHashPartitioner(f.Topic).Partition(&sarama.ProducerMessage{Key: sarama.StringEncoder(m.Key)}, 7)
		require.NoError(t, err)
		want[partition]++
		require.Equal(t, want[partition], cluster.PartitionInfo(f.Topic, partition).HighWatermark, m.Key)
	}
}
