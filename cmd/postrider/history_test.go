package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
)

func TestHistoryIsExportedImportedPrunedAndErased(t *testing.T) {
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		from, to := newURL(), newURL()
		source, store := testdb.Open(t, from), testdb.Open(t, to)
		testdb.Append(t, source, order("1"), event("a"), outbox.Raw{Type: "order.stated", Baseline: true})
		testdb.Append(t, source, order("2"), outbox.Raw{Type: "order.noted", Payload: []byte("private")})

		exported := succeed(t, "export", "--db", from)
		require.Equal(t, 3, strings.Count(exported, "\n"))
		require.Equal(t, 1, strings.Count(succeed(t, "export", "--db", from, "acme/order/2"), "\n"))
		require.Empty(t, succeed(t, "export", "--db", from, "--tenant", "globex"))

		bad := run(t, "import", "--db", to, writeFile(t, "bad.jsonl", exported+"{\n"))
		require.Equal(t, cli.ExitFailed, bad.status)
		require.Contains(t, bad.stderr, "nothing was imported: line 4")
		file := writeFile(t, "history.jsonl", exported)
		require.Equal(t, archive.Imported{Events: 3}, decoded[archive.Imported](t, "import", "--db", to, file))
		require.Contains(t, succeed(t, "import", "--db", to, file), "Imported 0 events")

		_, err := sqldb.Of(store).Exec(t.Context(), `UPDATE postrider.messages SET stored_at = 0`)
		require.NoError(t, err)
		require.Contains(t, succeed(t, "prune", "--db", to, "--older-than", "1h", "--dry-run"), "Would delete 1 message")
		require.Contains(t, succeed(t, "prune", "--db", to, "--older-than", "1h"), "Deleted 1 message")

		for _, args := range [][]string{{"prune"}, {"export", "order/2"}, {"import", file + ".missing"}, {"erase", "acme/order/2"},
			{"erase", "--reason", "r"}, {"erase", "acme/order/2", "--tenant", "acme", "--reason", "r"}} {
			require.Equal(t, cli.ExitUsage, run(t, append(args, "--db", to)...).status, args)
		}
		require.Equal(t, cli.ExitNotFound, run(t, "erase", "--db", to, "acme/order/9", "--reason", "a typo").status)
		require.Contains(t, succeed(t, "export", "--db", to), "private")
		erased := succeed(t, "erase", "--db", to, "acme/order/2", "--reason", "request 7")
		require.Contains(t, erased, "Erased 1 message in 1 stream")
		require.Contains(t, erased, "  - exported files, backups and logs")
		require.NotContains(t, succeed(t, "export", "--db", to), "private")
		require.EqualValues(t, 2, decoded[archive.Erasure](t, "erase", "--db", to, "--tenant", "acme", "--reason", "left").Streams)

		require.NoError(t, sqldb.Of(store).View(t.Context(), func(tx *sqldb.Tx) error {
			actions, err := sqldb.Column[string](tx, `SELECT verb || ': ' || target || ': ' || reason FROM postrider.actions ORDER BY seq`)
			require.Equal(t, []string{"import: history.jsonl: ", "prune: older than 1h0m0s: ", "erase: acme/order/2: request 7", "erase: tenant acme: left"}, actions)
			return err
		}))
	})
}
