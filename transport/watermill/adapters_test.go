package watermill_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/watermill"
)

func TestMain(m *testing.M) {
	testdb.ExamplesNeed(testdb.Program("initdb"))
	testdb.Main(m)
}

type publisherFunc func(topic string, messages ...*message.Message) error

func (f publisherFunc) Publish(topic string, messages ...*message.Message) error {
	return f(topic, messages...)
}
func (publisherFunc) Close() error { return nil }

type subscriberFunc func() (<-chan *message.Message, error)

func (f subscriberFunc) Subscribe(context.Context, string) (<-chan *message.Message, error) {
	return f()
}
func (subscriberFunc) Close() error { return nil }

func TestSinkReportsEachTopicOnItsOwn(t *testing.T) {
	var sent [][]string
	sink := watermill.NewSink(publisherFunc(func(topic string, messages ...*message.Message) error {
		ids := message.Messages(messages).IDs()
		switch {
		case topic == "down":
			return errors.New("no route")
		case slices.Contains(ids, "huge"):
			return outbox.Permanent(errors.New("too large"))
		}
		sent = append(sent, ids)
		return nil
	}))
	results := sink.Publish(t.Context(), []outbox.Message{
		{ID: "a", Topic: "up"}, {ID: "b", Topic: "down"}, {ID: "c", Topic: "up"}, {ID: "huge", Topic: "picky"}, {ID: "d", Topic: "picky"}})
	assert.ElementsMatch(t, [][]string{{"a", "c"}, {"d"}}, sent)
	assert.NoError(t, errors.Join(results[0], results[2], results[4]))
	assert.True(t, retry.IsOutage(results[1]))
	assert.True(t, outbox.IsPermanent(results[3]))
}

func TestSinkReturnsWhileThePublisherHangs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls atomic.Int32
		release := make(chan struct{})
		sink := watermill.NewSink(publisherFunc(func(string, ...*message.Message) error {
			calls.Add(1)
			<-release
			return nil
		}))
		batch := []outbox.Message{{ID: "a", Topic: "t"}}
		for range 100 {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			assert.True(t, retry.IsOutage(sink.Publish(ctx, batch)[0]))
			cancel()
		}
		assert.EqualValues(t, 16, calls.Load(), "hung calls are bounded")
		close(release)
		assert.Nil(t, sink.Publish(t.Context(), batch))
	})
}

func TestSinkReportsWhatASlowPublisherGotThrough(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sink := watermill.NewSink(publisherFunc(func(_ string, messages ...*message.Message) error {
			time.Sleep(time.Duration(len(messages)) * 40 * time.Millisecond)
			return nil
		}))
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
		defer cancel()
		results := sink.Publish(ctx, make([]outbox.Message, 2000))
		assert.Equal(t, 700, slices.IndexFunc(results, retry.IsOutage))
		assert.NotContains(t, results[700:], nil)
		time.Sleep(time.Minute) // for the call that was abandoned
	})
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func TestSourceGathersBatchesAndAcknowledgesOnlyWhatIsAccepted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		arrivals := make(chan *message.Message, 10)
		var sent []*message.Message
		send := func(n int) {
			for range n {
				sent = append(sent, message.NewMessage(fmt.Sprint(len(sent)), nil))
				arrivals <- sent[len(sent)-1]
			}
			synctest.Wait()
		}
		source, err := watermill.NewSource(subscriberFunc(func() (<-chan *message.Message, error) { return arrivals, nil }),
			watermill.SourceConfig{Topics: []string{"t"}, BatchSize: 4})
		require.NoError(t, err)
		offered, answers := make(chan int, 10), make(chan []error)
		stop := testdb.Background(t, func(ctx context.Context) error {
			return source.Deliver(ctx, outbox.SinkFunc(func(ctx context.Context, batch []outbox.Message) []error {
				offered <- len(batch)
				select {
				case results := <-answers:
					return results
				case <-ctx.Done():
					return outbox.FailAll(len(batch), ctx.Err())
				}
			}))
		})

		send(1)
		assert.Equal(t, 1, <-offered, "a batch does not wait to fill")
		send(5)
		answers <- nil
		assert.Equal(t, 4, <-offered)
		answers <- []error{nil, errors.New("not now"), nil, nil}
		assert.Equal(t, 1, <-offered, "what failed is offered again")
		assert.False(t, closed(sent[2].Acked()))
		answers <- nil
		assert.Equal(t, 1, <-offered)
		stop()
		for i, m := range sent {
			assert.Equal(t, i < 5, closed(m.Acked()), i)
			assert.Equal(t, i == 5, closed(m.Nacked()), i)
		}
	})
}

func TestSourceSubscribesAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		calls, m := 0, message.NewMessage("a", nil)
		source, err := watermill.NewSource(subscriberFunc(func() (<-chan *message.Message, error) {
			messages := make(chan *message.Message, 1)
			switch calls++; calls {
			case 1:
				return nil, errors.New("down")
			case 2:
				close(messages)
			default:
				messages <- m
			}
			return messages, nil
		}), watermill.SourceConfig{Topics: []string{"t"}, Logger: slog.New(slog.DiscardHandler)})
		require.NoError(t, err)
		testdb.Background(t, func(ctx context.Context) error {
			return source.Deliver(ctx, outbox.SinkFunc(func(context.Context, []outbox.Message) []error { return nil }))
		})
		<-m.Acked()
		assert.Equal(t, 3, calls)
	})
}

func TestSourceNamesBadSettings(t *testing.T) {
	for want, config := range map[string]watermill.SourceConfig{
		"Topics":        {Topics: []string{""}},
		"Subscriptions": {Topics: []string{"t"}, Subscriptions: -1},
		"BatchSize":     {Topics: []string{"t"}, BatchSize: -1},
	} {
		_, err := watermill.NewSource(subscriberFunc(nil), config)
		assert.ErrorContains(t, err, want)
	}
}
