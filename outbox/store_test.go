package outbox_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/connect"
)

func open(t testing.TB, url string, config outbox.Config) *outbox.Store {
	store, err := connect.Open(url, config)
	require.NoError(t, err)
	t.Cleanup(func() { _ = store.Close() })
	return store
}

func TestManyProcessesMigrateAndAppendAtOnce(t *testing.T) {
	const variable, processes, rounds = "POSTRIDER_TEST_MIGRATING_CHILD", 6, 4
	if os.Getenv(variable) != "" {
		for urls := bufio.NewScanner(os.Stdin); urls.Scan(); {
			store := open(t, urls.Text(), outbox.Config{})
			require.NoError(t, store.Migrate(t.Context()))
			testdb.Append(t, store, order(1), named("started"))
			fmt.Println("done")
		}
		return
	}
	var inputs []io.Writer
	var outputs []*bufio.Reader
	for range processes {
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), variable+"=1")
		input, err := child.StdinPipe()
		require.NoError(t, err)
		output, err := child.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, child.Start())
		t.Cleanup(func() { _ = child.Wait() })
		inputs, outputs = append(inputs, input), append(outputs, bufio.NewReader(output))
	}
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		for range rounds {
			url := newURL()
			for _, input := range inputs {
				fmt.Fprintln(input, url)
			}
			for _, output := range outputs {
				if line, _ := output.ReadString('\n'); line != "done\n" {
					rest, _ := io.ReadAll(output)
					t.Fatal(line, string(rest))
				}
			}
			store := open(t, url, outbox.Config{})
			require.Len(t, testdb.ReadAll(t, store), processes)
			require.Equal(t, 1, value[int](t, store, `SELECT count(*) FROM postrider.migrations WHERE version = 1`))
		}
	})
}

func TestMigratingDoesNotWaitForALiveWriterOrUndoANewerBuild(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		run(t, store.DB(), sqldb.Of(store).Rewrite(`INSERT INTO postrider.migrations VALUES (999)`))
		tx := pending(t, store, order(1), named("a"))
		require.NoError(t, store.Migrate(t.Context()))
		require.NoError(t, tx.Commit())
	})
}

func TestTwoInstallationsShareADatabaseAndNothingElse(t *testing.T) {
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		url := newURL()
		first, second := testdb.Open(t, url), open(t, url, outbox.Config{Schema: "order"}) // a keyword
		_, err := second.Heads(t.Context(), outbox.Selection{}, outbox.Stream{})
		require.ErrorIs(t, err, sqldb.ErrNotMigrated)

		// This one is migrated as a user's own tool would do it.
		require.NoError(t, begin(t, second, second.MigrationSQL(0)).Commit())
		require.NoError(t, second.Migrate(t.Context()))
		require.Empty(t, second.MigrationSQL(999))

		tx := pending(t, first, order(1), outbox.Raw{ID: "same", Type: "first"})
		require.NoError(t, add(t, second, tx, order(1), outbox.Raw{ID: "same", Type: "second"}).Commit())
		for want, store := range map[string]*outbox.Store{"first": first, "second": second} {
			log := testdb.ReadAll(t, store)
			require.Equal(t, []string{want}, names(log))
			require.Equal(t, [2]int64{1, 1}, [2]int64{log[0].Version, log[0].Position})
		}
	})
}

func TestBadSettingsAreNamedAndPasswordsAreNot(t *testing.T) {
	for want, config := range map[string]outbox.Config{
		"Schema": {Schema: `a"; DROP`}, "MaxPayloadBytes": {MaxPayloadBytes: -1}, "ListenURL": {ListenURL: "postgres://"},
	} {
		_, err := connect.Open(testdb.SQLiteURL(t), config)
		require.ErrorContains(t, err, want)
	}
	for _, url := range []string{"", "sqlite:", "sqlite::memory:", "mysql://u:hunter2@h/d", "postgres://u:hunter2%zz@h/d", "postgres://u:hunter2/@h/d", "postgres:u:hunter2@h"} {
		_, err := connect.Open(url, outbox.Config{})
		require.Error(t, err, url)
		require.NotContains(t, err.Error(), "hunter2")
	}
	odd := t.TempDir() + "/a b?c#d%20.db"
	testdb.Open(t, " SQLite:"+odd+"\n")
	require.FileExists(t, odd)
}

