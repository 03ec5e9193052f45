package redis_test

import (
	"context"
	"net/url"
	"slices"
	"testing"

	"github.com/ThreeDotsLabs/watermill-redisstream/pkg/redisstream"
	goredis "github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/internal/transporttest"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/redis"
)

func withParameter(text, name, value string) string {
	parsed, _ := url.Parse(text)
	query := parsed.Query()
	query.Set(name, value)
	parsed.RawQuery = query.Encode()
	return parsed.String()
}

var transport = transporttest.Transport{
	OneAtATime: true,
	Server:     func(t *testing.T) transporttest.Server { return testbroker.Get(t, testbroker.Redis) },
	Sink:       func(url string) (outbox.Sink, error) { return redis.NewSink(url) },
	Source: func(url, group string, topics []string) (outbox.Source, error) {
		return redis.NewSource(withParameter(url, "claim_after", "1s"), redis.SourceConfig{Group: group, Topics: topics})
	},
}

func TestConformance(t *testing.T) { transporttest.Run(t, transport) }

func start(t *testing.T) (url string, client *goredis.Client) {
	server := testbroker.Get(t, testbroker.Redis)
	client = goredis.NewClient(&goredis.Options{Addr: server.Addr()})
	t.Cleanup(func() { _ = client.Close() })
	return server.URL(), client
}

func TestTLSAndPassword(t *testing.T) {
	secure := testbroker.SecureURL(t, testbroker.Redis)
	secure.Scheme, secure.Path = "rediss", "/3"
	f := transport.On(t, secure.String())
	batch := f.Messages("s", 3)
	transporttest.Send(t, f.Sink(), batch...)
	assert.Equal(t, batch, f.Receive().Wait(t, len(batch)))

	wrongPassword, untrusted := *secure, *secure
	wrongPassword.User, untrusted.RawQuery = url.UserPassword(testbroker.User, testbroker.Password+"!"), ""
	for want, u := range map[string]url.URL{"WRONGPASS": wrongPassword, "certificate": untrusted} {
		sink := transport.On(t, u.String()).Sink()
		results := sink.Publish(t.Context(), batch)
		transporttest.RequireOutage(t, len(batch), results)
		assert.ErrorContains(t, results[0], want)
		assert.ErrorContains(t, sink.(*redis.Sink).Ping(t.Context()), want)
	}
}

func TestWatermillsSubscriberReadsWhatTheSinkWrites(t *testing.T) {
	url, client := start(t)
	f := transport.On(t, url)
	sent := f.Message("s", 1)
	sent.Headers = map[string]string{"trace": "1"}
	transporttest.Send(t, f.Sink(), sent)
	subscriber, err := redisstream.NewSubscriber(redisstream.SubscriberConfig{Client: client, ConsumerGroup: "stock"}, nil)
	require.NoError(t, err)
	defer subscriber.Close()
	messages, err := subscriber.Subscribe(t.Context(), f.Topic)
	require.NoError(t, err)
	got := <-messages
	assert.Equal(t, []any{sent.ID, sent.Payload, "1", sent.Type}, []any{got.UUID, []byte(got.Payload), got.Metadata["trace"], got.Metadata["ce_type"]})
}

func TestAForeignEntryIsPassedOnWithADefect(t *testing.T) {
	url, client := start(t)
	f := transport.On(t, url)
	require.NoError(t, client.XAdd(t.Context(), &goredis.XAddArgs{Stream: f.Topic, Values: []string{"payload", "p", "colour", "red"}}).Err())
	transporttest.Send(t, f.Sink(), f.Message("s", 1))
	got := f.Receive().Wait(t, 2)
	assert.Contains(t, got[0].Defect, "id is empty")
	assert.Equal(t, []string{"p", "red"}, []string{string(got[0].Payload), got[0].Headers["field_colour"]})
	assert.Equal(t, f.Message("s", 1), got[1])
}

func TestTheSourceOutlastsAServerThatLostItsData(t *testing.T) {
	url, client := start(t)
	f := transport.On(t, url)
	sink, inbox := f.Sink(), f.Receive()
	transporttest.Send(t, sink, f.Message("s", 1))
	inbox.Wait(t, 1)
	require.NoError(t, client.FlushAll(t.Context()).Err())
	transporttest.Send(t, sink, f.Message("s", 2))
	inbox.Wait(t, 2)
}

func TestSeveralSubscriptionsMakeBatches(t *testing.T) {
	url, client := start(t)
	f, inbox := transport.On(t, withParameter(url, "subscriptions", "8")), &transporttest.Inbox{}
	transporttest.Send(t, f.Sink(), f.Messages("s", 200)...)
	var sizes []int
	stop := f.Subscribe("main", outbox.SinkFunc(func(ctx context.Context, batch []outbox.Message) []error {
		if sizes = append(sizes, len(batch)); len(sizes) == 1 {
			testdb.WaitFor(t, "every subscription to have an entry", func() bool {
				return client.XPending(ctx, f.Topic, "main_"+f.Topic).Val().Count >= 3*8
			})
		}
		return inbox.Publish(ctx, batch)
	}))
	inbox.Wait(t, 200)
	stop()
	assert.Greater(t, slices.Max(sizes), 1)
}
