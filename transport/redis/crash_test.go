package redis_test

import (
	"context"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/internal/transporttest"
	"github.com/postrider/postrider/outbox"
)

func TestTheGateUndoesOvertakingAfterACrash(t *testing.T) {
	t.Run("native", func(t *testing.T) { overtakeAfterACrash(t, native(time.Minute)) })
	t.Run("adapted", func(t *testing.T) { overtakeAfterACrash(t, adapted(time.Minute)) })
}

func overtakeAfterACrash(t *testing.T, tr transporttest.Transport) {
	url, client := start(t)
	ctx, f := t.Context(), tr.On(t, url)
	for version := range int64(6) {
		transporttest.Send(t, f.Sink(), f.Message("s", version+1))
	}
	var applied []int64
	c, err := consumer.New(testdb.Open(t, testdb.SQLiteURL(t)), consumer.Config{Name: "report", Handlers: []consumer.Handler{
		consumer.HandleRaw(f.Message("s", 1).Type, func(_ context.Context, _ *consumer.Tx, m outbox.Message) error {
			applied = append(applied, m.Version)
			return nil
		}),
	}})
	require.NoError(t, err)

	// A member takes versions 1 to 3, commits the first, and dies having acknowledged none.
	require.NoError(t, client.XGroupCreate(ctx, f.Topic, "report", "0").Err())
	taken, err := client.XReadGroup(ctx, &goredis.XReadGroupArgs{Group: "report", Consumer: "crashed", Streams: []string{f.Topic, ">"}, Count: 3}).Result()
	require.NoError(t, err)
	require.Nil(t, c.Publish(ctx, []outbox.Message{f.Message("s", 1)}))

	source, err := tr.Source(url, "report", []string{f.Topic})
	require.NoError(t, err)
	stop := testdb.Background(t, func(ctx context.Context) error { return c.Run(ctx, source) })
	testdb.WaitFor(t, "versions 4 to 6 to overtake", func() bool { return c.Stats().Held == 3 })

	// Age the pending entries, in place of waiting for claim_after.
	for _, entry := range taken[0].Messages {
		require.NoError(t, client.Do(ctx, "XCLAIM", f.Topic, "report", "crashed", 0, entry.ID, "IDLE", 3_600_000).Err())
	}
	testdb.WaitFor(t, "every entry to be acknowledged and applied", func() bool {
		return client.XPending(ctx, f.Topic, "report").Val().Count == 0 && c.Stats().Applied == 6
	})
	stop()
	assert.Equal(t, []int64{1, 2, 3, 4, 5, 6}, applied)
	assert.Positive(t, c.Stats().Duplicates, "version 1 came again")
}
