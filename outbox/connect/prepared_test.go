package connect_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
)

func TestAnAppendStaysPreparedOnlyOnADirectConnection(t *testing.T) {
	direct := testdb.OwnServer(t, "fsync=off").URL("postgres")
	for url, want := range map[string]int{direct: 1, testbroker.NewProxy(t, direct).URL: 0} {
		store := testdb.Open(t, url)
		store.DB().SetMaxOpenConns(1)
		for range 2 {
			testdb.Append(t, store, outbox.Stream{Type: "order", ID: "1"}, outbox.Raw{Type: "noted"})
		}
		var prepared int
		require.NoError(t, store.DB().QueryRow(`SELECT count(*) FROM pg_prepared_statements`).Scan(&prepared))
		require.Equal(t, want, prepared)
	}
}
