//go:build unix

package main

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
)

func (p *process) signal(signal os.Signal) { require.NoError(p.t, p.command.Process.Signal(signal)) }

func (p *process) leads(route admin.Route) bool {
	return strings.Contains(route.Leader, fmt.Sprintf("/%d/", p.command.Process.Pid))
}

func onlyRoute(t *testing.T, db string) admin.Route {
	return decoded[admin.Status](t, "status", "--db", db).Routes[0]
}

// stalled returns a pipe's ends, and stores a message too large for it to buffer.
func stalled(t *testing.T, store *outbox.Store) (reader, writer *os.File) {
	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = reader.Close(), writer.Close() })
	testdb.Append(t, store, order("1"), outbox.Raw{ID: "large", Type: "blob", Payload: []byte(strings.Repeat("x", 1<<20))})
	return reader, writer
}

func TestAFrozenLeaderIsFencedOutWhenItWakes(t *testing.T) {
	db := testdb.PostgresURL(t)
	store := testdb.Open(t, db)
	reader, writer := stalled(t, store)
	a := startWriting(t, writer, "relay", "--db", db, "--to=stdout")
	_, err := reader.Read(make([]byte, 1)) // a is now in the middle of a publish
	require.NoError(t, err)
	a.signal(syscall.SIGSTOP)

	b := start(t, "relay", "--db", db, "--to=stdout")
	testdb.Append(t, store, order("1"), event("next"))
	b.until("b to advance", func() bool { return onlyRoute(t, db).Position == 2 })

	// From here on, the database notes any write that moves the cursor back.
	_, err = store.DB().Exec(`CREATE TABLE regressions (position bigint);
		CREATE RULE note AS ON UPDATE TO postrider.routes WHERE new.position < old.position DO ALSO INSERT INTO regressions VALUES (new.position)`)
	require.NoError(t, err)
	go func() { _, _ = io.Copy(io.Discard, reader) }()
	a.signal(syscall.SIGCONT)
	a.untilLogged("stepped down")

	var regressions int
	require.NoError(t, store.DB().QueryRow(`SELECT count(*) FROM regressions`).Scan(&regressions))
	assert.Zero(t, regressions)
	route := onlyRoute(t, db)
	assert.True(t, b.leads(route))
	assert.EqualValues(t, 2, route.Sent)

	b.signal(syscall.SIGTERM)
	assert.Zero(t, b.wait())
	a.until("a to take over", func() bool { return a.leads(onlyRoute(t, db)) })
}

func TestASilentDatabaseIsNotReadyAndDoesNotBlockSIGTERM(t *testing.T) {
	db := testdb.PostgresURL(t)
	store := testdb.Open(t, db)
	proxy := testbroker.NewProxy(t, db)
	p := start(t, "relay", "--db", proxy.URL, "--to=stdout", "--listen=127.0.0.1:0", "--database-timeout=1s", "--lease=1s")
	p.untilReadyIs(http.StatusOK)

	proxy.BlackHole()
	p.untilReadyIs(http.StatusServiceUnavailable)
	testdb.Append(t, store, order("1"), event("during"))
	proxy.Heal()
	p.untilSent("during")
	p.untilReadyIs(http.StatusOK)

	proxy.BlackHole()
	p.until("a statement to go unanswered", func(before int64) func() bool {
		return func() bool { return proxy.Dropped() > before }
	}(proxy.Dropped()))
	p.signal(syscall.SIGTERM)
	assert.Zero(t, p.wait())
}

func TestASilentBrokerDoesNotBlockSIGTERM(t *testing.T) {
	db := testdb.SQLiteURL(t)
	store := testdb.Open(t, db)
	proxy := testbroker.NewProxy(t, testdb.PostgresURL(t))
	// Only the shutdown time-out can end this publish before the test's own limit.
	p := start(t, "relay", "--db", db, "--to", proxy.URL, "--publish-timeout=1h", "--shutdown-timeout=100ms")
	testdb.Append(t, store, order("1"), event("a"))
	p.untilLogged("leading")
	p.until("the first message", func() bool { return onlyRoute(t, db).Position == 1 })

	proxy.BlackHole()
	testdb.Append(t, store, order("1"), event("b"))
	p.until("the publish", func() bool { return proxy.Dropped() > 0 })
	p.signal(syscall.SIGTERM)
	assert.Zero(t, p.wait())
	route := onlyRoute(t, db)
	assert.Equal(t, admin.Stopped, route.State)
	assert.EqualValues(t, 1, route.Lag.Messages)
}

func TestAFullPipeDoesNotBlockSIGTERM(t *testing.T) {
	db := testdb.SQLiteURL(t)
	reader, writer := stalled(t, testdb.Open(t, db))
	p := startWriting(t, writer, "relay", "--db", db, "--to=stdout", "--drain", "--lease=500ms", "--shutdown-timeout=10ms")
	_, err := reader.Read(make([]byte, 1))
	require.NoError(t, err)
	p.signal(syscall.SIGTERM)
	assert.Equal(t, cli.ExitFailed, p.wait())
	assert.EqualValues(t, 1, onlyRoute(t, db).Lag.Messages)
}

func TestAClosedPipeEndsTheRelayAndLosesNothing(t *testing.T) {
	db := testdb.SQLiteURL(t)
	store := testdb.Open(t, db)
	testdb.Append(t, store, order("1"), event("a"), event("b"))
	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	defer writer.Close()
	require.NoError(t, reader.Close())
	drain := []string{"relay", "--db", db, "--to=stdout", "--drain", "--lease=500ms"}
	require.NotZero(t, startWriting(t, writer, drain...).wait())

	p := start(t, drain...)
	require.Zero(t, p.wait())
	assert.Equal(t, testdb.ReadAll(t, store), p.sent())
}
