package relay_test

import (
	"context"
	"log/slog"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
)

func TestRewindingKeepsALateCommitThatWasNotYetSent(t *testing.T) {
	store := testdb.Open(t, testdb.PostgresURL(t))
	drained := func() (ids []string) {
		sink := outbox.SinkFunc(func(_ context.Context, batch []outbox.Message) []error {
			for _, m := range batch {
				ids = append(ids, m.ID)
			}
			return nil
		})
		r, err := relay.New(store, relay.Config{Logger: slog.New(slog.DiscardHandler)}, relay.Route{Name: "main", Sink: sink})
		require.NoError(t, err)
		require.NoError(t, r.Drain(t.Context()))
		return ids
	}
	quick := outbox.Stream{Type: "order", ID: "quick"}
	testdb.Append(t, store, quick, outbox.Raw{ID: "1", Type: "noted"})
	slow, err := store.DB().BeginTx(t.Context(), nil)
	require.NoError(t, err)
	defer slow.Rollback()
	_, err = store.Append(t.Context(), slow, outbox.Stream{Type: "order", ID: "slow"}, outbox.NewStream, outbox.Raw{ID: "2", Type: "noted"})
	require.NoError(t, err)
	testdb.Append(t, store, quick, outbox.Raw{ID: "3", Type: "noted"}, outbox.Raw{ID: "4", Type: "noted"})
	require.Equal(t, []string{"1", "3", "4"}, drained())
	require.NoError(t, slow.Commit())

	require.NoError(t, relay.Rewind(t.Context(), store, "main", 3))
	require.Equal(t, []string{"2", "3", "4"}, drained())
	require.NoError(t, relay.Rewind(t.Context(), store, "main", 3))
	require.Equal(t, []string{"4"}, drained())
}
