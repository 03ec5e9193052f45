package kafka_test

import (
	"crypto/rand"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/internal/transporttest"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/kafka"
)

var transport = transporttest.Transport{
	Server:      func(t *testing.T) transporttest.Server { return testbroker.Get(t, testbroker.Kafka) },
	URL:         func(t *testing.T) string { return testbroker.URL(t, testbroker.Kafka) },
	Sink:        func(url string) (outbox.Sink, error) { return kafka.NewSink(url) },
	SizeSetting: "max.message.bytes",
	Source: func(url, group string, topics []string) (outbox.Source, error) {
		return kafka.NewSource(url, kafka.SourceConfig{Group: group, Topics: topics})
	},
}

func TestConformance(t *testing.T) { transporttest.Run(t, transport) }

func TestOnlyTheBrokerLimitsARecord(t *testing.T) {
	f := transport.On(t, testbroker.URL(t, testbroker.Kafka))
	m := f.Message("s", 1)
	m.Payload = make([]byte, outbox.DefaultMaxPayloadBytes) // the broker measures it after compression
	transporttest.Send(t, f.Sink(), m)
	assert.Equal(t, []outbox.Message{m}, f.Receive().Wait(t, 1))
}

func TestTLSAndAuthentication(t *testing.T) {
	secure := testbroker.SecureURL(t, testbroker.Kafka)
	transporttest.RunSecure(t, transport, secure)
	for _, mechanism := range []string{"plain", "SCRAM-SHA-256"} {
		f := transport.On(t, transporttest.With(secure.String(), "sasl="+mechanism))
		transporttest.Send(t, f.Sink(), f.Message("s", 1))
	}
}

func TestWaitsForAMissingTopic(t *testing.T) {
	url := testbroker.URL(t, testbroker.Kafka)
	transporttest.RunMissingDestination(t, transport, transporttest.With(url, "create=false"), func(topic string) *transporttest.Inbox {
		f := transport.On(t, url)
		f.Topic = topic
		return f.Receive()
	})
}

func TestRefusesBadSettings(t *testing.T) {
	for url, cause := range map[string]string{
		"kafka://h?acks=1": `unknown URL parameter "acks"`, "kafka://h?sasl=plain": "user and a password",
		"kafka://h/topic": "no path", "kafka://h?partitioner=fnv": "murmur2, sarama",
	} {
		_, err := transport.Sink(url)
		assert.ErrorContains(t, err, cause)
	}
	_, err := transport.Source("kafka://h", "", []string{"t"})
	assert.ErrorContains(t, err, "Group")
	_, err = transport.Source("kafka://h", "g", []string{"a b"})
	assert.ErrorContains(t, err, `topic "a b"`)
}

// fakeCluster is for tests that look inside the broker.
func fakeCluster(t *testing.T, options ...kfake.Opt) (*kfake.Cluster, string) {
	cluster, err := kfake.NewCluster(options...)
	require.NoError(t, err)
	t.Cleanup(cluster.Close)
	return cluster, "kafka://" + strings.Join(cluster.ListenAddrs(), ",")
}

func stored(cluster *kfake.Cluster, topic string) (records int64) {
	for _, partition := range cluster.PartitionInfos(topic) {
		records += partition.HighWatermark
	}
	return records
}

func TestAcceptsOnlyAPrefixOfEachStream(t *testing.T) {
	random := func(size int) []byte {
		payload := make([]byte, size)
		_, _ = rand.Read(payload)
		return payload
	}
	for name, spoil := range map[string]func(m *outbox.Message){
		"over the client's limit":    func(m *outbox.Message) { m.Payload = make([]byte, 97<<20) },
		"larger than a batch":        func(m *outbox.Message) { m.Payload = random(2 << 20) },
		"over the topic's limit":     func(m *outbox.Message) { m.Payload = random(20_000) },
		"rejected by another topic":  func(m *outbox.Message) { m.Topic, m.Payload = "other", random(20_000) },
		"rejected under another key": func(m *outbox.Message) { m.Key, m.Payload = "key", random(20_000) },
		"with an illegal topic":      func(m *outbox.Message) { m.Topic = "not legal" },
	} {
		t.Run(name, func(t *testing.T) {
			cluster, url := fakeCluster(t, kfake.BrokerConfigs(map[string]string{"message.max.bytes": "10000"}))
			f := transport.On(t, url)
			var batch []outbox.Message
			for version := range int64(40) {
				batch = append(batch, f.Message("stuck", version+1), f.Message("free", version+1))
			}
			for i := range batch {
				batch[i].Payload = random(500) // together they are over the topic's limit too
			}
			spoil(&batch[2*20])

			results := f.Sink().Publish(t.Context(), batch)
			require.Len(t, results, len(batch))
			for i, m := range batch {
				assert.Equal(t, m.Stream.ID == "free" || m.Version <= 20, results[i] == nil, "%s: %v", m.ID, results[i])
				assert.Equal(t, i == 2*20, outbox.IsPermanent(results[i]), "%s: %v", m.ID, results[i])
			}
			assert.Equal(t, int64(60), stored(cluster, f.Topic))
			last := map[string]int64{}
			for _, m := range f.Receive().Wait(t, 60) {
				last[m.Stream.ID]++
				assert.Equal(t, last[m.Stream.ID], m.Version)
			}
		})
	}
}

func TestAForbiddenTopicHoldsUpNoOther(t *testing.T) {
	allow := func(topic string, operation kmsg.ACLOperation) kfake.ACL {
		return kfake.ACL{Resource: kmsg.ACLResourceTypeTopic, Name: topic, Pattern: kmsg.ACLResourcePatternTypeLiteral, Operation: operation, Allow: true}
	}
	cluster, url := fakeCluster(t, kfake.EnableSASL(), kfake.EnableACLs(), kfake.SeedTopics(2, "open", "readonly", "hidden"),
		kfake.User("SCRAM-SHA-512", "relay", "pw", allow("open", kmsg.ACLOperationWrite), allow("readonly", kmsg.ACLOperationRead)))
	f := transport.On(t, strings.Replace(url, "://", "://relay:pw@", 1))
	sink, batch := f.Sink(), f.Messages("s", 3)
	batch[0].Topic, batch[1].Topic, batch[2].Topic = "readonly", "hidden", "open"
	for range 2 {
		results := sink.Publish(t.Context(), batch)
		require.Len(t, results, 3)
		transporttest.RequireOutage(t, 2, results[:2])
		assert.ErrorIs(t, results[0], kerr.TopicAuthorizationFailed)
		assert.NoError(t, results[2])
	}
	assert.Equal(t, int64(2), stored(cluster, "open"))
}

func TestKeepsOrderWhileLeadersMove(t *testing.T) {
	cluster, url := fakeCluster(t)
	f := transport.On(t, transporttest.With(url, "partitions=3&batch_bytes=4096"))
	sink, inbox := f.Sink(), f.Receive()
	for round := range int64(5) {
		var batch []outbox.Message
		for i := range int64(300) {
			batch = append(batch, f.Message("s"+strconv.FormatInt(i%6, 10), round*50+i/6+1))
		}
		transporttest.Send(t, sink, batch...)
		cluster.ShufflePartitionLeaders()
	}
	assert.Len(t, cluster.PartitionInfos(f.Topic), 3)
	last := map[string]int64{}
	for _, m := range inbox.Wait(t, 1500) {
		last[m.Stream.ID]++
		require.Equal(t, last[m.Stream.ID], m.Version)
	}
}
