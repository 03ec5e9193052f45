package main

import (
	"maps"
	"slices"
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
		for _, typo := range [][]string{{"--tenant", "globex"}, {"--stream-type", "orders"}, {"acme/order/2", "acme/order/9"}} {
			require.Equal(t, cli.ExitNotFound, run(t, append([]string{"export", "--db", from}, typo...)...).status, typo)
		}
		require.Empty(t, succeed(t, "export", "--db", to))

		bad := run(t, "import", "--db", to, writeFile(t, "bad.jsonl", exported+"{\n"))
		require.Equal(t, cli.ExitFailed, bad.status)
		require.Contains(t, bad.stderr, "nothing was imported: line 4")
		file := writeFile(t, "history.jsonl", exported)
		require.Equal(t, archive.Imported{Events: 3}, decoded[archive.Imported](t, "import", "--db", to, file))
		require.Contains(t, succeed(t, "import", "--db", to, file), "Imported 0 events")

		_, err := sqldb.Of(store).Exec(t.Context(), `UPDATE postrider.messages SET stored_at = 0`)
		require.NoError(t, err)
		require.Contains(t, succeed(t, "prune", "--db", to, "--older-than", "90d", "--dry-run"), "Would delete 1 message")
		require.Contains(t, succeed(t, "prune", "--db", to, "--older-than", "1h"), "Deleted 1 message")
		require.Contains(t, succeed(t, "prune", "--db", to, "--older-than", "1h"), "unless a later baseline or snapshot covers")
		require.Contains(t, succeed(t, "export", "--db", to, "acme/order/1"), `"pruned"`)
		require.Contains(t, run(t, "relay", "--db", to, "--to=stdout", "--drain").stderr, "--cross-pruned")

		for _, args := range [][]string{{"prune"}, {"export", "order/2"}, {"export", "--tenant="}, {"export", "--stream-type="},
			{"import", file + ".missing"}, {"erase", "acme/order/2"},
			{"erase", "--reason", "r"}, {"erase", "acme/order/2", "--tenant", "acme", "--reason", "r"}} {
			require.Equal(t, cli.ExitUsage, run(t, append(args, "--db", to)...).status, args)
		}
		require.Equal(t, cli.ExitNotFound, run(t, "erase", "--db", to, "acme/order/9", "--reason", "a typo").status)
		require.Contains(t, succeed(t, "export", "--db", to), "private")
		erased := succeed(t, "erase", "--db", to, "acme/order/2", "--reason", "request 7")
		require.Contains(t, erased, "Erased 1 message in 1 stream")
		require.Contains(t, erased, "  - exported files, backups and logs")
		require.NotContains(t, succeed(t, "export", "--db", to), "private")
		require.Regexp(t, `order.noted .*\n +log +erased `, succeed(t, "trace", "--db", to, "acme/order/2"))
		require.Contains(t, run(t, "trace", "--db", to, "order/2").stderr, "a stream with no tenant is /order/2")
		require.EqualValues(t, 2, decoded[archive.Erasure](t, "erase", "--db", to, "--tenant", "acme", "--reason", "left").Streams)

		require.NoError(t, sqldb.Of(store).View(t.Context(), func(tx *sqldb.Tx) error {
			actions, err := tx.Column[string](`SELECT verb || ': ' || target || ': ' || reason FROM postrider.actions ORDER BY seq`)
			require.Equal(t, []string{"import: history.jsonl: ", "prune: older than 1h0m0s: ", "erase: acme/order/2: request 7", "erase: tenant acme: left"}, actions)
			return err
		}))
	})
}

// agedOrders appends two messages that a baseline covers, and makes all three old.
func agedOrders(t *testing.T, store *outbox.Store) {
	testdb.Append(t, store, order("1"), event("a"), event("b"), outbox.Raw{ID: "c", Type: "order.stated", Baseline: true})
	_, err := sqldb.Of(store).Exec(t.Context(), `UPDATE postrider.messages SET stored_at = 0`)
	require.NoError(t, err)
}

func usageOf(t *testing.T, db string) archive.Usage {
	status := decoded[struct{ Usage map[string]archive.Usage }](t, "status", "--db", db)
	require.Len(t, status.Usage, 1)
	return slices.Collect(maps.Values(status.Usage))[0]
}

func TestTheRelayPrunesNothingBeforeItsRoutesHaveCursors(t *testing.T) {
	db := testdb.PostgresURL(t)
	store := testdb.Open(t, db)
	agedOrders(t, store)
	// An uncommitted row of the same name keeps the route from registering.
	rival, err := store.DB().BeginTx(t.Context(), nil)
	require.NoError(t, err)
	defer rival.Rollback()
	_, err = rival.Exec(`INSERT INTO postrider.routes (name, selection, cursor, position, settled) VALUES ('default', '', '', 0, 0)`)
	require.NoError(t, err)

	p := start(t, "relay", "--db", db, "--to=stdout", "--retention-older-than=1s", "--database-timeout=1s")
	p.until("the route to time out", func() bool { return strings.Contains(p.stderr.String(), "route=default") })
	require.Zero(t, usageOf(t, db).PrunedTo)
	require.NoError(t, rival.Rollback())
	p.until("a prune", func() bool { return usageOf(t, db).PrunedTo == 2 && len(p.sent()) >= 3 })
}

func TestADrainPrunesAndStatusSaysWhoHoldsItBack(t *testing.T) {
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		db := newURL()
		store := testdb.Open(t, db)
		drain := func(args ...string) {
			require.Zero(t, start(t, append([]string{"relay", "--db", db, "--to=stdout", "--drain"}, args...)...).wait())
		}
		drain("--name=slow")
		agedOrders(t, store)
		drain("--retention-older-than=1h")
		usage := usageOf(t, db)
		require.Zero(t, usage.PrunedTo)
		require.Equal(t, "slow", usage.HeldBackBy)
		require.True(t, slices.ContainsFunc(usage.Tables, func(table archive.TableSize) bool { return table.Name == "messages" && table.Bytes > 0 }))
		require.Regexp(t, `\d KiB +\w+ [\d.]+ KiB +0 +slow\n`, succeed(t, "status", "--db", db))

		drain("--name=slow", "--retention-older-than=1h")
		require.EqualValues(t, 2, usageOf(t, db).PrunedTo)
		require.Equal(t, cli.ExitUsage, run(t, "relay", "--db", db, "--to=stdout", "--drain", "--retention-older-than=-1h").status)
	})
}
