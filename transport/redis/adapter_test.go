package redis_test

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill-redisstream/pkg/redisstream"
	goredis "github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"

	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/internal/transporttest"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/watermill"
)

// adapted is watermill-redisstream behind package watermill's adapters, which it proves on a real broker.
func adapted(claimAfter time.Duration) transporttest.Transport {
	tr := native(claimAfter)
	tr.OneAtATime = true
	tr.Sink = func(url string) (outbox.Sink, error) {
		client := dial(url)
		publisher, err := redisstream.NewPublisher(redisstream.PublisherConfig{Client: client}, nil)
		return adaptedSink{watermill.NewSink(publisher), client}, err
	}
	tr.Source = func(url, group string, topics []string) (outbox.Source, error) {
		return adaptedSource{url, group, claimAfter, watermill.SourceConfig{Topics: topics}}, nil
	}
	return tr
}

func dial(url string) *goredis.Client {
	return goredis.NewClient(&goredis.Options{Addr: strings.TrimPrefix(url, "redis://"), ContextTimeoutEnabled: true, MaxRetries: -1, DialerRetries: 1})
}

type adaptedSink struct {
	*watermill.Sink
	client *goredis.Client
}

// Close leaves out the publisher's own, which would race with a call that was abandoned.
func (s adaptedSink) Close() error { return s.client.Close() }

type adaptedSource struct {
	url, group string
	claimAfter time.Duration
	config     watermill.SourceConfig
}

func (s adaptedSource) Deliver(ctx context.Context, sink outbox.Sink) error {
	client := dial(s.url)
	context.AfterFunc(ctx, func() { _ = client.Close() }) // only this interrupts a call on a silent connection
	subscriber, err := redisstream.NewSubscriber(redisstream.SubscriberConfig{
		Client: client, ConsumerGroup: s.group, MaxIdleTime: s.claimAfter, ClaimInterval: 250 * time.Millisecond,
		DisableIndefiniteInitialBlock: true, ShouldStopOnReadErrors: func(error) bool { return true },
	}, nil)
	if err != nil {
		return err
	}
	defer subscriber.Close()
	source, err := watermill.NewSource(subscriber, s.config)
	if err != nil {
		return err
	}
	return source.Deliver(ctx, sink)
}

func TestConformanceThroughTheWatermillAdapters(t *testing.T) {
	transporttest.Run(t, adapted(time.Second))
}

func TestSeveralSubscriptionsMakeBatches(t *testing.T) {
	url, client := start(t)
	tr := transport
	tr.Source = func(url, group string, topics []string) (outbox.Source, error) {
		return adaptedSource{url, group, time.Minute, watermill.SourceConfig{Topics: topics, Subscriptions: 8}}, nil
	}
	f, inbox := tr.On(t, url), &transporttest.Inbox{}
	transporttest.Send(t, f.Sink(), f.Messages("s", 200)...)
	var sizes []int
	stop := f.Subscribe("main", outbox.SinkFunc(func(ctx context.Context, batch []outbox.Message) []error {
		if sizes = append(sizes, len(batch)); len(sizes) == 1 {
			testdb.WaitFor(t, "every subscription to have an entry", func() bool { return pending(t, client, f).Count >= 3*8 })
		}
		return inbox.Publish(ctx, batch)
	}))
	inbox.Wait(t, 200)
	stop()
	assert.Greater(t, slices.Max(sizes), 1)
}
