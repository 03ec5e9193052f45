package broker_test

import (
	"context"
	"errors"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/broker"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/outbox"
)

func TestASessionThatWorkedEndsTheBackoff(t *testing.T) {
	for name, work := range map[string]func(context.Context, outbox.Sink){
		"got a message": func(ctx context.Context, sink outbox.Sink) { sink.Publish(ctx, make([]outbox.Message, 1)) },
		"stayed up":     func(context.Context, outbox.Sink) { time.Sleep(10 * time.Second) },
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, stop := context.WithCancel(t.Context())
			defer stop()
			var waits []time.Duration
			ended := time.Now()
			config := broker.SourceConfig{Group: "g", Topics: []string{"t"}, Logger: slog.New(slog.DiscardHandler)}
			source, err := broker.NewSource("test", config, broker.NotEmpty, func(ctx, _ context.Context, _ broker.SourceConfig, sink outbox.Sink) error {
				switch waits = append(waits, time.Since(ended)); len(waits) {
				case 20:
					work(ctx, sink)
				case 21:
					stop()
				}
				ended = time.Now()
				return errors.New("cut")
			})
			require.NoError(t, err)
			require.NoError(t, source.Deliver(ctx, outbox.SinkFunc(func(context.Context, []outbox.Message) []error { return nil })))
			assert.GreaterOrEqual(t, waits[19], retry.Outage.Max/2, name)
			assert.LessOrEqual(t, waits[20], retry.Outage.Min, name)
		})
	}
}
