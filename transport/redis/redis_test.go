package redis_test

import (
	"cmp"
	"context"
	"errors"
	"net/url"
	"os/exec"
	"testing"
	"time"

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

func TestMain(m *testing.M) {
	testdb.ExamplesNeed(exec.LookPath("redis-server"))
	m.Run()
}

func native(claimAfter time.Duration) transporttest.Transport {
	return transporttest.Transport{
		Server: func(t *testing.T) transporttest.Server { return testbroker.Get(t, testbroker.Redis) },
		Sink:   func(url string) (outbox.Sink, error) { return redis.NewSink(url) },
		Source: func(url, group string, topics []string) (outbox.Source, error) {
			return redis.NewSource(transporttest.With(url, "claim_after="+claimAfter.String()), redis.SourceConfig{Group: group, Topics: topics})
		},
	}
}

// No test that passes with this waits for claim_after.
var transport = native(time.Hour)

func TestConformance(t *testing.T) { transporttest.Run(t, native(time.Second)) }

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

func TestAStreamThatRefusesHoldsUpNoOther(t *testing.T) {
	url, client := start(t)
	f := transport.On(t, url)
	require.NoError(t, client.Set(t.Context(), "taken", "not a stream", 0).Err())
	batch := f.Messages("s", 2)
	batch[0].Topic = "taken"
	results := f.Sink().Publish(t.Context(), batch)
	require.Len(t, results, 2)
	transporttest.RequireOutage(t, 1, results[:1])
	assert.ErrorContains(t, results[0], `topic "taken": WRONGTYPE`)
	assert.NoError(t, results[1])
}

func TestAMemberThatStopsHandsOverAtOnce(t *testing.T) {
	url, client := start(t)
	f := transport.On(t, url)
	sent := f.Messages("s", 2500)
	transporttest.Send(t, f.Sink(), sent...)
	stop := f.Subscribe("main", away)
	testdb.WaitFor(t, "a batch to be taken", func() bool { return pending(t, client, f).Count >= 2000 })
	stop()

	inbox := &transporttest.Inbox{}
	stop = f.Subscribe("main", inbox)
	assert.Equal(t, sent, inbox.Wait(t, len(sent)))
	stop()
	assert.Zero(t, pending(t, client, f).Count)
}

func TestKeepsABatchWhileTheSinkIsAway(t *testing.T) {
	url, client := start(t)
	f := native(time.Second).On(t, url)
	transporttest.Send(t, f.Sink(), f.Message("s", 1))
	f.Subscribe("main", away)
	var last time.Duration
	testdb.WaitFor(t, "the entry's age to start again", func() bool {
		entries := client.XPendingExt(t.Context(), &goredis.XPendingExtArgs{Stream: f.Topic, Group: "main_" + f.Topic, Start: "-", End: "+", Count: 1}).Val()
		if len(entries) == 0 {
			return false
		}
		defer func() { last = entries[0].Idle }()
		return entries[0].Idle < last
	})
}

var away = outbox.SinkFunc(func(_ context.Context, batch []outbox.Message) []error {
	return outbox.FailAll(len(batch), outbox.Unavailable(errors.New("the database is away"), 0))
})

func pending(t *testing.T, client *goredis.Client, f *transporttest.Fixture) *goredis.XPending {
	return cmp.Or(client.XPending(t.Context(), f.Topic, "main_"+f.Topic).Val(), &goredis.XPending{})
}