func TestConnectingToASilentServerEndsWithTheContext(t *testing.T) {
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer silent.Close()
	store := open(t, "postgres://u@"+silent.Addr().String()+"/d?sslmode=disable&connect_timeout=3600", outbox.Config{})
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	result := make(chan error, 1)
	go func() { result <- store.Migrate(ctx) }()
	socket, err := silent.Accept()
	require.NoError(t, err)
	defer socket.Close()
	_, err = socket.Read(make([]byte, 1)) // the handshake has begun
	require.NoError(t, err)
	cancel()
	testdb.WaitFor(t, "the attempt to end", func() bool { return len(result) > 0 })
	require.ErrorIs(t, <-result, context.Canceled)
}

func TestAServerWithNoTLSIsReachedOnlyIfTLSIsNotRequired(t *testing.T) {
	url, _, _ := strings.Cut(testdb.OwnServer(t).URL("postgres"), "?")
	testdb.Open(t, url)
	store, err := connect.Open(url+"?sslmode=require", outbox.Config{})
	require.NoError(t, err)
	defer store.Close()
	require.ErrorContains(t, store.Migrate(t.Context()), "sslmode=disable")
}

func fetchNames(t *testing.T, store *outbox.Store, spans ...outbox.Span) (batches [][]string) {
	require.NoError(t, store.Fetch(t.Context(), spans, func(batch []outbox.Message) error {
		batches = append(batches, names(batch))
		return nil
	}))
	return batches
}

func TestFetchServesSpansInBoundedBatches(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		testdb.Append(t, store, order(1), named("a"), named("b"), named("c"))
		testdb.Append(t, store, order(2), many(2500, named("small"))...)
		testdb.Append(t, store, order(3), many(5, outbox.Raw{Type: "large", Payload: make([]byte, 1<<20)})...)
		span := func(id int, from, to int64) outbox.Span { return outbox.Span{Stream: order(id), From: from, To: to} }
		require.Equal(t, [][]string{strings.Fields("small b c a b c a")},
			fetchNames(t, store, span(2, 2500, 9999), span(1, 2, 0), span(404, 1, 0), span(1, 4, 0), span(1, 3, 2), span(1, -5, 0), span(1, 1, 1)))
		var sizes []int
		for _, batch := range fetchNames(t, store, span(1, 1, 0), span(2, 1, 0), span(3, 1, 0), span(1, 1, 0)) {
			sizes = append(sizes, len(batch))
		}
		require.Equal(t, []int{2000, 503 + 4, 1 + 3}, sizes)

		run(t, store.DB(), sqldb.Of(store).Rewrite(`DELETE FROM postrider.messages WHERE type = 'b'`))
		err := store.Fetch(t.Context(), []outbox.Span{span(1, 1, 0)}, func([]outbox.Message) error { return nil })
		require.ErrorContains(t, err, "version 2 of stream \"acme/order/1\" is missing")
	})
}

func TestHeadsComeInPagesInByteOrder(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		streams := []outbox.Stream{{"", "a", "1"}, {"B", "a", "1"}, {"a", "a", "10"}, {"a", "a", "9"}, {"a", "b", "1"}, {"é", "a", "1"}}
		for _, stream := range streams {
			testdb.Append(t, store, stream, named("x"), named("y"))
		}
		list := func(selection outbox.Selection, after outbox.Stream) (found []outbox.Stream) {
			heads, err := store.Heads(t.Context(), selection, after)
			require.NoError(t, err)
			for _, head := range heads {
				require.Equal(t, outbox.Head{Stream: head.Stream, Version: 2, Oldest: 1, UpdatedAt: head.UpdatedAt}, head)
				require.Negative(t, after.Compare(head.Stream))
				found, after = append(found, head.Stream), head.Stream
			}
			return found
		}
		require.Equal(t, streams, list(outbox.Selection{}, outbox.Stream{}))
		require.Equal(t, streams[3:], list(outbox.Selection{}, streams[2]))
		require.Equal(t, streams[2:4], list(outbox.Selection{Tenants: []string{"a"}, StreamTypes: []string{"a"}}, outbox.Stream{}))
	})
}
